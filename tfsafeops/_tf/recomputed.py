"""The op that ends a recomputed block in a graph, ours or TensorFlow's, and what can be run again.

That op is an `IdentityN`. Its first inputs are the block's results, and the others its sources.
"""

import inspect
from typing import Any, Callable, Dict, Optional

from tfsafeops._tf import internal, private, tensors, tf, xla

NAME = "TsoRecompute"

_STOCK_GRADIENTS = {
    ("custom_gradient", "grad"),  # up to TensorFlow 2.2
    ("custom_gradient", "grad_wrapper"),
    ("rev_block_lib", "_grad_fn"),  # in tf.contrib.layers
}
_LEAVE_NO_TRACE = ("ReadVariableOp", "ResourceGather", "VariableShape", "Assert", "TensorArray")
_stock_counts: Dict[str, int] = {}  # by the name of a custom gradient


def result_count(op: tf.Operation) -> int:
    """Return how many results the recomputed block has that `op` ends, or 0 if it ends none."""
    attrs = op.node_def.attr if op.type == "IdentityN" else {}
    if "_gradient_op_type" not in attrs:
        return 0
    name = attrs["_gradient_op_type"].s.decode()
    return int(attrs["_tfsafeops_note"].s) if name == NAME else _stock_count(name)


def is_of_stock(end: tf.Operation) -> bool:
    return end.get_attr("_gradient_op_type") != NAME.encode()


def _registry() -> Dict[str, Dict[str, Any]]:
    return private(internal("framework.ops:_gradient_registry"), "_registry")


def _stock_count(name: str) -> int:
    if not name.startswith("CustomGradient-"):
        return 0
    if name not in _stock_counts and name in _registry():
        held = _closure(_closure(_registry()[name]["type"]).get("tape_grad_fn"))
        module, path = (getattr(held.get("grad_fn"), k, "") for k in ("__module__", "__qualname__"))
        ends = tuple(str(each).rpartition(".")[2] for each in (module, path))
        is_stock = str(module).startswith("tensorflow.") and "recompute_grad." in path
        _stock_counts[name] = (
            held["flat_result_len"] if is_stock and ends in _STOCK_GRADIENTS else 0
        )
    return _stock_counts.get(name, 0)


def _closure(function: Any) -> Dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def variable_dtype(handle: tf.Tensor) -> Optional[tf.DType]:
    """Return the dtype of the variable behind `handle`, or None for any other resource."""
    contents = tensors._handle_data(handle).shape_and_type
    return tf.as_dtype(contents[0].dtype) if len(contents) == 1 else None


def op_definition(op_type: str) -> Any:
    """Return the definition of a type of op, or None for the name of a function."""
    registry = internal("framework.op_def_registry")
    return (getattr(registry, "get", None) or registry.get_registered_ops().get)(op_type)


def has_state(definition: Any) -> bool:
    """Whether an op of this type may give other results for the same inputs."""
    return definition.is_stateful or any(attr.name == "seed2" for attr in definition.attr)


def stateful_op_in(function: str, find: Callable[[str], Any]) -> Optional[str]:
    """Return the type of an op in `function` that draws or writes. `find` gives definitions."""
    for node in find(function).node_def:
        definition = op_definition(node.op)
        values = node.attr.values()
        called = [each.name for value in values for each in (value.func, *value.list.func)]
        called = [node.op] if definition is None else list(filter(None, called))
        if not called and has_state(definition) and not node.op.startswith(_LEAVE_NO_TRACE):
            return node.op
        found = next(filter(None, (stateful_op_in(name, find) for name in called)), None)
        if found:
            return found
    return None


def share_gradient(copy: tf.Operation, original: tf.Operation) -> None:
    """On TensorFlow 2 a call's gradient is held by its Python object."""
    if getattr(original, "_gradient_function", None) is not None:
        copy._gradient_function = original._gradient_function


def not_before(tensor: tf.Tensor, moment: tf.Tensor) -> tf.Tensor:
    """Make `tensor` wait under XLA, which ignores control edges and would merge equal ops."""
    if not xla.is_compiling():
        return tensor
    from tensorflow.compiler.tf2xla.ops import gen_xla_ops

    if not hasattr(gen_xla_ops, "xla_optimization_barrier"):
        return tensor
    with tf.get_default_graph().gradient_override_map({"XlaOptimizationBarrier": "IdentityN"}):
        return gen_xla_ops.xla_optimization_barrier([tensor, tf.stop_gradient(moment)])[0]
