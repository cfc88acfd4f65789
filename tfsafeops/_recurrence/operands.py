"""What every way of running the recurrence takes and gives.

The gates are computed in *blocks* of the weights' columns, each a range of gates. Gates that read
the same values share a block, and a mask per gate needs a block for each.
"""

from typing import Any, Callable, List, NamedTuple, Optional, Sequence, Tuple

from tfsafeops._recurrence.activations import Activation
from tfsafeops._recurrence.equations import Equations
from tfsafeops._recurrence.extras import EXTRA_AXES, Extras
from tfsafeops._recurrence.steps import Tensors
from tfsafeops._tf import tf

Blocks = Sequence[range]


class Operands(NamedTuple):
    """`AXES` has the shapes. The gates and the states are in Keras' order."""

    inputs: tf.Tensor
    state: Tensors
    kernel: tf.Tensor
    recurrent_kernel: tf.Tensor
    bias: Optional[tf.Tensor] = None
    recurrent_bias: Optional[tf.Tensor] = None
    input_masks: Optional[tf.Tensor] = None
    recurrent_masks: Optional[tf.Tensor] = None
    present: Optional[tf.Tensor] = None  # False at the steps to skip
    extras: Extras = Extras()

    @property
    def outputs(self) -> int:
        return int(self.recurrent_kernel.shape[0])

    @property
    def units(self) -> int:
        projection = self.extras.projection
        return self.outputs if projection is None else int(projection.shape[0])

    def blocks(self, cell: Equations) -> Blocks:
        masks = [each for each in (self.input_masks, self.recurrent_masks) if each is not None]
        return gate_by_gate(cell) if any(int(m.shape[1]) > 1 for m in masks) else cell.wide_blocks

    def like_values(self, cell: Equations) -> List[tf.Tensor]:
        """Return a state in the shape of each of a step's `values`."""
        others = len(cell.products) - 1 + (self.extras.projection is not None)
        return [self.state[0], *[self.state[-1]] * others]

    def other_gradients(self, cell: Equations) -> int:
        """Return the length of a step's `of_others`, which have the shape of h."""
        return cell.has_recurrent_bias + (self.extras.projection is not None)


# t: time, b: batch, f: features, u: units, h: outputs (units, or the projection's size),
# w: gates * units, i and r: 1 or gates, p: 3 * units, n: units for each layer norm
AXES = Operands("tbf", ("bh", "bu"), "fw", "hw", "w", "w", "bif", "brh", "tb", EXTRA_AXES)


class RecurrenceSpec(NamedTuple):
    cell: Equations
    activation: Activation
    gate: Activation
    sequence: bool  # whether h after each step is wanted
    time_major: bool  # if not, the layer's sequences start with the batch


class Results(NamedTuple):
    sequence: Optional[tf.Tensor]  # h after each step, skipped or not: [time, batch, outputs]
    state: Tensors


class ForwardRecord(NamedTuple):
    """What an engine's backward pass reads."""

    inputs: tf.Tensor  # [time, batch, features]
    values: Tensors  # the steps' `values`, unmasked: [time, batch, size]
    slopes: Tensors  # with the notes, in a form of the engine's own


class SumGradients(NamedTuple):
    """What an engine's backward pass gives."""

    state: Tensors  # of the first state
    # Of the sums of each of `Operands.blocks`, and then `of_others`: each [time, batch, columns].
    # Last, if there are `Extras.vectors`, each sequence's gradients of them: [1, batch, columns].
    blocks: Tensors


class Engine(NamedTuple):
    """A pair of loops. `forward` makes a record if its last argument says so."""

    name: str  # part of the stored names of gradients
    forward: Callable[[Operands, RecurrenceSpec, bool], Tuple[Results, Optional[ForwardRecord]]]
    backward: Callable[[Equations, Operands, ForwardRecord, Results], SumGradients]
    swap: Callable[[tf.Tensor], tf.Tensor]  # exchanges a sequence's first two axes
    time_axis: int = 0  # of its sequences and of the `ForwardRecord`'s, but not of `present`
    # A function's loop keeps its record even if nothing reads it, and TensorFlow Lite cannot
    # convert that. A deferred loop has none, and its first gradient puts one that has in its place.
    is_deferred: bool = False
    is_windowed: bool = (
        False  # see `Window`; the sequence has zeros at the steps that it leaves out
    )

    def deferred(self) -> "Engine":
        return self._replace(name=f"{self.name}Deferred", is_deferred=True)

    def windowed(self) -> "Engine":
        return self._replace(name=f"{self.name}Windowed", is_windowed=True)


