"""TensorFlow 1's cells over whole sequences: each layer of a stack is one fused recurrence.

A layer reads only earlier steps of itself and of the layer below, so it can run to the end before
the next one starts. A state is a flat list here.
"""

import functools
import math
from typing import Any, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from tfsafeops._cells.dropout_wrapper import DropoutArguments, RecurrentDropoutWrapper, arguments_of
from tfsafeops._layers import notes
from tfsafeops._layers.base import cast_to
from tfsafeops._recurrence.activations import simplest
from tfsafeops._recurrence.equations import GRU_CELL, LSTM_CELL, RESET_AFTER_GRU_CELL, Equations
from tfsafeops._recurrence.operands import Extras, Operands, RecurrenceSpec
from tfsafeops._recurrence.sequence import run_recurrence
from tfsafeops._tf import stock_cells, tf
from tfsafeops._tf.stock_cells import inner_cells, state_widths
from tfsafeops._tf.wrapper_base import keras_training
from tfsafeops.errors import InvalidArgumentError

Parts = List[Any]  # of a state, or of its masks for each step, where None is no mask
Outcome = Tuple[tf.Tensor, Parts]  # the outputs and the last state


def _known_class(cell: Any) -> Optional[type]:
    is_ours = isinstance(cell, RecurrentDropoutWrapper)
    return RecurrentDropoutWrapper if is_ours else stock_cells.known_class(cell)


def _kind(cell: Any) -> Optional[str]:
    return getattr(_known_class(cell), "__name__", None)


def cells_in(cell: Any) -> Iterator[Any]:
    """Yield `cell`, and all that it stacks or wraps if it is a container that is known."""
    yield cell
    if _kind(cell) in (*stock_cells.CONTAINERS, "RecurrentDropoutWrapper"):
        for inner in inner_cells(cell):
            yield from cells_in(inner)


def obstacle(outer: Any) -> Optional[str]:
    """Say why the fused recurrence cannot stand for the steps of `outer`, if it cannot."""
    for cell in cells_in(outer):
        name, known = type(cell).__name__, _known_class(cell)
        if known is None:
            return f"{name} is not one of the LSTM and GRU cells and wrappers of tf.nn.rnn_cell"
        changed = stock_cells.changed_member(cell, known)
        if changed is not None:
            return f"{name} has a {changed} of its own, and may take another step than its base"
        setting = stock_cells.unsupported_setting(cell)
        if setting is not None:
            return f"{name} has {setting}"
    return None


