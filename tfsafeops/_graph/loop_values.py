"""What lets backward v1 loops run once for each example, after a single forward pass.

Two things in them work only once. They pop the forward loop's values from stacks, so each stack
becomes an array that is read by the iteration's number and never cleared. And TensorFlow keeps one
gradient array for each forward array until the run ends, so that is destroyed after each example.
"""

import collections
import contextlib
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

from tfsafeops._graph.walk import origin, pushed_value
from tfsafeops._tf import contexts, loops, tf


class _Array(NamedTuple):
    """A growing v1 array. Control edges order its uses, so `flow` never changes."""

    handle: tf.Tensor
    flow: tf.Tensor
    dtype: tf.DType

    def write(self, index: tf.Tensor, value: tf.Tensor) -> tf.Operation:
        with loops.only_on(self.handle.device):
            return tf.raw_ops.TensorArrayWriteV3(
                handle=self.handle, index=index, value=value, flow_in=self.flow
            ).op

    def read(self, index: tf.Tensor) -> tf.Tensor:
        with loops.only_on(self.handle.device):
            return tf.raw_ops.TensorArrayReadV3(
                handle=self.handle, index=index, flow_in=self.flow, dtype=self.dtype
            )

    def size(self) -> tf.Tensor:
        with loops.only_on(self.handle.device):
            return tf.raw_ops.TensorArraySizeV3(handle=self.handle, flow_in=self.flow)


class _Timeline(NamedTuple):
    """Where a loop's iteration lies in its arrays, counting all the times that the loop ran."""

    pair: loops.LoopPair
    forward: tf.Tensor
    backward: tf.Tensor


