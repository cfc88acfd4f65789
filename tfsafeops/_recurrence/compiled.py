"""The engine whose loops are the two ops of `_kernel`. Its sequences start with the batch."""

import contextlib
import functools
import threading
from typing import Dict, Iterator, List, Optional, Tuple

from tfsafeops._kernel import library
from tfsafeops._recurrence.activations import Activation, keras_2_hard_sigmoid, tanh
from tfsafeops._recurrence.blocked import BLOCKED
from tfsafeops._recurrence.equations import CELLS, Cell
from tfsafeops._recurrence.layout import with_gaps_filled
from tfsafeops._recurrence.operands import Engine, Operands, Record, Results, Settings, SumGradients
from tfsafeops._tf import callers, devices, native, tf
from tfsafeops._tf.keras import KERAS_3, keras
from tfsafeops.errors import FallbackWarning

FORWARD_OP, BACKWARD_OP = "TfsafeopsRecurrenceV1", "TfsafeopsRecurrenceGradV1"


class _Preference(threading.local):
    in_graphs = False


_preference = _Preference()


@contextlib.contextmanager
def compiled_in_graphs() -> Iterator[None]:
    """Have this thread's layers with `compiled=None` use the kernel in graphs too, if they can.

    It is for graphs that are never exported. A function that was traced before is not affected.
    """
    before, _preference.in_graphs = _preference.in_graphs, True
    try:
        yield
    finally:
        _preference.in_graphs = before


@functools.lru_cache(maxsize=None)
def failure() -> str:
    """Register the ops. Return "", or the end of a sentence that says why there are none."""
    found = library.load()
    if found.functions is None:
        return found.failure
    reason = native.register(found.functions.tfsafeops_register, [FORWARD_OP, BACKWARD_OP])
    return reason and f"does not fit this TensorFlow ({reason})"


def is_chosen(compiled: Optional[bool], dtype: tf.DType, settings: Settings) -> bool:
    """Say whether a layer on a CPU uses the kernel. Warn if it asked to, and cannot."""
    by_default = (tf.executing_eagerly() or _preference.in_graphs) and devices.is_local_cpu()
    if not (by_default if compiled is None else compiled):
        return False
    if failure():
        obstacle = f"{failure()}. To get it, {library.REMEDY}"
    elif dtype.base_dtype not in (tf.float32, tf.float64):
        obstacle = f"computes in float32 or float64, and not in {dtype.base_dtype.name}"
    elif None in (_number_of(settings.activation), _number_of(settings.gate)):
        obstacle = "has only the activations tanh, sigmoid, hard_sigmoid and relu"
    else:
        return True
    if compiled:
        callers.warn(
            "This layer has compiled=True, but runs in TensorFlow's own ops, which is slower: the "
            f"compiled kernel {obstacle}. Pass compiled=None to silence this.",
            FallbackWarning,
        )
    return False


def has_default_activations(node: tf.NodeDef) -> bool:
    """Whether a `FORWARD_OP` has tanh and sigmoid."""
    found = node.attr["activation"].i, node.attr["gate"].i
    return found == (_number_of(tanh), _number_of(tf.sigmoid))


def _number_of(activation: Activation) -> Optional[int]:
    """Return its `Activation` in problem.h."""
    keras_3_hard_sigmoid = keras.activations.hard_sigmoid if KERAS_3 else None
    known = [tanh, tf.sigmoid, keras_2_hard_sigmoid, keras_3_hard_sigmoid, keras.activations.relu]
    return next((number for number, each in enumerate(known) if each is activation), None)


def _shared(cell: Cell, operands: Operands) -> Tuple[List[tf.Tensor], Dict[str, int]]:
    """Return the inputs and the attributes that both ops have."""
    kernel = operands.recurrent_kernel
    inputs = [
        *with_gaps_filled([kernel, operands.recurrent_masks], kernel.dtype),
        *with_gaps_filled([operands.present], tf.bool),
    ]
    return inputs, {"cell": CELLS.index(cell), "states": len(operands.state)}


def _forward(
    operands: Operands, settings: Settings, record: bool
) -> Tuple[Results, Optional[Record]]:
    cell, inputs = settings.cell, operands.inputs
    shared, attributes = _shared(cell, operands)
    own = [operands.kernel, operands.bias, operands.recurrent_bias, operands.input_masks]
    states, products = len(operands.state), len(cell.products)
    records = record * (products + len(cell.slope_order))
    outputs = native.create(
        FORWARD_OP,
        [inputs, *shared, *with_gaps_filled(own, inputs.dtype), *operands.state],
        states + settings.sequence + records,
        {
            **attributes,
            "activation": _number_of(settings.activation) or 0,
            "gate": _number_of(settings.gate) or 0,
            "sequences": int(settings.sequence),
            "records": records,
        },
    )
    state, kept = outputs[:states], outputs[states + settings.sequence :]
    for each in state:
        each.set_shape(inputs.shape[:1].concatenate([operands.units]))
    for each in kept:
        each.set_shape([None, None, operands.units])
    results = Results(outputs[states] if settings.sequence else None, state)
    return results, Record(inputs, kept[:products], kept[products:]) if record else None


def _backward(cell: Cell, operands: Operands, record: Record, gradients: Results) -> SumGradients:
    shared, attributes = _shared(cell, operands)
    given = with_gaps_filled([gradients.sequence, *gradients.state], operands.kernel.dtype)
    gates = [*map(len, operands.blocks(cell)), *[1] * cell.has_recurrent_bias]
    states = len(operands.state)
    outputs = native.create(
        BACKWARD_OP,
        [*record.slopes, *shared, *given],
        states + len(gates),
        {**attributes, "slopes": len(record.slopes), "blocks": len(gates)},
    )
    for each, first in zip(outputs, operands.state):
        each.set_shape(first.shape)
    for each, count in zip(outputs[states:], gates):
        each.set_shape([None, None, count * operands.units])
    return SumGradients(outputs[:states], outputs[states:])


COMPILED = Engine("Compiled", _forward, _backward, BLOCKED.swap, time_axis=1)

failure()  # now, so that a graph with these ops can be imported
