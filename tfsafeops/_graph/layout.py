"""Where the examples lie in a tensor."""

from typing import Any, Callable, Hashable, List, NamedTuple, Optional, Tuple

from tfsafeops._graph.size import Size, is_whole, likely, may_be_whole, product, symbols


class Listing:
    """Entries that each name a place along another axis, as segment ids do.

    Those with equal keys name the same places in every run. With `is_bounded`, the key fixes the
    size of that axis too.
    """

    def __init__(
        self, key: Hashable, count: Size, places: Callable[[], Any], is_bounded: bool = False
    ) -> None:
        self.key, self.count, self.places, self.is_bounded = key, count, places, is_bounded

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Listing) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


class Items(NamedTuple):
    """Each belongs to the example that has its place, in an axis that is laid out as `within`."""

    listing: Listing
    within: Any  # a Layout whose inner factor is stated


class Layout(NamedTuple):
    """`axis` unfolds to `[outer, examples, inner]`. A factor of None is whatever remains.

    With `items`, these take the place of the examples, and only a run knows whose each one is.
    """

    axis: int
    outer: Optional[Size] = 1
    inner: Optional[Size] = 1
    items: Optional[Items] = None

    @property
    def is_plain(self) -> bool:
        """Whether the axis has one position for each example."""
        return self[1:] == (1, 1, None)

    def places_listed_by(self, key: Hashable) -> Optional["Layout"]:
        """Return the layout of the items' places, if the axis is just the listing with `key`."""
        if self.items and self.items.listing.key == key and (self.outer, self.inner) == (1, 1):
            return self.items.within
        return None

    def units(self, batch: Size) -> Size:
        return batch if self.items is None else self.items.listing.count

    @property
    def stated(self) -> List[Size]:
        return [factor for factor in (self.outer, self.inner) if factor is not None]

    def remainder(self, size: Size, batch: Size) -> Size:
        """Return what is left of the axis' `size`: 1 if both factors are stated and right."""
        return product([size], over=[self.units(batch), *self.stated])

    def factors(self, size: Size, batch: Size) -> Tuple[Size, Size]:
        rest = self.remainder(size, batch)
        return self.outer or rest, self.inner or rest

    def follows_from(self, size: Size, batch: Size) -> bool:
        """Say whether an axis of `size` unfolds this way in every run."""
        rest = self.remainder(size, batch)
        whole = all(map(is_whole, self.stated))
        return whole and (rest == 1 if len(self.stated) == 2 else is_whole(rest))

    def may_fit(self, size: Size, batch: Size) -> bool:
        rest = self.remainder(size, batch)
        if size == 1 and self.units(batch) != 1:
            return False
        return bool(symbols(rest)) or (rest == 1 if len(self.stated) == 2 else is_whole(rest))


def unified(first: Layout, second: Layout) -> Optional[Layout]:
    """Return the layout that is both, or None if they may put an entry in different examples."""
    if first.axis != second.axis or not _agree(first.items, second.items):
        return None
    pairs = [(first.outer, second.outer), (first.inner, second.inner)]
    agreeing = [a is not None and a == b for a, b in pairs]
    clashing = [isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs]
    if not any(agreeing) or any(clashing):
        return None
    return first._replace(outer=first.outer or second.outer, inner=first.inner or second.inner)


def _agree(first: Optional[Items], second: Optional[Items]) -> bool:
    if first is None or second is None or first.listing != second.listing:
        return first == second
    is_fixed = first.listing.is_bounded or first.within.inner == second.within.inner
    return is_fixed and unified(first.within, second.within) is not None


def repeated(layout: Layout, times: Size = 1, over: Size = 1) -> Optional[Layout]:
    """Return `layout` for an axis that holds `times / over` as many copies of the batch."""
    outer = None if layout.outer is None else product([layout.outer, times], over=[over])
    if isinstance(outer, int):
        return layout._replace(outer=outer)
    if layout.inner is None or (outer is not None and not may_be_whole(likely(outer))):
        return None
    return layout._replace(outer=None)
