"""How `tf.train.Saver` names what it saves."""

from typing import Any, Dict, List, Tuple

from tfsafeops._tf import internal, tf

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


def by_saved_name(var_list: List[Any]) -> Dict[str, Any]:
    """Return a variable, the list of its partitions, or another saveable object, for each name."""
    name = internal("training.saving.saveable_object_util:op_list_to_dict")
    return name(var_list, convert_variable_to_tensor=False)


def partition_of(variable: tf.Variable) -> Tuple[tf.TensorShape, Any]:
    """Return the shape of the whole that `variable` is, or is part of, and its index there."""
    info = getattr(variable, "_save_slice_info", None)
    if info is None:
        return variable.shape, ()
    index = tuple(slice(at, at + size) for at, size in zip(info.var_offset, info.var_shape))
    return tf.TensorShape(info.full_shape), index


def keys_by_name(path: str, keys: List[str]) -> Dict[str, str]:
    """Return the key of each variable's name. They differ in a `tf.train.Checkpoint`'s file."""
    if _OBJECT_GRAPH not in keys:
        return {key: key for key in keys}
    return internal("training.saver:object_graph_key_mapping")(path)
