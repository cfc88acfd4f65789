"""Whose each item is in a run, and a place for it among its example's items."""

from typing import Any, Callable, NamedTuple, Tuple

from tfsafeops._graph.layout import Layout
from tfsafeops._graph.size import Size
from tfsafeops._tf import tf, xla

Evaluate = Callable[[Size], Tuple[Any, Any]]


class Slots(NamedTuple):
    """Where each item goes if every example has room for `width`. One with no example gets -1."""

    numbers: tf.Tensor
    width: tf.Tensor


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


def slots(owned_by: tf.Tensor, count: Any) -> Slots:
    sizes = tf.unsorted_segment_sum(tf.ones_like(owned_by), owned_by, count + 1)
    places = tf.range(tf.size(owned_by))
    if xla.is_compiling():  # no size may depend on values
        width, ranks = tf.size(owned_by), places
    else:
        width = tf.reduce_max(sizes[:-1])
        in_order = tf.cond(
            tf.reduce_all(owned_by[:-1] <= owned_by[1:]),
            lambda: places,
            lambda: tf.invert_permutation(tf.argsort(owned_by)),
        )
        ranks = in_order - tf.gather(tf.cumsum(sizes, exclusive=True), owned_by)
    width = tf.maximum(width, 1)
    return Slots(tf.where_v2(owned_by < count, owned_by * width + ranks, -1), width)
