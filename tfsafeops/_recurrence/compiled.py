"""The engine whose loops are the two ops of `_kernel`. Its sequences start with the batch."""

import functools
from typing import Any, Callable, ContextManager, Dict, List, Optional, Tuple

from tfsafeops._kernel import library
from tfsafeops._recurrence.activations import Activation, keras_2_hard_sigmoid, tanh
from tfsafeops._recurrence.blocked import BLOCKED
from tfsafeops._recurrence.equations import CELLS, Equations
from tfsafeops._recurrence.op_format import with_gaps_filled
from tfsafeops._recurrence.operands import (
    Engine,
    ForwardRecord,
    Operands,
    RecurrenceSpec,
    Results,
    SumGradients,
)
from tfsafeops._recurrence.steps import Tensors
from tfsafeops._tf import callers, devices, keras_runs, native, tf, unexported
from tfsafeops._tf.keras import KERAS_3, keras
from tfsafeops._tf.scopes import ThreadStack
from tfsafeops._tf.variables import is_eager_outside
from tfsafeops.errors import FallbackWarning

FORWARD_OP, BACKWARD_OP = "TfsafeopsRecurrenceV1", "TfsafeopsRecurrenceGradV1"

Create = Callable[..., List[tf.Tensor]]  # as `native.create`

_in_graphs: ThreadStack[bool] = ThreadStack()


def compiled_in_graphs() -> ContextManager[None]:
    """Have this thread's layers with `compiled=None` use the kernel in graphs too, if they can.

    It is for functions that are never exported, and for parts of a TensorFlow 1 graph that no
    export of it needs to run. A function that was traced before is not affected.
    """
    return _in_graphs.pushed(True)


def chosen(compiled: Optional[bool], dtype: tf.DType, spec: RecurrenceSpec) -> Optional[Engine]:
    """Return the engine of a layer on a CPU, if it uses the kernel. Warn if it asked in vain."""
    if compiled is None:
        return _by_default() if devices.is_local_cpu() and not obstacle(dtype, spec) else None
    reason = compiled and obstacle(dtype, spec)
    if reason:
        callers.warn(
            "This layer has compiled=True, but runs in TensorFlow's own ops, which is slower: the "
            f"compiled kernel {reason}. Pass compiled=None to silence this.",
            FallbackWarning,
        )
    return COMPILED if compiled and not reason else None


def _by_default() -> Optional[Engine]:
    if is_eager_outside():
        is_ours = tf.executing_eagerly() or _in_graphs.top or keras_runs.in_own_function()
        return COMPILED if is_ours else None
    can_hide = unexported.CAN_HIDE and not tf.get_default_graph().building_function
    return UNEXPORTED if _in_graphs.top and can_hide else None


def obstacle(dtype: tf.DType, spec: RecurrenceSpec) -> str:
    """Return "", or the end of a sentence that says why the kernel cannot run this."""
    if native.failure():
        return f"{native.failure()}. To get it, {library.load().remedy}"
    if dtype.base_dtype not in (tf.float32, tf.float64):
        return f"computes in float32 or float64, and not in {dtype.base_dtype.name}"
    if None in (_number_of(spec.activation), _number_of(spec.gate)):
        return "has only the activations tanh, sigmoid, hard_sigmoid and relu"
    return ""


def _number_of(activation: Activation) -> Optional[int]:
    """Return its `Activation` in problem.h."""
    keras_3_hard_sigmoid = keras.activations.hard_sigmoid if KERAS_3 else None
    known = [tanh, tf.sigmoid, keras_2_hard_sigmoid, keras_3_hard_sigmoid, keras.activations.relu]
    return next((number for number, each in enumerate(known) if each is activation), None)


def _shared(cell: Equations, operands: Operands) -> Tuple[Tensors, Tensors, Dict[str, int]]:
    """Return what both ops have: some inputs, their last inputs, and attributes."""
    kernel = operands.recurrent_kernel
    inputs = [
        *with_gaps_filled([kernel, operands.recurrent_masks], kernel.dtype),
        *with_gaps_filled([operands.present], tf.bool),
    ]
    extras = with_gaps_filled(operands.extras, kernel.dtype) if operands.extras.given else []
    counts = {"states": len(operands.state), "extra_count": len(extras)}
    return inputs, extras, {"cell": CELLS.index(cell), **counts}


def _forward(
    create: Create, operands: Operands, spec: RecurrenceSpec, record: bool
) -> Tuple[Results, Optional[ForwardRecord]]:
    cell, inputs = spec.cell, operands.inputs
    shared, extras, attributes = _shared(cell, operands)
    own = [operands.kernel, operands.bias, operands.recurrent_bias, operands.input_masks]
    states, values = len(operands.state), len(operands.like_values(cell))
    records = record * (values + len(cell.slope_order) + bool(extras))  # the last has all notes
    outputs = create(
        FORWARD_OP,
        [inputs, *shared, *with_gaps_filled(own, inputs.dtype), *operands.state, *extras],
        states + spec.sequence + records,
        {
            **attributes,
            "activation": _number_of(spec.activation) or 0,
            "gate": _number_of(spec.gate) or 0,
            "sequences": int(spec.sequence),
            "records": records,
        },
    )
    state, kept = outputs[:states], outputs[states + spec.sequence :]
    for each, first in zip(state, operands.state):
        each.set_shape(inputs.shape[:1].concatenate(first.shape[1:]))
    for each in kept:
        each.set_shape([None] * 3)
    results = Results(outputs[states] if spec.sequence else None, state)
    return results, ForwardRecord(inputs, kept[:values], kept[values:]) if record else None


def _backward(
    create: Create, cell: Equations, operands: Operands, record: ForwardRecord, gradients: Results
) -> SumGradients:
    shared, extras, attributes = _shared(cell, operands)
    given = with_gaps_filled([gradients.sequence, *gradients.state], operands.kernel.dtype)
    shapes = [[None, None, len(block) * operands.units] for block in operands.blocks(cell)]
    shapes += [[None, None, operands.outputs]] * operands.other_gradients(cell)
    if operands.extras.vectors:
        shapes += [[None, 1, sum(int(each.shape[0]) for each in operands.extras.vectors.values())]]
    states = len(operands.state)
    outputs = create(
        BACKWARD_OP,
        [*record.slopes, *shared, *given, *extras],
        states + len(shapes),
        {**attributes, "slopes": len(record.slopes), "blocks": len(shapes)},
    )
    for each, shape in zip(outputs, [*(first.shape for first in operands.state), *shapes]):
        each.set_shape(shape)
    return SumGradients(outputs[:states], outputs[states:])


def _engine(name: str, is_exported: bool) -> Engine:
    def create(*arguments: Any) -> List[tf.Tensor]:
        outputs = native.create(*arguments)
        if not is_exported:
            unexported.hide(outputs[0].op)
        return outputs

    loops = functools.partial(_forward, create), functools.partial(_backward, create)
    return Engine(name, *loops, BLOCKED.swap, time_axis=1)


COMPILED, UNEXPORTED = _engine("Compiled", True), _engine("CompiledUnexported", False)

native.failure()  # now, so that a graph with these ops can be imported
