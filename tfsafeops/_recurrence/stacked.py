"""The engine with the fewest ops in a step, for a GPU and for XLA.

A product's gates are one `[gates, batch, units]` tensor: one batched matmul makes it, whatever the
masks, and taking it apart copies nothing. The slopes of all steps are worked out after the loop.
Autodiff can follow these loops, which is how the fused op gets its second derivatives.
"""

import functools
from typing import Dict, List, Optional, Sequence, Tuple

from tfsafeops._recurrence.activations import Activated, Activation, linearize, without_slope
from tfsafeops._recurrence.equations import Equations
from tfsafeops._recurrence.operands import (
    Engine,
    ForwardRecord,
    Operands,
    RecurrenceSpec,
    Results,
    SumGradients,
    columns,
    gate_by_gate,
    joined,
    project,
    transposed,
)
from tfsafeops._recurrence.stepping import Advance, scan, scan_backward
from tfsafeops._recurrence.steps import BackwardStep, ForwardStep, Tensors, slicer, unstacker
from tfsafeops._tf import tf


class _Weights:
    """For each product, its kernel `[gates, outputs, units]` and its masks, if any."""

    def __init__(self, cell: Equations, operands: Operands) -> None:
        kernels = columns(operands.recurrent_kernel, gate_by_gate(cell))
        self.kernels = [tf.stack(kernels[gates.start : gates.stop]) for gates in cell.products]
        self.masks: List[Optional[tf.Tensor]] = [None] * len(cell.products)
        if operands.recurrent_masks is not None:
            masks = transposed(operands.recurrent_masks)
            per_gate = int(masks.shape[0]) > 1
            self.masks = [masks[k.start : k.stop] if per_gate else masks for k in cell.products]


class _StackedStep(ForwardStep):
    def __init__(self, operands: Operands, spec: RecurrenceSpec, differentiable: bool) -> None:
        super().__init__(operands.extras, spec.cell.norms)
        self.activation, self.gate, self.activate = spec.activation, spec.gate, without_slope
        self._cell, self._weights = spec.cell, _Weights(spec.cell, operands)
        self._differentiable = differentiable

    def start(self, time: tf.Tensor, shares: Tensors, candidate_share: Optional[tf.Tensor]) -> None:
        self._begin(time)
        self._shares, self.candidate_share = shares, candidate_share
        self.by_product: List[tf.Tensor] = []

    def sums(self, product: int, value: tf.Tensor) -> Tensors:
        masks = self._weights.masks[product]
        reads = tf.expand_dims(value, 0) if masks is None else value * masks
        sums = self._shares[product] + _matmuls(reads, self._weights.kernels[product])
        self.by_product.append(sums)
        return tf.unstack(sums, len(self._cell.products[product]))

    def gates(
        self, product: int, value: tf.Tensor, activations: Sequence[Activation]
    ) -> List[Activated]:
        # One op for all gates. What it makes of the candidate could be a NaN in a gradient.
        if activations.count(self.gate) < 2 or self._differentiable:
            return super().gates(product, value, activations)
        each_sum = self.sums(product, value)
        opened = tf.unstack(self.gate(self.by_product[-1]), len(activations))
        return [
            (gate, None) if activation is self.gate else without_slope(activation, total)
            for activation, gate, total in zip(activations, opened, each_sum)
        ]


class _AllSteps(ForwardStep):
    """Every step at once, from the sums that the loop found."""

    def __init__(
        self, operands: Operands, spec: RecurrenceSpec, sums: Tensors, share: Optional[tf.Tensor]
    ) -> None:
        super().__init__(operands.extras, spec.cell.norms)
        self.activation, self.gate, self.activate = spec.activation, spec.gate, linearize
        self._cell, self._sums, self.candidate_share = spec.cell, sums, share
        self.values, self.notes = [], []

    def sums(self, product: int, value: tf.Tensor) -> Tensors:
        return tf.unstack(self._sums[product], len(self._cell.products[product]), axis=1)


