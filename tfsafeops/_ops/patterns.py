"""Recognising the chains of ops that one of TensorFlow's functions builds.

A pattern is written as the calls that would build it: `Pack(x, Neg(x), 1, axis=0)`. A name stands
for the same tensor wherever it occurs, `_` for any tensor, and a number for a constant.
"""

import ast
import functools
from typing import Any, Dict, List, Optional, Tuple

from tfsafeops._tf import tensors, tf

# The kind and the inputs of a simpler op that gives the same tensor as a chain, if there is one.
Simpler = Optional[Tuple[str, List[tf.Tensor]]]


def match(pattern: str, tensor: tf.Tensor, **parts: str) -> Optional[Dict[str, tf.Tensor]]:
    """Return the tensor of each name, if `tensor` fits. `parts` has patterns for some names."""
    found: Dict[str, tf.Tensor] = {}

    def fits(part: Any, each: tf.Tensor) -> bool:
        if isinstance(part, ast.Name):
            is_same = part.id == "_" or found.setdefault(part.id, each) is each
            return is_same and (part.id not in parts or fits(_parsed(parts[part.id]), each))
        if not isinstance(part, ast.Call):
            return is_number(each, ast.literal_eval(part))
        return (
            (each.op.type, len(each.op.inputs)) == (vars(part.func)["id"], len(part.args))
            and all(each.op.get_attr(k.arg) == ast.literal_eval(k.value) for k in part.keywords)
            and all(map(fits, part.args, each.op.inputs))
        )

    return found if fits(_parsed(pattern), tensor) else None


def is_number(tensor: tf.Tensor, value: int) -> bool:
    while tensor.op.type == "Cast":
        tensor = tensor.op.inputs[0]
    return tensor.op.type == "Const" and tensors.constant(tensor.op).tolist() in (value, [value])


@functools.lru_cache(maxsize=None)
def _parsed(pattern: str) -> Any:
    return ast.parse(pattern, mode="eval").body
