"""Configs of cells. Keras would take TensorFlow's `GRUCell` for its own, and has no block cell."""

from typing import Any, Callable, Dict, Optional

import tensorflow

from tfsafeops._tf import tf
from tfsafeops._tf.cells import is_stock
from tfsafeops._tf.keras import keras

Config = Dict[str, Any]

_WITH_A_CONFIG = ("BasicRNNCell", "GRUCell", "BasicLSTMCell", "LSTMCell")
_BLOCK_CELLS: Dict[str, Callable[[Any], Config]] = {
    "GRUBlockCell": lambda cell: {},
    "GRUBlockCellV2": lambda cell: {},
    "LSTMBlockCell": lambda cell: {
        "forget_bias": cell._forget_bias,
        "cell_clip": cell._cell_clip,
        "use_peephole": cell._use_peephole,
    },
}


def serialize(cell: Any) -> Optional[Config]:
    """Return what `deserialize` makes a new cell from, or None if the cell cannot tell."""
    if not hasattr(cell, "zero_state"):
        return {"keras": keras.layers.serialize(cell)}
    name = type(cell).__name__ if is_stock(type(cell)) else None
    if name in _WITH_A_CONFIG:
        return {"tensorflow": name, "arguments": cell.get_config()}
    if name in _BLOCK_CELLS:
        sized = {"num_units": cell.output_size, "name": cell.name}
        return {"contrib": name, "arguments": {**sized, **_BLOCK_CELLS[name](cell)}}
    return None


def deserialize(config: Config, custom_objects: Optional[Dict[str, Any]]) -> Any:
    if config.get("tensorflow") in _WITH_A_CONFIG:
        return getattr(tf.nn.rnn_cell, config["tensorflow"]).from_config(config["arguments"])
    if config.get("contrib") in _BLOCK_CELLS:
        return getattr(tensorflow.contrib.rnn, config["contrib"])(**config["arguments"])
    return keras.layers.deserialize(config["keras"], custom_objects=custom_objects)
