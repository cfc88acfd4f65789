"""The patches of images that a convolution's filter moves over."""

from typing import List, NamedTuple, Sequence, Tuple

import numpy as np

from tfsafeops._graph.shapes import as_matrix, sizes_of, times, with_rows
from tfsafeops._tf import devices, tf

_LONG_RUN = 16  # numbers that a gather copies in about the time that it takes to start a copy


class FilterWindow(NamedTuple):
    """How a filter of `shape` moves over images whose channels come last."""

    shape: Tuple[int, ...]
    strides: Tuple[int, ...]
    dilations: Tuple[int, ...]
    padding: str
    groups: int  # of channels, each with its own share of the filter's outputs


def patches_of(images: tf.Tensor, window: FilterWindow) -> tf.Tensor:
    """Return what the filter reads at each position, with the taps before the channels."""

    def planar(
        planes: tf.Tensor, sizes: Sequence[int], strides: Sequence[int], rates: Sequence[int]
    ) -> tf.Tensor:
        if planes.shape[1:].num_elements() and not devices.has_gpu():
            return _gathered(planes, sizes, strides, rates, window.padding)
        ksizes, strides, rates = ([1, *each, 1] for each in (sizes, strides, rates))
        return tf.raw_ops.ExtractImagePatches(
            images=planes, ksizes=ksizes, strides=strides, rates=rates, padding=window.padding
        )

    extent = window.shape[:-2]
    settings = extent, window.strides[1:-1], window.dilations[1:-1]
    if len(extent) == 2:
        return planar(images, *settings)
    # XLA has no op for volumes, so the patches of each plane are joined along the depth.
    batch, depth, *plane = sizes_of(images)
    flat = planar(tf.reshape(images, [batch * depth, *plane]), *(each[1:] for each in settings))
    _, height, width, entries = sizes_of(flat)
    columns = tf.reshape(flat, [batch, depth, height * width, entries])
    return planar(columns, *([each[0], 1] for each in settings))


def _gathered(
    planes: tf.Tensor,
    sizes: Sequence[int],
    strides: Sequence[int],
    rates: Sequence[int],
    padding: str,
) -> tf.Tensor:
    """`ExtractImagePatches` by a gather, which copies runs of numbers and not single ones.

    With few channels a run is a whole row of a patch. It is taken from a copy of the image that is
    shifted until the row starts at a multiple of its length.
    """
    *plane, channels = planes.shape.as_list()[1:]
    axes = [_pixels_read(*each, padding) for each in zip(plane, sizes, strides, rates)]
    (top_and_bottom, rows), (left_and_right, columns) = axes
    run = sizes[1] if rates[1] == 1 and channels < _LONG_RUN else 1
    left_and_right[1] += -(plane[1] + sum(left_and_right)) % run
    across = (plane[1] + sum(left_and_right)) // run
    count = (plane[0] + sum(top_and_bottom)) * across
    shifts, copy = np.unique(columns[:, ::run] % run, return_inverse=True)
    top_and_bottom[1] += int(shifts.any())
    margins = [[0, 0], top_and_bottom, left_and_right, [0, 0]]
    table = tf.pad(planes, margins) if np.any(margins) else planes
    if shifts.any():
        flat, length = as_matrix(table), count * run * channels
        table = tf.concat([tf.slice(flat, [0, at], [-1, length]) for at in shifts * channels], 1)
    table = with_rows(table, [len(shifts) * count, run * channels], planes)
    in_row = copy.reshape(len(columns), -1) * count + columns[:, ::run] // run
    places = tf.add(np.int32(rows * across)[:, None, :, None], np.int32(in_row)[:, None])
    shape = [len(rows), len(columns), times(sizes) * channels]
    return with_rows(tf.gather(table, places, axis=1), shape, planes)


def added_into_images(patches: tf.Tensor, plane: Sequence[int], window: FilterWindow) -> tf.Tensor:
    """The gradient of `patches_of`, given `[images, positions * taps, channels]` of a `plane`."""
    settings = plane, window.shape[:2], window.strides[1:3], window.dilations[1:3]
    axes = [_pixels_read(*each, window.padding) for each in zip(*settings)]
    rows, columns = (pixels - margins[0] for margins, pixels in axes)
    rows, columns = rows[:, None, :, None], columns[:, None]
    is_inside = (rows >= 0) & (rows < plane[0]) & (columns >= 0) & (columns < plane[1])
    pixels = np.where(is_inside, rows * plane[1] + columns, -1).ravel()
    if not np.array_equal(pixels, range(times(plane))):
        sums = tf.unsorted_segment_sum(tf.transpose(patches, [1, 0, 2]), pixels, times(plane))
        patches = tf.transpose(sums, [1, 0, 2])
    return tf.reshape(patches, [-1, *plane, window.shape[2]])


def _pixels_read(
    length: int, size: int, stride: int, rate: int, padding: str
) -> Tuple[List[int], np.ndarray]:
    """Along one axis, return the margins and the padded pixel for each position and tap."""
    reach = (size - 1) * rate + 1
    count = -(-(length if padding == "SAME" else length - reach + 1) // stride)
    missing = max((count - 1) * stride + reach - length, 0)
    pixels = np.add.outer(np.arange(count) * stride, np.arange(size) * rate)
    return [missing // 2, missing - missing // 2], pixels
