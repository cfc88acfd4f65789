"""The layers and `dynamic_rnn`, forward and backward, beside their peers and three matmuls."""

import functools
from typing import Any, Callable, Iterator, List, Sequence, Tuple

import numpy as np
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from benchmarks import names, problems, sizes
from benchmarks.comparison import Entry, Failure, Row, compare
from benchmarks.graphs import GraphCandidate, Setting, config_for
from benchmarks.models import Stage
from benchmarks.problems import Problem
from benchmarks.sections import Table, table
from benchmarks.startup import compiles_with_xla
from tfsafeops._tf.native import failure as kernel_failure

RATE = 0.25

# Given its inputs, a layer returns its outputs and its weights, with the bias last.
Layer = Callable[[Stage, problems.Weights, tf.Tensor], Tuple[tf.Tensor, Sequence[tf.Variable]]]


def keras_style(make: Any, **options: Any) -> Layer:
    def layer(stage: Stage, weights: problems.Weights, x: tf.Tensor) -> Any:
        built = make(len(weights["lstm.recurrent"]), return_sequences=True, **options)
        variables = stage.adopt_keras_lstm(built, weights)
        return built(x, training=True), list(variables.values())

    return layer


def with_dropout(make: Any, rate: float, implementation: int = 2) -> Layer:
    # The gate function that cuDNN and PyTorch have.
    options = {"recurrent_activation": "sigmoid", "implementation": implementation}
    return keras_style(make, recurrent_dropout=rate, **options)


def gru(make: Any, rate: float, implementation: int = 2, reset_after: bool = True) -> Layer:
    """With the weights of the problem's first three gates."""

    def layer(stage: Stage, weights: problems.Weights, x: tf.Tensor) -> Any:
        width = 3 * len(weights["lstm.recurrent"])
        own = {name: array[..., :width] for name, array in weights.items()}
        if reset_after:
            own["lstm.bias"] = np.stack([own["lstm.bias"]] * 2)
        of_this_form = functools.partial(make, reset_after=reset_after)
        return with_dropout(of_this_form, rate, implementation)(stage, own, x)

    return layer


def on_a_cell(run: Any, form: str) -> Layer:
    """`run` is a `dynamic_rnn`. The projection halves the size, and is part of a kernel."""

    def layer(stage: Stage, weights: problems.Weights, x: tf.Tensor) -> Any:
        kernel, bias, recurrent = weights.values()
        units = len(recurrent)
        outputs = units // 2 if form == names.PROJECTED_CELL else units
        if form == names.NORMED_CELL:
            cell = tensorflow.contrib.rnn.LayerNormBasicLSTMCell(units)
        elif form == names.PROJECTED_CELL:
            cell = tf.nn.rnn_cell.LSTMCell(units, num_proj=outputs, forget_bias=0.0)
        else:
            cell = tf.nn.rnn_cell.BasicLSTMCell(units, forget_bias=0.0)
        sequence, _ = run(cell, x, dtype=x.dtype, scope="cell")
        values = {
            "kernel": problems.swap_middle_gates(np.concatenate([kernel, recurrent[:outputs]])),
            "projection": recurrent[:, :outputs],
            "gamma": np.ones(units),
            "beta": bias[:units],
            "bias": problems.swap_middle_gates(bias),
        }
        variables = {}
        for variable in tf.trainable_variables("cell/"):
            kind = (
                "projection" if "projection" in variable.name else variable.op.name.split("/")[-1]
            )
            variables[stage.adopt(variable, values[kind]).name] = variable
        return sequence, [variables[k] for k in sorted(variables, key=lambda k: "bias" in k)]

    return layer


def _cudnn(stage: Stage, weights: problems.Weights, x: tf.Tensor) -> Any:
    # cuDNN adds one bias to the inputs' projection and another to the state's.
    bias = np.concatenate([weights["lstm.bias"], np.zeros_like(weights["lstm.bias"])])
    layer = keras_style(tf.keras.layers.CuDNNLSTM)
    return layer(stage, {**weights, "lstm.bias": bias}, x)


def forward_and_backward(layer: Layer, problem: Problem, stage: Stage) -> List[tf.Tensor]:
    """The outputs, and the gradients of the inputs and of the weights."""
    x, cotangent = (tf.convert_to_tensor(stage.hold(array)) for array in problem[1:])
    outputs, variables = layer(stage, problem.weights, x)
    if outputs.shape[2:] != cotangent.shape[2:]:
        cotangent = tf.convert_to_tensor(stage.hold(problem.labels[..., : int(outputs.shape[2])]))
    return [outputs, *tf.gradients(outputs, [x, *variables], cotangent)]


