"""Norms and weighted sums that stay right where float32 fails, or an example is not finite.

Each is computed quickly where that can be trusted, and otherwise in double precision.
"""

from typing import Any, Callable, List, NamedTuple, Optional, Sequence

from tfsafeops._forms import transforms
from tfsafeops._forms.factored import Heads
from tfsafeops._forms.filters import Filter
from tfsafeops._forms.form import UNDERFLOW, Form, Norms, added, opaque, total
from tfsafeops._forms.trust import is_trusted, quick_or_careful
from tfsafeops._tf import devices, tf

_SMALLEST_WEIGHT = 2.0**-40  # a smaller one could make a factor underflow


class SquaredNorms(NamedTuple):
    values: tf.Tensor  # in float64, since the square of a float32 may not be one
    trusted: Optional[tf.Tensor]  # whether the quick way held for every example


def estimate(forms: Sequence[Form]) -> Norms:
    """Return each example's squared norm over all of `forms`, computed the quick way."""
    dtype = max((form.dtype for form in forms), key=lambda each: each.size)

    def of(form: Form) -> Norms:
        return Norms(*(t if t is None else tf.cast(t, dtype) for t in form.squared_norms()))

    return added(list(map(of, forms)))


def squared_norms(
    forms: Sequence[Form], quick: Norms, floor: Optional[tf.Tensor] = None
) -> SquaredNorms:
    """Return `quick`, the `estimate` of `forms`, unless it may be wrong.

    Norms below `floor` only have to come out below it.
    """
    squared = tf.abs(quick.squared)  # unlike a maximum with zero, this keeps a NaN
    magnitude = UNDERFLOW if quick.magnitude is None else quick.magnitude + UNDERFLOW
    if floor is not None:
        magnitude -= tf.cast(tf.square(floor), squared.dtype)
    trusted = is_trusted(squared, magnitude)

    def careful() -> tf.Tensor:
        return tf.abs(total([_doubled(form).squared_norms().squared for form in forms]))

    return SquaredNorms(
        quick_or_careful(trusted, lambda: tf.cast(squared, tf.float64), careful), trusted
    )


def clipping_weights(squared: tf.Tensor, clip_norm: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Return what scales each gradient to at most `clip_norm`: 0 if `dtype` lacks its norm."""
    norms = tf.sqrt(squared)
    return tf.where_v2(
        norms <= dtype.max, clip_norm / tf.maximum(norms, clip_norm), tf.zeros_like(norms)
    )


def weighted_sums(
    forms: Sequence[Form],
    weights: tf.Tensor,
    trusted: Optional[tf.Tensor],
    counted: Optional[tf.Tensor] = None,
) -> List[tf.Tensor]:
    """Sum each form by float64 `weights`. An example of weight 0 adds 0, whatever it holds.

    `trusted` is that of the forms' norms. `counted` is 0 or 1 for each example.
    """
    if trusted is not None:
        trusted &= tf.reduce_all(weights >= _SMALLEST_WEIGHT)
    if counted is not None:
        weights *= counted

    def each_of(reduce: Callable[[Form, tf.Tensor], tf.Tensor]) -> Any:
        # Unlike a list of one, a dictionary comes out of every cond as it went in.
        return lambda: {index: reduce(form, weights) for index, form in enumerate(forms)}

    sums = quick_or_careful(trusted, each_of(_quick_sum), each_of(_careful_sum))
    return [sums[index] for index in range(len(forms))]


def _quick_sum(form: Form, weights: tf.Tensor) -> tf.Tensor:
    return form.weighted_sum(tf.cast(weights, form.dtype))


def _careful_sum(form: Form, weights: tf.Tensor) -> tf.Tensor:
    # A GPU comes here in every run, and most cards are slow at float64.
    wide = form if devices.has_gpu() else transforms.cast(form, tf.float64)
    roots = tf.cast(tf.sqrt(weights), wide.dtype)
    return tf.cast(wide.scaled(roots).weighted_sum(roots), form.dtype)


def _doubled(form: Form) -> Form:
    """Return `form` in float64. On a GPU, what must be formed for its norm is formed first."""

    def of_term(term: Form) -> Form:
        if devices.has_gpu() and isinstance(term, (Filter, Heads)):
            term = opaque(term)
        return transforms.cast(term, tf.float64)

    return transforms.map_terms(form, of_term)
