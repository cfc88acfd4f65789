"""The recurrence as one op with a hand-written gradient.

Graphs that users have exported hold this layout, so a change needs a new name:

- An `IdentityN` with one of the gradients `NAMES`. Its inputs are the three `Results` and then
  the nine `Operands`, with an empty vector for each that is absent.
- Beside it, a plain `IdentityN` of the last h, the `_sizes` and the `Record`. Nothing reads it,
  so a run that takes no gradient computes no record.
"""

import functools
from typing import Any, Dict, List, NoReturn, Optional, Sequence, Tuple

from tfsafeops._backprop.fused import FUSED_OPS, Axes, FusedOp, Gradients, Role, WeightFactors
from tfsafeops._backprop.sums import safe_sums
from tfsafeops._rnn import lstm_loops as loops
from tfsafeops._rnn.lstm_step import (
    GATES,
    Operands,
    Results,
    Settings,
    as_rows,
    as_steps,
    columns,
    masked,
    unpack,
)
from tfsafeops._tf import fixed_gradients, tf
from tfsafeops._tf.fixed_gradients import cut
from tfsafeops.errors import UnsupportedGraphError

NAMES = {True: "TfsafeopsTimeMajorLSTMV1", False: "TfsafeopsLSTMV1"}  # by `time_major`
_GRADIENT_NAME = "TfsafeopsLSTMGradV1"

_FIRST_OPERAND = len(Results._fields)
_BIAS = _FIRST_OPERAND + Operands._fields.index("bias")

Backward = Tuple[Gradients, Dict[int, List[WeightFactors]]]


def fused(operands: Operands, settings: Settings) -> Results:
    time_major = settings.time_major
    hidden = Operands(*_cut_all(operands))
    hidden = _with_one_batch_size(hidden._replace(inputs=_swapped(hidden.inputs, time_major)))
    results, record = loops.forward(hidden, settings, fixed_gradients.may_be_differentiated())
    if results.sequence is not None:
        results.sequence.set_shape(hidden.inputs.shape[:2].concatenate([operands.units]))
        results = results._replace(sequence=_swapped(results.sequence, time_major))
    if record is None:
        return results
    sizes = _sizes(operands)
    if not tf.executing_eagerly():
        tf.identity_n([results.h, sizes, *record], name="record")
    absent = tf.zeros([0], operands.h.dtype)
    inputs = [absent if each is None else each for each in (*results, *operands)]
    masks = (operands.input_masks, operands.recurrent_masks)
    masks_watched = any(each is not None and fixed_gradients.is_watched(each) for each in masks)
    backward = functools.partial(_backward, time_major, inputs, sizes, record, masks_watched)
    outputs = fixed_gradients.attach(NAMES[time_major], inputs, lambda each: backward(each)[0])
    return Results(outputs[0] if settings.sequence else None, outputs[1], outputs[2])


def _swapped(sequence: tf.Tensor, time_major: bool) -> tf.Tensor:
    """Swap the first two axes unless `time_major`. On a CPU, `tf.transpose` is much slower."""
    if time_major:
        return sequence
    shape = tf.shape(sequence)
    rows = tf.range(shape[1])[:, None] + tf.range(shape[0]) * shape[1]
    swapped = tf.gather(as_rows(sequence), rows)
    first, second, size = sequence.shape.as_list()
    swapped.set_shape([second, first, size])
    return swapped


def _with_one_batch_size(operands: Operands) -> Operands:
    """Make a run fail where a state or a mask of one row would be spread over the batch."""
    batch = tf.shape(operands.inputs)[1]
    exact = {}
    for name in ("h", "c", "input_masks", "recurrent_masks"):
        tensor = getattr(operands, name)
        if tensor is not None:
            shape = [batch, *tensor.shape.as_list()[1:]]
            exact[name] = tf.reshape(tensor, shape, name=f"{name}_for_each_sequence")
            exact[name].set_shape(tensor.shape)
    return operands._replace(**exact)


def _sizes(operands: Operands) -> tf.Tensor:
    """Hold the static sizes in an empty constant's shape. Imports and v2 loops lose others."""
    masks = (operands.input_masks, operands.recurrent_masks)
    gates = [1 if each is None else int(each.shape[1]) for each in masks]
    shape = [0, int(operands.kernel.shape[0]), operands.units, *gates]
    return tf.constant([], operands.h.dtype, shape)


def _restore_shapes(operands: Operands, sizes: tf.Tensor) -> None:
    _, features, units, input_gates, recurrent_gates = sizes.shape.as_list()
    shapes = Operands(
        inputs=[None, None, features],
        h=[None, units],
        c=[None, units],
        kernel=[features, GATES * units],
        recurrent_kernel=[units, GATES * units],
        bias=[GATES * units],
        input_masks=[None, input_gates, features],
        recurrent_masks=[None, recurrent_gates, units],
        present=[None, None],
    )
    for tensor, shape in zip(operands, shapes):
        if tensor is not None:
            tensor.set_shape(shape)


def _cut_all(tensors: Sequence[Optional[tf.Tensor]]) -> List[Any]:
    return [None if each is None else cut(each) for each in tensors]


def _present(inputs: Sequence[tf.Tensor]) -> List[Any]:
    return [None if each.shape.rank == 1 and each.shape[0] == 0 else each for each in inputs]


