"""The gradients of a convolution's filter, as the images that it read and their cotangents."""

from typing import Callable, List, Sequence

from tfsafeops._forms import bilinear, chunks, placed
from tfsafeops._forms.chunks import Chunks, Select, everything
from tfsafeops._forms.factored import Factored, Outer, StackedOuter
from tfsafeops._forms.form import Dense, Form, Norms, elements
from tfsafeops._forms.patches import FilterWindow, patches_of
from tfsafeops._graph.shapes import (
    Shape,
    leading_size,
    scale_rows,
    sizes_from,
    static_shape,
    times,
    with_rows,
)
from tfsafeops._tf import VERSION, devices, tf, xla

_FEW_PATCHES = 1 << 20  # elements for each example, which need no chunks


def filter_form(images: tf.Tensor, cotangents: tf.Tensor, window: FilterWindow) -> Form:
    """Both are `[examples, terms, *image]`."""
    if set(window.shape[:-2]) != {1} or window.groups != 1:
        return Filter(images, cotangents, window)
    if set(window.strides) != {1}:
        images = images[(slice(None), *(slice(None, None, step) for step in window.strides))]
    positions = times(sizes_from(cotangents, 1)[:-1])
    parts = zip((images, cotangents), window.shape[-2:])
    matrix = Outer(*(with_rows(part, [positions, width], part) for part, width in parts))
    return placed.reshape(matrix, window.shape)


