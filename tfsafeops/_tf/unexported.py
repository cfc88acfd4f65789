"""Ops of a TensorFlow 1 graph that its sessions run, but that no `GraphDef` of it holds.

An export has in their place an `Unpack` of a placeholder. So TensorFlow alone can load it and run
the rest, and a run that needs such an op fails with the placeholder's name.
"""

import functools
from typing import Any, Dict

import wrapt

from tfsafeops._tf import VERSION, tf

CAN_HIDE = VERSION < (2, 0)
_MARK = "_tfsafeops_unexported"  # an attribute, so that copies of the op have it too


def hide(op: tf.Operation) -> None:
    """Keep `op`, whose outputs have one type, out of exports. No session may have seen it yet."""
    graph, dtype = op.graph, op.outputs[0].dtype
    if not isinstance(graph._nodes_by_id, _OpsForExport):
        graph._nodes_by_id = _OpsForExport(graph._nodes_by_id)
        graph._as_graph_def = functools.partial(_as_graph_def, graph, graph._as_graph_def)
    with graph.as_default(), graph.control_dependencies(None), graph.name_scope(None):
        absent = tf.placeholder(dtype, name="not_exported_with_the_tfsafeops_kernel")
    op._set_attr(_MARK, tf.AttrValue(s=absent.op.name.encode()))


def _replacement(op: tf.Operation, node: tf.NodeDef) -> tf.NodeDef:
    found = tf.NodeDef(name=node.name, op="Unpack", device=node.device)
    found.input.append(node.attr[_MARK].s.decode())
    found.attr["T"].type = op.outputs[0].dtype.as_datatype_enum
    found.attr["num"].i, found.attr["axis"].i = len(op.outputs), 0
    return found


def _as_graph_def(graph: tf.Graph, stock: Any, *args: Any, **kwargs: Any) -> Any:
    definition, version = stock(*args, **kwargs)
    for node in definition.node:
        if _MARK in node.attr:
            node.CopyFrom(_replacement(graph.get_operation_by_name(node.name), node))
    return definition, version


class _Replaced(wrapt.ObjectProxy):
    @property
    def node_def(self) -> tf.NodeDef:
        return _replacement(self.__wrapped__, self.__wrapped__.node_def)


class _OpsForExport(Dict[int, tf.Operation]):
    """An export that clears devices or takes one scope looks each op up by its number."""

    def __getitem__(self, number: int) -> tf.Operation:
        op = super().__getitem__(number)
        return (
            _Replaced(op) if op.type.startswith("Tfsafeops") and _MARK in op.node_def.attr else op
        )
