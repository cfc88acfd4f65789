"""The fused op's gradient: an engine's backward loop, and then one large matmul per weight."""

import functools
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

from tfsafeops._backprop.fused import Gradients, WeightFactors
from tfsafeops._backprop.sums import safe_sums
from tfsafeops._recurrence import second_order
from tfsafeops._recurrence.equations import Tensors
from tfsafeops._recurrence.layout import Layout, with_gaps
from tfsafeops._recurrence.operands import (
    Blocks,
    Operands,
    Record,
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
from tfsafeops._tf import tf
from tfsafeops._tf.fixed_gradients import cut

Backward = Tuple[Gradients, Dict[int, List[WeightFactors]]]


class Forward(NamedTuple):
    """What a fused op left for its gradient."""

    layout: Layout
    inputs: Tensors
    sizes: tf.Tensor
    record: Optional[Record]
    note: str


def backward(forward: Forward, gradients: Gradients, of_masks: bool) -> Backward:
    layout, cell = forward.layout, forward.layout.cell
    results, operands = layout.nested(with_gaps(forward.inputs))
    operands = map_given(tf.identity, operands)
    layout.restore_shapes(operands, forward.sizes)
    given = _given(gradients[: layout.results], results, operands)
    found = _through_time(forward, map_given(cut, operands), map_given(cut, given))
    found = second_order.attach(layout, found, given, operands, forward.sizes, forward.note)

    blocks = operands.blocks(cell)
    of_products = found.sums.blocks[: len(blocks)]
    of_shares = [*of_products[:-1], found.sums.blocks[-1]]
    values = [found.values[cell.product_of(block)] for block in blocks]
    with safe_sums(tf.get_default_graph()):
        inputs = [found.inputs] * len(blocks)
        product_of = functools.partial(_Product, layout.engine.time_axis, blocks)
        x = product_of(inputs, operands.input_masks, operands.kernel, of_shares)
        h = product_of(values, operands.recurrent_masks, operands.recurrent_kernel, of_products)
        factors = {"kernel": x.factors, "recurrent_kernel": h.factors}
        for name, product in (("bias", x), ("recurrent_bias", h)):
            if getattr(operands, name) is not None:
                factors[name] = [each._replace(left=None) for each in product.factors]
        of_reads = x.read_gradients()
        of_operands = _NOTHING._replace(
            inputs=layout.swapped(unmasked(of_reads, x.masks, blocks)),
            state=found.sums.state,
            input_masks=x.mask_gradient(of_reads) if of_masks and x.masks else None,
            recurrent_masks=h.mask_gradient(h.read_gradients()) if of_masks and h.masks else None,
            **{name: _summed(each) for name, each in factors.items()},
        )
    nothing = [None] * len(operands.state)
    by_input = layout.flat(Results(None, nothing), _NOTHING._replace(state=nothing, **factors))
    by_index = {index: each for index, each in enumerate(by_input) if each is not None}
    return layout.flat(Results(None, nothing), of_operands), by_index


_NOTHING: Any = Operands._make([None] * len(Operands._fields))


def _given(gradients: Gradients, results: Results, operands: Operands) -> Results:
    sequence, *state = map_given(tf.convert_to_tensor, list(gradients))
    if results.sequence is None or sequence is None:
        sequence = None
    else:
        sequence.set_shape([None, None, operands.units])
    state = [tf.zeros_like(old) if new is None else new for new, old in zip(state, operands.state)]
    for each in state:
        each.set_shape([None, operands.units])
    return Results(sequence, state)


def _through_time(forward: Forward, operands: Operands, given: Results) -> second_order.Found:
    layout, record = forward.layout, map_given(cut, forward.record)
    if record is None:
        operands = operands._replace(inputs=layout.swapped(operands.inputs))
        _, record = layout.engine.forward(operands, layout.settings(forward.note, False), True)
    record.inputs.set_shape([None, None, int(operands.kernel.shape[0])])
    operands = operands._replace(inputs=record.inputs)
    given = given._replace(sequence=layout.swapped(given.sequence))
    sums = layout.engine.backward(layout.cell, operands, record, given)
    for value in record.values:
        value.set_shape(record.inputs.shape[:2].concatenate([operands.units]))
    for block in sums.blocks:
        block.set_shape(record.inputs.shape[:2].concatenate([None]))
    return second_order.Found(sums, record.inputs, record.values)


class _Product:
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