def _backward(
    time_major: bool,
    inputs: Sequence[tf.Tensor],
    sizes: tf.Tensor,
    record: loops.Record,
    of_masks: bool,
    gradients: Gradients,
) -> Backward:
    present = _present(inputs)
    record = loops.Record(*_cut_all(record))
    operands = Operands(record.inputs, *_cut_all(present[_FIRST_OPERAND + 1 :]))
    _restore_shapes(operands, sizes)
    record.h_before.set_shape(record.inputs.shape[:2].concatenate([operands.units]))
    given = [None if each is None else tf.convert_to_tensor(each) for each in gradients[:3]]
    sequence, dh, dc = _cut_all(given)
    dh, dc = (tf.zeros_like(operands.h) if each is None else each for each in (dh, dc))
    if sequence is None or present[0] is None:
        sequence = None
    else:
        sequence.set_shape([None, None, operands.units])
        sequence = _swapped(sequence, time_major)
    dz, dh, dc = loops.backward(operands, record, Results(sequence, dh, dc))
    causes = [each for each in (*given, *present[_FIRST_OPERAND:]) if each is not None]
    dh, dc, *dz = fixed_gradients.attach(_GRADIENT_NAME, [dh, dc, *dz, *causes], _refuse)[
        : 2 + len(dz)
    ]

    with safe_sums(tf.get_default_graph()):
        x = _Product(operands.inputs, operands.input_masks, operands.kernel, dz)
        h = _Product(record.h_before, operands.recurrent_masks, operands.recurrent_kernel, dz)
        factors = {_BIAS - 2: x.factors, _BIAS - 1: h.factors}
        if operands.bias is not None:
            factors[_BIAS] = [each._replace(left=None) for each in x.factors]
        weights = [
            _summed(factors[i]) if i in factors else None for i in range(_BIAS - 2, _BIAS + 1)
        ]
        dreads = x.read_gradients()
        dx = _swapped(loops.unmasked(dreads, x.masks), time_major)
        dx_masks = x.mask_gradient(dreads) if of_masks and x.masks else None
        dh_masks = h.mask_gradient(h.read_gradients()) if of_masks and h.masks else None
    return [None] * _FIRST_OPERAND + [dx, dh, dc, *weights, dx_masks, dh_masks, None], factors


class _Product:
    """The gradients of `(sequence * masks) @ weight` over all steps, given each block's `dz`."""

    def __init__(
        self,
        sequence: tf.Tensor,
        masks: Optional[tf.Tensor],
        weight: tf.Tensor,
        dz: List[tf.Tensor],
    ) -> None:
        self._sequence, self._weight, self._dz = sequence, weight, dz
        self.masks = unpack(masks)
        width = int(dz[0].shape[2])
        reads = masked(sequence, self.masks, len(dz))
        self.factors = [WeightFactors(read, dz[k], k * width) for k, read in enumerate(reads)]

    def read_gradients(self) -> List[tf.Tensor]:
        return [
            as_steps(tf.matmul(as_rows(dz), block, transpose_b=True), self._sequence)
            for dz, block in zip(self._dz, columns(self._weight, len(self._dz)))
        ]

    def mask_gradient(self, read_gradients: List[tf.Tensor]) -> tf.Tensor:
        blocks = tf.stack([tf.reduce_sum(each * self._sequence, 0) for each in read_gradients], 1)
        return tf.reduce_sum(blocks, 1, keepdims=True) if len(self.masks) == 1 else blocks


def _summed(factors: List[WeightFactors]) -> tf.Tensor:
    blocks = [
        tf.raw_ops.BiasAddGrad(out_backprop=as_rows(right))
        if left is None
        else tf.matmul(as_rows(left), as_rows(right), transpose_a=True)
        for left, right, _ in factors
    ]
    return blocks[0] if len(blocks) == 1 else tf.concat(blocks, axis=-1)


def _backward_of_op(time_major: bool, op: tf.Operation, gradients: Gradients) -> Backward:
    records = [each for each in op.inputs[1].consumers() if each.inputs[0] is op.inputs[1]]
    records = [each for each in records if each.type == "IdentityN"]
    if not records:
        raise UnsupportedGraphError(
            f"The LSTM '{op.name}' cannot be differentiated: this graph was pruned for inference, "
            "which removed what the backward pass reads. Use the graph from before the pruning."
        )
    _, sizes, *record = records[0].inputs
    return _backward(time_major, list(op.inputs), sizes, loops.Record(*record), True, gradients)


def _refuse(*_: Any) -> NoReturn:
    raise UnsupportedGraphError(
        "tso.lstm_layer's fused gradient has no derivative of its own, so it gives no second or "
        "forward-mode derivatives. Build the layer with unroll=True."
    )


def _register(time_major: bool) -> None:
    batch, shared = int(time_major), Role.SHARED
    operand_axes: Axes = [batch, 0, 0, shared, shared, shared, 0, 0, 1]

    def axes(result_axes: Axes, op: tf.Operation) -> Axes:
        pairs = zip(_present(op.inputs), [*result_axes, *operand_axes])
        return [Role.INTERNAL if tensor is None else axis for tensor, axis in pairs]

    backward = functools.partial(_backward_of_op, time_major)
    fixed_gradients.register(NAMES[time_major], lambda op, gradients: backward(op, gradients)[0])
    FUSED_OPS[NAMES[time_major]] = FusedOp(
        input_axes=functools.partial(axes, [Role.INTERNAL] * _FIRST_OPERAND),
        output_axes=functools.partial(axes, [batch, 0, 0]),
        backward=backward,
    )


_register(time_major=False)
_register(time_major=True)
fixed_gradients.register(_GRADIENT_NAME, _refuse)
