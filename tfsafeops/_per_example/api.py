"""The public per-example functions.

In each, axis 0 of `ys` is the example and its other axes are summed. `xs` is one variable or
tensor, or a list of them. Example `i`'s gradient is `tf.gradients(ys[i], xs)` in the same run.
"""

import contextlib
from typing import Any, Iterator, List, Optional

from tfsafeops._backprop.gradients import wants_zeros
from tfsafeops._per_example import arguments, bounds
from tfsafeops._per_example.plan import Entry, Explanation, Method, Plan
from tfsafeops._per_example.reductions import Batch, ByTarget, building
from tfsafeops._tf import tf
from tfsafeops._tf.autograph import without_autograph

Results = List[Optional[tf.Tensor]]


@without_autograph
def per_example_gradients(
    ys: tf.Tensor,
    xs: Any,
    *,
    method: str = "auto",
    unconnected_gradients: Any = "none",
    max_bytes: Optional[int] = 8 << 30,
) -> Results:
    """Return, for each of `xs`, every example's gradient: a tensor of shape `[B] + x.shape`.

    Args:
        ys: the losses, already built. Axis 0 is the example, and other axes are summed.
        xs: a variable or a tensor, or a list of them.
        method: "one_pass" takes one backward pass, and raises unless it can prove that exact.
            "loop" takes one for each example, on any model. "auto" chooses for each of `xs`.
        unconnected_gradients: "none" or "zero", for an `x` that `ys` does not depend on.
        max_bytes: a larger result is refused before it is allocated. None sets no limit.
    """
    bounds.check_max_bytes(max_bytes)
    call = _Call("per_example_gradients", ys, xs, method, unconnected_gradients)
    with call.building() as batch:
        counted = [
            choice.target
            for choice in call.plan.choices
            if call.zeros or choice.method is not Method.UNCONNECTED
        ]
        with tf.control_dependencies(bounds.within_bytes(batch.count, counted, max_bytes)):
            return call.results(batch.gradients(), [batch.count])


@without_autograph
def per_example_gradient_norms(
    ys: tf.Tensor, xs: Any, *, method: str = "auto", unconnected_gradients: Any = "none"
) -> tf.Tensor:
    """Return the L2 norm of each example's gradient over all of `xs`, of shape `[B]`.

    The arguments are those of `per_example_gradients`. An unconnected `x` adds nothing.
    """
    call = _Call("per_example_gradient_norms", ys, xs, method, unconnected_gradients)
    with call.building() as batch:
        return call.per_example(tf.sqrt(batch.squared_norms()))


@without_autograph
def clipped_gradient_sum(
    ys: tf.Tensor,
    xs: Any,
    clip_norm: Any,
    *,
    method: str = "auto",
    unconnected_gradients: Any = "none",
    allow_mixing: bool = False,
) -> Results:
    """Return, for each of `xs`, the sum of the examples' gradients after clipping, as in DP-SGD.

    Args:
        clip_norm: a positive number or scalar tensor. Each example's gradient is scaled to a norm
            of at most this, over all of `xs`.
        allow_mixing: clip even though one example's loss may depend on another example. The sum
            then has no bound on what one example can change, so by default that raises.

    The other arguments are those of `per_example_gradients`.
    """
    call = _Call("clipped_gradient_sum", ys, xs, method, unconnected_gradients)
    with call.building(check_separation=not allow_mixing) as batch:
        bound = arguments.checked_clip_norm(clip_norm, batch.dtype)
        return call.results(batch.clipped_sum(bound, call.proof), [])


@without_autograph
def squared_gradient_sum(
    ys: tf.Tensor, xs: Any, *, method: str = "auto", unconnected_gradients: Any = "none"
) -> Results:
    """Return, for each of `xs`, the sum of the examples' squared gradients, as Fisher needs.

    The arguments are those of `per_example_gradients`.
    """
    call = _Call("squared_gradient_sum", ys, xs, method, unconnected_gradients)
    with call.building() as batch:
        return call.results(batch.squared_sum(), [])


@without_autograph
def per_example_gradient_dots(
    ys: tf.Tensor,
    xs: Any,
    vectors: Any,
    *,
    method: str = "auto",
    unconnected_gradients: Any = "none",
) -> tf.Tensor:
    """Return each example's gradient dotted with `vectors`, of shape `[B]`.

    `vectors` has one array or tensor for each of `xs`, of its shape. The other arguments are
    those of `per_example_gradients`.
    """
    call = _Call("per_example_gradient_dots", ys, xs, method, unconnected_gradients)
    with call.building() as batch:
        return call.per_example(batch.dots(arguments.checked_vectors(vectors, xs, call.targets)))


@without_autograph
def explain(ys: tf.Tensor, xs: Any) -> Explanation:
    """Return the method that "auto" takes for each of `xs`, and why.

    Print the result, or read `x`, `name`, `method` and `reason` from each of its entries.
    """
    ys = arguments.checked_loss("explain", ys)
    plan = Plan(ys, arguments.checked_targets(ys, xs), "auto")
    return Explanation(
        Entry(target.given, target.name.strip("'"), method.value, reason)
        for target, _, method, reason in plan.choices
    )


class _Call:
    """What the five functions do alike, before and after their own work."""

    def __init__(self, function: str, ys: Any, xs: Any, method: Any, unconnected: Any) -> None:
        self._function, self._method = function, arguments.checked_method(method)
        self.zeros = wants_zeros(unconnected)
        self._ys = arguments.checked_loss(function, ys)
        self.targets = arguments.checked_targets(self._ys, xs)
        self.plan = Plan(self._ys, self.targets, method)
        self._checks: List[tf.Operation] = []

    @contextlib.contextmanager
    def building(self, check_separation: bool = False) -> Iterator[Batch]:
        self.proof = proof = bounds.separation(self.plan) if check_separation else None
        self.plan.enforce(self._method)
        with building(self._ys, self._function):
            batch = Batch(self.plan)
            if proof is not None:
                self._checks = bounds.confirm_separation(proof, batch.count)
            yield batch

    def results(self, found: ByTarget, leading: List[Any]) -> Results:
        results: Results = []
        for index, target in enumerate(self.targets):
            result = found.get(index)
            if result is None and self.zeros:
                sizes = tf.convert_to_tensor(target.sizes(), tf.int32)
                result = tf.zeros(
                    tf.concat([leading, sizes], 0) if leading else sizes, target.dtype
                )
            if result is not None:
                with tf.control_dependencies(self._checks):
                    result = tf.identity(tf.cast(result, target.dtype))
                if target.shape is not None:
                    result.set_shape(self._batch_shape()[: len(leading)] + list(target.shape))
            results.append(result)
        return results

    def per_example(self, values: tf.Tensor) -> tf.Tensor:
        dtypes = [target.dtype.real_dtype for target in self.targets]
        dtypes = [dtype for dtype in dtypes if dtype.is_floating] or [self._ys.dtype.base_dtype]
        result = tf.identity(tf.cast(values, max(dtypes, key=lambda dtype: dtype.size)))
        result.set_shape(self._batch_shape())
        return result

    def _batch_shape(self) -> List[Optional[int]]:
        return [None] if self._ys.shape.ndims is None else self._ys.shape.as_list()[:1]
