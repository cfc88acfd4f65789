"""The loop over the examples."""

from typing import Any, Callable, List, Optional, Sequence

from tfsafeops._backprop.gradients import gradients
from tfsafeops._backprop.sums import safe_sums
from tfsafeops._graph.walk import inputs_first
from tfsafeops._ops.control_flow import V1_CONTROL_FLOW
from tfsafeops._per_example.loop.template import Backward, Template
from tfsafeops._tf import loops, tf, xla
from tfsafeops.errors import UnsupportedGraphError

Step = Callable[[tf.Tensor, List[Any], Any], Any]


def fold_examples(
    ys: tf.Tensor, xs: Sequence[tf.Tensor], initial: Any, step: Step, backward: Backward = gradients
) -> Any:
    """Fold `step(index, row, state)` over the examples, in the default graph, from `initial`.

    `ys` has shape [B], and `row` is what `tf.gradients(ys[index], xs)` gives in the same run.
    `step` is called once, in a loop whose variables are the tensors and arrays of `state`.
    """
    graph = tf.get_default_graph()
    with tf.name_scope("example_loop"), safe_sums(graph):
        template = Template(ys, xs, backward) if needs_template(graph, ys, xs) else None
        with tf.control_dependencies([template.saved.finished()] if template else []):
            count = tf.identity(tf.size(ys), name="count")

        examples = tf.range(count)  # in the loop, XLA would not know its length

        def condition(index: tf.Tensor, *_: Any) -> tf.Tensor:
            more = index < count
            if template is None:
                return more
            # On an Identity, since Grappler loses the control inputs of some ops that it rewrites.
            with tf.control_dependencies([template.saved.clear_up(index > 0, more)]):
                return tf.identity(more)

        def body(index: tf.Tensor, *state: Any) -> List[Any]:
            cotangent = tf.cast(tf.equal(examples, index), ys.dtype.base_dtype)
            cotangent.set_shape(ys.shape)
            row = template.copy(cotangent) if template else backward(ys, list(xs), cotangent)
            following = step(index, row, tf.nest.pack_sequence_as(initial, state))
            return [index + 1, *tf.nest.flatten(following)]

        variables = [tf.constant(0), *tf.nest.flatten(initial)]
        if template:
            final = loops.sequential_v1_loop(condition, body, variables)
        else:
            final = tf.while_loop(
                condition, body, variables, parallel_iterations=1, return_same_structure=True
            )
        return tf.nest.pack_sequence_as(initial, final[1:])


def needs_template(graph: tf.Graph, ys: tf.Tensor, xs: Sequence[tf.Tensor]) -> bool:
    """Whether the loop has to be a v1 loop. The body of a v2 loop can call `gradients` itself."""
    if ys.graph is graph and not loops.builds_v2_loops(graph) and not xla.is_compiling():
        return True
    op = _v1_op_between(ys, xs)
    if op is not None and xla.is_compiling():
        raise UnsupportedGraphError(
            f"'{ys.name}' depends on '{op.name}', part of a v1 loop, cond or function, whose "
            "gradient XLA cannot take once for each example. Leave this call out of xla.compile, "
            "or unroll the loop."
        )
    if op is not None and ys.graph is not graph:
        raise UnsupportedGraphError(
            f"'{ys.name}' depends on '{op.name}', part of a v1 loop, cond or function, whose "
            "gradient cannot be taken inside a tf.function or a v2 loop or cond. Ask for the "
            "per-example gradients outside it, where the loss is built."
        )
    return op is not None


def _v1_op_between(ys: tf.Tensor, xs: Sequence[tf.Tensor]) -> Optional[tf.Operation]:
    reached = {x.op for x in xs}
    for op in inputs_first([ys.op], lambda op: (tensor.op for tensor in op.inputs)):
        if any(tensor.op in reached for tensor in op.inputs):
            if op.type in V1_CONTROL_FLOW or loops.calls_a_defun(op):
                return op
            reached.add(op)
    return None
