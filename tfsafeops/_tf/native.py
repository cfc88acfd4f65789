"""Ops that a library registers through the C API, as `native_api.h` declares it."""

import ctypes
from pathlib import Path
from typing import Any, Dict, List, Sequence

from tensorflow.core.framework import op_def_pb2

from tfsafeops._tf import VERSION, internal, registry, tf


def register(entry: Any, op_types: Sequence[str]) -> str:
    """Have the C function `entry` register `op_types`. Return what went wrong, or ""."""
    folder = Path(internal("pywrap_tensorflow").__file__).parent
    try:  # a symbol is also found in the libraries that this one needs
        library = ctypes.CDLL(str(folder / "_pywrap_tensorflow_internal.so"))
    except OSError as error:
        return str(error)
    failure = entry(ctypes.c_void_p(library._handle), VERSION >= (2, 1)).decode()
    if not failure and VERSION < (2, 1):  # Python has a list of its own, which exports read
        definitions = op_def_pb2.OpList(op=map(registry.op_definition, op_types))
        internal("framework.op_def_registry:register_op_list")(definitions)
    return failure


def create(
    op_type: str, inputs: Sequence[tf.Tensor], outputs: int, integers: Dict[str, int]
) -> List[tf.Tensor]:
    """Add an op whose outputs, and whose attribute T, have the type of its first input."""
    dtype = inputs[0].dtype.base_dtype
    attrs = {name: tf.AttrValue(i=value) for name, value in integers.items()}
    attrs["T"] = tf.AttrValue(type=dtype.as_datatype_enum)
    graph = tf.get_default_graph()
    op = graph.create_op(op_type, list(inputs), [dtype] * outputs, name="compiled", attrs=attrs)
    return list(op.outputs)
