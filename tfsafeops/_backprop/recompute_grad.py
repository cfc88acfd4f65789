"""`tf.recompute_grad`, with the first run's random numbers and no update repeated."""

from typing import Any, Callable, Dict, List, Sequence

from tfsafeops._backprop.eager_recomputation import call_for_tapes
from tfsafeops._backprop.recomputation import block_gradient, is_number
from tfsafeops._graph.solver import reachable
from tfsafeops._graph.walk import origin
from tfsafeops._tf import (
    contexts,
    fixed_gradients,
    functional,
    loops,
    op_gradients,
    recomputed,
    tensors,
    tf,
)
from tfsafeops._tf.autograph import without_autograph
from tfsafeops.errors import InvalidArgumentError


@without_autograph
def recompute_grad(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` such that the backward pass computes its values again, to save memory.

    It is `tf.recompute_grad`, but the second run has the first one's random numbers, so dropout
    is right, and it repeats no update of a variable. Arguments and results may be of any kind,
    and `function` may create variables and read tensors from its closure.
    """
    if not callable(function):
        raise InvalidArgumentError(
            f"function is {function!r}, which cannot be called. Pass the function or the layer "
            "itself, and call the result: tso.recompute_grad(block)(x)."
        )

    @without_autograph
    def call(*args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly():
            return call_for_tapes(function, args, kwargs)
        start = loops.serial(tf.no_op("block"))
        return _marked(function(*args, **kwargs), start)

    return functional.make_decorator(function, call)


def _marked(results: Any, start: int) -> Any:
    """Pass `results` through the op that ends a block, whose ops are newer than `start`."""
    graph = tf.get_default_graph()
    parts = tf.nest.flatten(results, expand_composites=True)
    made = {
        part.name: part
        for part in parts
        if tensors.is_symbolic(part) and part.graph is graph and is_number(part)
    }
    sources = _sources(list(made.values()), start)
    # The gradients of a v1 array must all be taken in one pass.
    uses_an_array = any(origin(each).op.type.startswith("TensorArray") for each in sources)
    if not made or uses_an_array or fixed_gradients.tracing_for_saved_model():
        return results
    values = [each for each in map(_as_value, sources) if each is not None]
    outputs = fixed_gradients.attach(
        recomputed.NAME,
        [*made.values(), *values],
        lambda given: block_gradient(outputs[0].op, *given),
        note=str(len(made)),
    )
    replacing = {id(result): output for result, output in zip(made.values(), outputs)}
    for result, output in zip(made.values(), outputs):
        if hasattr(result, "_keras_mask"):
            output._keras_mask = result._keras_mask
    marked = [replacing.get(id(part), part) for part in parts]
    return tf.nest.pack_sequence_as(results, marked, expand_composites=True)


def _sources(results: Sequence[tf.Tensor], start: int) -> List[tf.Tensor]:
    """Return all that the block's gradient leads to."""
    graph = tf.get_default_graph()
    around = [None, *contexts.lineage(contexts.current_context(graph))]
    captured = {inner.name for _, inner in tensors.captures(graph)}
    found: Dict[str, tf.Tensor] = {}

    def is_source(tensor: tf.Tensor) -> bool:
        op = tensor.op
        if loops.serial(op) <= start or not op.inputs:
            return loops.serial(op) <= start or op.type != "Const" or tensor.name in captured
        carried = [each for each in op.inputs if op_gradients.can_carry(each)]
        is_read = all(t.dtype == tf.resource or t.dtype != t.dtype.base_dtype for t in carried)
        return bool(carried) and is_read and contexts.context_of(op) in around

    def inside(inputs: Sequence[tf.Tensor]) -> List[tf.Operation]:
        carried = [each for each in inputs if op_gradients.can_carry(each)]
        found.update((each.name, each) for each in carried if is_source(each))
        return [each.op for each in carried if each.name not in found]

    reachable(
        inside(results), lambda op: [] if op_gradients.stops_gradients(op) else inside(op.inputs)
    )
    return list(found.values())


def _as_value(source: tf.Tensor) -> Any:
    if source.dtype != tf.resource:
        return source
    dtype = recomputed.variable_dtype(origin(source))
    if dtype is None or not (dtype.is_floating or dtype.is_complex):
        return None
    with tf.name_scope("variable"):
        return tf.raw_ops.ReadVariableOp(resource=source, dtype=dtype, name="stand_in")
