"""What a layer's eager call costs beyond the same step in a `tf.function`."""

import functools
import time
from typing import Any, Callable, Iterator

import tensorflow
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

import tfsafeops as tso
from benchmarks import names, problems, sizes
from benchmarks.comparison import Candidate, Entry, compare
from benchmarks.graphs import DEVICES, Setting
from benchmarks.problems import Problem
from benchmarks.sections import Table, table
from benchmarks.sections.lstm import RATE


class _CallCandidate(Candidate):
    """The LSTM layer under a tape, in a step that `wrap` may turn into a `tf.function`."""

    def __init__(self, problem: Problem, device: str, wrap: Callable[[Any], Any]) -> None:
        self._device = DEVICES[device]
        units = len(problem.weights["lstm.recurrent"])
        layer = tso.lstm_layer(
            units, recurrent_dropout=RATE, implementation=2, return_sequences=True
        )

        def step(x: tf.Tensor, cotangent: tf.Tensor) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(x)
                outputs = layer(x, training=True)
            return [outputs, *tape.gradient(outputs, [x, *layer.weights], cotangent)]

        with tf.device(self._device):
            layer.build(problem.inputs.shape)
            self._arguments = [tf.identity(problem.inputs), tf.identity(problem.labels)]
        self._step = wrap(step)
        self.run()  # which traces

    def run(self) -> float:
        start = time.perf_counter()
        with tf.device(self._device):
            self._step(*self._arguments)[-1].numpy()  # which waits for the device
        return time.perf_counter() - start


def tables(setting: Setting) -> Iterator[Table]:
    """At the smallest size, where the cost of a call weighs most."""
    size = sizes.LAYERS[setting.sizes][0]
    device = "gpu" if setting.device == "gpu" else "cpu"
    candidate = functools.partial(_CallCandidate, problems.lstm_layer(**size), device)
    styles = {names.EAGER: lambda step: step, names.IN_FUNCTION: tensorflow.function}
    entries = [Entry(k, functools.partial(candidate, v), peer=False) for k, v in styles.items()]
    with context.eager_mode():
        rows = compare(entries, setting.seconds)
    yield table(names.LAYER, size, rows)
