"""The gradients of a convolution's filter, as the images that it read and their cotangents."""

from typing import List, NamedTuple, Tuple

from tfsafeops._per_example.forms.chunks import Chunks, Select
from tfsafeops._per_example.forms.factored import Factored, Heads, Outer
from tfsafeops._per_example.forms.form import Norms, elements
from tfsafeops._per_example.forms.shapes import leading_size, scale_rows, sizes_of, times
from tfsafeops._tf import tf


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
        settings = {"ksizes": [1, *extent, 1], "strides": window.strides, "padding": window.padding}
        if len(extent) == 2:
            patches = tf.raw_ops.ExtractImagePatches(
                images=_as_batch(images), rates=window.dilations, **settings
            )
        else:
            patches = tf.raw_ops.ExtractVolumePatches(input=_as_batch(images), **settings)
        leading = [leading_size(cotangents), times(sizes_of(cotangents)[1:-1])]
        if not window.depthwise:
            left = tf.reshape(patches, [*leading, times(extent) * channels])
            return Outer(left, tf.reshape(cotangents, [*leading, outputs]))
        left = tf.transpose(tf.reshape(patches, [*leading, times(extent), channels]), [0, 1, 3, 2])
        return Heads(left, tf.reshape(cotangents, [*leading, channels, outputs]))


def _as_batch(part: tf.Tensor) -> tf.Tensor:
    return tf.reshape(part, [-1, *sizes_of(part, [0, 0, *part.shape.as_list()[2:]])[2:]])
