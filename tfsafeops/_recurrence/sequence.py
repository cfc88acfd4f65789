"""Run the recurrence over a sequence with Keras' meaning of padding, direction and layout."""

from typing import NamedTuple, Optional

from tfsafeops._recurrence import compiled as kernel
from tfsafeops._recurrence import cudnn, eager, plain
from tfsafeops._recurrence.activations import is_elementwise, is_stock
from tfsafeops._recurrence.blocked import BLOCKED
from tfsafeops._recurrence.fused import CUDNN, fused
from tfsafeops._recurrence.operands import (
    Engine,
    Operands,
    RecurrenceSpec,
    Results,
    map_given,
    transposed,
    with_a_row_for_each_sequence,
)
from tfsafeops._recurrence.stacked import STACKED
from tfsafeops._recurrence.steps import Tensors
from tfsafeops._tf import VERSION, devices, fixed_gradients, keras_runs, tapes, tf, xla
from tfsafeops._tf.variables import is_eager_outside
from tfsafeops.errors import InvalidArgumentError


class _Traversal(NamedTuple):
    spec: RecurrenceSpec
    go_backwards: bool
    zero_output_for_mask: bool
    unroll: bool
    engine: Optional[Engine]  # None for ordinary ops
    stand_in: bool  # whether the kernel takes its place in Keras' runs


def run_recurrence(
    operands: Operands,
    spec: RecurrenceSpec,
    *,
    go_backwards: bool = False,
    zero_output_for_mask: bool = False,
    unroll: bool = False,
    compiled: Optional[bool] = None,
    use_cudnn: Optional[bool] = None,
    stop_early: bool = False,
) -> Tensors:
    """Return the output and the last state.

    The inputs and `present` start with the batch unless `spec.time_major`. The masks among the
    `Extras` always start with the time, in the order in which the steps are taken. `stop_early`
    saves the steps at either end that no sequence takes, but hides the length from the graph.
    """
    operands = _with_static_sizes(operands)
    engine = None if unroll else _choose_engine(operands, spec, use_cudnn is not False, compiled)
    if use_cudnn and engine is not CUDNN:
        raise InvalidArgumentError(
            "This layer has use_cudnn=True, but cuDNN cannot run it: that needs a CUDA GPU, the "
            "default activations, a bias, reset_after=True for a GRU, and no recurrent dropout, "
            "projection, peepholes, clipping, layer norm, zoneout, unroll, XLA or export. Pass "
            'use_cudnn="auto".'
        )
    if (
        engine in (BLOCKED, kernel.COMPILED, kernel.UNEXPORTED)
        and stop_early
        and operands.present is not None
    ):
        # XLA needs a fixed length, and may yet compile any function.
        is_in_function = tf.get_default_graph().building_function or xla.is_compiling()
        if (zero_output_for_mask or not spec.sequence) and not is_in_function:
            engine = engine.windowed()
    stand_in = (
        engine is BLOCKED
        and compiled is None
        and keras_runs.builds_in_the_users_graph()
        and not kernel.obstacle(operands.kernel.dtype, spec)
    )
    traversal = _Traversal(spec, go_backwards, zero_output_for_mask, unroll, engine, stand_in)
    # A trace would freeze whatever an activation of the user's reads.
    if engine and tf.executing_eagerly() and is_stock(spec.activation) and is_stock(spec.gate):
        return eager.call_traced(_run, traversal, operands, int(spec.time_major))
    return _run(traversal, operands)


def _with_static_sizes(operands: Operands) -> Operands:
    """Make tensors of the limits, and have a run check each width that the graph does not know."""
    state = [
        each if each.shape[1:] == [width] else tf.ensure_shape(each, [None, width], "initial_state")
        for each, width in zip(operands.state, (operands.outputs, operands.units))
    ]
    dtype, given = operands.kernel.dtype.base_dtype, operands.extras.given.items()
    extras = operands.extras._replace(**{k: tf.convert_to_tensor(v, dtype) for k, v in given})
    return operands._replace(state=state, extras=extras)


def _choose_engine(
    operands: Operands, spec: RecurrenceSpec, allow_cudnn: bool, compiled: Optional[bool]
) -> Optional[Engine]:
    activations, dtype = (spec.activation, spec.gate), operands.kernel.dtype
    if fixed_gradients.tracing_for_saved_model():
        return None
    under_xla, on_gpu = xla.is_compiling(), devices.building_for_gpu()
    with_kernel = None if under_xla or on_gpu else kernel.chosen(compiled, dtype, spec)
    if not all(is_elementwise(each, operands.units, dtype) for each in activations):
        return None
    if under_xla:
        # XLA can size the faster engine's list only here.
        is_sized = xla.is_outermost() and operands.inputs.shape.is_fully_defined()
        return BLOCKED if is_sized and not on_gpu and not operands.extras.given else STACKED
    in_eager_program = is_eager_outside()
    if on_gpu:
        return CUDNN if in_eager_program and allow_cudnn and cudnn.fits(operands, spec) else STACKED
    engine = with_kernel or BLOCKED
    return engine.deferred() if in_eager_program and not tapes.is_taping() else engine


