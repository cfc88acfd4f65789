"""How Keras 2 and Keras 3 each call a recurrent layer."""

from typing import Any, Dict

from tfsafeops._cells.masks import keyed_mask, next_stream
from tfsafeops._layers import checks
from tfsafeops._layers.base import Masks, Recurrent, cast_to
from tfsafeops._tf import tf, xla
from tfsafeops._tf.autograph import without_autograph
from tfsafeops._tf.keras import KERAS_3, keras, sequence_and_state
from tfsafeops.errors import InvalidArgumentError


class _Keras2Recurrent(Recurrent):
    @without_autograph
    def __call__(self, inputs: Any, initial_state: Any = None, *args: Any, **kwargs: Any) -> Any:
        shapes = [getattr(each, "shape", None) for each in tf.nest.flatten(initial_state)]
        # Keras would take these shapes for the layer's own.
        if shapes and all(shape is not None for shape in shapes):
            checks.check_state(self.name, shapes, self._state_widths(), None)
        return super().__call__(inputs, initial_state, *args, **kwargs)

    @without_autograph  # TensorFlow 1.15 saves the annotations, which only works for strings
    def call(
        self,
        inputs: "Any",
        mask: "Any" = None,
        training: "Any" = None,
        initial_state: "Any" = None,
        dropout_masks: "Masks" = None,
    ) -> "Any":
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
        if training is None and self._is_random():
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


class _Keras3Recurrent(Recurrent):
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
        lack that argument, and so lose the padding beside an `initial_state`.
        """
        mask = _first_mask(sequences_mask if mask is None else mask)
        sequences = cast_to(tf.as_dtype(self.compute_dtype), sequences)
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

    def compute_output_shape(self, sequences_shape: Any, initial_state_shape: Any = None) -> Any:
        """The functional API asks this, and does not `call` the layer until the model runs."""
        if initial_state_shape:
            is_one = not any(isinstance(each, (list, tuple)) for each in initial_state_shape)
            shapes = [initial_state_shape] if is_one else initial_state_shape
            checks.check_state(self.name, shapes, self._state_widths(), sequences_shape[0])
        return super().compute_output_shape(sequences_shape, initial_state_shape)

    def _draw_one(self, shape: Any, rate: float, dtype: tf.DType, training: Any) -> tf.Tensor:
        if not xla.is_compiling():
            return super()._draw_one(shape, rate, dtype, training)
        # XLA ignores the seeds of random ops.
        stream = next_stream(self.seed) % 2**31
        key = tf.cast(self.cell.seed_generator.next(), tf.int32) + [stream, 0]
        return keyed_mask(shape, rate, dtype, key, training)


def _first_mask(mask: Any) -> Any:
    """Keras passes a list of masks when it passed the states as inputs."""
    is_list_of_masks = isinstance(mask, list) and (mask[0] is None or tf.is_tensor(mask[0]))
    return mask[0] if is_list_of_masks else mask


RecurrentInThisKeras: Any = _Keras3Recurrent if KERAS_3 else _Keras2Recurrent
