"""The Keras in use: `tf.keras` under a plain `import tensorflow`.

That is Keras 2 up to TensorFlow 2.15, and wherever tf-keras is selected. Otherwise it is Keras 3,
which has no `RNNCell`. What needs one gets a stand-in base class, and calls `require_keras` first.
"""

import functools
import inspect
import operator
import sys
from typing import Any, List, Tuple

import tensorflow

from tfsafeops._tf import tf
from tfsafeops.errors import UnsupportedTensorFlowError

_LOADER = ".src.saving.serialization_lib"


def _keras_in_use() -> Any:
    try:
        tensorflow.keras.layers  # noqa: B018 (the lazy loader raises if the chosen Keras is missing)
    except ImportError:
        return None
    return tensorflow.keras


keras: Any = _keras_in_use()
KERAS_3 = keras is not None and hasattr(keras, "ops")
KERAS_USABLE = keras is not None and not KERAS_3  # for TensorFlow 1's cells


def require_keras(feature: str) -> None:
    """Raise unless `tf.keras` is Keras 2, which `feature`, such as "tso.clone_cell", needs."""
    if not KERAS_USABLE:
        raise UnsupportedTensorFlowError(
            f"{feature} needs Keras 2, but tf.keras in TensorFlow {tf.__version__} is Keras 3 or "
            "is missing. Run `pip install tf-keras`, and set the environment variable "
            "TF_USE_LEGACY_KERAS=1 before TensorFlow is imported."
        )


def base_class(root: Any, path: str) -> Any:
    """Return the class `root.path`, or a stand-in that raises when a subclass is instantiated."""
    if KERAS_USABLE:
        return operator.attrgetter(path)(root)

    class NeedsKeras:
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            require_keras(f"tso.{cls.__name__}")

    return NeedsKeras


Layer: Any = base_class(keras, "layers.Layer")
RNNCell: Any = base_class(tf, "nn.rnn_cell.RNNCell")


def layer_class(name: str) -> Any:
    """Return a layer of the Keras in use, whichever that is, or a stand-in if it is missing."""
    return base_class(keras, name) if keras is None else getattr(keras.layers, name)


def require_tensorflow_backend(feature: str) -> None:
    if KERAS_3 and keras.backend.backend() != "tensorflow":
        raise UnsupportedTensorFlowError(
            f"{feature} is made of TensorFlow's ops, but Keras runs on {keras.backend.backend()}. "
            "Set the environment variable KERAS_BACKEND=tensorflow before Keras is imported."
        )


@functools.lru_cache(maxsize=None)
def let_custom_objects_replace_stock(classes: Tuple[type, ...]) -> None:
    """Have a `.keras` file's stock layers load as `classes`, if `custom_objects` names these.

    Keras looks up only registered names there, and its own layers have none. Other loads are
    not affected.
    """
    module: Any = keras and sys.modules.get(
        keras.layers.Layer.__module__.partition(".")[0] + _LOADER
    )
    stock = getattr(module, "_retrieve_class_or_fn", None)
    if stock is None:  # this Keras has no such files
        return

    @functools.wraps(stock)
    def retrieve(*args: Any, **kwargs: Any) -> Any:
        found = stock(*args, **kwargs)
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        ours: Any = (given.get("custom_objects") or {}).get(given["name"])
        return ours if ours in classes and found in ours.__bases__ else found

    module._retrieve_class_or_fn = retrieve


def sequence_and_state(layer: Any, inputs: Any, initial_state: Any) -> Tuple[Any, List[Any]]:
    """Split a call's arguments, and choose the first state, as this Keras' RNN layers do."""
    inputs, initial_state, _ = layer._process_inputs(inputs, initial_state, None)
    return inputs, list(initial_state)


def serializable(cls: Any) -> Any:
    """Let Keras save `cls` as "tfsafeops>Name", where it can tell packages' classes apart."""
    if keras is not None and hasattr(keras.utils, "register_keras_serializable"):
        keras.utils.register_keras_serializable("tfsafeops")(cls)
    return cls
