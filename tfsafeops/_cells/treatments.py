"""Steps of stock cells in which the gates read a masked state, and the memory stays whole."""

import itertools
from typing import Any, Callable, Dict, List, NoReturn, Tuple

from tfsafeops._tf import stock_cells, tensors, tf, wrappers
from tfsafeops.errors import InvalidArgumentError

OutputAndState = Tuple[Any, Any]
Drop = Callable[[tf.Tensor], tf.Tensor]


class Treatment:
    def __init__(self, cell: Any) -> None:
        self.cell = cell

    def step(
        self, inputs: tf.Tensor, state: Any, drop: Drop, scope: Any, training: Any
    ) -> OutputAndState:
        raise NotImplementedError


class WholeState(Treatment):
    def step(
        self, inputs: tf.Tensor, state: Any, drop: Drop, scope: Any, training: Any
    ) -> OutputAndState:
        return wrappers.step(self.cell, inputs, tf.nest.map_structure(drop, state), scope, training)


class TensorFlowLSTM(Treatment):
    hidden_position = 1

    def step(
        self, inputs: tf.Tensor, state: Any, drop: Drop, scope: Any, training: Any
    ) -> OutputAndState:
        cell = self.cell
        if tf.is_tensor(state):  # state_is_tuple=False joins c and h
            c, h = tf.split(state, [cell.state_size - cell.output_size, cell.output_size], 1)
            return wrappers.step(cell, inputs, tf.concat([c, drop(h)], 1), scope, training)
        parts = tf.nest.flatten(state)
        parts[self.hidden_position] = drop(parts[self.hidden_position])
        return wrappers.step(cell, inputs, tf.nest.pack_sequence_as(state, parts), scope, training)


class KerasLSTM(TensorFlowLSTM):
    hidden_position = 0


class GatedCarry(Treatment):
    """For a cell that ends in `gate * h + rest`. Redoes that sum with the unmasked `h`."""

    def __init__(self, cell: Any) -> None:
        super().__init__(cell)
        self._traced: Dict[tf.DType, Any] = {}

    def step(
        self, inputs: tf.Tensor, state: Any, drop: Drop, scope: Any, training: Any
    ) -> OutputAndState:
        def advance(inputs: tf.Tensor, h: tf.Tensor) -> OutputAndState:
            return wrappers.step(self.cell, inputs, h, scope, training)

        [h] = tf.nest.flatten(state)
        if tf.executing_eagerly():  # where tensors do not show their ops
            if not self.cell.built:
                advance(inputs, h)
            new_h = self._traced_step(inputs, h)(inputs, h, drop(h))
        else:
            new_h = self._redone(advance, inputs, h, drop(h))
        return new_h, tf.nest.pack_sequence_as(state, [new_h])

    def _traced_step(self, inputs: tf.Tensor, h: tf.Tensor) -> Any:
        if h.dtype not in self._traced:
            self._traced[h.dtype] = tf.function(
                lambda *tensors: self._redone(self.cell.call, *tensors),
                [tf.TensorSpec([None, each.shape[1]], h.dtype) for each in (inputs, h, h)],
                autograph=False,
            )
        return self._traced[h.dtype]

    def _redone(
        self, advance: Callable[..., OutputAndState], inputs: Any, h: Any, dropped: Any
    ) -> tf.Tensor:
        output, _ = advance(inputs, dropped)
        for carry, rest in _operands(output, "Add", "AddV2"):
            for gate, carried in _operands(carry, "Mul"):
                if carried is dropped:
                    return gate * h + rest
        refuse(self.cell, "it does not carry its state as gate * state")


def _operands(tensor: tf.Tensor, *op_types: str) -> List[Tuple[tf.Tensor, ...]]:
    """Return the operands of a commutative op in both orders, if `tensor` is such an op's."""
    op = tensors.behind_identities(tensor).op
    return list(itertools.permutations(op.inputs)) if op.type in op_types else []


class _OwnGRU(Treatment):
    """Forms the new state itself. The cell takes a step of its own only to make its weights."""

    def step(
        self, inputs: tf.Tensor, state: Any, drop: Drop, scope: Any, training: Any
    ) -> OutputAndState:
        [h] = tf.nest.flatten(state)
        dropped = drop(h)
        if not self.cell.built:
            wrappers.step(self.cell, inputs, state, scope, training)
        with tf.name_scope(self.cell.name):
            update, candidate = self.update_and_candidate(inputs, dropped, training)
            new_h = update * h + (1 - update) * candidate
        return new_h, tf.nest.pack_sequence_as(state, [new_h])

    def update_and_candidate(self, inputs: Any, dropped: Any, training: Any) -> Tuple[Any, Any]:
        raise NotImplementedError


class BlockGRU(_OwnGRU):
    """Uses plain ops, since the fused op's gradient ignores every output but the new state."""

    def update_and_candidate(self, inputs: Any, dropped: Any, training: Any) -> Tuple[Any, Any]:
        def affine(recurrent: tf.Tensor, kernel: Any, bias: Any) -> tf.Tensor:
            return tf.nn.bias_add(tf.matmul(tf.concat([inputs, recurrent], 1), kernel), bias)

        weights = stock_cells.gru_of(self.cell)
        reset, update = tf.split(tf.sigmoid(affine(dropped, *weights[:2])), 2, 1)
        return update, tf.tanh(affine(reset * dropped, *weights[2:4]))


class KerasGRU(_OwnGRU):
    """Takes the update gate and the candidate from the cell's own calls of its activations."""

    def update_and_candidate(self, inputs: Any, dropped: Any, training: Any) -> Tuple[Any, Any]:
        watched = _WatchedActivations(self.cell)
        type(self.cell).call(watched, inputs, [dropped], training=training)
        (update, _), [candidate] = watched.gates, watched.candidates
        return update, candidate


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
