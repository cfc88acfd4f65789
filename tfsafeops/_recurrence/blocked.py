"""The engine for a CPU, where a step's values are best used while they are in the cache.

The forward loop works out each step's slopes, and pushes them on one list. That copies nothing,
is a single loop variable, and frees each step's memory as the backward loop passes it.
"""

from typing import Dict, Optional, Tuple

from tfsafeops._recurrence.activations import linearize
from tfsafeops._recurrence.block_step import BlockStep
from tfsafeops._recurrence.equations import Equations
from tfsafeops._recurrence.operands import (
    Blocks,
    Engine,
    ForwardRecord,
    Operands,
    RecurrenceSpec,
    Results,
    SumGradients,
    as_rows,
    columns,
    gate_by_gate,
    joined,
    unmasked,
    unpack,
)
from tfsafeops._recurrence.stepping import Advance, scan, scan_backward
from tfsafeops._recurrence.steps import BackwardStep, Tensors, slicer
from tfsafeops._tf import tf

# Eigen shares a matmul among threads from about this many multiplications.
_THREADED_FROM = 1_700_000
_USUAL_BATCH = 32


def _blocks_in_a_step(cell: Equations, operands: Operands) -> Blocks:
    """Go gate by gate where that keeps each of a step's matmuls on one thread.

    At such sizes, waking the threads costs more than they save.
    """
    batch = operands.state[0].shape.as_list()[0] or _USUAL_BATCH
    one_gate = batch * operands.units * operands.outputs
    if one_gate < _THREADED_FROM <= len(cell.wide_blocks[0]) * one_gate:
        return gate_by_gate(cell)
    return operands.blocks(cell)


def _forward(
    operands: Operands, spec: RecurrenceSpec, record: bool
) -> Tuple[Results, Optional[ForwardRecord]]:
    cell, h, length = spec.cell, operands.state[0], tf.shape(operands.inputs)[0]
    now = BlockStep(operands, spec, _blocks_in_a_step(cell, operands), linearize)
    shares, present = list(map(slicer, now.sequences)), slicer(operands.present)
    states, like_values = len(operands.state), operands.like_values(cell)
    reads_output = int(
        operands.extras.h_masks is None
    )  # whether a step's first value is the last h

    def step(time: tf.Tensor, state: Tensors) -> Advance:
        now.start(time, [read(time) for read in shares])
        output, new, slopes = cell.forward(now, state[:states], present(time))
        if not record:
            return new, [output]
        found, kept = slopes(), state[states]
        for each in [*now.notes, *(found[index] for index in cell.slope_order)]:
            kept = tf.raw_ops.TensorListPushBack(input_handle=kept, tensor=each)
        return [*new, kept], [output, *now.values[reads_output:]]

    lists = [_new_list(cell, operands, length)] if record else []
    firsts = [h, *like_values[reads_output:]] if record else [h] * spec.sequence
    last, stacks = scan(step, [*operands.state, *lists], firsts, length)
    results = Results(stacks[0][1:] if spec.sequence else None, last[:states])
    if not record:
        return results, None
    values = [*(stack[:-1] for stack in stacks[:reads_output]), *(each[1:] for each in stacks[1:])]
    return results, ForwardRecord(operands.inputs, values, last[states:])


def _new_list(cell: Equations, operands: Operands, length: tf.Tensor) -> tf.Tensor:
    """XLA needs the list's size and its entries' one shape, which a variant's notes do not have."""
    like, is_plain = operands.state[-1], not operands.extras.given
    return tf.raw_ops.EmptyTensorList(
        element_shape=tf.shape(like) if is_plain else -1,
        max_num_elements=len(cell.slope_order) * length if is_plain else -1,
        element_dtype=like.dtype,
    )


class _BlockStepBack(BackwardStep):
    def __init__(self, cell: Equations, operands: Operands, record: ForwardRecord) -> None:
        super().__init__(operands.extras, cell.norms)
        self._cell, self._blocks = cell, _blocks_in_a_step(cell, operands)
        self._kernels = list(map(tf.transpose, columns(operands.recurrent_kernel, self._blocks)))
        self._masks, self._stacked = unpack(operands.recurrent_masks), operands.blocks(cell)
        self._like, self._shape = operands.state[-1], tf.shape(operands.state[-1])
        self.carried = list(record.slopes)

    def start(self, time: tf.Tensor) -> None:
        super().start(time)
        popped = {index: self._pop(self._shape) for index in reversed(self._cell.slope_order)}
        slopes, gates = [popped[index] for index in sorted(popped)], self._cell.gates
        for each in slopes:
            each.set_shape(self._like.shape)
        self.gate_slopes, self.other_slopes = slopes[:gates], slopes[gates:]
        self._of_blocks: Dict[range, tf.Tensor] = {}

    def recall(self) -> tf.Tensor:
        return self._pop(-1)

    def _pop(self, shape: tf.Tensor) -> tf.Tensor:
        self.carried[0], last = tf.raw_ops.TensorListPopBack(
            input_handle=self.carried[0], element_shape=shape, element_dtype=self._like.dtype
        )
        return last

    def through_sums(self, gates: range, of_sums: Tensors) -> tf.Tensor:
        self._of_blocks.update(zip(gate_by_gate(self._cell)[gates.start :], of_sums))
        own = [pair for pair in zip(self._blocks, self._kernels) if pair[0].start in gates]
        of_reads = [tf.matmul(self._of_block(block), kernel) for block, kernel in own]
        return unmasked(of_reads, self._masks, [block for block, _ in own])

    def of_sums(self) -> Tensors:
        return list(map(self._of_block, self._stacked))

    def _of_block(self, block: range) -> tf.Tensor:
        if block not in self._of_blocks:
            self._of_blocks[block] = joined([self._of_blocks[range(k, k + 1)] for k in block])
        return self._of_blocks[block]


def _backward(
    cell: Equations, operands: Operands, record: ForwardRecord, gradients: Results
) -> SumGradients:
    def like_sums(zeros: tf.Tensor) -> Tensors:
        return [joined([zeros] * len(block)) for block in operands.blocks(cell)]

    then = _BlockStepBack(cell, operands, record)
    return scan_backward(cell, then, operands, gradients, like_sums)


def _swap(sequence: tf.Tensor) -> tf.Tensor:
    """On a CPU, `tf.transpose` is much slower. `tf.gather` would have a sparse gradient."""
    shape = tf.shape(sequence)
    rows = tf.range(shape[1])[:, None] + tf.range(shape[0]) * shape[1]
    swapped = tf.gather_nd(as_rows(sequence), tf.expand_dims(rows, 2))
    first, second, size = sequence.shape.as_list()
    swapped.set_shape([second, first, size])
    return swapped


BLOCKED = Engine("", _forward, _backward, _swap)
