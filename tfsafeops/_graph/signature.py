"""How an op's output axes relate to its input axes, in the manner of an einsum."""

from typing import (
    Any,
    Callable,
    Dict,
    FrozenSet,
    Hashable,
    Iterable,
    NamedTuple,
    Optional,
    Tuple,
    TypeVar,
)

from tfsafeops._graph.size import Size

Labels = Tuple[Hashable, ...]
_Found = TypeVar("_Found")


class Signature(NamedTuple):
    """One label per axis. Along a label, the op treats each position on its own.

    An input that lacks a label is read whole for every position along it. The label None marks
    an axis that has no counterpart. Inputs that are neither listed nor ignored are settings,
    such as a shape or a predicate.
    """

    output: Labels
    inputs: Dict[int, Optional[Labels]]  # None where an input's axes cannot be lined up
    across: FrozenSet[Hashable] = frozenset()  # labels that keep their size but mix positions
    ignored: FrozenSet[int] = frozenset()
    any_rank: bool = False  # the labels describe however many leading axes there are


class UnknownAxes(Exception):
    """A rank or a setting that the signature depends on is unknown while the graph is built."""


def if_known(find: Callable[..., _Found], *args: Any) -> Optional[_Found]:
    try:
        return find(*args)
    except UnknownAxes:
        return None


LEADING: Labels = tuple(range(16))


def unchanged(*indices: int) -> Signature:
    """The signature of an op whose output has the axes of these inputs, whatever they are."""
    return Signature(LEADING, dict.fromkeys(indices, LEADING), any_rank=True)


FIRST_AXIS_KEPT = Signature((0,), {0: (0,)}, any_rank=True)  # for an operand of unknown rank


def aligned(operand_dims: Tuple[Size, ...], output: Labels) -> Labels:
    """Label an operand that is broadcast to `output`."""
    trailing = output[len(output) - len(operand_dims) :]
    return tuple(None if size == 1 else label for size, label in zip(operand_dims, trailing))


def without(output: Labels, changed: Iterable[int]) -> Labels:
    return tuple(None if axis in changed else label for axis, label in enumerate(output))


def by_rows(*operands: int, shared: Iterable[int] = ()) -> Signature:
    """The signature of an op whose first axis is a batch."""
    inputs: Dict = {**dict.fromkeys(operands, ("batch",)), **dict.fromkeys(shared, ())}
    return Signature(("batch",), inputs, any_rank=True)
