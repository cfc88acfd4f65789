"""The engine for a CPU, where a step's values are best used while they are in the cache.

The forward loop works out each step's slopes, and pushes them on one list. That copies nothing,
is a single loop variable, and frees each step's memory as the backward loop passes it.
"""

from typing import Dict, List, Optional, Tuple

from tfsafeops._recurrence.activations import linearize
from tfsafeops._recurrence.block_step import BlockStep
from tfsafeops._recurrence.equations import Cell, StepBack, Tensors
from tfsafeops._recurrence.operands import (
    Blocks,
    Engine,
    Operands,
    Record,
    Results,
    Settings,
    SumGradients,
    as_rows,
    columns,
    gate_by_gate,
    joined,
    unmasked,
    unpack,
)
from tfsafeops._recurrence.stepping import Advance, scan, slicer, step_backward, step_forward
from tfsafeops._tf import tf

# Eigen shares a matmul among threads from about this many multiplications.
_THREADED_FROM = 1_700_000
_USUAL_BATCH = 32


def _blocks_in_a_step(cell: Cell, operands: Operands) -> Blocks:
    """Go gate by gate where that keeps each of a step's matmuls on one thread.

    At such sizes, waking the threads costs more than they save.
    """
    batch = operands.state[0].shape.as_list()[0] or _USUAL_BATCH
    one_gate = batch * operands.units**2
    if one_gate < _THREADED_FROM <= len(cell.wide_blocks[0]) * one_gate:
        return gate_by_gate(cell)
    return operands.blocks(cell)


def _forward(
    operands: Operands, settings: Settings, record: bool
) -> Tuple[Results, Optional[Record]]:
    cell, h, length = settings.cell, operands.state[0], tf.shape(operands.inputs)[0]
    now = BlockStep(operands, settings, _blocks_in_a_step(cell, operands), linearize)
    shares, present = list(map(slicer, now.sequences)), slicer(operands.present)
    states = len(operands.state)

    def step(time: tf.Tensor, state: Tensors) -> Advance:
        now.start([read(time) for read in shares])
        new, slopes = step_forward(cell, now, state[:states], present(time))
        if not record:
            return new, new[:1]
        return [*new, _push(cell, state[states], slopes())], [new[0], *now.values[1:]]

    notes = [_new_list(cell, h, length)] if record else []
    firsts = [h] * (len(cell.products) if record else int(settings.sequence))
    last, stacks = scan(step, [*operands.state, *notes], firsts, length)
    results = Results(stacks[0][1:] if settings.sequence else None, last[:states])
    if not record:
        return results, None
    values = [stacks[0][:-1], *(stack[1:] for stack in stacks[1:])]
    return results, Record(operands.inputs, values, last[states:])


class _StepBack(StepBack):
    def __init__(self, cell: Cell, operands: Operands) -> None:
        self._cell, self._blocks = cell, _blocks_in_a_step(cell, operands)
        # A matmul that transposes its weight at every step takes two to five times as long.
        self._kernels = list(map(tf.transpose, columns(operands.recurrent_kernel, self._blocks)))
        self._masks = unpack(operands.recurrent_masks)

    def start(self, slopes: Tensors) -> None:
        self._slopes, self.other_slopes = slopes, slopes[self._cell.gates :]
        self._of_sums: Dict[range, tf.Tensor] = {}

    def through(self, product: int, factors: Tensors) -> tf.Tensor:
        gates = self._cell.products[product]
        for gate, factor in zip(gates, factors):
            self._of_sums[range(gate, gate + 1)] = self._slopes[gate] * factor
        own = [pair for pair in zip(self._blocks, self._kernels) if pair[0].start in gates]
        of_reads = [tf.matmul(self.of_sums(block), kernel) for block, kernel in own]
        return unmasked(of_reads, self._masks, [block for block, _ in own])

    def of_sums(self, block: range) -> tf.Tensor:
        if block not in self._of_sums:
            self._of_sums[block] = joined([self._of_sums[range(k, k + 1)] for k in block])
        return self._of_sums[block]


def _backward(cell: Cell, operands: Operands, record: Record, gradients: Results) -> SumGradients:
    then, blocks = _StepBack(cell, operands), operands.blocks(cell)
    of_output, present = slicer(gradients.sequence), slicer(operands.present)
    zeros = tf.zeros_like(operands.state[0])
    shape = tf.shape(zeros)

    def step(time: tf.Tensor, state: Tensors) -> Advance:
        notes, slopes = _pop(cell, state[-1], zeros, shape)
        then.start(slopes)
        earlier, of_share = step_backward(
            cell, then, state[:-1], of_output(time), present(time), zeros
        )
        return [*earlier, notes], [*map(then.of_sums, blocks), *of_share]

    firsts = [joined([zeros] * len(block)) for block in blocks] + [zeros] * cell.has_recurrent_bias
    length = tf.shape(operands.inputs)[0]
    first, stacks = scan(step, [*gradients.state, *record.slopes], firsts, length, reverse=True)
    return SumGradients(first[:-1], [stack[1:] for stack in stacks])


def _new_list(cell: Cell, like: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.EmptyTensorList(
        element_shape=tf.shape(like),
        max_num_elements=len(cell.slope_order) * length,
        element_dtype=like.dtype,
    )


def _push(cell: Cell, notes: tf.Tensor, slopes: Tensors) -> tf.Tensor:
    for index in cell.slope_order:
        notes = tf.raw_ops.TensorListPushBack(input_handle=notes, tensor=slopes[index])
    return notes


def _pop(
    cell: Cell, notes: tf.Tensor, like: tf.Tensor, shape: tf.Tensor
) -> Tuple[tf.Tensor, List[tf.Tensor]]:
    slopes = {}
    for index in reversed(cell.slope_order):
        notes, slopes[index] = tf.raw_ops.TensorListPopBack(
            input_handle=notes, element_shape=shape, element_dtype=like.dtype
        )
        slopes[index].set_shape(like.shape)
    return notes, [slopes[index] for index in sorted(slopes)]


def _swap(sequence: tf.Tensor) -> tf.Tensor:
    """On a CPU, `tf.transpose` is much slower. `tf.gather` would have a sparse gradient."""
    shape = tf.shape(sequence)
    rows = tf.range(shape[1])[:, None] + tf.range(shape[0]) * shape[1]
    swapped = tf.gather_nd(as_rows(sequence), tf.expand_dims(rows, 2))
    first, second, size = sequence.shape.as_list()
    swapped.set_shape([second, first, size])
    return swapped


BLOCKED = Engine("", _forward, _backward, _swap)
