"""Steps of stock cells in which the gates read a masked state, and the memory stays whole."""

import functools
import itertools
from typing import Any, Callable, Dict, List, NamedTuple, NoReturn, Tuple

from tfsafeops._tf import stock_cells, tensors, tf, wrappers
from tfsafeops.errors import InvalidArgumentError

OutputAndState = Tuple[Any, Any]


class Step(NamedTuple):
    """A step that `cell` is to take, with `drop` on what its gates read of `state`."""

    cell: Any
    inputs: tf.Tensor
    state: Any
    drop: Callable[[tf.Tensor], tf.Tensor]
    scope: Any
    training: Any
    traces: Dict[tf.DType, Any]  # kept from one eager step to the next

    def from_state(self, state: Any) -> OutputAndState:
        """Take the cell's own step."""
        return wrappers.step(self.cell, self.inputs, state, self.scope, self.training)

    def ending_in(self, h: tf.Tensor) -> OutputAndState:
        return h, tf.nest.pack_sequence_as(self.state, [h])


Treatment = Callable[[Step], OutputAndState]


def whole_state(step: Step) -> OutputAndState:
    return step.from_state(tf.nest.map_structure(step.drop, step.state))


def lstm(step: Step) -> OutputAndState:
    cell, state = step.cell, step.state
    if tf.is_tensor(state):  # state_is_tuple=False joins c and h
        c, h = tf.split(state, [cell.state_size - cell.output_size, cell.output_size], 1)
        return step.from_state(tf.concat([c, step.drop(h)], 1))
    parts, hidden = tf.nest.flatten(state), int(hasattr(cell, "zero_state"))  # Keras has h first
    parts[hidden] = step.drop(parts[hidden])
    return step.from_state(tf.nest.pack_sequence_as(state, parts))


def gated_carry(step: Step) -> OutputAndState:
    """For a cell that ends in `gate * h + rest`. Redoes that sum with the unmasked `h`."""
    cell, [h] = step.cell, tf.nest.flatten(step.state)
    dropped = step.drop(h)
    if not tf.executing_eagerly():
        return step.ending_in(_redone(cell, step.from_state(dropped)[0], h, dropped))
    if not cell.built:
        step.from_state(h)
    if h.dtype not in step.traces:  # eager tensors do not show their ops
        step.traces[h.dtype] = tf.function(
            lambda inputs, h, dropped: _redone(cell, cell.call(inputs, dropped)[0], h, dropped),
            [tf.TensorSpec([None, each.shape[1]], h.dtype) for each in (step.inputs, h, h)],
            autograph=False,
        )
    return step.ending_in(step.traces[h.dtype](step.inputs, h, dropped))


def _redone(cell: Any, output: tf.Tensor, h: tf.Tensor, dropped: tf.Tensor) -> tf.Tensor:
    for carry, rest in _operands(output, "Add", "AddV2"):
        for gate, carried in _operands(carry, "Mul"):
            if carried is dropped:
                return gate * h + rest
    refuse(cell, "it does not carry its state as gate * state")


def _operands(tensor: tf.Tensor, *op_types: str) -> List[Tuple[tf.Tensor, ...]]:
    """Return the operands of a commutative op in both orders, if `tensor` is such an op's."""
    op = tensors.behind_identities(tensor).op
    return list(itertools.permutations(op.inputs)) if op.type in op_types else []


def _own_gru(gates: Callable[[Step, tf.Tensor], Tuple[Any, Any]], step: Step) -> OutputAndState:
    """Form the new state from the update gate and the candidate that `gates` gives."""
    [h] = tf.nest.flatten(step.state)
    dropped = step.drop(h)
    if not step.cell.built:
        step.from_state(step.state)  # only to make its weights
    with tf.name_scope(step.cell.name):
        update, candidate = gates(step, dropped)
        return step.ending_in(update * h + (1 - update) * candidate)


def _gates_of_a_block(step: Step, dropped: tf.Tensor) -> Tuple[Any, Any]:
    """Use plain ops, since the fused op's gradient ignores every output but the new state."""

    def affine(recurrent: tf.Tensor, kernel: Any, bias: Any) -> tf.Tensor:
        return tf.nn.bias_add(tf.matmul(tf.concat([step.inputs, recurrent], 1), kernel), bias)

    weights = stock_cells.gru_of(step.cell)
    reset, update = tf.split(tf.sigmoid(affine(dropped, *weights[:2])), 2, 1)
    return update, tf.tanh(affine(reset * dropped, *weights[2:4]))


def _gates_of_keras(step: Step, dropped: tf.Tensor) -> Tuple[Any, Any]:
    """Take them from the cell's own calls of its activations."""
    watched = _WatchedActivations(step.cell)
    type(step.cell).call(watched, step.inputs, [dropped], training=step.training)
    (update, _), [candidate] = watched.gates, watched.candidates
    return update, candidate


block_gru = functools.partial(_own_gru, _gates_of_a_block)
keras_gru = functools.partial(_own_gru, _gates_of_keras)


class _WatchedActivations:
    def __init__(self, cell: Any) -> None:
        self._cell = cell
        self.gates: List[tf.Tensor] = []
        self.candidates: List[tf.Tensor] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cell, name)

    def recurrent_activation(self, x: tf.Tensor) -> tf.Tensor:
        self.gates.append(self._cell.recurrent_activation(x))
        return self.gates[-1]

    def activation(self, x: tf.Tensor) -> tf.Tensor:
        self.candidates.append(self._cell.activation(x))
        return self.candidates[-1]


def refuse(cell: Any, cause: str) -> NoReturn:
    raise InvalidArgumentError(
        f"RecurrentDropoutWrapper cannot treat {type(cell).__name__}: {cause}, and a mask there "
        "would make the state grow without bound. Wrap a stock LSTM, GRU, basic RNN or ConvLSTM "
        "cell directly, and put any other wrapper around that."
    )
