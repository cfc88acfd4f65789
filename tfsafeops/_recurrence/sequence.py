"""Run the recurrence over a sequence with Keras' meaning of padding, direction and layout."""

from typing import NamedTuple, Optional

from tfsafeops._recurrence import compiled, cudnn, eager, plain
from tfsafeops._recurrence.activations import is_elementwise, is_stock
from tfsafeops._recurrence.blocked import BLOCKED
from tfsafeops._recurrence.equations import Tensors
from tfsafeops._recurrence.fused import CUDNN, fused
from tfsafeops._recurrence.operands import (
    Engine,
    Operands,
    Results,
    Settings,
    map_given,
    transposed,
)
from tfsafeops._recurrence.stacked import STACKED
from tfsafeops._tf import VERSION, devices, fixed_gradients, tf, xla


class Plan(NamedTuple):
    settings: Settings
    go_backwards: bool
    zero_output_for_mask: bool
    unroll: bool
    engine: Optional[Engine]  # None for ordinary ops


def choose_engine(
    operands: Operands, settings: Settings, allow_cudnn: bool, use_kernel: Optional[bool]
) -> Optional[Engine]:
    activations, dtype = (settings.activation, settings.gate), operands.kernel.dtype
    if fixed_gradients.tracing_for_saved_model():
        return None
    under_xla, on_gpu = xla.is_compiling(), devices.building_for_gpu()
    is_compiled = not (under_xla or on_gpu) and compiled.is_chosen(use_kernel, dtype, settings)
    if not all(is_elementwise(each, operands.units, dtype) for each in activations):
        return None
    if under_xla:
        # XLA can size the faster engine's list only here.
        is_sized = xla.is_outermost() and operands.inputs.shape.is_fully_defined()
        return BLOCKED if is_sized and not on_gpu else STACKED
    in_eager_program = fixed_gradients.in_eager_program()
    if on_gpu:
        return (
            CUDNN
            if in_eager_program and allow_cudnn and cudnn.fits(operands, settings)
            else STACKED
        )
    engine = compiled.COMPILED if is_compiled else BLOCKED
    return engine.deferred() if in_eager_program and not fixed_gradients.is_taping() else engine


def run_sequence(plan: Plan, operands: Operands) -> Tensors:
    """Return the layer's output and its last state. `present` is laid out like the inputs."""
    settings = plan.settings
    # A trace would freeze whatever an activation of the user's reads.
    can_be_traced = plan.engine and is_stock(settings.activation) and is_stock(settings.gate)
    if can_be_traced and tf.executing_eagerly():
        return eager.call_traced(_run, plan, operands, int(settings.time_major))
    return _run(plan, operands)


def _reversed(sequence: tf.Tensor, time: int) -> tf.Tensor:
    may_be_empty = time and sequence.shape.rank == 3 and not sequence.shape[:1].num_elements()
    if may_be_empty and VERSION < (2, 15):
        # The fast kernel for three axes divides by the batch's size, and 0 ends the process.
        return tf.squeeze(tf.reverse(tf.expand_dims(sequence, 2), [time]), 2)
    return tf.reverse(sequence, [time])


def _run(plan: Plan, operands: Operands) -> Tensors:
    time = 0 if plan.settings.time_major else 1
    inputs, present, steps = operands.inputs, operands.present, None
    if plan.go_backwards:
        inputs, present = map_given(lambda each: _reversed(each, time), (inputs, present))
    if present is not None:
        # Multiplying by zero would let a NaN in the padding into the gradients.
        inputs = _zero_unless(present, inputs)
        steps = present if time == 0 else tf.transpose(present, [1, 0])
    sequence, state = _recurrence(plan, operands._replace(inputs=inputs, present=steps))

    # A skipped step gives zeros or repeats the last output, which at first is zero and not h.
    if sequence is None:
        if steps is None:
            return [state[0], *state]
        shown = tf.reduce_any(steps[-1:] if plan.zero_output_for_mask else steps, axis=0)
        return [_zero_unless(shown, state[0]), *state]
    sequence.set_shape(inputs.shape[:2].concatenate([operands.units]))
    if present is not None:
        if not plan.zero_output_for_mask:
            present = tf.cumsum(tf.cast(present, tf.float32), axis=time) > 0
        sequence = _zero_unless(present, sequence)
    return [sequence, *state]


def _recurrence(plan: Plan, operands: Operands) -> Results:
    if plan.engine is not None:
        return fused(operands, plan.settings, plan.engine)
    ordinary = plain.unrolled if plan.unroll else plain.looped
    if plan.settings.time_major:
        return ordinary(operands, plan.settings)
    sequence, state = ordinary(operands._replace(inputs=transposed(operands.inputs)), plan.settings)
    return Results(map_given(transposed, sequence), state)


def _zero_unless(flags: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.where_v2(tf.expand_dims(flags, -1), values, tf.zeros([], values.dtype))
