"""The contexts of v1 control flow: reading them, and building ops in finished ones.

A context stands for one loop or for one branch of a cond. None is the top level.
"""

import contextlib
from typing import Any, Callable, Iterator, List, Optional, Tuple, Union

from tfsafeops._tf import internal, tf

Context = Any

_output_context = internal("ops.control_flow_util:GetOutputContext")


def context_of(item: Union[tf.Tensor, tf.Operation]) -> Context:
    """Return the context that an op is in, or the one in which a tensor may be consumed.

    The two differ for an Exit, which is in its loop but gives a value outside it.
    """
    if isinstance(item, tf.Operation):
        return item._get_control_flow_context()
    return _output_context(item.op)


def current_context(graph: tf.Graph) -> Context:
    return graph._get_control_flow_context()


def being_differentiated(graph: tf.Graph) -> Optional[tf.Operation]:
    """Return the op whose gradient function is running, in a pass that started in `graph`."""
    return graph._default_original_op


def reset(graph: tf.Graph, context: Context) -> None:
    """Go back to `context` after an error that left the graph in another one."""
    graph._set_control_flow_context(context)


def outer(context: Context) -> Context:
    return context.outer_context


def is_loop(context: Context) -> bool:
    return context is not None and context.IsWhileContext()


def is_cond(context: Context) -> bool:
    return context is not None and context.IsCondContext()


def cond_branch(context: Context) -> Tuple[tf.Tensor, int]:
    """Return a cond's predicate, and 1 if `context` is its true branch, else 0."""
    return context.pred, context.branch


def lineage(context: Context) -> List[Context]:
    """Return `context` and the contexts around it, innermost first, without the top level."""
    found = []
    while context is not None:
        found.append(context)
        context = outer(context)
    return found


def innermost_loop(context: Context) -> Context:
    """Return `context` if it is a loop, else the loop around it, else None."""
    return next(filter(is_loop, lineage(context)), None)


def loop_of(item: Union[tf.Tensor, tf.Operation]) -> Context:
    return innermost_loop(context_of(item))


def ops_within(graph: tf.Graph, context: Context) -> List[tf.Operation]:
    return [op for op in graph.get_operations() if context in lineage(context_of(op))]


@contextlib.contextmanager
def inside(graph: tf.Graph, context: Context) -> Iterator[None]:
    """Build ops in `context`, free of the caller's control dependencies."""
    with contextlib.ExitStack() as stack:
        if tf.executing_eagerly() or tf.get_default_graph() is not graph:
            stack.enter_context(graph.as_default())
        # On exit this also puts the caller's context back.
        stack.enter_context(graph.control_dependencies(None))
        if not is_loop(context) or context.grad_state is None:
            graph._set_control_flow_context(context)
        else:
            # A backward loop leaves itself and comes back whenever it reads a forward value.
            context.Enter()
            stack.callback(context.Exit)
        yield


def adopt(loop: Context, tensor: tf.Tensor) -> None:
    """Tell `loop` that `tensor` is its own. It does not know all the tensors of its conds."""
    loop.AddName(tensor.name)


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    """Rewire an op that no session has seen yet."""
    op._update_input(index, tensor)


def add_loop_variables(
    loop: Context, initial: List[tf.Tensor], step: Callable[[List[tf.Tensor]], List[tf.Tensor]]
) -> List[tf.Tensor]:
    """Add variables to a finished loop, forward or backward, and return their final values.

    `initial` lives outside the loop, and its static shapes must hold in every iteration. `step`
    is called once, inside the body. No existing op is changed.
    """
    graph = loop.pivot.graph
    with graph._mutation_lock():
        enters = [_enter(loop, value) for value in initial]
        with inside(graph, loop):
            merges = [tf.raw_ops.Merge(inputs=[enter, enter])[0] for enter in enters]
            switches = [tf.raw_ops.Switch(data=merge, pred=loop.pivot) for merge in merges]
            following = step([tf.identity(switch[1]) for switch in switches])
            for merge, value in zip(merges, following):
                replace_input(merge.op, 1, tf.raw_ops.NextIteration(data=value))
            exits = [tf.raw_ops.Exit(data=switch[0]) for switch in switches]
    loop.loop_enters.extend(enters)
    loop.loop_exits.extend(exits)
    loop.ExitResult(exits)
    return exits


def _enter(loop: Context, value: tf.Tensor) -> tf.Tensor:
    graph, around = value.graph, outer(loop)
    with inside(graph, around):
        # An op of the outer context runs exactly when the loop does; a captured value may not.
        value = tf.identity(value)
    with inside(graph, None):
        enter = tf.raw_ops.Enter(
            data=value, frame_name=loop.name, parallel_iterations=loop.parallel_iterations
        )
    enter.set_shape(value.shape)
    graph.prevent_feeding(enter)
    enter.op._set_control_flow_context(loop)
    loop.AddName(enter.name)
    if around is not None:
        around.AddInnerOp(enter.op)
    return enter
