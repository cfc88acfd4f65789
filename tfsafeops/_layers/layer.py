"""The Keras layers."""

from typing import Any, Dict, Optional

from tfsafeops._cells.dropout_wrapper import RecurrentDropoutWrapper
from tfsafeops._layers.base import Recurrent
from tfsafeops._recurrence.equations import GRU_CELL, LSTM_CELL, RESET_AFTER_GRU_CELL, Cell
from tfsafeops._tf.keras import layer_class, let_custom_objects_replace_stock, serializable

_StockLSTM: Any = layer_class("LSTM")
_StockGRU: Any = layer_class("GRU")


@serializable
class LSTM(Recurrent, _StockLSTM):
    """`tf.keras.layers.LSTM`, with explicit dropout masks and a backward pass that cannot collide.

    It takes the installed Keras' arguments, with their defaults, and has the same weights. `seed`
    makes the dropout masks repeatable, and `weight_dropout` drops entries of the recurrent kernel.
    `compiled` says whether a CPU runs the compiled kernel; with None, it does in eager calls only.
    """

    def _equations(self) -> Cell:
        return LSTM_CELL


@serializable
class GRU(Recurrent, _StockGRU):
    """To `tf.keras.layers.GRU` what `tso.LSTM` is to its LSTM, with either `reset_after`."""

    def _equations(self) -> Cell:
        return RESET_AFTER_GRU_CELL if self.reset_after else GRU_CELL


def lstm_layer(
    units: int,
    *args: Any,
    seed: Optional[int] = None,
    weight_dropout: float = 0.0,
    compiled: Optional[bool] = None,
    **kwargs: Any,
) -> LSTM:
    """Return a `tso.LSTM`, to use in place of `tf.keras.layers.LSTM(units, ...)`."""
    return LSTM(units, *args, seed=seed, weight_dropout=weight_dropout, compiled=compiled, **kwargs)


def gru_layer(
    units: int,
    *args: Any,
    seed: Optional[int] = None,
    weight_dropout: float = 0.0,
    compiled: Optional[bool] = None,
    **kwargs: Any,
) -> GRU:
    """Return a `tso.GRU`, to use in place of `tf.keras.layers.GRU(units, ...)`."""
    return GRU(units, *args, seed=seed, weight_dropout=weight_dropout, compiled=compiled, **kwargs)


def custom_objects() -> Dict[str, Any]:
    """Return the `custom_objects` with which Keras loads a model's LSTMs and GRUs as ours."""
    let_custom_objects_replace_stock((LSTM, GRU))
    classes = {"LSTM": LSTM, "GRU": GRU, "RecurrentDropoutWrapper": RecurrentDropoutWrapper}
    return {**classes, **{f"tfsafeops>{name}": cls for name, cls in classes.items()}}
