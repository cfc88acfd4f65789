"""What the installed build knows about ops, their gradients and devices."""

import inspect
from typing import Any, Dict, NamedTuple, Tuple

from tfsafeops._tf import autodiff, internal, tf

gradients = internal("framework.ops:_gradient_registry")
_definitions = internal("framework.op_def_registry")


class CustomGradient(NamedTuple):
    """Where the function of a `tf.custom_gradient` is written, and how many results it serves."""

    module: str = ""
    path: Tuple[str, ...] = ()  # the names of the functions around it, and its own
    results: int = 0

    @property
    def author(self) -> Tuple[str, ...]:
        return (self.module, *self.path[:1])


def custom_gradient(op: tf.Operation) -> CustomGradient:
    """Return an empty description if `op` has none, or if it was built by another process."""
    name = op.node_def.attr["_gradient_op_type"].s.decode() if op.type == "IdentityN" else ""
    if not name.startswith("CustomGradient-"):
        return CustomGradient()
    try:
        held = _closure(_closure(gradients.lookup(name)).get("tape_grad_fn"))
    except LookupError:
        return CustomGradient()
    module, path = (getattr(held.get("grad_fn"), k, "") for k in ("__module__", "__qualname__"))
    return CustomGradient(str(module), tuple(path.split(".")), held.get("flat_result_len", 0))


def _closure(function: Any) -> Dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def known_definition(op_type: str) -> Any:
    """Return the definition of a type of op, or None for the name of a function."""
    return (getattr(_definitions, "get", None) or _definitions.get_registered_ops().get)(op_type)


def lists_kernels(device_type: str) -> bool:
    """Whether this build lists the kernels of that type of device."""
    if device_type.startswith("XLA") and not autodiff.knows_device(device_type):
        # XLA registers its kernels when its devices are first made.
        config = tf.ConfigProto(device_count={"GPU": 0, "XLA_GPU": 0})
        internal("client.device_lib:list_local_devices")(config)
    return autodiff.knows_device(device_type)


def op_definition(op_type: str) -> Any:
    """Ask the runtime, which also knows the ops that Python has not been told of."""
    graph = tf.Graph()
    return (getattr(graph, "op_def_for_type", None) or graph._get_op_def)(op_type)


def needs_the_host(op_type: str) -> bool:
    """Whether an op calls Python or works on text, which no accelerator does in any build."""
    if op_type in ("PyFunc", "PyFuncStateless"):
        return True
    if op_type.startswith(("TensorArray", "Stack", "GetSession", "DeleteSession")):
        return False  # their strings are handles
    definition = op_definition(op_type)
    arguments = [*definition.input_arg, *definition.output_arg]
    return any(argument.type == tf.string.as_datatype_enum for argument in arguments)


def with_inferred_shapes(graph_def: tf.GraphDef) -> tf.GraphDef:
    """Return a copy with the shapes that Grappler infers, or `graph_def` if it cannot load.

    Importing alone loses the shapes in loops, but it rejects the graphs that would crash Grappler.
    """
    meta_graph = tf.MetaGraphDef(graph_def=graph_def)
    nodes = meta_graph.graph_def.node
    meta_graph.collection_def["train_op"].node_list.value.extend(node.name for node in nodes)
    try:
        with tf.Graph().as_default():
            tf.import_graph_def(graph_def, name="")
        properties = internal("grappler.item:Item")(meta_graph).GetOpProperties()
    except (ValueError, tf.errors.OpError):  # such as an op that this build does not have
        return graph_def
    for node in nodes:
        outputs = properties.get(node.name, [])
        node.attr["_output_shapes"].list.shape.extend(output.shape for output in outputs)
    return meta_graph.graph_def
