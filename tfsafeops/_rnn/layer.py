"""The Keras layer."""

import inspect
import numbers
from typing import Any, Dict, List, Mapping, Optional

from tfsafeops._rnn.dropout_wrapper import RecurrentDropoutWrapper
from tfsafeops._rnn.lstm_sequence import run_sequence
from tfsafeops._rnn.lstm_step import GATES
from tfsafeops._rnn.masks import checked_rate, checked_seed, checked_training, draw_mask
from tfsafeops._tf import tf
from tfsafeops._tf.autograph import without_autograph
from tfsafeops._tf.keras import (
    base_class,
    keras,
    require_keras,
    sequence_and_state,
    serializable,
)
from tfsafeops.errors import InvalidArgumentError

_StockLSTM: Any = base_class(keras, "layers.LSTM")
_MASK_KINDS = ("input", "recurrent")


@serializable
class LSTM(_StockLSTM):
    """`tf.keras.layers.LSTM`, with explicit dropout masks and a backward pass that cannot collide.

    It takes the installed Keras' arguments, with their defaults, and has the same weights. `seed`
    makes the dropout masks repeatable.
    """

    def __init__(self, units: int, *args: Any, seed: Optional[int] = None, **kwargs: Any) -> None:
        units = tf.dimension_value(units)
        signature = inspect.signature(_StockLSTM.__init__)
        given = {**signature.bind(self, units, *args, **kwargs).arguments, **kwargs}
        if isinstance(units, bool) or not isinstance(units, numbers.Integral) or units < 1:
            raise InvalidArgumentError(
                f"units={units!r} is not a positive integer. Pass the size of the layer's output."
            )
        rates = {
            name: checked_rate(name, given.get(name, 0.0))
            for name in ("dropout", "recurrent_dropout")
        }
        if given.get("implementation", 1) not in (0, 1, 2):
            raise InvalidArgumentError(
                f"implementation={given['implementation']!r} is unknown. Pass 1 for a dropout mask "
                "per gate, or 2 for one mask."
            )
        super().__init__(int(units), *args, **kwargs)
        self.seed: Optional[int] = checked_seed(seed)
        self.cell.dropout, self.cell.recurrent_dropout = rates.values()
        # Keras 2 turns an explicit 2 into 1 under recurrent dropout. 0 is an old name for 1.
        self.cell.implementation = int(given.get("implementation", self.implementation)) or 1

    @without_autograph
    def draw_masks(self, batch_size: Any, input_dim: Optional[int] = None) -> Dict[str, tf.Tensor]:
        """Return dropout masks for the call argument `dropout_masks`, new in each run.

        The dict has "input" if `dropout` is set, and "recurrent" if `recurrent_dropout` is. Each
        has the shape `[batch_size, gates, size]`, where `gates` is 4 with `implementation=1` and
        1 with `implementation=2`. `input_dim` is needed only before the layer is built.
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
        gates = GATES if self.implementation == 1 else 1
        kinds = zip(_MASK_KINDS, (self.dropout, self.recurrent_dropout), (input_dim, self.units))
        return {
            kind: draw_mask([batch_size, gates, size], rate, dtype, self.seed, training)
            for kind, rate, size in kinds
            if rate and training is not False
        }

    @without_autograph
    def call(
        self,
        inputs: Any,
        mask: Any = None,
        training: Any = None,
        initial_state: Any = None,
        dropout_masks: Optional[Mapping[str, Any]] = None,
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
        sequence, state = sequence_and_state(
            self, [sequence, *rest] if rest else sequence, initial_state
        )
        if not sequence.dtype.is_floating:
            raise InvalidArgumentError(
                f"Layer '{self.name}' got inputs of type {sequence.dtype.name}. Embed them, or "
                "cast them to a floating-point type."
            )
        masks = self._masks_for(sequence, training, dropout_masks)
        output, *state = run_sequence(self, sequence, mask, state, masks)

        if self.stateful:
            pairs = zip(self.states, state)
            self.add_update([tf.assign(old, tf.cast(new, old.dtype)) for old, new in pairs])
        if lengths is not None and self.return_sequences:
            padding = tf.shape(output, out_type=lengths.dtype)[1] - lengths
            kept = ~tf.sequence_mask(padding, tf.shape(output)[1]) if self.go_backwards else mask
            output = tf.ragged.boolean_mask(output, kept)
        return [output, *state] if self.return_state else output

    def _check_ragged_call(self, mask: Any) -> None:
        if mask is not None or self.unroll or self.time_major:
            raise InvalidArgumentError(
                f"Layer '{self.name}' cannot take ragged inputs with a mask, unroll=True or "
                "time_major=True. Pad the inputs, and pass a mask."
            )

    def _masks_for(
        self, sequence: tf.Tensor, training: Any, masks: Optional[Mapping[str, Any]]
    ) -> List[Optional[tf.Tensor]]:
        axis = 1 if self.time_major else 0
        input_dim = int(self.cell.kernel.shape[0])
        if masks is None and (self.dropout or self.recurrent_dropout):
            training = keras.backend.learning_phase() if training is None else training
            batch_size = tf.shape(sequence)[axis]
            masks = self._draw(batch_size, input_dim, sequence.dtype, checked_training(training))
        masks = {} if masks is None else masks
        if not isinstance(masks, Mapping) or not set(masks) <= set(_MASK_KINDS):
            raise InvalidArgumentError(
                'dropout_masks must be a dict with the keys "input", "recurrent" or both. Pass '
                "what layer.draw_masks(batch_size) returns."
            )
        batch = sequence.shape.as_list()[axis]
        return [
            _checked_mask(kind, masks.get(kind), batch, size, sequence.dtype)
            for kind, size in zip(_MASK_KINDS, (input_dim, self.units))
        ]

    def get_config(self) -> Dict[str, Any]:
        return {**super().get_config(), "seed": self.seed}


def _first_mask(mask: Any) -> Any:
    """Keras passes a list of masks when it passed the states as inputs."""
    is_list_of_masks = isinstance(mask, list) and (mask[0] is None or tf.is_tensor(mask[0]))
    return mask[0] if is_list_of_masks else mask


def _checked_mask(
    kind: str, mask: Any, batch: Optional[int], size: int, dtype: tf.DType
) -> Optional[tf.Tensor]:
    if mask is None:
        return None
    given = tf.cast(tf.convert_to_tensor(mask), dtype)
    mask = tf.expand_dims(given, 1) if given.shape.rank == 2 else given
    if not (
        mask.shape.rank == 3
        and mask.shape.as_list()[1:] in ([1, size], [GATES, size])
        and mask.shape[:1].is_compatible_with([batch])
    ):
        raise InvalidArgumentError(
            f'dropout_masks["{kind}"] has the shape {given.shape}. Pass a row for each sequence: '
            f"[{batch}, 4, {size}] for a mask per gate, or [{batch}, 1, {size}] for one mask."
        )
    return mask


def lstm_layer(units: int, *args: Any, seed: Optional[int] = None, **kwargs: Any) -> LSTM:
    """Return a `tso.LSTM`, to use in place of `tf.keras.layers.LSTM(units, ...)`."""
    require_keras("tso.lstm_layer")
    return LSTM(units, *args, seed=seed, **kwargs)


def custom_objects() -> Dict[str, Any]:
    """Return the `custom_objects` with which Keras loads a model that holds a `tso.LSTM`."""
    classes = {"LSTM": LSTM, "RecurrentDropoutWrapper": RecurrentDropoutWrapper}
    return {**classes, **{f"tfsafeops>{name}": cls for name, cls in classes.items()}}
