"""A step forward with one matmul for each block, for the CPU's engine and for ordinary ops."""

from typing import Any, Callable, List

from tfsafeops._recurrence.activations import Activated, Activation
from tfsafeops._recurrence.operands import (
    Blocks,
    Operands,
    RecurrenceSpec,
    columns,
    masked,
    project,
    unpack,
)
from tfsafeops._recurrence.steps import ForwardStep, Tensors
from tfsafeops._tf import tf


class BlockStep(ForwardStep):
    """Holds what all steps share. `start` readies it for one, given its slice of `sequences`."""

    def __init__(
        self,
        operands: Operands,
        spec: RecurrenceSpec,
        blocks: Blocks,
        activate: Callable[[Activation, tf.Tensor], Activated],
    ) -> None:
        super().__init__(operands.extras, spec.cell.norms)
        self.activation, self.gate, self.activate = spec.activation, spec.gate, activate
        self.shows_output = spec.sequence
        self.sequences, self._candidate_bias = project(operands, blocks)
        self._cell, self._blocks = spec.cell, blocks
        self._kernels = columns(operands.recurrent_kernel, blocks)
        self._masks = unpack(operands.recurrent_masks)

    def start(self, time: Any, shares: Tensors) -> None:
        self._begin(time)
        self._shares = list(shares)
        if self._cell.has_recurrent_bias:
            self.candidate_share = self._shares.pop()

    def sums(self, product: int, value: tf.Tensor) -> Tensors:
        own = [k for k, block in enumerate(self._blocks) if self._cell.product_of(block) == product]
        blocks = [self._blocks[k] for k in own]
        if len(self._masks) > 1:
            reads: Tensors = masked(self.fork(value, len(own)), self._masks, blocks)
        else:
            reads = self.fork(value * self._masks[0] if self._masks else value, len(own))
        sums: List[tf.Tensor] = []
        for k, block, read in zip(own, blocks, reads):
            total = tf.matmul(read, self._kernels[k])
            if k < len(self._shares):
                total = self._shares[k] + total
            elif self._candidate_bias is not None:
                total = tf.nn.bias_add(total, self._candidate_bias)
            sums += [total] if len(block) == 1 else tf.split(total, len(block), axis=1)
        return sums
