"""v1 loops: building one whatever the default, reading backward ones, and copying ops into one."""

import contextlib
import re
from typing import Any, Callable, Iterator, List, Optional, Sequence

from tfsafeops._tf import contexts, internal, private, tf

_WhileContext = internal("ops.control_flow_ops:WhileContext")
_ControlFlowContext = internal("ops.control_flow_ops:ControlFlowContext")
_builds_v2 = internal("ops.control_flow_util:EnableControlFlowV2")

_OTHER_FRAME = re.compile(r"Cannot use .* as input to '[^']*gradients[^']*' .*while loop")


def builds_v2_loops(graph: tf.Graph) -> bool:
    return bool(_builds_v2(graph)) and contexts.current_context(graph) is None


def sequential_v1_loop(
    condition: Callable[..., tf.Tensor], body: Callable[..., List[Any]], variables: List[Any]
) -> List[Any]:
    """Do as `tf.while_loop` does under v1 control flow, one iteration at a time.

    On each device, an iteration starts only when every op of the last one has finished.
    """
    with tf.name_scope("while"):
        loop = _WhileContext(parallel_iterations=1)
        if contexts.outer(loop) is None:
            tf.add_to_collection(tf.GraphKeys.WHILE_CONTEXT, loop)
        return loop.BuildLoop(condition, body, variables, None, True)


def make_sequential(loop: contexts.Context) -> None:
    """Keep the iterations of a loop that is still being built from overlapping."""
    loop._parallel_iterations = 1
    for tensor in [*loop.loop_enters, *private(loop, "_external_values").values()]:
        if tensor.op.type in ("Enter", "RefEnter") and contexts.context_of(tensor.op) is loop:
            private(tensor.op, "_set_attr")("parallel_iterations", tf.AttrValue(i=1))


def crosses_an_outer_loop(error: Exception) -> bool:
    """Whether `error` is `tf.gradients`, called in one loop, refusing to reverse an earlier one."""
    return _OTHER_FRAME.search(str(error)) is not None


def calls_a_defun(op: tf.Operation) -> bool:
    """Whether `op` calls a v1 function, whose gradient only the op's own graph can look up."""
    return private(op.graph, "_is_function")(op.type)


def serial(op: tf.Operation) -> int:
    """Return a number that is higher for an op that was added to the graph later."""
    return private(op, "_id")


class LoopPair:
    """A forward loop, and the backward loop that one call of `tf.gradients` built for it."""

    def __init__(self, backward: contexts.Context) -> None:
        self._state = state = private(backward, "grad_state")
        self.backward = backward
        self.forward = state.forward_context
        around = state.outer_grad_state
        # The backward loop around this one, if that call built it too.
        self.outer_backward: Optional[contexts.Context] = around and around.grad_context
        # Runs once in each forward iteration, after all that the last iteration waits for.
        self.tick: tf.Operation = state.forward_index.op.inputs[0].op
        # The forward iteration's number, as each loop knows it, and how many there were.
        self.forward_index: tf.Tensor = self.tick.inputs[0]
        self.backward_index: tf.Tensor = state.grad_index.op.inputs[0]
        self.count: tf.Tensor = self.forward_index.op.outputs[0].consumers()[0].outputs[0]

    def wait_only_for(self, ops: Sequence[tf.Operation]) -> None:
        """Make each forward iteration wait for `ops`, dead or alive, instead of its pushes."""
        barrier = self._state.forward_sync
        for waiting, awaited in ((barrier, ops), (self._state.forward_index.op, [barrier])):
            private(waiting, "_remove_all_control_inputs")()
            add_control_inputs(waiting, awaited)


def add_control_inputs(op: tf.Operation, awaited: Sequence[tf.Operation]) -> None:
    private(op, "_add_control_inputs")(list(awaited))


@contextlib.contextmanager
def only_on(device: str) -> Iterator[None]:
    """Create ops on `device`, whatever device and colocation scopes are open."""
    graph = tf.get_default_graph()
    with graph.colocate_with(None, ignore_existing=True), graph.device(None), graph.device(device):
        yield


class Verbatim(_ControlFlowContext):  # type: ignore
    """A context that puts new ops in `loop` with exactly the edges that they are given.

    The loop's own context would take the frames that they may form for its own.
    """

    def __init__(self, loop: contexts.Context) -> None:
        self._outer_context = loop  # the base class would also register this context with `loop`

    def AddOp(self, op: tf.Operation) -> None:
        private(op, "_set_control_flow_context")(self._outer_context)
        for output in op.outputs:
            self._outer_context.AddName(output.name)

    def to_control_flow_context_def(self, *_: Any) -> None:
        """Export nothing, since no op stays in this context."""
