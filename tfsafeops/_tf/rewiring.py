"""The state of finished v1 loops and conds, as far as differentiating a backward loop needs it."""

import contextlib
from typing import Iterable, Iterator

from tfsafeops._tf import contexts, internal, private, tf
from tfsafeops._tf.contexts import Context

_CondContext = internal("ops.control_flow_ops:CondContext")


def is_backward_loop(context: Context) -> bool:
    return contexts.is_loop(context) and context.grad_state is not None


@contextlib.contextmanager
def as_forward_loops(backward_loops: Iterable[Context]) -> Iterator[None]:
    """Let loops forget for a while that `tf.gradients` built them, since it refuses its own."""
    states = {loop: private(loop, "_grad_state") for loop in backward_loops}
    try:
        for loop in states:
            loop._grad_state = None
            # The accumulator of a sparse gradient is listed as one `IndexedSlices`.
            loop.loop_exits[:] = _parts(loop.loop_exits)
            loop.loop_enters[:] = _parts(loop.loop_enters)
        yield
    finally:
        for loop, state in states.items():
            loop._grad_state = state


def _parts(values: list) -> list:
    return [each for each in tf.nest.flatten(values, expand_composites=True) if each is not None]


def new_branch(around: Context, predicate: tf.Tensor, outcome: int) -> Context:
    """Return an empty branch of a cond, which runs if `predicate` has that outcome."""
    with contexts.inside(predicate.graph, around):
        pivot = tf.identity(tf.raw_ops.Switch(data=predicate, pred=predicate)[outcome])
        return _CondContext(predicate, pivot, outcome)


def read_in(context: Context, tensor: tf.Tensor) -> tf.Tensor:
    """Return what stands for `tensor` in `context`, which it enters from further out."""
    with contexts.inside(tensor.graph, context):
        return context.AddValue(tensor)


def redirect(readers: Iterable[tf.Operation], old: tf.Tensor, new: tf.Tensor) -> None:
    """Let `readers` read `new`, which has the same value, in place of `old`."""
    for reader in readers:
        for index in [at for at, each in enumerate(reader.inputs) if each is old]:
            contexts.replace_input(reader, index, new)


def move_op(op: tf.Operation, branch: Context) -> None:
    private(op, "_set_control_flow_context")(branch)
    _own(branch, op.outputs)


def move_loop(loop: Context, branch: Context) -> None:
    loop._outer_context = branch
    _own(branch, _parts(loop.loop_exits))


def _own(branch: Context, tensors: Iterable[tf.Tensor]) -> None:
    names = [tensor.name for tensor in tensors]
    for context in contexts.lineage(branch):
        private(context, "_values").update(names)


def keep_in_step(backward_loop: Context, op: tf.Operation) -> None:
    """Run `op`, or find it dead, after the loop's last iteration and before its next one."""
    private(op, "_add_control_input")(backward_loop.GetControlPivot().op)
    private(backward_loop.grad_state.grad_sync, "_add_control_input")(op)


def counter_entry(loop: Context) -> tf.Operation:
    """Return the `Enter` without which no iteration of `loop` runs."""
    return loop.loop_enters[0].op


def counter_exit(backward_loop: Context) -> tf.Operation:
    """Return the `Exit` that runs after all that is kept in step with the loop."""
    return backward_loop.loop_exits[0].op
