"""Boolean masks that broadcast to a tensor's shape, and how they pass through ops."""

from typing import List, Optional, Sequence, Tuple

from tfsafeops._tf import op_gradients, tensors, tf
from tfsafeops._tf.gradient_hooks import ShownOp
from tfsafeops._tf.selecting import any_of

Mask = Optional[tf.Tensor]  # None is true everywhere


def both(a: Mask, b: Mask) -> Mask:
    return b if a is None else a if b is None else a & b


def either(a: Mask, b: Mask) -> Mask:
    return None if a is None or b is None else a | b


def nonzero(tensor: tf.Tensor) -> tf.Tensor:
    return tf.not_equal(tensor, tf.zeros([], tensor.dtype.base_dtype))


def _sizes(tensor: tf.Tensor, rank: int) -> List[Optional[int]]:
    sizes = tensor.shape.as_list()
    return [1] * (rank - len(sizes)) + sizes


def is_broadcast(tensor: tf.Tensor, result: tf.Tensor) -> bool:
    """Whether the static shapes leave open or show that `tensor` has a size of 1 to stretch."""
    if tensor.shape.ndims is None or result.shape.ndims is None:
        return True
    rank = result.shape.ndims
    return any(a == 1 and b != 1 for a, b in zip(_sizes(tensor, rank), _sizes(result, rank)))


def fitted(mask: Mask, like: tf.Tensor) -> Mask:
    """Reduce `mask` with "any" along the axes on which `like` would be broadcast to it."""
    if mask is None or mask.shape.ndims == 0:
        return mask
    if mask.shape.ndims is None or like.shape.ndims is None:
        shape = tf.shape(like)
        mask = tf.broadcast_to(mask, tf.broadcast_dynamic_shape(tf.shape(mask), shape))
        axes = tf.raw_ops.BroadcastGradientArgs(s0=shape, s1=tf.shape(mask))[0]
        return tf.reshape(tf.reduce_any(mask, axes), shape)
    extra = mask.shape.ndims - like.shape.ndims
    if extra > 0:
        mask = tf.reduce_any(mask, list(range(extra)))
    rank = mask.shape.ndims
    own = like.shape.as_list()[like.shape.ndims - rank :]
    sizes = {axis: own[axis] for axis, size in enumerate(mask.shape.as_list()) if size != 1}
    if None in sizes.values():
        shape = tf.shape(like) if extra >= 0 else tf.shape(like)[-rank:]
        axes = tf.raw_ops.BroadcastGradientArgs(s0=shape, s1=tf.shape(mask))[0]
    elif 1 in sizes.values():
        axes = [axis for axis, size in sizes.items() if size == 1]
    else:
        return mask
    reduced = tf.reduce_any(mask, axes, keepdims=True)
    reduced.set_shape([1 if axis not in sizes else own[axis] or None for axis in range(rank)])
    return reduced


def whole(mask: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Broadcast `mask` to the shape of `like`."""
    if mask.shape.is_fully_defined() and mask.shape == like.shape:
        return mask
    result = tf.broadcast_to(mask, tf.shape(like))
    result.set_shape(like.shape)
    return result


def with_rank(mask: tf.Tensor, rank: int) -> Mask:
    if mask.shape.ndims is None:
        return None
    for _ in range(rank - mask.shape.ndims):
        mask = tf.expand_dims(mask, 0)
    return mask


def through_linear(op: tf.Operation, masks: Sequence[Mask]) -> List[Mask]:
    """For an op that only moves and adds entries, whose own gradient says where each one went."""
    weights = [
        None
        if not output.dtype.is_floating
        else tf.ones_like(output)
        if mask is None
        else tf.cast(whole(mask, output), output.dtype.base_dtype)
        for output, mask in zip(op.outputs, masks)
    ]
    found = op_gradients.input_gradients(op, *weights)
    return [None if each is None else nonzero(tf.convert_to_tensor(each)) for each in found]


def unreduced(op: tf.Operation, result: tf.Tensor) -> tf.Tensor:
    """Give a tensor with the shape of a reduction's result its reduced axes back, with size 1."""
    operand, axes = op.inputs
    if op.get_attr("keep_dims") or op.outputs[0].shape.ndims == 0:
        return result
    if axes.op.type == "Const" and operand.shape.ndims:
        for axis in sorted(set(tensors.constant(axes.op).ravel() % operand.shape.ndims)):
            result = tf.expand_dims(result, int(axis))
        return result
    rank = tf.rank(operand)
    axes = tf.reshape(tf.cast(axes, tf.int32), [-1, 1]) % tf.maximum(rank, 1)
    is_reduced = tf.reduce_any(tf.equal(axes, tf.range(rank)), 0)
    result = tf.reshape(result, tf.where_v2(is_reduced, 1, tf.shape(operand)))
    result.set_shape(None if operand.shape.ndims is None else [None] * operand.shape.ndims)
    return result


def labels(op: tf.Operation) -> Optional[Tuple[List[List[str]], List[str]]]:
    """Name the axes of a product's operands and of its result, as `einsum` would."""
    if op.type == "Einsum":
        equation = op.get_attr("equation").decode()
    else:
        flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
        a, b = (op.get_attr(flag) for flag in flags)
        equation = f"...{'km' if a else 'mk'},...{'nk' if b else 'kn'}->...mn"
    named = []
    for text, tensor in zip(equation.replace("->", ",").split(","), [*op.inputs, *op.outputs]):
        if tensor.shape.ndims is None:
            return None
        before, _, after = text.partition("...")
        count = tensor.shape.ndims - len(before) - len(after)
        named.append([*before, *map(str, range(count, 0, -1)), *after])
    return None if any(len(set(each)) < len(each) for each in named) else (named[:-1], named[-1])


def relabelled(mask: tf.Tensor, old: List[str], new: List[str]) -> Mask:
    """Reduce with "any" the axes that `new` lacks, and add those that only it has."""
    result = with_rank(mask, len(old))
    if result is None:
        return None
    shared = [label for label in old if label in new]
    if shared != old:
        result = any_of(result, [at for at, label in enumerate(old) if label not in new])
    order = [shared.index(label) for label in new if label in shared]
    if order != sorted(order):
        result = tf.transpose(result, order)
    for at, label in enumerate(new):
        if label not in shared:
            result = tf.expand_dims(result, at)
    return result


def through_convolution(op: tf.Operation, index: int, mask: tf.Tensor) -> Mask:
    """Find the pixels under a live result, by the same convolution with one channel of ones."""
    image, kernel = op.inputs[index], op.inputs[1]
    if index == 1 or image.shape.ndims is None or not kernel.shape[:-2].is_fully_defined():
        return None
    axis = 1 if op.get_attr("data_format").startswith(b"NC") else image.shape.ndims - 1
    if image.shape.ndims != kernel.shape.ndims:
        return None
    dtype = image.dtype.base_dtype
    inputs = list(op.inputs)
    live = whole(mask, op.outputs[0])
    if op.type.startswith("Depthwise"):  # its channels stay apart
        inputs[1] = tf.ones_like(kernel)
    else:
        inputs[1] = tf.ones([*kernel.shape.as_list()[:-2], 1, 1], dtype)
        inputs[index] = image[(slice(None),) * axis + (slice(1),)]
        live = tf.reduce_any(live, axis, keepdims=True)
    shown = ShownOp(op, inputs, op.outputs)
    found = op_gradients.gradient_function(op)(shown, tf.cast(live, dtype))
    return found[index] > 0.5  # a fast algorithm's zeros are not exact
