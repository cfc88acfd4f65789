"""From one layout of a cell's weights to another, by way of Keras'."""

from typing import Dict, List, Sequence

import numpy as np

from tfsafeops._checkpoints.cell_weights import (
    GRU,
    JOINED,
    KERAS_CUDNN,
    LSTM,
    PEEPHOLES,
    CellWeights,
)
from tfsafeops._layers.old_files import from_cudnn
from tfsafeops._tf.stock_cells import NORMS

Arrays = Dict[str, np.ndarray]  # by part

_LSTM_ORDER = (0, 2, 1, 3)  # Keras has the forget gate before the candidate
_NORMS_IN_KERAS = [NORMS[at] for at in (*_LSTM_ORDER, 4)]


def converted(
    saved: Sequence[np.ndarray],
    source: CellWeights,
    target: CellWeights,
    forget_bias: float,
    is_slot: bool,
) -> List[np.ndarray]:
    """Return `source`'s weights, or an optimizer's slots for them, as those of `target`.

    `forget_bias` is what the source adds to its forget gate by itself, less what the target does.
    """
    arrays = dict(zip(source.parts, saved))
    if source.layout == KERAS_CUDNN:
        arrays = dict(zip(source.parts, from_cudnn(*saved)))
    elif source.layout == JOINED:
        arrays = _from_joined(arrays, source, is_slot)
    arrays.setdefault("bias", np.zeros_like(arrays["kernel"][0]))
    if target.kind == LSTM and not is_slot:
        part, units = "beta" if target.has_layer_norm else "bias", target.sizes[1]
        arrays[part] = arrays[part].copy()
        arrays[part][units : 2 * units] += forget_bias
    if target.layout == JOINED:
        arrays = _to_joined(arrays, target, is_slot)
    return [arrays[part] for part in target.parts]


def _from_joined(arrays: Arrays, cell: CellWeights, is_slot: bool) -> Arrays:
    if cell.kind == GRU:  # Keras has the update gate before the reset gate
        gates, gate_bias = (_gates(arrays[f"gates/{part}"], 1, 0) for part in ("kernel", "bias"))
        if cell.resets_after:
            from_input, input_bias, from_state, state_bias = list(arrays.values())[2:]
            candidate = np.vstack([from_input, from_state])
            # Keras has two biases for each gate. Both get the gradient of the cell's one.
            bias = np.block([[gate_bias, input_bias], [gate_bias * is_slot, state_bias]])
        else:
            candidate = arrays["candidate/kernel"]
            bias = np.r_[gate_bias, arrays["candidate/bias"]]
        result = {"kernel": np.hstack([gates, candidate]), "bias": bias}
    else:
        order = _LSTM_ORDER if cell.kind == LSTM else (0,)
        result = {k: _gates(arrays[k], *order) for k in ("kernel", "bias") if k in arrays}
        if cell.projection:
            result["projection_kernel"] = arrays["projection/kernel"]
        if cell.has_peepholes:
            result["peephole_kernel"] = np.stack([arrays[part] for part in PEEPHOLES])
        for part in ("gamma", "beta") if cell.has_layer_norm else ():
            result[part] = np.concatenate([arrays[f"{norm}/{part}"] for norm in _NORMS_IN_KERAS])
    result["kernel"], result["recurrent_kernel"] = np.split(result["kernel"], [cell.sizes[0]])
    return result


def _to_joined(arrays: Arrays, cell: CellWeights, is_slot: bool) -> Arrays:
    kernel, recurrent, bias = (arrays[part] for part in ("kernel", "recurrent_kernel", "bias"))
    joined = np.vstack([kernel, recurrent])
    if cell.kind == GRU:
        start, total, candidate = 2 * cell.sizes[1], bias, [joined, bias]
        if cell.resets_after:
            total = bias.mean(0) if is_slot else bias.sum(0)
            candidate = [kernel, bias[0], recurrent, bias[1]]
        gates = [_gates(each[..., :start], 1, 0) for each in (joined, total)]
        return dict(zip(cell.parts, gates + [each[..., start:] for each in candidate]))
    order = _LSTM_ORDER if cell.kind == LSTM else (0,)
    result = {"kernel": _gates(joined, *order), "bias": _gates(bias, *order)}
    if cell.projection:
        result["projection/kernel"] = arrays["projection_kernel"]
    if cell.has_peepholes:
        result.update(zip(PEEPHOLES, arrays["peephole_kernel"]))
    for part in ("gamma", "beta") if cell.has_layer_norm else ():
        result.update(
            zip((f"{norm}/{part}" for norm in _NORMS_IN_KERAS), np.split(arrays[part], 5))
        )
    return result


def _gates(array: np.ndarray, *order: int) -> np.ndarray:
    parts = np.split(array, len(order), -1)
    return np.concatenate([parts[at] for at in order], -1)
