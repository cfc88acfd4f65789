"""What the recurrent layers would launch on a GPU, and what they would wait for."""

import collections
import functools

import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from benchmarks import graphs
from tests.gpu import hot_paths
from tests.gpu.test_dropout_key import copies_to_the_host
from tests.gpu.test_kernels import gpu_kernel, in_host_memory
from tests.support import control_flow, needs_keras_2, needs_tf2
from tfsafeops._tf import devices

needs_registry = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="needs a CUDA build's kernel registry"
)

STEPS = 35
# These hand on a buffer, or a slice along its first axis.
FREE = {"Const", "Enter", "ExpandDims", "Identity", "Merge", "NextIteration", "Reshape"}
FREE |= {"StridedSlice", "Switch", "TensorArrayWriteV3", "Unpack"}


@needs_keras_2
@pytest.mark.parametrize(
    "build",
    [
        functools.partial(hot_paths.layer, tso.lstm_layer, 1),
        pytest.param(functools.partial(hot_paths.gru, True), marks=pytest.mark.slow),
    ],
    ids=["lstm", "gru"],
)
def test_a_step_has_few_ops_on_floats(build):
    built = hot_paths.candidate(functools.partial(build, steps=STEPS))
    _, trace = built.traced_run()
    built.close()
    runs = collections.Counter(
        (node.node_name, graphs.op_type(node))
        for _, node in graphs.executed(trace)
        if any(each.tensor_description.dtype == tf.float32.as_datatype_enum for each in node.output)
    )
    in_a_step = [kind for (_, kind), count in runs.items() if count >= STEPS and kind not in FREE]
    assert 10 < len(in_a_step) <= 20, sorted(in_a_step)


@needs_registry
@needs_keras_2
def test_no_step_waits_for_the_device(graph):
    with control_flow(1), tf.device("/gpu:0"):
        x, present = (
            tf.placeholder(tf.float32, [None, None, 3]),
            tf.placeholder(tf.bool, [None] * 2),
        )
        layer = tso.lstm_layer(4, recurrent_dropout=0.1, return_sequences=True)
        tf.gradients(layer(x, mask=present, training=tf.placeholder(tf.bool, [])), x)
    assert "BatchMatMulV2" in {op.type for op in graph.get_operations()}
    assert list(copies_to_the_host(graph)) == []


@needs_registry
@needs_tf2
@pytest.mark.eager
def test_around_cudnn_only_the_lengths_go_to_the_host(monkeypatch):
    monkeypatch.setattr(devices, "building_for_gpu", lambda: True)
    layer = tso.lstm_layer(4, dropout=0.1, implementation=1, return_sequences=True)
    layer.build((None, None, 3))

    @tensorflow.function(autograph=False)
    def step(x):
        return tf.gradients(layer(x, mask=x[:, :, 0] > 0, training=True), x)

    graph = step.get_concrete_function(tf.TensorSpec([None, None, 3])).graph
    read_on_host, made_on_host = set(), set()
    for op in graph.get_operations():
        node = tf.NodeDef()
        node.CopyFrom(op.node_def)
        node.input[:] = [tensor.name for tensor in op.inputs]
        assert gpu_kernel(node) is not None, op.type
        on_host = set(in_host_memory(node, gpu_kernel(node)))
        read_on_host |= on_host & set(node.input)
        made_on_host |= on_host - set(node.input)
    makers = [graph.get_tensor_by_name(name).op for name in read_on_host - made_on_host]
    (lengths,) = (op for op in makers if op.type not in ("Const", "Placeholder"))
    assert lengths.inputs[0].op.type == "Sum"