class SavedLoopValues:
    """The forward loops' values, for the backward pass that consists of `new_ops`."""

    def __init__(
        self, new_ops: Sequence[tf.Operation], start: int, frame: contexts.Context
    ) -> None:
        self.reads: Dict[tf.Operation, tf.Operation] = {}  # for each pop, what replaces it
        self.arrays: Set[tf.Operation] = set()
        self._graph, self._frame = tf.get_default_graph(), frame
        self._timelines: Dict[contexts.Context, _Timeline] = {}  # by backward loop
        self._writes: Dict[loops.LoopPair, List[tf.Operation]] = collections.defaultdict(list)
        self._pushed: Dict[tf.Operation, tf.Tensor] = {}  # by pop
        self._forward_arrays: List[Tuple[tf.Tensor, bytes]] = []  # with their gradient's key
        self._logged_arrays: List[Tuple[_Array, bytes]] = []
        self._handles: List[tf.Tensor] = []

        for pop in (op for op in new_ops if op.type == "StackPopV2"):
            value = pushed_value(pop)
            # A gradient function may run and reverse a loop of its own, afresh for each example.
            if loops.serial(contexts.loop_of(value).pivot.op) < start:
                self._replace(pop, value)

    def track_gradient_arrays(self, backward_ops: Sequence[tf.Operation]) -> None:
        """Find the forward arrays whose gradients `backward_ops` use, and finish the saving."""
        own = set(backward_ops)
        found = {}
        for op in (op for op in backward_ops if op.type == "TensorArrayGradV3"):
            handle = origin(op.inputs[0])
            while handle.op in self._pushed:
                handle = origin(self._pushed[handle.op])
            if handle.op not in own:
                found[handle.name, op.get_attr("source")] = handle
        for (_, key), handle in found.items():
            self._track(handle, key)
        for pair, writes in self._writes.items():
            pair.wait_only_for(writes)

    def finished(self) -> tf.Operation:
        """Return an op that runs when all is saved."""
        pairs = (timeline.pair for timeline in self._timelines.values())
        return _after([pair.count.op for pair in pairs if pair.outer_backward is None])

    def clear_up(self, started: tf.Tensor, more: tf.Tensor) -> tf.Operation:
        """Return an op for the example loop's condition, which runs between the examples."""
        with tf.name_scope("clear_up"), loops.only_on(""), tf.control_dependencies([more]):
            cleared = [
                _destroy_gradient(_when(started, True, handle), key)
                for handle, key in self._forward_arrays
            ]
            cleared += [_destroy_logged(log, key, started) for log, key in self._logged_arrays]
            example_loop = contexts.current_context(self._graph)
            # In a loop further in than the arrays, a later iteration needs them again.
            if contexts.innermost_loop(contexts.outer(example_loop)) is self._frame:
                with tf.control_dependencies([_after(cleared)]):
                    cleared += [_destroy(_when(more, False, handle)) for handle in self._handles]
            return _after(cleared)

    def _replace(self, pop: tf.Operation, value: tf.Tensor) -> None:
        timeline = self._timeline(contexts.loop_of(pop))
        contexts.adopt(timeline.pair.forward, value)
        guard = pop.inputs[0] if pop.inputs[0].op.type == "Switch" else None
        self.reads[pop] = self._carry(timeline, value, guard).op
        self.reads[pop].outputs[0].set_shape(pop.outputs[0].shape)
        self._pushed[pop] = value

    def _carry(
        self, timeline: _Timeline, value: tf.Tensor, guard: Optional[tf.Tensor] = None
    ) -> tf.Tensor:
        """Save a forward loop's `value`, and return it in the backward loop.

        `guard` is the output of a Switch, which is dead in the iterations where `value` was.
        """
        array = self._new_array(value.dtype.base_dtype, value.device)
        with self._in_forward(timeline.pair):
            self._writes[timeline.pair].append(array.write(timeline.forward, value))
        with self._in(timeline.pair.backward):
            position = timeline.backward
            if guard is not None:
                position = _when(guard.op.inputs[1], bool(guard.value_index), position)
            return array.read(position)

    def _timeline(self, backward: contexts.Context) -> _Timeline:
        missing = []
        loop = backward
        while loop is not None and loop not in self._timelines:
            missing.append(loops.LoopPair(loop))
            loop = missing[-1].outer_backward
        for pair in reversed(missing):
            self._timelines[pair.backward] = self._new_timeline(pair)
        return self._timelines[backward]

    def _new_timeline(self, pair: loops.LoopPair) -> _Timeline:
        if pair.outer_backward is None:
            return _Timeline(pair, pair.forward_index, pair.backward_index)
        # An inner loop runs many times, and each run starts where the last one ended. The size of
        # an array holds that place, since a loop variable could not pass through a cond.
        outer = self._timelines[pair.outer_backward]
        clock = self._new_array(tf.int32)
        with self._in_forward(outer.pair):
            start = clock.size()
            self._writes[outer.pair].append(clock.write(start + pair.count, start))
        saved_start = self._carry(outer, start)
        with self._in(pair.forward):
            forward = pair.forward_index + start
        with self._in(pair.backward):
            backward = pair.backward_index + saved_start
        return _Timeline(pair, forward, backward)

    def _track(self, handle: tf.Tensor, key: bytes) -> None:
        loop = contexts.loop_of(handle.op)
        pairs = [timeline.pair for timeline in self._timelines.values()]
        pair = next((pair for pair in pairs if pair.forward is loop), None)
        if pair is None:
            self._forward_arrays.append((handle, key))
        else:  # each iteration makes an array of its own
            log = self._new_array(tf.resource)
            with self._in_forward(pair):
                self._writes[pair].append(log.write(log.size(), handle))
            self._logged_arrays.append((log, key))
        # The iterations of a loop around the example loop would share the gradient array.
        around_array = contexts.lineage(loop)
        for context in contexts.lineage(contexts.current_context(self._graph)):
            if contexts.is_loop(context) and context not in around_array:
                loops.make_sequential(context)

    def _new_array(self, dtype: tf.DType, device: str = "") -> _Array:
        # Accelerators have arrays of floats only.
        with self._in(self._frame), loops.only_on(device if dtype.is_floating else ""):
            handle, flow = tf.raw_ops.TensorArrayV3(
                size=0, dtype=dtype, dynamic_size=True, clear_after_read=False, name="saved"
            )
        self.arrays.add(handle.op)
        self._handles.append(handle)
        return _Array(handle, flow, dtype)

    @contextlib.contextmanager
    def _in(self, loop: contexts.Context) -> Iterator[None]:
        with contexts.inside(self._graph, loop), loops.only_on(""):
            yield

    @contextlib.contextmanager
    def _in_forward(self, pair: loops.LoopPair) -> Iterator[None]:
        with self._in(pair.forward), tf.control_dependencies([pair.tick]):
            yield


def _after(ops: Sequence[tf.Operation]) -> tf.Operation:
    """Return an op that runs once each of `ops` has either run or turned out dead."""
    with tf.control_dependencies(ops):
        return tf.raw_ops.ControlTrigger()


def _when(condition: tf.Tensor, outcome: bool, tensor: tf.Tensor) -> tf.Tensor:
    """Return `tensor`, dead unless `condition` has that outcome."""
    return tf.raw_ops.Switch(data=tensor, pred=condition)[outcome]


def _destroy(handle: tf.Tensor) -> tf.Operation:
    return tf.raw_ops.DestroyResourceOp(resource=handle)


def _destroy_gradient(handle: tf.Tensor, key: bytes) -> tf.Operation:
    return _destroy(tf.raw_ops.TensorArrayGradV3(handle=handle, flow_in=0.0, source=key)[0])


def _destroy_logged(log: _Array, key: bytes, started: tf.Tensor) -> tf.Operation:
    count = log.size() * tf.cast(started, tf.int32)

    def body(index: tf.Tensor) -> List[tf.Tensor]:
        with tf.control_dependencies([_destroy_gradient(log.read(index), key)]):
            return [tf.identity(index) + 1]

    return loops.sequential_v1_loop(lambda index: index < count, body, [tf.constant(0)])[0].op
