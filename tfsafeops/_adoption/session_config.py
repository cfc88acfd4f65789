"""A session configuration under which no loop can fail with `tmp_var`."""

from typing import Optional

from tfsafeops._tf import tf
from tfsafeops.errors import InvalidArgumentError


def session_config(base: Optional[tf.ConfigProto] = None) -> tf.ConfigProto:
    """Return a copy of `base`, or a new config, in which Grappler makes no temporary variables.

    This protects what `tso.gradients` did not build: forward loops, imported graphs and other
    code's gradients. Grappler's other passes, and the rest of `base`, stay as they are.
    """
    config = tf.ConfigProto()
    if base is not None:
        if not isinstance(base, tf.ConfigProto):
            raise InvalidArgumentError(
                f"base is a {type(base).__name__}, not a session configuration. Pass a "
                "tf.ConfigProto, or nothing."
            )
        config.CopyFrom(base)
    rewrites = config.graph_options.rewrite_options
    # Only these modes run the scheduling pass, which rewrites sums. No mode has both swapping
    # and recomputation without it, so HEURISTICS keeps what it adds to the default.
    without_scheduling = {
        rewrites.DEFAULT_MEM_OPT: rewrites.SWAPPING_HEURISTICS,
        rewrites.HEURISTICS: rewrites.RECOMPUTATION_HEURISTICS,
        rewrites.SCHEDULING_HEURISTICS: rewrites.NO_MEM_OPT,
    }
    mode = rewrites.memory_optimization
    rewrites.memory_optimization = without_scheduling.get(mode, mode)
    return config
