"""Where the examples lie in a tensor."""

from typing import List, NamedTuple, Optional, Tuple

from tfsafeops._per_example.graph.size import (
    Size,
    is_whole,
    likely,
    may_be_whole,
    product,
    symbols,
)


class Layout(NamedTuple):
    """`axis` unfolds to `[outer, examples, inner]`. A factor of None is whatever remains."""

    axis: int
    outer: Optional[Size] = 1
    inner: Optional[Size] = 1

    @property
    def stated(self) -> List[Size]:
        return [factor for factor in (self.outer, self.inner) if factor is not None]

    def remainder(self, size: Size, batch: Size) -> Size:
        """Return what is left of the axis' `size`: 1 if both factors are stated and right."""
        return product([size], over=[batch, *self.stated])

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
        if size == 1 and batch != 1:
            return False
        return bool(symbols(rest)) or (rest == 1 if len(self.stated) == 2 else is_whole(rest))


def unified(first: Layout, second: Layout) -> Optional[Layout]:
    """Return the layout that is both, or None if they may put an entry in different examples."""
    if first.axis != second.axis:
        return None
    pairs = [(first.outer, second.outer), (first.inner, second.inner)]
    agreeing = [a is not None and a == b for a, b in pairs]
    clashing = [isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs]
    if not any(agreeing) or any(clashing):
        return None
    return Layout(first.axis, first.outer or second.outer, first.inner or second.inner)


def repeated(layout: Layout, times: Size = 1, over: Size = 1) -> Optional[Layout]:
    """Return `layout` for an axis that holds `times / over` as many copies of the batch."""
    outer = None if layout.outer is None else product([layout.outer, times], over=[over])
    if isinstance(outer, int):
        return layout._replace(outer=outer)
    if layout.inner is None or (outer is not None and not may_be_whole(likely(outer))):
        return None
    return layout._replace(outer=None)
