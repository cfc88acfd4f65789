"""A user's examples as NumPy arrays: all of them at once, or one that a source gives."""

import collections.abc
from typing import Any, Callable, List, Tuple

import numpy as np

from tfsafeops._tf import tf
from tfsafeops.errors import InvalidArgumentError


class OneArray:
    """Marks a value as one array, even if it is a list of arrays."""

    def __init__(self, value: Any) -> None:
        self.value = value


def as_tuple(given: Any) -> tuple:
    """Return several arguments, or the one that was given."""
    is_several = isinstance(given, tuple) or (isinstance(given, list) and _is_a_nest(given))
    return tuple(given) if is_several else (given,)


def as_arrays(data: Any, name: str, *, uneven: bool = False) -> Tuple[Any, int]:
    """Return `data` as a nest of NumPy arrays and Nones, and its number of examples.

    With `uneven`, examples of several shapes become an array of arrays.
    """

    def checked(value: Any) -> np.ndarray:
        array = _array(value, name)
        if not array.ndim or (is_uneven(array) and not uneven):
            raise InvalidArgumentError(
                f"A {type(value).__name__} in {name} is no array of examples. Pass NumPy arrays "
                "with the examples on axis 0, a tf.data.Dataset of single examples, or an object "
                "with a length whose [i] is one. np.memmap serves for what memory cannot hold."
            )
        return array

    arrays = _converted(data, checked)
    counts = [len(each) for each in leaves(arrays)]
    if len(set(counts)) != 1:
        shown = f"{counts[:8]}{' and more' * (len(counts) > 8)}" if counts else "no"
        raise InvalidArgumentError(
            f"The arrays in {name} have {shown} entries along axis 0. Pass one entry for each "
            "example in all of them."
        )
    return arrays, counts[0]


def as_example(example: tuple, name: str, floats: Any = np.float64) -> tuple:
    """Return one example as a tuple of nests of arrays. Python's floats get the type `floats`."""

    def checked(value: Any) -> np.ndarray:
        array = _array(value, name)
        if is_uneven(array) or (array.dtype == object and not _holds_text(array)):
            raise InvalidArgumentError(
                f"{name} holds a {type(value).__name__}, which is no array of numbers or strings. "
                "Give each example as a tuple of arrays, numbers and strings, or dicts of them."
            )
        is_pythons = array.dtype == np.float64 and not hasattr(value, "dtype")
        return array.astype(floats) if is_pythons else array

    return tuple(_converted(each, checked, is_example=True) for each in example)


def take(arrays: Any, positions: Any) -> Any:
    return map_leaves(lambda each: each[positions], arrays)


def leaves(nest: Any) -> List[Any]:
    return [each for each in tf.nest.flatten(nest) if each is not None]


def map_leaves(function: Callable[..., Any], *nests: Any) -> Any:
    return tf.nest.map_structure(lambda *each: None if each[0] is None else function(*each), *nests)


def with_leaves(nest: Any, values: Any) -> Any:
    given = iter(values)
    flat = [None if each is None else next(given) for each in tf.nest.flatten(nest)]
    return tf.nest.pack_sequence_as(nest, flat)


def is_uneven(array: np.ndarray) -> bool:
    return bool(array.dtype == object and array.size and isinstance(array.flat[0], np.ndarray))


def _converted(data: Any, convert: Callable[[Any], np.ndarray], is_example: bool = False) -> Any:
    """In an example, a tuple of numbers is several inputs, as it is to `tf.data`."""
    if data is None:
        return None
    if isinstance(data, collections.abc.Mapping):
        return {key: _converted(each, convert, is_example) for key, each in data.items()}
    is_several = is_example and isinstance(data, tuple)
    if is_several or (isinstance(data, (list, tuple)) and _is_a_nest(data)):
        parts = [_converted(each, convert, is_example) for each in data]
        return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)
    return convert(data.value if isinstance(data, OneArray) else data)


def _is_a_nest(data: Any) -> bool:
    """A list of numbers, or of lists of them, is one array, as it is to Keras."""
    if isinstance(data, tuple):
        return not all(map(np.isscalar, data))
    return bool(data) and any(len(getattr(leaf, "shape", ())) for leaf in tf.nest.flatten(data[0]))


def _array(value: Any, name: str) -> np.ndarray:
    """Return numbers or strings; an array of arrays; or else an object with no axes."""
    if isinstance(value, (str, bytes)):  # NumPy's own strings lose their last zeros
        return np.array(value, object)
    if isinstance(value, tf.RaggedTensor) and tf.executing_eagerly():
        return _rows(list(value), name)
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
    except ValueError:  # rows of many lengths
        return _rows(value, name)
    except (TypeError, NotImplementedError):  # a graph's tensor
        return np.empty([], object)
    if array.dtype.kind in "US" and isinstance(value, (list, tuple)):
        array = np.array(value, object)
    if array.dtype != object or not array.ndim or _holds_text(array):
        return array
    if not np.isscalar(array.flat[0]) and array.flat[0] is not None:
        return _rows(array, name)
    numbers = np.array(array.tolist())
    if numbers.dtype.kind not in "biufc":
        raise InvalidArgumentError(
            f"{name} holds an array of objects that are neither all numbers nor all strings. Fill "
            "in what is missing, and give numbers and strings as separate arrays."
        )
    return numbers


def _rows(rows: Any, name: str) -> np.ndarray:
    arrays = [_array(row, name) for row in rows]
    if len({each.shape for each in arrays}) == 1:
        return np.stack(arrays)
    found = np.empty(len(arrays), object)
    for position, each in enumerate(arrays):
        found[position] = each
    return found


def _holds_text(array: np.ndarray) -> bool:
    return all(isinstance(each, (str, bytes)) for each in array.flat)
