"""Recurrent dropout for code that needs an `RNNCell`."""

import weakref
from typing import Any, MutableMapping, Optional

from tfsafeops._rnn.holdings import check_is_cell
from tfsafeops._rnn.masked_cells import Dropout, Step, masked
from tfsafeops._rnn.masks import checked_rate, checked_seed, checked_training
from tfsafeops._tf import cells as internals
from tfsafeops._tf import tf
from tfsafeops._tf.wrappers import TransparentWrapper
from tfsafeops.errors import InvalidArgumentError

# Kept outside the wrappers, so that a copy of one starts with no sequences of its own.
_MASKED_CELLS: MutableMapping[Any, Any] = weakref.WeakKeyDictionary()


class RecurrentDropoutWrapper(TransparentWrapper):
    """Dropout with one mask for each sequence, fixed over time and new in each run.

    The mask scales what the gates read from the last step, and never the carried memory. The
    wrapper keeps `cell`'s state structure, variable names and checkpoint keys.

    Args:
        cell: An LSTM, GRU, basic RNN or ConvLSTM cell. It may be a stack, or lie in a stock
            Dropout, Residual or Device wrapper. Each layer then gets masks of its own.
        rate: The fraction of the recurrent units to drop, as a number or a scalar tensor.
        training: A bool or a scalar tensor. Nothing is dropped while it is false.
        input_rate: The fraction of each layer's inputs to drop.
        seed: Makes the masks repeatable, as the graph's seed alone does too.

    Raises:
        InvalidArgumentError: An argument is out of range, or `cell` is of an unknown kind.
    """

    def __init__(
        self,
        cell: Any,
        rate: Any,
        *,
        training: Any,
        input_rate: Any = 0.0,
        seed: Optional[int] = None,
    ) -> None:
        check_is_cell(cell)
        settings = _Settings(rate, input_rate, training, seed)
        masked(cell, settings.seed, settings.read)  # refuses an unknown cell now, not in the loop
        super().__init__(cell)
        self._settings = settings

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> Step:
        if self not in _MASKED_CELLS:
            _MASKED_CELLS[self] = masked(self.cell, self._settings.seed, self._settings.read)
        return _MASKED_CELLS[self](inputs, state, scope)

    def call(self, inputs: Any, state: Any) -> Step:
        """The method through which `tf.keras.layers.RNN` steps a cell."""
        return self(inputs, state)


class _Settings:
    """The checked arguments. A variable stays one, so that each graph reads its current value."""

    __slots__ = ("_values", "seed")

    def __init__(self, rate: Any, input_rate: Any, training: Any, seed: Any) -> None:
        given = Dropout(rate, input_rate, training)
        self._values = Dropout(
            *(
                value if internals.is_variable(value) else checked
                for value, checked in zip(given, map(_checked, given._fields, given))
            )
        )
        self.seed = checked_seed(seed)

    def read(self) -> Dropout:
        return Dropout(
            *(
                _checked(name, value) if internals.is_variable(value) else value
                for name, value in self._values._asdict().items()
            )
        )


def _checked(name: str, value: Any) -> Any:
    if name == "training":
        return checked_training(value)
    if not tf.is_tensor(value):
        return checked_rate(name, value)
    rate = tf.convert_to_tensor(value)
    if not (rate.dtype.is_floating and rate.shape.is_compatible_with([])):
        raise InvalidArgumentError(
            f"{name}={value!r} is not a scalar float tensor. Pass the fraction of units to drop."
        )
    if not hasattr(rate, "op") or rate.op.type == "Const":
        return checked_rate(name, float(tf.get_static_value(rate)))
    problem = f"RecurrentDropoutWrapper's {name} is not in [0, 1):"
    check = tf.raw_ops.Assert(condition=(rate >= 0) & (rate < 1), data=[problem, rate])
    with tf.control_dependencies([check]):
        return tf.identity(rate)
