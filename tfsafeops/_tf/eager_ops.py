"""Intercept the ops that one thread runs eagerly, and run a function again as it first ran."""

import contextlib
import copy
import functools
import sys
import threading
from typing import Any, Callable, Iterator, List, NamedTuple, Optional, Sequence

from tfsafeops._tf import internal, patching, recomputed, tf

_runtime = internal("eager.execute:pywrap_tfe", "eager.execute:pywrap_tensorflow")
_functions = internal("eager.polymorphic_function.eager_function_run", "eager.def_function")
_context = internal("eager.context:context")
_tapes = internal("eager.record", "eager.tape")
stop_recording, record_operation = _tapes.stop_recording, _tapes.record_operation
next_id = internal("framework.ops:uid")  # tensors are numbered by the same counter

# Where each Keras keeps, for a thread, the `training` and the precision of the layer being called.
_KERAS_2 = ("tensorflow.python.keras", "keras.src", "tf_keras.src")
_KERAS_STATE = [
    *((f"{each}.engine.base_layer_utils", "_call_context", "call_context") for each in _KERAS_2),
    *(
        (f"{each}.mixed_precision.autocast_variable", "_autocast_dtype", "dtype")
        for each in _KERAS_2
    ),
    ("keras.src.backend.common.global_state", "GLOBAL_STATE_TRACKER", "current_call_ctx"),
    ("keras.src.backend.common.global_state", "GLOBAL_STATE_TRACKER", "autocast_scope"),
]


class EagerOp(NamedTuple):
    type: str  # or the name of a function
    inputs: Sequence[tf.Tensor]


Hook = Callable[[Callable[[], List[tf.Tensor]], EagerOp], List[tf.Tensor]]


class _EagerHooks(threading.local):
    def __init__(self) -> None:
        self.hooks: List[Hook] = []
        self.accessed: List[List[Any]] = []


_this_thread = _EagerHooks()
_lock = threading.Lock()
_users: List[None] = []  # replicas run on several threads
_installed = contextlib.ExitStack()


@contextlib.contextmanager
def intercept(hook: Hook) -> Iterator[None]:
    """Let `hook(execute, op)` give the outputs of this thread's ops, also in a `tf.function`.

    Afterwards, the tapes that are then recording hear of the variables that were used.
    """
    with _lock:
        if not _users:
            _install()
        _users.append(None)
    _this_thread.hooks.append(hook)
    _this_thread.accessed.append([])
    try:
        yield
    finally:
        _this_thread.hooks.pop()
        accessed = _this_thread.accessed.pop()
        with _lock:
            _users.pop()
            if not _users:
                _installed.close()
    for variable in accessed:
        _runtime.TFE_Py_TapeVariableAccessed(variable)


def _install() -> None:
    wrappers = {
        "TFE_Py_FastPathExecute": _take_the_slow_path,
        "TFE_Py_Execute": _execute,
        "TFE_Py_TapeVariableAccessed": _note_variable,
    }
    for name, wrapper in wrappers.items():
        _installed.enter_context(patching.wrapped((_runtime, name), wrapper))
    flag = "RUN_FUNCTIONS_EAGERLY"
    _installed.callback(setattr, _functions, flag, getattr(_functions, flag))
    setattr(_functions, flag, True)


def _take_the_slow_path(stock: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    if _this_thread.hooks:
        raise internal("eager.core:_FallbackException")()
    return stock(*args, **kwargs)


def _execute(stock: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    execute = functools.partial(stock, *args, **kwargs)
    op, hooks = EagerOp(tf.compat.as_str(args[2]), args[3]), _this_thread.hooks
    for hook in hooks:
        execute = functools.partial(hook, execute, op)
    _this_thread.hooks = []  # a hook may run ops of its own
    try:
        return execute()
    finally:
        _this_thread.hooks = hooks


def _note_variable(stock: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    if _this_thread.accessed:
        _this_thread.accessed[-1].append(args[0])
    return stock(*args, **kwargs)


def id_of(tensor: tf.Tensor) -> int:
    """Return a number that no other tensor ever has, and that is higher for a newer one."""
    return tensor._id


def stateful_op_in(call: EagerOp) -> Optional[str]:
    """Name what a function draws or writes with. TensorFlow 1 shows only whether it could write."""
    if hasattr(_context(), "get_function_def"):
        return recomputed.stateful_op_in(call.type, _context().get_function_def)
    return "a variable" if any(each.dtype == tf.resource for each in call.inputs) else None


def watch(tape: tf.GradientTape, tensor: tf.Tensor) -> None:
    """Unlike `tape.watch`, take a variable's handle without a warning."""
    _runtime.TFE_Py_TapeWatch(tape._tape._tape, tensor)


def surroundings() -> Callable[[], contextlib.ExitStack]:
    """Return a function that enters the scopes which are open now. Seeds stand still in them."""
    device, variables = _context().device_name, tf.get_variable_scope()
    holders = [(getattr(sys.modules.get(m), local, None), name) for m, local, name in _KERAS_STATE]
    values = [(it, name, copy.copy(getattr(it, name, None))) for it, name in holders if it]

    def entered() -> contextlib.ExitStack:
        scopes = contextlib.ExitStack()
        scopes.enter_context(tf.device(device))
        scopes.enter_context(tf.variable_scope(variables, auxiliary_name_scope=False))
        for holder, name, value in (each for each in values if each[2] is not None):
            scopes.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, copy.copy(value))
        seeds = getattr(_context(), "_rng", None)
        if seeds is not None:
            scopes.callback(seeds.setstate, seeds.getstate())
        return scopes

    return entered
