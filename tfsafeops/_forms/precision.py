"""Norms and weighted sums that stay right where float32 fails, or an example is not finite.

Each is computed quickly where that can be trusted, and otherwise in double precision. Norms and
scales are float64, since the square of a float32 may not be one. They have a row for each example,
and a column for each group of forms.
"""

from typing import Any, Callable, Iterable, List, NamedTuple, Optional, Sequence

from tfsafeops._forms import transforms
from tfsafeops._forms.factored import Heads
from tfsafeops._forms.filters import Filter
from tfsafeops._forms.form import UNDERFLOW, Form, Norms, opaque, total
from tfsafeops._forms.trust import is_accurate, quick_or_careful
from tfsafeops._tf import devices, tf

Groups = Sequence[Sequence[Form]]
Estimate = Callable[[Form], Norms]

_SMALLEST_SCALE = 2.0**-40  # a smaller one could make a factor underflow


class SquaredNorms(NamedTuple):
    values: tf.Tensor
    trusted: Optional[tf.Tensor]  # whether the quick way held for every example; None for no


def widest(forms: Iterable[Form]) -> tf.DType:
    return max((form.dtype for form in forms), key=lambda each: each.size, default=tf.float32)


def _estimate(form: Form) -> Norms:
    return form.squared_norms()


def quick_squared_norms(
    groups: Groups, count: Any, floors: Optional[tf.Tensor] = None, estimate: Estimate = _estimate
) -> SquaredNorms:
    """Norms below their group's floor only have to come out below it."""
    dtype = widest(form for group in groups for form in group)
    norms = [list(map(estimate, group)) for group in groups]
    # Unlike a maximum with zero, this keeps a NaN.
    squared = tf.abs(_columns([[each.squared for each in group] for group in norms], count, dtype))
    magnitudes = [[n.magnitude for n in group if n.magnitude is not None] for group in norms]
    magnitude = _columns(magnitudes, count, dtype) + UNDERFLOW
    if floors is not None:
        magnitude -= tf.cast(tf.square(floors), dtype)
    return SquaredNorms(tf.cast(squared, tf.float64), is_accurate(squared, magnitude))


def squared_norms(
    groups: Groups, count: Any, floors: Optional[tf.Tensor] = None, estimate: Estimate = _estimate
) -> SquaredNorms:
    """Return `quick_squared_norms`, unless they may be wrong."""

    def careful() -> tf.Tensor:
        norms = [[_doubled(form).squared_norms().squared for form in group] for group in groups]
        return tf.abs(_columns(norms, count, tf.float64))

    if devices.has_gpu() or not any(groups):  # to branch, the host would have to wait for the GPU
        return SquaredNorms(careful(), None)
    quick, trusted = quick_squared_norms(groups, count, floors, estimate)
    return SquaredNorms(tf.cond(trusted, lambda: quick, careful), trusted)


def _columns(groups: List[List[tf.Tensor]], count: Any, dtype: tf.DType) -> tf.Tensor:
    zeros = None if all(groups) else tf.zeros([count], dtype)
    return tf.stack([total([tf.cast(t, dtype) for t in group] or [zeros]) for group in groups], 1)


def can_scale_quickly(scales: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(scales >= _SMALLEST_SCALE)


def quick_sums(forms: Sequence[Form], groups: Sequence[int], scales: tf.Tensor) -> List[tf.Tensor]:
    """Sum each form by the column of `scales` that `groups` gives it."""
    dtypes = {form.dtype.name: form.dtype for form in forms}
    columns = {name: tf.unstack(tf.cast(scales, dtype), axis=1) for name, dtype in dtypes.items()}
    return [form.weighted_sum(columns[form.dtype.name][at]) for form, at in zip(forms, groups)]


def weighted_sums(
    forms: Sequence[Form],
    groups: Sequence[int],
    scales: tf.Tensor,
    trusted: Optional[tf.Tensor],
    counted: Optional[tf.Tensor] = None,
) -> List[tf.Tensor]:
    """Do as `quick_sums` does, but an example of scale 0 adds 0, whatever it holds.

    `trusted` is that of the forms' norms. `counted` is 0 or 1 for each example.
    """
    if not forms:
        return []
    if trusted is not None:
        trusted &= can_scale_quickly(scales)
    if counted is not None:
        scales *= counted[:, None]

    def careful() -> List[tf.Tensor]:
        roots = tf.unstack(tf.sqrt(scales), axis=1)
        return [_careful_sum(form, roots[at]) for form, at in zip(forms, groups)]

    return quick_or_careful(trusted, lambda: quick_sums(forms, groups, scales), careful)


def _careful_sum(form: Form, roots: tf.Tensor) -> tf.Tensor:
    # A GPU comes here in every run, and most cards are slow at float64.
    wide = form if devices.has_gpu() else transforms.cast(form, tf.float64)
    roots = tf.cast(roots, wide.dtype)
    return tf.cast(wide.scaled(roots).weighted_sum(roots), form.dtype)


def _doubled(form: Form) -> Form:
    """Return `form` in float64. On a GPU, what must be formed for its norm is formed first."""

    def of_term(term: Form) -> Form:
        if devices.has_gpu() and isinstance(term, (Filter, Heads)):
            term = opaque(term)
        return transforms.cast(term, tf.float64)

    return transforms.map_terms(form, of_term)
