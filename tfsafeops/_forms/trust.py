"""Choosing in a run between a quick result and a careful one."""

from typing import Any, Callable, Optional

from tfsafeops._tf import devices, tf

# Squares of sums square the cancellation. Up to this ratio, float32 keeps about five digits.
_MAX_CANCELLATION = 64


def is_trusted(squares: tf.Tensor, magnitude: Any) -> Optional[tf.Tensor]:
    """Say whether `squares`, whose errors are relative to `magnitude`, are finite and accurate.

    None stands for no. A GPU gets that answer, since to branch on one of its values the host
    would have to wait for it.
    """
    if devices.has_gpu():
        return None
    return tf.reduce_all(tf.is_finite(squares) & (squares * _MAX_CANCELLATION >= magnitude))


def quick_or_careful(
    trusted: Optional[tf.Tensor], quick: Callable[[], Any], careful: Callable[[], Any]
) -> Any:
    return careful() if trusted is None else tf.cond(trusted, quick, careful)
