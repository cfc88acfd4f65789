"""Stand between autodiff and the ops' gradient functions, for one backward pass on one thread."""

import contextlib
import functools
from typing import (
    Any,
    Callable,
    ContextManager,
    Iterable,
    Iterator,
    List,
    Mapping,
    Optional,
    Sequence,
)

import wrapt

from tfsafeops._tf import gathers, internal, patching, private, tf
from tfsafeops._tf.op_gradients import GradientFunction, as_list, can_carry, gradient_function
from tfsafeops._tf.scopes import ThreadStack, WhileInUse, all_of, shadowed
from tfsafeops._tf.tapes import runtime

_CALL_BACKWARD = "_rewrite_forward_and_call_backward"
_tape_gradient = internal("eager.backprop:_gradient_function")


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


_supervisors: ThreadStack[Supervisor] = ThreadStack()
_replacements: ThreadStack[Mapping[tf.Operation, GradientFunction]] = ThreadStack()


def current() -> Optional[Supervisor]:
    return _supervisors.top


@contextlib.contextmanager
def supervised_by(supervisor: Supervisor) -> Iterator[None]:
    with _hooks, _supervisors.pushed(supervisor):
        yield


@contextlib.contextmanager
def replaced_gradients(replacements: Mapping[tf.Operation, GradientFunction]) -> Iterator[None]:
    """Have `tf.gradients` differentiate some ops by other functions. The ops do not change."""
    with _hooks, _replacements.pushed({**(_replacements.top or {}), **replacements}):
        yield


def function_in_effect(op: tf.Operation) -> GradientFunction:
    return (_replacements.top or {}).get(op) or gradient_function(op)


def calls_on_tape(owners: Iterable[Any]) -> ContextManager[Any]:
    """Supervise the calls of these traced functions too. A tape asks no registry for them."""
    return all_of(
        shadowed(each, _CALL_BACKWARD, functools.partial(_call, private(each, _CALL_BACKWARD)))
        for each in owners
        if _CALL_BACKWARD not in vars(each)
    )


@contextlib.contextmanager
def traced_anew(owner: Any) -> Iterator[None]:
    """Keep a function's backward pass, if it has an `owner`, from those that other calls share."""
    stored = {} if owner is None else private(owner, "_cached_function_pairs")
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
    (op,), supervisor = [*args, *kwargs.values()], current()
    if supervisor is None:  # the hooks may be in use on another thread only
        return function_in_effect(op) if _replacements.items else stock(op)
    try:
        function: Any = function_in_effect(op)
    except LookupError:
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
        if op is not None and gathers.has_wrong_gradient(op):
            return gathers.gradient(op, *cotangents)
        ends = (inputs, outputs) if op is None else (op.inputs, op.outputs)
        return as_list(_tape_gradient(op_type, attrs, count, *ends, cotangents, *rest))

    supervisor = current()
    if supervisor is None or tf.executing_eagerly():
        return _tape_gradient(op_type, attrs, count, inputs, outputs, given, *rest)
    return supervisor.on_tape(op_type, inputs or (), outputs or (), stock, *given)


def _wrappers() -> Iterator[ContextManager[Any]]:
    yield patching.wrapped((internal("framework.ops"), "get_gradient_function"), _look_up)
    register = private(runtime, "TFE_Py_RegisterGradientFunction")
    restored = contextlib.ExitStack()
    restored.callback(register, _tape_gradient)
    yield restored
    register(_from_tape)


_hooks = WhileInUse(_wrappers)
