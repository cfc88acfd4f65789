"""Poisson batches, which are the ones that the accountant's epsilon holds for."""

import collections.abc
from typing import Any, Iterator, Optional, Tuple

import numpy as np

from tfsafeops._privacy import arguments
from tfsafeops._privacy.keys import host_key
from tfsafeops._tf import tf
from tfsafeops.errors import InvalidArgumentError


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

    def draw(self, step: int = 0) -> np.ndarray:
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


def generator(seed: Optional[int], stream: int) -> np.random.RandomState:
    """Return one of a seed's independent streams. With no seed, the system provides one."""
    if seed is None:
        return np.random.RandomState()
    return np.random.RandomState([stream, *seed.to_bytes(seed.bit_length() // 8 + 1, "big")])


def take(arrays: Any, positions: Any) -> Any:
    return tf.nest.map_structure(lambda each: each if each is None else each[positions], arrays)


def as_arrays(data: Any, name: str) -> Tuple[Any, int]:
    """Return `data` as a nest of NumPy arrays and Nones, and its number of examples."""
    arrays = _converted(data, name)
    counts = [len(each) for each in tf.nest.flatten(arrays) if each is not None]
    if len(set(counts)) != 1:
        raise InvalidArgumentError(
            f"The arrays in {name} have {counts or 'no'} entries along axis 0. Pass one entry for "
            "each example in all of them."
        )
    return arrays, counts[0]


def _converted(data: Any, name: str) -> Any:
    if data is None:
        return None
    if isinstance(data, collections.abc.Mapping):
        return {key: _converted(each, name) for key, each in data.items()}
    if isinstance(data, (list, tuple)) and _is_a_nest(data):
        parts = [_converted(each, name) for each in data]
        return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)
    try:
        array = np.asarray(data)
    except (
        ValueError,
        TypeError,
        NotImplementedError,
    ):  # rows of many lengths, or a graph's tensor
        array = np.empty([])
    if not array.ndim or (array.dtype == object and array.size and np.ndim(array.flat[0])):
        raise InvalidArgumentError(
            f"{name} holds a {type(data).__name__}, which is no array of examples. A Poisson batch "
            "is drawn from all examples at once, so pass NumPy arrays, padded to one length; "
            "np.memmap serves for those that memory cannot hold."
        )
    return array


def _is_a_nest(data: Any) -> bool:
    """A list of numbers, or of lists of them, is one array, as it is to Keras."""
    if isinstance(data, tuple):
        return not all(map(np.isscalar, data))
    return bool(data) and any(len(getattr(leaf, "shape", ())) for leaf in tf.nest.flatten(data[0]))
