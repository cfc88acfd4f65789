"""Choosing in a run between a quick result and a careful one."""

from typing import Any, Callable, Optional

from tfsafeops._tf import devices, tf

# Squares of sums square the cancellation. Up to this ratio, float32 keeps about five digits.
_MAX_CANCELLATION = 64


def is_accurate(squares: tf.Tensor, magnitude: Any) -> tf.Tensor:
    """Say whether `squares`, whose errors are relative to `magnitude`, are finite and accurate."""
    return tf.reduce_all(tf.is_finite(squares) & (squares * _MAX_CANCELLATION >= magnitude))


def quick_or_careful(
    trusted: Optional[tf.Tensor], quick: Callable[[], Any], careful: Callable[[], Any]
) -> Any:
    """None stands for no. So does a GPU's answer, for which the host would have to wait."""
    if trusted is None or devices.has_gpu():
        return careful()
    return tf.cond(trusted, quick, careful, strict=True)
