"""What a cell holds: inner cells, layers, variables and tensors, at any depth."""

import collections
import functools
import logging
import types
from typing import Any, Dict, Hashable, Iterable, Iterator, List, Sequence, Set

from tfsafeops._cells.lifecycle import closure_of, lifecycle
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


def holdings(root: Any) -> Iterator[Any]:
    """Yield `root` and everything that it refers to, short of the graph and of modules."""
    seen = {id(root): root}
    pending = [root]
    while pending:
        value = pending.pop()
        yield value
        for part in _parts(value):
            if id(part) not in seen:
                seen[id(part)] = part
                pending.append(part)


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


def inner_cells(cell: Any) -> List[Any]:
    """Return `cell` and the cells that it wraps or stacks."""
    found = {id(cell): cell}
    pending = [cell]
    while pending:
        value = pending.pop()
        if is_cell(value):
            parts = list(getattr(value, "__dict__", {}).values())
        else:
            parts = list(_parts(value))
        for part in parts:
            if id(part) not in found and (is_cell(part) or isinstance(part, CONTAINERS)):
                found[id(part)] = part
                pending.append(part)
    return [value for value in found.values() if is_cell(value)]


def repeated_cells(cells: Sequence[Any]) -> List[List[int]]:
    """Return the groups of positions in `cells` that would share weights.

    It sees through wrappers, nested stacks and shallow copies, and builds nothing.
    """
    positions: Dict[Hashable, Set[int]] = collections.defaultdict(set)
    for position, cell in enumerate(cells):
        for inner in inner_cells(cell):
            for key in internals.weight_identities(inner):
                positions[key].add(position)
    groups = {tuple(sorted(group)) for group in positions.values() if len(group) > 1}
    return [list(group) for group in sorted(groups)]
