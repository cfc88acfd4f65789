"""No step of `RecurrentDropoutWrapper` makes the host wait for a value in a GPU's memory."""

import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.gpu.test_kernels import gpu_kernel, in_host_memory
from tests.support import control_flow, needs_keras_2

pytestmark = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="needs a CUDA build's kernel registry"
)


def is_on_the_host(tensor):
    node = tensor.op.node_def
    if "CPU" in node.device:
        return True
    kernel = gpu_kernel(node)
    return kernel is None or tensor.name in in_host_memory(node, kernel)


def copies_to_the_host(graph):
    """Name each op of a loop that reads on the host what a GPU would have made."""
    for op in graph.get_operations():
        if op._get_control_flow_context() is None or "CPU" in op.device:
            continue
        node = tf.NodeDef()
        node.CopyFrom(op.node_def)
        node.input[:] = [tensor.name for tensor in op.inputs]
        kernel = gpu_kernel(node)
        read_there = node.input if kernel is None else in_host_memory(node, kernel)
        for tensor in op.inputs:
            is_data = tensor.dtype not in (tf.resource, tf.string)
            if is_data and tensor.name in read_there and not is_on_the_host(tensor):
                yield op.type


def waits_of(cell, graph):
    with control_flow(1), tf.device("/gpu:0"):
        tf.nn.dynamic_rnn(cell, tf.placeholder(tf.float32, [None, 5, 3]), dtype=tf.float32)
    return set(copies_to_the_host(graph))


@needs_keras_2
def test_the_wrapper_adds_no_wait(graph):
    rate = tf.Variable(0.25, trainable=False)
    flag = tf.placeholder(tf.bool, [])
    cell = tf.nn.rnn_cell.GRUCell(4)
    waits = waits_of(tso.RecurrentDropoutWrapper(cell, rate, input_rate=0.1, training=flag), graph)
    with tf.Graph().as_default() as bare:
        assert waits == waits_of(tf.nn.rnn_cell.GRUCell(4), bare)
    keys = [op.inputs[1] for op in graph.get_operations() if op.type == "StatelessRandomUniform"]
    assert len(keys) == 2 and all(map(is_on_the_host, keys))


@needs_keras_2
def test_a_key_in_device_memory_is_noticed(graph, monkeypatch):
    key = tf.random.uniform([2], 0, 99, tf.int64)
    monkeypatch.setattr("tfsafeops._cells.dropout_wrapper.draw_key", lambda seed: key)
    cell = tso.RecurrentDropoutWrapper(tf.nn.rnn_cell.GRUCell(4), 0.25, training=True)
    assert "StatelessRandomUniform" in waits_of(cell, graph)
