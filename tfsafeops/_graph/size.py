"""Sizes that may be unknown until run time, as products of symbols.

Equal sizes are equal in every run. Their `likely` forms also identify symbols that models nearly
always keep equal; that guides a choice, which is then checked at run time.
"""

from fractions import Fraction
from typing import Any, Callable, Dict, FrozenSet, Iterable, NamedTuple, Optional, Tuple, Union

from tfsafeops._tf import tensors, tf


class Symbol:
    """The size of one axis of one tensor."""

    def __init__(self, tensor: tf.Tensor, axis: int, top_level: bool, body: Any = None) -> None:
        self.tensor, self.axis, self.body = tensor, axis, body
        self.top_level = top_level  # outside the model's loops, conds and functions
        self.broadcast_of: FrozenSet[Any] = frozenset()
        self.alike: Optional[Product] = None  # of earlier symbols, which it likely equals
        self.certain = self  # an earlier symbol, once an op turns out to fail unless they are equal
        self._likely = self

    def likely(self) -> "Symbol":
        found = self
        while found._likely is not found:
            found._likely = found._likely._likely
            found = found._likely
        return found


class Product(NamedTuple):
    coefficient: Fraction
    powers: FrozenSet[Tuple[Symbol, int]]


Size = Union[int, Product]


def of_symbol(symbol: Symbol) -> Product:
    return Product(Fraction(1), frozenset({(symbol, 1)}))


def product(sizes: Iterable[Size], over: Iterable[Size] = ()) -> Size:
    """Return the product of `sizes`, divided by that of `over`."""
    numerator = denominator = 1
    powers: Dict[Symbol, int] = {}
    for sign, group in ((1, sizes), (-1, over)):
        for size in group:
            if isinstance(size, Product):
                top, bottom = size.coefficient.numerator, size.coefficient.denominator
                for symbol, power in size.powers:
                    powers[symbol.certain] = powers.get(symbol.certain, 0) + sign * power
            else:
                top, bottom = size, 1
            numerator *= top if sign > 0 else bottom
            denominator *= bottom if sign > 0 else top
    remaining = frozenset(item for item in powers.items() if item[1])
    if not remaining and numerator % denominator == 0:
        return numerator // denominator
    return Product(Fraction(numerator, denominator), remaining)


def symbols(size: Size) -> Dict[Symbol, int]:
    return dict(size.powers) if isinstance(size, Product) else {}


def likely(size: Size) -> Size:
    if not isinstance(size, Product):
        return size
    powers = [(likely(s.alike) if s.alike else of_symbol(s.likely()), n) for s, n in size.powers]
    above = [factor for factor, power in powers for _ in range(power)]
    below = [factor for factor, power in powers for _ in range(-power)]
    return product([Product(size.coefficient, frozenset()), *above], over=below)


def expect_equal(first: Size, second: Size) -> None:
    """Note that two sizes are likely equal, if one symbol is all that tells them apart."""
    pair = _as_quotient(likely(product([first], over=[second])))
    if pair:
        pair[0]._likely = pair[1]


def note_fit(size: Size, number: int) -> None:
    """Learn from an op that fails unless `size` is 1 or `number`, which is larger.

    A reshape with -1 can give `number * wide / rows`, where `wide` is `rows` after broadcasting,
    as against an attention mask. That is a multiple of `number`, so `wide` is `rows`.
    """
    pair = _as_quotient(product([size], over=[number]))
    if pair and of_symbol(pair[1]) in pair[0].broadcast_of:
        pair[0].certain = pair[1]


def _as_quotient(size: Size) -> Optional[Tuple[Symbol, Symbol]]:
    by_power = {power: symbol for symbol, power in symbols(size).items()}
    is_plain = isinstance(size, Product) and size.coefficient == 1 and len(size.powers) == 2
    return (by_power[1], by_power[-1]) if is_plain and set(by_power) == {1, -1} else None


def is_whole(size: Size) -> bool:
    """Say whether `size` is an integer in every run."""
    if not isinstance(size, Product):
        return True
    return size.coefficient.denominator == 1 and all(power > 0 for _, power in size.powers)


def may_be_whole(size: Size) -> bool:
    """Say whether `size` is whole, or has a symbol that could cancel its denominator."""
    return is_whole(size) or any(power > 0 for power in symbols(size).values())


def broadcast_parts(size: Size) -> FrozenSet[Size]:
    """Return the sizes that were broadcast to give `size`."""
    if isinstance(size, Product) and size.coefficient == 1 and len(size.powers) == 1:
        ((symbol, power),) = size.powers
        if power == 1 and symbol.broadcast_of:
            return symbol.broadcast_of
    return frozenset({size})


def is_top_level(size: Size) -> bool:
    return all(symbol.top_level for symbol in symbols(size))


def as_fraction(
    size: Size, read: Callable[[tf.Tensor], tf.Tensor] = lambda tensor: tensor
) -> Tuple[Any, Any]:
    """Return the run-time numerator and denominator of `size`."""
    if not isinstance(size, Product):
        return size, 1
    parts = [size.coefficient.numerator, size.coefficient.denominator]
    for symbol, power in sorted(size.powers, key=lambda item: (item[0].tensor.name, item[0].axis)):
        value = tensors.shape(read(symbol.tensor))[symbol.axis]
        for _ in range(abs(power)):
            parts[power < 0] = parts[power < 0] * value
    return parts[0], parts[1]
