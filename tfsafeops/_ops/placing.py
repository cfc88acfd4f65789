"""Where the examples lie around an op that scatters or picks entries by their coordinates.

The coordinates prove it where they are seen to be the same. Otherwise it is a claim for a run.
"""

from typing import Callable, Iterable, List, Optional, Tuple

from tfsafeops._graph.layout import Items, Layout, Listing, unified
from tfsafeops._graph.node import Node, dims
from tfsafeops._graph.size import Size, likely, product
from tfsafeops._graph.solver import reachable
from tfsafeops._ops import ragged
from tfsafeops._ops.coordinates import (
    Column,
    IndexPath,
    chosen,
    key_of,
    listing_of,
    listing_of_part,
)
from tfsafeops._ops.record import Claim, CoordinateUse, Placing, Trait, behind, has, is_a
from tfsafeops._ops.regrouping import regrouped
from tfsafeops._ops.sources import VARIABLE
from tfsafeops._tf import tf

_DISTINCT = "distinct"


def inputs_named(node: Node, *endings: str) -> List[int]:
    """Return the positions of the inputs whose names in the op's definition end in that way."""
    names = []
    for each in node.op.op_def.input_arg:
        count = len(node.attr(each.type_list_attr)) if each.type_list_attr else 1
        names += [each.name] * (node.attr(each.number_attr) if each.number_attr else count)
    return [index for index, name in enumerate(names) if name.endswith(endings)]


def places_of(node: Node, layout: Layout, batch: Size) -> Layout:
    """Return the layout of the axis of `node` alone, with its inner factor stated."""
    inner = layout.factors(dims(node)[layout.axis], batch)[1]
    return layout._replace(axis=0, inner=inner)


def scattered(
    node: Node, index: int, column: Column, data: Iterable[int], within: Layout, batch: Size
) -> Optional[Placing]:
    """For an op that sends each entry of its `data` to the place that input `index` names."""
    indices, data = node.inputs[index], list(data)
    path = IndexPath(node, indices, column)
    sizes = dims(indices) if column is None else dims(indices)[:-1]
    found: Optional[Layout]
    found, is_exact = path.lift(within, batch)
    is_bare = len(path.steps) == 1 and path.lists and not has(path.lists[0], Trait.LISTS)
    padded = is_bare and data and not within.items and _padded(node.inputs[data[0]], sizes, batch)
    if padded:
        found, is_exact = padded, False
    elif len(sizes) != 1:
        found = None if found.items else regrouped([product(sizes)], sizes, found, batch)
    if found is None:
        return None
    claims = []
    if not is_exact:
        claims.append(Claim(Items(listing_of(indices, column), within), _flat(found, sizes, batch)))
    lists = [] if padded else path.lists
    return Placing(dict.fromkeys([index, *data], found), path.uses, lists, claims)


