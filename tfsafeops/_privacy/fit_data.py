"""The data that `fit_private` is given, in the forms that `fit` takes."""

import itertools
import numbers
from typing import Any, Callable, Dict, Mapping, NamedTuple, Optional, Tuple

import numpy as np

from tfsafeops._privacy import arguments, datasets
from tfsafeops._privacy.data import (
    Arrays,
    Mapped,
    Preprocessed,
    TrainingData,
    form_of,
    is_source,
    training_data,
)
from tfsafeops._privacy.examples import as_arrays, as_tuple, leaves, map_leaves, take, with_leaves
from tfsafeops._privacy.keys import KEY_SPEC, host_key
from tfsafeops._privacy.objectives import dtype_of
from tfsafeops._privacy.rekeying import rekeyed
from tfsafeops._tf import tf, tracing, training
from tfsafeops._tf.autograph import without_autograph
from tfsafeops.errors import InvalidArgumentError

Triple = Tuple[Any, ...]  # inputs, targets and sample weights


class Validation(NamedTuple):
    data: Triple
    is_private: bool  # whether it was taken from the training data

    @property
    def comes_in_batches(self) -> bool:
        """Whether it is a data set or a generator."""
        return self.data[1] is None and not hasattr(tf.nest.flatten(self.data[0])[0], "shape")

    def first_batch(self, size: int) -> Optional["Validation"]:
        """Return None for a form that cannot be cut, or that reading would use up."""
        if all(isinstance(each, np.ndarray) for each in leaves(self.data)):
            return self._replace(data=take(self.data, slice(size)))
        if datasets.is_dataset(self.data[0]):
            return self._replace(data=(self.data[0].take(1), None, None))
        return None


def training_and_validation(
    given: Triple, validation_data: Any, validation_split: Any
) -> Tuple[TrainingData, Optional[Validation]]:
    x, y, weights = given
    held_out = arguments.number("validation_split", validation_split, zero=True, below=1)
    validation = _unpacked(validation_data)
    if x is None:
        raise InvalidArgumentError("x is None. Pass the model's inputs.")
    if is_source(x):
        if y is not None or weights is not None or (held_out and validation is None):
            raise InvalidArgumentError(
                "x gives its examples one by one, so y, sample_weight and validation_split cannot "
                "be used. Have it give (x, y) or (x, y, weight), and pass validation_data."
            )
        return training_data(x, "x", _as_triple), None if validation is None else Validation(
            validation, False
        )
    named = dict(zip(("x", "y", "sample_weight"), given))
    named, count = as_arrays(named, "x, y and sample_weight", uneven=True)
    arrays = tuple(named.values())
    if validation is not None:
        pairs = itertools.product(leaves(arrays[0]), leaves(validation[0]))
        is_shared = any(isinstance(b, np.ndarray) and np.shares_memory(a, b) for a, b in pairs)
        return Arrays(arrays, count), Validation(map_leaves(_for_keras, validation), is_shared)
    if not held_out:
        return Arrays(arrays, count), None
    kept = int(count * (1 - held_out))
    rest = map_leaves(_for_keras, take(arrays, slice(kept, None)))
    return Arrays(take(arrays, slice(kept)), kept), Validation(rest, True)


def as_the_model_takes_it(
    data: TrainingData, trainee: training.Trainee, class_weight: Any, seed: Optional[int]
) -> TrainingData:
    def prepared(part: Triple) -> Triple:
        x, y, weights = part
        if y is None and getattr(trainee.model, "loss", None) and not trainee.finds_own_targets:
            raise InvalidArgumentError("y is None, but the model is compiled with a loss. Pass y.")
        if class_weight:
            weights = _times_class_weights(weights, y, class_weight)
        return trainee.standardized((x, y, weights))

    if trainee.preprocess is not None:
        data = Preprocessed(data, _Preprocessor(trainee.preprocess, arguments.checked_seed(seed)))
    return Mapped(data, prepared)


