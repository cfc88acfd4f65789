"""An epoch of `fit` and of `tso.fit_private`, for a worker in which TensorFlow 2 is eager."""

import functools
from typing import Any, Callable, Dict, Optional

import tensorflow as tf

import tfsafeops as tso
from benchmarks import keras_models, names, problems

_MODELS: Dict[Any, Any] = {}  # shared by the rows that differ only in their batches


def _model(case: str, problem: problems.Problem, layer: Callable[..., Any]) -> Any:
    if (case, layer) not in _MODELS:
        if case == "cnn":
            model = keras_models.cnn(problem.weights)
        else:
            model = keras_models.lstm(problem.weights, problem.inputs.shape[1], layer)
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(tf.keras.optimizers.SGD(problems.LEARNING_RATE), loss)
        _MODELS[case, layer] = model
    return _MODELS[case, layer]


class _Fit:
    def __init__(
        self, case: str, problem: problems.Problem, device: str, layer: Any = tf.keras.layers.LSTM
    ) -> None:
        self._model, self._batch = _model(case, problem, layer), len(problem.inputs)
        self._data = problems.epoch(problem)
        self.run()  # which builds the step

    def run(self) -> None:
        self._model.fit(*self._data, batch_size=self._batch, verbose=0)

    def values(self, result: None) -> list:
        return []


class _PrivateFit(_Fit):
    """Its batches are `times` the problem's, and it holds `parts` of those at once."""

    def __init__(
        self, *given: Any, times: int = 1, parts: Optional[int] = None, **how: Any
    ) -> None:
        self._times, self._parts = times, parts
        super().__init__(*given, **how)

    def run(self) -> None:
        tso.fit_private(
            self._model,
            *self._data,
            clip_norm=problems.CLIP_NORM,
            batch_size=self._times * self._batch,
            examples_at_once=self._parts and self._parts * self._batch,
            epochs=1,
            noise_multiplier=problems.NOISE_MULTIPLIER,
            delta=1e-5,
            verbose=0,
        )


PEERS = {
    names.FIT: _Fit,
    names.PRIVATE_FIT: _PrivateFit,
    names.PRIVATE_FIT_LAYER: functools.partial(_PrivateFit, layer=tso.lstm_layer),
    names.LARGE_BATCH: functools.partial(_PrivateFit, times=8),
    names.LARGE_BATCH_IN_PARTS: functools.partial(_PrivateFit, times=8, parts=1),
}
