"""The fused op's gradient: an engine's backward loop, and then one large matmul per weight."""

import functools
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

from tfsafeops._backprop.fused import WeightFactors
from tfsafeops._backprop.sums import safe_sums
from tfsafeops._recurrence import second_order
from tfsafeops._recurrence.extras import Extras
from tfsafeops._recurrence.op_format import OpFormat, with_gaps
from tfsafeops._recurrence.operands import (
    Blocks,
    ForwardRecord,
    Operands,
    Results,
    as_rows,
    as_steps,
    columns,
    joined,
    map_given,
    masked,
    unmasked,
    unpack,
)
from tfsafeops._recurrence.steps import Tensors
from tfsafeops._tf import tf
from tfsafeops._tf.fixed_gradients import Gradients, cut

Backward = Tuple[Gradients, Dict[int, List[WeightFactors]]]


class Forward(NamedTuple):
    """What a fused op left for its gradient."""

    op_format: OpFormat
    inputs: Tensors
    sizes: tf.Tensor
    record: Optional[ForwardRecord]
    note: str


def backward(forward: Forward, gradients: Gradients, of_masks: bool) -> Backward:
    op_format = forward.op_format
    cell, time_axis = op_format.cell, op_format.engine.time_axis
    results, operands = op_format.nested(with_gaps(forward.inputs))
    operands = map_given(tf.identity, operands)
    given = _given(gradients[: op_format.results], results, operands)
    op_format.restore_shapes(given, operands, forward.sizes)
    window = op_format.window(operands)
    operands = window.of_operands(operands)
    given = given._replace(sequence=window.of_sequence(given.sequence))
    found = _through_time(forward, map_given(cut, operands), map_given(cut, given))
    found = second_order.attach(op_format, found, given, operands, forward.sizes, forward.note)

    blocks = operands.blocks(cell)
    of_products, others = found.sums.blocks[: len(blocks)], found.sums.blocks[len(blocks) :]
    of_shares = [*of_products[:-1], others[0]] if cell.has_recurrent_bias else of_products
    values = [found.values[cell.product_of(block)] for block in blocks]
    with safe_sums(tf.get_default_graph()):
        inputs = [found.inputs] * len(blocks)
        product_of = functools.partial(_MaskedProduct, time_axis, blocks)
        x = product_of(inputs, operands.input_masks, operands.kernel, of_shares)
        h = product_of(values, operands.recurrent_masks, operands.recurrent_kernel, of_products)
        factors: Dict[str, Any] = {"kernel": x.factors, "recurrent_kernel": h.factors}
        for name, product in (("bias", x), ("recurrent_bias", h)):
            if getattr(operands, name) is not None:
                factors[name] = [each._replace(left=None) for each in product.factors]
        extra_factors = _extra_factors(operands.extras, found.values[-1], others, time_axis)
        of_reads = x.read_gradients()
        of_operands = Operands(
            inputs=window.padded(op_format.swapped(unmasked(of_reads, x.masks, blocks))),
            state=found.sums.state,
            input_masks=x.mask_gradient(of_reads) if of_masks and x.masks else None,
            recurrent_masks=h.mask_gradient(h.read_gradients()) if of_masks and h.masks else None,
            extras=Extras(**{name: _summed(each) for name, each in extra_factors.items()}),
            **{name: _summed(each) for name, each in factors.items()},
        )
    nothing = [None] * len(operands.state)
    all_factors = Operands(None, nothing, extras=Extras(**extra_factors), **factors)
    by_input = op_format.flat(Results(None, nothing), all_factors)
    by_index = {index: each for index, each in enumerate(by_input) if each is not None}
    return op_format.flat(Results(None, nothing), of_operands), by_index


def _extra_factors(
    extras: Extras, projected: tf.Tensor, others: Tensors, time_axis: int
) -> Dict[str, List[WeightFactors]]:
    """`others` are the `SumGradients.blocks` that follow those of the sums."""
    factors = {}
    if extras.projection is not None:
        factors["projection"] = [WeightFactors(projected, others[0], 0, time_axis)]
    if extras.vectors:
        parts = tf.split(others[-1], [int(each.shape[0]) for each in extras.vectors.values()], 2)
        for name, part in zip(extras.vectors, parts):
            factors[name] = [WeightFactors(None, part, 0, time_axis)]
    return factors


def _given(gradients: Gradients, results: Results, operands: Operands) -> Results:
    sequence, *state = map_given(tf.convert_to_tensor, list(gradients))
    state = [tf.zeros_like(old) if new is None else new for new, old in zip(state, operands.state)]
    return Results(None if results.sequence is None else sequence, state)


def _through_time(forward: Forward, operands: Operands, given: Results) -> second_order.Found:
    op_format, record = forward.op_format, map_given(cut, forward.record)
    if record is None:
        operands = operands._replace(inputs=op_format.swapped(operands.inputs))
        _, record = op_format.engine.forward(operands, op_format.spec(forward.note, False), True)
    record.inputs.set_shape([None, None, int(operands.kernel.shape[0])])
    operands = operands._replace(inputs=record.inputs)
    given = given._replace(sequence=op_format.swapped(given.sequence))
    sums = op_format.engine.backward(op_format.cell, operands, record, given)
    for value, like in zip(record.values, operands.like_values(op_format.cell)):
        value.set_shape(record.inputs.shape[:2].concatenate(like.shape[1:]))
    for block in sums.blocks[: -1 if operands.extras.vectors else None]:
        block.set_shape(record.inputs.shape[:2].concatenate([None]))
    return second_order.Found(sums, record.inputs, record.values)


class _MaskedProduct:
    """The gradients of `(value * masks) @ weight` over all steps, given those of each block."""

    def __init__(
        self,
        time_axis: int,
        blocks: Blocks,
        values: Tensors,
        masks: Optional[tf.Tensor],
        weight: tf.Tensor,
        gradients: Tensors,
    ) -> None:
        self._values, self._gradients, self._time_axis = values, gradients, time_axis
        self._weights = columns(weight, blocks)
        self.masks = unpack(masks, time_axis)
        units = int(weight.shape[1]) // blocks[-1].stop
        self.factors = [
            WeightFactors(read, gradient, block.start * units, time_axis)
            for read, gradient, block in zip(masked(values, self.masks, blocks), gradients, blocks)
        ]

    def read_gradients(self) -> List[tf.Tensor]:
        return [
            as_steps(tf.matmul(as_rows(gradient), weight, transpose_b=True), gradient)
            for gradient, weight in zip(self._gradients, self._weights)
        ]

    def mask_gradient(self, read_gradients: Tensors) -> tf.Tensor:
        products = map(tf.multiply, read_gradients, self._values)
        blocks = tf.stack([tf.reduce_sum(each, self._time_axis) for each in products], 1)
        return tf.reduce_sum(blocks, 1, keepdims=True) if len(self.masks) == 1 else blocks


def _summed(factors: Sequence[WeightFactors]) -> tf.Tensor:
    return joined(
        [
            tf.raw_ops.BiasAddGrad(out_backprop=as_rows(right))
            if left is None
            else tf.matmul(as_rows(left), as_rows(right), transpose_a=True)
            for left, right, *_ in factors
        ]
    )
