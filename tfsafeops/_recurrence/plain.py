"""The recurrence in ordinary ops, for `unroll=True` and for what the fused op cannot express."""

from tfsafeops._recurrence.activations import without_slope
from tfsafeops._recurrence.block_step import BlockStep
from tfsafeops._recurrence.equations import Tensors
from tfsafeops._recurrence.operands import Operands, Results, Settings
from tfsafeops._recurrence.stepping import Advance, scan, slicer, step_forward, unstacker
from tfsafeops._tf import tf


def unrolled(operands: Operands, settings: Settings) -> Results:
    now = BlockStep(operands, settings, operands.blocks(settings.cell), without_slope)
    length = int(operands.inputs.shape[0])
    shares = zip(*[tf.unstack(share, length) for share in now.sequences])
    present = [None] * length if operands.present is None else tf.unstack(operands.present, length)
    state, outputs = operands.state, []
    for shares_now, present_now in zip(shares, present):
        now.start(shares_now)
        state, _ = step_forward(settings.cell, now, state, present_now)
        outputs.append(state[0])
    return Results(tf.stack(outputs) if settings.sequence else None, state)


class _CopyingStep(BlockStep):
    def fork(self, tensor: tf.Tensor, uses: int) -> Tensors:
        """So that stock `tf.gradients` adds the uses' gradients by a `Sum`, not by an `AddN`."""
        if uses == 1:
            return [tensor]
        return tf.unstack(tf.tile(tf.expand_dims(tensor, 0), [uses, 1, 1]))


def looped(operands: Operands, settings: Settings) -> Results:
    now = _CopyingStep(operands, settings, operands.blocks(settings.cell), without_slope)
    shares, present = list(map(unstacker, now.sequences)), slicer(operands.present)

    def step(time: tf.Tensor, state: Tensors) -> Advance:
        now.start([read(time) for read in shares])
        (h, *others), _ = step_forward(settings.cell, now, state, present(time))
        h, *outputs = now.fork(h, 1 + settings.sequence)
        return [h, *others], outputs

    firsts, length = operands.state[: settings.sequence], tf.shape(operands.inputs)[0]
    state, stacks = scan(step, operands.state, firsts, length, differentiable=True)
    return Results(stacks[0][1:] if settings.sequence else None, state)
