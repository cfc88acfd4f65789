"""The LSTM and GRU layers, forward and backward, beside their peers and the floor of matmuls."""

import functools
import time
from typing import Any, Callable, Iterator, List, Sequence, Tuple

import numpy as np
import tensorflow
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

import tfsafeops as tso
from benchmarks import names, problems, sizes
from benchmarks.comparison import Candidate, Entry, Failure, Row, compare
from benchmarks.graphs import DEVICES, GraphCandidate, Setting, config_for
from benchmarks.models import KERAS_LSTM_WEIGHTS, Stage
from benchmarks.problems import Problem
from benchmarks.sections import Table, table

RATE = 0.25

# Given its inputs, a layer returns its outputs and its weights, with the bias last.
Layer = Callable[[Stage, problems.Weights, tf.Tensor], Tuple[tf.Tensor, Sequence[tf.Variable]]]


def keras_style(make: Any, **options: Any) -> Layer:
    def layer(stage: Stage, weights: problems.Weights, x: tf.Tensor) -> Any:
        built = make(len(weights["lstm.recurrent"]), return_sequences=True, **options)
        variables = stage.adopt_keras_lstm(built, weights)
        return built(x, training=True), list(variables.values())

    return layer


def with_dropout(make: Any, implementation: int, rate: float) -> Layer:
    # The gate function that the cells, cuDNN and PyTorch have.
    options = {"recurrent_activation": "sigmoid", "implementation": implementation}
    return keras_style(make, recurrent_dropout=rate, **options)


def gru(make: Any, reset_after: bool, implementation: int, rate: float) -> Layer:
    """With the weights of the problem's first three gates."""

    def layer(stage: Stage, weights: problems.Weights, x: tf.Tensor) -> Any:
        width = 3 * len(weights["lstm.recurrent"])
        own = {name: array[..., :width] for name, array in weights.items()}
        if reset_after:
            own["lstm.bias"] = np.stack([own["lstm.bias"]] * 2)
        of_this_form = functools.partial(make, reset_after=reset_after)
        return with_dropout(of_this_form, implementation, rate)(stage, own, x)

    return layer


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


def _calls(setting: Setting) -> Table:
    """At the smallest size, where the cost of a call weighs most."""
    size = sizes.LAYERS[setting.sizes][0]
    device = "gpu" if setting.device == "gpu" else "cpu"
    candidate = functools.partial(_CallCandidate, problems.lstm_layer(**size), device)
    styles = {names.EAGER: lambda step: step, names.IN_FUNCTION: tensorflow.function}
    entries = [Entry(k, functools.partial(candidate, v), peer=False) for k, v in styles.items()]
    with context.eager_mode():
        return table("eager calls", size, compare(entries, setting.seconds))


def _adopt_cell(stage: Stage, cell: Any, weights: problems.Weights) -> List[tf.Variable]:
    kernel, recurrent, bias = (weights[name] for name in KERAS_LSTM_WEIGHTS)
    arrays = map(problems.swap_middle_gates, (np.concatenate([kernel, recurrent]), bias))
    return [stage.adopt(variable, array) for variable, array in zip(cell.weights, arrays)]


def _dropout_wrapper(stage: Stage, weights: problems.Weights, x: tf.Tensor, rate: float) -> Any:
    cell = tf.nn.rnn_cell.LSTMCell(len(weights["lstm.recurrent"]), forget_bias=0.0)
    wrapped = tf.nn.rnn_cell.DropoutWrapper(
        cell, state_keep_prob=1 - rate, variational_recurrent=True, dtype=tf.float32
    )
    outputs, _ = tf.nn.dynamic_rnn(wrapped, x, dtype=tf.float32, time_major=True)
    return outputs, _adopt_cell(stage, cell, weights)


def _fused(stage: Stage, weights: problems.Weights, x: tf.Tensor) -> Any:
    if not hasattr(tensorflow, "contrib"):
        raise Failure("is not in TensorFlow 2")
    cell = tensorflow.contrib.rnn.LSTMBlockFusedCell(
        len(weights["lstm.recurrent"]), forget_bias=0.0
    )
    return cell(x, dtype=tf.float32)[0], _adopt_cell(stage, cell, weights)


def _cudnn(stage: Stage, weights: problems.Weights, x: tf.Tensor) -> Any:
    # cuDNN adds one bias to the inputs' projection and another to the state's.
    bias = np.concatenate([weights["lstm.bias"], np.zeros_like(weights["lstm.bias"])])
    layer = keras_style(tf.keras.layers.CuDNNLSTM)
    return layer(stage, {**weights, "lstm.bias": bias}, x)


def forward_and_backward(
    layer: Layer, problem: Problem, stage: Stage, time_major: bool = False
) -> List[tf.Tensor]:
    """The outputs, and the gradients of the inputs and of the weights."""
    x, cotangent = (
        tf.convert_to_tensor(stage.hold(array.swapaxes(0, 1) if time_major else array))
        for array in (problem.inputs, problem.labels)
    )
    outputs, variables = layer(stage, problem.weights, x)
    return [outputs, *tf.gradients(outputs, [x, *variables], cotangent)]


def _norms(results: Sequence[tf.Tensor]) -> List[tf.Tensor]:
    """What the results have in common, whatever the order of their axes and gates."""
    outputs, of_inputs, *of_kernels, of_bias = results
    of_one_bias = of_bias[: 4 * outputs.shape.as_list()[-1]]
    parts = [outputs], [of_inputs], of_kernels, [of_one_bias]
    return [tf.linalg.global_norm(part) for part in parts]


