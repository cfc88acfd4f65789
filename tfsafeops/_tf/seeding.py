"""What a program's random streams are numbered within."""

from typing import Any

from tfsafeops._tf import VERSION, internal, tf


def seeding_scope() -> Any:
    """Return an object that lives as long as the current program's seeds hold.

    That is the outermost graph. With eager execution outside, it is the generator that each
    `tf.random.set_seed` replaces, so that seeding again starts the streams again.
    """
    with tf.init_scope():
        if not tf.executing_eagerly():
            return tf.get_default_graph()
    context = internal("eager.context:context")()
    return getattr(context, "_rng", context)


def demands_seeds() -> bool:
    """Say whether `enable_op_determinism` makes the usual random ops fail without a seed."""
    return VERSION >= (2, 8) and internal("framework.config:is_op_determinism_enabled")()
