"""What a cell holds: inner cells, layers, variables and tensors, at any depth."""

import collections
import functools
import logging
import types
from typing import Any, Callable, Dict, Hashable, Iterable, List, Sequence, Set

from tfsafeops._cells.lifecycle import closure_of, lifecycle
from tfsafeops._graph.solver import reachable
from tfsafeops._tf import cells as internals
from tfsafeops._tf import tf
from tfsafeops.errors import InvalidArgumentError

CONTAINERS = (list, tuple, set, dict, collections.deque)
_OPAQUE = (type, types.ModuleType, logging.Logger)


def is_cell(value: Any) -> bool:
    return (
        not isinstance(value, type)
        and callable(value)
        and (hasattr(type(value), "state_size") or hasattr(value, "state_size"))
    )


def check_is_cell(cell: Any) -> None:
    if not is_cell(cell):
        raise InvalidArgumentError(
            f"cell={cell!r} is not an RNN cell: it must be callable and have a state_size. Pass "
            "an instance, such as tf.nn.rnn_cell.LSTMCell(128)."
        )


def owns_weights(value: Any) -> bool:
    """Whether `value` is a variable, or something that makes and keeps variables."""
    if isinstance(value, _OPAQUE):
        return False
    if internals.is_variable(value) or internals.is_template(value) or is_cell(value):
        return True
    if isinstance(value, tf.Module):
        return True
    return not internals.is_stock(type(value)) and lifecycle(value).use.makes_variables


def holdings(root: Any) -> List[Any]:
    """Return `root` and everything that it refers to, short of the graph and of modules."""
    return _reached(root, _parts)


def _reached(root: Any, parts: Callable[[Any], Iterable[Any]]) -> List[Any]:
    found = {id(root): root}

    def neighbours(key: int) -> List[int]:
        new = {id(part): part for part in parts(found[key])}
        found.update(new)
        return list(new)

    return [found[key] for key in reachable([id(root)], neighbours)]


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, CONTAINERS):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType):
        return _direct_parts([*closure_of(value).values(), *(value.__defaults__ or ())])
    if isinstance(value, _OPAQUE) or not hasattr(value, "__dict__"):
        return []
    if internals.is_stock(type(value)) and not (isinstance(value, tf.Module) or is_cell(value)):
        return []
    return list(vars(value).values())


def _direct_parts(values: List[Any]) -> List[Any]:
    # A lambda often closes over a whole model just to read a setting; that is not the cell's.
    return [value for value in values if owns_weights(value) or isinstance(value, CONTAINERS)]


def _inner_cells(cell: Any) -> List[Any]:
    """Return `cell` and the cells that it wraps or stacks."""

    def parts(value: Any) -> List[Any]:
        held = getattr(value, "__dict__", {}).values() if is_cell(value) else _parts(value)
        return [each for each in held if is_cell(each) or isinstance(each, CONTAINERS)]

    return list(filter(is_cell, _reached(cell, parts)))


def repeated_cells(cells: Sequence[Any]) -> List[List[int]]:
    """Return the groups of positions in `cells` that would share weights.

    It sees through wrappers, nested stacks and shallow copies, and builds nothing.
    """
    positions: Dict[Hashable, Set[int]] = collections.defaultdict(set)
    for position, cell in enumerate(cells):
        for inner in _inner_cells(cell):
            for key in internals.weight_identities(inner):
                positions[key].add(position)
    groups = {tuple(sorted(group)) for group in positions.values() if len(group) > 1}
    return [list(group) for group in sorted(groups)]
