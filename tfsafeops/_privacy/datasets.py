"""Reading a whole `tf.data.Dataset` into memory, since a Poisson batch may hold any example."""

import sys
import time
from typing import Any, List, Optional, Tuple

import numpy as np

from tfsafeops._ops.stateless import draws_from_a_known_seed
from tfsafeops._tf import pipelines, tf
from tfsafeops.errors import InvalidArgumentError

MOST_BYTES = 4 << 30
MOST_SECONDS = 30  # for the first reading of one that may have no end

_CHUNK = 64
_BATCHING = ("Batch", "PaddedBatch", "ParallelBatch", "MapAndBatch", "GroupByWindow")
_ARRAY_OVERHEAD = 100  # bytes


def is_dataset(data: Any) -> bool:
    return isinstance(data, pipelines.Dataset)


class Reader:
    def __init__(self, dataset: Any, name: str) -> None:
        self._name = name
        self._count: Optional[int] = None
        chains = list(pipelines.stages(dataset))
        specs = tf.nest.flatten(tf.data.experimental.get_structure(dataset))
        for chain in chains:
            self._check_stages(chain)
        for function in pipelines.functions(dataset):
            self._check_randomness(function)
        if not all(isinstance(each, tf.TensorSpec) or _is_dense(each) for each in specs):
            raise InvalidArgumentError(
                f"{name} gives something other than dense tensors. Convert it in a map(), with "
                "to_tensor() or tf.sparse.to_dense(); examples may differ in size."
            )
        self._is_even = all(
            isinstance(each, tf.TensorSpec) and each.shape.is_fully_defined() for each in specs
        )
        # Chunks are many times quicker to read than single examples.
        self._elements = pipelines.Elements(
            dataset.batch(_CHUNK) if self._is_even else dataset, dataset
        )
        if self._elements.cardinality == pipelines.INFINITE:
            raise self._repeats()
        is_cut = all("Take" in chain for chain in chains)
        self._has_an_end = self._elements.cardinality >= 0 or is_cut

    def read(self) -> Tuple[Any, int]:
        """Return arrays in the structure of an element, and the number of examples."""
        element, count, size, start = None, 0, 0, time.monotonic()
        columns: List[List[np.ndarray]] = []
        for element in self._elements:
            arrays = [_array(each) for each in tf.nest.flatten(element)]
            columns = columns or [[] for _ in arrays]
            for column, array in zip(columns, arrays):
                column.append(array)
            count += len(arrays[0]) if self._is_even else 1
            size += sum(map(_bytes, arrays))
            self._check_limits(count, size, time.monotonic() - start)
        if not count or count != (self._count or count):
            raise InvalidArgumentError(
                f"{self._name} gave {count} examples"
                f"{f', and {self._count} in the first epoch' if self._count else ''}. Pass a data "
                "set that gives each example once, every time that it is read."
            )
        self._count, self._has_an_end = count, True
        return tf.nest.pack_sequence_as(element, list(map(self._joined, columns))), count

    def _joined(self, column: List[np.ndarray]) -> np.ndarray:
        """Empty `column` on the way, so that nothing is held twice."""
        if self._is_even:
            found = np.empty([sum(map(len, column)), *column[0].shape[1:]], column[0].dtype)
        else:
            found = np.empty(len(column), object)
        end = len(found)
        while column:
            array = column.pop()
            start = end - (len(array) if self._is_even else 1)
            found[slice(start, end) if self._is_even else start], end = array, start
        return found

    def _check_stages(self, chain: List[str]) -> None:
        if "Repeat" in chain or "ShuffleAndRepeat" in chain:
            raise self._repeats()
        depth = 0  # how many batchings the later stages undo
        for at, stage in enumerate(chain):
            makes_a_sequence = "FlatMap" in chain[at:] and "Window" in chain[at:]
            depth += (stage in ("Unbatch", "FlatMap")) - (
                stage in _BATCHING and not makes_a_sequence
            )
            if depth < 0:
                raise InvalidArgumentError(
                    f"{self._name} gives batches, but private training draws its own from single "
                    "examples. Leave out batch(), and pass its size as batch_size."
                )

    def _check_randomness(self, function: pipelines.Nodes) -> None:
        for node in function.values():
            if draws_from_a_known_seed(node, function):
                raise InvalidArgumentError(
                    f"{self._name} draws random numbers from what may be a known seed ({node.op}), "
                    "so one more example would change those of all that follow it. Move that "
                    "augmentation into the model or the loss, where its randomness is made secret. "
                    "Or use the functions of tf.image and tf.random, and set no seed."
                )

    def _check_limits(self, count: int, size: int, seconds: float) -> None:
        total = max(self._elements.cardinality, count) if count >= _CHUNK else count
        if size * total / count > MOST_BYTES:
            raise InvalidArgumentError(
                f"{self._name} takes more than {MOST_BYTES / 2**30:g} GiB, and a data set is held "
                "in memory, since a batch may need any example. Pass np.memmap arrays, or an "
                "object with a length whose [i] reads one example."
            )
        if not self._has_an_end and seconds > MOST_SECONDS:
            raise InvalidArgumentError(
                f"{self._name} does not know its length, and has not ended after {MOST_SECONDS} "
                f"seconds and {count:,} examples. If it gives each example once, say how many "
                "there are at most, with take(n)."
            )

    def _repeats(self) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self._name} repeats its examples or has no end, but epsilon holds only if each is "
            "there once. Leave out repeat(), and pass epochs."
        )


def _is_dense(spec: Any) -> bool:
    """A row of a ragged tensor has a ragged spec."""
    return isinstance(spec, tf.RaggedTensorSpec) and not pipelines.ragged_rank(spec)


def _array(value: Any) -> np.ndarray:
    return np.array(value, object) if isinstance(value, bytes) else np.asarray(value)


def _bytes(array: np.ndarray) -> int:
    texts = sum(map(sys.getsizeof, array.flat)) if array.dtype == object else 0
    return array.nbytes + texts + _ARRAY_OVERHEAD
