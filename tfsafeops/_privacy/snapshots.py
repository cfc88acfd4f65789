"""Telling whether a function would still be traced as it was, without keeping anything alive."""

import collections.abc
import functools
import inspect
import numbers
import weakref
from typing import Any, Iterator, List, Tuple

import numpy as np

_DEPTH = 4
_MOST_ENTRIES = 10_000
_PLAIN = (numbers.Number, str, bytes, type(None), np.generic)


class Same:
    """Equals another that stands for the same living object."""

    def __init__(self, value: Any) -> None:
        try:
            self._find = weakref.ref(value)
        except TypeError:
            self._find = lambda: None  # type: ignore[assignment]

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Same) and self._find() is other._find() is not None


def snapshot(value: Any, depth: int = _DEPTH) -> Any:
    """Return the settings that a function finds in its closure, its globals and their objects."""
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, np.ndarray) and value.size <= _MOST_ENTRIES:
        return value.shape, value.dtype, value.tobytes()
    is_container = isinstance(value, (tuple, list, collections.abc.Mapping))
    if is_container and len(value) > _MOST_ENTRIES:
        return Same(None)
    inside = [(name, snapshot(each, depth - 1)) for name, each in _held_by(value)] if depth else []
    return inside if is_container or inspect.ismethod(value) else (Same(value), inside)


def _held_by(value: Any) -> List[Tuple[Any, Any]]:
    if isinstance(value, collections.abc.Mapping):
        return [(str(key), each) for key, each in value.items()]
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if inspect.ismethod(value):
        return list(enumerate([value.__func__, value.__self__]))
    if isinstance(value, functools.partial):
        return list(enumerate([value.func, value.args, value.keywords]))
    if inspect.isfunction(value):
        names = sorted(set(_names(value.__code__)))
        found = [_content(each) for each in value.__closure__ or ()]
        found += [value.__globals__[name] for name in names if name in value.__globals__]
        # Of a module, a class or a set of flags, only what the code names can matter.
        spaces = [
            each for each in found if _is_a_namespace(each) or "FlagValues" in type(each).__name__
        ]
        found += [_setting(space, name) for space in spaces for name in names]
        return list(enumerate([value.__defaults__, *found]))
    attributes = {} if _is_a_namespace(value) else getattr(value, "__dict__", {})
    return [(n, each) for n, each in attributes.items() if n[:1] != "_" or isinstance(each, _PLAIN)]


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
