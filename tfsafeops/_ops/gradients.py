"""The ops of a backward pass, which a loss holds if it penalises a gradient."""

from typing import Any, List, Optional

import numpy as np

from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node, dims, entries, integers, labels
from tfsafeops._graph.signature import Signature, by_rows
from tfsafeops._graph.size import Size
from tfsafeops._ops import values
from tfsafeops._ops.broadcast_gradients import UNBROADCAST
from tfsafeops._ops.record import Trait, define
from tfsafeops._ops.sample import Example, Sample, of_floats
from tfsafeops._ops.slices import STRIDE_MASKS, cut_labels
from tfsafeops._ops.windows import WINDOW, by_images
from tfsafeops._tf import tf


def _through(forward: Any, *shape: int) -> Example:
    """Return the example that takes the gradient of `forward` by its input."""

    def example(s: Sample, op: Any) -> tf.Tensor:
        x = s.floats(*shape)
        return tf.reshape(tf.gradients(tf.sin(forward(x)), x)[0], [-1, *shape])

    return example


def _unbroadcast(node: Node) -> Signature:
    """An axis whose size may be 1 in a run may be summed, so it has no label."""
    whole, sizes = labels(node.inputs[0]), entries(node.inputs[1])
    trailing = list(zip(whole, dims(node.inputs[0])))[len(whole) - len(sizes) :]
    output = tuple(axis if size == own else None for (axis, size), own in zip(trailing, sizes))
    return Signature(output, {0: whole})


def _before_unbroadcast(node: Node, layout: Layout, batch: Size) -> Optional[Layout]:
    axis = layout.axis + len(dims(node.inputs[0])) - len(dims(node))
    return None if dims(node)[layout.axis] == 1 else layout._replace(axis=axis)


define(
    UNBROADCAST,
    _unbroadcast,
    _through(lambda x: x * tf.reduce_mean(x, 1, True) / tf.reduce_max(x**2 + 1, 1)[:, None], 2, 3),
    Trait.SUMS | Trait.LINEAR,
    keeps_zero=all,
    regroup=_before_unbroadcast,
    blocks=lambda node, index: f"{node} is part of a gradient that all examples share",
    **values.shaped_by(1),
)


def _pooling(s: Sample, op: Any) -> tf.Tensor:
    rank = 3 if "3D" in op.__name__ else 2
    window, x = [1, *[2] * rank, 1], s.floats(*[2] * rank, 2)
    cotangent = s.floats(*[2 if op.__name__.endswith("GradGrad") else 1] * rank, 2)
    if op.__name__.startswith("Avg"):
        return tf.reshape(op(tf.shape(x), cotangent, window, window, "VALID"), [-1, 2**rank * 2])
    pooled = (tf.nn.max_pool3d if rank == 3 else tf.nn.max_pool)(x, window, window, "VALID")
    return op(x, pooled, cotangent, window, window, "VALID")


define(
    "AvgPool3DGrad AvgPoolGrad", by_images(1), _pooling, attributes=WINDOW, **values.shaped_by(0)
)
define(
    "MaxPool3DGrad MaxPoolGrad MaxPoolGradGrad",
    by_images(0, 1, 2),
    _pooling,
    attributes=WINDOW,
    shape=lambda node: dims(node.inputs[int(node.kind.endswith("GradGrad"))]),
)
define(
    "ResizeBicubicGrad ResizeBilinearGrad",
    by_rows(0, 1),
    lambda s, op: op(s.floats(3, 4, 2), s.floats(2, 2, 2)),
    attributes="align_corners half_pixel_centers",
)
define(
    "ResizeNearestNeighborGrad",
    by_rows(0),
    of_floats(3, 4, 2, size=[2, 2]),
    attributes="align_corners half_pixel_centers",
    extents=(1,),
)


def _unsliced(node: Node) -> Signature:
    sizes = entries(node.inputs[0])
    own = cut_labels(node, sizes)
    return Signature(tuple(axis if axis in own else None for axis in range(len(sizes))), {4: own})


define(
    "StridedSliceGrad",
    _unsliced,
    _through(lambda x: x[:, None, 1:, 0], 3, 2),
    attributes=STRIDE_MASKS,
    **values.shaped_by(0),
)


def _offsets(node: Node) -> np.ndarray:
    shapes = [entries(each) for each in node.inputs[1:]]
    axis = integers(node.inputs[0])[0] % len(shapes[0])
    before: List[Any] = [shape[axis] for shape in shapes[: node.tensor.value_index]]
    start = sum(before) if all(isinstance(size, int) for size in before) else None
    return values.array(start if at == axis else 0 for at in range(len(shapes[0])))


define("ConcatOffset", None, _through(lambda x: tf.concat([x, 2 * x], 1), 3), value=_offsets)
define(
    "InvertPermutation",
    None,
    _through(lambda x: tf.transpose(x, [2, 0, 1]), 2, 3),
    value=lambda node: values.array(np.argsort(integers(node.inputs[0])).tolist()),
)
