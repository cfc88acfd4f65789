"""The devices of this process that train together, and the other processes."""

from typing import Any, Callable, Dict, List, Sequence

import numpy as np

from tfsafeops._tf import VERSION, tf, tracing
from tfsafeops._tf.autograph import without_autograph
from tfsafeops.errors import InvalidArgumentError, UnsupportedGraphError

_ROWS = tf.TensorSpec([None, None], tf.float64)
_SUPPORTED = {"MirroredStrategy", "CollectiveAllReduceStrategy", "OneDeviceStrategy"}


class Replicas:
    """`count` is the number in this process, which is number `worker` of `workers`."""

    def __init__(self, holders: Sequence[Any], is_eager: bool) -> None:
        """The strategy is the current one, or else that under which any of `holders` was made."""
        self.strategy = tracing.strategy_of(holders)
        self.count, self.worker, self.workers = 1, 0, 1
        self._gather: Any = None
        if self.strategy is None:
            return
        kinds = {kind.__name__ for kind in type(self.strategy).__mro__}
        if not (is_eager and VERSION >= (2, 4) and kinds & _SUPPORTED):
            raise UnsupportedGraphError(
                f"This training cannot run under {type(self.strategy).__name__}. The strategy must "
                "be a MirroredStrategy or a MultiWorkerMirroredStrategy, in TensorFlow 2's eager "
                "mode. Otherwise, write the loop with tso.private_optimizer."
            )
        numbers = self.strategy.experimental_local_results(self._spread(lambda number: number))
        self.count = len(self.strategy.extended.worker_devices)
        self.worker = numbers[0] // self.count
        self.workers = self.strategy.num_replicas_in_sync // self.count

    @property
    def total(self) -> int:
        return self.count * self.workers

    def each(self, function: Callable[[int], Any]) -> List[Any]:
        """Call `function` in each replica of this process, with that one's index."""
        if self.strategy is None:
            return [function(0)]
        found: Dict[int, Any] = {}

        @without_autograph
        def in_replica(number: int) -> None:
            found[number % self.count] = function(number % self.count)

        self.strategy.run(in_replica, (self._spread(lambda number: number),))
        return [found[index] for index in range(self.count)]

    def gathered(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows of all workers, in their order. All of them must make this call."""
        if self.workers == 1:
            return rows
        # A first column tells real rows from the one that spares a replica an empty tensor.
        marked = np.pad(np.insert(rows.astype(float), 0, 1, axis=1), [(0, 1), (0, 0)])
        self._gather = self._gather or tracing.traced(self._gathering(), [_ROWS])
        found = self._gather(marked)
        return found[found[:, 0] == 1, 1:]

    def _gathering(self) -> Callable[[tf.Tensor], tf.Tensor]:
        @without_autograph
        def gather(rows: tf.Tensor) -> tf.Tensor:
            given = self._spread(lambda number: rows[-1:] if number % self.count else rows)
            return self.strategy.gather(given, axis=0)

        return gather

    def check_alike(self, numbers: Sequence[float], fault: str) -> None:
        found = self.gathered(np.array([numbers], float))
        if (found != found[0]).any():
            raise InvalidArgumentError(f"The workers {fault}")

    def _spread(self, value_of: Callable[[int], Any]) -> Any:
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: value_of(context.replica_id_in_sync_group)
        )
