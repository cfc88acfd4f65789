"""Projection, peepholes, clipping, layer norm and zoneout: their arguments and their weights."""

import inspect
import math
import numbers
from typing import Any, Dict, NoReturn, Optional

import numpy as np

from tfsafeops._cells.masks import checked_rate, plain
from tfsafeops._layers.checks import checked_flag, checked_size
from tfsafeops._tf import tf
from tfsafeops._tf.keras import keras, layer_class
from tfsafeops.errors import InvalidArgumentError

_StockRNN: Any = layer_class("RNN")
_StockLSTMCell: Any = layer_class("LSTMCell")
_StockGRUCell: Any = layer_class("GRUCell")

# A config leaves these values out, so that stock Keras opens a plain layer's.
DEFAULTS: Dict[str, Any] = {
    "projection": None,
    "peepholes": False,
    "cell_clip": None,
    "projection_clip": None,
    "layer_norm": False,
    "zoneout": 0.0,
}


def chosen(given: Dict[str, Any]) -> Dict[str, Any]:
    """Check the arguments in `given`, and return those that make a layer differ from Keras'."""
    options = {**DEFAULTS, **{name: plain(value) for name, value in given.items()}}
    if options["projection"] is not None:
        options["projection"] = checked_size("projection", options["projection"])
    elif options["projection_clip"] is not None:
        raise InvalidArgumentError(
            f"projection_clip={options['projection_clip']!r} has no projection to clip. Pass "
            "projection= too, or use cell_clip."
        )
    for name in ("peepholes", "layer_norm"):
        options[name] = checked_flag(name, options[name])
    for name in ("cell_clip", "projection_clip"):
        options[name] = _checked_clip(name, options[name])
    options["zoneout"] = checked_rate("zoneout", options["zoneout"])
    return {name: value for name, value in options.items() if value != DEFAULTS[name]}


def _checked_clip(name: str, clip: Any) -> Optional[float]:
    if clip is None:
        return None
    if isinstance(clip, bool) or not isinstance(clip, numbers.Real) or not float(clip) > 0:
        raise InvalidArgumentError(
            f"{name}={clip!r} is not a positive number. Pass the largest magnitude, or None."
        )
    return None if math.isinf(clip) else float(clip)


class _VariantCell:
    """Holds the weights. Keras' own `call` would leave the variant out of the step."""

    units: int
    projection: Optional[int] = None
    peepholes = False
    layer_norm = False

    def add_weight(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.projection and kwargs.get("name") == "recurrent_kernel":
            kwargs["shape"] = (self.projection, 4 * self.units)
        return super().add_weight(*args, **kwargs)  # type: ignore[misc]

    def _add_variant_weights(self: Any, norms: int, forget_bias: float) -> None:
        def like_the_kernel(name: str, *shape: int) -> Any:
            initializer = self.kernel_initializer
            if isinstance(initializer, keras.initializers.Initializer):  # it may repeat its numbers
                initializer = type(initializer).from_config(initializer.get_config())
            return self.add_weight(name=name, shape=shape, initializer=initializer)

        def shifts(shape: Any, dtype: Any = None, **_: Any) -> Any:
            values = np.repeat(np.eye(norms)[1] * forget_bias, self.units)
            return tf.constant(values, dtype)

        if self.projection:
            self.projection_kernel = like_the_kernel(
                "projection_kernel", self.units, self.projection
            )
        if self.peepholes:
            self.peephole_kernel = like_the_kernel("peephole_kernel", 3, self.units)
        if self.layer_norm:
            shape = (norms * self.units,)
            self.gamma = self.add_weight(name="gamma", shape=shape, initializer="ones")
            self.beta = self.add_weight(name="beta", shape=shape, initializer=shifts)

    def call(self, inputs: "Any", states: "Any", training: "Any" = None) -> "NoReturn":
        raise InvalidArgumentError(
            "The cell of a layer with a projection, peepholes, clipping, layer norm or zoneout "
            "only holds the weights. For one step, build the layer with return_state=True and "
            "call layer(inputs[:, None], initial_state=states)."
        )


class VariantLSTMCell(_VariantCell, _StockLSTMCell):
    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self._add_variant_weights(norms=5, forget_bias=float(self.unit_forget_bias))


class VariantGRUCell(_VariantCell, _StockGRUCell):
    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self._add_variant_weights(norms=3, forget_bias=0.0)


class WithVariantCell(_StockRNN):
    """Stands between Keras' `LSTM` or `GRU` and its `RNN`, where the new cell is handed over."""

    def __init__(self, cell: Any, *args: Any, variant: Dict[str, Any], **kwargs: Any) -> None:
        kwargs.pop("implementation", None)  # the GRU of early Keras 3 leaves it in
        if variant:
            cell = _variant_of(cell, variant, kwargs.get("dtype"))
        super().__init__(cell, *args, **kwargs)


def _variant_of(stock: Any, variant: Dict[str, Any], dtype: Any) -> Any:
    cls = VariantLSTMCell if hasattr(stock, "unit_forget_bias") else VariantGRUCell
    names = set(inspect.signature(type(stock).__init__).parameters) - {"self", "kwargs"}
    arguments = {name: getattr(stock, name) for name in names | {"implementation", "name"}}
    if variant.get("layer_norm"):  # its shift takes the place of the bias
        arguments["use_bias"] = False
    cell: Any = cls(**arguments, dtype=dtype, trainable=stock.trainable)
    for name in ("projection", "peepholes", "layer_norm"):
        setattr(cell, name, variant.get(name, DEFAULTS[name]))
    if cell.projection:
        cell.state_size[0] = cell.output_size = cell.projection
    return cell
