"""An engine's two loops as one op with a hand-written gradient."""

import functools
import itertools
from typing import Any, Callable, List, Optional, Tuple

from tfsafeops._backprop.fused import FUSED_OPS, Axes, FusedOp, Role
from tfsafeops._recurrence import cudnn, second_order
from tfsafeops._recurrence.blocked import BLOCKED
from tfsafeops._recurrence.compiled import COMPILED, UNEXPORTED
from tfsafeops._recurrence.equations import CELLS
from tfsafeops._recurrence.gradient import Backward, Forward, backward
from tfsafeops._recurrence.op_format import (
    OpFormat,
    keep_beside,
    note_of,
    sizes_of,
    with_gaps,
    with_gaps_filled,
)
from tfsafeops._recurrence.operands import (
    Engine,
    ForwardRecord,
    Operands,
    RecurrenceSpec,
    Results,
    map_given,
    with_a_row_for_each_sequence,
)
from tfsafeops._recurrence.stacked import STACKED
from tfsafeops._recurrence.stand_in import StandIn, offered
from tfsafeops._tf import contexts, fixed_gradients, tapes, tf
from tfsafeops._tf.fixed_gradients import Gradients, cut

# cuDNN gives the results and their plain gradient. The loops run only for per-example factors.
CUDNN = STACKED._replace(name="Cudnn")


def fused(operands: Operands, spec: RecurrenceSpec, engine: Engine, stand_in: bool) -> Results:
    """With `stand_in`, the kernel takes the engine's place in Keras' runs."""
    op_format = OpFormat(engine, spec.cell, spec.time_major, bool(operands.extras.given))
    differentiable = not tf.executing_eagerly() or tapes.is_taping()
    record = None
    if engine is CUDNN:
        sequence, state = cudnn.run(_for_the_loops(op_format, operands), spec)
        results = Results(op_format.swapped(sequence), state)
    else:
        results, record = _run(op_format, operands, spec, differentiable and not engine.is_deferred)
    if not differentiable:
        return results
    sizes, note = sizes_of(operands), note_of(spec)
    if stand_in and record is not None:
        results = StandIn(
            results, record, functools.partial(_compiled, op_format, operands, spec)
        ).results
    if not tf.executing_eagerly():
        keep_beside(results, sizes, record)
    inputs = with_gaps_filled(op_format.flat(results, operands), operands.kernel.dtype)
    masks = (operands.input_masks, operands.recurrent_masks)
    of_masks = any(each is not None and tapes.is_watched(each) for each in masks)

    def on_tape(gradients: Gradients) -> Gradients:
        if engine is CUDNN:
            return _passed_on(op_format, gradients)
        return backward(Forward(op_format, inputs, sizes, record, note), gradients, of_masks)[0]

    outputs = fixed_gradients.attach(op_format.name, inputs, on_tape, note)
    return Results(outputs[0] if spec.sequence else None, outputs[1 : op_format.results])


def _run(
    op_format: OpFormat, operands: Operands, spec: RecurrenceSpec, record: bool
) -> Tuple[Results, Optional[ForwardRecord]]:
    hidden = map_given(cut, operands)
    window = op_format.window(hidden)
    hidden = _for_the_loops(op_format, window.of_operands(hidden))
    (sequence, state), recorded = op_format.engine.forward(hidden, spec, record)
    if sequence is not None:
        sequence.set_shape(hidden.inputs.shape[:2].concatenate([operands.outputs]))
    return Results(window.padded(op_format.swapped(sequence)), state), recorded


def _compiled(
    op_format: OpFormat, operands: Operands, spec: RecurrenceSpec, differentiable: bool
) -> Tuple[Results, Callable[[Gradients], Gradients]]:
    op_format = op_format._replace(engine=UNEXPORTED)
    results, record = _run(op_format, operands, spec, differentiable)
    inputs = with_gaps_filled(op_format.flat(results, operands), operands.kernel.dtype)
    forward = Forward(op_format, inputs, sizes_of(operands), record, note_of(spec))
    return results, lambda gradients: backward(forward, gradients, True)[0]


def _for_the_loops(op_format: OpFormat, operands: Operands) -> Operands:
    swapped = operands._replace(inputs=op_format.swapped(operands.inputs))
    return with_a_row_for_each_sequence(op_format.cell, swapped, 1 - op_format.engine.time_axis)


def _passed_on(op_format: OpFormat, gradients: Gradients) -> List[Optional[tf.Tensor]]:
    return [*gradients[: op_format.results], *[None] * (len(gradients) - op_format.results)]


def _backward_of_op(op_format: OpFormat, op: tf.Operation, gradients: Gradients) -> Backward:
    sizes, record = op_format.beside(op)
    note = fixed_gradients.note_of(op)
    if record is None and op_format.engine.is_deferred:
        record = _start_recording(op_format, op, sizes, note)
    return backward(Forward(op_format, list(op.inputs), sizes, record, note), gradients, True)


def _start_recording(op_format: OpFormat, op: tf.Operation, sizes: tf.Tensor, note: str) -> Any:
    """Have `op` take the same results from a loop that keeps a record. Return the record."""
    old, operands = op_format.nested(with_gaps(op.inputs))
    spec = op_format.spec(note, old.sequence is not None)
    with contexts.inside(op.graph, None), op.graph.device(op.device):
        operands = map_given(tf.identity, operands)
        op_format.restore_shapes(Results(None, operands.state), operands, sizes)
        results, record = _run(op_format, operands, spec, record=True)
        keep_beside(results, sizes, record)
    for index, result in enumerate([results.sequence, *results.state]):
        if result is not None:  # autodiff reaches neither the old tensor nor the new one
            contexts.replace_input(op, index, result)
    return record


def _axes(op_format: OpFormat, of_outputs: bool, op: tf.Operation) -> Axes:
    axes: List[Any] = [each.index("b") if "b" in each else Role.SHARED for each in op_format.axes]
    if not of_outputs:
        axes[: op_format.results] = [Role.INTERNAL] * op_format.results
    return [Role.INTERNAL if t is None else axis for t, axis in zip(with_gaps(op.inputs), axes)]


def _register(op_format: OpFormat) -> None:
    def gradient(op: tf.Operation, gradients: Gradients) -> Gradients:
        if op_format.engine is CUDNN:
            return _passed_on(op_format, gradients)
        return offered(op, gradients, _backward_of_op(op_format, op, gradients)[0])

    fixed_gradients.register(op_format.name, gradient)
    FUSED_OPS[op_format.name] = FusedOp(
        input_axes=functools.partial(_axes, op_format, False),
        output_axes=functools.partial(_axes, op_format, True),
        backward=functools.partial(_backward_of_op, op_format),
        causal_outputs=(0,),
    )
    second_order.register(op_format)


_ENGINES = [STACKED, CUDNN, UNEXPORTED, UNEXPORTED.windowed()]
for _engine in (BLOCKED, COMPILED):
    _ENGINES += [_engine, _engine.deferred(), _engine.windowed()]
for _parts in itertools.product(_ENGINES, CELLS, (False, True), (False, True)):
    _register(OpFormat(*_parts))
