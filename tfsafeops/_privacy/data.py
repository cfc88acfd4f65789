"""The data of private training, from which any example can be read by its position.

It is read in parts. A part is a tuple of nests of arrays, with examples of one shape on axis 0.
"""

import collections.abc
import concurrent.futures
import functools
import math
import zlib
from typing import Any, Callable, Dict, Iterator, List, Optional, TypeVar

import numpy as np

from tfsafeops._privacy import datasets
from tfsafeops._privacy.examples import as_arrays, as_example, is_uneven, leaves, map_leaves, take
from tfsafeops._tf import tf
from tfsafeops.errors import InvalidArgumentError

Arrange = Callable[[Any], tuple]  # makes arrays of what a source gives for one example
_Item = TypeVar("_Item")


class TrainingData:
    is_slow = True  # whether reading is worth a thread

    def __len__(self) -> int:
        raise NotImplementedError

    def example(self, position: int) -> tuple:
        """Return a part with one example."""
        raise NotImplementedError

    def parts(self, positions: np.ndarray, at_once: int) -> Iterator[List[tuple]]:
        """Yield a few parts at a time. No example is padded for another's sake."""
        waiting: Dict[tuple, List[tuple]] = {}
        size = _even_size(len(positions), at_once)
        for position in positions:
            example = self.example(int(position))
            form = form_of(example)
            waiting.setdefault(form, []).append(example)
            if len(waiting[form]) == size:
                yield [_joined(waiting.pop(form))]
            elif sum(map(len, waiting.values())) >= 8 * at_once:  # of very many shapes
                yield [_joined(waiting.pop(each)) for each in list(waiting)]
        yield [_joined(each) for each in waiting.values()]

    def begin_epoch(self) -> None:
        pass

    def samples(self, count: int = 8) -> List[tuple]:
        """Return examples from all over the data, to see which sizes vary."""
        return [
            self.example(int(at)) for at in np.unique(np.linspace(0, len(self) - 1, count) // 1)
        ]

    def checksum(self) -> int:
        """Return a number that differs if the examples are in another order, as far as we see."""
        found = len(self)
        for array in leaves(self.samples(32)):
            text = array.dtype == object
            found = zlib.crc32(repr(array.tolist()).encode() if text else array.tobytes(), found)
        return found


class Arrays(TrainingData):
    def __init__(self, arrays: tuple, count: int) -> None:
        self.arrays, self._count = arrays, count
        self._is_even = not any(map(is_uneven, leaves(arrays)))
        self.is_slow = any(isinstance(each, np.memmap) for each in leaves(arrays))

    def __len__(self) -> int:
        return self._count

    def example(self, position: int) -> tuple:
        return map_leaves(
            lambda each: each[position][None] if is_uneven(each) else each[[position]], self.arrays
        )

    def parts(self, positions: np.ndarray, at_once: int) -> Iterator[List[tuple]]:
        if not self._is_even:
            yield from super().parts(positions, at_once)
        elif len(positions):
            for some in np.array_split(positions, math.ceil(len(positions) / at_once)):
                yield [take(self.arrays, some)]


class Source(TrainingData):
    """A user's object with a length and an index."""

    def __init__(self, source: Any, name: str, arrange: Arrange) -> None:
        self._source, self._name, self._arrange, self._count = source, name, arrange, len(source)
        self._structure: Optional[tuple] = None

    def __len__(self) -> int:
        return self._count

    def example(self, position: int) -> tuple:
        example = self._arrange(self._source[position])
        structure = map_leaves(lambda each: "array", example)
        self._structure = self._structure or structure
        if structure != self._structure:
            raise InvalidArgumentError(
                f"{self._name}[{position}] has the form {structure}, but another example has "
                f"{self._structure}. Give all examples the same form; only their sizes may differ."
            )
        return map_leaves(lambda each: each[None], example)

    def checksum(self) -> int:
        return len(self)  # since it may augment its examples at random


class _Wrapped(TrainingData):
    inner: TrainingData

    def __len__(self) -> int:
        return len(self.inner)

    def example(self, position: int) -> tuple:
        return self.inner.example(position)

    def begin_epoch(self) -> None:
        self.inner.begin_epoch()

    def checksum(self) -> int:
        return self.inner.checksum()


class Preprocessed(_Wrapped):
    """Applies any function to each example alone, so that it can neither mix nor pad them."""

    def __init__(self, inner: TrainingData, function: Callable[[tuple], tuple]) -> None:
        self.inner, self._function = inner, function

    def example(self, position: int) -> tuple:
        return self._function(self.inner.example(position))


class Mapped(Preprocessed):
    """Applies a function to whole parts. It must treat each example alone."""

    def __init__(self, inner: TrainingData, function: Callable[[tuple], tuple]) -> None:
        super().__init__(inner, function)
        self.is_slow = inner.is_slow

    def parts(self, positions: np.ndarray, at_once: int) -> Iterator[List[tuple]]:
        for parts in self.inner.parts(positions, at_once):
            yield list(map(self._function, parts))


class _Dataset(_Wrapped):
    """Is read again for each epoch, so that its random augmentations are new."""

    is_slow = False

    def __init__(self, dataset: Any, name: str, arrange: Callable[[Any], Any]) -> None:
        self._reader, self._name, self._arrange = datasets.Reader(dataset, name), name, arrange
        self._is_fresh = True
        self._read()

    def _read(self) -> None:
        self.inner = TrainingData()  # so that two epochs are never held
        elements, count = self._reader.read()
        self.inner = Arrays(as_arrays(self._arrange(elements), self._name, uneven=True)[0], count)

    def parts(self, positions: np.ndarray, at_once: int) -> Iterator[List[tuple]]:
        return self.inner.parts(positions, at_once)

    def begin_epoch(self) -> None:
        if not self._is_fresh:
            self._read()
        self._is_fresh = False


def is_source(data: Any) -> bool:
    """Say whether `data` gives its examples one by one, and is no array or nest of arrays."""
    if isinstance(data, (list, tuple, str, bytes, collections.abc.Mapping)):
        return False
    is_array = hasattr(data, "__array__") or hasattr(data, "nnz") or tf.is_tensor(data)
    is_indexed = hasattr(type(data), "__len__") and hasattr(type(data), "__getitem__")
    return datasets.is_dataset(data) or (is_indexed and not is_array)


def training_data(
    data: Any, name: str, arrange: Callable[[Any], Any], floats: Any = np.float64
) -> TrainingData:
    """Return the data of whichever kind. `arrange` makes a tuple of an example, or of all."""
    found: TrainingData
    if datasets.is_dataset(data):
        found = _Dataset(data, name, arrange)
    elif is_source(data):
        if any(kind.__name__ == "PyDataset" or _is_sequence(kind) for kind in type(data).__mro__):
            raise InvalidArgumentError(
                f"{name} is a {type(data).__name__}, whose items are batches. Private training "
                "draws its own: pass an object whose [i] is one example, and whose len() is their "
                "number."
            )
        found = Source(data, name, lambda each: as_example(arrange(each), f"{name}[i]", floats))
    else:
        found = Arrays(*as_arrays(arrange(data), name, uneven=True))
    if not len(found):
        raise InvalidArgumentError(f"{name} has no examples. Pass at least one.")
    return found


def _is_sequence(kind: type) -> bool:
    return kind.__name__ == "Sequence" and "keras" in kind.__module__


def read_ahead(items: Iterator[_Item]) -> Iterator[_Item]:
    """Have a thread make the next item while the caller works on this one."""
    with concurrent.futures.ThreadPoolExecutor(1, "tfsafeops-reader") as pool:
        end: Any = object()
        advance = functools.partial(next, items, end)
        pending = pool.submit(advance)
        while pending.result() is not end:
            item, pending = pending.result(), pool.submit(advance)
            yield item


def form_of(part: tuple) -> tuple:
    """Return the shape of an example and the type, for each array."""
    return tuple(
        (each.shape[1:], np.dtype(object) if each.dtype.kind in "US" else each.dtype)
        for each in leaves(part)
    )


def _joined(examples: List[tuple]) -> tuple:
    return map_leaves(lambda *each: np.concatenate(each), *examples)


def _even_size(count: int, most: int) -> int:
    return math.ceil(count / math.ceil(count / most)) if count else 1
