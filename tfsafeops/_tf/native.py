"""The ops of `_kernel`, which it registers through the C API, as `native_api.h` declares it."""

import ctypes
import functools
from pathlib import Path
from typing import Dict, List, Sequence

from tensorflow.core.framework import op_def_pb2

from tfsafeops._kernel import library
from tfsafeops._tf import VERSION, devices, internal, registry, tf, variables, xla


def serves(*tensors: tf.Tensor) -> bool:
    """Whether the ops of a private step may work on `tensors` here, if nothing is exported."""
    return (
        all(each.dtype == tf.float32 for each in tensors)
        and variables.is_eager_outside()
        and not (tf.executing_eagerly() or xla.is_compiling())
        and devices.is_local_cpu()
        and not (devices.building_for_gpu() or failure())
    )


@functools.lru_cache(maxsize=None)
def failure() -> str:
    """Register the ops. Return "", or the end of a sentence that says why there are none."""
    found = library.load()
    if found.functions is None:
        return found.failure
    folder = Path(internal("pywrap_tensorflow").__file__).parent
    try:  # a symbol is also found in the libraries that this one needs
        tensorflow = ctypes.CDLL(str(folder / "_pywrap_tensorflow_internal.so"))
        handle = ctypes.c_void_p(tensorflow._handle)
        reason = found.functions.tfsafeops_register(handle, VERSION >= (2, 1)).decode()
    except OSError as error:
        reason = str(error)
    if not reason and VERSION < (2, 1):  # Python has a list of its own, which exports read
        definitions = op_def_pb2.OpList(op=map(registry.op_definition, found.op_types))
        internal("framework.op_def_registry:register_op_list")(definitions)
    return reason and f"does not fit this TensorFlow ({reason})"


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
