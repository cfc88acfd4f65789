"""Gradients of v1 `TensorArray`s that one backward pass keeps together.

An array files each gradient under a source, which TensorFlow reads from the last "gradients"
scope in the incoming tensor's name. The gradient of a gradient has two such scopes, so it would
be filed apart from the rest of its pass, and silently lost. And an array of gradients cannot have
one of its own, so that is filed with the forward array, under both sources.
"""

import re
from typing import ContextManager

from tfsafeops._graph.walk import origin
from tfsafeops._tf import tf
from tfsafeops._tf.op_hooks import Create, NewOp, intercept

_ARRAY_GRADIENTS = ("TensorArrayGradV3", "TensorArrayGradWithShape")
_UP_TO_LAST_PASS = re.compile(r"(.*/)?gradients[^/]*")


def safe_array_sources(graph: tf.Graph) -> ContextManager[None]:
    """Take the source from the scope of the array's own op, whatever the gradient is called."""
    return intercept(graph, _create_with_own_source)


def _create_with_own_source(create: Create, graph: tf.Graph, new: NewOp) -> tf.Operation:
    if new.op_type not in _ARRAY_GRADIENTS:
        return create(new)
    attrs = dict(new.attrs or {})
    own = _UP_TO_LAST_PASS.match(graph.get_name_scope())
    first = origin(new.inputs[0]).op
    if own and first.type in _ARRAY_GRADIENTS:
        attrs["source"] = tf.AttrValue(s=first.get_attr("source") + b"@" + own.group().encode())
        new = new._replace(inputs=[first.inputs[0], *new.inputs[1:]])
    elif own and attrs["source"].s.decode().startswith(f"{own.group()}/"):
        attrs["source"] = tf.AttrValue(s=own.group().encode())
    return create(new._replace(attrs=attrs))
