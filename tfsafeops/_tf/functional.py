"""TensorFlow's functions that loop, and the internals that a gradient in their bodies meets."""

import contextlib
import inspect
from typing import Any, Callable, Iterator, List, Optional, Tuple

from tfsafeops._tf import internal, tensors, tf
from tfsafeops._tf.tracing import with_autograph

# Read once, since `patch` replaces the modules' attributes.
_MAP_FN = internal("ops.map_fn:map_fn")
stock_scan = internal("ops.functional_ops:scan")
stock_dynamic_rnn = internal("ops.rnn:dynamic_rnn")

_MAP_FN_IS_RECENT = "fn_output_signature" in inspect.signature(_MAP_FN).parameters
_FuncGraph = internal("framework.func_graph:FuncGraph")
make_decorator = internal("util.tf_decorator:make_decorator")  # Keras reads its signature
Variable = internal("ops.variables:Variable")


def stock_map_fn(fn: Callable[..., Any], elems: Any, signature: Any, **options: Any) -> Any:
    """Call `tf.map_fn`. `signature` is a nest of dtypes or specs, or None."""
    if _MAP_FN_IS_RECENT:
        return _MAP_FN(fn, elems, fn_output_signature=signature, **options)
    dtypes = tf.nest.map_structure(lambda spec: getattr(spec, "dtype", spec), signature)
    return _MAP_FN(fn, elems, dtypes, **options)


def as_map_fn_calls_it(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Apply AutoGraph to `fn` where `tf.map_fn` would."""
    return with_autograph(fn) if _MAP_FN_IS_RECENT else fn


def relaxed_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a `tf.function` that leaves a size unknown once it has seen several."""
    known = inspect.signature(tf.function).parameters
    option = "reduce_retracing" if "reduce_retracing" in known else "experimental_relax_shapes"
    return tf.function(function, **{option: True})


def index_read(value: Any) -> Optional[tf.Tensor]:
    """Return the index at which `value` was read from a `TensorArray`, if it was."""
    if not tensors.is_symbolic(value):
        return None
    is_read = value.op.type in ("TensorArrayReadV3", "TensorListGetItem")
    return value.op.inputs[1] if is_read else None


@contextlib.contextmanager
def variables_linked_to(body: tf.Graph) -> Iterator[None]:
    """Let `tf.gradients` in a v2 loop's body see the uses of an eager variable before the loop.

    Each function graph captures such a variable by a placeholder of its own, and `tf.gradients`
    starts from the body's alone. It follows `graph.captures` between graphs, so for the time
    being each outer graph says that it captured the body's placeholder.
    """
    graphs = [each for each in tensors.enclosing_graphs(body) if isinstance(each, _FuncGraph)]

    def linked_captures(graph: tf.Graph) -> List[Tuple[tf.Tensor, tf.Tensor]]:
        in_body = {
            id(outside): inside
            for outside, inside in _FuncGraph.captures.fget(body)
            if tensors.is_eager(outside) and outside.dtype == tf.resource
        }
        return [
            (in_body.get(id(outside), outside), inside)
            for outside, inside in _FuncGraph.captures.fget(graph)
            if graph is not body or id(outside) not in in_body
        ]

    with contextlib.ExitStack() as scopes:
        for graph in graphs if len(graphs) > 1 else ():
            stock = type(graph)
            # A property can be overridden for one object only by giving it a class of its own.
            graph.__class__ = type(
                stock.__name__, (stock,), {"captures": property(linked_captures), "__slots__": ()}
            )
            scopes.callback(setattr, graph, "__class__", stock)
        yield