def _norms(results: Sequence[tf.Tensor]) -> List[tf.Tensor]:
    """What the results have in common, whatever the order of their axes and gates."""
    outputs, of_inputs, *of_kernels, of_bias = results
    of_one_bias = of_bias[: of_kernels[0].shape.as_list()[-1]]
    parts = [outputs], [of_inputs], of_kernels, [of_one_bias]
    return [tf.linalg.global_norm(part) for part in parts]


def _three_matmuls(size: sizes.Size, stage: Stage) -> List[tf.Tensor]:
    rows, depth = size["batch"] * size["steps"], size["inputs"] + size["units"]
    shapes = [(rows, depth), (depth, 4 * size["units"]), (rows, 4 * size["units"])]
    x, kernel, cotangent = (stage.hold(np.ones(shape, np.float32)) for shape in shapes)
    gates = tf.matmul(x, kernel)
    return [gates, *tf.gradients(gates, [x, kernel], tf.convert_to_tensor(cotangent))]


_FORMS = {
    names.LSTM_ONE_MASK: (tensorflow.keras.layers.LSTM, tso.LSTM, with_dropout),
    names.GRU_ONE_MASK: (tensorflow.keras.layers.GRU, tso.GRU, gru),
}
# Keras 3 has no such cells, and TensorFlow 2 lacks the last, which is in tf.contrib.
_CELLS = (
    () if hasattr(tensorflow.keras, "ops") else names.CELLS[: 2 + hasattr(tensorflow, "contrib")]
)


def compiled(function: Any) -> Any:
    def make(*arguments: Any, **options: Any) -> Any:
        if kernel_failure():
            raise Failure(f"needs the compiled kernel, which {kernel_failure()}")
        return function(*arguments, compiled=True, **options)

    return make


def _families(size: sizes.Size, setting: Setting, rate: float) -> Iterator[List[Entry]]:
    """At rate 0, the candidates of a family give norms that can be compared. Stock is first."""
    problem = problems.lstm_layer(**size)

    def entry(name: str, layer: Layer, share: float = 1.0) -> Entry:
        def build(stage: Stage) -> List[tf.Tensor]:
            results = forward_and_backward(layer, problem, stage)
            return results if rate else _norms(results)

        peer, config = not name.startswith("tso."), config_for(setting.device)
        if peer:  # or the loops of Keras would crash on a temporary variable
            config = tso.session_config(config)
        candidate = functools.partial(GraphCandidate, build, setting.device, config, not peer)
        return Entry(name, candidate, share=share, peer=peer)

    def pytorch(name: str) -> List[Entry]:
        peers = setting.frameworks
        return [Entry(name, lambda: peers.candidate(name, "lstm_layer", size))] if peers else []

    for form, (stock, ours, layer) in _FORMS.items():
        family = [entry(names.KERAS.format(form), layer(stock, rate))]
        family.append(entry(names.PORTABLE.format(form), layer(ours, rate), share=0.5))
        if setting.device != "gpu" and not compiles_with_xla():
            family.append(entry(names.COMPILED.format(form), layer(compiled(ours), rate)))
        if form == names.LSTM_ONE_MASK and setting.device == "gpu":
            family.append(entry("cuDNN, no dropout", _cudnn))
        if form == names.LSTM_ONE_MASK:
            family += pytorch(names.PYTORCH)
        yield family

    for form in _CELLS if not compiles_with_xla() else ():
        family = [entry(names.STOCK_RNN.format(form), on_a_cell(tf.nn.dynamic_rnn, form))]
        family.append(entry(names.PORTABLE_RNN.format(form), on_a_cell(tso.dynamic_rnn, form)))
        if setting.device != "gpu":
            run = compiled(tso.dynamic_rnn)
            family.append(entry(names.COMPILED_RNN.format(form), on_a_cell(run, form)))
        if form == names.PROJECTED_CELL:
            family += pytorch(names.PYTORCH_PROJECTED)
        yield family


def _checked(family: List[Entry]) -> List[Row]:
    stock = family[0].build()
    expected = stock.first_run()["values"]
    stock.close()
    return compare([entry._replace(expected=expected) for entry in family], seconds=0)


def tables(setting: Setting) -> Iterator[Table]:
    # No two candidates draw the same masks, so they are checked with dropout off.
    undropped = _families(sizes.LAYERS[setting.sizes][0], setting, rate=0.0)
    failed = [row for family in undropped for row in _checked(family) if "failure" in row]
    left_out = {row["name"] for row in failed}

    for size in sizes.LAYERS[setting.sizes]:
        dropped = (entry for family in _families(size, setting, RATE) for entry in family)
        entries = [entry for entry in dropped if entry.name not in left_out]
        matmuls = functools.partial(_three_matmuls, size)
        floor = functools.partial(GraphCandidate, matmuls, setting.device)
        entries.append(Entry(names.MATMULS, floor, peer=False))
        case = " x ".join(map(str, size.values()))
        yield table(case, size, compare(entries, setting.seconds) + failed)
