"""The opt-out from AutoGraph, which would otherwise rewrite the library in a `tf.function`."""

from typing import Any, Callable, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def without_autograph(function: _Function) -> _Function:
    """Keep AutoGraph out of `function` and of all that it calls directly.

    `do_not_convert` would hide the signature from Keras and mypy behind a wrapper, and would turn
    AutoGraph off for the user's callbacks too.
    """
    vars(function)["autograph_info__"] = None  # the mark of code that is converted already
    return function
