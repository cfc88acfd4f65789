"""The LSTM's equations, shared by the fused recurrence and the one of ordinary ops.

The four gates (input, forget, candidate, output) are computed in *blocks* of the weights'
columns: one block serves if they all read the same values, and a mask per gate needs four.
"""

from typing import Any, Callable, List, NamedTuple, Optional, Sequence, Tuple

from tfsafeops._backprop.sums import safe_sums
from tfsafeops._tf import tf

GATES = 4

Activation = Callable[[tf.Tensor], tf.Tensor]
Step = Tuple[List[tf.Tensor], List[tf.Tensor]]
Blocks = Sequence[tf.Tensor]
Masks = Sequence[tf.Tensor]  # none, one for all gates, or one per gate


class Operands(NamedTuple):
    """What a recurrence reads. The order is part of the fused op's stored format."""

    inputs: tf.Tensor  # [time, batch, features]
    h: tf.Tensor  # [batch, units]
    c: tf.Tensor  # [batch, units]
    kernel: tf.Tensor  # [features, 4 * units]
    recurrent_kernel: tf.Tensor  # [units, 4 * units]
    bias: Optional[tf.Tensor]  # [4 * units]
    input_masks: Optional[tf.Tensor]  # [batch, 1 or 4, features]
    recurrent_masks: Optional[tf.Tensor]  # [batch, 1 or 4, units]
    present: Optional[tf.Tensor]  # [time, batch], False at the steps to skip

    @property
    def blocks(self) -> int:
        masks = (self.input_masks, self.recurrent_masks)
        return max(1 if each is None else int(each.shape[1]) for each in masks)

    @property
    def units(self) -> int:
        return int(self.recurrent_kernel.shape[0])


class Settings(NamedTuple):
    activation: Activation
    gate: Activation
    sequence: bool  # whether h after each step is wanted
    time_major: bool  # if not, `Operands.inputs` and `Results.sequence` start with the batch


class Results(NamedTuple):
    sequence: Optional[tf.Tensor]  # h after each step, skipped or not: [time, batch, units]
    h: tf.Tensor
    c: tf.Tensor


def unpack(masks: Optional[tf.Tensor]) -> Masks:
    return [] if masks is None else tf.unstack(masks, axis=1)


def masked(value: tf.Tensor, masks: Masks, blocks: int) -> List[tf.Tensor]:
    """Return what each block reads of `value`."""
    versions = [value * mask for mask in masks] or [value]
    return versions * (blocks // len(versions))


def columns(weight: tf.Tensor, blocks: int) -> List[tf.Tensor]:
    return [weight] if blocks == 1 else tf.split(weight, blocks, axis=weight.shape.rank - 1)


def as_rows(sequence: tf.Tensor) -> tf.Tensor:
    """Reshape [time, batch, n] to [time * batch, n]."""
    return tf.reshape(sequence, [-1, int(sequence.shape[2])])


def as_steps(rows: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Undo `as_rows`, for a sequence as long and as wide as `like`."""
    shape, size = tf.shape(like), int(rows.shape[1])
    sequence = tf.reshape(rows, [shape[0], shape[1], size])
    sequence.set_shape(like.shape[:2].concatenate([size]))
    return sequence


def project(operands: Operands, blocks: int) -> List[tf.Tensor]:
    """Return the inputs' share of each block for all steps at once, with the bias."""
    reads = masked(operands.inputs, unpack(operands.input_masks), blocks)
    kernels = columns(operands.kernel, blocks)
    shares = [tf.matmul(as_rows(read), kernel) for read, kernel in zip(reads, kernels)]
    if operands.bias is not None:
        shares = [tf.nn.bias_add(*pair) for pair in zip(shares, columns(operands.bias, blocks))]
    return [as_steps(share, operands.inputs) for share in shares]


def gate_inputs(shares: Blocks, reads: Blocks, recurrent_kernels: Blocks) -> List[tf.Tensor]:
    """Return what the four gates' activations get at one step."""
    sums = [
        share + tf.matmul(read, kernel)
        for share, read, kernel in zip(shares, reads, recurrent_kernels)
    ]
    return sums if len(sums) == GATES else tf.split(sums[0], GATES, axis=1)


def choose_rows(present: tf.Tensor, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    # This kernel copies whole rows, which a broadcasting SelectV2 does not.
    return tf.raw_ops.Select(condition=present, x=new, y=old)


def scan(
    step: Callable[[tf.Tensor, List[tf.Tensor]], Step],
    state: List[tf.Tensor],
    arrays: List[tf.TensorArray],
    length: tf.Tensor,
    *,
    reverse: bool = False,
    **loop_options: Any,
) -> Tuple[List[tf.Tensor], List[tf.TensorArray]]:
    """Loop `step(time, state)`, which returns the next state and one value for each array.

    The values of step `time` go to entry `time + 1`. The first entry is the caller's to fill: it
    holds the state before all steps, and lets an array be stacked even if there were none.
    """

    def body(count: tf.Tensor, old: List[tf.Tensor], filled: List[tf.TensorArray]) -> Any:
        following = count - 1 if reverse else count + 1
        time, entry = (following, count) if reverse else (count, following)
        new, values = step(time, list(old))
        for before, after in zip(old, new):
            after.set_shape(before.shape)
        return following, new, [array.write(entry, value) for array, value in zip(filled, values)]

    first, last = (length, tf.constant(0)) if reverse else (tf.constant(0), length)
    is_before = tf.greater if reverse else tf.less
    with safe_sums(tf.get_default_graph()):
        _, state, arrays = tf.while_loop(
            lambda count, *_: is_before(count, last), body, (first, state, arrays), **loop_options
        )
    return list(state), list(arrays)


def new_array(first: tf.Tensor, length: tf.Tensor) -> tf.TensorArray:
    """Return an array for `scan` that holds `first`, with room for `length` more like it."""
    # Placed like the loop's other ops. Safe colocation would drop its tie to the first write.
    array = tf.TensorArray(
        first.dtype, length + 1, element_shape=first.shape, colocate_with_first_write_call=False
    )
    return array.write(0, first)
