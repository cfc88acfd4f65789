"""What a layer or a cell computes with its weights, noted in the graph for `restore_checkpoint`.

The ops of the fused recurrence do not show that. The notes are text in a collection, so a
MetaGraph keeps them, and TensorFlow alone still loads it.
"""

import json
from typing import Any, Dict, Iterable, NamedTuple, Optional

from tfsafeops._recurrence.activations import Activation, simplest
from tfsafeops._tf import tf
from tfsafeops._tf.keras import keras
from tfsafeops._tf.tensors import backing_variable
from tfsafeops._tf.variables import is_eager_outside

COLLECTION = "tfsafeops_recurrences"
# Each is one op of that name, and the same function in every Keras.
NAMED_ACTIVATIONS = ("tanh", "sigmoid", "relu", "elu", "selu", "softplus", "softsign")


class Behaviour(NamedTuple):
    """The settings that a checkpoint does not hold. The defaults are cuDNN's."""

    activation: Optional[str] = "tanh"  # None for any that is not in `NAMED_ACTIVATIONS`
    gate: Optional[str] = "sigmoid"
    forget_bias: float = 0.0  # here and in the clips, NaN stands for a tensor
    cell_clip: Optional[float] = None
    projection_clip: Optional[float] = None


def name_of(activation: Activation) -> Optional[str]:
    for name in NAMED_ACTIVATIONS:
        known = (getattr(keras.activations, name), getattr(tf.nn, name))
        if any(simplest(activation) is simplest(each) for each in known):
            return name
    return None


def leave(kernel: Any, behaviour: Behaviour) -> None:
    """Note what the owner of the variable `kernel` computes."""
    if not is_eager_outside():
        # The name comes first, where `import_meta_graph` puts its scope.
        name = backing_variable(kernel).name.partition(":")[0]
        note = f"{name} {json.dumps(behaviour._asdict())}"
        with tf.init_scope():
            if note not in tf.get_collection(COLLECTION):
                tf.add_to_collection(COLLECTION, note)


def read(collection: Iterable[Any]) -> Dict[str, Behaviour]:
    """Return the notes by their variables' names."""
    notes = (tf.compat.as_text(each).split(" ", 1) for each in collection)
    return {name: Behaviour(**json.loads(fields)) for name, fields in notes}