class CellRun(NamedTuple):
    """What the layers of one call share."""

    steps: Any
    batch: Any
    present: Optional[tf.Tensor]
    time_major: bool
    compiled: Optional[bool]
    dropout: Optional[DropoutArguments] = None  # of a `RecurrentDropoutWrapper` further out

    def over(self, cell: Any, inputs: tf.Tensor, state: Parts, masks: Parts) -> Outcome:
        """Run `cell`. `masks` scale the state that each step hands on. Padding gives zeros."""
        kind = _kind(cell)
        if kind in stock_cells.LSTMS:
            return self._lstm(cell, inputs, state, masks)
        if kind in stock_cells.GRUS:
            return self._gru(cell, inputs, state, masks)
        if kind == "MultiRNNCell":
            return self._stack(inner_cells(cell), inputs, state, masks)
        if kind == "DropoutWrapper":
            return self._dropout_wrapper(cell, inputs, state, masks)
        if kind == "ResidualWrapper":
            return self._residual_wrapper(cell, inputs, state, masks)
        if kind == "DeviceWrapper":
            with tf.device(stock_cells.device_of(cell)):
                return self.over(cell.cell, inputs, state, masks)
        return self._replace(dropout=arguments_of(cell)).over(cell.cell, inputs, state, masks)

    def _stack(self, cells: List[Any], inputs: tf.Tensor, state: Parts, masks: Parts) -> Outcome:
        widths = [width for cell in cells for width in state_widths(cell)]
        parts, masks = _apart(state, widths), _apart(masks, widths)
        last: Parts = []
        for at, cell in enumerate(cells):
            own = slice(len(last), len(last) + len(state_widths(cell)))
            with tf.name_scope(f"cell_{at}"):
                inputs, new = self.over(cell, inputs, parts[own], masks[own])
            last += new
        return inputs, _like(state, last)

    def _dropout_wrapper(self, cell: Any, inputs: tf.Tensor, state: Parts, masks: Parts) -> Outcome:
        if stock_cells.drops(cell, "state"):
            before = [
                self._ones(width, inputs.dtype) if mask is None else mask
                for mask, width in zip(masks, state_widths(cell))
            ]
            after = stock_cells.dropped(cell, "state", stock_cells.packed_state(cell, before))
            triples = zip(masks, before, tf.nest.flatten(after))
            masks = [mask if new is old else new for mask, old, new in triples]
        inputs = stock_cells.dropped(cell, "input", inputs)
        outputs, state = self.over(cell.cell, inputs, state, masks)
        return stock_cells.dropped(cell, "output", outputs), state

    def _residual_wrapper(
        self, cell: Any, inputs: tf.Tensor, state: Parts, masks: Parts
    ) -> Outcome:
        outputs, state = self.over(cell.cell, inputs, state, masks)
        inputs.shape.assert_is_compatible_with(outputs.shape)
        if self.present is not None:
            zero = tf.zeros([], inputs.dtype)
            inputs = tf.where_v2(tf.expand_dims(self.present, 2), inputs, zero)
        return inputs + outputs, state

    def _lstm(self, cell: Any, inputs: tf.Tensor, state: Parts, masks: Parts) -> Outcome:
        stock = stock_cells.lstm_of(cell, int(inputs.shape[2]), inputs.dtype)
        read = functools.partial(cast_to, inputs.dtype)
        kernel = tf.concat(_forget_gate_second(tf.split(read(stock.kernel), 4, 1)), 1)
        widths = [int(kernel.shape[1]) // 4, int(cell.output_size)]
        (c, h), (c_masks, h_masks) = _apart(state, widths), _apart(masks, widths)

        is_normed = bool(stock.gains)
        shifts = list(map(read, stock.shifts)) if is_normed else tf.split(read(stock.bias), 4)
        is_number = not tf.is_tensor(stock.forget_bias)
        shifts[2] += float(stock.forget_bias) if is_number else read(stock.forget_bias)
        shift = tf.concat(_forget_gate_second(shifts), 0)
        extras = Extras(
            projection=None if stock.projection is None else read(stock.projection),
            peepholes=tf.concat(list(map(read, stock.peepholes)), 0) if stock.peepholes else None,
            cell_clip=stock.cell_clip,
            projection_clip=stock.projection_clip,
            gains=tf.concat(_forget_gate_second(map(read, stock.gains)), 0) if is_normed else None,
            shifts=shift if is_normed else None,
            candidate_masks=stock_cells.candidate_masks(
                cell, lambda: self._ones(widths[0], inputs.dtype)
            ),
            h_masks=h_masks,
            c_masks=c_masks,
        )
        forget_bias = float(stock.forget_bias) if is_number else math.nan
        _note(cell, stock.kernel, forget_bias, stock.cell_clip, stock.projection_clip)
        bias = None if is_normed else shift
        outputs, h, c = self._recur(cell, LSTM_CELL, inputs, [h, c], kernel, [bias, None], extras)
        return outputs, _like(state, [c, h])

    def _gru(self, cell: Any, inputs: tf.Tensor, state: Parts, masks: Parts) -> Outcome:
        def update_gate_first(gates: Any, candidate: Any) -> tf.Tensor:
            gates, candidate = cast_to(inputs.dtype, gates), cast_to(inputs.dtype, candidate)
            axis = gates.shape.rank - 1
            reset, update = tf.split(gates, 2, axis)
            return tf.concat([update, reset, candidate], axis)

        stock = stock_cells.gru_of(cell)
        kernel = update_gate_first(stock.gate_kernel, stock.candidate_kernel)
        equations, biases = (
            GRU_CELL,
            [update_gate_first(stock.gate_bias, stock.candidate_bias), None],
        )
        if stock.recurrent_bias is not None:
            zeros = tf.zeros([2 * int(cell.output_size)], inputs.dtype)
            equations, biases[1] = RESET_AFTER_GRU_CELL, tf.concat([zeros, stock.recurrent_bias], 0)
        _note(cell, stock.gate_kernel)
        extras = Extras(h_masks=masks[0])
        outputs, h = self._recur(cell, equations, inputs, state, kernel, biases, extras)
        return outputs, [h]

    def _recur(
        self,
        cell: Any,
        equations: Equations,
        inputs: tf.Tensor,
        state: Parts,
        kernel: tf.Tensor,
        biases: Parts,
        extras: Extras,
    ) -> Sequence[tf.Tensor]:
        """`kernel` has the inputs' rows and the state's, and Keras' order of the gates."""
        rows = [int(inputs.shape[2]), int(cell.output_size)]
        if sum(rows) != int(kernel.shape[0]):
            raise InvalidArgumentError(
                f"This {type(cell).__name__} was built for {int(kernel.shape[0]) - rows[1]} "
                f"features, but now gets {rows[0]}. Use a cell for each layer, as "
                "tso.multi_rnn_cell does."
            )
        (of_inputs, of_state), (bias, recurrent_bias) = tf.split(kernel, rows), biases
        input_masks, recurrent_masks = self._sequence_masks(rows, inputs.dtype)
        operands = Operands(
            *(inputs, state, of_inputs, of_state, bias, recurrent_bias),
            input_masks=input_masks,
            recurrent_masks=recurrent_masks,
            present=self.present,
            extras=extras,
        )
        activation = simplest(stock_cells.activation_of(cell))
        spec = RecurrenceSpec(equations, activation, tf.sigmoid, True, self.time_major)
        return run_recurrence(
            operands, spec, zero_output_for_mask=True, compiled=self.compiled, stop_early=True
        )

    def _sequence_masks(self, widths: List[int], dtype: tf.DType) -> Parts:
        """Return the masks on the inputs and on the state that the wrapper's steps would draw."""
        dropping = self.dropout is not None and self.dropout.dropping(keras_training())
        if self.dropout is None or dropping is False:
            return [None, None]
        draw = self.dropout.draw()
        pairs = zip((True, False), widths)
        return [draw.mask(of_inputs, [self.batch, 1, n], dtype, dropping) for of_inputs, n in pairs]

    def _ones(self, width: int, dtype: tf.DType) -> tf.Tensor:
        return tf.ones([self.steps, self.batch, width], dtype)


def _note(cell: Any, kernel: Any, *lstm_settings: Any) -> None:
    if not tf.executing_eagerly():
        activation = notes.name_of(stock_cells.activation_of(cell))
        notes.leave(kernel, notes.Behaviour(activation, "sigmoid", *lstm_settings))


def _forget_gate_second(parts: Any) -> Parts:
    first, candidate, forget, *others = parts
    return [first, forget, candidate, *others]


def _apart(parts: Parts, widths: List[int]) -> Parts:
    """Return a part for each width. `state_is_tuple=False` has joined them."""
    if len(parts) == len(widths):
        return parts
    [joined] = parts
    return [None] * len(widths) if joined is None else tf.split(joined, widths, -1)


def _like(state: Parts, parts: Parts) -> Parts:
    """Undo `_apart`."""
    return parts if len(parts) == len(state) else [tf.concat(parts, 1)]
