"""Poisson batches, which are the ones that the accountant's epsilon holds for."""

from typing import Any, Iterator, Optional

import numpy as np

from tfsafeops._privacy import arguments
from tfsafeops._privacy.examples import as_arrays, take
from tfsafeops._privacy.keys import host_key


def poisson_batches(
    data: Any, expected_batch_size: float, *, steps: int, seed: Optional[int] = None
) -> "PoissonBatches":
    """Return an iterable of `steps` batches, which each example joins independently.

    The batches differ in size, and may be empty. Each pass over the result draws new ones.

    Args:
        data: an array, or tuples, lists and dicts of arrays, with the examples on axis 0. Each
            batch has the same structure.
        expected_batch_size: the mean size of a batch.
        steps: the number of batches.
        seed: makes them repeatable, for tests. Privacy needs them to stay secret.
    """
    arrays, count = as_arrays(data, "data")
    rate = arguments.sampling_rate("expected_batch_size", expected_batch_size, count)
    steps = arguments.whole_number("steps", steps, zero=True)
    return PoissonBatches(arrays, Sampler(count, rate, arguments.checked_seed(seed)), steps)


class PoissonBatches:
    def __init__(self, arrays: Any, sampler: "Sampler", steps: int) -> None:
        self._arrays, self._sampler, self._steps = arrays, sampler, steps
        self._drawn = 0

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        for _ in range(self._steps):
            self._drawn += 1
            yield take(self._arrays, self._sampler.draw(self._drawn - 1))


class Sampler:
    def __init__(self, count: int, rate: float, seed: Optional[int]) -> None:
        self._count, self._rate, self._seed = count, rate, seed

    def draw(self, step: int) -> np.ndarray:
        """Return the positions of one batch, in order. Only with a seed does `step` matter."""
        random = np.random.RandomState(host_key(self._seed, "batch", step).view(np.uint32))
        # The gaps between independent trials' successes are geometric, so a batch takes time in
        # proportion to its own size, and not to the data's.
        runs = [np.array([-1])]
        while runs[-1][-1] < self._count:
            gaps = random.geometric(self._rate, int(self._count * self._rate) + 16)
            runs.append(runs[-1][-1] + np.cumsum(np.minimum(gaps, self._count + 1)))
        positions = np.concatenate(runs)[1:]
        return positions[positions < self._count]
