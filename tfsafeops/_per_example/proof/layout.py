"""Where the examples lie in a tensor, and how that changes when axes are regrouped."""

from typing import Callable, Dict, List, NamedTuple, Optional, Tuple

from tfsafeops._per_example.graph.size import (
    Size,
    is_top_level,
    is_whole,
    likely,
    may_be_whole,
    product,
    symbols,
)
from tfsafeops._per_example.proof.graph import Node
from tfsafeops._per_example.proof.signature import UnknownAxes, axes, dims, entries, integers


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


def _settled(axis: int, outer: Size, inner: Size) -> Optional[Layout]:
    """Return a layout for exact factors, stated in terms that hold throughout the graph."""
    exact = [factor if isinstance(factor, int) else None for factor in (outer, inner)]
    if exact == [None, None]:
        if not is_top_level(inner) and not is_top_level(outer):
            return None
        exact = [None, inner] if is_top_level(inner) else [outer, None]  # type: ignore[list-item]
    # A likely constant is claimed too: it is checked wherever the layout is relied on.
    claims = [f if isinstance(f, int) else None for f in (likely(outer), likely(inner))]
    return Layout(axis, exact[0] or claims[0], exact[1] or claims[1])


def _reshape(node: Node, index: int, layout: Layout, batch: Size) -> Optional[Layout]:
    output, operand = dims(node), node.inputs[0].dims
    outer, inner = layout.factors(output[layout.axis], batch)
    before = product([*output[: layout.axis], outer])
    after = product([inner, *output[layout.axis + 1 :]])
    if operand is None:
        return Layout(0, 1, None) if before == 1 else None
    batch_symbols = {s for s, power in symbols(likely(batch)).items() if power > 0}
    holders = [i for i, size in enumerate(operand) if batch_symbols & set(symbols(likely(size)))]
    doubtful = []
    for axis, size in enumerate(operand):
        factors = product([before], over=operand[:axis]), product([after], over=operand[axis + 1 :])
        guesses = [likely(factor) for factor in factors]
        if size == 1 or not all(map(may_be_whole, guesses)):
            continue
        if all(power > 0 for guess in guesses for power in symbols(guess).values()):
            return _settled(axis, *factors)
        if any(isinstance(factor, int) for factor in factors) and holders in ([], [axis]):
            doubtful.append(_settled(axis, *factors))
    return doubtful[0] if len(doubtful) == 1 else None


def _repeated(layout: Layout, times: Size = 1, over: Size = 1) -> Optional[Layout]:
    """Return `layout` for an axis that holds `times / over` as many copies of the batch."""
    outer = None if layout.outer is None else product([layout.outer, times], over=[over])
    if isinstance(outer, int):
        return layout._replace(outer=outer)
    if layout.inner is None or (outer is not None and not may_be_whole(likely(outer))):
        return None
    return layout._replace(outer=None)


def tiles_whole(node: Node, layout: Layout) -> bool:
    """Say whether a tile gives each example whole copies of its input."""
    size = dims(node.inputs[0])[layout.axis]
    return isinstance(size, int) and isinstance(layout.inner, int) and layout.inner % size == 0


def _tile(node: Node, index: int, layout: Layout, batch: Size) -> Optional[Layout]:
    copies = entries(node.inputs[1])[layout.axis]
    return None if copies is None else _repeated(layout, over=copies)


def _concat(node: Node, index: int, layout: Layout, batch: Size) -> Optional[Layout]:
    """Follow whole batches that were stacked, as a siamese network does."""
    parts = node.inputs[:-1]
    sizes = {dims(part)[layout.axis] for part in parts}
    if len({likely(size) for size in sizes}) > 1:
        return None
    # Parts that are only likely equal must each be pinned to an exact size by the layout.
    found = _repeated(layout, over=len(parts))
    return found if found and (len(sizes) == 1 or len(found.stated) == 2) else None


def _blocks(node: Node) -> Size:
    return product(integers(node.inputs[1]))


def _split(node: Node, index: int, layout: Layout, batch: Size) -> Optional[Layout]:
    if axes(node.inputs[0], len(dims(node))) != [layout.axis]:
        raise UnknownAxes
    return _repeated(layout, times=len(node.op.outputs))


REGROUPINGS: Dict[str, Callable[[Node, int, Layout, Size], Optional[Layout]]] = {
    "BatchToSpaceND": lambda node, _, layout, batch: _repeated(layout, times=_blocks(node)),
    "ConcatV2": _concat,
    "Reshape": _reshape,
    "SpaceToBatchND": lambda node, _, layout, batch: _repeated(layout, over=_blocks(node)),
    "Split": _split,
    "Tile": _tile,
}
