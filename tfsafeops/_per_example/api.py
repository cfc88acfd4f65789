"""The public per-example functions.

In each, axis 0 of `ys` is the example and its other axes are summed. `xs` is one variable or
tensor, or a list of them. Example `i`'s gradient is `tf.gradients(ys[i], xs)` in the same run.
"""

import contextlib
from typing import Any, Callable, Hashable, Iterator, List, NamedTuple, Optional, Sequence, Union

from tfsafeops._backprop import callables
from tfsafeops._backprop.gradients import wants_zeros
from tfsafeops._graph.shapes import static_shape
from tfsafeops._per_example import arguments, bounds, privacy
from tfsafeops._per_example.clipped_sums import clipped_sums
from tfsafeops._per_example.clipping import checked_in_run, clipping_rule
from tfsafeops._per_example.explanation import Explanation, explained
from tfsafeops._per_example.plan import Method, Plan
from tfsafeops._per_example.reductions import BatchGradients, ByTarget, building, in_order, reduced
from tfsafeops._tf import tf
from tfsafeops._tf.autograph import without_autograph

Losses = Union[tf.Tensor, Callable[..., tf.Tensor]]
_Tensors = List[Optional[tf.Tensor]]


@without_autograph
def per_example_gradients(
    ys: Losses,
    xs: Any,
    *,
    args: Sequence[Any] = (),
    method: str = "auto",
    unconnected_gradients: Any = "none",
    max_bytes: Optional[int] = 8 << 30,
) -> _Tensors:
    """Return, for each of `xs`, every example's gradient: a tensor of shape `[B] + x.shape`.

    Args:
        ys: the losses, or a function that computes them. Axis 0 is the example, and other axes
            are summed. In eager mode it must be a function, which is traced as by `tf.function`.
        xs: a variable or a tensor, or a list of them.
        args: the arguments of that function. Pass here whatever changes from call to call.
        method: "one_pass" takes one backward pass, and raises unless it can prove that exact.
            "loop" takes one for each example, on any model. "auto" chooses for each of `xs`.
        unconnected_gradients: "none" or "zero", for an `x` that `ys` does not depend on.
        max_bytes: a larger result is refused before it is allocated. None sets no limit.
    """
    limit = bounds.checked_max_bytes(max_bytes)

    def build(call: _Call, _: None) -> _Tensors:
        with call.building() as batch:
            counted = [
                choice.target
                for choice in call.plan.choices
                if call.zeros or choice.method is not Method.UNCONNECTED
            ]
            with tf.control_dependencies(bounds.within_bytes(batch.count, counted, limit)):
                return call.results(reduced(batch, BatchGradients.gradients), [batch.count])

    settings = _CallSettings.of("per_example_gradients", method, unconnected_gradients, limit)
    return settings.run(build, ys, args, xs)


@without_autograph
def per_example_gradient_norms(
    ys: Losses,
    xs: Any,
    *,
    args: Sequence[Any] = (),
    method: str = "auto",
    unconnected_gradients: Any = "none",
) -> tf.Tensor:
    """Return the L2 norm of each example's gradient over all of `xs`, of shape `[B]`.

    The arguments are those of `per_example_gradients`. An unconnected `x` adds nothing.
    """

    def build(call: _Call, _: None) -> tf.Tensor:
        with call.building() as batch:
            return call.per_example(tf.sqrt(reduced(batch, BatchGradients.squared_norms)))

    settings = _CallSettings.of("per_example_gradient_norms", method, unconnected_gradients)
    return settings.run(build, ys, args, xs)


@without_autograph
def clipped_gradient_sum(
    ys: Losses,
    xs: Any,
    clip_norm: Any,
    *,
    args: Sequence[Any] = (),
    method: str = "auto",
    unconnected_gradients: Any = "none",
    allow_mixing: bool = False,
) -> _Tensors:
    """Return, for each of `xs`, the sum of the examples' gradients after clipping, as in DP-SGD.

    Args:
        clip_norm: a positive number or scalar tensor. Each example's gradient is scaled to a norm
            of at most this, over all of `xs`. A list has a bound for each `x`, which is then
            clipped alone, so that an example moves the sums by the list's L2 norm at most.
            "auto" divides each gradient by its norm plus 0.01, so that the bound is 1.
        allow_mixing: clip even though one example's loss may depend on another example. The sum
            then has no bound on what one example can change, so by default that raises.

    The other arguments are those of `per_example_gradients`.
    """
    rule = clipping_rule(clip_norm)

    def build(call: _Call, bounds: List[Any]) -> _Tensors:
        proof = None if allow_mixing else privacy.separation(call.plan, bounds)
        call.plan.enforce(method)
        options: Any = {"never_empty": True, "zeros": call.zeros, "advice": privacy._ALLOW}
        return call.rounded(
            clipped_sums(call.plan, rule.with_bounds(bounds), proof, **options).sums
        )

    own = bool(allow_mixing), type(rule)
    settings = _CallSettings.of("clipped_gradient_sum", method, unconnected_gradients, own)
    if not callables.is_traced(ys, args):
        return settings.run(build, ys, args, xs, rule.bounds)
    # As a number, each new bound would take another trace.
    bounds = [tf.convert_to_tensor(each, tf.float64) for each in checked_in_run(rule).bounds]
    return settings.run(build, ys, args, xs, bounds)


