"""Keras' `fit`, `evaluate` and `predict` with the default LSTM layer, and with `compiled=True`."""

import contextlib
import functools
import time
from typing import Any, Callable, Iterator, Optional

import numpy as np
import tensorflow
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

import tfsafeops as tso
from benchmarks import names, problems, sizes
from benchmarks.comparison import Candidate, Entry, compare
from benchmarks.graphs import Setting
from benchmarks.sections import Table, table

keras = tensorflow.keras
_BATCHES = 12  # in a call, so that the steps outweigh what Keras spends on starting
_MORE_TIME = 3  # than other candidates get, since the target is so near to 1


class _Timed(Candidate):
    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call

    def run(self) -> float:
        start = time.perf_counter()
        self._call()
        return time.perf_counter() - start


def _model(size: sizes.Size, compiled: Optional[bool]) -> Any:
    layer = tso.lstm_layer(size["units"], recurrent_activation="sigmoid", compiled=compiled)
    model = keras.Sequential([keras.layers.InputLayer((size["steps"], size["inputs"])), layer])
    model.compile("sgd", "mse")
    return model


def tables(setting: Setting) -> Iterator[Table]:
    """At the smallest size, in the mode that each TensorFlow starts in."""
    size = sizes.LAYERS[setting.sizes][0]
    _, x, y = problems.lstm_layer(**size)
    x, y = (np.concatenate([each] * _BATCHES) for each in (x, y[:, -1]))
    found = []
    with contextlib.ExitStack() as stack:
        if tf.__version__.startswith("1."):
            stack.enter_context(tf.Graph().as_default())
        else:  # the other sections have switched these off
            stack.enter_context(context.eager_mode())
            for feature in ("tensor_equality", "v2_tensorshape"):
                getattr(tf, f"enable_{feature}")()
                stack.callback(getattr(tf, f"disable_{feature}"))
        choices = {names.DEFAULT_LAYER: None, names.COMPILED_LAYER: True}
        models = {name: _model(size, choice) for name, choice in choices.items()}
        for method, data in (("fit", [x, y]), ("evaluate", [x, y]), ("predict", [x])):
            entries = []
            for name, model in models.items():
                call = functools.partial(getattr(model, method), *data, size["batch"], verbose=0)
                call()  # which builds the function
                entries.append(Entry(name, functools.partial(_Timed, call), peer=False))
            found.append(table(method, size, compare(entries, setting.seconds * _MORE_TIME)))
    yield from found
