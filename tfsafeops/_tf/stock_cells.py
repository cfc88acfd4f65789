"""The steps of TensorFlow 1's cells, as the settings and weights in their private attributes."""

from typing import Any, Callable, List, NamedTuple, Optional, Sequence

from tfsafeops._tf import internal, tf
from tfsafeops._tf.cells import is_stock, is_variable, unwrapped
from tfsafeops._tf.tensors import ancestors
from tfsafeops._tf.wrappers import is_marked_call

# By name, so that tf.contrib need not be loaded.
_WITH_GET_VARIABLE = ("LayerNormBasicLSTMCell", "LayerNormLSTMCell")
LSTMS = ("BasicLSTMCell", "LSTMCell", "LSTMBlockCell", *_WITH_GET_VARIABLE)
GRUS = ("GRUCell", "GRUBlockCell", "CudnnCompatibleGRUCell")
CONTAINERS = ("MultiRNNCell", "DropoutWrapper", "ResidualWrapper", "DeviceWrapper")

NORMS = ("input", "transform", "forget", "output", "state")
_NO_PART_OF_A_STEP = frozenset(
    [
        "__deepcopy__",
        "__init__",
        "__repr__",
        "__str__",
        "add_variable",
        "add_weight",
        "build",
        "compute_output_shape",
        "from_config",
        "get_config",
        "get_initial_state",
        "zero_state",
    ]
)


def known_class(cell: Any) -> Optional[type]:
    """Return the nearest of the classes above that `cell` is an instance of."""
    stock = [cls for cls in type(cell).__mro__ if is_stock(cls)]
    if not any(cls.__name__ == "RNNCell" for cls in stock):  # Keras' cells have the same names
        return None
    return next((cls for cls in stock if cls.__name__ in LSTMS + GRUS + CONTAINERS), None)


def changed_member(cell: Any, known: type) -> Optional[str]:
    """Return a method or a property by which `cell` may take another step than `known` does."""
    for owner in (cell, *(cls for cls in type(cell).__mro__ if cls not in known.__mro__)):
        for name, value in vars(owner).items():
            if name in _NO_PART_OF_A_STEP or is_marked_call(value):
                continue
            overrides = callable(getattr(known, name, None))
            if overrides or (isinstance(value, property) and name.startswith("_")):
                return name
    return None


def inner_cells(container: Any) -> List[Any]:
    return list(container._cells) if hasattr(container, "_cells") else [container.cell]


def state_widths(cell: Any) -> List[int]:
    return [int(size) for size in tf.nest.flatten(cell.state_size)]


def packed_state(cell: Any, parts: Sequence[Any]) -> Any:
    """Return `parts` in the structure of the cell's state."""

    def untracked(sizes: Any) -> Any:  # Keras wraps the tuples that a cell holds
        sizes = unwrapped(sizes)
        return tuple(map(untracked, sizes)) if type(sizes) is tuple else sizes

    return tf.nest.pack_sequence_as(untracked(cell.state_size), list(parts))


def device_of(wrapper: Any) -> Any:
    return wrapper._device


def unsupported_setting(cell: Any) -> Optional[str]:
    """Name an argument of a known cell that only a loop over its own steps can follow."""
    if getattr(cell, "_residual_fn", None) is not None:
        return "a residual_fn"
    if any(tf.is_tensor(getattr(cell, name, None)) for name in ("_cell_clip", "_proj_clip")):
        return "a tensor as its clipping bound"
    if any(_is_trained(getattr(cell, name, None)) for name in ("_keep_prob", "_state_keep_prob")):
        return "a trainable keep probability"
    return None


def _is_trained(value: Any) -> bool:
    if not tf.is_tensor(value) or is_variable(value):
        return bool(getattr(value, "trainable", False))
    trained = {variable.name.partition(":")[0] for variable in tf.trainable_variables()}
    return any(op.name in trained for op in ancestors(value))


def activation_of(cell: Any) -> Callable[[tf.Tensor], tf.Tensor]:
    return getattr(cell, "_activation", tf.tanh)


