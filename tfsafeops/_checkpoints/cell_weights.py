"""Which variables are one cell's, as their names and shapes tell."""

import re
from typing import Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from tfsafeops._checkpoints.names import modern
from tfsafeops._tf.stock_cells import NORMS

LSTM, GRU, RNN = "LSTM", "GRU", "basic RNN"
GATES = {LSTM: 4, GRU: 3, RNN: 1}

JOINED = "joined"  # TensorFlow's cells, with one kernel for the input and the state
KERAS = "keras"
KERAS_CUDNN = "keras_cudnn"  # CuDNNLSTM and CuDNNGRU

PEEPHOLES = ("w_i_diag", "w_f_diag", "w_o_diag")
_LSTM_PARTS = (
    *("kernel", "bias", "projection/kernel", *PEEPHOLES),
    *(f"{norm}/{part}" for norm in NORMS for part in ("gamma", "beta")),
)
_GRU_PARTS = tuple(
    f"{product}/{part}"
    for product in (
        "gates",
        "candidate",
        "candidate/input_projection",
        "candidate/hidden_projection",
    )
    for part in ("kernel", "bias")
)
_BLOCK_GRU_PARTS = dict(zip(_GRU_PARTS, ("w_ru", "b_ru", "w_c", "b_c")))
_KERAS_PARTS = (
    *("kernel", "recurrent_kernel", "bias"),
    *("projection_kernel", "peephole_kernel", "gamma", "beta"),
)

_OLD_WEIGHT = re.compile(r"/(weights|biases|Matrix|Bias|W_(P_)?0|B|W_._diag)$")
_RECURRENT_KERNEL = re.compile(r"(.*)/recurrent_kernel(_\d+)?")  # Keras 1.15 numbers a stack's
_GRU_KERNEL = re.compile(r"(.*)/(gates/kernel|w_ru)")
_OF_CUDNN = re.compile(
    r"(.*/)?(cudnn_compatible_lstm_cell(_\d+)?|cudnn_rnn_(tanh|relu)(_\d+)?/.*/basic_rnn_cell)"
)
_DIRECTION = re.compile(r"(?<![^/])(?:(fw(?![^/])|forward_)|bw(?![^/])|backward_)")

Shapes = Mapping[str, Sequence[int]]


class CellWeights(NamedTuple):
    """The weights of one layer in one direction."""

    scope: str
    kind: str
    layout: str
    parts: Tuple[str, ...]  # those of the layout's that it has
    names: Tuple[str, ...]  # of each part
    sizes: Tuple[int, int]  # of the input and of the memory
    projection: Optional[int] = None
    resets_after: bool = False  # for a GRU: the reset gate scales the recurrent product

    def name_of(self, part: str) -> str:
        return self.names[self.parts.index(part)]

    @property
    def has_peepholes(self) -> bool:
        return not {"peephole_kernel", *PEEPHOLES}.isdisjoint(self.parts)

    @property
    def has_layer_norm(self) -> bool:
        return any(part.endswith("gamma") for part in self.parts)

    @property
    def is_of_cudnn(self) -> bool:
        if self.layout != JOINED:
            return self.layout == KERAS_CUDNN
        return self.resets_after or bool(_OF_CUDNN.fullmatch(self.scope))

    @property
    def direction(self) -> Optional[str]:
        found = list(_DIRECTION.finditer(self.scope))
        return None if not found else "forward" if found[-1].group(1) else "backward"

    def __str__(self) -> str:
        return f"{self.scope} ({self.sizes[0]} inputs, {self.sizes[1]} units)"


def find_cells(shapes: Shapes, is_lstm: Callable[[CellWeights], bool]) -> List[CellWeights]:
    """Return the cells in the order of `shapes`. `is_lstm` judges those that only look like one."""
    names = {modern(name) if _OLD_WEIGHT.search(name) else name: name for name in shapes}
    spelled = {key: list(shapes[name]) for key, name in names.items()}
    kernels = (key for key, shape in spelled.items() if len(shape) == 2 and 0 not in shape)
    found = filter(None, (_keras_cell(k, spelled) or _joined_cell(k, spelled) for k in kernels))
    cells = (cell._replace(names=tuple(names[key] for key in cell.names)) for cell in found)
    return [cell for cell in cells if cell.kind != LSTM or cell.layout != JOINED or is_lstm(cell)]


def _present(names: Mapping[str, str], shapes: Shapes) -> Dict[str, str]:
    return {part: name for part, name in names.items() if name in shapes}


def _keras_cell(name: str, shapes: Shapes) -> Optional[CellWeights]:
    match = _RECURRENT_KERNEL.fullmatch(name)
    if not match:
        return None
    scope, number = match.group(1), match.group(2) or ""
    names = _present({part: f"{scope}/{part}{number}" for part in _KERAS_PARTS}, shapes)
    kernel, recurrent, bias, projection = (
        list(shapes[names[part]]) if part in names else [] for part in _KERAS_PARTS[:4]
    )
    units = (projection or recurrent)[0]
    kind = next((kind for kind, gates in GATES.items() if recurrent[1] == gates * units), None)
    if kind is None or len(kernel) != 2:
        return None
    layout = KERAS_CUDNN if bias == [2 * recurrent[1]] else KERAS
    return CellWeights(
        *(scope, kind, layout, tuple(names), tuple(names.values()), (kernel[0], units)),
        projection=recurrent[0] if projection else None,
        resets_after=kind == GRU and (layout == KERAS_CUDNN or len(bias) == 2),
    )


def _joined_cell(name: str, shapes: Shapes) -> Optional[CellWeights]:
    (rows, columns), gru = shapes[name], _GRU_KERNEL.fullmatch(name)
    scope, _, part = name.rpartition("/")
    if gru:
        scope, kind, units = gru.group(1), GRU, columns // 2
        spellings = _BLOCK_GRU_PARTS if part == "w_ru" else dict(zip(_GRU_PARTS, _GRU_PARTS))
    elif part == "kernel" and f"{scope}/recurrent_kernel" not in shapes:
        kind = RNN if scope.rpartition("/")[2].startswith("basic_rnn_cell") else LSTM
        units, spellings = columns // GATES[kind], dict(zip(_LSTM_PARTS, _LSTM_PARTS))
    else:
        return None
    names = _present({part: f"{scope}/{end}" for part, end in spellings.items()}, shapes)
    projection = shapes[names["projection/kernel"]][-1] if "projection/kernel" in names else None
    resets_after = _GRU_PARTS[-1] in names
    is_whole = len(names) == (6 if resets_after else 4) if gru else len(names) > 1
    if not is_whole or columns != units * (2 if gru else GATES[kind]):
        return None
    sizes = rows - (projection or units), units
    return CellWeights(
        scope, kind, JOINED, tuple(names), tuple(names.values()), sizes, projection, resets_after
    )
