"""What the ops that make a row of the items that name it have in common."""

from typing import Any, Callable, Dict, Optional, Tuple

from tfsafeops._graph.layout import Items, Layout, Listing
from tfsafeops._graph.node import Node, dims
from tfsafeops._graph.signature import Labels
from tfsafeops._graph.size import Size
from tfsafeops._ops import placing, ragged
from tfsafeops._ops.coordinates import key_of
from tfsafeops._ops.record import Placing, Trait, define, first
from tfsafeops._ops.sample import Example, Sample
from tfsafeops._tf import tf

Places = Callable[[Node, Layout, Size], Optional[Placing]]


def define_pool(
    types: str, axes: Any, example: Example, traits: Trait = Trait.NONE, **facts: Any
) -> None:
    define(types, axes, example, traits=traits | Trait.POOLS, **facts)


def listed(s: Sample, width: int = 3) -> Tuple[tf.Tensor, tf.Tensor]:
    """Return the coordinates and the values of a sparse batch, in which no row is empty."""
    places = tf.where(tf.concat([s.ids(2, width - 1) > 0, s.ids(1, 1) < 1], 1))
    return places, tf.gather_nd(s.floats(width), places)


def by_coordinates(index: int, *data: int, has_columns: bool = False) -> Places:
    def places(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
        if node.label_of(layout.axis) is not None:
            return None
        within = placing.places_of(node, layout, batch)
        column = layout.axis if has_columns and node.inputs[index].rank != 1 else None
        return placing.scattered(node, index, column, data, within, batch)

    return places


def by_row_splits(node: Node, splits: int, data: int, within: Layout) -> Placing:
    """For an op that takes a ragged tensor apart, whose rows are laid out as `within`."""
    bounds = node.inputs[splits]
    listing = Listing(
        ("rows", key_of(bounds)),
        dims(node.inputs[data])[0],
        lambda: tf.ragged.row_splits_to_segment_ids(bounds.tensor),
    )
    inputs = {data: Layout(0, items=Items(listing, within)), splits: None}
    return ragged.by_splits(bounds, within)._replace(inputs=inputs)


def rank_is_fixed(index: int) -> Callable[[Node, int, int], bool]:
    """The number of coordinates is a rank, which is the same in every batch."""
    return lambda node, at, axis: at == index and axis == len(dims(node.inputs[at])) - 1 > 0


def item_labels(count: int) -> Labels:
    return tuple(("item", axis) for axis in range(count))


SUMMING: Dict[str, Any] = {"traits": Trait.SUMS, "keeps_zero": first}