class StockLSTM(NamedTuple):
    """The gates lie in the order input, candidate, forget, output."""

    kernel: Any  # the inputs' rows, and then the state's
    bias: Any
    peepholes: Sequence[Any]  # none, or those of the input, forget and output gates
    projection: Any
    gains: Sequence[Any]  # none, or one for each of `NORMS`
    shifts: Sequence[Any]
    forget_bias: Any
    cell_clip: Optional[float]
    projection_clip: Optional[float]


def lstm_of(cell: Any, features: int, dtype: tf.DType) -> StockLSTM:
    """`cell` has been called."""
    kind = getattr(known_class(cell), "__name__", None)
    units, projection = int(cell._num_units), getattr(cell, "_num_proj", None)
    is_normed = kind in _WITH_GET_VARIABLE and cell._layer_norm

    def weight(name: str, *shape: int) -> Any:
        if kind not in _WITH_GET_VARIABLE:
            return getattr(cell, "_proj_kernel" if name == "projection/kernel" else f"_{name}")
        with tf.variable_scope(cell._scope, reuse=True, auxiliary_name_scope=False):
            return tf.get_variable(name, shape, dtype)

    has_peepholes = getattr(cell, "_use_peepholes", getattr(cell, "_use_peephole", False))
    cell_clip = getattr(cell, "_cell_clip", None)
    if kind == "LSTMBlockCell" and cell_clip <= 0:  # type: ignore[operator]
        cell_clip = None
    projection_clip = cell._proj_clip if projection else None
    return StockLSTM(
        kernel=weight("kernel", features + int(cell.output_size), 4 * units),
        bias=None if is_normed else weight("bias", 4 * units),
        peepholes=[weight(f"w_{gate}_diag", units) for gate in "ifo" if has_peepholes],
        projection=weight("projection/kernel", units, projection) if projection else None,
        gains=[weight(f"{norm}/gamma", units) for norm in NORMS if is_normed],
        shifts=[weight(f"{norm}/beta", units) for norm in NORMS if is_normed],
        forget_bias=cell._forget_bias,
        cell_clip=None if cell_clip is None else float(cell_clip),
        projection_clip=None if projection_clip is None else float(projection_clip),
    )


def candidate_masks(cell: Any, ones: Callable[[], tf.Tensor]) -> Optional[tf.Tensor]:
    """Return the masks of `LayerNormBasicLSTMCell`'s own dropout, in the shape of `ones()`."""
    keep = getattr(cell, "_keep_prob", 1.0) if "LayerNormBasicLSTMCell" in _names(cell) else 1.0
    return tf.nn.dropout(ones(), rate=1.0 - keep, seed=cell._seed) if _drops(keep) else None


def _names(cell: Any) -> List[str]:
    return [cls.__name__ for cls in type(cell).__mro__]


def _drops(keep_probability: Any) -> bool:
    return tf.is_tensor(keep_probability) or keep_probability < 1


class StockGRU(NamedTuple):
    """The gates lie in the order reset, update. Each kernel has the inputs' rows first."""

    gate_kernel: Any
    gate_bias: Any
    candidate_kernel: Any
    candidate_bias: Any
    recurrent_bias: Any = None  # the candidate's, if the reset gate scales its product


def gru_of(cell: Any) -> StockGRU:
    gates = cell._gate_kernel, cell._gate_bias
    if "CudnnCompatibleGRUCell" not in _names(cell):
        return StockGRU(*gates, cell._candidate_kernel, cell._candidate_bias)
    kernel = tf.concat([cell._candidate_input_kernel, cell._candidate_hidden_kernel], 0)
    return StockGRU(*gates, kernel, cell._candidate_input_bias, cell._candidate_hidden_bias)


def dropped(wrapper: Any, what: str, values: Any) -> Any:
    """Apply a `DropoutWrapper`'s own dropout of the "input", "output" or "state" to all steps."""
    if not drops(wrapper, what):
        return values
    chosen = None
    if what == "state":
        chosen = internal("util.nest:get_traverse_shallow_structure")(
            wrapper._dropout_state_filter, values
        )
    noise = getattr(wrapper, f"_recurrent_{what}_noise")
    return wrapper._dropout(values, what, noise, getattr(wrapper, f"_{what}_keep_prob"), chosen)


def drops(wrapper: Any, what: str) -> bool:
    return _drops(getattr(wrapper, f"_{what}_keep_prob"))
