"""Stand between autodiff and the ops' gradient functions, for one backward pass on one thread."""

import contextlib
import functools
import threading
from typing import Any, Callable, Iterable, Iterator, List, Optional, Sequence

import wrapt

from tfsafeops._tf import VERSION, internal, patching, tf
from tfsafeops._tf.op_gradients import GradientFunction, as_list, can_carry
from tfsafeops._tf.op_hooks import private

_CALL_BACKWARD = "_rewrite_forward_and_call_backward"


class Supervisor:
    """Decides how the ops of a backward pass are differentiated."""

    def differentiate(self, op: tf.Operation, stock: GradientFunction, *cotangents: Any) -> Any:
        """Return what takes the place of `stock(op, *cotangents)`."""
        raise NotImplementedError

    def on_tape(
        self, op_type: str, inputs: Any, outputs: Any, stock: GradientFunction, *cotangents: Any
    ) -> Any:
        """Do the same for a tape, which keeps only those tensors of an op that its gradient reads.

        `stock(None, *cotangents)` is what the tape would do.
        """
        raise NotImplementedError

    def of_v1_function(self, op: tf.Operation) -> Optional[GradientFunction]:
        """Return a gradient function for a call that TensorFlow would differentiate in C++."""
        raise NotImplementedError


class ShownOp(wrapt.ObjectProxy):
    """An op as a gradient function sees it, with other tensors at its ends."""

    inputs = outputs = None  # so that setting them leaves the op alone

    def __init__(self, op: tf.Operation, inputs: Any, outputs: Any) -> None:
        super().__init__(op)
        self.inputs, self.outputs = inputs, outputs


class _Supervisors(threading.local):
    def __init__(self) -> None:
        self.stack: List[Supervisor] = []


_this_thread = _Supervisors()


def current() -> Optional[Supervisor]:
    return _this_thread.stack[-1] if _this_thread.stack else None


@contextlib.contextmanager
def supervised_by(supervisor: Supervisor, is_idle: bool) -> Iterator[None]:
    """If it `is_idle`, TensorFlow stays as it is."""
    hooks: Any = contextlib.ExitStack() if is_idle else _hooks
    with hooks:
        _this_thread.stack.append(supervisor)
        try:
            yield
        finally:
            _this_thread.stack.pop()


@contextlib.contextmanager
def calls_on_tape(owners: Iterable[Any]) -> Iterator[None]:
    """Supervise the calls of these traced functions too. A tape asks no registry for them."""
    hooked = [each for each in owners if _CALL_BACKWARD not in vars(each)]
    for owner in set(hooked):
        setattr(owner, _CALL_BACKWARD, functools.partial(_call, private(owner, _CALL_BACKWARD)))
    try:
        yield
    finally:
        for owner in set(hooked):
            delattr(owner, _CALL_BACKWARD)


@contextlib.contextmanager
def traced_anew(owner: Any) -> Iterator[None]:
    """Keep a function's backward pass from those that its other calls share."""
    stored = private(owner, "_cached_function_pairs")
    stored.clear()
    try:
        yield
    finally:
        stored.clear()


def _call(stock: GradientFunction, op: tf.Operation, *cotangents: Any) -> Any:
    supervisor = current()
    if supervisor is None:
        return stock(op, *cotangents)
    return supervisor.differentiate(op, stock, *cotangents)


def _look_up(stock: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    supervisor = current()
    if supervisor is None:
        return stock(*args, **kwargs)
    try:
        function = stock(*args, **kwargs)
    except LookupError:
        (op,) = [*args, *kwargs.values()]
        if not any(map(can_carry, op.outputs)):
            return None  # such as `is_nan`, which a v2 loop asks about when differentiated again
        function = supervisor.of_v1_function(op)
        if function is None:
            raise
    return function and functools.partial(_call, function)


def _from_tape(
    op_type: str, attrs: Any, count: int, inputs: Any, outputs: Any, given: Sequence, *rest: Any
) -> Any:
    def stock(op: Any, *cotangents: Any) -> List[Any]:
        ends = (inputs, outputs) if op is None else (op.inputs, op.outputs)
        return as_list(_tape_gradient()(op_type, attrs, count, *ends, cotangents, *rest))

    supervisor = current()
    if supervisor is None or tf.executing_eagerly():
        return _tape_gradient()(op_type, attrs, count, inputs, outputs, given, *rest)
    return supervisor.on_tape(op_type, inputs or (), outputs or (), stock, *given)


@functools.lru_cache(maxsize=None)
def _tape_gradient() -> Callable[..., Any]:
    return internal("eager.backprop:_gradient_function")


def _install(scopes: contextlib.ExitStack) -> None:
    site = internal("framework.ops"), "get_gradient_function"
    scopes.enter_context(patching.wrapped(site, _look_up))
    bindings = internal("pywrap_tfe" if VERSION > (2, 1) else "pywrap_tensorflow")
    register = private(bindings, "TFE_Py_RegisterGradientFunction")
    scopes.callback(register, _tape_gradient())
    register(_from_tape)


_hooks = patching.WhileInUse(_install)
