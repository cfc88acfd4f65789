"""Random operands for any variant, and its equations written out for autodiff, as the oracle."""

import contextlib
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf

from tfsafeops._recurrence.activations import tanh
from tfsafeops._recurrence.equations import GRU_CELL, LSTM_CELL, RESET_AFTER_GRU_CELL
from tfsafeops._recurrence.extras import WEIGHTS, Extras
from tfsafeops._recurrence.operands import AXES, Operands, RecurrenceSpec
from tfsafeops._recurrence.sequence import run_recurrence
from tfsafeops._tf import devices, fixed_gradients

CELLS = {"lstm": LSTM_CELL, "gru": GRU_CELL, "gru_reset_after": RESET_AFTER_GRU_CELL}
_OF_ALL = ("layer_norm", "candidate_masks", "h_zoneout", "h_masks", "present", "dropout")
_OF_LSTMS = ("projection", "peepholes", "cell_clip", "projection_clip", "c_zoneout", "c_masks")
PARTS = {kind: _OF_ALL + _OF_LSTMS * (kind == "lstm") for kind in CELLS}


def drawn(kind, parts, make=tf.constant, batch=3, steps=3, units=5, outputs=3, dtype="float64"):
    """Return operands that start with the batch. `make` turns each array into a tensor."""
    cell, parts, random = CELLS[kind], set(parts), np.random.RandomState(0)
    sizes = {"t": steps, "b": batch, "f": 2, "u": units, "w": cell.gates * units, "p": 3 * units}
    sizes.update(h=outputs if "projection" in parts else units, i=1, r=cell.gates)
    sizes.update(n=(5 if kind == "lstm" else 3) * units)
    parts |= {"gains", "shifts"} if "layer_norm" in parts else set()
    parts |= {"input_masks", "recurrent_masks"} if "dropout" in parts else set()
    parts |= {"kernel", "recurrent_kernel", "bias", *["recurrent_bias"] * cell.has_recurrent_bias}
    parts -= set() if "projection" in parts else {"projection_clip"}

    def tensor(axes):
        return make(random.uniform(-1, 1, [sizes[letter] for letter in axes]).astype(dtype))

    def given(table, names):
        return {name: tensor(getattr(table, name)) for name in names if name in parts}

    extras = given(AXES.extras, [name for name in Extras._fields if "clip" not in name])
    extras.update({name: 0.4 for name in parts if "clip" in name})
    return Operands(
        tensor("btf"),
        [tensor(axes) for axes in AXES.state[: len(cell.state_names)]],
        present=make(random.uniform(size=[batch, steps]) > 0.3) if "present" in parts else None,
        extras=Extras(**extras),
        **given(AXES, Operands._fields[2:8]),
    )


def weights_of(operands):
    weights = [*operands[2:6], *operands.extras[: len(WEIGHTS)]]
    return [each for each in weights if each is not None]


def sources_of(operands):
    masks = [each for each in operands[6:8] if each is not None]
    return [operands.inputs, *operands.state, *masks, *weights_of(operands)]


def ours(kind, operands, way="portable", **options):
    spec = RecurrenceSpec(CELLS[kind], tanh, tf.sigmoid, True, False)
    patches = {
        "gpu": (devices, "building_for_gpu"),
        "export": (fixed_gradients, "tracing_for_saved_model"),
    }
    with contextlib.ExitStack() as stack:
        if way in patches:
            stack.enter_context(mock.patch.object(*patches[way], lambda: True))
        options.update(unroll=way == "unrolled", compiled=way == "compiled", use_cudnn=False)
        return list(run_recurrence(operands, spec, zero_output_for_mask=True, **options))


def oracle(kind, operands, steps=3):
    extras, state, outputs = operands.extras, list(operands.state), []
    for time in range(steps):
        mask = 1 if extras.candidate_masks is None else extras.candidate_masks[time]
        step = _lstm if kind == "lstm" else _gru
        new = step(operands, operands.inputs[:, time], mask, *state)
        for k, kept in enumerate([extras.h_zoneout, extras.c_zoneout]):
            if kept is not None:
                new[k] += kept[time] * (state[k] - new[k])
        on = (
            1
            if operands.present is None
            else tf.cast(operands.present[:, time, None], new[0].dtype)
        )
        outputs.append(on * new[0])
        for k, masks in enumerate([extras.h_masks, extras.c_masks]):
            if masks is not None:
                new[k] *= masks[time]
        state = [on * after + (1 - on) * before for after, before in zip(new, state)]
    return [tf.stack(outputs, 1), *state]


def _part(operands, weight, k):
    return weight[..., k * operands.units : (k + 1) * operands.units]


def _shares(operands, x, h, gate):
    if operands.input_masks is not None:
        x, h = x * operands.input_masks[:, 0], h * operands.recurrent_masks[:, gate]
    of_h = tf.matmul(h, _part(operands, operands.recurrent_kernel, gate))
    if operands.recurrent_bias is not None:
        of_h += _part(operands, operands.recurrent_bias, gate)
    of_x = tf.matmul(x, _part(operands, operands.kernel, gate))
    return of_x + _part(operands, operands.bias, gate), of_h


def _norm(operands, value, k):
    if operands.extras.gains is None:
        return value
    centered = value - tf.reduce_mean(value, 1, keepdims=True)
    normal = centered / tf.sqrt(tf.reduce_mean(centered**2, 1, keepdims=True) + 1e-12)
    gains, shifts = (_part(operands, each, k) for each in operands.extras[2:4])
    return normal * gains + shifts


def _clip(value, limit):
    return value if limit is None else tf.clip_by_value(value, -limit, limit)


def _lstm(operands, x, mask, h, c):
    extras = operands.extras
    i, f, g, o = (_norm(operands, sum(_shares(operands, x, h, k)), k) for k in range(4))
    peep = [0] * 3 if extras.peepholes is None else tf.split(extras.peepholes, 3)
    c = tf.sigmoid(f + peep[1] * c) * c + tf.sigmoid(i + peep[0] * c) * tanh(g) * mask
    c = _clip(_norm(operands, c, 4), extras.cell_clip)
    h = tf.sigmoid(o + peep[2] * c) * tanh(c)
    if extras.projection is not None:
        h = _clip(tf.matmul(h, extras.projection), extras.projection_clip)
    return [h, c]


def _gru(operands, x, mask, h):
    z, r = (tf.sigmoid(_norm(operands, sum(_shares(operands, x, h, k)), k)) for k in range(2))
    if operands.recurrent_bias is None:
        total = sum(_shares(operands, x, r * h, 2))
    else:
        of_x, of_h = _shares(operands, x, h, 2)
        total = of_x + r * of_h
    return [z * h + (1 - z) * tanh(_norm(operands, total, 2)) * mask]
