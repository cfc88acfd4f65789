"""The data that `fit_private` is given, in the forms that `fit` takes."""

import numbers
from typing import Any, Mapping, Optional, Tuple

import numpy as np

from tfsafeops._privacy import arguments
from tfsafeops._privacy.sampling import as_arrays, take
from tfsafeops._tf import tf
from tfsafeops.errors import InvalidArgumentError

Data = Tuple[Any, Any, Any]  # inputs, targets and sample weights


def training_and_validation(
    given: Data, class_weight: Any, validation_data: Any, validation_split: Any
) -> Tuple[Data, int, Optional[Data]]:
    """Return the training data, its number of examples, and the validation data."""
    named, count = as_arrays(
        dict(zip(("x", "y", "sample_weight"), given)), "x, y and sample_weight"
    )
    data, validation = tuple(named.values()), _unpacked(validation_data)
    if data[0] is None:
        raise InvalidArgumentError("x is None. Pass the model's inputs, as NumPy arrays.")
    held_out = arguments.number("validation_split", validation_split, zero=True, below=1)
    if held_out and validation is None:
        kept = int(count * (1 - held_out))
        data, count, validation = take(data, slice(kept)), kept, take(data, slice(kept, None))
    x, y, weights = data
    if class_weight:
        by_class = _weights_by_class(y, class_weight)
        weights = by_class if weights is None else by_class * weights
    return (x, y, weights), count, validation and tf.nest.map_structure(_for_keras, validation)


def comes_in_batches(data: Data) -> bool:
    """Say whether `data` is a data set or a generator."""
    return data[1] is None and not hasattr(tf.nest.flatten(data[0])[0], "shape")


def _unpacked(given: Any) -> Optional[Data]:
    parts = given if isinstance(given, (tuple, list)) else [given]
    if len(parts) > 3:
        raise InvalidArgumentError(
            f"validation_data has {len(parts)} parts. Pass (x, y) or (x, y, sample_weight)."
        )
    x, y, weights = [*parts, None, None, None][:3]
    if x is None:
        return None
    if comes_in_batches((x, y, weights)) or any(map(_is_sparse, tf.nest.flatten(x))):
        return x, y, weights
    named, _ = as_arrays({"x": x, "y": y, "sample_weight": weights}, "validation_data")
    return named["x"], named["y"], named["sample_weight"]


def first_batch(data: Data, size: int) -> Optional[Data]:
    """Return None for a form that cannot be cut, or that reading would use up."""
    if all(each is None or isinstance(each, np.ndarray) for each in tf.nest.flatten(data)):
        return take(data, slice(size))
    is_data_set = comes_in_batches(data) and hasattr(data[0], "take")
    return (data[0].take(1), None, None) if is_data_set else None


def _is_sparse(part: Any) -> bool:
    return isinstance(part, (tf.SparseTensor, tf.RaggedTensor)) or hasattr(part, "nnz")


def _for_keras(part: Any) -> Any:
    """Keras 3 takes strings only as objects."""
    return part.astype(object) if isinstance(part, np.ndarray) and part.dtype.kind in "US" else part


def _weights_by_class(y: Any, class_weight: Any) -> np.ndarray:
    if not (isinstance(class_weight, Mapping) and isinstance(y, np.ndarray) and y.ndim <= 2):
        raise InvalidArgumentError(
            "class_weight takes a dict from class to weight, and one array y with a class for each "
            "example. For any other targets, pass sample_weight."
        )
    for key in class_weight:
        if not isinstance(key, numbers.Real):
            raise InvalidArgumentError(
                f"class_weight has the key {key!r}. Its keys are the classes' numbers; convert "
                "those that were read from JSON with int()."
            )
    classes = y.argmax(1) if y.size > len(y) else np.rint(y.ravel())
    present, which = np.unique(classes, return_inverse=True)
    return np.array([class_weight.get(int(each), 1.0) for each in present], float)[which]
