"""What stands behind a tensor: a variable, a captured value or the body of a function."""

import sys
from typing import Any, Dict, List, Sequence, Set, Tuple

from tfsafeops._tf import callers, internal, tf

_EagerTensor = internal("framework.ops:EagerTensor")
_function_def_to_graph = internal("framework.function_def_to_graph:function_def_to_graph")
_handle_data = internal(
    "ops.handle_data_util:get_resource_handle_data",
    "ops.resource_variable_ops:get_resource_handle_data",
)


def backing_variable(value: Any) -> Any:
    """Return the `tf.Variable` behind a variable of Keras 3, and anything else as it is."""
    # Asking tf.keras would choose the Keras. The public `value` is a cast under mixed precision.
    base = sys.modules.get("keras.src.backend.common.variables")  # the first name is 3.6's
    keras_3_variable: Any = getattr(base, "KerasVariable", None) or getattr(base, "Variable", ())
    return value._value if isinstance(value, keras_3_variable) else value


def is_eager(value: Any) -> bool:
    return isinstance(value, _EagerTensor)


def is_symbolic(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and not is_eager(value)


def ancestors(tensor: tf.Tensor) -> Set[tf.Operation]:
    """Return the op of `tensor`, and all whose values it reads."""
    if not hasattr(tensor, "op"):  # an eager tensor
        return set()
    found = {tensor.op}
    pending = [tensor.op]
    while pending:
        for source in pending.pop().inputs:
            if source.op not in found:
                found.add(source.op)
                pending.append(source.op)
    return found


def behind_identities(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def enclosing_graphs(graph: tf.Graph) -> List[tf.Graph]:
    """Return `graph` and the graphs whose tensors it may capture, innermost first."""
    found = [graph]
    while found[-1].building_function and hasattr(found[-1], "outer_graph"):
        found.append(found[-1].outer_graph)
    return found


def captures(graph: tf.Graph) -> List[Tuple[tf.Tensor, tf.Tensor]]:
    """Return each outer tensor that `graph` has captured, with the placeholder for it."""
    if hasattr(graph, "external_captures"):  # in `map_fn`, `captures` is rewritten for gradients
        return list(zip(graph.external_captures, graph.internal_captures))
    return list(getattr(graph, "captures", ()))


def captured_from(tensor: Any) -> Any:
    """Return the outer tensor that `tensor` is a function's placeholder for, or None."""
    if not is_symbolic(tensor) or tensor.op.type != "Placeholder":
        return None
    return next((outer for outer, inner in captures(tensor.graph) if inner is tensor), None)


def outermost(tensor: Any) -> Any:
    """Return what the functions around `tensor` have captured as it, or else itself."""
    outer = captured_from(tensor)
    return tensor if outer is None else outermost(outer)


def captured_stepwise(tensor: tf.Tensor) -> tf.Tensor:
    """Hand `tensor` down through each function around the default graph.

    The gradient of a v2 cond cannot capture from further out than the graph that it is in.
    """
    around = enclosing_graphs(tf.get_default_graph())[1:]
    between = around[: around.index(tensor.graph)] if tensor.graph in around else []
    for graph in reversed(between):
        with graph.as_default():
            tensor = tf.identity(tensor)
    return tensor


def stored_shape(handle: tf.Tensor) -> tf.TensorShape:
    """Return the static shape of the variable behind a resource handle."""
    if handle.op.type == "VarHandleOp":
        return tf.TensorShape(handle.op.get_attr("shape"))
    contents = _handle_data(handle).shape_and_type
    return tf.TensorShape(contents[0].shape if len(contents) == 1 else None)


def shape(tensor: tf.Tensor) -> tf.Tensor:
    """Return the run-time shape of a tensor, or of the variable behind a resource handle."""
    return (
        tf.raw_ops.VariableShape(input=tensor) if tensor.dtype == tf.resource else tf.shape(tensor)
    )


def differentiated_as(x: Any) -> tf.Tensor:
    """Return the tensor at which `tf.gradients` stops for a variable or a tensor."""
    if isinstance(x, tf.Tensor):
        return x
    return x.handle if hasattr(x, "handle") else x.op.outputs[0]


def differentiated_in(given: Any) -> List[tf.Tensor]:
    """Return what autodiff starts or stops at. TensorFlow has its own errors for anything else."""
    found = []
    for each in tf.nest.flatten(given):
        is_variable = isinstance(each, tf.Variable) or hasattr(each, "handle")
        found += [differentiated_as(each)] if is_variable else tf.nest.flatten(each, True)
    return [each for each in found if isinstance(each, tf.Tensor)]


def function_body(op: tf.Operation, attribute: str, arguments: Sequence[tf.Tensor]) -> tf.Graph:
    """Return a private copy of a function that `op` calls, with `inputs` and `outputs`."""
    return body_named(op, op.get_attr(attribute).name, arguments)


def body_named(op: tf.Operation, name: str, arguments: Sequence[tf.Tensor]) -> tf.Graph:
    definition = definition_named(op.graph, name)
    shapes = [argument.shape for argument in arguments]
    with op.graph.as_default():
        return as_copy_for(op, _function_def_to_graph(definition, input_shapes=shapes))


def as_copy_for(op: tf.Operation, body: tf.Graph) -> tf.Graph:
    """Give a copy of a function of `op` what only its trace knows: users' lines, and shapes."""
    functions = functions_named(op.graph, body.name)
    traced = [each.graph for each in functions if getattr(each, "graph", None) is not None]
    if body not in traced:
        originals = {each.name: each for graph in traced for each in graph.get_operations()}
        for copy in body.get_operations():
            original = originals.get(copy.name)
            callers.note_original(copy, original or op)
            if original is not None and original.type == copy.type:
                _restore_shapes(copy, original)
    return body


def _restore_shapes(copy: tf.Operation, original: tf.Operation) -> None:
    """TensorFlow 1's copy loses the shapes of variables, and of all that is made from them."""
    for output, traced in zip(copy.outputs, original.outputs):
        if not output.shape.is_fully_defined() and output.shape.is_compatible_with(traced.shape):
            output.set_shape(traced.shape)


def functions_named(graph: tf.Graph, name: str) -> List[Any]:
    """Return a function as `graph` and those around it hold it. An importer keeps only its text."""
    functions = (each._get_function(name) for each in enclosing_graphs(graph))
    return [found for found in functions if found is not None]


def definition_named(graph: tf.Graph, name: str) -> Any:
    function = functions_named(graph, name)[0]
    return getattr(function, "cached_definition", None) or function.definition


def pending_control_inputs(graph: tf.Graph) -> Tuple[tf.Operation, ...]:
    """Return the ops that new ops of `graph` would wait for."""
    return tuple(graph._control_dependencies_for_inputs([]))


def private_store(graph: tf.Graph, name: str) -> Dict[Any, Any]:
    """Return a dictionary that lives as long as `graph` does, and is never exported with it."""
    attribute = f"_tfsafeops_{name}"
    if not hasattr(graph, attribute):  # a TensorFlow 2 graph has no __dict__ for vars()
        setattr(graph, attribute, {})
    return getattr(graph, attribute)


def constant(op: tf.Operation) -> Any:
    """Return a `Const` op's array. Unlike `tf.get_static_value`, this leaves it feedable."""
    return tf.make_ndarray(op.get_attr("value"))
