"""Failing a run with a message."""

from typing import Any

from tfsafeops._tf import tf


def assertion(condition: tf.Tensor, *message: Any) -> tf.Operation:
    """Like `tf.Assert`, without the cond that it builds around the op."""
    # The op would print each quotation mark around a name with a backslash.
    parts = [part.replace("'", "") if isinstance(part, str) else part for part in message]
    return tf.raw_ops.Assert(condition=condition, data=parts)
