"""An engine's two loops as one op with a hand-written gradient."""

import functools
import itertools
from typing import Any, List, Optional, Tuple

from tfsafeops._backprop.fused import FUSED_OPS, Axes, FusedOp, Gradients, Role
from tfsafeops._recurrence import cudnn, second_order
from tfsafeops._recurrence.blocked import BLOCKED
from tfsafeops._recurrence.compiled import COMPILED
from tfsafeops._recurrence.equations import CELLS
from tfsafeops._recurrence.gradient import Backward, Forward, backward
from tfsafeops._recurrence.layout import (
    Layout,
    keep_beside,
    note_of,
    sizes_of,
    with_gaps,
    with_gaps_filled,
)
from tfsafeops._recurrence.operands import Engine, Operands, Record, Results, Settings, map_given
from tfsafeops._recurrence.stacked import STACKED
from tfsafeops._tf import fixed_gradients, tf
from tfsafeops._tf.fixed_gradients import cut

# cuDNN gives the results and their plain gradient. The loops run only for per-example factors.
CUDNN = STACKED._replace(name="Cudnn")


def fused(operands: Operands, settings: Settings, engine: Engine) -> Results:
    layout = Layout(engine, settings.cell, settings.time_major)
    differentiable = fixed_gradients.may_be_differentiated()
    record = None
    if engine is CUDNN:
        sequence, state = cudnn.run(_for_the_loops(layout, operands), settings)
        results = Results(layout.swapped(sequence), state)
    else:
        results, record = _run(
            layout, operands, settings, differentiable and not engine.is_deferred
        )
    if not differentiable:
        return results
    sizes, note = sizes_of(operands), note_of(settings)
    if not tf.executing_eagerly():
        keep_beside(results, sizes, record)
    inputs = with_gaps_filled(layout.flat(results, operands), operands.kernel.dtype)
    masks = (operands.input_masks, operands.recurrent_masks)
    of_masks = any(each is not None and fixed_gradients.is_watched(each) for each in masks)

    def on_tape(gradients: Gradients) -> Gradients:
        if engine is CUDNN:
            return _passed_on(layout, gradients)
        return backward(Forward(layout, inputs, sizes, record, note), gradients, of_masks)[0]

    outputs = fixed_gradients.attach(layout.name, inputs, on_tape, note)
    return Results(outputs[0] if settings.sequence else None, outputs[1 : layout.results])


def _run(
    layout: Layout, operands: Operands, settings: Settings, record: bool
) -> Tuple[Results, Optional[Record]]:
    hidden = _for_the_loops(layout, map_given(cut, operands))
    (sequence, state), recorded = layout.engine.forward(hidden, settings, record)
    if sequence is not None:
        sequence.set_shape(hidden.inputs.shape[:2].concatenate([operands.units]))
    return Results(layout.swapped(sequence), state), recorded


def _for_the_loops(layout: Layout, operands: Operands) -> Operands:
    """Swap the axes, and fail where a state or a mask of one row would spread over the batch."""
    inputs = layout.swapped(operands.inputs)
    batch = tf.shape(inputs)[1 - layout.engine.time_axis]

    def exact(name: str, tensor: Optional[tf.Tensor]) -> Any:
        if tensor is None:
            return None
        shape = [batch, *tensor.shape.as_list()[1:]]
        reshaped = tf.reshape(tensor, shape, name=f"{name}_for_each_sequence")
        reshaped.set_shape(tensor.shape)
        return reshaped

    return operands._replace(
        inputs=inputs,
        state=list(map(exact, layout.cell.state_names, operands.state)),
        input_masks=exact("input_masks", operands.input_masks),
        recurrent_masks=exact("recurrent_masks", operands.recurrent_masks),
    )


def _passed_on(layout: Layout, gradients: Gradients) -> List[Optional[tf.Tensor]]:
    return [*gradients[: layout.results], *[None] * (len(gradients) - layout.results)]


def _backward_of_op(layout: Layout, op: tf.Operation, gradients: Gradients) -> Backward:
    sizes, record = layout.beside(op)
    note = fixed_gradients.note_of(op)
    if record is None and layout.engine.is_deferred:
        record = _start_recording(layout, op, sizes, note)
    return backward(Forward(layout, list(op.inputs), sizes, record, note), gradients, True)


def _start_recording(layout: Layout, op: tf.Operation, sizes: tf.Tensor, note: str) -> Any:
    """Have `op` take the same results from a loop that keeps a record. Return the record."""
    old, operands = layout.nested(with_gaps(op.inputs))
    settings = layout.settings(note, old.sequence is not None)
    with fixed_gradients.building_before(op):
        operands = map_given(tf.identity, operands)
        layout.restore_shapes(operands, sizes)
        results, record = _run(layout, operands, settings, record=True)
        keep_beside(results, sizes, record)
    fixed_gradients.replace_inputs(op, [results.sequence, *results.state])
    return record


def _axes(layout: Layout, of_outputs: bool, op: tf.Operation) -> Axes:
    batch, shared, states = int(layout.time_major), Role.SHARED, [0] * (layout.results - 1)
    operands = Operands(batch, states, shared, shared, shared, shared, 0, 0, 1)
    axes = layout.flat(Results(batch, states), operands)
    if not of_outputs:
        axes[: layout.results] = [Role.INTERNAL] * layout.results
    return [Role.INTERNAL if t is None else axis for t, axis in zip(with_gaps(op.inputs), axes)]


def _register(layout: Layout) -> None:
    def gradient(op: tf.Operation, gradients: Gradients) -> Gradients:
        if layout.engine is CUDNN:
            return _passed_on(layout, gradients)
        return _backward_of_op(layout, op, gradients)[0]

    fixed_gradients.register(layout.name, gradient)
    FUSED_OPS[layout.name] = FusedOp(
        input_axes=functools.partial(_axes, layout, False),
        output_axes=functools.partial(_axes, layout, True),
        backward=functools.partial(_backward_of_op, layout),
        causal_outputs=(0,),
    )
    second_order.register(layout)


_ENGINES = (BLOCKED, BLOCKED.deferred(), COMPILED, COMPILED.deferred(), STACKED, CUDNN)
for _parts in itertools.product(_ENGINES, CELLS, (False, True)):
    _register(Layout(*_parts))
