"""Squared norms over several forms that stay accurate when terms cancel."""

from typing import Sequence

from tfsafeops._per_example.forms.form import Form, total
from tfsafeops._per_example.forms.transforms import cast
from tfsafeops._tf import tf

# Gram matrices square the cancellation. Up to this ratio, float32 keeps about five digits.
_MAX_CANCELLATION = 64


def squared_norms(forms: Sequence[Form], dtype: tf.DType) -> tf.Tensor:
    """Return each example's squared norm over all of `forms`."""
    stable, fragile, estimates, magnitudes = [], [], [], []
    for form in forms:
        squared, magnitude = form.squared_norms()
        if magnitude is None or form.dtype == tf.float64:
            stable.append(tf.cast(squared, dtype))
        else:
            fragile.append(form)
            estimates.append(tf.cast(squared, dtype))
            magnitudes.append(tf.cast(magnitude, dtype))
    estimate = total(stable + estimates)

    def in_double_precision() -> tf.Tensor:
        exact = total([cast(form, tf.float64).squared_norms().squared for form in fragile])
        return total([*stable, tf.cast(exact, dtype)])

    if fragile:
        cancelled = tf.reduce_any(estimate * _MAX_CANCELLATION < total(magnitudes))
        estimate = tf.cond(cancelled, in_double_precision, lambda: estimate)
    return tf.abs(estimate)  # unlike a maximum with zero, this keeps a NaN
