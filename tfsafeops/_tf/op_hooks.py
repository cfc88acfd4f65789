"""Intercept the ops that one thread adds to one graph and to the functions that it builds.

No class or module is changed. The hooks are instance attributes of the graphs concerned, and of
TensorFlow's default-graph stack, which is a `threading.local`.
"""

import collections
import contextlib
import functools
import threading
from typing import (
    Any,
    Callable,
    ContextManager,
    Counter,
    Dict,
    Iterator,
    List,
    NamedTuple,
    Optional,
    Sequence,
)

from tfsafeops._tf import VERSION, internal, private, tf
from tfsafeops._tf.scopes import shadowed

# The one method through which all of a graph's new ops pass, whatever its class.
_CREATE = "create_op" if VERSION < (2, 1) else "_create_op_internal"


class NewOp(NamedTuple):
    """The arguments with which a graph is about to create an op."""

    op_type: str
    inputs: List[tf.Tensor]
    dtypes: Optional[Sequence[Any]] = None
    input_types: Optional[Sequence[Any]] = None
    name: Optional[str] = None
    attrs: Optional[Dict[str, tf.AttrValue]] = None
    op_def: Any = None


Create = Callable[[NewOp], tf.Operation]
Hook = Callable[[Create, tf.Graph, NewOp], tf.Operation]


class _ThreadHooks(threading.local):
    def __init__(self) -> None:
        self.by_graph: Dict[tf.Graph, List[Hook]] = collections.defaultdict(list)


_this_thread = _ThreadHooks()
_lock = threading.Lock()
_users: Counter[tf.Graph] = collections.Counter()  # replicas share a graph, on several threads


@contextlib.contextmanager
def intercept(graph: tf.Graph, hook: Hook) -> Iterator[None]:
    """Let `hook(create, graph, new_op)` make this thread's ops. Entering twice has no effect."""
    stack = internal("framework.ops:_default_graph_stack")
    make_default = private(stack, "get_controller")

    @contextlib.contextmanager
    def follow(function: tf.Graph) -> Iterator[tf.Graph]:
        with _hooked(function, hook), make_default(function) as default:
            yield default

    def make_default_and_follow(entered: tf.Graph) -> ContextManager[tf.Graph]:
        # Every new op enters its graph several times, so the common case must be quick.
        if entered.building_function and hook not in _this_thread.by_graph.get(entered, ()):
            return follow(entered)
        return make_default(entered)

    with _hooked(graph, hook), shadowed(stack, "get_controller", make_default_and_follow):
        yield


@contextlib.contextmanager
def _hooked(graph: tf.Graph, hook: Hook) -> Iterator[None]:
    stock = private(graph, _CREATE)
    hooks = _this_thread.by_graph[graph]
    if hook in hooks:
        yield
        return
    with _lock:
        if not _users[graph]:
            setattr(graph, _CREATE, functools.partial(_dispatch, graph, stock))
        _users[graph] += 1
    hooks.append(hook)
    try:
        yield
    finally:
        hooks.remove(hook)
        if not hooks:
            del _this_thread.by_graph[graph]
        with _lock:
            _users[graph] -= 1
            if not _users[graph]:
                del _users[graph]
                delattr(graph, _CREATE)


def _dispatch(
    graph: tf.Graph, stock: Callable[..., tf.Operation], *args: Any, **kwargs: Any
) -> tf.Operation:
    fields = {name: kwargs.pop(name) for name in NewOp._fields if name in kwargs}
    known, rest = args[: len(NewOp._fields)], args[len(NewOp._fields) :]

    def create_for_real(new: NewOp) -> tf.Operation:
        return stock(*new, *rest, **kwargs)

    create: Create = create_for_real
    for hook in _this_thread.by_graph.get(graph, ()):
        create = functools.partial(hook, create, graph)
    return create(NewOp(*known, **fields))