@without_autograph
def squared_gradient_sum(
    ys: Losses,
    xs: Any,
    *,
    args: Sequence[Any] = (),
    method: str = "auto",
    unconnected_gradients: Any = "none",
) -> _Tensors:
    """Return, for each of `xs`, the sum of the examples' squared gradients, as Fisher needs.

    The arguments are those of `per_example_gradients`.
    """

    def build(call: _Call, _: None) -> _Tensors:
        with call.building() as batch:
            return call.results(reduced(batch, BatchGradients.squared_sum), [])

    return _CallSettings.of("squared_gradient_sum", method, unconnected_gradients).run(
        build, ys, args, xs
    )


@without_autograph
def per_example_gradient_dots(
    ys: Losses,
    xs: Any,
    vectors: Any,
    *,
    args: Sequence[Any] = (),
    method: str = "auto",
    unconnected_gradients: Any = "none",
) -> tf.Tensor:
    """Return each example's gradient dotted with `vectors`, of shape `[B]` or `[B, K]`.

    `vectors` has one array or tensor for each of `xs`: of its shape, or of `[K] + x.shape` for `K`
    products from one backward pass. The other arguments are those of `per_example_gradients`.
    """

    def build(call: _Call, vectors: Any) -> tf.Tensor:
        with call.building() as batch:
            checked, leading = arguments.checked_vectors(vectors, xs, call.targets)
            dots = reduced(batch, lambda each: each.dots(checked, leading))
            return call.per_example(dots, leading)

    settings = _CallSettings.of("per_example_gradient_dots", method, unconnected_gradients)
    return settings.run(build, ys, args, xs, vectors)


@without_autograph
def explain(ys: Losses, xs: Any, *, args: Sequence[Any] = ()) -> Explanation:
    """Say which method "auto" takes for each of `xs`, and whether clipping is accepted.

    Print the result. Or read `x`, `name`, `method` and `reason` from each of its entries, and its
    `clipping`, `blockers` and `loop_passes`.
    """

    @without_autograph
    def build(ys: tf.Tensor, xs: Any, _: None) -> Explanation:
        return explained(_Call(_CallSettings("explain"), ys, xs).plan)

    return callables.traced_once(build, ys, args, xs)


class _CallSettings(NamedTuple):
    """All that a call's graph depends on, apart from tensors."""

    function: str
    method: str = "auto"
    zeros: bool = False
    own: Hashable = None

    @classmethod
    def of(
        cls, function: str, method: Any, unconnected: Any, own: Hashable = None
    ) -> "_CallSettings":
        return cls(function, arguments.checked_method(method), wants_zeros(unconnected), own)

    def run(self, build: Callable[["_Call", Any], Any], *given: Any) -> Any:
        @without_autograph
        def of_losses(ys: tf.Tensor, xs: Any, more: Any) -> Any:
            return build(_Call(self, ys, xs), more)

        return callables.with_losses(of_losses, self, *given)


class _Call:
    """What the five functions do alike, before and after their own work."""

    def __init__(self, settings: _CallSettings, ys: Any, xs: Any) -> None:
        self._function, self._method, self.zeros, _ = settings
        self._ys = arguments.checked_loss(self._function, ys)
        self.targets = arguments.checked_targets(self._ys, xs)
        self.plan = Plan(self._ys, self.targets, self._method)

    @contextlib.contextmanager
    def building(self) -> Iterator[BatchGradients]:
        self.plan.enforce(self._method)
        with building(self._ys, self._function):
            yield BatchGradients(self.plan)

    def results(self, found: ByTarget, leading: List[Any]) -> _Tensors:
        return self.rounded(in_order(self.plan, found, leading, self.zeros))

    def rounded(self, results: _Tensors) -> _Tensors:
        pairs = zip(results, self.targets)
        return [None if each is None else tf.cast(each, target.dtype) for each, target in pairs]

    def per_example(self, values: tf.Tensor, sizes: Sequence[Any] = ()) -> tf.Tensor:
        dtypes = [target.dtype.real_dtype for target in self.targets]
        dtypes = [dtype for dtype in dtypes if dtype.is_floating] or [self._ys.dtype.base_dtype]
        result = tf.identity(tf.cast(values, max(dtypes, key=lambda dtype: dtype.size)))
        result.set_shape([*self._batch_shape(), *static_shape(sizes)])
        return result

    def _batch_shape(self) -> List[Optional[int]]:
        return [None] if self._ys.shape.ndims is None else self._ys.shape.as_list()[:1]
