"""The engine with the fewest ops in a step, for a GPU and for XLA.

A product's gates are one `[gates, batch, units]` tensor: one batched matmul makes it, whatever the
masks, and taking it apart copies nothing. The slopes of all steps are worked out after the loop.
Autodiff can follow these loops, which is how the fused op gets its second derivatives.
"""

from typing import Dict, List, Optional, Sequence, Tuple

from tfsafeops._recurrence.activations import Activated, Activation, linearize, without_slope
from tfsafeops._recurrence.equations import Cell, Step, StepBack, Tensors
from tfsafeops._recurrence.operands import (
    Engine,
    Operands,
    Record,
    Results,
    Settings,
    SumGradients,
    columns,
    gate_by_gate,
    joined,
    project,
    transposed,
)
from tfsafeops._recurrence.stepping import (
    Advance,
    scan,
    slicer,
    step_backward,
    step_forward,
    unstacker,
)
from tfsafeops._tf import tf


class _Weights:
    """For each product, its kernel `[gates, units, units]` and its masks, if any."""

    def __init__(self, cell: Cell, operands: Operands) -> None:
        kernels = columns(operands.recurrent_kernel, gate_by_gate(cell))
        self.kernels = [tf.stack(kernels[gates.start : gates.stop]) for gates in cell.products]
        self.masks: List[Optional[tf.Tensor]] = [None] * len(cell.products)
        if operands.recurrent_masks is not None:
            masks = transposed(operands.recurrent_masks)
            per_gate = int(masks.shape[0]) > 1
            self.masks = [masks[k.start : k.stop] if per_gate else masks for k in cell.products]


class _Step(Step):
    def __init__(self, operands: Operands, settings: Settings, differentiable: bool) -> None:
        self.activation, self.gate = settings.activation, settings.gate
        self.activate = without_slope
        self._weights, self._differentiable = _Weights(settings.cell, operands), differentiable

    def start(self, shares: Tensors, candidate_share: Optional[tf.Tensor]) -> None:
        self._shares, self.candidate_share = shares, candidate_share
        self.sums: List[tf.Tensor] = []

    def gates(
        self, product: int, value: tf.Tensor, activations: Sequence[Activation]
    ) -> List[Activated]:
        masks = self._weights.masks[product]
        reads = tf.expand_dims(value, 0) if masks is None else value * masks
        sums = self._shares[product] + _matmuls(reads, self._weights.kernels[product])
        self.sums.append(sums)
        each_sum = tf.unstack(sums, len(activations))
        # One op for all gates. What it makes of the candidate could be a NaN in a gradient.
        if activations.count(self.gate) < 2 or self._differentiable:
            return list(map(without_slope, activations, each_sum))
        opened = tf.unstack(self.gate(sums), len(activations))
        return [
            (gate, None) if activation is self.gate else without_slope(activation, total)
            for activation, gate, total in zip(activations, opened, each_sum)
        ]


class _AllSteps(Step):
    """Every step at once, from the sums that the loop found."""

    def __init__(self, settings: Settings, sums: Tensors, share: Optional[tf.Tensor]) -> None:
        self.activation, self.gate, self.activate = settings.activation, settings.gate, linearize
        self._sums, self.candidate_share = sums, share
        self.values: List[tf.Tensor] = []

    def gates(
        self, product: int, value: tf.Tensor, activations: Sequence[Activation]
    ) -> List[Activated]:
        self.values.append(value)
        sums = tf.unstack(self._sums[product], len(activations), axis=1)
        return list(map(linearize, activations, sums))