class Filter(Factored):
    """The parts are `[examples, terms, *image]`. Patches are large, and are made in chunks."""

    room = 3  # otherwise the patches are made twice

    def __init__(self, images: tf.Tensor, cotangents: tf.Tensor, window: FilterWindow) -> None:
        super().__init__(window.shape, images, cotangents)
        self.window, self.key = window, (window, self.term_shapes)
        positions = elements([self.terms, *self.term_shapes[1][:-1]])
        self._patch_elements = positions * elements(window.shape[:-1]) * window.groups
        self.width = max(self.width, 0 if self._is_depthwise() else self._patch_elements)

    def with_parts(self, first: tf.Tensor, second: tf.Tensor) -> "Filter":
        return Filter(first, second, self.window)

    def compacted(self) -> Form:
        if self._is_depthwise() or self.is_compact_when_formed(self.terms or 1):
            return Dense(self.dense())
        if self.terms and has_few_positions(self.window, [self.terms, *self.term_shapes[1][:-1]]):
            return placed.reshape(self._products(*self.parts).compacted(), self.shape)
        return self

    def formed(self, children: List[tf.Tensor], select: Select) -> tf.Tensor:
        window, parts = self.window, list(map(select, self.parts))
        if self._is_depthwise():
            way = _depthwise_by_patches if self._is_slow_in_onednn() else _depthwise_gradients
            return way(parts[0], parts[1], window)
        gradients = self._by_patches(parts, lambda products: products.dense())
        if window.groups > 1:
            gradients = tf.transpose(gradients, [0, 2, 1, 3])
        return tf.reshape(gradients, [-1, *window.shape])

    def squared_norms(self) -> Norms:
        if self._is_depthwise():
            return super().squared_norms()

        def both(products: Factored) -> tf.Tensor:
            squared, magnitude = products.squared_norms()
            return tf.stack([squared, squared if magnitude is None else magnitude], 1)

        return Norms(*tf.unstack(self._by_patches(self.parts, both), axis=1))

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        window = self.window
        if window.groups > 1 or len(window.shape) != 4 or set(window.dilations) != {1}:
            return super().weighted_sum(weights)  # not every device has these kernels
        if xla.is_compiling() and not devices.has_gpu():
            return super().weighted_sum(weights)  # in a branch, this kernel becomes a naive loop

        def of_batch(images: tf.Tensor, cotangents: tf.Tensor) -> tf.Tensor:
            shape, strides = list(window.shape), list(window.strides)
            return tf.nn.conv2d_backprop_filter(images, shape, cotangents, strides, window.padding)

        images, cotangents = self.parts[0], scale_rows(self.parts[1], weights)
        return bilinear.unrounded(of_batch, _as_batch(images), _as_batch(cotangents))

    def _is_depthwise(self) -> bool:
        return has_depthwise_kernels(self.window) and not xla.is_compiling()

    def _is_slow_in_onednn(self) -> bool:
        """Its quick kernel needs a narrow filter within the image. The other goes by channel."""
        if VERSION < (2, 5) or devices.has_gpu() or not (self.is_stackable and self.terms):
            return False
        extent, plane = self.window.shape[:2], self.term_shapes[0][:2]
        is_quick = extent[1] <= 3 and all(size <= length for size, length in zip(extent, plane))
        return not is_quick and 0 < self._patch_elements <= _FEW_PATCHES

    def _by_patches(
        self, parts: Sequence[tf.Tensor], reduce: Callable[[Factored], tf.Tensor]
    ) -> tf.Tensor:
        def of_chunk(select: Select) -> tf.Tensor:
            return reduce(self._products(*map(select, parts)))

        # A loop takes long to build, and pays only where it saves much memory.
        is_open = parts[1].shape.as_list()[0] is None and self.is_stackable
        if is_open and 2 * self._patch_elements <= chunks.CHUNK_ELEMENTS:
            return of_chunk(everything)
        return Chunks(parts[1], self._patch_elements, parts[:1]).concatenate(of_chunk, self.dtype)

    def _products(self, images: tf.Tensor, cotangents: tf.Tensor) -> Factored:
        window, groups = self.window, self.window.groups
        *extent, channels, outputs = window.shape
        patches = patches_of(_as_batch(images), window)
        positions = times(sizes_from(cotangents, 1)[:-1])

        def by_position(tensor: tf.Tensor, *sizes: int) -> tf.Tensor:
            return with_rows(tensor, [positions, *sizes], cotangents)

        size = times(extent) * channels
        if groups == 1:
            return Outer(by_position(patches, size), by_position(cotangents, outputs))
        left = tf.transpose(by_position(patches, times(extent), groups, channels), [0, 1, 3, 2, 4])
        return StackedOuter(
            by_position(left, groups, size), by_position(cotangents, groups, outputs // groups)
        )


def has_few_positions(window: FilterWindow, positions: Shape) -> bool:
    """Whether an example's patches are far smaller than the filter, so that plain products win.

    A CPU's kernels for convolutions then spend most of their time on rearranging the filter.
    """
    is_planar = len(window.shape) == 4 and window.groups == 1 and all(positions)
    is_few = is_planar and 4 * times(positions) <= window.shape[-1]
    return is_few and not (devices.has_gpu() or xla.is_compiling())


def has_depthwise_kernels(window: FilterWindow) -> bool:
    is_planar = len(window.shape) == 4 and window.strides[1] == window.strides[2]
    return is_planar and window.groups > 1 == window.shape[2] and set(window.dilations) == {1}


def _depthwise_gradients(
    images: tf.Tensor, cotangents: tf.Tensor, window: FilterWindow
) -> tf.Tensor:
    """The kernel keeps channels apart, so one call serves all examples if they are channels."""

    def side_by_side(part: tf.Tensor) -> tf.Tensor:
        *plane, channels = sizes_from(part, 1)
        depth = -1 if all(static_shape(plane)) else batch * channels
        return tf.reshape(tf.transpose(part, [1, 2, 3, 0, 4]), [*plane, depth])

    (*extent, _, outputs), batch = window.shape, leading_size(cotangents)
    gradients = tf.raw_ops.DepthwiseConv2dNativeBackpropFilter(
        input=side_by_side(images),
        filter_sizes=[*extent, batch * window.groups, outputs // window.groups],
        out_backprop=side_by_side(cotangents),
        strides=window.strides,
        padding=window.padding,
    )
    return tf.transpose(tf.reshape(gradients, [*extent, batch, 1, outputs]), [2, 0, 1, 3, 4])


def _depthwise_by_patches(
    images: tf.Tensor, cotangents: tf.Tensor, window: FilterWindow
) -> tf.Tensor:
    *extent, _, outputs = window.shape
    positions, channels = times(cotangents.shape.as_list()[1:-1]), window.groups
    patches = patches_of(_as_batch(images), window)
    patches = tf.reshape(patches, [-1, positions, times(extent), channels, 1])
    cotangents = tf.reshape(cotangents, [-1, positions, 1, channels, outputs // channels])
    return tf.reshape(tf.reduce_sum(patches * cotangents, 1), [-1, *window.shape])


def _as_batch(part: tf.Tensor) -> tf.Tensor:
    return tf.reshape(part, [-1, *sizes_from(part, 2)])
