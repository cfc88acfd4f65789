"""Derivatives of the fused op's gradient.

What the backward loop found passes through an `IdentityN`, followed by all that it depends on: the
fused op's inputs with their given gradients in place of the results, and the sizes. That op's
gradient finds the same values again by loops that autodiff can follow, to any order.
"""

import functools
from typing import Any, NamedTuple, NoReturn

from tfsafeops._backprop.pull_back import pull_back
from tfsafeops._recurrence import stacked
from tfsafeops._recurrence.op_format import OpFormat, with_gaps, with_gaps_filled
from tfsafeops._recurrence.operands import (
    Operands,
    RecurrenceSpec,
    Results,
    SumGradients,
    map_given,
    transposed,
)
from tfsafeops._recurrence.steps import Tensors
from tfsafeops._tf import fixed_gradients, tf
from tfsafeops._tf.fixed_gradients import Gradients
from tfsafeops.errors import UnsupportedGraphError


class Found(NamedTuple):
    sums: SumGradients
    inputs: tf.Tensor  # as in the `ForwardRecord`
    values: Tensors


def attach(
    op_format: OpFormat,
    found: Found,
    given: Results,
    operands: Operands,
    sizes: tf.Tensor,
    note: str,
) -> Found:
    values = tf.nest.flatten(found)
    inputs = [*values, *with_gaps_filled(op_format.flat(given, operands), sizes.dtype), sizes]
    on_tape = functools.partial(_gradient, op_format, inputs, note)
    outputs = fixed_gradients.attach(_name(op_format), inputs, on_tape, note)
    return tf.nest.pack_sequence_as(found, outputs[: len(values)])


def register(op_format: OpFormat) -> None:
    def gradient(op: tf.Operation, of_outputs: Gradients) -> Gradients:
        return _gradient(op_format, list(op.inputs), fixed_gradients.note_of(op), of_outputs)

    fixed_gradients.register(_name(op_format), gradient)


def _name(op_format: OpFormat) -> str:
    return f"{op_format.name}GradV2"


def _gradient(op_format: OpFormat, inputs: Tensors, note: str, of_outputs: Gradients) -> Gradients:
    spec = op_format.spec(note, sequence=False)
    count = len(inputs) - len(op_format.axes) - 1
    causes = with_gaps(inputs[count:-1])
    given = [place for place, cause in enumerate(causes) if cause is not None]

    def found_again(tensors: Tensors) -> Tensors:
        by_place = dict(zip(given, tensors))
        gradients, operands = op_format.nested([by_place.get(k) for k in range(len(causes))])
        op_format.restore_shapes(gradients, operands, inputs[-1])
        return tf.nest.flatten(_found(op_format, spec, gradients, operands))

    found = pull_back(found_again, [causes[k] for k in given], of_outputs[:count])
    by_place = dict(zip(given, found))
    return [by_place.get(index - count) for index in range(len(inputs))]


def _found(op_format: OpFormat, spec: RecurrenceSpec, given: Results, operands: Operands) -> Found:
    time_first = op_format._replace(engine=op_format.engine._replace(time_axis=0)).swapped
    operands = operands._replace(inputs=time_first(operands.inputs))
    given = given._replace(sequence=time_first(given.sequence))
    _, record = stacked.forward(operands, spec, record=True, differentiable=True)
    assert record is not None
    sums = stacked.backward(op_format.cell, operands, record, given, differentiable=True)
    sequences = (list(sums.blocks), record.inputs, list(record.values))
    if op_format.engine.time_axis:
        sequences = map_given(transposed, sequences)
    return Found(sums._replace(blocks=sequences[0]), *sequences[1:])


def _refuse(*_: Any) -> NoReturn:
    raise UnsupportedGraphError(
        "This graph's LSTM gradient was built by tfsafeops 0.1.0, and has no derivative of its "
        "own. Build the graph again with this version."
    )


fixed_gradients.register("TfsafeopsLSTMGradV1", _refuse)
