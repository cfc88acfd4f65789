"""Norms and weighted sums that stay right where float32 fails, or an example is not finite.

Each is computed quickly where that can be trusted, and otherwise in double precision.
"""

import functools
from typing import Any, Callable, Iterable, List, NamedTuple, Optional, Sequence

from tfsafeops._forms import transforms
from tfsafeops._forms.bundles import Bundles
from tfsafeops._forms.filters import Filter
from tfsafeops._forms.form import UNDERFLOW, Form, Norms, joint_norms, opaque
from tfsafeops._forms.trust import is_accurate, quick_or_careful
from tfsafeops._tf import devices, tf

_SMALLEST_SCALE = 2.0**-40  # a smaller one could make a factor underflow
_RARELY_COPIED = 1 << 19  # in a branch that hardly ever runs, the number of ops matters most


class SquaredNorms(NamedTuple):
    values: tf.Tensor
    trusted: Optional[tf.Tensor]  # whether the quick way held for every example; None for no


def widest(forms: Iterable[Form]) -> tf.DType:
    return max((form.dtype for form in forms), key=lambda each: each.size, default=tf.float32)


def can_scale_quickly(scales: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(scales >= _SMALLEST_SCALE)


class Grouped:
    """The forms of different tensors, each in one of so many `columns`, for `count` examples.

    Norms and scales have a row for each example, and those columns. They are float64, since the
    square of a float32 may not be one.
    """

    def __init__(
        self, forms: Sequence[Form], groups: Sequence[int], columns: int, count: Any
    ) -> None:
        self._forms, self._groups, self._columns, self._count = forms, groups, columns, count
        self._bundles = Bundles(forms, groups)
        self._estimate: Optional[Norms] = None

    def quick_norms(self, floors: Optional[tf.Tensor] = None) -> SquaredNorms:
        """Norms below their group's floor only have to come out below it."""
        dtype = widest(self._forms)
        self._estimate = self._estimate or self._norms(self._bundles, lambda form: form, dtype)
        squared, magnitude = self._estimate
        magnitude = UNDERFLOW if magnitude is None else magnitude + UNDERFLOW
        if floors is not None:
            magnitude -= tf.cast(tf.square(floors), dtype)
        return SquaredNorms(tf.cast(squared, tf.float64), is_accurate(squared, magnitude))

    def norms(self, floors: Optional[tf.Tensor] = None) -> SquaredNorms:
        """Return `quick_norms`, unless they may be wrong."""

        def careful() -> tf.Tensor:
            return self._norms(self._for_careful(), _doubled, tf.float64).squared

        if devices.has_gpu() or not self._forms:  # to branch, the host would wait for the GPU
            return SquaredNorms(careful(), None)
        quick, trusted = self.quick_norms(floors)
        return SquaredNorms(tf.cond(trusted, lambda: quick, careful), trusted)

    def quick_sums(self, scales: tf.Tensor) -> List[tf.Tensor]:
        return self._bundles.taken_apart(_each(self._bundles, scales, _quick_sum))

    def sums(
        self, scales: tf.Tensor, trusted: Optional[tf.Tensor], counted: Optional[tf.Tensor] = None
    ) -> List[tf.Tensor]:
        """Do as `quick_sums` does, but an example of scale 0 adds 0, whatever it holds.

        `trusted` is that of the norms. `counted` is 0 or 1 for each example.
        """
        if not self._forms:
            return []
        if trusted is not None:
            trusted &= can_scale_quickly(scales)
        if counted is not None:
            scales *= counted[:, None]

        def careful() -> List[tf.Tensor]:
            bundles = self._for_careful()
            return bundles.taken_apart(_each(bundles, tf.sqrt(scales), _careful_sum))

        quick = functools.partial(_each, self._bundles, scales, _quick_sum)
        return self._bundles.taken_apart(quick_or_careful(trusted, quick, careful))

    def _for_careful(self) -> Bundles:
        """Join further what is joined already, so that a branch reads few tensors."""
        largest = 0 if devices.has_gpu() else _RARELY_COPIED  # a GPU comes here in every run
        return Bundles(self._bundles.joined, self._bundles.groups, largest)

    def _norms(self, bundles: Bundles, convert: Callable[[Form], Form], dtype: tf.DType) -> Norms:
        groups: List[List[Form]] = [[] for _ in range(self._columns)]
        for form, group in zip(bundles.joined, bundles.groups):
            groups[group].append(convert(form))
        zeros = tf.zeros([self._count], dtype)
        norms = [joint_norms(group, dtype) if group else Norms(zeros) for group in groups]
        squared, magnitude = (
            tf.stack([zeros if each is None else each for each in field], 1)
            for field in zip(*norms)
        )
        return Norms(tf.abs(squared), magnitude)  # unlike a maximum with zero, this keeps a NaN


def _each(bundles: Bundles, scales: tf.Tensor, reduce: Callable[..., Any]) -> List[tf.Tensor]:
    columns = tf.unstack(scales, axis=1)
    return [reduce(form, columns[group]) for form, group in zip(bundles.joined, bundles.groups)]


def _quick_sum(form: Form, scales: tf.Tensor) -> tf.Tensor:
    return form.weighted_sum(tf.cast(scales, form.dtype))


def _careful_sum(form: Form, roots: tf.Tensor) -> tf.Tensor:
    # Most cards are slow at float64.
    wide = form if devices.has_gpu() else transforms.cast(form, tf.float64)
    roots = tf.cast(roots, wide.dtype)
    return tf.cast(wide.scaled(roots).weighted_sum(roots), form.dtype)


def _doubled(form: Form) -> Form:
    """Return `form` in float64. On a GPU, what must be formed for its norm is formed first."""

    def of_term(term: Form) -> Form:
        is_formed = devices.has_gpu() and isinstance(term, Filter)
        return transforms.cast(opaque(term) if is_formed else term, tf.float64)

    return transforms.map_terms(form, of_term)
