"""The user's word that an op or a custom gradient keeps examples apart."""

import difflib
from typing import Dict, FrozenSet, Iterable, NamedTuple, Optional, TypeVar

from tfsafeops._tf import callers, op_gradients, tensors, tf
from tfsafeops.errors import InvalidArgumentError, SafetyWarning

Target = TypeVar("Target")


class Declaration(NamedTuple):
    shared_inputs: FrozenSet[int]
    elementwise: bool


_BY_NAME: Dict[str, Declaration] = {}


def declare_separable(
    target: Target, *, shared_inputs: Iterable[int] = (), elementwise: bool = False
) -> Target:
    """Vouch that an op and its gradient treat each row of axis 0 on its own, and return `target`.

    Row `i` of an output must depend on row `i` of the inputs alone, the same must hold for the
    gradient, and a row of zeros must give a gradient of zeros. Nothing checks this. It
    does not overrule what the library knows of an op.

    Args:
        target: a tensor or an op, to declare that op alone, such as the result of a
            `tf.custom_gradient` function or of `tf.py_func`. Or a string, to declare an op type
            or the name of an overriding gradient in every graph. A placeholder is declared to
            hold something that all examples share, and no example's data.
        shared_inputs: positions of the inputs that every row reads whole. Variables and scalars
            are shared anyway.
        elementwise: the op is separate along every axis, so the examples may lie on any of them.
    """
    positions = list(shared_inputs) if isinstance(shared_inputs, Iterable) else [-1]
    if not all(isinstance(position, int) and position >= 0 for position in positions):
        raise InvalidArgumentError(
            f"shared_inputs is {shared_inputs!r}. Pass the positions of inputs, such as [1]."
        )
    declaration = Declaration(frozenset(positions), bool(elementwise))
    op = target.op if isinstance(target, tf.Tensor) and not tensors.is_eager(target) else target
    if isinstance(target, str):
        _BY_NAME[target] = declaration
        if not op_gradients.is_known_name(target):
            closest = difflib.get_close_matches(target, dir(tf.raw_ops), n=1)
            callers.warn(
                f"TensorFlow knows no op and no gradient called {target!r}, so this declares "
                "nothing yet. Pass the type that tso.explain shows in brackets"
                + "".join(f", perhaps {name!r}" for name in closest)
                + ".",
                SafetyWarning,
            )
    elif isinstance(op, tf.Operation):
        tensors.private_store(op.graph, "declarations")[op] = declaration
    else:
        raise InvalidArgumentError(
            f"target is {target!r}, which names no op. Pass an op's output tensor, the op, or its "
            "type as a string. For a tf.custom_gradient function, pass what it returns."
        )
    return target


def declaration_of(op: tf.Operation, override: Optional[str]) -> Optional[Declaration]:
    """Return what covers `op`. Its type does not, if the gradient `override` replaces its own."""
    if override is not None and op_gradients.has_stock_elementwise_gradient(op):
        return Declaration(frozenset(), elementwise=True)
    own = tensors.private_store(op.graph, "declarations").get(op)
    return own or _BY_NAME.get(override or op.type)
