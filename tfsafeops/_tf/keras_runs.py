"""Tells what Keras' `fit`, `evaluate` and `predict` will run, and has a hand in their sessions."""

import functools
import re
import sys
import traceback
from typing import Any, Callable, List, Pattern, Sequence, Tuple

from tfsafeops._tf import internal, tensors, tf, unexported

_KERAS = re.compile(r"(tensorflow(_core)?\.python\.|tf_)?keras\.")
_TRAINING = re.compile(
    _KERAS.pattern + r".*\.(training\w*|trainer):.*(fit|evaluate|predict|step|batch|train)"
)
_FUNCTIONS = re.compile(
    r"(train|test|predict|distributed)_function|run_step|(one|multi)_step_on_(data|iterator)\w*"
)
_CONTROL_FLOW = "control_flow_v2_func_graphs"

Connections = List[Tuple[tf.Tensor, tf.Tensor]]  # placeholders, and what to read in their place


def in_training_code() -> bool:
    """Whether Keras' own loops have led to this call."""
    return _is_called_from(_TRAINING)


def in_own_function() -> bool:
    """Whether new ops go into a function of those loops, which this process alone will run.

    A user's function inside it does not count: its trace is kept, and could be exported later.
    """
    graphs = tensors.enclosing_graphs(tf.get_default_graph())
    functions = (each for each in graphs if each.building_function)
    names = [each.name for each in functions if not type(each).__module__.endswith(_CONTROL_FLOW)]
    strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
    return (
        bool(names)
        and all(map(_FUNCTIONS.fullmatch, names))
        and (strategy is None or type(strategy).__name__.startswith(("Mirrored", "OneDevice")))
        and in_training_code()
    )


def builds_in_the_users_graph() -> bool:
    """Whether Keras is calling a layer in a TensorFlow 1 graph, outside its loops and branches."""
    graph = tf.get_default_graph()
    return (
        unexported.CAN_HIDE
        and not (tf.executing_eagerly() or graph.building_function)
        and graph._get_control_flow_context() is None
        and _is_called_from(_KERAS)
    )


def _is_called_from(pattern: Pattern[str]) -> bool:
    """`pattern` matches the start of "module:function"."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(pattern.match(f"{f.f_globals.get('__name__')}:{f.f_code.co_name}") for f in frames)


@functools.lru_cache(maxsize=None)
def connect_in_sessions(
    connections: Callable[[tf.Graph, Sequence[tf.Operation]], Connections],
) -> None:
    """Have Keras' functions in this process's sessions apply `connections(graph, fetched ops)`."""
    function_class = internal("keras.backend:GraphExecutionFunction")
    stock = function_class._make_callable

    @functools.wraps(stock)
    def _make_callable(self: Any, arrays: Any, symbols: Any, values: Any, session: Any) -> None:
        pairs: Connections = []
        if not session.sess_str and not session.graph.finalized:
            results = map(session.graph.as_graph_element, [*self.outputs, *self.fetches])
            fetched = [self.updates_op, *(getattr(each, "op", each) for each in results)]
            pairs = connections(session.graph, fetched)
        targets, sources = zip(*pairs) if pairs else ((), ())
        stock(self, arrays, [*symbols, *targets], [*values, *sources], session)
        self._feed_symbols, self._symbol_vals = symbols, values  # which its next call compares

    function_class._make_callable = _make_callable
