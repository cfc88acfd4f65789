"""Make a whole program safe without changing it."""

import contextlib
import inspect
from typing import Any, Callable, Iterator

from tfsafeops._adoption import cell_hooks, redirect
from tfsafeops._adoption.session_config import session_config
from tfsafeops._backprop.functional import map_fn, scan
from tfsafeops._tf import patching, tf


@contextlib.contextmanager
def patch(*, colocate: bool = True) -> Iterator[None]:
    """Make TensorFlow use the safe operations, on every thread, until the `with` block ends.

    - `tf.gradients`, and so every optimizer, becomes `tso.gradients`. A `GradientTape` in a graph
      gets the same safe sums.
    - `tf.map_fn` and `tf.scan` become `tso.map_fn` and `tso.scan`.
    - New sessions get `tso.session_config` of their config.
    - A stack or a bidirectional RNN that repeats a cell gives a `SafetyWarning`. It stays tied,
      so no variable's name or number changes.
    - `copy.deepcopy` of a used cell gives an unbuilt copy, where it would fail.

    Patches nest, and the innermost decides `colocate`. With `colocate=False`, each caller's own
    `colocate_gradients_with_ops` decides the placement.
    """
    redirect.check_colocate(colocate)
    with _hooks, redirect.on_all_threads(colocate):
        yield


def _start_safe_session(stock: Callable[..., None], args: tuple, kwargs: dict) -> None:
    call = inspect.signature(stock).bind(*args, **kwargs)
    config = call.arguments.get("config")
    if config is None:
        config = patching.default_session_config()
    if isinstance(config, tf.ConfigProto):  # TensorFlow has its own error for anything else
        call.arguments["config"] = session_config(config)
    stock(**call.arguments)


def _calling(safe: Callable[..., Any]) -> patching.Wrapper:
    return lambda _, args, kwargs: safe(*args, **kwargs)


def _install(scopes: contextlib.ExitStack) -> None:
    scopes.enter_context(patching.wrapped(patching.session_site(), _start_safe_session))
    scopes.enter_context(patching.wrapped(patching.map_fn_site(), _calling(map_fn), exported=True))
    scopes.enter_context(patching.wrapped(patching.scan_site(), _calling(scan), exported=True))
    cell_hooks.install(scopes)


_hooks = redirect.Shared(_install)