def by_coordinates(
    index: int, *data: int, has_columns: bool = False
) -> Callable[[Node, Layout, Size], Optional[Placing]]:
    """Return the `places` of an op that scatters along its axes without a label.

    Any of `data` may be one number for all entries, or be absent.
    """

    def places(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
        if node.signature is None or node.label_of(layout.axis) is not None:
            return None
        column = layout.axis if has_columns and node.inputs[index].rank != 1 else None
        sent = filter(node.signature.inputs.get, data)
        return scattered(node, index, column, sent, places_of(node, layout, batch), batch)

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


def is_a_rank(node: Node, index: int, axis: int) -> bool:
    """The number of coordinates in input 0 is a rank, which is the same in every batch."""
    return index == 0 and axis == len(dims(node.inputs[0])) - 1 > 0


def each_scattered(
    node: Node, pairs: Iterable[Tuple[int, int]], column: Column, within: Layout, batch: Size
) -> Optional[Placing]:
    """For an op with several `pairs` of inputs: the places, and the entries that go there."""
    found = [scattered(node, index, column, [data], within, batch) for index, data in pairs]
    parts = list(filter(None, found))
    if len(parts) < len(found):
        return None
    return Placing(
        {index: layout for part in parts for index, layout in part.inputs.items()},
        [use for part in parts for use in part.uses],
        [each for part in parts for each in part.lists],
        [claim for part in parts for claim in part.claims],
    )


def picked(
    node: Node, columns: List[Column], layout: Layout, batch: Size, index: int = 1, data: int = 0
) -> Optional[Placing]:
    """For a gather. The `columns` of its indices go to the first axes of its table."""
    table, indices = node.inputs[data], node.inputs[index]
    sizes = dims(indices) if columns == [None] else dims(indices)[:-1]
    if layout.axis >= len(sizes):
        return None
    if columns == [None] and is_distinct_place(indices):
        return among_distinct(node, layout)
    if layout.items is None and is_a(behind(table, Trait.KEEPS_ORDER), VARIABLE):
        return None
    own = _flat(layout, sizes, batch)
    paths = [IndexPath(node, indices, column) for column in columns]
    lowered = [path.lower(own) for path in paths]
    found = next((each._replace(axis=axis) for axis, each in enumerate(lowered) if each), None)
    flags = _mask_of(paths)
    if found is None and (layout.items or (flags and _marks_one_each(flags))):
        found = _likely_layout(table, len(columns), layout.items, batch, flags is not None)
    if found is None or not found.may_fit(dims(table)[found.axis], batch):
        return None
    path, within = paths[found.axis], places_of(table, found, batch)
    lifted, is_exact = path.lift(within, batch)
    claims = []
    if not (is_exact and unified(lifted, own)):
        claims.append(Claim(Items(listing_of(indices, columns[found.axis]), within), own))
    return Placing({data: found, index: layout}, path.uses, [], claims)


def _mask_of(paths: List[IndexPath]) -> Optional[Node]:
    """Return the flags, if a gather takes the entries of its table at which these are true."""
    last = paths[0].uses[-1].coordinates
    return last.inputs[0] if last.kind == "Where" and last.inputs[0].rank == len(paths) else None


def _marks_one_each(flags: Node) -> bool:
    """Say whether each example likely has as many true flags as any other."""
    return behind(flags, Trait.KEEPS_ORDER).kind == "OneHot"


def flagged(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    """For the op that lists the coordinates of the flags that are true."""
    flags, (listing, _) = node.inputs[0], chosen(node, 0)
    if layout.axis:
        return None
    within = layout.places_listed_by(listing.key)
    if within:
        found = regrouped([product(dims(flags))], dims(flags), within, batch)
        return found and Placing({0: found}, [_own_rows_of(node, found)])
    found = _likely_layout(flags, len(dims(flags)), layout.items, batch, True)
    if not found or not (layout.items or _marks_one_each(flags)):
        return None
    items = Items(listing_of(node, found.axis), places_of(flags, found, batch))
    claim = Claim(items, places_of(node, layout, batch))
    return Placing({0: found}, [_own_rows_of(node, found)], claims=[claim])


def _own_rows_of(where: Node, flags: Layout) -> CoordinateUse:
    """Say which column holds the examples' positions, whoever reads it."""
    return CoordinateUse(where, where, None if dims(where)[1] == 1 else flags.axis)


def partitioned(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    """For a part that is sent back to its places, or in which each example picks one step."""
    numbers, listing = node.inputs[1], listing_of_part(node)
    within = None if layout.axis else layout.places_listed_by(listing.key)
    if within:
        return Placing({0: within, 1: within}) if numbers.rank == 1 else None
    found = _padded(numbers, dims(numbers), batch)
    if layout.axis or not found or not _marks_one_each(numbers):
        return None
    items = Items(listing, _flat(found, dims(numbers), batch))
    return Placing({0: found, 1: found}, claims=[Claim(items, places_of(node, layout, batch))])


def stitched(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    """For an op whose first half of inputs gives places to the entries of the second."""
    if layout.axis:
        return None
    half = len(node.inputs) // 2
    pairs = [(index, half + index) for index in range(half)]
    return each_scattered(node, pairs, None, places_of(node, layout, batch), batch)


def is_distinct_place(indices: Node) -> bool:
    """Say whether `indices` are what `tf.unique` gives to find each id among the distinct ones."""
    source = behind(indices)
    return source.kind == "Unique" and source.tensor.value_index == 1


def among_distinct(node: Node, layout: Layout) -> Placing:
    """Several examples may read a row of the table, which is made of that row's id alone."""
    places = behind(node.inputs[1])
    listing = Listing((_DISTINCT, places.op, places.body), dims(node.inputs[0])[0], lambda: None)
    return Placing({0: Layout(0, items=Items(listing, layout)), 1: None})


def before_distinct(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    within = layout.places_listed_by((_DISTINCT, node.op, node.body))
    return Placing({0: within}) if within and not node.tensor.value_index else None


def is_distinct(layout: Layout) -> bool:
    """Say whether the axis runs over distinct ids, which belong to no one example."""
    key = layout.items and layout.items.listing.key
    return isinstance(key, tuple) and key[0] == _DISTINCT


def _flat(layout: Layout, sizes: Iterable[Size], batch: Size) -> Layout:
    """Return the layout of all entries of some axes, in order."""
    sizes = list(sizes)
    outer, inner = layout.factors(sizes[layout.axis], batch)
    before, after = sizes[: layout.axis], sizes[layout.axis + 1 :]
    return Layout(0, product([*before, outer]), product([inner, *after]), layout.items)


def _likely_layout(
    node: Node, rank: int, items: Optional[Items], batch: Size, is_of_the_batch: bool
) -> Optional[Layout]:
    """Guess where the examples lie in the first axes of a tensor from which `items` are picked."""
    sizes, within = dims(node)[:rank], items.within if items else Layout(0)
    is_nested = within.items is not None and rank == 1
    if is_nested and node.reads_feeds and likely(sizes[0]) == likely(within.units(batch)):
        return within
    if not (is_of_the_batch or node.holds_batch_data):
        return None
    return _padded(node, sizes, batch) or (within if is_nested else Layout(0))


def _padded(node: Node, sizes: Iterable[Size], batch: Size) -> Optional[Layout]:
    """Guess the layout of first axes that have the same room for every example, if they seem to."""
    sizes = list(sizes)
    size, flattened = sizes[0], len(sizes) == 1
    if flattened:
        sizes = _before_flattening(node)
    if len(sizes) < 2:
        return None
    is_second = likely(sizes[1]) == likely(batch) != likely(sizes[0])
    if flattened:
        rest = product([size], over=[sizes[int(is_second)]])
        known = rest if isinstance(rest, int) else None
        return Layout(0, known, 1) if is_second else Layout(0, 1, known)
    return Layout(int(is_second))


def _before_flattening(node: Node) -> List[Size]:
    """Return the sizes that a reshape joined into the first axis of `node`, if one did."""

    def reshaped_from(each: Node, axis: int) -> List[Size]:
        is_first = each.kind == "Reshape" and axis == 0 and each.dims
        return list(each.inputs[0].dims or ()) if is_first else []

    def earlier(place: Tuple[Node, int]) -> List[Tuple[Node, int]]:
        each, axis = place
        if axis >= (each.rank or 0):
            return []
        return [(each.inputs[0], 0)] if reshaped_from(*place) else each.axes_behind(axis)

    for each, axis in reachable([(node, 0)], earlier):
        before = reshaped_from(each, axis)
        if before and likely(before[0]) != likely(dims(each)[0]):
            return before
    return []
