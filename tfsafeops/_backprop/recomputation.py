"""A backward pass that computes a block's values again, so that they need not be kept.

Autodiff walks the block's own ops, as it would without recomputation. Only the values that their
gradients read are replaced, by copies that wait for the block's gradient. Whatever might come out
differently a second time, such as a random number or a variable's value, is kept and not copied.
"""

import contextlib
import functools
from typing import Any, ContextManager, Dict, Iterator, List, Optional, Sequence, Set

from tfsafeops._backprop.fused import FUSED_OPS
from tfsafeops._graph.copying import copy_op
from tfsafeops._graph.solver import reachable
from tfsafeops._graph.walk import inputs_first, origin
from tfsafeops._tf import (
    autodiff,
    calls,
    contexts,
    loops,
    op_gradients,
    recomputed,
    tapes,
    tensors,
    tf,
)
from tfsafeops._tf.gradient_hooks import replaced_gradients
from tfsafeops._tf.loops import serial
from tfsafeops._tf.op_hooks import Create, NewOp, intercept
from tfsafeops._tf.scopes import ThreadStack

_NEVER_COPIED = frozenset({"Enter", "Merge", "Switch", "PlaceholderWithDefault", "PyFuncStateless"})
_READ_SHAPES = frozenset({"Shape", "ShapeN", "Size", "Rank"})  # which is best done at once


_passes: ThreadStack[Dict[tf.Operation, "_Block"]] = ThreadStack()  # the blocks, by forward op
_keeps_values: ThreadStack[bool] = ThreadStack()


@contextlib.contextmanager
def recomputing(graph: tf.Graph) -> Iterator[None]:
    """Let a backward pass treat the end of each recomputed block as an identity."""
    with _passes.pushed(dict(_passes.top or {})), intercept(graph, _create_with_copies):
        yield


def keeping_values() -> ContextManager[None]:
    """Recompute nothing, for a caller that holds on to the forward values in any case."""
    return _keeps_values.pushed(True)


def one_block_at_a_time(results: List[Any]) -> List[Any]:
    """Return the pass's `results`, and let each second run wait until the last one's are used up.

    An executor is otherwise free to put off the gradients of the weights, and to hold their inputs.
    """
    blocks = sorted(set((_passes.top or {}).values()), key=lambda b: serial(b.start.op))
    parts = tf.nest.flatten(results, expand_composites=True) if blocks else []
    ends = [each for each in parts if each is not None]
    ops = reachable((each.op for each in ends), lambda op: (each.op for each in op.inputs))
    needed = {id(each) for group in (ends, *(op.inputs for op in ops)) for each in group}
    latest: Dict[Any, _Block] = {}
    for block in blocks:
        readers = latest[block.place].readers if block.place in latest else []
        older = (op for op in readers if serial(op) < serial(block.start.op))  # so, no cycle
        block.wait_for([each for op in older for each in op.outputs if id(each) in needed])
        latest[block.place] = block
    return results


@tf.RegisterGradient(recomputed.NAME)
def block_gradient(end: Optional[tf.Operation], *given: Any) -> List[Any]:
    """The gradient of the op that ends a block, whoever is differentiating."""
    if end is None:  # tf.saved_model.save stores one trace for all ops of this name
        return list(given)
    if _passes.top is None and not recomputed.is_ours(end):
        return op_gradients.stock_function(end)(end, *given)
    count = recomputed.result_count(end)
    passed = [None if each is None else tf.convert_to_tensor(each) for each in given[:count]]
    sources = [_differentiated_for(each) for each in end.inputs[count:]]
    wanted = [at for at, each in enumerate(passed) if each is not None]
    if _passes.top is not None:
        if wanted and not _keeps_values.top:
            passed = _Block(end, passed, _passes.top).gradients
    # A tape that records this pass could not follow one within it, and a v1 loop allows none.
    elif wanted and sources and not tapes.is_taping() and not contexts.loop_of(end):
        # Another's pass offers no place to end the interception, so the block gets one of its own.
        with recomputing(tf.get_default_graph()):
            ys, weights = zip(*((end.outputs[at], passed[at]) for at in wanted))
            found = _partial_gradients(list(ys), sources, list(weights))
        return [None] * count + found
    return passed + [None] * len(sources)