class _Preprocessor:
    """Runs a model's preprocessing as a graph, so that its randomness can be made secret."""

    def __init__(self, function: Callable[..., Any], seed: Optional[int]) -> None:
        self._function, self._seed, self._calls = function, seed, itertools.count()
        self._traces: Dict[Any, Any] = {}

    def __call__(self, example: tuple) -> tuple:
        forms = form_of(example)
        kind = tuple((len(shape), dtype) for shape, dtype in forms)
        shapes, run = self._traces.get(kind, ([shape for shape, _ in forms], None))
        loose = [
            tuple(size if size == before else None for size, before in zip(shape, known))
            for (shape, _), known in zip(forms, shapes)
        ]
        if run is None or loose != shapes:
            _, run = self._traces[kind] = loose, self._traced(example, loose)
        key = host_key(self._seed, "preprocessing", next(self._calls))
        return run(key, *map(_for_keras, leaves(example)))

    def _traced(self, example: tuple, shapes: list) -> Callable[..., Any]:
        @without_autograph
        def preprocess(key: tf.Tensor, *inputs: tf.Tensor) -> tuple:
            given = [tf.cast(t, tf.float32) if t.dtype == tf.float64 else t for t in inputs]
            found = _as_triple(tracing.with_autograph(self._function)(*with_leaves(example, given)))
            found = map_leaves(lambda each: getattr(each, "to_tensor", lambda: each)(), found)
            return with_leaves(found, rekeyed(leaves(found), key, self._seed))

        specs = [tf.TensorSpec([1, *s], dtype_of(a)) for s, a in zip(shapes, leaves(example))]
        return tracing.traced(preprocess, [KEY_SPEC, *specs])


def _as_triple(given: Any) -> Triple:
    parts = as_tuple(given)
    if not 1 <= len(parts) <= 3:
        raise InvalidArgumentError(
            f"An example has {len(parts)} parts. Give it as (x, y) or (x, y, weight), and several "
            "inputs as one tuple or dict."
        )
    x, y, weights = [*parts, None, None][:3]
    return x, y, weights


def _unpacked(given: Any) -> Optional[Triple]:
    parts = given if isinstance(given, (tuple, list)) else [given]
    if len(parts) > 3:
        raise InvalidArgumentError(
            f"validation_data has {len(parts)} parts. Pass (x, y) or (x, y, sample_weight)."
        )
    x, y, weights = [*parts, None, None, None][:3]
    if x is None:
        return None
    is_whole = y is None and (is_source(x) or hasattr(x, "__next__"))
    if is_whole and not (
        datasets.is_dataset(x) or hasattr(x, "__next__") or hasattr(x, "on_epoch_end")
    ):
        raise InvalidArgumentError(
            f"validation_data is a {type(x).__name__}. It goes to model.evaluate, so pass arrays "
            "as (x, y), or a data set of batches."
        )
    if is_whole or any(map(_is_sparse, tf.nest.flatten(x))):
        return x, y, weights
    named, _ = as_arrays({"x": x, "y": y, "sample_weight": weights}, "validation_data")
    return named["x"], named["y"], named["sample_weight"]


def _is_sparse(part: Any) -> bool:
    return isinstance(part, (tf.SparseTensor, tf.RaggedTensor)) or hasattr(part, "nnz")


def _for_keras(part: Any) -> Any:
    """Keras 3 takes strings only as objects."""
    return part.astype(object) if isinstance(part, np.ndarray) and part.dtype.kind in "US" else part


def _times_class_weights(weights: Any, y: Any, class_weight: Any) -> np.ndarray:
    is_one = isinstance(y, np.ndarray) and (weights is None or isinstance(weights, np.ndarray))
    if not (isinstance(class_weight, Mapping) and is_one):
        raise InvalidArgumentError(
            "class_weight takes a dict from class to weight, and one array y of classes. For any "
            "other targets, pass sample_weight."
        )
    for key in class_weight:
        if not isinstance(key, numbers.Real):
            raise InvalidArgumentError(
                f"class_weight has the key {key!r}. Its keys are the classes' numbers; convert "
                "those that were read from JSON with int()."
            )
    if y.ndim > 1:
        y = y.argmax(-1) if y.shape[-1] > 1 else y[..., 0]
    present, which = np.unique(np.rint(y.astype(float)), return_inverse=True)
    found = np.array([class_weight.get(int(each), 1.0) for each in present], float)
    found = found[which].reshape(y.shape)
    if weights is None:
        return found
    weights = weights[..., 0] if weights.shape == (*found.shape, 1) else weights
    return (found.T * weights.T).T  # so that axis 0 meets axis 0
