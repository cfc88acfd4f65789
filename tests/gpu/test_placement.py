"""A second CPU device stands in for the GPU."""

import functools

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from benchmarks.comparison import Failure
from tests.gpu import hot_paths
from tests.support import needs_keras_2

pytestmark = needs_keras_2  # as the benchmarks do, whose graphs these are


def activations_sent(run):
    nodes = [node for partition in run.partitions for node in partition.node]
    sent = [node.input[0] for node in nodes if node.op in ("_Send", "_HostSend")]
    return [name for name in sent if hot_paths.is_large(run, name) and "fetched" not in name]


@pytest.mark.slow
@pytest.mark.parametrize("name", hot_paths.HOT_PATHS)
def test_no_activation_leaves_the_device(name):
    run = hot_paths.observed(name)
    nodes = [node for partition in run.partitions for node in partition.node]
    products = [node for node in nodes if "MatMul" in node.op]
    assert products and all(node.device.endswith("CPU:1") for node in products)
    assert activations_sent(run) == []


def strays(stage):
    doubled = 2 * stage.hold(np.ones([13, 7], np.float32))
    with tf.device("/cpu:0"):
        return [tf.tanh(doubled)]


def test_an_activation_that_leaves_is_noticed():
    assert activations_sent(hot_paths.observe(strays))
    with pytest.raises(Failure, match="Tanh on .*CPU:0"):
        hot_paths.candidate(strays).first_run()


@pytest.mark.parametrize("implementation", [1, 2])
@pytest.mark.quick_cases(1)
def test_the_layer_launches_fewer_kernels_than_keras(implementation):
    def kernels(make):
        build = functools.partial(hot_paths.layer, make, implementation, steps=35)
        return hot_paths.candidate(build).first_run()["kernels"]

    assert 35 < kernels(tso.lstm_layer) < kernels(tensorflow.keras.layers.LSTM)
