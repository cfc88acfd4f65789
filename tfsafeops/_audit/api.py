"""`tso.audit` and its findings."""

import os
from typing import Any, List, NamedTuple, Optional

from tfsafeops._audit.files import read_graphs
from tfsafeops._audit.hazards import dead_entries, kernels, loop_gradients, sums, ties
from tfsafeops._tf import callers, registry, tf
from tfsafeops._tf.nodes import InlinedOp, flattened
from tfsafeops.errors import InvalidArgumentError


class Finding(NamedTuple):
    """One hazard."""

    kind: str
    op: str  # its name; in a function, after the name of the op that calls it
    source: Optional[str]  # "file:line" of the user's code, if the graph was built in this process
    message: str
    fix: str

    def __str__(self) -> str:
        where = f" ({self.source})" if self.source else ""
        return f"{self.kind}: {self.op}{where}\n  {self.message}\n  Fix: {self.fix}"


def audit(graph: Any, *, any_size: bool = False) -> List[Finding]:
    """Return the hazards in `graph`, without running or changing it.

    The kinds are "temporary_variable", "tied_cells", "gradient_in_map_fn", "no_device_kernel" and
    "nan_gradient".

    Args:
        graph: A `Graph`, a `GraphDef`, a `MetaGraphDef`, a concrete function, or the path of a
            .meta, .pb or .pbtxt file or of a SavedModel.
        any_size: Also report the sums that are safe in this graph, and would fail in a larger one.
    """
    if isinstance(graph, (str, os.PathLike)):
        graphs = read_graphs(os.fspath(graph))
        found = [finding for each in graphs for finding in audit(each, any_size=any_size)]
        return list(dict.fromkeys(found))
    if isinstance(graph, tf.MetaGraphDef):
        return _findings(graph.graph_def, _methods(graph), any_size)
    if isinstance(graph, tf.GraphDef):
        return _findings(graph, [], any_size)
    live = getattr(graph, "graph", graph)
    if not isinstance(live, tf.Graph):
        raise InvalidArgumentError(
            f"graph={graph!r} is not a graph. Pass tf.get_default_graph(), a GraphDef, a path, or "
            "for a tf.function its get_concrete_function(...)."
        )
    return _findings(live.as_graph_def(add_shapes=True), [], any_size, live)


def _methods(meta_graph: tf.MetaGraphDef) -> List[str]:
    """Return the functions that a TensorFlow 2 SavedModel's root object has as attributes."""
    objects = dict(enumerate(meta_graph.object_graph_def.nodes))
    children = [child.node_id for child in objects[0].children] if objects else []
    return [
        name for at in children if at in objects for name in objects[at].function.concrete_functions
    ]


def _findings(
    graph_def: tf.GraphDef, methods: List[str], any_size: bool, live: Optional[tf.Graph] = None
) -> List[Finding]:
    nodes = flattened(graph_def, methods)
    has_shapes = any("_output_shapes" in node.attr for node in graph_def.node)
    if not has_shapes and sums.wide_sums(nodes):
        nodes = flattened(registry.with_inferred_shapes(graph_def), methods)
    hazards = [
        ("temporary_variable", sums.find(nodes, any_size), sums.FIX),
        ("tied_cells", ties.find(nodes), ties.FIX),
        ("gradient_in_map_fn", loop_gradients.find(nodes), loop_gradients.FIX),
        ("no_device_kernel", kernels.find(nodes), kernels.FIX),
    ]
    findings = [
        Finding(kind, node.name, _source(node, live), message, fix)
        for kind, found, fix in hazards
        for node, message in found
    ]
    for op, message in dead_entries.find(graph_def, live):
        line = None if live is None else callers.users_line(op)
        findings.append(Finding("nan_gradient", op.name, line, message, dead_entries.FIX))
    return list(dict.fromkeys(findings))


def _source(node: InlinedOp, live: Optional[tf.Graph]) -> Optional[str]:
    if live is None or not node.anchor:
        return None
    return callers.users_line(live.get_operation_by_name(node.anchor))
