"""The ops that call a `tf.function`."""

import collections
import re
from typing import Any, Callable, Dict, List, Sequence, Tuple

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


def expose_intermediates(call: tf.Operation) -> None:
    """Have `call` also return what its backward pass reads, as differentiating it does."""
    if call.get_attr("f").name.startswith(_DIFFERENTIATED):
        return
    zeros = [tf.zeros_like(t) if t.dtype.is_floating else None for t in call.outputs]
    op_gradients.input_gradients(call, *zeros)


def originals(caller: tf.Operation) -> Callable[[tf.Operation], List[tf.Operation]]:
    """Return what finds, for an op of a `function_body`, those that a gradient of `caller` meets.

    It finds none in a call, whose gradient is built once for all its callers, or if in doubt.
    """
    by_name: Dict[Tuple[str, str], List[tf.Operation]] = collections.defaultdict(list)
    pending = [caller]
    while pending:
        holder = pending.pop()
        for body in (getattr(holder, name) for name in _BODIES if hasattr(holder, name)):
            for op in body.get_operations():
                by_name[body.name, op.name].append(op)
                pending.append(op)

    def find(copy: tf.Operation) -> List[tf.Operation]:
        # A definition adds "_0" to the name of an op if one of its arguments has that name.
        names = {copy.name, re.sub("_0$", "", copy.name)}
        found = [by_name[copy.graph.name, name] for name in names]
        return [] if sum(map(bool, found)) > 1 else [op for ops in found for op in ops]

    return find


def copy_op(op: tf.Operation, inputs: Sequence[Any]) -> tf.Operation:
    """Build an op of another graph in the default one, with its gradient and on its device."""
    attrs = {k: v for k, v in op.node_def.attr.items() if k not in ("_class", "_output_shapes")}
    dtypes = [output.dtype for output in op.outputs]
    with tf.device(op.device):
        return tf.get_default_graph().create_op(op.type, inputs, dtypes, name=op.name, attrs=attrs)
