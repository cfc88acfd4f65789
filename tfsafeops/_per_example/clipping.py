"""The rules by which an example's gradient is scaled, so that its effect on a sum is bounded."""

from typing import Any, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from tfsafeops._forms import precision
from tfsafeops._forms.form import UNDERFLOW
from tfsafeops._graph.shapes import widened
from tfsafeops._per_example.arguments import plain_number
from tfsafeops._per_example.assertions import assertion
from tfsafeops._tf import tensors, tf, xla
from tfsafeops.errors import InvalidArgumentError

_ADVICE = (
    "Pass a positive number, the largest norm that an example's gradient may have; a list with one "
    'for each variable; or "auto".'
)


class Clipped(NamedTuple):
    """What clipping gives. For a gradient that is clipped alone, the last three are scalars."""

    sums: List[Any]  # one for each variable, in float32 or wider
    norms: tf.Tensor  # in float64, before clipping; not finite where the example was dropped
    is_clipped: tf.Tensor  # whether the example counts, and was scaled down
    holds: tf.Tensor  # a scalar: unless it is true, all the rest is void


class ClippingRule:
    """Puts the variables into groups, and scales each group's gradient by its norm.

    There is one of `bounds` for each group: a float or a scalar tensor.
    """

    def __init__(self, bounds: Sequence[Any]) -> None:
        self.bounds = list(bounds)

    def with_bounds(self, bounds: Sequence[Any]) -> "ClippingRule":
        """Return the same rule with other bounds, such as placeholders. They are not checked."""
        return type(self)(bounds)

    def of_variables(self, is_kept: Sequence[bool]) -> "ClippingRule":
        """Check that the rule fits that many variables, and return it for those that are kept."""
        return self

    @property
    def sensitivity(self) -> Any:
        """How far one example can move the sums, in L2 norm: a float, or a float64 tensor."""
        bounds = [tf.cast(each, tf.float64) if tf.is_tensor(each) else each for each in self.bounds]
        return bounds[0] if len(bounds) == 1 else sum(each * each for each in bounds) ** 0.5

    def group_of(self, variable: int) -> int:
        return 0

    def grouped(self, by_variable: Any) -> List[List[Any]]:
        groups: List[List[Any]] = [[] for _ in self.bounds]
        for variable, value in by_variable.items():
            groups[self.group_of(variable)].append(value)
        return groups

    def floors(self) -> tf.Tensor:
        """Return each group's norm below which the scale hardly depends on the norm."""
        return self._stacked()

    def scales(self, squares: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        """Return the scales for float64 squared norms, whose last axis is the group.

        An example whose norm over all groups is not finite in `dtype` gets zeros.
        """
        scales = self._scales(tf.sqrt(squares), tf.minimum(self._stacked(), dtype.max))
        is_finite = _fits(tf.sqrt(tf.reduce_sum(squares, -1, keepdims=True)), dtype)
        return tf.where_v2(is_finite, scales, tf.zeros([], tf.float64))

    def clipped(self, sums: List[Any], squares: tf.Tensor, dtype: tf.DType, holds: Any) -> Clipped:
        norms = tf.sqrt(tf.reduce_sum(squares, -1))
        is_finite = _fits(norms, dtype)
        is_clipped = is_finite & tf.reduce_any(self.scales(squares, dtype) < 1, -1)
        norms = tf.where_v2(norms > dtype.max, tf.constant(np.inf, tf.float64), norms)
        return Clipped(sums, norms, is_clipped, tf.convert_to_tensor(holds))

    def _scales(self, norms: tf.Tensor, bounds: tf.Tensor) -> tf.Tensor:
        return bounds / tf.maximum(norms, bounds)

    def _stacked(self) -> tf.Tensor:
        bounds = [tf.cast(each, tf.float64) if tf.is_tensor(each) else each for each in self.bounds]
        return tf.convert_to_tensor(bounds, tf.float64)


class OneBound(ClippingRule):
    """The gradient over all variables is scaled down to the bound."""


class BoundForEach(ClippingRule):
    """Each variable's gradient is scaled down to a bound of its own."""

    def of_variables(self, is_kept: Sequence[bool]) -> ClippingRule:
        if len(self.bounds) != len(is_kept):
            raise InvalidArgumentError(
                f"clip_norm is a list of {len(self.bounds)}, but there are {len(is_kept)} "
                "variables. Pass one bound for each, in their order, or one number for all of "
                "them together."
            )
        return BoundForEach([bound for bound, kept in zip(self.bounds, is_kept) if kept])

    def group_of(self, variable: int) -> int:
        return variable


class Automatic(ClippingRule):
    """Each gradient is divided by its norm plus 0.01 (Bu et al., 2023), so the bound is 1."""

    _STABILITY = 0.01

    def floors(self) -> tf.Tensor:
        return tf.constant([self._STABILITY], tf.float64)

    def _scales(self, norms: tf.Tensor, bounds: tf.Tensor) -> tf.Tensor:
        return bounds / (norms + self._STABILITY)


def _fits(norms: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Compare the bits, since TensorFlow 1's XLA may take a NaN to be less than any number."""
    return tf.bitcast(tf.abs(norms), tf.int64) <= np.float64(dtype.max).view(np.int64)


def clipping_rule(clip_norm: Any, *, finite: bool = False) -> ClippingRule:
    """Check a user's `clip_norm`. Noise needs a `finite` one.

    This builds no op. A variable or a graph's tensor is kept as it is, for `checked_in_run`.
    """
    if isinstance(clip_norm, ClippingRule):
        return clip_norm
    if isinstance(clip_norm, str) and clip_norm == "auto":
        return Automatic([1.0])
    if tensors.is_eager(clip_norm) and isinstance(clip_norm, tf.Tensor):
        clip_norm = clip_norm.numpy()
    is_vector = isinstance(clip_norm, np.ndarray) and clip_norm.ndim == 1
    if not (is_vector or isinstance(clip_norm, (list, tuple))) or not len(clip_norm):
        return OneBound([_bound("clip_norm", clip_norm, finite)])
    return BoundForEach([_bound(f"clip_norm[{i}]", b, finite) for i, b in enumerate(clip_norm)])


def _bound(name: str, given: Any, finite: bool) -> Any:
    bound = tensors.backing_variable(given)
    if tf.is_tensor(bound):
        if not bound.shape.is_compatible_with([]):
            raise InvalidArgumentError(f"{name} has the shape {bound.shape}. {_ADVICE}")
        if not (bound.dtype.is_floating or bound.dtype.is_integer):
            raise InvalidArgumentError(f"{name} has the dtype {bound.dtype.name}. {_ADVICE}")
        if not (tensors.is_eager(bound) and isinstance(bound, tf.Tensor)):
            return bound
    number = plain_number(bound)
    if number is None or not number > 0:
        raise InvalidArgumentError(f"{name} is {given if number is None else number!r}. {_ADVICE}")
    if finite and number == np.inf:
        raise InvalidArgumentError(f"{name} is inf, but noise needs a finite bound. {_ADVICE}")
    return float(number)


def checked_in_run(rule: ClippingRule) -> ClippingRule:
    """Read the bounds that are tensors once, and fail a run in which one is not positive."""
    if not any(map(tf.is_tensor, rule.bounds)):
        return rule
    bounds = tf.reshape(rule._stacked(), [len(rule.bounds)])
    if tensors.is_eager(bounds):
        clipping_rule(bounds if isinstance(rule, BoundForEach) else bounds[0])
        return rule.with_bounds(tf.unstack(bounds))
    check = assertion(tf.reduce_all(bounds > 0), f"{_ADVICE} But clip_norm is:", bounds)
    with tf.control_dependencies([check]):
        return rule.with_bounds(tf.unstack(tf.identity(bounds)))


def clip_gradient(gradients: Sequence[Any], rule: ClippingRule) -> Tuple[Clipped, List[tf.Tensor]]:
    """Clip the ordinary gradient of one example. None and `IndexedSlices` stay what they are.

    Each sum has yet to be multiplied by its factor, which the caller can do as it adds them up.
    """
    rule = rule.of_variables([True] * len(gradients))
    present = {i: _without_repeats(each) for i, each in enumerate(gradients) if each is not None}
    given = {i: getattr(each, "values", each) for i, each in present.items()}
    dtype = max((each.dtype for each in given.values()), key=lambda d: d.size, default=tf.float32)

    def squares_in(wide: tf.DType) -> tf.Tensor:
        halves = rule.grouped({i: tf.nn.l2_loss(tf.cast(each, wide)) for i, each in given.items()})
        return 2 * tf.cast([tf.add_n(each or [tf.zeros([], wide)]) for each in halves], tf.float64)

    def careful() -> Any:
        exact = squares_in(tf.float64)
        own = tf.unstack(rule.scales(exact, dtype))
        scaled = [
            tf.cast(tf.math.multiply_no_nan(tf.cast(g, tf.float64), own[rule.group_of(i)]), g.dtype)
            for i, g in given.items()
        ]
        return scaled, tf.ones_like(exact), rule.clipped([], exact, dtype, True)[1:3]

    def quick() -> Any:
        return list(given.values()), scales, (tf.sqrt(tf.reduce_sum(squares)), is_clipped)

    # This runs for each example, and its few small ops take as long as a small model does.
    squares = squares_in(dtype)
    scales = rule.scales(squares, dtype)
    is_clipped = tf.reduce_any(scales < 1)
    is_large = tf.reduce_all(squares + tf.square(rule.floors()) >= UNDERFLOW)
    is_plain = precision.can_scale_quickly(scales) & is_large
    scaled, factors, figures = tf.cond(is_plain, quick, careful, strict=True)
    factors = tf.unstack(factors, len(rule.bounds))
    sums: List[Optional[Any]] = [None] * len(gradients)
    for i, values in zip(present, scaled):
        each = present[i]
        is_sparse = isinstance(each, tf.IndexedSlices)
        sums[i] = tf.IndexedSlices(values, each.indices, each.dense_shape) if is_sparse else values
    by_variable = [factors[rule.group_of(i)] for i in range(len(gradients))]
    return Clipped(sums, figures[0], figures[1], True), by_variable


def _without_repeats(gradient: Any) -> Any:
    """The norm of `IndexedSlices` is that of their values only if no row comes twice."""
    if not isinstance(gradient, tf.IndexedSlices):
        return widened(gradient)
    values, ids = widened(gradient.values), gradient.indices
    if xla.is_compiling():  # no size may depend on values
        return tf.unsorted_segment_sum(values, ids, gradient.dense_shape[0])
    ids, places = tf.unique(ids)
    values = tf.unsorted_segment_sum(values, places, tf.size(ids))
    return tf.IndexedSlices(values, ids, gradient.dense_shape)
