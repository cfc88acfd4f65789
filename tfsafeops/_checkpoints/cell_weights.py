"""How cells lay out their weights, and how to get from one layout to another."""

import re
from typing import List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

LSTM, GRU, RNN = "LSTM", "GRU", "basic RNN"
GATES = {LSTM: 4, GRU: 3, RNN: 1}

JOINED = "joined"  # TensorFlow's cells, with one kernel for the input and the state
KERAS = "keras"
KERAS_CUDNN = "keras_cudnn"  # CuDNNLSTM and CuDNNGRU

PLAIN_PARTS = ("kernel", "bias")
KERAS_PARTS = ("kernel", "recurrent_kernel", "bias")
GRU_PARTS = tuple(
    f"{product}/{part}"
    for product in ("gates", "candidate/input_projection", "candidate/hidden_projection")
    for part in PLAIN_PARTS
)
_DIRECTION = re.compile(r"(?<![^/])(?:(fw(?![^/])|forward_)|bw(?![^/])|backward_)")

Arrays = Sequence[np.ndarray]


class Cell(NamedTuple):
    """The weights of one layer in one direction."""

    scope: str
    kind: str
    layout: str
    names: Tuple[str, ...]  # in the order of the layout's parts
    sizes: Tuple[int, int]  # of the input and of the state

    @property
    def direction(self) -> Optional[str]:
        found = list(_DIRECTION.finditer(self.scope))
        return None if not found else "forward" if found[-1].group(1) else "backward"

    def __str__(self) -> str:
        return f"{self.scope} ({self.sizes[0]} inputs, {self.sizes[1]} units)"


def converted(arrays: Arrays, source: Cell, target: Cell, forget_bias: float) -> List[np.ndarray]:
    """Return `source`'s weights as those of `target`, which adds `forget_bias` by itself."""
    in_keras = _from_keras_cudnn if source.layout == KERAS_CUDNN else _from_joined
    kernel, recurrent, bias = in_keras(arrays, source)
    if target.layout == KERAS:
        return [kernel, recurrent, bias]
    joined, units = np.vstack([kernel, recurrent]), target.sizes[1]
    if target.kind == GRU:
        gates = [_gates(each[..., : 2 * units], 1, 0) for each in (joined, bias.sum(0))]
        rest = (kernel, bias[0], recurrent, bias[1])
        return gates + [each[..., 2 * units :] for each in rest]
    if target.kind == LSTM:
        joined, bias = _gates(joined, 0, 2, 1, 3), _gates(bias, 0, 2, 1, 3)
        bias[2 * units : 3 * units] -= forget_bias
    return [joined, bias]


def _from_joined(arrays: Arrays, cell: Cell) -> Arrays:
    kernel, bias = arrays[:2]
    if cell.kind == LSTM:  # Keras has the forget gate before the candidate
        kernel, bias = _gates(kernel, 0, 2, 1, 3), _gates(bias, 0, 2, 1, 3)
    if cell.kind == GRU:  # and the update gate before the reset gate
        from_input, input_bias, from_state, state_bias = arrays[2:]
        kernel = np.hstack([_gates(kernel, 1, 0), np.vstack([from_input, from_state])])
        bias = np.block([[_gates(bias, 1, 0), input_bias], [np.zeros_like(bias), state_bias]])
    return [*np.split(kernel, [cell.sizes[0]]), bias]


def _from_keras_cudnn(arrays: Arrays, cell: Cell) -> Arrays:
    """cuDNN reads each gate's block as its transpose's rows, and has a bias for each product."""
    kernels = [
        np.hstack([gate.reshape(gate.shape[::-1]).T for gate in np.hsplit(each, GATES[cell.kind])])
        for each in arrays[:2]
    ]
    biases = arrays[2].reshape(2, -1)
    return [*kernels, biases if cell.kind == GRU else biases.sum(0)]


def _gates(array: np.ndarray, *order: int) -> np.ndarray:
    parts = np.split(array, len(order), -1)
    return np.concatenate([parts[at] for at in order], -1)
