"""What the LSTM and GRU layers add to Keras' own, on Keras 2 and on Keras 3."""

import inspect
import numbers
from typing import Any, Dict, List, Mapping, Optional, Sequence

from tfsafeops._cells.masks import (
    checked_rate,
    checked_seed,
    checked_training,
    draw_mask,
    plain,
)
from tfsafeops._layers import checks, notes, old_files, variants
from tfsafeops._recurrence.activations import simplest
from tfsafeops._recurrence.equations import Equations
from tfsafeops._recurrence.operands import Extras, Operands, RecurrenceSpec
from tfsafeops._recurrence.sequence import run_recurrence
from tfsafeops._tf import hdf5, tf
from tfsafeops._tf.autograph import without_autograph
from tfsafeops._tf.keras import KERAS_3, keras, require_tensorflow_backend
from tfsafeops._tf.tensors import is_eager
from tfsafeops.errors import InvalidArgumentError

Masks = Optional[Mapping[str, Any]]
_Stock: Any = object  # a layer names Keras' class after its base from here


class Recurrent(_Stock):
    _variants: Sequence[str]  # those of `variants.DEFAULTS` that the class takes

    # These defaults also serve old pickles.
    weight_dropout = zoneout = 0.0
    compiled: Optional[bool] = None
    projection: Optional[int] = None
    peepholes = layer_norm = _implementation_was_given = False
    cell_clip: Optional[float] = None
    projection_clip: Optional[float] = None

    def __init__(
        self,
        units: int,
        *args: Any,
        seed: Optional[int] = None,
        weight_dropout: float = 0.0,
        compiled: Optional[bool] = None,
        **kwargs: Any,
    ) -> None:
        require_tensorflow_backend(f"tso.{type(self).__name__}")
        units, args = checks.checked_size("units", units), tuple(map(plain, args))
        kwargs = {name: plain(value) for name, value in kwargs.items()}
        variant = variants.chosen({k: kwargs.pop(k) for k in self._variants if k in kwargs})
        for name in kwargs.keys() & variants.DEFAULTS.keys():
            raise InvalidArgumentError(f"A GRU has no {name}. Use tso.lstm_layer, or leave it out.")
        if KERAS_3 and seed is not None:
            kwargs["seed"] = checked_seed(seed)
        signature = inspect.signature(super().__init__)
        given = {"seed": seed, **signature.bind(units, *args, **kwargs).arguments, **kwargs}
        checks.check_implementation(given.get("implementation", 1))
        rates = [checked_rate(k, given.get(k, 0.0)) for k in ("dropout", "recurrent_dropout")]
        super().__init__(units, *args, variant=variant, **kwargs)
        for name, value in variant.items():
            setattr(self, name, value)
        if (
            self.projection
        ):  # Keras 2 has noted `units` for both parts, unless it is left to `build`
            self.state_spec = None
        self.seed: Optional[int] = checked_seed(given["seed"])
        self.weight_dropout = checked_rate("weight_dropout", weight_dropout)
        self.compiled = checks.checked_compiled(compiled)
        self.cell.dropout, self.cell.recurrent_dropout = rates
        # Keras turns an explicit 2 into 1 under recurrent dropout. 0 is an old name for 1.
        self.cell.implementation = int(given.get("implementation", self.cell.implementation)) or 1
        self._implementation_was_given = "implementation" in given
        hdf5.convert_on_loading(Recurrent, old_files.fitted_weights)

    def _equations(self) -> Equations:
        raise NotImplementedError

    def _state_widths(self) -> Dict[str, int]:
        return dict(zip(self._equations().state_names, (self.projection or self.units, self.units)))

    def _is_random(self) -> bool:
        return bool(self.dropout or self.recurrent_dropout or self.weight_dropout or self.zoneout)

    def get_config(self) -> Dict[str, Any]:
        config = {**super().get_config(), "seed": self.seed}
        for name, default in {"weight_dropout": 0.0, "compiled": None, **variants.DEFAULTS}.items():
            if getattr(self, name) != default:
                config[name] = getattr(self, name)
        if self._implementation_was_given:  # Keras 3 forgets it
            config["implementation"] = self.cell.implementation
        return config

    @classmethod
    def from_config(cls, config: Dict[str, Any]) -> Any:
        return super().from_config(old_files.for_this_keras(config))

    def set_weights(self, weights: Sequence[Any]) -> None:
        """As in Keras. It also takes the weights of a `CuDNNLSTM` or a `CuDNNGRU`."""
        super().set_weights(old_files.fitted_weights(self, weights))

    @without_autograph
    def draw_masks(self, batch_size: Any, input_dim: Optional[int] = None) -> Dict[str, tf.Tensor]:
        """Return dropout masks for the call argument `dropout_masks`, new in each run.

        The dict has "input" if `dropout` is set, and "recurrent" if `recurrent_dropout` is. Each
        has the shape `[batch_size, gates, size]`, where `gates` is 1 with `implementation=2`.
        It has "weight", in the recurrent kernel's shape, if `weight_dropout` is set. `input_dim`
        is needed only before the layer is built.
        """
        batch_size, input_dim = (tf.dimension_value(plain(n)) for n in (batch_size, input_dim))
        if not tf.is_tensor(batch_size) and not (
            isinstance(batch_size, numbers.Integral) and int(batch_size) >= 0
        ):
            raise InvalidArgumentError(
                f"batch_size={batch_size!r} is not a count. Pass an integer, or tf.shape(x)[0]."
            )
        if self.built:
            input_dim = int(self.cell.kernel.shape[0])
        elif input_dim is None and self.dropout:
            raise InvalidArgumentError(
                f"Layer '{self.name}' is not built, so the size of its input masks is unknown. "
                "Pass input_dim=, or call the layer first."
            )
        dtype = getattr(self, "compute_dtype", self.dtype) or keras.backend.floatx()
        return self._draw(tf.cast(batch_size, tf.int32), input_dim, tf.as_dtype(dtype), True)

    def _draw(
        self, batch_size: Any, input_dim: Optional[int], dtype: tf.DType, training: Any
    ) -> Dict[str, tf.Tensor]:
        gates, width = self._equations().gates, self._state_widths()["h"]
        copies = gates if self.cell.implementation == 1 else 1
        kinds = {
            "input": (self.dropout, [batch_size, copies, input_dim]),
            "recurrent": (self.recurrent_dropout, [batch_size, copies, width]),
            "weight": (self.weight_dropout, [width, gates * self.units]),
        }
        return {
            kind: self._draw_one(shape, rate, dtype, training)
            for kind, (rate, shape) in kinds.items()
            if rate and training is not False
        }

    def _draw_one(self, shape: Any, rate: float, dtype: tf.DType, training: Any) -> tf.Tensor:
        return draw_mask(shape, rate, dtype, self.seed, training)

    def _run(
        self, sequence: tf.Tensor, mask: Any, training: Any, state: Sequence[Any], masks: Masks
    ) -> List[tf.Tensor]:
        """Return the output and the last state."""
        equations, time_major = self._equations(), bool(getattr(self, "time_major", False))
        cell, dtype, widths = self.cell, sequence.dtype, self._state_widths()
        input_dim = int(cell.kernel.shape[0])
        checks.check_sequence(self.name, sequence, input_dim, self.unroll, time_major)
        batch = sequence.shape.as_list()[int(time_major)]
        if self.zoneout or (masks is None and self._is_random()):
            training = checked_training(training)
        if masks is None and self._is_random():
            batch_size = batch if tf.executing_eagerly() else tf.shape(sequence)[int(time_major)]
            masks = self._draw(batch_size, input_dim, dtype, training)
        recurrent_shape = [widths["h"], equations.gates * self.units]
        masks = checks.checked_masks(
            masks, equations.gates, batch, input_dim, recurrent_shape, dtype
        )

        kernel, recurrent_kernel, *state = (
            cast_to(dtype, each) for each in (cell.kernel, cell.recurrent_kernel, *state)
        )
        bias = None if cell.bias is None else cast_to(dtype, cell.bias)
        checks.check_state(self.name, [each.shape for each in state], widths, batch)
        if "weight" in masks:
            recurrent_kernel = recurrent_kernel * masks["weight"]
        recurrent_bias = None
        if equations.has_recurrent_bias and bias is not None:
            bias, recurrent_bias = tf.unstack(bias)
        operands = Operands(
            *(sequence, state, kernel, recurrent_kernel, bias, recurrent_bias),
            input_masks=masks.get("input"),
            recurrent_masks=masks.get("recurrent"),
            present=None if mask is None else checks.checked_padding(mask, sequence),
            extras=self._extras(sequence, time_major, training),
        )
        activations = simplest(self.activation), simplest(self.recurrent_activation)
        if not tf.executing_eagerly():
            activation, gate = map(notes.name_of, activations)
            behaviour = notes.Behaviour(activation, gate, 0.0, self.cell_clip, self.projection_clip)
            notes.leave(cell.kernel, behaviour)
        use_cudnn = getattr(self, "use_cudnn", "auto")
        results = run_recurrence(
            operands,
            RecurrenceSpec(equations, *activations, bool(self.return_sequences), time_major),
            go_backwards=self.go_backwards,
            zero_output_for_mask=self.zero_output_for_mask,
            unroll=self.unroll,
            compiled=self.compiled,
            use_cudnn=None if use_cudnn == "auto" else bool(use_cudnn),
        )
        return list(results)

    def _extras(self, sequence: tf.Tensor, time_major: bool, training: Any) -> Extras:
        cell, dtype = self.cell, sequence.dtype
        extras = {"cell_clip": self.cell_clip, "projection_clip": self.projection_clip}
        if self.projection:
            extras["projection"] = cast_to(dtype, cell.projection_kernel)
        if self.peepholes:
            extras["peepholes"] = tf.reshape(cast_to(dtype, cell.peephole_kernel), [-1])
        if self.layer_norm:
            extras.update(gains=cast_to(dtype, cell.gamma), shifts=cast_to(dtype, cell.beta))
        for name, width in self._state_widths().items() if self.zoneout else ():
            shape = [*steps_and_batch(sequence, time_major), width]
            if training is False:
                kept = tf.fill(shape, tf.constant(self.zoneout, dtype))
            else:  # where `training` is false, the mask has no zeros
                mask = self._draw_one(shape, self.zoneout, dtype, training)
                kept = tf.cast(tf.equal(mask, 0), dtype)
                if training is not True:
                    kept += self.zoneout * tf.cast(tf.logical_not(training), dtype)
            extras[f"{name}_zoneout"] = kept
        return Extras(**extras)

    def _quick_zeros(self, sequence: tf.Tensor) -> Optional[List[tf.Tensor]]:
        """Return an eager call's state of zeros, which takes Keras a millisecond to make."""
        is_stock = type(self).get_initial_state is keras.layers.RNN.get_initial_state
        if not (tf.executing_eagerly() and is_stock and sequence.shape.rank == 3) or self.stateful:
            return None
        batch = int(sequence.shape[int(getattr(self, "time_major", False))])
        return [tf.zeros([batch, width], sequence.dtype) for width in self._state_widths().values()]


def steps_and_batch(sequence: tf.Tensor, time_major: bool) -> List[Any]:
    """Return both sizes, each as a number where it is known."""
    known = sequence.shape.as_list()
    axes = (0, 1) if time_major else (1, 0)
    return [tf.shape(sequence)[axis] if known[axis] is None else known[axis] for axis in axes]


def cast_to(dtype: tf.DType, value: Any) -> tf.Tensor:
    tensor = value if is_eager(value) else tf.convert_to_tensor(value)
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)
