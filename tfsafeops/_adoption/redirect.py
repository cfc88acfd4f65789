"""Send the gradients that other code asks TensorFlow for to `tso.gradients`."""

import contextlib
import inspect
import threading
from typing import Any, Callable, ContextManager, Iterator, List, Optional

from tfsafeops._backprop.gradients import gradients
from tfsafeops._backprop.sums import safe_sums
from tfsafeops._tf import patching, tf
from tfsafeops.errors import InvalidArgumentError


class Shared:
    """A process-wide scope that is open while anyone, on any thread, is inside it."""

    def __init__(self, enter: Callable[[contextlib.ExitStack], None]) -> None:
        self._enter = enter
        self._lock = threading.RLock()
        self._users = 0
        self._open = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                with contextlib.ExitStack() as scopes:
                    self._enter(scopes)
                    self._open = scopes.pop_all()
            self._users += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._open.close()


class _Request:
    def __init__(self, colocate: bool) -> None:
        self.colocate = colocate


class _ThreadRequests(threading.local):
    def __init__(self) -> None:
        self.requests: List[_Request] = []


_this_thread = _ThreadRequests()
_all_threads: List[_Request] = []
_SIGNATURE = inspect.signature(gradients)


def on_this_thread(colocate: bool) -> ContextManager[None]:
    return _redirect(_this_thread.requests, colocate)


def on_all_threads(colocate: bool) -> ContextManager[None]:
    return _redirect(_all_threads, colocate)


def is_on() -> bool:
    return bool(_all_threads or _this_thread.requests)


def check_colocate(colocate: Any) -> None:
    if not isinstance(colocate, bool):
        raise InvalidArgumentError(f"colocate is {colocate!r}. Pass True or False.")


@contextlib.contextmanager
def _redirect(requests: List[_Request], colocate: bool) -> Iterator[None]:
    request = _Request(colocate)
    with _hooks:
        requests.append(request)
        try:
            yield
        finally:
            requests.remove(request)


def _current_request() -> Optional[_Request]:
    """The innermost request for this thread, else for the process. None when eager."""
    requests = _all_threads + _this_thread.requests
    return requests[-1] if requests and not tf.executing_eagerly() else None


def _call_safe_gradients(stock: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    request = _current_request()
    if request is None or patching.differentiates_function_body(args, kwargs):
        return _call_with_safe_sums(stock, args, kwargs)
    given = _SIGNATURE.bind(*args, **kwargs).arguments
    asked = given.pop("colocate_gradients_with_ops", False)
    return gradients(colocate_gradients_with_ops=request.colocate or asked, **given)


def _call_with_safe_sums(stock: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    if _current_request() is None:
        return stock(*args, **kwargs)
    with safe_sums(tf.get_default_graph()):
        return stock(*args, **kwargs)


def _install(scopes: contextlib.ExitStack) -> None:
    scopes.enter_context(patching.wrapped(patching.gradients_site(), _call_safe_gradients))
    scopes.enter_context(patching.wrapped(patching.tape_site(), _call_with_safe_sums))


_hooks = Shared(_install)
