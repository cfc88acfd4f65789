"""The ops that call a `tf.function`."""

from tfsafeops._tf import op_gradients, tf

TYPES = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
_BODIES = ("_body_graph", "_true_graph", "_false_graph")
_DIFFERENTIATED = "__forward_"  # begins the name of a function that returns its intermediates


def only_reads(op: tf.Operation, handle: tf.Tensor) -> bool:
    """Say whether `op` is a function that TensorFlow has found not to write to a variable."""
    attrs = op.node_def.attr
    read = (
        attrs["_read_only_resource_inputs"].list.i if "_read_only_resource_inputs" in attrs else []
    )
    return all(index in read for index, tensor in enumerate(op.inputs) if tensor is handle)


def is_compiled(call: tf.Operation) -> bool:
    """Say whether `call` has `jit_compile=True`. Some ops have no kernel without XLA."""
    attrs = call.node_def.attr
    return "_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b


def is_differentiated(call: tf.Operation) -> bool:
    return call.get_attr("f").name.startswith(_DIFFERENTIATED)


def expose_intermediates(call: tf.Operation) -> None:
    """Have `call` also return what its backward pass reads, as differentiating it does."""
    if is_differentiated(call):
        return
    zeros = [tf.zeros_like(t) if t.dtype.is_floating else None for t in call.outputs]
    op_gradients.input_gradients(call, *zeros)


def is_traced_body(op: tf.Operation, graph: tf.Graph) -> bool:
    """Say whether TensorFlow's gradient of the loop or cond `op` reads `graph`, and no copy."""
    return any(getattr(op, name, None) is graph for name in _BODIES)
