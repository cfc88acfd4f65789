"""Gradients at the ends of float32's range, and beyond them."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, definition
from tests.support import session
from tfsafeops._forms import chunks
from tfsafeops._tf import devices

BATCH = 5


def _matmul(d, x):
    return x[:, 0] @ d.weight(12, 12)


def _sequence(d, x):
    return tf.tensordot(x, d.weight(12, 12), 1) + d.weight(12)


def _any_length(d, x):
    return _sequence(d, tf.placeholder_with_default(x, [None, None, 12]))


def _convolution(d, x):
    return tf.nn.conv1d(x, d.weight(2, 12, 12), 1, "SAME")


def _heads(d, x):
    return tf.matmul(x[:, :, None], d.weight(2, 12, 3))


def _normalised(d, x):
    return x[:, 0] @ tf.nn.softmax(d.weight(12, 12)) + _matmul(d, x)


def _tied_embedding(d, x):
    table = d.weight(12, 12)
    return tf.gather(table, d.ids(12, 2)) * x + tf.tensordot(x, table, [[2], [1]])


def _one_number(d, x):
    return x * tf.reduce_sum(d.weight(3) * 1e-3) + _sequence(d, x)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


OTHERS = [_any_length, _convolution, _heads, _normalised, _tied_embedding, _one_number]
CASES = [
    (_matmul, "one_pass", False),
    (_sequence, "one_pass", True),
    (_sequence, "loop", False),
    slow(_sequence, "one_pass", False),
    slow(_matmul, "one_pass", True),
    *(slow(model, "one_pass", gpu) for model in OTHERS for gpu in (False, True)),
]


def _assert_close(found, expected):
    np.testing.assert_allclose(found, expected, 0, 1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("model, method, gpu", CASES)
def test_scales_and_examples_that_are_not_finite(model, method, gpu, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 10 if gpu else 640)
    monkeypatch.setattr(devices, "has_gpu", lambda: gpu)
    data = Data(BATCH, dtype=tf.float32)
    x, scale, bound = data.floats(2, 12), data.floats(), tf.placeholder(tf.float32, [])
    outputs = model(data, x)
    signs = data.random.randn(*outputs.shape.as_list()[-1:])
    ys = tf.reduce_sum(outputs * signs, list(range(1, outputs.shape.ndims))) * scale
    xs, example = tf.trainable_variables(), tf.placeholder(tf.int32, [])
    row = definition(ys, xs, example)
    fetches = [
        tso.per_example_gradient_norms(ys, xs, method=method),
        tso.clipped_gradient_sum(ys, xs, bound, method=method),
        tso.squared_gradient_sum(ys, xs, method=method),
    ]

    def fed(input_scale, loss_scale):
        inputs = data.feed[x] * np.reshape(input_scale, [-1, 1, 1])
        return {**data.feed, x: inputs, scale: data.feed[scale] * loss_scale}

    with session() as opened:

        def expected(feed):
            rows = [opened.run(row, {**feed, example: i}) for i in range(BATCH)]
            stacks = list(map(np.float64, zip(*rows)))
            return stacks, np.sqrt(sum(np.square(s).reshape(BATCH, -1).sum(1) for s in stacks))

        mixed = np.array([1e20, 1, 1e-24, 1, 1e20])
        for scales in [
            (1e20, 1e-20),
            (1e-25, 1e27),
            (1e10, 1e25),
            (1e-15, 1e-15),
            (mixed, 1 / mixed),
        ]:
            feed = fed(*scales)
            stacks, norms = expected(feed)
            for limit in (np.median(norms), min(1e-4, np.median(norms))):
                found = opened.run(fetches, {**feed, bound: limit})
                np.testing.assert_allclose(found[0], norms, 1e-4)
                weights = limit / np.maximum(norms, limit)
                flat = [np.tensordot(weights, stack, 1).ravel() for stack in stacks]
                _assert_close(np.concatenate([f.ravel() for f in found[1]]), np.concatenate(flat))
            for squares, stack in zip(found[2], stacks):
                if 1e-10 < np.abs(stack).max() < 1e10:
                    _assert_close(squares, np.square(stack).sum(0))

        stacks, norms = expected(fed(1, 1))
        weights = np.minimum(1 / norms, 1) * [1, 1, 1, 0, 1]
        for bad in (np.nan, np.inf):
            spoilt = np.array([1, 1, 1, bad, 1])
            for feed in (fed(spoilt, 1), fed(1, spoilt)):
                for found, stack in zip(opened.run(fetches[1], {**feed, bound: 1}), stacks):
                    _assert_close(found, np.tensordot(weights, stack, 1))


@pytest.mark.parametrize("steps, gpu", [(1, False), slow(1, True), slow(2, False)])
def test_squares_where_weight_decay_cancels_the_data_term(steps, gpu, monkeypatch):
    monkeypatch.setattr(devices, "has_gpu", lambda: gpu)
    kernel = tf.Variable(np.full([4, 1], 300, np.float32))
    inputs = np.float32(300 + 0.01 * np.random.randn(3, steps, 4)) / steps
    ys = tf.nn.l2_loss(kernel) - tf.reduce_sum(tf.tensordot(inputs, kernel, 1), [1, 2])
    exact = np.square(300 - np.float64(inputs).sum(1))
    fetches = tso.squared_gradient_sum(ys, kernel)[0], tso.per_example_gradient_norms(ys, kernel)
    with session() as opened:
        squares, norms = opened.run(fetches)
    np.testing.assert_allclose(squares[:, 0], exact.sum(0), 0.01)
    np.testing.assert_allclose(norms, np.sqrt(exact.sum(1)), 0.01)


def test_no_branch_makes_the_host_wait_for_a_gpu(graph, monkeypatch):
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    data = Data(dtype=tf.float32)
    ys, xs = _sequence(data, data.floats(2, 12)), tf.trainable_variables()
    tso.clipped_gradient_sum(ys, xs, 1.0)
    tso.per_example_gradient_norms(ys, xs)
    assert not {"Switch", "If", "StatelessIf"} & {op.type for op in graph.get_operations()}
