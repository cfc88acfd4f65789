"""Which inputs of a graph are parts of a sparse or a ragged batch."""

import re
from typing import Any, Optional, Tuple

from tfsafeops._tf import tf

# The outputs of ops that decode such a batch, by their names in the op's definition.
_DECODED = re.compile("(sparse|ragged|output_dense|output_nested)_")
_OF_ROWS = re.compile("shape|splits")
# `tf.ragged.placeholder`, and `tf.sparse.placeholder` with a name, tie the parts by name alone.
_PLACEHOLDER = re.compile(r"(.*/)(flat_values|row_splits_\d+|values|indices|shape)$")


def is_part(tensor: tf.Tensor) -> bool:
    return _role(tensor) is not None


def lists_items(tensor: tf.Tensor) -> bool:
    """Say whether axis 0 of an input runs over the items of all the examples."""
    role = _role(tensor)
    return role is not None and not _OF_ROWS.search(role)


def has_one_row(tensor: tf.Tensor) -> bool:
    """Say whether `tensor` is a part of a function's argument whose first axis has size 1."""
    spec, _ = _argument(tensor)
    return spec is not None and spec._shape[:1].num_elements() == 1


def _role(tensor: tf.Tensor) -> Optional[str]:
    op = tensor.op
    if op.type != "Placeholder":
        return _output_name(tensor) if _DECODED.match(_output_name(tensor)) else None
    spec, at = _argument(tensor)
    if isinstance(spec, tf.SparseTensorSpec):
        return ("indices", "values", "shape")[at]
    if spec is not None:
        return "splits" if at else "values"
    named = _PLACEHOLDER.match(op.name)
    if named is None:
        return None
    siblings = {f"{named.group(1)}{part}" for part in ("indices", "row_splits_0")}
    has_sibling = any(each.name in siblings for each in op.graph.get_operations())
    return named.group(2) if has_sibling else None


def _output_name(tensor: tf.Tensor) -> str:
    op, index = tensor.op, tensor.value_index
    for argument in op.op_def.output_arg:
        if argument.type_list_attr:
            index -= len(op.get_attr(argument.type_list_attr))
        else:
            index -= op.get_attr(argument.number_attr) if argument.number_attr else 1
        if index < 0:
            return argument.name
    return ""


def _argument(tensor: tf.Tensor) -> Tuple[Any, int]:
    """Return the spec of the sparse or ragged argument that has `tensor`, and which part it is."""
    graph = tensor.graph
    inputs = getattr(graph, "inputs", ())
    at = next((index for index, each in enumerate(inputs) if each is tensor), -1)
    for spec in tf.nest.flatten(getattr(graph, "structured_input_signature", None)):
        if not isinstance(spec, tf.TypeSpec):
            continue
        size = len(tf.nest.flatten(spec, expand_composites=True))
        if 0 <= at < size and isinstance(spec, (tf.SparseTensorSpec, tf.RaggedTensorSpec)):
            return spec, at
        at -= size
    return None, 0
