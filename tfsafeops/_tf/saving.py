"""How `tf.train.Saver` names what it saves."""

from typing import Any, Dict, List

import numpy as np
from tensorflow.core.protobuf import saved_model_pb2

from tfsafeops._tf import internal, tf

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


def by_saved_name(var_list: List[Any]) -> Dict[str, Any]:
    """Return a variable, the list of its partitions, or another saveable object, for each name."""
    name = internal("training.saving.saveable_object_util:op_list_to_dict")
    return name(var_list, convert_variable_to_tensor=False)


def saved_name(variable: tf.Variable) -> str:
    """Return the name of the whole that `variable` is, or is a partition of."""
    [name] = by_saved_name([variable])
    return name


def in_creation_order(variables: List[tf.Variable]) -> Dict[str, List[tf.Variable]]:
    """Return the partitions of each variable. `by_saved_name` would sort them by name."""
    named: Dict[str, List[tf.Variable]] = {}
    for variable in {id(variable): variable for variable in variables}.values():
        named.setdefault(saved_name(variable), []).append(variable)
    return named


def partition_of(whole: np.ndarray, variable: tf.Variable) -> np.ndarray:
    info = getattr(variable, "_save_slice_info", None)
    spans = () if info is None else zip(info.var_offset, info.var_shape)
    return whole[tuple(slice(start, start + size) for start, size in spans)]


def whole_shape(variable: tf.Variable) -> tf.TensorShape:
    """Return the shape of the whole that `variable` is, or is a partition of."""
    info = getattr(variable, "_save_slice_info", None)
    return variable.shape if info is None else tf.TensorShape(info.full_shape)


def slice_spec(variable: tf.Variable) -> str:
    """Return the text by which `RestoreV2` knows a partition, or "" for a whole variable."""
    info = getattr(variable, "_save_slice_info", None)
    return "" if info is None else info.spec


def parse_meta_graph(content: bytes, is_saved_model: bool) -> tf.MetaGraphDef:
    if is_saved_model:
        return saved_model_pb2.SavedModel.FromString(content).meta_graphs[0]
    return tf.MetaGraphDef.FromString(content)


def keys_by_name(path: str, keys: List[str]) -> Dict[str, str]:
    """Return the key of each variable's name. They differ in a `tf.train.Checkpoint`'s file."""
    if _OBJECT_GRAPH not in keys:
        return {key: key for key in keys}
    return internal("training.saver:object_graph_key_mapping")(path)
