"""How an op's output axes relate to its input axes, in the manner of an einsum."""

from typing import Dict, FrozenSet, Hashable, List, NamedTuple, Optional, Tuple

from tfsafeops._per_example.graph.size import Size
from tfsafeops._per_example.proof.graph import Node

Labels = Tuple[Hashable, ...]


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


LEADING: Labels = tuple(range(16))


def kinds(names: str) -> FrozenSet[str]:
    return frozenset(names.split())


def unchanged(*indices: int) -> Signature:
    """The signature of an op whose output has the axes of these inputs, whatever they are."""
    return Signature(LEADING, dict.fromkeys(indices, LEADING), any_rank=True)


FIRST_AXIS_KEPT = Signature((0,), {0: (0,)}, any_rank=True)  # for an operand of unknown rank


def dims(node: Node) -> Tuple[Size, ...]:
    if node.dims is None:
        raise UnknownAxes
    return node.dims


def labels(node: Node) -> Labels:
    return tuple(range(len(dims(node))))


def output_rank(node: Node) -> int:
    if node.tensor.shape.ndims is None:
        raise UnknownAxes
    return node.tensor.shape.ndims


def entries(node: Node) -> List[Optional[Size]]:
    """Return the entries of a small integer tensor, with None for each unknown one."""
    if node.value is None:
        raise UnknownAxes
    return list(node.value.flat)


def integers(node: Node) -> List[int]:
    found = [entry for entry in entries(node) if isinstance(entry, int)]
    if len(found) != node.value.size:
        raise UnknownAxes
    return found


def axes(node: Node, rank: int) -> List[int]:
    """Return the entries of `node` as non-negative axes."""
    return [axis % rank for axis in integers(node)] if rank else []


def aligned(operand_dims: Tuple[Size, ...], output: Labels) -> Labels:
    """Label an operand that is broadcast to `output`."""
    trailing = output[len(output) - len(operand_dims) :]
    return tuple(None if size == 1 else label for size, label in zip(operand_dims, trailing))
