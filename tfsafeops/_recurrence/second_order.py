"""Derivatives of the fused op's gradient.

What the backward loop found passes through an `IdentityN`, followed by all that it depends on: the
fused op's inputs with their given gradients in place of the results, and the sizes. That op's
gradient finds the same values again by loops that autodiff can follow, to any order.
"""

import functools
from typing import Any, NamedTuple, NoReturn

from tfsafeops._backprop.fused import Gradients
from tfsafeops._backprop.pull_back import pull_back
from tfsafeops._recurrence import stacked
from tfsafeops._recurrence.equations import Tensors
from tfsafeops._recurrence.layout import Layout, with_gaps, with_gaps_filled
from tfsafeops._recurrence.operands import (
    Operands,
    Results,
    Settings,
    SumGradients,
    map_given,
    transposed,
)
from tfsafeops._tf import fixed_gradients, tf
from tfsafeops.errors import UnsupportedGraphError


class Found(NamedTuple):
    sums: SumGradients
    inputs: tf.Tensor  # as in the `Record`
    values: Tensors


def attach(
    layout: Layout, found: Found, given: Results, operands: Operands, sizes: tf.Tensor, note: str
) -> Found:
    values = tf.nest.flatten(found)
    inputs = [*values, *with_gaps_filled(layout.flat(given, operands), sizes.dtype), sizes]
    on_tape = functools.partial(_gradient, layout, inputs, note)
    outputs = fixed_gradients.attach(_name(layout), inputs, on_tape, note)
    return tf.nest.pack_sequence_as(found, outputs[: len(values)])


def register(layout: Layout) -> None:
    def gradient(op: tf.Operation, of_outputs: Gradients) -> Gradients:
        return _gradient(layout, list(op.inputs), fixed_gradients.note_of(op), of_outputs)

    fixed_gradients.register(_name(layout), gradient)


def _name(layout: Layout) -> str:
    return f"{layout.name}GradV2"


def _gradient(layout: Layout, inputs: Tensors, note: str, of_outputs: Gradients) -> Gradients:
    settings = layout.settings(note, sequence=False)
    count = len(inputs) - layout.inputs - 1
    causes = with_gaps(inputs[count:-1])
    given = [place for place, cause in enumerate(causes) if cause is not None]

    def found_again(tensors: Tensors) -> Tensors:
        by_place = dict(zip(given, tensors))
        gradients, operands = layout.nested([by_place.get(k) for k in range(len(causes))])
        layout.restore_shapes(operands, inputs[-1])
        return tf.nest.flatten(_found(layout, settings, gradients, operands))

    found = pull_back(found_again, [causes[k] for k in given], of_outputs[:count])
    by_place = dict(zip(given, found))
    return [by_place.get(index - count) for index in range(len(inputs))]


def _found(layout: Layout, settings: Settings, given: Results, operands: Operands) -> Found:
    for each in given.state:
        each.set_shape([None, operands.units])
    if given.sequence is not None:
        given.sequence.set_shape([None, None, operands.units])
    time_first = layout._replace(engine=layout.engine._replace(time_axis=0)).swapped
    operands = operands._replace(inputs=time_first(operands.inputs))
    given = given._replace(sequence=time_first(given.sequence))
    _, record = stacked.forward(operands, settings, record=True, differentiable=True)
    assert record is not None
    sums = stacked.backward(layout.cell, operands, record, given, differentiable=True)
    sequences = (list(sums.blocks), record.inputs, list(record.values))
    if layout.engine.time_axis:
        sequences = map_given(transposed, sequences)
    return Found(sums._replace(blocks=sequences[0]), *sequences[1:])


def _refuse(*_: Any) -> NoReturn:
    raise UnsupportedGraphError(
        "This graph's LSTM gradient was built by tfsafeops 0.1.0, and has no derivative of its "
        "own. Build the graph again with this version."
    )


fixed_gradients.register("TfsafeopsLSTMGradV1", _refuse)
