"""Sums that Grappler cannot turn into a temporary variable.

Short of memory, Grappler accumulates an `AddN` of three or more terms in a variable that is
keyed by the node's name, so overlapping iterations of a loop collide. It also folds chains of
additions into such an `AddN`. A safe sum has two terms, and is marked as folded already.
"""

import contextlib
import functools
import weakref
from typing import Any, ContextManager, MutableSet

import wrapt

from tfsafeops._tf import autodiff, contexts, tensors, tf
from tfsafeops._tf.op_hooks import Create, NewOp, intercept

FOLDED_MARK = "_grappler_ArithmeticOptimizer_AddOpsRewriteStage"

_WIDE_SUMS = frozenset({"AddN", "AccumulateNV2"})
_SUMS = _WIDE_SUMS | {"Add", "AddV2", "Sub"}  # Grappler turns a - (-b) into a + b
_PROTECTED: MutableSet[tf.Graph] = weakref.WeakSet()


def safe_sums(graph: tf.Graph, *, everywhere: bool = False) -> ContextManager[Any]:
    """Make safe every sum that this thread creates in a loop of `graph`. Scopes may nest.

    Every function counts as a loop body, since a loop may call it later. Pass `everywhere` for
    ops that are built outside a loop and then copied into one: importing bypasses this scope.
    """
    _PROTECTED.add(graph)
    if autodiff.pfor_rejects_attributes():
        return contextlib.ExitStack()
    return intercept(graph, _make_safe if everywhere else _make_safe_in_loops)


def has_safe_gradients(graph: tf.Graph) -> bool:
    """Whether `safe_sums` has been used in `graph`, or in a graph around it."""
    return any(each in _PROTECTED for each in tensors.enclosing_graphs(graph))


def safe_sums_in_gradients(graph: tf.Graph) -> ContextManager[Any]:
    """Do as `safe_sums` does, but only for the ops that a call of `tf.gradients` creates."""
    return intercept(graph, _make_safe_in_gradients)


def _make_safe_in_gradients(create: Create, graph: tf.Graph, new: NewOp) -> tf.Operation:
    if "/gradients" in f"/{graph.get_name_scope()}":
        return _make_safe_in_loops(create, graph, new)
    return create(new)


def _make_safe_in_loops(create: Create, graph: tf.Graph, new: NewOp) -> tf.Operation:
    if graph.building_function or contexts.innermost_loop(contexts.current_context(graph)):
        return _make_safe(create, graph, new)
    return create(new)


def _make_safe(create: Create, graph: tf.Graph, new: NewOp) -> tf.Operation:
    if new.op_type not in _SUMS:
        return create(new)
    attrs = {**(new.attrs or {}), FOLDED_MARK: tf.AttrValue(b=True)}
    if new.op_type not in _WIDE_SUMS:
        return create(new._replace(attrs=attrs))

    terms = list(new.inputs)
    if len(terms) > 2:
        terms = [functools.reduce(lambda a, b: tf.add_n([a, b]), terms[:-1]), terms[-1]]
    attrs["N"] = tf.AttrValue(i=len(terms))
    shape = attrs.pop("shape", None)
    op = create(NewOp("AddN", terms, new.dtypes, name=new.name, attrs=attrs))
    return op if shape is None else _InPlaceOfAccumulateN(op, shape.shape)


class _InPlaceOfAccumulateN(wrapt.ObjectProxy):
    """An `AddN` for `tf.accumulate_n`, which reads the shape back from the op that it made."""

    def __init__(self, op: tf.Operation, shape: Any) -> None:
        super().__init__(op)
        self._self_shape = shape

    def get_attr(self, name: str) -> Any:
        return self._self_shape if name == "shape" else self.__wrapped__.get_attr(name)
