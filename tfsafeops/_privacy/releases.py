"""What a private optimizer gives out for one call: noised gradients, or zeros while it adds up."""

import math
from typing import Any, Dict, Hashable, List, NamedTuple, Optional, Sequence, Tuple

from tfsafeops._privacy import leaks, noise
from tfsafeops._privacy.sampling import generator
from tfsafeops._privacy.totals import Totals
from tfsafeops._tf import optimizers, tensors, tf


class Release(NamedTuple):
    """The mark on the gradients of one call."""

    mechanism: "Mechanism"
    is_due: Optional[tf.Tensor]  # whether this call ends a logical batch; None if each does


class _State(NamedTuple):
    calls: Totals
    sums: Optional[Totals]
    key: Any  # from which a seeded stream of noise counts on
    variables: Sequence[Any]  # held so that their ids stay theirs


class Mechanism:
    def __init__(
        self, multiplier: float, expected_size: float, accumulated: int, seed: Optional[int]
    ) -> None:
        self._multiplier, self._expected_size = multiplier, expected_size
        self._accumulated = accumulated
        self._keys = None if seed is None else generator(seed, stream=1)
        self._states: Dict[Hashable, _State] = {}

    def release(
        self, sums: List[tf.Tensor], variables: Sequence[Any], clip_norm: Any
    ) -> List[tf.Tensor]:
        """Return one replica's share of the gradients, which the optimizer adds up again."""
        replica = tf.distribute.get_replica_context()
        replicas = replica.num_replicas_in_sync if replica else 1
        # The replicas' noise is independent, so its variances add up.
        stddev = noise.deviation(clip_norm, self._multiplier / math.sqrt(replicas))
        divisor = self._expected_size * replicas
        is_due = None
        if self._accumulated == 1 and self._keys is None:
            gradients = noise.noised(sums, noise.fresh_key(), stddev, divisor)
        else:
            is_due, gradients = self._counted(sums, self._state(sums, variables), stddev, divisor)
        if replicas > 1:  # so that nothing is done to a gradient that has only part of its noise
            gradients = optimizers.sum_over_replicas(gradients)
        leaks.mark_released(gradients, Release(self, is_due))
        return gradients

    def _counted(
        self, sums: List[tf.Tensor], state: _State, stddev: Any, divisor: float
    ) -> Tuple[Optional[tf.Tensor], List[tf.Tensor]]:
        added = sums if state.sums is None else state.sums.add(sums)
        with tf.control_dependencies(added):
            calls = tf.convert_to_tensor(state.calls.add([1])[0])

        def noised() -> List[tf.Tensor]:
            totals = sums if state.sums is None else state.sums.drain()
            if state.key is None:
                return noise.noised(totals, noise.fresh_key(), stddev, divisor)
            # A count, since a seeded op would start again in each new trace of a function.
            offsets = tf.stack([_replica_id() * len(sums), calls // self._accumulated])
            return noise.noised(totals, offsets + state.key, stddev, divisor)

        if self._accumulated == 1:
            return None, noised()
        is_due = tf.equal(calls % self._accumulated, 0)
        zeros = [tf.zeros(each.shape, each.dtype) for each in sums]
        return is_due, tf.cond(is_due, noised, lambda: zeros, strict=True)

    def _state(self, sums: List[tf.Tensor], variables: Sequence[Any]) -> _State:
        # The calls in a function follow each other. Those in a session's graph may run at once.
        is_ordered = tf.executing_eagerly() or tf.get_default_graph().building_function
        with tf.init_scope():
            graph = None if tf.executing_eagerly() else tf.get_default_graph()
        key = (graph, replica_device(), *map(id, map(tensors.backing_variable, variables)))
        if key not in self._states or not is_ordered:
            self._states[key] = _State(
                Totals([tf.zeros([], tf.int64)]),
                Totals(sums) if self._accumulated > 1 else None,
                None if self._keys is None else noise.draw_key(self._keys),
                list(variables),
            )
        return self._states[key]


def replica_device() -> Optional[str]:
    """Return what tells the replicas of this process apart, where there are several."""
    if tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return None
    spec = tf.DeviceSpec.from_string(tf.identity(0.0).device)
    return f"{spec.device_type}:{spec.device_index}"


def _replica_id() -> tf.Tensor:
    replica = tf.distribute.get_replica_context()
    return tf.cast(replica.replica_id_in_sync_group if replica else 0, tf.int64)
