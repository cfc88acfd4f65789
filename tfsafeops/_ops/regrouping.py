"""Where the examples lay before a reshape."""

from typing import Any, List, Optional, Sequence

from tfsafeops._graph.layout import Layout
from tfsafeops._graph.size import Size, is_top_level, likely, may_be_whole, product, symbols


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


def regrouped(
    output: Sequence[Size], operand: Optional[Sequence[Size]], layout: Layout, batch: Size
) -> Optional[Layout]:
    """Return the layout before a reshape from the sizes `operand` to the sizes `output`."""
    found = _factors_before(output, operand, layout._replace(items=None), layout.units(batch))
    return found and found._replace(items=layout.items)


def _factors_before(
    output: Sequence[Size], operand: Optional[Sequence[Size]], layout: Layout, batch: Size
) -> Optional[Layout]:
    outer, inner = layout.factors(output[layout.axis], batch)
    before = product([*output[: layout.axis], outer])
    after = product([inner, *output[layout.axis + 1 :]])
    if operand is None:
        return Layout(0, 1, None) if before == 1 else None
    batch_symbols = {s for s, power in symbols(likely(batch)).items() if power > 0}
    holders = [i for i, size in enumerate(operand) if batch_symbols & set(symbols(likely(size)))]
    doubtful: List[Any] = []
    last_resorts: List[Layout] = []
    for axis, size in enumerate(operand):
        factors = product([before], over=operand[:axis]), product([after], over=operand[axis + 1 :])
        guesses = [likely(factor) for factor in factors]
        if holders in ([], [axis]):
            last_resorts += _one_factor_open(axis, factors, size, batch)
        if size == 1 or not all(map(may_be_whole, guesses)):
            continue
        if all(power > 0 for guess in guesses for power in symbols(guess).values()):
            return _settled(axis, *factors)
        if any(isinstance(factor, int) for factor in factors) and holders in ([], [axis]):
            doubtful.append(_settled(axis, *factors))
    doubtful = doubtful or sorted(last_resorts, key=lambda each: each.stated != [1])[:1]
    return doubtful[0] if len(doubtful) == 1 else None


def _one_factor_open(axis: int, factors: Sequence[Size], size: Size, batch: Size) -> List[Layout]:
    """Return the layout that holds if sizes which only a run knows make up one of `factors`."""
    outer, inner = (factor if isinstance(factor, int) else None for factor in factors)
    layout = Layout(axis, outer, inner)
    is_open = len(layout.stated) == 1 and any(map(symbols, factors))
    return [layout] if is_open and layout.may_fit(size, batch) else []