def _reversed(sequence: tf.Tensor, time: int) -> tf.Tensor:
    may_be_empty = time and sequence.shape.rank == 3 and not sequence.shape[:1].num_elements()
    if may_be_empty and VERSION < (2, 15):
        # The fast kernel for three axes divides by the batch's size, and 0 ends the process.
        return tf.squeeze(tf.reverse(tf.expand_dims(sequence, 2), [time]), 2)
    return tf.reverse(sequence, [time])


def _run(traversal: _Traversal, operands: Operands) -> Tensors:
    time = 0 if traversal.spec.time_major else 1
    inputs, present, steps = operands.inputs, operands.present, None
    if traversal.go_backwards:
        inputs, present = map_given(lambda each: _reversed(each, time), (inputs, present))
    if present is not None:
        present = _with_a_flag_for_each_step(present, inputs)
        # Multiplying by zero would let a NaN in the padding into the gradients.
        inputs = _filled_unless(present, inputs)
        steps = present if time == 0 else tf.transpose(present, [1, 0])
        masks = {k: v for k, v in operands.extras.given.items() if k in ("h_masks", "c_masks")}
        # A skipped step drops nothing.
        ones = {name: _filled_unless(steps, each, 1) for name, each in masks.items()}
        operands = operands._replace(extras=operands.extras._replace(**ones))
    sequence, state = _recurrence(traversal, operands._replace(inputs=inputs, present=steps))

    # A skipped step gives zeros or repeats the last output, which at first is zero and not h.
    if sequence is None:
        if steps is None:
            return [state[0], *state]
        shown = tf.reduce_any(steps[-1:] if traversal.zero_output_for_mask else steps, axis=0)
        return [_filled_unless(shown, state[0]), *state]
    sequence.set_shape(inputs.shape[:2].concatenate([operands.outputs]))
    if present is not None:
        if not traversal.zero_output_for_mask:
            present = tf.cumsum(tf.cast(present, tf.float32), axis=time) > 0
        sequence = _filled_unless(present, sequence)
    return [sequence, *state]


def _recurrence(traversal: _Traversal, operands: Operands) -> Results:
    if traversal.engine is not None:
        return fused(operands, traversal.spec, traversal.engine, traversal.stand_in)
    operands = _after_the_check_of_rows(traversal.spec, operands)
    ordinary = plain.unrolled if traversal.unroll else plain.looped
    if traversal.spec.time_major:
        return ordinary(operands, traversal.spec)
    sequence, state = ordinary(
        operands._replace(inputs=transposed(operands.inputs)), traversal.spec
    )
    return Results(map_given(transposed, sequence), state)


def _with_a_flag_for_each_step(present: tf.Tensor, inputs: tf.Tensor) -> tf.Tensor:
    """Fail in the run where one of the two would spread over the other."""
    if present.shape.is_fully_defined() and present.shape == inputs.shape[:2]:
        return present
    check = tf.reshape(present, tf.shape(inputs)[:2], name="mask_for_each_step")
    with tf.control_dependencies([check]):
        return tf.identity(present)


def _after_the_check_of_rows(spec: RecurrenceSpec, operands: Operands) -> Operands:
    """The checks run beside the values' way, where they hide no axis from the analysis."""
    batch_axis = int(spec.time_major)
    rows = [*operands.state, operands.input_masks, operands.recurrent_masks]
    batch = operands.inputs.shape.as_list()[batch_axis]
    if batch is not None and all(t is None or t.shape.as_list()[0] == batch for t in rows):
        return operands
    checked = with_a_row_for_each_sequence(spec.cell, operands, batch_axis)
    checks = [*checked.state, checked.input_masks, checked.recurrent_masks]
    with tf.control_dependencies([each for each in checks if each is not None]):
        return operands._replace(state=[tf.identity(each) for each in operands.state])


def _filled_unless(flags: tf.Tensor, values: tf.Tensor, filling: int = 0) -> tf.Tensor:
    return tf.where_v2(tf.expand_dims(flags, -1), values, tf.constant(filling, values.dtype))
