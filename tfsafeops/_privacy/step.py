"""One step of DP-SGD on a Keras model, as two functions: add some examples, and update."""

import weakref
from typing import Any, Dict, List, Tuple

import numpy as np

from tfsafeops._per_example import arguments as per_example_arguments
from tfsafeops._privacy import noise
from tfsafeops._privacy.sums import clipped_sums
from tfsafeops._privacy.totals import Totals
from tfsafeops._recurrence.compiled import compiled_in_graphs
from tfsafeops._tf import optimizers, tf, training
from tfsafeops._tf.autograph import without_autograph
from tfsafeops.errors import InvalidArgumentError

# Each model's last step, with what it was built for. It holds no reference to the model.
_BUILT: "weakref.WeakKeyDictionary[Any, Tuple[Any, Step]]" = weakref.WeakKeyDictionary()


def step_for(
    trainee: training.Trainee, data: Any, dtypes: List[tf.DType], clip_norm: Any
) -> "Step":
    """Building takes seconds, so a step is kept until the next `compile`, as `fit`'s is."""
    arrays = [each for each in tf.nest.flatten(data) if each is not None]
    specs = [tf.TensorSpec([None, *each.shape[1:]], dtype) for each, dtype in zip(arrays, dtypes)]
    structure = tf.nest.map_structure(lambda each: each is not None, data)

    def purpose() -> Any:
        weights = trainee.weights() if trainee.model.built else []
        held = [trainee.compilation, trainee.model.optimizer, *weights]
        return specs, structure, clip_norm, [_Same(each) for each in held]

    with trainee.as_compiled():
        if _BUILT.get(trainee.model, [None])[0] != purpose():
            step = Step(trainee, structure, specs, clip_norm)
            _BUILT[trainee.model] = purpose(), step
    return _BUILT[trainee.model][1]


class _Same:
    def __init__(self, value: Any) -> None:
        self._value = weakref.ref(value)

    def __eq__(self, other: Any) -> bool:
        return self._value() is other._value()


class Step:
    def __init__(
        self, trainee: training.Trainee, structure: Any, specs: List[tf.TensorSpec], clip_norm: Any
    ) -> None:
        self._dtypes = [spec.dtype.as_numpy_dtype for spec in specs]
        self.metric_names: List[str] = []
        self._holds_sums = False
        self._totals: Any = None

        @without_autograph
        def forward(*arrays: tf.Tensor) -> Any:
            given = iter(arrays)
            data = tf.nest.map_structure(lambda has: next(given) if has else None, structure)
            with compiled_in_graphs():
                return trainee.forward(*data)

        @without_autograph
        def add(*arrays: tf.Tensor) -> Any:
            logs, updates, loss = forward(*arrays)
            variables = _checked_weights(trainee, loss, clip_norm)
            sums = clipped_sums(
                loss, variables, clip_norm, arrays, trainee.metric_variables(), never_empty=True
            )
            self._totals = self._totals or Totals(sums)
            self.metric_names = list(logs)
            return logs, [*updates, optimizers.as_op(self._totals.add(sums))]

        @without_autograph
        def update(key: tf.Tensor, stddev: tf.Tensor, divisor: tf.Tensor) -> Any:
            gradients = noise.noised(self._totals.drain(), key, stddev, divisor)
            applied = optimizers.apply(trainee.model.optimizer, gradients, trainee.weights())
            return {}, [optimizers.as_op(applied)]

        @without_autograph
        def discard() -> Any:
            return {}, [optimizers.as_op(self._totals.drain())]

        if trainee.makes_variables:  # such a function is traced twice, and this one is quick
            training.traced(forward, specs)
        number = tf.TensorSpec([], tf.float64)
        self._add = training.traced(add, specs)
        self._update = training.traced(update, [tf.TensorSpec([2], tf.int64), number, number])
        self._discard = training.traced(discard, [])

    def run(
        self, parts: Any, key: np.ndarray, stddev: float, expected_size: float
    ) -> Dict[str, Any]:
        """Make one update from `parts` of a batch. Return the metrics, if there was a part."""
        if self._holds_sums:  # of a step that was interrupted, and whose examples may come again
            self._discard()
        self._holds_sums, logs = True, {}
        for part in parts:
            arrays = (each for each in tf.nest.flatten(part) if each is not None)
            logs = self._add(*map(np.asarray, arrays, self._dtypes))
        self._update(key, np.float64(stddev), np.float64(expected_size))
        self._holds_sums = False
        return {name: _plain(logs[name]) for name in self.metric_names if name in logs}


def _checked_weights(trainee: training.Trainee, loss: Any, clip_norm: Any) -> List[Any]:
    weights = trainee.weights()
    if loss is None or not weights:
        raise InvalidArgumentError(
            "The model has no loss, or no trainable weights. Compile it with a loss, pass y, and "
            "leave some layer trainable."
        )
    if isinstance(clip_norm, list):
        per_example_arguments.check_number_of_bounds(clip_norm, len(weights))
    return weights


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value
