"""Make a whole program safe without changing it."""

import contextlib
import inspect
from typing import Any, Callable, ContextManager, Iterator

from tfsafeops._adoption import cell_hooks, redirect
from tfsafeops._adoption.session_config import session_config
from tfsafeops._backprop.functional import map_fn, scan
from tfsafeops._backprop.gradients import check_switches
from tfsafeops._backprop.recompute_grad import recompute_grad
from tfsafeops._tf import patching, tf
from tfsafeops._tf.scopes import WhileInUse


@contextlib.contextmanager
def patch(
    *, colocate: bool = True, check_numerics: bool = False, fast_rnn: bool = False
) -> Iterator[None]:
    """Make TensorFlow use the safe operations, on every thread, until the `with` block ends.

    - `tf.gradients`, and so every optimizer, becomes `tso.gradients`. A `GradientTape` in a graph
      is likewise safe from the `tmp_var` crash, and from NaN in entries that the loss leaves out.
    - `tf.map_fn`, `tf.scan` and `tf.recompute_grad` become this library's.
    - New sessions get `tso.session_config` of their config.
    - A stack or a bidirectional RNN that repeats a cell gives a `SafetyWarning`. It stays tied,
      so no variable's name or number changes.
    - `copy.deepcopy` of a used cell gives an unbuilt copy, where it would fail.

    A `tf.function` that was traced before keeps its graph, so compile a Keras model again if it
    has already been trained.

    Patches nest, and the innermost decides `colocate`. With `colocate=False`, each caller's own
    `colocate_gradients_with_ops` decides the placement. With `check_numerics=True`, these gradients
    are checked as by `tso.gradients(..., check_numerics=True)`.

    With `fast_rnn=True`, `tf.nn.dynamic_rnn` and `bidirectional_dynamic_rnn` become this library's
    too. A graph that is built so needs this package to be trained after an import.
    """
    check_switches(colocate=colocate, check_numerics=check_numerics, fast_rnn=fast_rnn)
    fusing: Any = _fast_rnn if fast_rnn else contextlib.ExitStack()
    with _hooks, fusing, redirect.on_all_threads(colocate, check_numerics):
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


def _recompute(stock: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    return recompute_grad(*inspect.signature(stock).bind(*args, **kwargs).args)


def _wrappers() -> Iterator[ContextManager[None]]:
    yield patching.wrapped(patching.SESSION, _start_safe_session)
    yield patching.wrapped(patching.MAP_FN, _calling(map_fn), exported=True)
    yield patching.wrapped(patching.SCAN, _calling(scan), exported=True)
    yield patching.wrapped(patching.RECOMPUTE_GRAD, _recompute, exported=True)
    yield from cell_hooks.checks()


_hooks = WhileInUse(_wrappers)
_fast_rnn = WhileInUse(cell_hooks.fast_rnn)
