"""The benchmarks' graphs, at sizes where the batch and one more axis make a tensor large."""

import collections
import functools
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from benchmarks import graphs, problems, sizes
from benchmarks.models import Model
from benchmarks.sections import lstm, per_example
from tests.support import control_flow
from tfsafeops._tf import devices

BATCH, STEPS = 13, 7
assert BATCH < graphs.LARGE_ELEMENTS < BATCH * STEPS


def _model(case, stage):
    size = sizes.MODELS["tiny"][case]
    size = {**size, "batch": BATCH, **({"steps": STEPS} if "steps" in size else {})}
    return Model(case, problems.PROBLEMS[case](**size), stage)


def _one_pass(case, stage):
    model = _model(case, stage)
    losses = model.losses()
    model.losses = lambda: losses
    with mock.patch.object(devices, "has_gpu", lambda: True):
        return [result for method in per_example.OURS.values() for result in method(model)]


def _loop(stage):
    model = _model("mlp", stage)
    losses = model.losses()
    return [
        *tso.per_example_gradients(losses, model.weights, method="loop"),
        *tso.clipped_gradient_sum(losses, model.weights, 1.0, method="loop"),
    ]


def layer(make, implementation, stage, steps=STEPS):
    problem = problems.lstm_layer(BATCH, steps, 14, 18)
    return lstm.forward_and_backward(lstm.with_dropout(make, 0.25, implementation), problem, stage)


def gru(reset_after, stage, steps=STEPS):
    problem = problems.lstm_layer(BATCH, steps, 14, 18)
    return lstm.forward_and_backward(lstm.gru(tso.gru_layer, 0.25, 1, reset_after), problem, stage)


def _padded_layer(stage):
    x = tf.convert_to_tensor(stage.hold(np.ones([BATCH, STEPS, 14], np.float32)))
    layer = tso.gru_layer(18, dropout=0.1, weight_dropout=0.1, return_sequences=True)
    outputs = layer(x, mask=tf.reduce_sum(x, 2) > 0, training=True)
    for weight in layer.weights:
        stage.adopt(weight, np.zeros(weight.shape.as_list(), np.float32))
    return [outputs, *tf.gradients(outputs, layer.weights)]


def _language_model(stage):
    model = _model("language_model", stage)
    return graphs.dense(tso.gradients(model.losses(), model.weights))


def _stack(stage):
    cell = tso.multi_rnn_cell(tf.nn.rnn_cell.GRUCell(18), num_layers=2)
    inputs = tf.convert_to_tensor(stage.hold(np.ones([BATCH, STEPS, 14], np.float32)))
    # Left to itself, TensorFlow 2's dynamic_rnn caches the weights on the default device.
    with tf.variable_scope("stack", caching_device=graphs.DEVICES["second-cpu"]):
        outputs, _ = tf.nn.dynamic_rnn(cell, inputs, dtype=tf.float32)
    for weight in cell.weights:
        stage.adopt(weight, np.ones(weight.shape.as_list(), np.float32))
    return tso.gradients(outputs, cell.weights)


HOT_PATHS = {
    **{f"one pass, {case}": functools.partial(_one_pass, case) for case in sizes.MODELS["tiny"]},
    "the loop method": _loop,
    "lstm_layer, a mask per gate": functools.partial(layer, tso.lstm_layer, 1),
    "lstm_layer, one mask": functools.partial(layer, tso.lstm_layer, 2),
    "gru_layer, reset before": functools.partial(gru, False),
    "gru_layer, reset after": functools.partial(gru, True),
    "gru_layer, padded": _padded_layer,
    "gradients of lstm_layer": _language_model,
    "gradients of multi_rnn_cell": _stack,
}

Run = collections.namedtuple("Run", "partitions sizes")


def candidate(build, **options):
    config = graphs.config_for("second-cpu")
    rewrites = config.graph_options.rewrite_options
    rewrites.remapping = rewrites.OFF  # it fuses ops into kernels that it uses on a CPU alone
    with control_flow(1), mock.patch.object(devices, "building_for_gpu", lambda: True):
        return graphs.GraphCandidate(build, "second-cpu", config, **options)


def observe(build):
    """Run once. Gives the partition graphs, and by node the sizes of its outputs."""
    built = candidate(build)
    _, trace = built.traced_run()
    built.close()
    elements = collections.defaultdict(dict)
    for _, node in graphs.executed(trace):
        for output, size in zip(node.output, graphs.output_sizes(node)):
            known = elements[node.node_name]
            known[output.slot] = max(size, known.get(output.slot, 0))
    return Run(trace.partition_graphs, elements)


@functools.lru_cache(None)
def observed(name):
    return observe(HOT_PATHS[name])


def is_large(run, tensor, limit=graphs.LARGE_ELEMENTS):
    node, _, slot = tensor.partition(":")
    return run.sizes[node].get(int(slot or 0), 0) > limit
