"""Recurrent dropout for code that needs a cell."""

import weakref
from typing import Any, Dict, MutableMapping, NamedTuple, Optional, Tuple

from tfsafeops._cells import wrapper_config
from tfsafeops._cells.deep_copies import deep_copy
from tfsafeops._cells.holdings import check_is_cell
from tfsafeops._cells.masked_cells import Flags, masked
from tfsafeops._cells.masks import checked_rate, checked_seed, checked_training, draw_key
from tfsafeops._cells.sequence_keys import Draw
from tfsafeops._cells.treatments import OutputAndState
from tfsafeops._cells.wrapper_config import FOLLOW_KERAS
from tfsafeops._tf import cells as internals
from tfsafeops._tf import tf
from tfsafeops._tf.keras import KERAS_USABLE, serializable
from tfsafeops._tf.tensors import backing_variable
from tfsafeops._tf.wrapper_base import TransparentWrapper
from tfsafeops.errors import InvalidArgumentError

# Kept outside the wrappers, so that a copy of one starts with no sequences of its own.
_MASKED_CELLS: MutableMapping[Any, Tuple[Any, Flags]] = weakref.WeakKeyDictionary()


@serializable
class RecurrentDropoutWrapper(TransparentWrapper):
    """Dropout with one mask for each sequence, fixed over time and new in each run.

    The mask scales what the gates read from the last step, and never the carried memory. The
    wrapper keeps `cell`'s state structure, variable names and checkpoint keys.

    Args:
        cell: An LSTM, GRU, basic RNN or ConvLSTM cell. It may be a stack, or lie in a stock
            Dropout, Residual or Device wrapper. Each layer then gets masks of its own.
        rate: The fraction of the recurrent units to drop, as a number or a scalar tensor.
        training: A bool or a scalar tensor. Nothing is dropped while it is false. In a Keras
            `RNN` layer, leave it out to drop in `fit` and not in `predict`.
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
        training: Any = FOLLOW_KERAS,
        input_rate: Any = 0.0,
        seed: Optional[int] = None,
    ) -> None:
        check_is_cell(cell)
        settings = DropoutArguments(rate, input_rate, training, seed)
        masked(cell, settings.draw, Flags())  # refuses an unknown cell now, not in the loop
        super().__init__(cell)
        self._settings = settings

    def _step(self, inputs: Any, state: Any, scope: Any, keras_training: Any) -> OutputAndState:
        if self not in _MASKED_CELLS:
            flags = Flags()
            _MASKED_CELLS[self] = masked(self.cell, self._settings.draw, flags), flags
        cell, flags = _MASKED_CELLS[self]
        flags.dropping = self._settings.dropping(keras_training)
        flags.keras_training = keras_training
        return cell(inputs, state, scope)

    if KERAS_USABLE:  # Keras 3 copies a layer through its config

        def __deepcopy__(self, memo: Dict[int, Any]) -> Any:
            return deep_copy(super().__deepcopy__, self, memo)

    def get_config(self) -> Dict[str, Any]:
        return wrapper_config.to_config(self.cell, self._settings.arguments())

    @classmethod
    def from_config(
        cls, config: Dict[str, Any], custom_objects: Optional[Dict[str, Any]] = None
    ) -> "RecurrentDropoutWrapper":
        return cls(**wrapper_config.to_arguments(config, custom_objects))


def arguments_of(wrapper: RecurrentDropoutWrapper) -> "DropoutArguments":
    return wrapper._settings


class Dropout(NamedTuple):
    rate: Any
    input_rate: Any
    training: Any


class DropoutArguments:
    """The checked arguments. A variable stays one, so that each run reads its current value."""

    __slots__ = ("_values", "seed")

    def __init__(self, rate: Any, input_rate: Any, training: Any, seed: Any) -> None:
        given = Dropout(*map(backing_variable, (rate, input_rate, training)))
        self._values = Dropout(
            *(
                value if internals.is_variable(value) else checked
                for value, checked in zip(given, map(_checked, given._fields, given))
            )
        )
        self.seed = checked_seed(seed)

    def __deepcopy__(self, memo: Dict[int, Any]) -> "DropoutArguments":
        return self  # a copy of the wrapper obeys the same flag

    def arguments(self) -> Dict[str, Any]:
        return {**self._values._asdict(), "seed": self.seed}

    def draw(self) -> Draw:
        return Draw(draw_key(self.seed), self._read("rate"), self._read("input_rate"))

    def dropping(self, keras_training: Any) -> Any:
        if not isinstance(self._values.training, str):
            return self._read("training")
        if keras_training is None:
            raise InvalidArgumentError(
                "RecurrentDropoutWrapper has no `training` argument, and no Keras layer told it "
                "whether this is training. Construct it with training=True, False or a tensor."
            )
        return checked_training(keras_training)

    def _read(self, name: str) -> Any:
        value = getattr(self._values, name)
        return _checked(name, value) if internals.is_variable(value) else value


def _checked(name: str, value: Any) -> Any:
    if name == "training":
        follows = isinstance(value, str) and value == FOLLOW_KERAS
        return FOLLOW_KERAS if follows else checked_training(value)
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