def _partial_gradients(ys: List[tf.Tensor], xs: List[tf.Tensor], weights: List[Any]) -> List[Any]:
    # TensorFlow differentiates a call even where it is told to stop.
    ends = {x.op for x in xs if autodiff.is_function_call(x.op)}
    stops = [x for x in xs if x.op not in ends]
    with replaced_gradients(dict.fromkeys(ends, lambda op, *_: [None] * len(op.inputs))):
        found = autodiff.stock_gradients(
            ys, xs, weights, stop_gradients=stops, src_graph=ys[0].graph
        )
    # The next block waits for the weights' gradients too, which hold this one's values.
    parts = tf.nest.flatten(found, expand_composites=True)
    with tf.control_dependencies([_when_known(each) for each in parts if each is not None]):
        return [tf.identity(each) if isinstance(each, tf.Tensor) else each for each in found]


def _when_known(value: tf.Tensor) -> tf.Operation:
    """To wait for a call is only to wait for its side effects."""
    return tf.identity(value).op if autodiff.is_function_call(value.op) else value.op


def _differentiated_for(source: tf.Tensor) -> tf.Tensor:
    """A read that serves nothing else stands for a variable that the block takes by its handle."""
    stands_in = source.op.type == "ReadVariableOp" and source.op.name.endswith("/stand_in")
    return source.op.inputs[0] if stands_in else source


def _create_with_copies(create: Create, graph: tf.Graph, new: NewOp) -> tf.Operation:
    blocks = _passes.top
    if blocks and new.op_type not in _READ_SHAPES:
        graphs = [graph, *(each.graph for each in new.inputs if not tensors.is_eager(each))]
        found = (blocks.get(contexts.being_differentiated(each)) for each in graphs)
        block = next((each for each in found if each is not None and each.is_open(graph)), None)
        if block is not None:
            return block.create(create, new)
    return create(new)


