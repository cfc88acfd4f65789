"""Whether ops are being built for XLA."""

from tfsafeops._tf import internal, tf

_in_xla_context = internal("ops.control_flow_util:GraphOrParentsInXlaContext")


def is_compiling() -> bool:
    """Whether new ops go into `jit_compile=True` or `xla.compile`.

    Others may be compiled as well, later: a loaded function, or a cluster that TensorFlow finds.
    """
    return bool(_in_xla_context(tf.get_default_graph()))


def is_outermost() -> bool:
    """Whether new ops go into a compiled function itself, and not into a loop, branch or call."""
    outer = getattr(tf.get_default_graph(), "outer_graph", None)
    return outer is not None and bool(internal("ops.control_flow_util:InXlaContext")(outer))
