"""Where each kind of cell takes a dropout mask: on what its gates read, never on its memory."""

import threading
from typing import Any, Callable, Dict, List, Tuple

from tfsafeops._cells import treatments
from tfsafeops._cells.eager_sequences import EagerSequences
from tfsafeops._cells.sequence_keys import Draw, GraphSequences
from tfsafeops._cells.treatments import OutputAndState, Step, Treatment
from tfsafeops._tf import cells as internals
from tfsafeops._tf import nesting, tf, wrappers
from tfsafeops._tf.keras import keras

# By the name of the stock class that computes the step, so that tf.contrib need not be loaded.
_TENSORFLOW_CELLS: Dict[str, Treatment] = {
    **dict.fromkeys(["BasicRNNCell", "IndRNNCell"], treatments.whole_state),
    **dict.fromkeys(
        ["GRUCell", "CudnnCompatibleGRUCell", "IndyGRUCell", "UGRNNCell"], treatments.gated_carry
    ),
    "GRUBlockCell": treatments.block_gru,
    **dict.fromkeys(
        [
            "BasicLSTMCell",
            "ConvLSTMCell",
            "CoupledInputForgetGateLSTMCell",
            "GLSTMCell",
            "IndyLSTMCell",
            "LSTMBlockCell",
            "LSTMCell",
            "LayerNormBasicLSTMCell",
            "LayerNormLSTMCell",
            "NASCell",
            "WeightNormLSTMCell",
        ],
        treatments.lstm,
    ),
}
_KERAS_CELLS: Dict[str, Treatment] = {
    "SimpleRNNCell": treatments.whole_state,
    "GRUCell": treatments.keras_gru,
    "LSTMCell": treatments.lstm,
}


class Flags(threading.local):
    """The current step's flags. Stock stacks and wrappers would not hand them on as arguments."""

    dropping: Any = False
    keras_training: Any = None  # for the `dropout` arguments of a Keras cell


def masked(cell: Any, start: Callable[[], Draw], flags: Flags) -> Any:
    """Return a cell with `cell`'s weights and state in which every layer has masks of its own."""
    owner = next(cls for cls in type(cell).__mro__ if {"call", "__call__"} & set(vars(cls)))
    if owner is keras.layers.StackedRNNCells and not getattr(cell, "reverse_state_order", False):
        return _MaskedKerasStack([masked(inner, start, flags) for inner in cell.cells])
    if internals.is_stock(owner):
        container = wrappers.with_inner_cells(cell, lambda inner: masked(inner, start, flags))
        if container is not None:
            return container
        known = _TENSORFLOW_CELLS if hasattr(cell, "zero_state") else _KERAS_CELLS
        if owner.__name__ in known:
            return _MaskedCell(cell, known[owner.__name__], start, flags)
    treatments.refuse(cell, "which part of its state is carried memory is unknown")


class _MaskedKerasStack:
    def __init__(self, layers: List[Any]) -> None:
        self._layers = layers
        self.state_size = tuple(layer.state_size for layer in layers)

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> OutputAndState:
        parts = iter(tf.nest.flatten(state))
        new_states = []
        for layer in self._layers:
            own = [next(parts) for _ in tf.nest.flatten(layer.state_size)]
            inputs, new = layer(inputs, tf.nest.pack_sequence_as(layer.state_size, own))
            new_states.append(new)
        return inputs, tf.nest.pack_sequence_as(state, tf.nest.flatten(new_states))


class _MaskedCell:
    def __init__(
        self, cell: Any, treatment: Treatment, start: Callable[[], Draw], flags: Flags
    ) -> None:
        self._cell = cell
        self._treatment = treatment
        self._flags = flags
        self._in_graphs = GraphSequences(start)
        self._eagerly = EagerSequences(start)
        self._latest: Any = None
        self._traces: Dict[tf.DType, Any] = {}
        self.state_size = cell.state_size
        self.output_size = cell.output_size

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> OutputAndState:
        dropping, training = self._flags.dropping, self._flags.keras_training
        has_own_dropout = wrappers.has_own_dropout(self._cell)
        if dropping is False and not has_own_dropout:
            return wrappers.step(self._cell, inputs, state, scope, training)
        state = tf.nest.map_structure(tf.convert_to_tensor, state)
        sequences: Any = self._eagerly if tf.executing_eagerly() else self._in_graphs
        draw = sequences.draw_for(state)
        # Keras renews the masks of its own cells only. It draws them in a step before its loop.
        is_new, self._latest = draw is not self._latest, draw
        if has_own_dropout and is_new and not nesting.current_place().outside_conds().is_loop:
            self._cell.reset_dropout_mask()
            self._cell.reset_recurrent_dropout_mask()

        def drop(tensor: tf.Tensor, of_inputs: bool = False) -> tf.Tensor:
            mask = draw.mask(of_inputs, tf.shape(tensor), tensor.dtype, dropping)
            if mask is None:
                return tf.identity(tensor)
            mask.set_shape(tensor.shape)
            return tensor * mask

        inputs, spoil = _without_nan(tf.convert_to_tensor(inputs))
        inputs = drop(inputs, of_inputs=True)
        step = Step(self._cell, inputs, state, drop, scope, training, self._traces)
        output, new_state = spoil(self._treatment(step))
        sequences.record(draw, state, new_state)
        return output, new_state


def _without_nan(inputs: tf.Tensor) -> Tuple[tf.Tensor, Callable[[OutputAndState], OutputAndState]]:
    """Zero the rows that hold NaN, and return a function that makes their results NaN again.

    `dynamic_rnn` drops the results of padded steps, but its backward pass still multiplies their
    inputs by zero, which would spread a NaN to every weight.
    """
    rank = tf.rank(inputs) if inputs.shape.ndims is None else inputs.shape.ndims
    rows = tf.reduce_any(tf.math.is_nan(inputs), tf.range(1, rank))

    def spoil(step: OutputAndState) -> OutputAndState:
        distinct = {id(tensor): tensor for tensor in tf.nest.flatten(step)}
        spoilt = {at: _fill_rows(rows, float("nan"), tensor) for at, tensor in distinct.items()}
        return tf.nest.map_structure(lambda tensor: spoilt[id(tensor)], step)

    return _fill_rows(rows, 0.0, inputs), spoil


def _fill_rows(rows: tf.Tensor, value: float, tensor: tf.Tensor) -> tf.Tensor:
    filling = tf.fill(tf.shape(tensor), tf.constant(value, tensor.dtype))
    filled = tf.raw_ops.Select(condition=rows, x=filling, y=tensor)  # tf.where logs a deprecation
    filled.set_shape(tensor.shape)
    return filled
