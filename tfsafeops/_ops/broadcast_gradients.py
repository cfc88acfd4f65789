"""Recognising the gradient of a broadcast, and the gradient of that, to any order.

TensorFlow sums along the axes that a run finds, and reshapes. So only a run knows the shapes
between these ops, but each chain of them is as a whole one sum to a shape, or one broadcast.
"""

from tfsafeops._ops.patterns import Simpler
from tfsafeops._tf import op_gradients, tensors, tf

UNBROADCAST = "<unbroadcast>"
_SUMS = ("Sum", "Any")  # the second finds the entries that a gradient can reach
_LINKS = frozenset({"BroadcastTo", "Reshape", "Sum", "Tile"})
# What the gradients of those ops make their settings with.
_ARITHMETIC = frozenset(
    {"Add", "AddV2", "FloorDiv", "FloorMod", "Maximum"}
    | {"DynamicStitch", "Pack", "Range", "Reshape", "Size", "Transpose"}
)


def as_one_op(tensor: tf.Tensor) -> Simpler:
    """Return what the chain that ends at `tensor` does, with its operand and its result's shape."""
    chain, shape = [tensor.op], _shape_asked(tensor.op)
    if _sums_to(tensor.op.inputs[0].op, shape) and tensor.op.type == "Reshape":
        chain.append(tensor.op.inputs[0].op)
    else:
        while _is_inner(chain[-1].inputs[0]):
            chain.append(chain[-1].inputs[0].op)
        first = chain[-1]
        # A sum alone may not align the axes at the end, and a reshape to a constant may drop some.
        has_shape = first.inputs[1].op.type in ("Shape", "Reshape")
        is_whole = has_shape or (len(chain) > 2 and first.type == "Sum")
        if len(chain) == 1 or _is_found(shape) or not is_whole:
            return None
    steps = [op.type for op in chain if op.type != "Reshape"]
    if len(steps) != 1 or any(map(op_gradients.gradient_override, chain)):
        return None
    return UNBROADCAST if steps[0] in _SUMS else "BroadcastTo", [chain[-1].inputs[0], shape]


def as_unbroadcast(tensor: tf.Tensor) -> Simpler:
    """A sum that keeps its axes needs no reshape to fit the tensor that was broadcast."""
    whole, axes = tensor.op.inputs
    if axes.op.type != "BroadcastGradientArgs" or not tensor.op.get_attr("keep_dims"):
        return None
    shape = axes.op.inputs[axes.value_index]
    return (UNBROADCAST, [whole, shape]) if shape.shape == [whole.shape.ndims or 0] else None


def _sums_to(op: tf.Operation, shape: tf.Tensor) -> bool:
    """Say whether `op` sums where `shape` was broadcast. A product broadcasts its first axes."""
    if op.type not in _SUMS:
        return False
    whole, axes = op.inputs
    if axes.op.type in ("Add", "AddV2"):
        left, right = axes.op.inputs
        if left.op.type == "Const" and not tensors.constant(left.op).any():  # of an einsum
            axes = right
        elif shape.op.type == "ConcatV2" and shape.shape == [whole.shape.ndims or 0]:
            axes, shape = left, shape.op.inputs[1]  # a Jacobian has one more axis in front
    if axes.op.type != "BroadcastGradientArgs":
        return False
    own = axes.op.inputs[axes.value_index]
    return own is shape or (own.op.type == "StridedSlice" and own.op.inputs[0] is shape)


def _shape_asked(op: tf.Operation) -> tf.Tensor:
    """The gradient of a sum tiles by the quotient of two shapes."""
    setting = op.inputs[1]
    return setting.op.inputs[0] if (op.type, setting.op.type) == ("Tile", "FloorDiv") else setting


def _is_inner(tensor: tf.Tensor) -> bool:
    op = tensor.op
    if op.type not in _LINKS or tensor.shape.is_fully_defined():
        return False
    return _is_found(_shape_asked(op)) or (op.type == "Sum" and _is_inner(op.inputs[0]))


def _is_found(setting: tf.Tensor) -> bool:
    """Say whether `setting` depends on which axes a run finds."""
    op = setting.op
    if op.type == "Shape":
        return _is_inner(op.inputs[0])
    if op.type in _ARITHMETIC:
        return any(map(_is_found, op.inputs))
    return op.type == "BroadcastGradientArgs"
