"""Where each kind of cell takes a dropout mask: on what its gates read, never on its memory."""

import functools
import itertools
from typing import Any, Callable, Dict, List, NamedTuple, NoReturn, Optional, Tuple

from tfsafeops._rnn.masks import keyed_mask
from tfsafeops._rnn.sequence_keys import SequenceKeys
from tfsafeops._tf import cells as internals
from tfsafeops._tf import tf, wrappers
from tfsafeops.errors import InvalidArgumentError

Step = Tuple[Any, Any]
Drop = Callable[[tf.Tensor], tf.Tensor]
Advance = Callable[[Any], Step]


class Dropout(NamedTuple):
    rate: Any
    input_rate: Any
    training: Any


def _drop_whole_state(cell: Any, advance: Advance, state: Any, drop: Drop) -> Step:
    return advance(tf.nest.map_structure(drop, state))


def _drop_hidden_part(position: int, cell: Any, advance: Advance, state: Any, drop: Drop) -> Step:
    if tf.is_tensor(state):  # state_is_tuple=False joins c and h
        c, h = tf.split(state, [cell.state_size - cell.output_size, cell.output_size], 1)
        return advance(tf.concat([c, drop(h)], 1))
    parts = tf.nest.flatten(state)
    parts[position] = drop(parts[position])
    return advance(tf.nest.pack_sequence_as(state, parts))


def _drop_all_but_the_carry(cell: Any, advance: Advance, state: Any, drop: Drop) -> Step:
    """Step a cell that ends in `gate * h + rest`, then redo that sum with the unmasked `h`."""
    [h] = tf.nest.flatten(state)
    dropped = drop(h)
    output, new_state = advance(tf.nest.pack_sequence_as(state, [dropped]))
    for carry, rest in _operands(output, "Add", "AddV2"):
        for gate, carried in _operands(carry, "Mul"):
            if carried is dropped:
                new_h = gate * h + rest
                return new_h, tf.nest.pack_sequence_as(new_state, [new_h])
    _refuse(cell, "it does not carry its state as gate * state, as with mixed precision")


def _operands(tensor: tf.Tensor, *op_types: str) -> List[Tuple[tf.Tensor, ...]]:
    """Return the operands of a commutative op in both orders, if `tensor` is such an op's."""
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return list(itertools.permutations(tensor.op.inputs)) if tensor.op.type in op_types else []


_Treatment = Callable[[Any, Advance, Any, Drop], Step]
_C_THEN_H = functools.partial(_drop_hidden_part, 1)
_H_THEN_C = functools.partial(_drop_hidden_part, 0)

# By the name of the stock class that computes the step, so that tf.contrib need not be loaded.
_TENSORFLOW_CELLS: Dict[str, _Treatment] = {
    **dict.fromkeys(["BasicRNNCell", "IndRNNCell"], _drop_whole_state),
    **dict.fromkeys(
        ["GRUCell", "CudnnCompatibleGRUCell", "IndyGRUCell", "UGRNNCell"], _drop_all_but_the_carry
    ),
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
        _C_THEN_H,
    ),
}
_KERAS_CELLS: Dict[str, _Treatment] = {
    "SimpleRNNCell": _drop_whole_state,
    "GRUCell": _drop_all_but_the_carry,
    "LSTMCell": _H_THEN_C,
}


def masked(cell: Any, seed: Optional[int], dropout: Callable[[], Dropout]) -> Any:
    """Return a cell with `cell`'s weights and state in which every layer has masks of its own."""
    owner = next(cls for cls in type(cell).__mro__ if {"call", "__call__"} & set(vars(cls)))
    if internals.is_stock(owner):
        container = wrappers.with_inner_cells(cell, lambda inner: masked(inner, seed, dropout))
        if container is not None:
            return container
        known = _TENSORFLOW_CELLS if hasattr(cell, "zero_state") else _KERAS_CELLS
        if owner.__name__ in known:
            return _MaskedCell(cell, known[owner.__name__], SequenceKeys(seed), dropout)
    _refuse(cell, "which part of its state is carried memory is unknown")


class _MaskedCell:
    def __init__(
        self, cell: Any, treatment: _Treatment, keys: SequenceKeys, dropout: Callable[[], Dropout]
    ) -> None:
        self._cell = cell
        self._treatment = treatment
        self._keys = keys
        self._dropout = dropout
        self.state_size = cell.state_size
        self.output_size = cell.output_size

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> Step:
        rate, input_rate, training = self._dropout()
        if training is False:
            return wrappers.step(self._cell, inputs, state, scope)
        if tf.executing_eagerly():
            raise InvalidArgumentError(
                "RecurrentDropoutWrapper was called eagerly, where nothing shows which steps form "
                "a sequence. Run the whole sequence in one tf.function, or use tso.lstm_layer."
            )
        state = tf.nest.map_structure(tf.convert_to_tensor, state)
        key = self._keys.key_for(state)

        def drop(tensor: tf.Tensor, rate: Any, key: tf.Tensor) -> tf.Tensor:
            if isinstance(rate, float) and rate == 0:
                return tf.identity(tensor)
            mask = keyed_mask(tf.shape(tensor), rate, tensor.dtype, key, training)
            mask.set_shape(tensor.shape)
            return tensor * mask

        inputs, spoil = _without_nan(tf.convert_to_tensor(inputs))
        inputs = drop(inputs, input_rate, key + 1)
        output, new_state = spoil(
            self._treatment(
                self._cell,
                lambda state: wrappers.step(self._cell, inputs, state, scope),
                state,
                lambda tensor: drop(tensor, rate, key),
            )
        )
        self._keys.record(key, new_state)
        return output, new_state


def _without_nan(inputs: tf.Tensor) -> Tuple[tf.Tensor, Callable[[Step], Step]]:
    """Zero the rows that hold NaN, and return a function that makes their results NaN again.

    `dynamic_rnn` drops the results of padded steps, but its backward pass still multiplies their
    inputs by zero, which would spread a NaN to every weight.
    """
    rank = tf.rank(inputs) if inputs.shape.ndims is None else inputs.shape.ndims
    rows = tf.reduce_any(tf.math.is_nan(inputs), tf.range(1, rank))

    def spoil(step: Step) -> Step:
        distinct = {id(tensor): tensor for tensor in tf.nest.flatten(step)}
        spoilt = {at: _fill_rows(rows, float("nan"), tensor) for at, tensor in distinct.items()}
        return tf.nest.map_structure(lambda tensor: spoilt[id(tensor)], step)

    return _fill_rows(rows, 0.0, inputs), spoil


def _fill_rows(rows: tf.Tensor, value: float, tensor: tf.Tensor) -> tf.Tensor:
    filling = tf.fill(tf.shape(tensor), tf.constant(value, tensor.dtype))
    filled = tf.raw_ops.Select(condition=rows, x=filling, y=tensor)  # tf.where logs a deprecation
    filled.set_shape(tensor.shape)
    return filled


def _refuse(cell: Any, cause: str) -> NoReturn:
    raise InvalidArgumentError(
        f"RecurrentDropoutWrapper cannot treat {type(cell).__name__}: {cause}, and a mask there "
        "would make the state grow without bound. Wrap a stock LSTM, GRU, basic RNN or ConvLSTM "
        "cell directly, and put any other wrapper around that."
    )
