"""Whether ops are being built for XLA."""

from tfsafeops._tf import internal, tf

_in_xla_context = internal("ops.control_flow_util:GraphOrParentsInXlaContext")


def is_compiling() -> bool:
    """Whether new ops go into `jit_compile=True` or `xla.compile`.

    Others may be compiled as well, later: a loaded function, or a cluster that TensorFlow finds.
    """
    return bool(_in_xla_context(tf.get_default_graph()))