def _three_matmuls(size: sizes.Size, stage: Stage) -> List[tf.Tensor]:
    rows, depth = size["batch"] * size["steps"], size["inputs"] + size["units"]
    shapes = [(rows, depth), (depth, 4 * size["units"]), (rows, 4 * size["units"])]
    x, kernel, cotangent = (stage.hold(np.ones(shape, np.float32)) for shape in shapes)
    gates = tf.matmul(x, kernel)
    return [gates, *tf.gradients(gates, [x, kernel], cotangent)]


def _stepwise_matmuls(size: sizes.Size, stage: Stage) -> List[tf.Tensor]:
    """The same multiplications in the order that a recurrence forces, and nothing else."""
    batch, steps, units = size["batch"], size["steps"], size["units"]

    def ones(*shape: int) -> tf.Tensor:
        return tf.convert_to_tensor(stage.hold(np.ones(shape, np.float32)))

    def in_turn(depth: int, width: int, after: tf.Tensor) -> tf.Tensor:
        rows, kernel = ones(batch, depth), ones(depth, width)

        def step(time: tf.Tensor, last: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
            with tf.control_dependencies([last]):
                return time + 1, tf.matmul(rows, kernel)

        with tf.control_dependencies([after]):
            first = tf.zeros([batch, width])
        return tf.while_loop(lambda time, _: time < steps, step, (0, first))[1]

    x, h, cotangent = (ones(batch * steps, n) for n in (size["inputs"], units, 4 * units))
    kernel = ones(size["inputs"], 4 * units)
    shares = tf.matmul(x, kernel)
    forward = in_turn(units, 4 * units, after=shares)
    backward = in_turn(4 * units, units, after=forward)
    with tf.control_dependencies([backward]):
        of_weights = [tf.matmul(read, cotangent, transpose_a=True) for read in (x, h)]
        return [shares, *of_weights, tf.matmul(cotangent, kernel, transpose_b=True)]


def _families(size: sizes.Size, setting: Setting, rate: float) -> Iterator[List[Entry]]:
    """At rate 0, the candidates of a family give norms that can be compared. Keras' is first."""
    problem = problems.lstm_layer(**size)

    def entry(name: str, layer: Layer, time_major: bool = False, share: float = 1.0) -> Entry:
        def build(stage: Stage) -> List[tf.Tensor]:
            results = forward_and_backward(layer, problem, stage, time_major)
            return results if rate else _norms(results)

        peer, config = not name.startswith("tso."), config_for(setting.device)
        if peer:  # or the loops of Keras would crash on a temporary variable
            config = tso.session_config(config)
        candidate = functools.partial(GraphCandidate, build, setting.device, config, not peer)
        return Entry(name, candidate, share=share, peer=peer)

    def lstms() -> Iterator[Entry]:
        yield entry(names.KERAS_GATE_MASKS, with_dropout(tensorflow.keras.layers.LSTM, 1, rate))
        yield entry(names.KERAS_ONE_MASK, with_dropout(tensorflow.keras.layers.LSTM, 2, rate))
        yield entry("DropoutWrapper", functools.partial(_dropout_wrapper, rate=rate), True, 0.3)
        yield entry(names.FUSED, _fused, time_major=True)
        if setting.device == "gpu":
            yield entry("cuDNN, no dropout", _cudnn)
        if setting.frameworks:
            build = functools.partial(
                setting.frameworks.candidate, names.PYTORCH, "lstm_layer", size
            )
            yield Entry(names.PYTORCH, build)
        yield entry(names.LAYER_GATE_MASKS, with_dropout(tso.lstm_layer, 1, rate))
        yield entry(names.LAYER_ONE_MASK, with_dropout(tso.lstm_layer, 2, rate))

    yield list(lstms())
    makers = {names.KERAS_GRU: tensorflow.keras.layers.GRU, names.GRU: tso.gru_layer}
    for options, form in names.GRU_FORMS.items():
        yield [entry(name.format(form), gru(make, *options, rate)) for name, make in makers.items()]


def _checked(family: List[Entry]) -> List[Row]:
    keras = family[0].build()
    expected = keras.first_run()["values"]
    keras.close()
    return compare([entry._replace(expected=expected) for entry in family], seconds=0)


def tables(setting: Setting) -> Iterator[Table]:
    # No two candidates draw the same masks, so they are checked with dropout off.
    undropped = _families(sizes.LAYERS[setting.sizes][0], setting, rate=0.0)
    failed = [row for family in undropped for row in _checked(family) if "failure" in row]
    left_out = {row["name"] for row in failed}

    for size in sizes.LAYERS[setting.sizes]:
        dropped = (entry for family in _families(size, setting, RATE) for entry in family)
        entries = [entry for entry in dropped if entry.name not in left_out]
        for name, matmuls in (names.MATMULS, _three_matmuls), (names.STEPWISE, _stepwise_matmuls):
            build = functools.partial(matmuls, size)
            floor = functools.partial(GraphCandidate, build, setting.device)
            entries.append(Entry(name, floor, peer=False))
        case = " x ".join(map(str, size.values()))
        yield table(case, size, compare(entries, setting.seconds) + failed)
    yield _calls(setting)
