"""Failing a run with a message, and what takes the place of that under XLA, which drops assertions.

There a condition on shapes fails the compilation. A condition on values makes the results NaN.
"""

import contextlib
import functools
import re
import threading
from typing import Any, Iterator, List, Optional, Sequence

from tfsafeops._graph.solver import reachable
from tfsafeops._ops.control_flow import MERGE
from tfsafeops._ops.record import Trait, type_has
from tfsafeops._tf import bodies, tf, xla

_CHOSEN_IN_A_RUN = frozenset({*MERGE.types, *bodies.LOOPS, *bodies.BRANCHES})
_LONGEST_NAME = 160
_BITS_OF_NAN = 0x7FC00000


class _Collection(threading.local):
    assumptions: Optional[List[tf.Tensor]] = None


_collection = _Collection()


def assertion(condition: tf.Tensor, *message: Any) -> tf.Operation:
    """Like `tf.Assert`, without the cond that it builds around the op.

    Make it inside `collecting`, and pass the results through `guarded`.
    """
    # The op would print each quotation mark around a name with a backslash.
    parts = [part.replace("'", "") if isinstance(part, str) else part for part in message]
    check = tf.raw_ops.Assert(condition=condition, data=parts)
    is_of_shapes = _reads_only_shapes(condition)
    # Even a shape may depend on values, but only XLA is worth the cost of guarding against that.
    if _collection.assumptions is not None and (xla.is_compiling() or not is_of_shapes):
        _collection.assumptions.append(condition)
    if not is_of_shapes:
        return check
    name = re.sub("[^A-Za-z0-9]+", "_", f"tfsafeops check failed: {parts[0]}")[:_LONGEST_NAME]
    # XLA refuses a size of -1. This op has state, so Grappler keeps it although nothing reads it.
    with tf.control_dependencies([check]):
        size = tf.cast(condition, tf.int32) - 1
        return tf.raw_ops.Empty(shape=[size], dtype=tf.float32, name=name).op


@contextlib.contextmanager
def collecting(inherit: bool = False) -> Iterator[List[tf.Tensor]]:
    """Gather what is asserted in this scope, and outside any such scope within it.

    With `inherit`, it starts from what the scope around it has gathered.
    """
    outer = _collection.assumptions
    found = list(outer or ()) if inherit else []
    _collection.assumptions = found
    try:
        yield found
    finally:
        _collection.assumptions = outer


def guarded(results: Any, earlier: Sequence[tf.Tensor] = ()) -> Any:
    """Return a nest of `results`, as NaN unless `earlier` and all that was collected hold."""
    conditions = [*earlier, *(_collection.assumptions or ())]
    if not conditions or not tf.nest.flatten(results):
        return results

    holds = functools.reduce(tf.logical_and, conditions)

    def spoilt() -> Any:
        # Made of bits, since TensorFlow 1's XLA may put anything for a NaN that it can see.
        nan_or_zero = tf.bitcast(tf.cast(~holds, tf.int32) * _BITS_OF_NAN, tf.float32)
        return tf.nest.map_structure(lambda each: each + tf.cast(nan_or_zero, each.dtype), results)

    return spoilt() if xla.is_compiling() else tf.cond(holds, lambda: results, spoilt)


def _reads_only_shapes(condition: tf.Tensor) -> bool:
    def inputs(op: tf.Operation) -> List[tf.Operation]:
        return [] if type_has(op.type, Trait.STATIC) else [tensor.op for tensor in op.inputs]

    return all(
        type_has(op.type, Trait.STATIC)
        or (len(op.inputs) > 0 and not op.op_def.is_stateful and op.type not in _CHOSEN_IN_A_RUN)
        for op in reachable([condition.op], inputs)
    )
