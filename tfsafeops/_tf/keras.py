"""The Keras that goes with the installed TensorFlow.

That is `tf.keras` under a plain `import tensorflow`: the bundled Keras on 1.15 and 2.1, and
tf-keras later. Keras 3 cannot build TensorFlow 1 graphs, so there the package still imports,
with stand-in base classes, and whatever needs Keras calls `require_keras` first.
"""

import inspect
import operator
from typing import Any, List, Tuple

import tensorflow

from tfsafeops._tf import tf
from tfsafeops.errors import UnsupportedTensorFlowError


def _usable_keras() -> Any:
    try:
        # Keras 3 dropped this class, and the lazy loader raises if the chosen Keras is missing.
        usable = hasattr(tensorflow.keras.layers, "AbstractRNNCell")
    except ImportError:
        return None
    return tensorflow.keras if usable else None


keras: Any = _usable_keras()
KERAS_USABLE = keras is not None


def require_keras(feature: str) -> None:
    """Raise unless `tf.keras` is a Keras that `feature`, such as "tso.lstm_layer", can use."""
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


def sequence_and_state(layer: Any, inputs: Any, initial_state: Any) -> Tuple[Any, List[Any]]:
    """Split a call's arguments, and choose the first state, as this Keras' RNN layers do."""
    inputs, initial_state, _ = layer._process_inputs(inputs, initial_state, None)
    return inputs, list(initial_state)


def without_autograph(method: Any) -> Any:
    """Keep AutoGraph out of `method`, and keep the signature by which Keras passes it a mask."""
    wrapper = tf.autograph.experimental.do_not_convert(method)
    wrapper.__signature__ = inspect.signature(method)
    return wrapper


def serializable(cls: Any) -> Any:
    """Let Keras save `cls` as "tfsafeops>Name", where it can tell packages' classes apart."""
    if KERAS_USABLE and hasattr(keras.utils, "register_keras_serializable"):
        keras.utils.register_keras_serializable("tfsafeops")(cls)
    return cls
