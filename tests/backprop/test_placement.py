"""Colocation breaks nothing. No test here allows soft placement, except in an oracle."""

import collections

import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.backprop import placements
from tests.backprop.checks import (
    assert_close,
    colocated,
    dense,
    run_from_fixed_weights,
    strict,
    without_rewrites,
)
from tests.backprop.placements import FIRST, SECOND, data
from tests.backprop.programs import Program
from tests.support import TF1, control_flow, needs_keras_2, weight

Outcome = collections.namedtuple("Outcome", "values sends devices")


def outcome(build, config=None):
    with tf.Graph().as_default():
        values, partitions = run_from_fixed_weights(dense(build()), config or strict())
    nodes = [node for partition in partitions for node in partition.node]
    sends = sum(node.op in ("_Send", "_HostSend") for node in nodes)
    return Outcome(values, sends, {node.name: node.device for node in nodes})


def on_one_device(build):
    """The oracle: stock gradients, with every device request overruled."""
    config = tf.ConfigProto(device_count={"CPU": 1}, allow_soft_placement=True)
    return outcome(build, config).values


def assert_cannot_be_placed(build):
    with pytest.raises(tf.errors.InvalidArgumentError, match="Cannot (colocate|assign a device)"):
        outcome(build)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model, version",
    [
        (placements.map_fn_inside_scan, 1),
        (placements.rnn_on_the_second_device, 1),
        (placements.device_wrapper_stack, 1),
        (placements.embedding_lookup_in_a_loop, 1),
        (placements.gather_away_from_its_table, 1),
        (placements.py_func_gradient, 1),
        (placements.loop_body_on_two_devices, 2),
        (placements.cond_in_a_loop_on_two_devices, 2),
        (placements.two_layer_device_wrapper_stack, 2),
        (placements.attention_decoder, 2),
    ],
)
def test_same_values_as_stock_with_no_more_sends(model, version):
    with control_flow(version):
        stock = outcome(lambda: tf.gradients(*model()))
        safe = outcome(lambda: tso.gradients(*model()))
    assert_close(safe.values, stock.values)
    assert safe.sends <= stock.sends


@pytest.mark.regression
def test_nested_loops_on_another_device():
    def build(gradients):
        loss, xs = placements.map_fn_inside_scan()
        with tf.device(FIRST):
            return gradients(loss, xs)

    with control_flow(1):
        assert_cannot_be_placed(lambda: build(tf.gradients))
        safe = outcome(lambda: build(tso.gradients))
        assert_close(safe.values, on_one_device(lambda: build(tf.gradients)))
    assert safe.sends == 2  # the result, and the zeros for an unused loop output


@pytest.mark.regression
@pytest.mark.parametrize(
    "model",
    [
        placements.loop_body_on_two_devices,
        placements.embedding_lookup_in_a_loop,
        placements.cond_in_a_loop_on_two_devices,
        placements.attention_decoder,
    ],
)
@pytest.mark.quick_cases(2)
def test_graphs_that_stock_colocation_breaks(model):
    with control_flow(1):
        assert_cannot_be_placed(lambda: colocated(*model()))
        safe = outcome(lambda: tso.gradients(*model()))
        assert_close(safe.values, on_one_device(lambda: tf.gradients(*model())))


@pytest.mark.skipif(not TF1, reason="later versions list no XLA_CPU device, or have the kernel")
def test_a_gradient_without_a_kernel_is_not_pinned():
    def build(gradients):
        w = weight("w", 2, 4, 4, 2)
        doubled = w * 2
        with tf.device("/device:XLA_CPU:0"):
            y = tf.pad(doubled, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT")
        return [y] + gradients(tf.reduce_sum(tf.square(y)), [w])

    assert_cannot_be_placed(lambda: build(colocated))
    safe, stock = outcome(lambda: build(tso.gradients)), outcome(lambda: build(tf.gradients))
    assert_close(safe.values, stock.values)
    assert "XLA_CPU" in safe.devices["MirrorPad"]
    assert safe.sends <= stock.sends


def test_a_py_func_gradient_stays_off_the_gpu_but_on_its_machine(graph):
    with tf.device("/job:worker/task:1"):
        loss, xs = placements.py_func_gradient("/device:GPU:1")
    tso.gradients(loss, xs)
    devices = {op.type: op.device for op in graph.get_operations() if "gradients" in op.name}
    assert devices["PyFunc"] == "/job:worker/task:1/device:CPU:0"
    assert devices["MatMul"] == "/job:worker/task:1/device:GPU:1"


@pytest.mark.parametrize(
    "model",
    [
        placements.loop_body_on_two_devices,
        pytest.param(placements.two_layer_device_wrapper_stack, marks=needs_keras_2),
    ],
)
def test_backward_products_run_where_their_forward_ones_do(model):
    with control_flow(1):
        devices = outcome(lambda: tso.gradients(*model()), without_rewrites()).devices
    pairs = [
        (device, devices[f"gradients/{name}_grad/MatMul_1"])
        for name, device in devices.items()
        if name.endswith("MatMul") and not name.startswith("gradients")
    ]
    assert any(forward.endswith(SECOND) for forward, _ in pairs)
    assert all(forward == backward for forward, backward in pairs)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_programs_run_and_no_forward_op_moves(seed):
    def build(gradients):
        program = Program(seed)
        with program.somewhere():
            return [program.loss] + gradients(program.loss, program.variables)

    with control_flow(1):
        forward = outcome(lambda: build(lambda *_: []), without_rewrites())
        safe = outcome(lambda: build(tso.gradients), without_rewrites())
        assert_close(safe.values, on_one_device(lambda: build(tf.gradients)))
    users = {name for name in forward.devices if "/_" not in f"/{name}"}  # not the runtime's ops
    assert {name: safe.devices[name] for name in users} == {n: forward.devices[n] for n in users}


def test_the_callers_device_scope_counts_only_without_colocation():
    x = data(3)
    with tf.device(SECOND):
        placed = tf.sin(x)
    unplaced = tf.sin(x)
    with tf.device(FIRST):
        assert tso.gradients(placed, x)[0].device == SECOND
        assert tso.gradients(unplaced, x)[0].op.colocation_groups() == [b"loc:@Sin_1"]
        assert tso.gradients(unplaced, x)[0].device == ""
        assert tso.gradients(placed, x, colocate_gradients_with_ops=False)[0].device == FIRST


def test_a_device_that_a_custom_gradient_chooses_is_kept():
    @tf.custom_gradient
    def double(x):
        def backward(dy):
            with tf.device(FIRST):
                return tf.multiply(dy, data(), name="chosen")

        return 2 * x, backward

    def build():
        with tf.device(SECOND):
            w = weight("w", 3)
            return tso.gradients(double(tf.identity(w)), [w])

    devices = outcome(build, without_rewrites()).devices
    (chosen,) = (device for name, device in devices.items() if name.endswith("chosen"))
    assert chosen.endswith(FIRST)
