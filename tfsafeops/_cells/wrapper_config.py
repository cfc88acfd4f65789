"""`RecurrentDropoutWrapper`'s arguments as a Keras config, and back.

`Bidirectional` copies a layer through its config. So what no file can hold, such as a placeholder,
goes into it as a token, which this process can turn back into the object.
"""

import uuid
import weakref
from typing import Any, Dict, MutableMapping, Optional

from tfsafeops._cells.cloning import unbuilt_copy
from tfsafeops._tf import callers, cell_configs, tf
from tfsafeops.errors import InvalidArgumentError, SafetyWarning

FOLLOW_KERAS = "keras"
_TOKEN = "in_memory"
_IN_MEMORY: MutableMapping[str, Any] = weakref.WeakValueDictionary()
_BUILD_AGAIN = "Build the model in code, and call its load_weights on this file."


def to_config(cell: Any, arguments: Dict[str, Any]) -> Dict[str, Any]:
    config = {
        name: _token(each) if tf.is_tensor(each) else each for name, each in arguments.items()
    }
    return {**config, "cell": cell_configs.serialize(cell) or _token(cell)}


def to_arguments(
    config: Dict[str, Any], custom_objects: Optional[Dict[str, Any]]
) -> Dict[str, Any]:
    arguments = {name: _argument(name, value) for name, value in config.items() if name != "cell"}
    if _TOKEN not in config["cell"]:
        return {**arguments, "cell": cell_configs.deserialize(config["cell"], custom_objects)}
    if config["cell"][_TOKEN] not in _IN_MEMORY:
        raise InvalidArgumentError(
            f"This RecurrentDropoutWrapper was saved around a {config['cell']['type']}, which "
            f"has no Keras config. {_BUILD_AGAIN}"
        )
    return {**arguments, "cell": unbuilt_copy(_IN_MEMORY[config["cell"][_TOKEN]])}


def _token(value: Any) -> Dict[str, str]:
    token = next((token for token, known in _IN_MEMORY.items() if known is value), uuid.uuid4().hex)
    _IN_MEMORY[token] = value
    return {_TOKEN: token, "type": type(value).__name__}


def _argument(name: str, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    tensor = _IN_MEMORY.get(value[_TOKEN])
    if tensor is not None and _is_usable_here(tensor):
        return tensor
    lost = f"This RecurrentDropoutWrapper's {name} was a tensor, which is not saved with a model."
    if name != "training":
        raise InvalidArgumentError(f"{lost} {_BUILD_AGAIN}")
    callers.warn(
        f"{lost} It now drops in Keras' training phase. To use a flag of your own: {_BUILD_AGAIN}",
        SafetyWarning,
    )
    return FOLLOW_KERAS


def _is_usable_here(tensor: Any) -> bool:
    graph = getattr(tensor, "graph", None)  # eager tensors and variables have none
    return graph is None or graph is tf.get_default_graph() or graph.building_function
