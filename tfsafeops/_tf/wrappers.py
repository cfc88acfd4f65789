"""Stacks and wrappers, around TensorFlow's cells and Keras' alike."""

import contextlib
import logging
import threading
import types
from typing import Any, Callable, Iterator, Optional, Sequence, Tuple

from tfsafeops._tf import tf
from tfsafeops._tf.cells import is_stock, unwrapped
from tfsafeops._tf.keras import KERAS_USABLE

SHARED_MARK = "_tfsafeops_shared_weights"  # tells the audit that a stack's tie is meant
TRANSPARENT_MARK = "_has_the_state_of_its_cell"


def step(cell: Any, inputs: Any, state: Any, scope: Any, training: Any) -> Tuple[Any, Any]:
    """Call a TensorFlow or Keras cell, and return a new state with the structure of `state`."""
    if hasattr(cell, "zero_state"):
        return cell(inputs, state) if scope is None else cell(inputs, state, scope=scope)
    options = {} if training is None else {"training": training}
    output, new_state = cell(inputs, tf.nest.flatten(state), **options)
    return output, tf.nest.pack_sequence_as(state, tf.nest.flatten(new_state))


def has_own_dropout(cell: Any) -> bool:
    return hasattr(cell, "reset_dropout_mask") and bool(cell.dropout or cell.recurrent_dropout)


def with_inner_cells(cell: Any, replace: Callable[[Any], Any]) -> Optional[Any]:
    """Copy a stock stack or wrapper that has no weights of its own, with each cell replaced."""
    if not KERAS_USABLE:
        return None
    stock = tf.nn.rnn_cell
    if isinstance(cell, stock.MultiRNNCell):
        replaced = {"_cells": [replace(inner) for inner in cell._cells]}
    elif isinstance(cell, (stock.DropoutWrapper, stock.ResidualWrapper, stock.DeviceWrapper)):
        replaced = {"cell": replace(cell.cell)}
    else:
        return None
    twin = object.__new__(type(cell))
    vars(twin).update(vars(cell), **replaced)
    return twin


def stock_stack(cells: Sequence[Any], state_is_tuple: bool, tied_on_purpose: bool) -> Any:
    with _without_deprecation_notices():
        stack = tf.nn.rnn_cell.MultiRNNCell(list(cells), state_is_tuple=state_is_tuple)
    if state_is_tuple and any(_keras_core(cell) is not None for cell in cells):
        # The stock method calls zero_state on each layer, which Keras cells do not have.
        stack.zero_state = types.MethodType(_stack_zero_state, stack)
    if tied_on_purpose:
        stack.call = types.MethodType(_marked_call, stack)
    return stack


def _marked_call(stack: Any, inputs: Any, state: Any) -> Any:
    with tf.get_default_graph()._attr_scope({SHARED_MARK: tf.AttrValue(b=True)}):
        return type(stack).call(stack, inputs, state)


def is_marked_call(method: Any) -> bool:
    """Whether `method` is the stock step of a stack that is tied on purpose."""
    return getattr(method, "__func__", None) is _marked_call


def _keras_core(cell: Any) -> Optional[Any]:
    """Return the Keras cell that `cell` is or wraps, if there is one."""
    while hasattr(cell, "cell") and (is_stock(type(cell)) or hasattr(cell, TRANSPARENT_MARK)):
        cell = cell.cell
    return None if hasattr(cell, "zero_state") else cell


def zero_state_as_sized(cell: Any, batch_size: Any, dtype: tf.DType) -> Any:
    """Return a TensorFlow or Keras cell's initial state, in the structure of its `state_size`."""
    state = _zero_state(cell, batch_size, dtype)
    is_listed = _keras_core(cell) is not None and not tf.nest.is_nested(cell.state_size)
    return state[0] if is_listed else state


def _stack_zero_state(stack: Any, batch_size: Any, dtype: tf.DType) -> Any:
    return tuple(_zero_state(cell, batch_size, dtype) for cell in stack._cells)


def _zero_state(cell: Any, batch_size: Any, dtype: tf.DType) -> Any:
    """Return the initial state of a TensorFlow or Keras cell, in the form that it takes."""
    core = _keras_core(cell)
    if core is None:
        return cell.zero_state(batch_size, dtype)
    if hasattr(core, "get_initial_state"):
        state = core.get_initial_state(batch_size=batch_size, dtype=dtype)
    else:
        state = tf.nest.map_structure(
            lambda size: tf.zeros([batch_size, *tf.TensorShape(size).as_list()], dtype),
            unwrapped(core.state_size),
        )
    # Keras cells take and return a list, even of one tensor.
    return [state] if tf.is_tensor(state) else state


@contextlib.contextmanager
def _without_deprecation_notices() -> Iterator[None]:
    thread = threading.get_ident()

    def wanted(record: logging.LogRecord) -> bool:
        return record.thread != thread or "deprecated" not in record.getMessage()

    logger = tf.get_logger()
    logger.addFilter(wanted)
    try:
        yield
    finally:
        logger.removeFilter(wanted)
