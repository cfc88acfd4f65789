"""Whether to build for a GPU, where the best graph depends on the device."""

import functools

from tfsafeops._tf import tf


@functools.lru_cache(maxsize=None)
def has_gpu() -> bool:
    """Whether this machine has a card that TensorFlow can use.

    The build does not tell: TensorFlow 2's ordinary wheel is built for CUDA.
    """
    return bool(tf.config.experimental.list_physical_devices("GPU"))
