"""The base of a wrapper that has its cell's sizes, state and weights, in the Keras in use."""

import contextlib
import sys
from typing import Any, Tuple

from tfsafeops._tf import VERSION, tf
from tfsafeops._tf.autograph import without_autograph
from tfsafeops._tf.keras import KERAS_3, RNNCell, keras
from tfsafeops._tf.variables import is_eager_outside
from tfsafeops._tf.wrappers import zero_state_as_sized


def _of_the_cell(name: str) -> property:
    return property(lambda wrapper: getattr(wrapper.cell, name))


class _Wrapper:
    cell: Any
    state_size = _of_the_cell("state_size")
    output_size = _of_the_cell("output_size")
    _has_the_state_of_its_cell = True

    def _step(self, inputs: Any, state: Any, scope: Any, keras_training: Any) -> Tuple[Any, Any]:
        """Take one step. `keras_training` is None unless Keras is the caller."""
        raise NotImplementedError


class _Keras2Wrapper(_Wrapper, RNNCell):
    """An `RNNCell` that adds no level to variables' names or to a checkpoint's keys."""

    trainable_weights = _of_the_cell("trainable_weights")
    non_trainable_weights = _of_the_cell("non_trainable_weights")
    _checkpoint_dependencies = _of_the_cell("_checkpoint_dependencies")
    _lookup_dependency = _of_the_cell("_lookup_dependency")
    _deferred_dependencies = _of_the_cell("_deferred_dependencies")
    # Where Keras finds the inner layers, to freeze them and to collect their losses.
    _layers = _self_tracked_trackables = property(
        lambda wrapper: [wrapper.cell] if "cell" in vars(wrapper) else [], lambda *_: None
    )

    def __init__(self, cell: Any) -> None:
        super().__init__()
        self.cell = cell

    @property
    def name(self) -> str:
        """Keras builds a cell in a scope of this name. In a graph that would use the name up."""
        return self.cell.name if is_eager_outside() else super().name

    @without_autograph
    def __call__(self, inputs: Any, state: Any, scope: Any = None, **options: Any) -> Any:
        if options:
            return _Keras2Wrapper.call(self, inputs, state, **options)
        return self._step(inputs, state, scope, keras_training())

    @without_autograph  # TensorFlow 1.15 saves the annotations, which only works for strings
    def call(self, inputs: "Any", state: "Any", training: "Any" = None) -> "Any":
        """The method through which Keras' layers step a cell."""
        training = keras_training() if training is None else training
        training = keras.backend.learning_phase() if training is None else training
        return self._step(inputs, state, None, training)

    def build(self, input_shape: Any) -> None:
        # In a graph, checkpoints hold the names that the variables get in the first step.
        waits = _call_context().in_call and not is_eager_outside()
        # A stack that counts as built would look for its variables, and not make them.
        builds_in_call = type(self.cell).build is RNNCell.build
        if not (waits or builds_in_call or self.cell.built):
            is_in_its_scope = VERSION >= (2, 2) and self.name == self.cell.name
            with contextlib.ExitStack() if is_in_its_scope else tf.name_scope(self.cell.name):
                self.cell.build(tf.TensorShape(input_shape))
        self.built = True

    def zero_state(self, batch_size: Any, dtype: tf.DType) -> Any:
        return zero_state_as_sized(self.cell, batch_size, dtype)

    def _track_trackable(self, trackable: Any, name: str, overwrite: bool = False) -> Any:
        return trackable


def keras_training() -> Any:
    """Return the `training` of the Keras 2 layer that is being called, or None outside one."""
    return _call_context().training


def _call_context() -> Any:
    return sys.modules[keras.layers.Layer.__module__].base_layer_utils.call_context()


class _Keras3Wrapper(_Wrapper, keras.layers.Layer if KERAS_3 else object):  # type: ignore[misc]
    def __init__(self, cell: Any) -> None:
        super().__init__(dtype=cell.dtype_policy)
        self.cell = cell

    @without_autograph
    def call(self, inputs: Any, states: Any, training: Any = False) -> Any:
        return self._step(inputs, states, None, False if training is None else training)

    def build(self, input_shape: Any) -> None:
        if not self.cell.built:
            self.cell.build(input_shape)

    def get_initial_state(self, batch_size: Any = None) -> Any:
        return self.cell.get_initial_state(batch_size=batch_size)


TransparentWrapper: Any = _Keras3Wrapper if KERAS_3 else _Keras2Wrapper
