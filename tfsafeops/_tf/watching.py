"""Seeing the ops that a program goes on to add to a graph."""

from typing import Any, Callable

from tfsafeops._tf import private, tf


def on_each_new_op(graph: tf.Graph, see: Callable[[tf.Operation], None]) -> None:
    """Call `see` for every later op of `graph`, from any thread. It may raise."""
    finish = private(graph, "_create_op_helper")

    def finish_and_see(op: tf.Operation, *args: Any, **kwargs: Any) -> None:
        finish(op, *args, **kwargs)
        see(op)

    graph._create_op_helper = finish_and_see


def is_of_a_gradient(op: tf.Operation) -> bool:
    """`tf.gradients` notes on each of its ops which op it differentiates."""
    return getattr(op, "_original_op", None) is not None
