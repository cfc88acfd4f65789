"""The gradients of a convolution's filter, as the images that it read and their cotangents."""

from typing import List, NamedTuple, Sequence, Tuple

import numpy as np

from tfsafeops._forms.chunks import Chunks, Select
from tfsafeops._forms.factored import Factored, Heads, Outer
from tfsafeops._forms.form import Norms, elements
from tfsafeops._graph.shapes import leading_size, scale_rows, sizes_of, times
from tfsafeops._tf import devices, tf, xla


class Window(NamedTuple):
    """How a filter of `shape` moves over images whose channels come last."""

    shape: Tuple[int, ...]
    strides: Tuple[int, ...]
    dilations: Tuple[int, ...]
    padding: str
    depthwise: bool


class Filter(Factored):
    """The parts are `[examples, terms, *image]`. Patches are large, and are made in chunks."""

    def __init__(self, images: tf.Tensor, cotangents: tf.Tensor, window: Window) -> None:
        super().__init__(window.shape, images, cotangents)
        self.window, self.key = window, (window, self.term_shapes)
        positions = elements([self.terms, *self.term_shapes[1][:-1]])
        self._patch_elements = positions * elements(window.shape[:-1])
        self.width = max(self.width, self._patch_elements)

    def with_parts(self, first: tf.Tensor, second: tf.Tensor) -> "Filter":
        return Filter(first, second, self.window)

    def formed(self, children: List[tf.Tensor], select: Select) -> tf.Tensor:
        images, cotangents = map(select, self.parts)
        gradients = Chunks(cotangents, self._patch_elements, [images]).concatenate(
            lambda chunk: self._products(chunk(images), chunk(cotangents)).dense(), self.dtype
        )
        if self.window.depthwise:
            gradients = tf.transpose(gradients, [0, 2, 1, 3])
        return tf.reshape(gradients, [-1, *self.window.shape])

    def squared_norms(self) -> Norms:
        if self.window.depthwise:
            return super().squared_norms()

        def of_chunk(select: Select) -> tf.Tensor:
            squared, magnitude = self._products(*map(select, self.parts)).squared_norms()
            return tf.stack([squared, squared if magnitude is None else magnitude], 1)

        both = Chunks(self.sample, self._patch_elements).concatenate(of_chunk, self.dtype)
        return Norms(*tf.unstack(both, axis=1))

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        window = self.window
        if window.depthwise or len(window.shape) != 4 or set(window.dilations) != {1}:
            return super().weighted_sum(weights)  # not every device has these kernels
        if xla.is_compiling() and not devices.has_gpu():
            return super().weighted_sum(weights)  # in a branch, this kernel becomes a naive loop
        images, cotangents = self.parts
        return tf.nn.conv2d_backprop_filter(
            _as_batch(images),
            list(window.shape),
            _as_batch(scale_rows(cotangents, weights)),
            list(window.strides),
            window.padding,
        )

    def _products(self, images: tf.Tensor, cotangents: tf.Tensor) -> Factored:
        window = self.window
        *extent, channels, outputs = window.shape
        patches = _patches(_as_batch(images), extent, window)
        leading = [leading_size(cotangents), times(sizes_of(cotangents)[1:-1])]
        if not window.depthwise:
            left = tf.reshape(patches, [*leading, times(extent) * channels])
            return Outer(left, tf.reshape(cotangents, [*leading, outputs]))
        left = tf.transpose(tf.reshape(patches, [*leading, times(extent), channels]), [0, 1, 3, 2])
        return Heads(left, tf.reshape(cotangents, [*leading, channels, outputs]))


def _patches(images: tf.Tensor, extent: Sequence[int], window: Window) -> tf.Tensor:
    def planar(
        planes: tf.Tensor, sizes: Sequence[int], strides: Sequence[int], rates: Sequence[int]
    ) -> tf.Tensor:
        if planes.shape[1:].is_fully_defined() and not devices.has_gpu():
            return _gathered(planes, list(zip(sizes, strides, rates)), window.padding)
        ksizes, strides, rates = ([1, *each, 1] for each in (sizes, strides, rates))
        return tf.raw_ops.ExtractImagePatches(
            images=planes, ksizes=ksizes, strides=strides, rates=rates, padding=window.padding
        )

    settings = extent, window.strides[1:-1], window.dilations[1:-1]
    if len(extent) == 2:
        return planar(images, *settings)
    # XLA has no op for volumes, so the patches of each plane are joined along the depth.
    batch, depth, *plane = sizes_of(images)
    flat = planar(tf.reshape(images, [batch * depth, *plane]), *(each[1:] for each in settings))
    _, height, width, entries = sizes_of(flat)
    columns = tf.reshape(flat, [batch, depth, height * width, entries])
    return planar(columns, *([each[0], 1] for each in settings))


def _gathered(planes: tf.Tensor, axes: List[Tuple[int, int, int]], padding: str) -> tf.Tensor:
    """`ExtractImagePatches` by gathers, which copy runs of numbers where it copies single ones.

    Each of the two `axes` has the filter's size, its stride and its dilation.
    """
    batch, *plane, channels = sizes_of(planes)
    margins, places = [], []
    for length, (size, stride, rate) in zip(plane, axes):
        reach = (size - 1) * rate + 1
        count = -(-(length if padding == "SAME" else length - reach + 1) // stride)
        missing = max((count - 1) * stride + reach - length, 0)
        margins.append([missing // 2, missing - missing // 2])
        places.append(np.add.outer(np.arange(count) * stride, np.arange(size) * rate))
    (height, tall), (width, wide) = (each.shape for each in places)
    padded = tf.pad(planes, [[0, 0], *margins, [0, 0]]) if np.any(margins) else planes
    lines = tf.gather(padded, places[1].astype(np.int32), axis=2)
    lines = tf.reshape(lines, [batch, (plane[0] + sum(margins[0])) * width, wide * channels])
    of_patches = places[0][:, None] * width + np.arange(width)[:, None]
    patches = tf.gather(lines, of_patches.astype(np.int32), axis=1)
    return tf.reshape(patches, [batch, height, width, tall * wide * channels])


def _as_batch(part: tf.Tensor) -> tf.Tensor:
    return tf.reshape(part, [-1, *sizes_of(part, [0, 0, *part.shape.as_list()[2:]])[2:]])
