"""The Keras layers."""

from typing import Any, Dict, Optional

from tfsafeops._cells.dropout_wrapper import RecurrentDropoutWrapper
from tfsafeops._layers import old_files, variants
from tfsafeops._layers.calls import RecurrentInThisKeras
from tfsafeops._recurrence.equations import GRU_CELL, LSTM_CELL, RESET_AFTER_GRU_CELL, Equations
from tfsafeops._tf.hdf5 import let_keras_3_read_old_models
from tfsafeops._tf.keras import layer_class, let_custom_objects_replace_stock, serializable

_StockLSTM: Any = layer_class("LSTM")
_StockGRU: Any = layer_class("GRU")


@serializable
class LSTM(RecurrentInThisKeras, _StockLSTM, variants.WithVariantCell):
    """`tf.keras.layers.LSTM`, but faster, and with a backward pass that cannot crash.

    It takes the installed Keras' arguments, with their defaults, and then has the same weights.
    `lstm_layer` describes the arguments that it adds.
    """

    _variants = tuple(variants.DEFAULTS)

    def _equations(self) -> Equations:
        return LSTM_CELL


@serializable
class GRU(RecurrentInThisKeras, _StockGRU, variants.WithVariantCell):
    """To `tf.keras.layers.GRU` what `tso.LSTM` is to its LSTM, with either `reset_after`."""

    _variants = ("layer_norm", "zoneout")

    def _equations(self) -> Equations:
        return RESET_AFTER_GRU_CELL if self.reset_after else GRU_CELL

    @classmethod
    def from_config(cls, config: Dict[str, Any]) -> Any:
        if old_files.is_of_keras_2(config):  # up to 2.1.4 there was no other kind
            config = {"reset_after": False, **config}
        return super().from_config(config)


def lstm_layer(
    units: int,
    *args: Any,
    seed: Optional[int] = None,
    weight_dropout: float = 0.0,
    compiled: Optional[bool] = None,
    projection: Optional[int] = None,
    peepholes: bool = False,
    cell_clip: Optional[float] = None,
    projection_clip: Optional[float] = None,
    layer_norm: bool = False,
    zoneout: float = 0.0,
    **kwargs: Any,
) -> LSTM:
    """Return a `tso.LSTM`, to use in place of `tf.keras.layers.LSTM(units, ...)`.

    Args:
        units: As in Keras, like `args` and `kwargs`.
        seed: Makes the masks of dropout and zoneout repeatable.
        weight_dropout: The fraction of the recurrent kernel's entries to drop in training.
        compiled: Whether a CPU runs the compiled kernel. With None, it does in eager calls and in
            Keras' `fit`, `evaluate` and `predict`, and not in a graph that could be exported.
        projection: The size to which the output, which is also the state `h`, is projected.
        peepholes: Whether the gates read the memory `c`.
        cell_clip: The largest magnitude of `c`.
        projection_clip: The largest magnitude of the projected output.
        layer_norm: Whether each gate and `c` are normalised, as in `LayerNormBasicLSTMCell`.
        zoneout: The chance that a unit keeps its old state in a step of training. Outside
            training, the share of the old state in the new.
    """
    kwargs.update(projection=projection, peepholes=peepholes, layer_norm=layer_norm)
    kwargs.update(cell_clip=cell_clip, projection_clip=projection_clip, zoneout=zoneout)
    return LSTM(units, *args, seed=seed, weight_dropout=weight_dropout, compiled=compiled, **kwargs)


def gru_layer(
    units: int,
    *args: Any,
    seed: Optional[int] = None,
    weight_dropout: float = 0.0,
    compiled: Optional[bool] = None,
    layer_norm: bool = False,
    zoneout: float = 0.0,
    **kwargs: Any,
) -> GRU:
    """Return a `tso.GRU`, to use in place of `tf.keras.layers.GRU(units, ...)`.

    The arguments that Keras lacks are as in `lstm_layer`.
    """
    kwargs.update(layer_norm=layer_norm, zoneout=zoneout)
    return GRU(units, *args, seed=seed, weight_dropout=weight_dropout, compiled=compiled, **kwargs)


def custom_objects() -> Dict[str, Any]:
    """Return the `custom_objects` with which Keras loads a model's LSTMs and GRUs as ours.

    That includes `CuDNNLSTM` and `CuDNNGRU` in an `.h5` file, which then run on a CPU.
    """
    let_custom_objects_replace_stock((LSTM, GRU))
    let_keras_3_read_old_models(GRU)
    classes = {"LSTM": LSTM, "GRU": GRU, "RecurrentDropoutWrapper": RecurrentDropoutWrapper}
    return {
        **classes,
        **{f"tfsafeops>{name}": cls for name, cls in classes.items()},
        "CuDNNLSTM": old_files.CudnnConverter(LSTM),
        "CuDNNGRU": old_files.CudnnConverter(GRU, reset_after=True),
    }