def map_given(function: Callable[[Any], Any], structure: Any) -> Any:
    """Like `tf.nest.map_structure`, but leave each None."""
    return tf.nest.map_structure(lambda each: None if each is None else function(each), structure)


def with_a_row_for_each_sequence(cell: Equations, operands: Operands, batch_axis: int) -> Operands:
    """Fail in the run where a state or a mask of one row would spread over the batch."""
    batch = tf.shape(operands.inputs)[batch_axis]

    def exact(name: str, tensor: Optional[tf.Tensor]) -> Any:
        if tensor is None:
            return None
        shape = [batch, *tensor.shape.as_list()[1:]]
        reshaped = tf.reshape(tensor, shape, name=f"{name}_for_each_sequence")
        reshaped.set_shape(tensor.shape)
        return reshaped

    return operands._replace(
        state=list(map(exact, cell.state_names, operands.state)),
        input_masks=exact("input_masks", operands.input_masks),
        recurrent_masks=exact("recurrent_masks", operands.recurrent_masks),
    )


def transposed(sequence: tf.Tensor) -> tf.Tensor:
    return tf.transpose(sequence, [1, 0, 2])


def gate_by_gate(cell: Equations) -> Blocks:
    return [range(gate, gate + 1) for gate in range(cell.gates)]


def columns(weight: tf.Tensor, blocks: Blocks) -> List[tf.Tensor]:
    """Split the last axis, which runs over the gates of `blocks`."""
    if len(blocks) == 1:
        return [weight]
    axis, gates = weight.shape.rank - 1, sum(map(len, blocks))
    if gates == len(blocks):
        return tf.split(weight, gates, axis)
    units = int(weight.shape[axis]) // gates
    return tf.split(weight, [len(block) * units for block in blocks], axis)


def joined(parts: Tensors) -> tf.Tensor:
    """Undo `columns`."""
    return parts[0] if len(parts) == 1 else tf.concat(parts, axis=-1)


def unpack(masks: Optional[tf.Tensor], time_axis: int = 0) -> Tensors:
    """Return no mask, one for all gates, or one for each. They broadcast along the time."""
    if masks is None:
        return []
    return tf.split(masks, int(masks.shape[1]), 1) if time_axis else tf.unstack(masks, axis=1)


def masked(values: Tensors, masks: Tensors, blocks: Blocks) -> List[tf.Tensor]:
    """Return what each block reads of its value."""
    if len(masks) > 1:
        return [value * masks[block.start] for value, block in zip(values, blocks)]
    distinct = {id(value): value for value in values}
    reads = {key: value * masks[0] if masks else value for key, value in distinct.items()}
    return [reads[id(value)] for value in values]


def unmasked(gradients: Tensors, masks: Tensors, blocks: Blocks) -> tf.Tensor:
    """Return the gradient of one value from those of what `blocks` read of it."""
    if len(masks) > 1:
        gradients = masked(gradients, masks, blocks)
    total = sum(gradients[1:], gradients[0])
    return total * masks[0] if len(masks) == 1 else total


def as_rows(sequence: tf.Tensor) -> tf.Tensor:
    """Reshape [time, batch, n] to [time * batch, n]."""
    return tf.reshape(sequence, [-1, int(sequence.shape[2])])


def as_steps(rows: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Undo `as_rows`, for a sequence as long and as wide as `like`."""
    shape, size = tf.shape(like), int(rows.shape[1])
    sequence = tf.reshape(rows, [shape[0], shape[1], size])
    sequence.set_shape(like.shape[:2].concatenate([size]))
    return sequence


def project(operands: Operands, blocks: Blocks) -> Tuple[List[tf.Tensor], Optional[tf.Tensor]]:
    """Return the inputs' share of each block for all steps at once, with the biases.

    The last gate's recurrent bias cannot be added yet, and is the second result.
    """
    reads = masked([operands.inputs] * len(blocks), unpack(operands.input_masks), blocks)
    kernels = columns(operands.kernel, blocks)
    shares = [tf.matmul(as_rows(read), kernel) for read, kernel in zip(reads, kernels)]
    candidate_bias = None
    if operands.bias is not None:
        biases = columns(operands.bias, blocks)
        if operands.recurrent_bias is not None:
            *others, candidate_bias = columns(operands.recurrent_bias, blocks)
            biases = [*map(tf.add, biases, others), biases[-1]]
        shares = list(map(tf.nn.bias_add, shares, biases))
    return [as_steps(share, operands.inputs) for share in shares], candidate_bias
