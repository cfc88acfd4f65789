"""Products that keep float32's precision on a GPU that rounds their operands to TensorFloat-32.

With ten bits, a sum could come out longer than the norm by which it was clipped.
"""

import functools
import os
from typing import Any, Callable

from tfsafeops._tf import devices, tf

_KEPT_BITS = 0xFFFFE000  # the sign, the exponent and ten of the mantissa


def rounds_operands(dtype: tf.DType) -> bool:
    is_enabled = getattr(tf.config.experimental, "tensor_float_32_execution_enabled", None)
    if dtype != tf.float32 or is_enabled is None or not devices.has_gpu():
        return False
    return is_enabled() and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def unrounded(product: Callable[..., tf.Tensor], first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Return `product(first, second)`, which is linear in each.

    No op can opt out of the rounding. So the leading bits, which it leaves alone, go separately.
    """
    if not rounds_operands(first.dtype):
        return product(first, second)
    mask = tf.constant(_KEPT_BITS, tf.uint32)
    left, right = (
        tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(each, tf.uint32), mask), tf.float32)
        for each in (first, second)
    )
    pairs = (left, right), (left, second - right), (first - left, second)
    return tf.add_n([product(*pair) for pair in pairs])


def matmul(first: tf.Tensor, second: tf.Tensor, **transposes: Any) -> tf.Tensor:
    return unrounded(functools.partial(tf.matmul, **transposes), first, second)
