"""The functions that a call, a v2 loop or a v2 cond runs, as the graphs that its gradient reads."""

import inspect
from typing import Any, List, NamedTuple, Optional

from tfsafeops._tf import calls, devices, internal, op_gradients, tensors, tf

LOOPS = frozenset({"While", "StatelessWhile"})
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
TYPES = calls.TYPES | LOOPS | BRANCHES

_KEPT = "_tfsafeops_bodies"
_SWAPPABLE = "api_implements"  # on a GPU, Grappler runs Keras' cuDNN function in its place


class Functions(NamedTuple):
    """A loop's body and condition, each branch of a cond, or the function of a call."""

    graphs: List[tf.Graph]
    can_open: bool  # whether the op can be made to give out more of their tensors
    owner: Any = None  # what differentiates a traced function for all the ops that call it


def functions_of(op: tf.Operation) -> Functions:
    """Return the graphs that were traced where they still exist, or else copies."""
    owner = _owner(op) if op.type in calls.TYPES else None
    if owner is not None:
        return Functions([owner._func_graph], not _may_be_swapped(op), owner)
    names = function_names(op)
    # TensorFlow's own gradient may have given the op other functions since.
    if [graph.name for graph in getattr(op, _KEPT, ())] != names:
        setattr(op, _KEPT, _graphs(op))
    return Functions(getattr(op, _KEPT), op_gradients.gradient_override(op) is None)


def forget(op: tf.Operation) -> None:
    """Have `functions_of` look for the graphs of `op` again."""
    setattr(op, _KEPT, ())


def give_out(call: tf.Operation, functions: Functions, wanted: List[tf.Tensor]) -> List[tf.Tensor]:
    """Return the caller's tensors for those of its function, adding outputs as needed."""
    (body,), owner = functions.graphs, functions.owner
    wanted = list(map(_as_given, wanted))
    outside = {id(inner): outer for inner, outer in zip(body.inputs, call.inputs)}
    known = {*outside, *map(id, body.outputs)}
    body.outputs.extend(tensor for tensor in wanted if id(tensor) not in known)
    added = body.outputs[len(call.outputs) :]
    if added:
        name = f"{body.name}_opened_{internal('framework.ops:uid')()}"
        _define(name, body, call.graph)
        call._set_func_attr("f", name)
        if owner is None:
            body.name = name
        else:  # other ops call it too, and its later gradients must keep in step
            owner._cached_function_pairs.clear()
            owner._attrs = {key: each for key, each in owner._attrs.items() if key != _SWAPPABLE}
        call._set_type_list_attr("Tout", body.output_types)
        call._add_outputs([each.dtype for each in added], [each.shape for each in added])
        internal("ops.while_v2:_copy_handle_data")(added, call.outputs[-len(added) :])
    outside = {**{id(inner): outer for inner, outer in zip(body.outputs, call.outputs)}, **outside}
    return [outside[id(tensor)] for tensor in wanted]


def _define(name: str, body: tf.Graph, graph: tf.Graph) -> None:
    module = internal("eager.polymorphic_function.atomic_function", "eager.function")
    if hasattr(module, "from_func_graph"):
        graph._add_function_recursive(module.from_func_graph(name, body, {}))
    else:
        module._EagerDefinedFunction(name, body, body.inputs, body.outputs, {}).add_to_graph(graph)


def _as_given(tensor: tf.Tensor) -> tf.Tensor:
    """Follow a handle back to an argument. As a result it would lose its variable's shape."""
    while tensor.dtype == tf.resource and tensor.op.type in LOOPS | {"Identity"}:
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor


def function_names(op: tf.Operation) -> List[str]:
    if op.type.endswith("Case"):
        return [function.name for function in op.get_attr("branches")]
    attributes = ["f"] if op.type in calls.TYPES else ["then_branch", "else_branch"]
    return [
        op.get_attr(each).name for each in (["body", "cond"] if op.type in LOOPS else attributes)
    ]


def _graphs(op: tf.Operation) -> List[tf.Graph]:
    if op.type in calls.TYPES:
        return [tensors.function_body(op, "f", list(op.inputs))]
    if op.type in BRANCHES:
        return [
            tensors.as_copy_for(op, each) for each in internal("ops.cond_v2:get_func_graphs")(op)
        ]
    find = internal("ops.while_v2:_get_graph")
    count = len(inspect.signature(find).parameters)
    found = [find(*(op, name, f"_{name}_graph")[:count]) for name in ("body", "cond")]
    return [tensors.as_copy_for(op, each) for each in found]


def _owner(call: tf.Operation) -> Optional[Any]:
    """Return what differentiates `call` for TensorFlow, if it has the graph that `call` runs."""
    gradient: Any = op_gradients.has_gradient(call) and op_gradients.gradient_function(call)
    held = [getattr(gradient, "__self__", None)]
    if inspect.isfunction(gradient):  # it is registered under a name
        held = list(inspect.getclosurevars(gradient).nonlocals.values())
    functions = tensors.functions_named(call.graph, call.get_attr("f").name)
    graphs = [getattr(function, "graph", None) for function in functions]
    owners: Any = (getattr(each, "_delayed_rewrite_functions", each) for each in held)
    return next(
        (o for o in owners if hasattr(o, "_cached_function_pairs") and o._func_graph in graphs),
        None,
    )


def _may_be_swapped(call: tf.Operation) -> bool:
    """Whether an earlier gradient of `call` counts on Grappler's swapping both of them."""
    attributes = tensors.definition_named(call.graph, call.get_attr("f").name).attr
    return _SWAPPABLE in attributes and calls.is_differentiated(call) and devices.has_gpu()
