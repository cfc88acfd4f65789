"""Telling whether a function would still be traced as it was, without keeping anything alive."""

import collections.abc
import functools
import inspect
import numbers
import re
import weakref
from typing import Any, Dict, Iterator, List, Set, Tuple

import numpy as np

_DEPTH = 8
_MOST_ENTRIES = 10_000
_MOST_IN_ALL = 200_000
_PLAIN = (numbers.Number, str, bytes, type(None), np.generic)
_CONTAINERS = (tuple, list, collections.abc.Mapping)
_LIBRARIES = re.compile(r"(builtins|logging|numpy|tensorflow(_core)?|(tf_)?keras|tfsafeops)(\.|$)")


class Same:
    """Equals another that stands for the same living object."""

    def __init__(self, value: Any) -> None:
        try:
            self._find = weakref.ref(value)
        except TypeError:
            self._find = lambda: None  # type: ignore[assignment]

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Same) and self._find() is other._find() is not None


def snapshot(function: Any) -> Any:
    """Return the settings that a function finds in its closure, its globals and their objects.

    The code that is met on the way names the methods and the private attributes that count.
    """
    names = {"__call__", "call"}
    while True:
        known = set(names)
        found: List[Any] = []
        places: Dict[int, Tuple[int, Any]] = {}  # holds each value, so that no id comes twice
        pending = collections.deque([(None, function, _DEPTH)])
        while pending:
            if len(found) + len(pending) > _MOST_IN_ALL:  # tracing again is quicker
                return Same(None)
            name, value, depth = pending.popleft()
            if isinstance(value, _PLAIN):
                found.append((name, type(value), value))
            elif id(value) in places:
                found.append((name, places[id(value)][0]))
            else:
                places[id(value)] = len(found), value
                inside = _held_by(value, names) if depth and not _is_large(value) else []
                found.append((name, _identity(value), len(inside)))
                pending.extend((key, each, depth - 1) for key, each in inside)
        if names == known:
            return found


def _is_large(value: Any) -> bool:
    return isinstance(value, _CONTAINERS) and len(value) > _MOST_ENTRIES


def _identity(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.size <= _MOST_ENTRIES:
        return value.shape, value.dtype, value.tobytes()
    if _is_large(value):
        return Same(None)
    if isinstance(value, _CONTAINERS) or inspect.ismethod(value):
        return None
    return Same(value) if type(value).__weakrefoffset__ else repr(value)


def _held_by(value: Any, names: Set[str]) -> List[Tuple[Any, Any]]:
    if isinstance(value, collections.abc.Mapping):
        return [(str(key), each) for key, each in value.items()]
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if inspect.ismethod(value):
        return list(enumerate([value.__func__, value.__self__]))
    if isinstance(value, functools.partial):
        return list(enumerate([value.func, value.args, value.keywords]))
    if inspect.isfunction(value):
        found = [_content(each) for each in value.__closure__ or ()]
        if _is_of_a_library(value.__globals__.get("__name__")):  # it may wrap one of the user's
            return list(enumerate(filter(inspect.isroutine, found)))
        own = sorted(set(_names(value.__code__)))
        names.update(own)
        found += [value.__globals__[name] for name in own if name in value.__globals__]
        # Of a module, a class or a set of flags, only what the code names can matter.
        spaces = [
            each for each in found if _is_a_namespace(each) or "FlagValues" in type(each).__name__
        ]
        found += [_setting(space, name) for space in spaces for name in own]
        return list(enumerate([value.__defaults__, *found]))
    if _is_a_namespace(value):
        return []
    classes = [each for each in type(value).__mro__ if not _is_of_a_library(each.__module__)]
    return [
        (name, each.fget if isinstance(each, property) else each)
        for holder in [value, *classes]
        for name, each in getattr(holder, "__dict__", {}).items()
        if name in names or (holder is value and (name[:1] != "_" or isinstance(each, _PLAIN)))
    ]


def _is_of_a_library(module: Any) -> bool:
    return bool(_LIBRARIES.match(str(module)))


def _setting(space: Any, name: str) -> Any:
    if _is_a_namespace(space):
        found = vars(space).get(name)
    else:
        found = space[name].value if name in space else None
    return found if isinstance(found, _PLAIN) else None


def _is_a_namespace(value: Any) -> bool:
    return inspect.ismodule(value) or inspect.isclass(value)


def _names(code: Any) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None
