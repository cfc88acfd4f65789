"""Whose each item is in a run, and a place for it among its example's items."""

from typing import Any, Callable, List, Sequence, Tuple

from tfsafeops._graph.layout import Layout
from tfsafeops._graph.shapes import sizes_of
from tfsafeops._graph.size import Size
from tfsafeops._tf import tf, xla

Evaluate = Callable[[Size], Tuple[Any, Any]]


def owners(places: tf.Tensor, within: Layout, count: Any, evaluate: Evaluate) -> tf.Tensor:
    """Return the example at each of `places`, or `count` for none. No op fails on a bad one."""
    assert within.inner is not None
    known = None
    if within.items is not None:
        known = owners(within.items.listing.places(), within.items.within, count, evaluate)
    units = count if known is None else tf.size(known)
    places = tf.cast(tf.reshape(places, [-1]), tf.int32)
    unit = places if within.inner == 1 else places // tf.maximum(evaluate(within.inner)[0], 1)
    if within.outer != 1:
        unit %= tf.maximum(units, 1)
    unit = tf.where_v2((places >= 0) & (unit < units), unit, units)
    return unit if known is None else tf.gather(tf.concat([known, [count]], 0), unit)


def in_order(owned_by: tf.Tensor) -> tf.Tensor:
    """Return the places of the first example's items, then those of the second's, and so on."""
    is_sorted = tf.reduce_all(owned_by[:-1] <= owned_by[1:])
    return tf.cond(is_sorted, lambda: tf.range(tf.size(owned_by)), lambda: tf.argsort(owned_by))


def padded(tensors: Sequence[tf.Tensor], owned_by: tf.Tensor, count: Any) -> List[tf.Tensor]:
    """Turn each `[items, ...]` into `[examples, most items, ...]`, with zeros after the items."""
    sizes = tf.unsorted_segment_sum(tf.ones_like(owned_by), owned_by, count + 1)
    if xla.is_compiling():  # no size may depend on values
        width, ranks = tf.size(owned_by), tf.range(tf.size(owned_by))
    else:
        width, starts = tf.reduce_max(sizes[:-1]), tf.cumsum(sizes, exclusive=True)
        ranks = tf.invert_permutation(in_order(owned_by)) - tf.gather(starts, owned_by)
    width = tf.maximum(width, 1)
    slots = tf.where_v2(owned_by < count, owned_by * width + ranks, -1)
    flat = (tf.unsorted_segment_sum(each, slots, count * width) for each in tensors)
    return [tf.reshape(f, [count, width, *sizes_of(t)[1:]]) for f, t in zip(flat, tensors)]
