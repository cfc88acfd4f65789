"""What a program's random streams are numbered within."""

from typing import Any

from tfsafeops._tf import internal, tf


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
