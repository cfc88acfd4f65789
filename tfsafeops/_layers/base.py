"""What the LSTM and GRU layers add to Keras' own, on Keras 2 and on Keras 3."""

import copy
import inspect
import numbers
from typing import Any, Dict, List, Mapping, Optional, Sequence

from tfsafeops._cells.masks import (
    checked_rate,
    checked_seed,
    checked_training,
    draw_mask,
    keyed_mask,
    next_stream,
)
from tfsafeops._layers import checks
from tfsafeops._recurrence.activations import keras_2_hard_sigmoid, simplest
from tfsafeops._recurrence.equations import Cell
from tfsafeops._recurrence.fused import CUDNN
from tfsafeops._recurrence.operands import Operands, Settings
from tfsafeops._recurrence.sequence import Plan, choose_engine, run_sequence
from tfsafeops._tf import tf, xla
from tfsafeops._tf.autograph import without_autograph
from tfsafeops._tf.keras import KERAS_3, keras, require_tensorflow_backend, sequence_and_state
from tfsafeops._tf.tensors import is_eager
from tfsafeops.errors import InvalidArgumentError

Masks = Optional[Mapping[str, Any]]
_Stock: Any = object  # a layer names Keras' class after its base from here


class _Recurrent(_Stock):
    weight_dropout = 0.0  # for old pickles
    compiled: Optional[bool] = None
    _implementation_was_given = False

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
        units = tf.dimension_value(units)
        if KERAS_3 and seed is not None:
            kwargs["seed"] = checked_seed(seed)
        signature = inspect.signature(super().__init__)
        given = {"seed": seed, **signature.bind(units, *args, **kwargs).arguments, **kwargs}
        checks.check_construction(units, given.get("implementation", 1))
        rates = [checked_rate(k, given.get(k, 0.0)) for k in ("dropout", "recurrent_dropout")]
        super().__init__(int(units), *args, **kwargs)
        self.seed: Optional[int] = checked_seed(given["seed"])
        self.weight_dropout = checked_rate("weight_dropout", weight_dropout)
        self.compiled = checks.checked_compiled(compiled)
        self.cell.dropout, self.cell.recurrent_dropout = rates
        # Keras turns an explicit 2 into 1 under recurrent dropout. 0 is an old name for 1.
        self.cell.implementation = int(given.get("implementation", self.cell.implementation)) or 1
        self._implementation_was_given = "implementation" in given

    def _equations(self) -> Cell:
        raise NotImplementedError

    def get_config(self) -> Dict[str, Any]:
        config = {**super().get_config(), "seed": self.seed}
        if self.weight_dropout:
            config["weight_dropout"] = self.weight_dropout
        if self.compiled is not None:
            config["compiled"] = self.compiled
        if self._implementation_was_given:  # Keras 3 forgets it
            config["implementation"] = self.cell.implementation
        return config

    @without_autograph
    def draw_masks(self, batch_size: Any, input_dim: Optional[int] = None) -> Dict[str, tf.Tensor]:
        """Return dropout masks for the call argument `dropout_masks`, new in each run.

        The dict has "input" if `dropout` is set, and "recurrent" if `recurrent_dropout` is. Each
        has the shape `[batch_size, gates, size]`, where `gates` is 1 with `implementation=2`.
        It has "weight", in the recurrent kernel's shape, if `weight_dropout` is set. `input_dim`
        is needed only before the layer is built.
        """
        batch_size, input_dim = tf.dimension_value(batch_size), tf.dimension_value(input_dim)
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
        gates = self._equations().gates
        copies = gates if self.cell.implementation == 1 else 1
        kinds = {
            "input": (self.dropout, [batch_size, copies, input_dim]),
            "recurrent": (self.recurrent_dropout, [batch_size, copies, self.units]),
            "weight": (self.weight_dropout, [self.units, gates * self.units]),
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
        cell, time_major = self._equations(), bool(getattr(self, "time_major", False))
        input_dim = int(self.cell.kernel.shape[0])
        checks.check_sequence(self.name, sequence, input_dim, self.unroll, time_major)
        batch = sequence.shape.as_list()[int(time_major)]
        if masks is None and (self.dropout or self.recurrent_dropout or self.weight_dropout):
            batch_size = batch if tf.executing_eagerly() else tf.shape(sequence)[int(time_major)]
            masks = self._draw(batch_size, input_dim, sequence.dtype, checked_training(training))
        masks = checks.checked_masks(
            masks, cell.gates, batch, input_dim, self.units, sequence.dtype
        )

        kernel, recurrent_kernel, bias, *state = (
            None if each is None else _as(sequence.dtype, each)
            for each in (self.cell.kernel, self.cell.recurrent_kernel, self.cell.bias, *state)
        )
        checks.check_state(self.name, state, cell.state_names, batch, self.units)
        if "weight" in masks:
            recurrent_kernel = recurrent_kernel * masks["weight"]
        recurrent_bias = None
        if cell.has_recurrent_bias and bias is not None:
            bias, recurrent_bias = tf.unstack(bias)
        present = None if mask is None else checks.checked_padding(mask, sequence)
        weights = (kernel, recurrent_kernel, bias, recurrent_bias)
        operands = Operands(
            sequence, state, *weights, masks.get("input"), masks.get("recurrent"), present
        )
        activation, gate = simplest(self.activation), simplest(self.recurrent_activation)
        settings = Settings(cell, activation, gate, bool(self.return_sequences), time_major)
        return list(run_sequence(self._plan(operands, settings), operands))

    def _quick_zeros(self, sequence: tf.Tensor) -> Optional[List[tf.Tensor]]:
        """Return an eager call's state of zeros, which takes Keras a millisecond to make."""
        is_stock = type(self).get_initial_state is keras.layers.RNN.get_initial_state
        if not (tf.executing_eagerly() and is_stock and sequence.shape.rank == 3) or self.stateful:
            return None
        batch = int(sequence.shape[int(getattr(self, "time_major", False))])
        zeros = tf.zeros([batch, self.units], sequence.dtype)
        return [zeros] * len(self._equations().state_names)

    def _plan(self, operands: Operands, settings: Settings) -> Plan:
        use_cudnn = getattr(self, "use_cudnn", "auto")
        engine = None
        if not self.unroll:
            engine = choose_engine(operands, settings, bool(use_cudnn), self.compiled)
        if use_cudnn is True and engine is not CUDNN:
            raise InvalidArgumentError(
                f"Layer '{self.name}' has use_cudnn=True, but cuDNN cannot run it: that needs a "
                "GPU, the default activations, a bias, reset_after=True for a GRU, and no "
                'recurrent dropout, unroll, XLA or export. Pass use_cudnn="auto".'
            )
        return Plan(settings, self.go_backwards, self.zero_output_for_mask, self.unroll, engine)


class _Keras2Recurrent(_Recurrent):
    @without_autograph
    def call(
        self,
        inputs: Any,
        mask: Any = None,
        training: Any = None,
        initial_state: Any = None,
        dropout_masks: Masks = None,
    ) -> Any:
        """Run the layer. `dropout_masks`, as from `draw_masks`, apply whatever `training` is."""
        mask = tf.nest.flatten(mask)[0] if isinstance(inputs, list) else _first_mask(mask)
        sequence, *rest = inputs if isinstance(inputs, list) else [inputs]
        lengths = None
        if isinstance(sequence, tf.RaggedTensor):
            self._check_ragged_call(mask)
            lengths = sequence.row_lengths()
            sequence, mask = sequence.to_tensor(), tf.sequence_mask(lengths)
        sequence = tf.convert_to_tensor(sequence)
        state = self._quick_zeros(sequence) if initial_state is None and not rest else None
        if state is None:
            given = [sequence, *rest] if rest else sequence
            sequence, state = sequence_and_state(self, given, initial_state)
        if training is None and (self.dropout or self.recurrent_dropout or self.weight_dropout):
            training = keras.backend.learning_phase()
        output, *state = self._run(sequence, mask, training, state, dropout_masks)

        if self.stateful:
            pairs = zip(self.states, state)
            self.add_update([tf.assign(old, tf.cast(new, old.dtype)) for old, new in pairs])
        if lengths is not None and self.return_sequences:
            padding = tf.shape(output, out_type=lengths.dtype)[1] - lengths
            kept = ~tf.sequence_mask(padding, tf.shape(output)[1]) if self.go_backwards else mask
            output = tf.ragged.boolean_mask(output, kept)
        return [output, *state] if self.return_state else output

    def build_from_config(self, config: Dict[str, Any]) -> None:
        # JSON has made a list of the shape, which Keras 2.15 takes for a list of inputs.
        shape = config.get("input_shape")
        if isinstance(shape, list) and not any(map(tf.nest.is_nested, shape)):
            config = {**config, "input_shape": tf.TensorShape(shape)}
        super().build_from_config(config)

    def _check_ragged_call(self, mask: Any) -> None:
        if mask is not None or self.unroll or self.time_major:
            raise InvalidArgumentError(
                f"Layer '{self.name}' cannot take ragged inputs with a mask, unroll=True or "
                "time_major=True. Pad the inputs, and pass a mask."
            )


class _Keras3Recurrent(_Recurrent):
    @without_autograph
    def call(
        self,
        sequences: Any,
        initial_state: Any = None,
        mask: Any = None,
        training: Any = False,
        dropout_masks: Masks = None,
        sequences_mask: Any = None,
    ) -> Any:
        """Run the layer. `dropout_masks`, as from `draw_masks`, apply whatever `training` is.

        Keras passes the padding as `sequences_mask` if a call has several tensors. Its own layers
        lack that argument, and so, beside an `initial_state`, see only an explicit `mask`.
        """
        mask = _first_mask(sequences_mask if mask is None and initial_state is None else mask)
        sequences = _as(tf.as_dtype(self.compute_dtype), sequences)
        if initial_state is None and self.stateful:
            initial_state = self.states
        elif initial_state is None:
            initial_state = self._quick_zeros(sequences) or self.get_initial_state(
                keras.ops.shape(sequences)[0]
            )
        state = list(initial_state) if isinstance(initial_state, (list, tuple)) else [initial_state]
        training = False if training is None else training
        output, *state = self._run(sequences, mask, training, state, dropout_masks)

        if self.stateful:
            for old, new in zip(self.states, state):
                old.assign(tf.cast(new, old.dtype))
        return (output, *state) if self.return_state else output

    def _draw_one(self, shape: Any, rate: float, dtype: tf.DType, training: Any) -> tf.Tensor:
        if not xla.is_compiling():
            return super()._draw_one(shape, rate, dtype, training)
        # XLA ignores the seeds of random ops.
        stream = next_stream(self.seed) % 2**31
        key = tf.cast(self.cell.seed_generator.next(), tf.int32) + [stream, 0]
        return keyed_mask(shape, rate, dtype, key, training)

    @classmethod
    def from_config(cls, config: Dict[str, Any]) -> Any:
        if "time_major" not in config:
            return super().from_config(config)
        # Keras 2 wrote this config.
        config = copy.deepcopy(config)
        if config.pop("time_major"):
            raise InvalidArgumentError(
                f"Layer '{config.get('name')}' was saved with time_major=True, which Keras 3 does "
                "not have. Install tf-keras, and load it with TF_USE_LEGACY_KERAS=1."
            )
        if len(config.get("input_shape") or ()) == 3:  # Keras 3's loader leaves the batch in
            config["input_shape"] = config["input_shape"][1:]
        for name in ("kernel_initializer", "recurrent_initializer", "bias_initializer"):
            if isinstance(config.get(name), dict):
                config[name]["config"].pop("dtype", None)
        for name in ("activation", "recurrent_activation"):
            if config.get(name) == "hard_sigmoid":
                config[name] = keras_2_hard_sigmoid
        return super().from_config(config)


def _as(dtype: tf.DType, value: Any) -> tf.Tensor:
    tensor = value if is_eager(value) else tf.convert_to_tensor(value)
    return tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)


def _first_mask(mask: Any) -> Any:
    """Keras passes a list of masks when it passed the states as inputs."""
    is_list_of_masks = isinstance(mask, list) and (mask[0] is None or tf.is_tensor(mask[0]))
    return mask[0] if is_list_of_masks else mask


Recurrent: Any = _Keras3Recurrent if KERAS_3 else _Keras2Recurrent