def forward(
    operands: Operands, spec: RecurrenceSpec, record: bool, differentiable: bool = False
) -> Tuple[Results, Optional[ForwardRecord]]:
    cell, reader = spec.cell, unstacker if differentiable else slicer
    now = _StackedStep(operands, spec, differentiable)
    by_product, candidate_share = _shares(cell, operands)
    shares, candidate = list(map(reader, by_product)), reader(candidate_share)
    present, states = slicer(operands.present), len(operands.state)
    # The output needs a stack of its own, unless that of h is the same.
    apart = int(spec.sequence and not (record and operands.extras.h_masks is None))

    def step(time: tf.Tensor, state: Tensors) -> Advance:
        now.start(time, [read(time) for read in shares], candidate(time))
        output, new, _ = cell.forward(now, state, present(time))
        return new, [*[output] * apart, *new, *now.by_product]

    firsts = list(operands.state[:apart])
    if record:
        firsts += [*operands.state, *_zeros_by_product(cell, operands.state[-1])]
    length = tf.shape(operands.inputs)[0]
    last, stacks = scan(step, operands.state, firsts, length, differentiable=differentiable)
    results = Results(stacks[0][1:] if spec.sequence else None, last)
    if not record:
        return results, None
    of_states, of_sums = stacks[apart : apart + states], stacks[apart + states :]
    all_steps = _AllSteps(operands, spec, [stack[1:] for stack in of_sums], candidate_share)
    slopes = cell.step(all_steps, [stack[:-1] for stack in of_states])[1]()
    stacked = [*_by_product(cell, slopes), *slopes[cell.gates :], *all_steps.notes]
    return results, ForwardRecord(operands.inputs, all_steps.values, stacked)


def _shares(cell: Equations, operands: Operands) -> Tuple[Tensors, Optional[tf.Tensor]]:
    blocks = operands.blocks(cell)
    shares, candidate_bias = project(operands, blocks)
    gates = [gate for s, b in zip(shares, blocks) for gate in tf.split(s, len(b), axis=2)]
    if not cell.has_recurrent_bias:
        return _by_product(cell, gates), None
    bias = tf.zeros_like(gates[-1])
    bias = bias if candidate_bias is None else bias + candidate_bias
    return _by_product(cell, [*gates[:-1], bias]), gates[-1]


class _StackedStepBack(BackwardStep):
    def __init__(
        self, cell: Equations, operands: Operands, record: ForwardRecord, differentiable: bool
    ) -> None:
        super().__init__(operands.extras, cell.norms)
        self._cell, self._weights, self.carried = cell, _Weights(cell, operands), []
        self._kernels = [tf.transpose(kernel, [0, 2, 1]) for kernel in self._weights.kernels]
        self._readers = list(map(unstacker if differentiable else slicer, record.slopes))

    def start(self, time: tf.Tensor) -> None:
        super().start(time)
        products, read = self._cell.products, [read(time) for read in self._readers]
        end = len(products) + len(self._cell.slope_order) - self._cell.gates
        self._slopes, self.other_slopes = read[: len(products)], read[len(products) : end]
        self._notes = read[end:]
        apart = map(tf.unstack, self._slopes, map(len, products)) if self._notes else ()
        self.gate_slopes = [slope for each in apart for slope in each]
        self._of_sums: Dict[int, tf.Tensor] = {}

    def recall(self) -> tf.Tensor:
        return self._notes.pop()

    def through_sums(self, gates: range, of_sums: Tensors) -> tf.Tensor:
        return self._through(self._cell.product_of(gates), tf.stack(of_sums))

    def through_gates(self, gates: range, factors: Tensors) -> tf.Tensor:
        product, alike = self._cell.product_of(gates), all(f is factors[0] for f in factors)
        factor = factors[0] if alike else tf.stack(factors)
        return self._through(product, self._slopes[product] * factor)

    def _through(self, product: int, of_sums: tf.Tensor) -> tf.Tensor:
        self._of_sums[product] = of_sums
        of_reads, masks = _matmuls(of_sums, self._kernels[product]), self._weights.masks[product]
        return tf.reduce_sum(of_reads if masks is None else of_reads * masks, 0)

    def of_sums(self) -> Tensors:
        return [self._of_sums[product] for product in sorted(self._of_sums)]


def backward(
    cell: Equations,
    operands: Operands,
    record: ForwardRecord,
    gradients: Results,
    differentiable: bool = False,
) -> SumGradients:
    then, products = _StackedStepBack(cell, operands, record, differentiable), len(cell.products)
    like_sums = functools.partial(_zeros_by_product, cell)
    first, stacks = scan_backward(cell, then, operands, gradients, like_sums, differentiable)
    gates = [gate for stack in stacks[:products] for gate in tf.unstack(stack, axis=1)]
    blocks = [joined(gates[block.start : block.stop]) for block in operands.blocks(cell)]
    return SumGradients(first, [*blocks, *stacks[products:]])


def _matmuls(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.BatchMatMulV2(x=left, y=right)


def _by_product(cell: Equations, gates: Tensors) -> List[tf.Tensor]:
    return [tf.stack(gates[each.start : each.stop], axis=1) for each in cell.products]


def _zeros_by_product(cell: Equations, like: tf.Tensor) -> List[tf.Tensor]:
    return [tf.stack([tf.zeros_like(like)] * len(gates)) for gates in cell.products]


STACKED = Engine("Stacked", forward, backward, transposed)