def forward(
    operands: Operands, settings: Settings, record: bool, differentiable: bool = False
) -> Tuple[Results, Optional[Record]]:
    cell, reader = settings.cell, unstacker if differentiable else slicer
    now = _Step(operands, settings, differentiable)
    by_product, candidate_share = _shares(cell, operands)
    shares, candidate = list(map(reader, by_product)), reader(candidate_share)
    present, states = slicer(operands.present), len(operands.state)

    def step(time: tf.Tensor, state: Tensors) -> Advance:
        now.start([read(time) for read in shares], candidate(time))
        new, _ = step_forward(cell, now, state, present(time))
        return new, [*new, *now.sums]

    h = operands.state[0]
    firsts = [*operands.state, *_zeros_by_product(cell, h)] if record else [h] * settings.sequence
    length = tf.shape(operands.inputs)[0]
    last, stacks = scan(step, operands.state, firsts, length, differentiable=differentiable)
    results = Results(stacks[0][1:] if settings.sequence else None, last)
    if not record:
        return results, None
    all_steps = _AllSteps(settings, [stack[1:] for stack in stacks[states:]], candidate_share)
    slopes = cell.step(all_steps, [stack[:-1] for stack in stacks[:states]])[1]()
    stacked = [*_by_product(cell, slopes), *slopes[cell.gates :]]
    return results, Record(operands.inputs, all_steps.values, stacked)


def _shares(cell: Cell, operands: Operands) -> Tuple[Tensors, Optional[tf.Tensor]]:
    blocks = operands.blocks(cell)
    shares, candidate_bias = project(operands, blocks)
    gates = [gate for s, b in zip(shares, blocks) for gate in tf.split(s, len(b), axis=2)]
    if not cell.has_recurrent_bias:
        return _by_product(cell, gates), None
    bias = tf.zeros_like(gates[-1])
    bias = bias if candidate_bias is None else bias + candidate_bias
    return _by_product(cell, [*gates[:-1], bias]), gates[-1]


class _StepBack(StepBack):
    def __init__(self, cell: Cell, operands: Operands) -> None:
        self._weights, self._products = _Weights(cell, operands), len(cell.products)
        self._kernels = [tf.transpose(kernel, [0, 2, 1]) for kernel in self._weights.kernels]

    def start(self, slopes: Tensors) -> None:
        self._slopes, self.other_slopes = slopes, slopes[self._products :]
        self.of_sums: Dict[int, tf.Tensor] = {}

    def through(self, product: int, factors: Tensors) -> tf.Tensor:
        alike = all(factor is factors[0] for factor in factors)
        self.of_sums[product] = self._slopes[product] * (factors[0] if alike else tf.stack(factors))
        of_reads = _matmuls(self.of_sums[product], self._kernels[product])
        masks = self._weights.masks[product]
        return tf.reduce_sum(of_reads if masks is None else of_reads * masks, 0)


def backward(
    cell: Cell, operands: Operands, record: Record, gradients: Results, differentiable: bool = False
) -> SumGradients:
    then, reader = _StepBack(cell, operands), unstacker if differentiable else slicer
    slopes, of_output = list(map(reader, record.slopes)), reader(gradients.sequence)
    present, zeros = slicer(operands.present), tf.zeros_like(operands.state[0])
    products = len(cell.products)

    def step(time: tf.Tensor, later: Tensors) -> Advance:
        then.start([read(time) for read in slopes])
        earlier, of_share = step_backward(cell, then, later, of_output(time), present(time), zeros)
        return earlier, [*(then.of_sums[k] for k in range(products)), *of_share]

    firsts = [*_zeros_by_product(cell, zeros), *[zeros] * cell.has_recurrent_bias]
    length = tf.shape(operands.inputs)[0]
    first, stacks = scan(
        step, gradients.state, firsts, length, reverse=True, differentiable=differentiable
    )
    stacks = [stack[1:] for stack in stacks]
    gates = [gate for stack in stacks[:products] for gate in tf.unstack(stack, axis=1)]
    blocks = [joined(gates[block.start : block.stop]) for block in operands.blocks(cell)]
    return SumGradients(first, [*blocks, *stacks[products:]])


def _matmuls(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.BatchMatMulV2(x=left, y=right)


def _by_product(cell: Cell, gates: Tensors) -> List[tf.Tensor]:
    return [tf.stack(gates[each.start : each.stop], axis=1) for each in cell.products]


def _zeros_by_product(cell: Cell, like: tf.Tensor) -> List[tf.Tensor]:
    return [tf.stack([tf.zeros_like(like)] * len(gates)) for gates in cell.products]


STACKED = Engine("Stacked", forward, backward, transposed)
