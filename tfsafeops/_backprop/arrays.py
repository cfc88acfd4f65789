"""Gradients of v1 `TensorArray`s that one backward pass keeps together.

An array files each gradient under a source, which TensorFlow reads from the last "gradients"
scope in the incoming tensor's name. The gradient of a gradient has two such scopes, so it would
be filed apart from the rest of its pass, and silently lost. And an array of gradients cannot have
one of its own, so that is filed with the forward array, under both sources.
"""

from typing import ContextManager

from tfsafeops._graph.walk import origin
from tfsafeops._tf import contexts, tf
from tfsafeops._tf.op_hooks import Create, NewOp, intercept

_ARRAY_GRADIENTS = ("TensorArrayGradV3", "TensorArrayGradWithShape")


def safe_array_sources(graph: tf.Graph) -> ContextManager[None]:
    """Take the pass's own scope for the source, whatever the ops in it are called."""
    return intercept(graph, _create_with_own_source)


def _create_with_own_source(create: Create, graph: tf.Graph, new: NewOp) -> tf.Operation:
    forward = contexts.being_differentiated(graph) if new.op_type in _ARRAY_GRADIENTS else None
    source = forward and graph.get_name_scope().rpartition(f"/{forward.name}_grad")[0]
    if not source:
        return create(new)
    first = origin(new.inputs[0]).op
    if first.type in _ARRAY_GRADIENTS:
        source = f"{first.get_attr('source').decode()}@{source}"
        new = new._replace(inputs=[first.inputs[0], *new.inputs[1:]])
    attrs = {**(new.attrs or {}), "source": tf.AttrValue(s=source.encode())}
    return create(new._replace(attrs=attrs))