class _Block:
    """The second run of one block, which grows as the gradients ask for its values."""

    def __init__(
        self, end: tf.Operation, given: Sequence[Any], blocks: Dict[tf.Operation, "_Block"]
    ) -> None:
        self._graph = tf.get_default_graph()
        self._context = contexts.current_context(self._graph)
        self._ops = _repeatable_ops(end, len(given))
        outer = blocks.get(end)
        self._outer = outer if outer is not None and outer.is_open(self._graph) else None
        blocks.update(dict.fromkeys(self._ops, self))
        # Blocks in one place run under the same conditions, and compete for the same memory.
        self.place = self._graph, self._context, contexts.context_of(end), end.device
        self.readers: List[tf.Operation] = []  # of the copies
        self._copies: Dict[tf.Operation, Sequence[tf.Tensor]] = {}
        with tf.name_scope("recomputed") as self._scope:
            self.start = tf.identity(next(each for each in given if each is not None), name="start")
        # These wait for the second run, so that no optimizer changes a variable before it ends.
        self.gradients = [None if each is None else tf.identity(each) for each in given]

    def is_open(self, graph: tf.Graph) -> bool:
        """Whether new ops go where this block's gradient is."""
        return graph is self._graph and contexts.current_context(graph) is self._context

    def wait_for(self, values: List[tf.Tensor]) -> None:
        with self._building():
            loops.add_control_inputs(self.start.op, [_when_known(each) for each in values])

    def create(self, create: Create, new: NewOp) -> tf.Operation:
        inputs = [self.value_of(each) for each in new.inputs]
        op = create(new._replace(inputs=inputs))
        if op.graph is self._graph and any(a is not b for a, b in zip(inputs, new.inputs)):
            self.readers += [op] if op.type not in _NEVER_COPIED else []
        return op

    def value_of(self, tensor: tf.Tensor) -> tf.Tensor:
        if not self._is_copied(tensor):
            return tensor if self._outer is None else self._outer.value_of(tensor)
        if not self._has_copy(tensor):
            with self._building():
                for op in inputs_first([tensor.op], self._lacking):
                    self._copies[op] = self._copy(op)
                done = _when_known(self._copies[tensor.op][tensor.value_index])
            for gradient in (each for each in self.gradients if each is not None):
                loops.add_control_inputs(gradient.op, [done])
        return self._copies[tensor.op][tensor.value_index]

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        """Leave the scopes of the op that asks. Grappler puts a call's body under its name."""
        place = contexts.inside(self._graph, self._context)
        with place, loops.only_on(""), tf.name_scope(self._scope):
            yield

    def _is_copied(self, tensor: tf.Tensor) -> bool:
        # Integers are mostly sizes, and a mask is smaller than the numbers that it was drawn from.
        return is_number(tensor) and not tensors.is_eager(tensor) and tensor.op in self._ops

    def _has_copy(self, tensor: tf.Tensor) -> bool:
        """A call gains outputs when it is differentiated."""
        return tensor.value_index < len(self._copies.get(tensor.op, ()))

    def _lacking(self, op: tf.Operation) -> List[tf.Operation]:
        return [each.op for each in op.inputs if self._is_copied(each) and not self._has_copy(each)]

    def _copy(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        inputs = [self.value_of(each) for each in op.inputs]
        with tf.control_dependencies([self.start]):
            for at, each in enumerate(op.inputs):
                if not self._is_copied(each) and _is_large(each):
                    inputs[at] = recomputed.not_before(inputs[at], self.start)
            if recomputed.result_count(op):  # it ends a block within this one
                copy = tf.identity_n(inputs)[0].op
            else:
                copy = copy_op(op, inputs, op.name.rpartition("/")[2])
        recomputed.share_gradient(copy, op)
        for original, output in zip(op.outputs, copy.outputs):
            output.set_shape(original.shape)
        return list(copy.outputs)


def is_number(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating or tensor.dtype.is_complex


def _is_large(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating and tensor.shape.ndims not in (0, 1)


def _repeatable_ops(end: tf.Operation, count: int) -> Set[tf.Operation]:
    """Return the ops of the block that `end` ends which give the same values a second time."""
    sources = {each.op for each in end.inputs[count:]}
    # TensorFlow's own lists no tensor that the block reads from its closure.
    readers = [each for source in end.inputs[count:] for each in source.consumers()]
    oldest = min(map(serial, [end, *readers]))

    def inside(inputs: Sequence[tf.Tensor]) -> List[tf.Operation]:
        ops = (each.op for each in inputs if is_number(each))
        return [op for op in ops if op not in sources and serial(op) >= oldest]

    ops = reachable(inside(end.inputs[:count]), lambda op: inside(op.inputs))
    first = min(serial(op) for op in (end, *readers) if op is end or op in ops)
    return {
        op
        for op in ops
        if serial(op) >= first
        and contexts.context_of(op) is contexts.context_of(end)
        and _is_pure(op)
        and not op.control_inputs  # or what it waits for might never run
        and not any(_may_change(each, first) for each in op.inputs)
    }


def _is_pure(op: tf.Operation) -> bool:
    if op.type in calls.TYPES:
        find = functools.partial(tensors.definition_named, op.graph)
        return recomputed.stateful_op_in(op.get_attr("f").name, find) is None
    is_fused = (
        op.type == "IdentityN" and op.node_def.attr["_gradient_op_type"].s.decode() in FUSED_OPS
    )
    holds_state = any(_is_reference(t) or t.dtype in (tf.resource, tf.variant) for t in op.inputs)
    is_special = op.type in _NEVER_COPIED or is_fused or autodiff.is_function_call(op)
    return bool(op.inputs) and not (is_special or holds_state or recomputed.has_state(op.op_def))


def _may_change(tensor: tf.Tensor, first: int) -> bool:
    """Whether `tensor` is a variable, or shares one's memory, that is written after op `first`."""
    variable = origin(tensor)
    if variable.dtype == tf.resource:
        users = [op for op in tensor.consumers() if serial(op) >= first]
        return any(op.type != "ReadVariableOp" and not _is_pure(op) for op in users)
    users = variable.consumers() if _is_reference(variable) else []
    writers = [op for op in users if any(map(_is_reference, op.outputs))]
    return len(writers) > 1 and max(map(serial, writers)) >= first  # one initialises it


def _is_reference(tensor: tf.Tensor) -> bool:
    return tensor.dtype != tensor.dtype.base_dtype
