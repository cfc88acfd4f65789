"""The op that ends a recomputed block in a graph, ours or TensorFlow's, and what can be run again.

That op is an `IdentityN`. Its first inputs are the block's results, and the others its sources.
"""

from typing import Any, Callable, Optional

from tfsafeops._tf import fixed_gradients, registry, tensors, tf, xla

NAME = "TsoRecompute"

_STOCK_GRADIENTS = {
    ("custom_gradient", "grad"),  # in TensorFlow 1
    ("custom_gradient", "grad_wrapper"),
    ("rev_block_lib", "_grad_fn"),  # in tf.contrib.layers
}
_LEAVE_NO_TRACE = ("ReadVariableOp", "ResourceGather", "VariableShape", "Assert", "TensorArray")


def result_count(op: tf.Operation) -> int:
    """Return how many results the recomputed block has that `op` ends, or 0 if it ends none."""
    if op.type != "IdentityN":
        return 0
    if is_ours(op):
        return int(fixed_gradients.note_of(op))
    module, path, results = registry.custom_gradient(op)
    is_stock = module.startswith("tensorflow.") and any("recompute_grad" in each for each in path)
    return results if is_stock and (module.rpartition(".")[2], path[-1]) in _STOCK_GRADIENTS else 0


def is_ours(end: tf.Operation) -> bool:
    return end.node_def.attr["_gradient_op_type"].s == NAME.encode()


def variable_dtype(handle: tf.Tensor) -> Optional[tf.DType]:
    """Return the dtype of the variable behind `handle`, or None for any other resource."""
    contents = tensors._handle_data(handle).shape_and_type
    return tf.as_dtype(contents[0].dtype) if len(contents) == 1 else None


def has_state(definition: Any) -> bool:
    """Whether an op of this type may give other results for the same inputs."""
    return definition.is_stateful or any(attr.name == "seed2" for attr in definition.attr)


def stateful_op_in(function: str, find: Callable[[str], Any]) -> Optional[str]:
    """Return the type of an op in `function` that draws or writes. `find` gives definitions."""
    for node in find(function).node_def:
        definition = registry.known_definition(node.op)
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
