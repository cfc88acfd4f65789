"""The Gaussian mechanism: it adds up the clipped sums of a batch, and gives them out with noise."""

import math
from typing import Any, List, Optional, Sequence

from tfsafeops._graph.shapes import working_dtype
from tfsafeops._privacy.gaussian import with_compiled_noise, with_noise
from tfsafeops._privacy.keys import stream
from tfsafeops._tf import optimizers, tf, variables
from tfsafeops._tf.tensors import backing_variable

_STREAMS_OF_A_REPLICA = 2**32
_MARK = "_tfsafeops_noised"


class Mechanism:
    """For the `trained` variables, on one replica.

    What it holds between runs has no noise yet, so no checkpoint or initialiser knows of it. It
    takes no memory after a release. But `in_users_graph`, which may be compiled or exported, it
    keeps its shapes, and uses TensorFlow's own ops alone.
    """

    def __init__(self, trained: Sequence[Any], in_users_graph: bool = False) -> None:
        trained = [backing_variable(each) for each in trained]
        self._specs = [tf.TensorSpec(each.shape, each.dtype.base_dtype) for each in trained]
        self._in_users_graph = in_users_graph
        self._held: List[Any] = []

    def add(self, sums: Sequence[tf.Tensor]) -> tf.Operation:
        """Hold the sums of a part of the batch."""
        with self._holding(sums):
            pairs = zip(self._held, sums)
            return tf.group(
                [held.assign(tf.cast(s, held.dtype) + held, read_value=False) for held, s in pairs]
            )

    def add_scaled(self, gradients: Sequence[Any], factors: Sequence[Any]) -> tf.Operation:
        """Hold one example's gradients times their factors, in one pass over what they touch.

        Each is a tensor, `IndexedSlices` or None. `fill` must have run since the last release.
        """
        self._make_held(gradients)
        triples = zip(self._held, gradients, factors)
        return tf.group([_add_in_place(*each) for each in triples if each[1] is not None])

    def fill(self) -> tf.Operation:
        """Give the held sums their whole shapes. Either all have them, or none does."""
        pairs = [each for each in zip(self._held, self._specs) if each[1].shape.num_elements() != 1]

        def fill() -> tf.Operation:
            return tf.group(
                [h.assign(tf.zeros(s.shape, h.dtype), read_value=False) for h, s in pairs]
            )

        with self._holding():
            shapes = [tf.raw_ops.VariableShape(input=held.handle) for held, _ in pairs[:1]]
            return tf.group([tf.cond(tf.reduce_prod(s) > 1, tf.no_op, fill) for s in shapes])

    def discard(self) -> tf.Operation:
        with self._holding():
            return self._clear()

    def release(self, key: tf.Tensor, deviation: Any, divisor: Any) -> List[tf.Tensor]:
        """Return (what is held + noise) / `divisor`, rounded to each variable's dtype.

        Under a strategy that is over all replicas, and divided by their number, since the
        optimizer adds the replicas' gradients up again.
        """
        return self.combined(self.share(key, deviation, divisor))

    def share(
        self, key: tf.Tensor, deviation: Any, divisor: Any, sums: Optional[Sequence] = None
    ) -> List[tf.Tensor]:
        """Return this replica's part of a release of `sums`, or else of what is held.

        It has only its part of the noise.
        """
        replica = tf.distribute.get_replica_context()
        replicas = replica.num_replicas_in_sync if replica else 1
        if replicas > 1:
            number = tf.cast(replica.replica_id_in_sync_group, tf.int64)
            key = stream(key, number * _STREAMS_OF_A_REPLICA)
        totals = list(map(_total, self._specs, self._drained() if sums is None else sums))
        # The replicas' noise is independent, so its variances add up.
        deviation = tf.convert_to_tensor(deviation, tf.float64) / math.sqrt(replicas)
        factor = 1 / (tf.convert_to_tensor(divisor, tf.float64) * replicas)
        add_noise = with_noise if self._in_users_graph else with_compiled_noise
        return mark_noised(add_noise(totals, key, deviation, factor))

    def combined(self, shares: List[tf.Tensor]) -> List[tf.Tensor]:
        """Nothing may be done to a share alone, and rounding it would let one example show."""
        replica = tf.distribute.get_replica_context()
        if replica and replica.num_replicas_in_sync > 1:
            shares = optimizers.sum_over_replicas(shares)
        return [tf.cast(each, spec.dtype) for each, spec in zip(shares, self._specs)]

    def _drained(self) -> List[tf.Tensor]:
        with self._holding():
            values = [held.read_value() for held in self._held]
        with tf.control_dependencies(values):
            cleared = self._clear()
        with tf.control_dependencies([cleared]):
            return [tf.identity(each) for each in values]

    def _clear(self) -> tf.Operation:
        return tf.group(
            [
                held.assign(tf.zeros(self._empty_shape(spec), held.dtype), read_value=False)
                for held, spec in zip(self._held, self._specs)
            ]
        )

    def _empty_shape(self, spec: tf.TensorSpec) -> Any:
        return spec.shape if self._in_users_graph else [1] * spec.shape.ndims

    def _holding(self, beside: Sequence[Any] = ()) -> Any:
        """Return a scope in which the held sums exist."""
        self._make_held(beside)
        return variables.once_initialised(self._held[0], self._clear)

    def _make_held(self, beside: Sequence[Any]) -> None:
        device = next((each.device for each in beside if each is not None), "")
        self._held = self._held or [
            variables.unlisted_zeros(
                self._empty_shape(spec), working_dtype(spec.dtype), device, self._in_users_graph
            )
            for spec in self._specs
        ]


def mark_noised(shares: List[tf.Tensor]) -> List[tf.Tensor]:
    """Note that nothing made of `shares` is a leak."""
    for each in shares:
        setattr(each, _MARK, True)
    return shares


def has_noise(tensor: Any) -> bool:
    return hasattr(tensor, _MARK)


def _add_in_place(held: Any, gradient: Any, factor: tf.Tensor) -> tf.Operation:
    factor = tf.cast(factor, held.dtype)
    if isinstance(gradient, tf.IndexedSlices):
        return tf.raw_ops.ResourceScatterAdd(
            resource=held.handle, indices=gradient.indices, updates=gradient.values * factor
        )
    return tf.raw_ops.ResourceApplyGradientDescent(var=held.handle, alpha=-factor, delta=gradient)


def _total(spec: tf.TensorSpec, given: tf.Tensor) -> tf.Tensor:
    """A held sum to which nothing was added is a single zero."""
    total = tf.cast(given, working_dtype(spec.dtype))
    if not total.shape.is_fully_defined():
        total = tf.broadcast_to(total, spec.shape)
    total.set_shape(spec.shape)
    return total
