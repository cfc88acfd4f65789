"""Send the gradients that other code asks TensorFlow for to `tso.gradients`."""

import contextlib
import inspect
from typing import Any, Callable, ContextManager, Iterator, List, Optional

from tfsafeops._backprop.dead.numerics import check_eagerly
from tfsafeops._backprop.dead.supervision import GuardedPass
from tfsafeops._backprop.gradients import gradients
from tfsafeops._backprop.sums import safe_sums
from tfsafeops._tf import gradient_hooks, patching, tf
from tfsafeops._tf.scopes import ThreadStack, WhileInUse


class _Request:
    def __init__(self, colocate: bool, check_numerics: bool) -> None:
        self.colocate, self.check_numerics = colocate, check_numerics


_this_thread: ThreadStack[_Request] = ThreadStack()
_all_threads: List[_Request] = []
_SIGNATURE = inspect.signature(gradients)


def on_this_thread(colocate: bool) -> ContextManager[None]:
    return _redirect(_this_thread.items, _Request(colocate, False))


def on_all_threads(colocate: bool, check_numerics: bool) -> ContextManager[None]:
    return _redirect(_all_threads, _Request(colocate, check_numerics))


def is_on() -> bool:
    return bool(_all_threads or _this_thread.items)


@contextlib.contextmanager
def _redirect(requests: List[_Request], request: _Request) -> Iterator[None]:
    with _hooks:
        requests.append(request)
        try:
            yield
        finally:
            requests.remove(request)


def _current_request() -> Optional[_Request]:
    """The innermost request for this thread, else for the process. None when eager."""
    requests = _all_threads + _this_thread.items
    return requests[-1] if requests and not tf.executing_eagerly() else None


def _call_safe_gradients(stock: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    request = _current_request()
    if request is None:
        return stock(*args, **kwargs)
    if patching.differentiates_function_body(args, kwargs):
        with contextlib.ExitStack() as scopes:
            scopes.enter_context(safe_sums(tf.get_default_graph()))
            if gradient_hooks.current() is None:  # an eager tape, or one in another, needs it
                scopes.enter_context(GuardedPass(*args[:2]).running())
            return stock(*args, **kwargs)
    given = _SIGNATURE.bind(*args, **kwargs).arguments
    colocate = given.pop("colocate_gradients_with_ops", False) or request.colocate
    # A gradient within a gradient may be infinite on the way.
    checks = _checks_numerics() and gradient_hooks.current() is None
    return gradients(colocate_gradients_with_ops=colocate, check_numerics=checks, **given)


def _call_tape(stock: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    if _current_request() is None:
        found = stock(*args, **kwargs)
        if _checks_numerics():
            check_eagerly(found)
        return found
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    checks = _checks_numerics() and gradient_hooks.current() is None
    guarded = GuardedPass(
        given["target"], given["sources"], given.get("output_gradients"), check_numerics=checks
    )
    with safe_sums(tf.get_default_graph()), guarded.running(on_tape=True):
        return guarded.checked(stock(*args, **kwargs))


def _checks_numerics() -> bool:
    return any(each.check_numerics for each in _all_threads)


def _wrappers() -> Iterator[ContextManager[None]]:
    yield patching.wrapped(patching.GRADIENTS, _call_safe_gradients)
    yield patching.wrapped(patching.TAPE, _call_tape)


_hooks = WhileInUse(_wrappers)
