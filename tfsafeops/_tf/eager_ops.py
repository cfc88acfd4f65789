"""Intercept the ops that one thread runs eagerly, and run a function again as it first ran."""

import contextlib
import copy
import functools
import sys
from typing import Any, Callable, ContextManager, Iterator, List, NamedTuple, Optional, Sequence

from tfsafeops._tf import internal, patching, recomputed, tf
from tfsafeops._tf.scopes import ThreadStack, WhileInUse, shadowed
from tfsafeops._tf.tapes import runtime

_functions = internal("eager.polymorphic_function.eager_function_run", "eager.def_function")
_context = internal("eager.context:context")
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


_hooks: ThreadStack[List[Hook]] = ThreadStack()  # all that apply, innermost last
_accessed: ThreadStack[List[Any]] = ThreadStack()


@contextlib.contextmanager
def intercept(hook: Hook) -> Iterator[None]:
    """Let `hook(execute, op)` give the outputs of this thread's ops, also in a `tf.function`.

    Afterwards, the tapes that are then recording hear of the variables that were used.
    """
    accessed: List[Any] = []
    with _installed, _hooks.pushed([*(_hooks.top or []), hook]), _accessed.pushed(accessed):
        yield
    for variable in accessed:
        runtime.TFE_Py_TapeVariableAccessed(variable)


def _wrappers() -> Iterator[ContextManager[None]]:
    yield patching.wrapped((runtime, "TFE_Py_FastPathExecute"), _take_the_slow_path)
    yield patching.wrapped((runtime, "TFE_Py_Execute"), _execute)
    yield patching.wrapped((runtime, "TFE_Py_TapeVariableAccessed"), _note_variable)
    yield shadowed(_functions, "RUN_FUNCTIONS_EAGERLY", True)


_installed = WhileInUse(_wrappers)


def _take_the_slow_path(stock: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    if _hooks.top:
        raise internal("eager.core:_FallbackException")()
    return stock(*args, **kwargs)


def _execute(stock: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    execute = functools.partial(stock, *args, **kwargs)
    op = EagerOp(tf.compat.as_str(args[2]), args[3])
    for hook in _hooks.top or []:
        execute = functools.partial(hook, execute, op)
    with _hooks.pushed([]):  # a hook may run ops of its own
        return execute()


def _note_variable(stock: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    if _accessed.top is not None:
        _accessed.top.append(args[0])
    return stock(*args, **kwargs)


def id_of(tensor: tf.Tensor) -> int:
    """Return a number that no other tensor ever has, and that is higher for a newer one."""
    return tensor._id


def stateful_op_in(call: EagerOp) -> Optional[str]:
    """Name what a function draws or writes with. TensorFlow 1 shows only whether it could write."""
    if hasattr(_context(), "get_function_def"):
        return recomputed.stateful_op_in(call.type, _context().get_function_def)
    return "a variable" if any(each.dtype == tf.resource for each in call.inputs) else None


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
