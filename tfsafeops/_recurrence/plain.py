"""The recurrence in ordinary ops, for `unroll=True` and for what the fused op cannot express."""

from tfsafeops._recurrence.activations import without_slope
from tfsafeops._recurrence.block_step import BlockStep
from tfsafeops._recurrence.operands import Operands, RecurrenceSpec, Results
from tfsafeops._recurrence.stepping import Advance, scan
from tfsafeops._recurrence.steps import Tensors, slicer, unstacker
from tfsafeops._tf import tf


def unrolled(operands: Operands, spec: RecurrenceSpec) -> Results:
    now = BlockStep(operands, spec, operands.blocks(spec.cell), without_slope)
    length = int(operands.inputs.shape[0])
    shares = zip(*[tf.unstack(share, length) for share in now.sequences])
    present = [None] * length if operands.present is None else tf.unstack(operands.present, length)
    state, outputs = operands.state, []
    for time, (shares_now, present_now) in enumerate(zip(shares, present)):
        now.start(time, shares_now)
        output, state, _ = spec.cell.forward(now, state, present_now)
        outputs.append(output)
    return Results(tf.stack(outputs) if spec.sequence else None, state)


class _CopyingStep(BlockStep):
    def fork(self, tensor: tf.Tensor, uses: int) -> Tensors:
        """So that stock `tf.gradients` adds the uses' gradients by a `Sum`, not by an `AddN`."""
        if uses == 1:
            return [tensor]
        return tf.unstack(tf.tile(tf.expand_dims(tensor, 0), [uses, *[1] * tensor.shape.rank]))


def looped(operands: Operands, spec: RecurrenceSpec) -> Results:
    now = _CopyingStep(operands, spec, operands.blocks(spec.cell), without_slope)
    shares, present = list(map(unstacker, now.sequences)), slicer(operands.present)

    def step(time: tf.Tensor, state: Tensors) -> Advance:
        now.start(time, [read(time) for read in shares])
        output, new, _ = spec.cell.forward(now, state, present(time))
        return new, [output]

    firsts, length = operands.state[: spec.sequence], tf.shape(operands.inputs)[0]
    state, stacks = scan(step, operands.state, firsts, length, differentiable=True)
    return Results(stacks[0][1:] if spec.sequence else None, state)
