"""Second derivatives through v1 loops, against finite differences and unrolled twins."""

import random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.support import control_flow, needs_keras_2, run, session

STEPS = np.random.RandomState(0).normal(size=(4, 2, 3))
AT, DIRECTION = np.random.RandomState(1).normal(size=(2, 3, 3)) / 2


@pytest.fixture(autouse=True)
def v1_control_flow():
    with control_flow(1):
        yield


def repeat(step, h, times=3, **options):
    times = tf.convert_to_tensor(times)
    body = lambda i, h: (i + 1, step(i, h))  # noqa: E731
    return tf.while_loop(lambda i, _: i < times, body, [0, h], **options)[1]


def unsized(array):
    return tf.placeholder_with_default(array, [None] * (array.ndim - 1) + [array.shape[-1]])


def either(i, h, w):
    return tf.cond(tf.equal(i % 2, 0), lambda: tf.tanh(h @ w), lambda: h * tf.sin(h))


def loop_in_cond_in_loop(w):
    def step(i, h):
        inner = lambda: repeat(lambda j, g: either(j, g, w), h, i)  # noqa: E731
        return tf.cond(tf.not_equal(i, 1), inner, lambda: either(i, h, w))

    return repeat(step, unsized(STEPS[0]), 4)


def loop_in_a_cond(w, taken):
    loop = lambda: repeat(lambda _, h: tf.tanh(h @ w), w)  # noqa: E731
    return tf.cond(tf.placeholder_with_default(taken, []), loop, lambda: w @ w)


def dynamic_rnn(w):
    class Cell(tf.nn.rnn_cell.RNNCell):
        state_size = output_size = 3

        def call(self, x, h):
            return (tf.tanh((x + h) @ w),) * 2

    inputs = unsized(STEPS) @ w
    return tf.nn.dynamic_rnn(Cell(), inputs, [2, 0, 1, 2], dtype=tf.float64)[0]


def cross_entropy(logits):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels=[2, 0], logits=logits)


def gradient_in_a_map(w):
    """As MAML over tasks is written: the first derivative is taken inside a loop."""

    def task(x):
        def model(w):
            return either(tf.to_int32(x[0, 0] > 0), repeat(lambda i, h: either(i, h, w), x), w)

        own = tf.identity(w)
        return model(w - 0.1 * tso.gradients(model(own) ** 2, own)[0])

    return tf.map_fn(task, STEPS)


MODELS = {
    "while_loop": lambda w: repeat(lambda _, h: tf.tanh(h @ w), w),
    "no_steps": lambda w: repeat(lambda _, h: tf.tanh(h @ w), w, 0),
    "scan": lambda w: tf.scan(lambda h, x: tf.tanh(h @ w + x), unsized(STEPS) @ w),
    "map_in_scan": lambda w: tf.scan(
        lambda h, x: tf.map_fn(lambda row: tf.sin(row * w[0]), h @ w + x), STEPS, w[:2]
    ),
    "lookup": lambda w: repeat(lambda i, h: tf.sin(h * tf.gather(w, [i, 0])), w[:2]),
    "cross_entropy": lambda w: cross_entropy(
        repeat(lambda _, h: tf.tanh(h @ w) * cross_entropy(h)[:, None], w[:2])
    ),
    "cond": lambda w: repeat(lambda i, h: either(i, h, w), w),
    "loop_in_cond_in_loop": pytest.param(loop_in_cond_in_loop, marks=pytest.mark.slow),
    "loop_in_taken_cond": lambda w: loop_in_a_cond(w, True),
    "loop_in_other_branch": lambda w: loop_in_a_cond(w, False),
    "dynamic_rnn": pytest.param(dynamic_rnn, marks=needs_keras_2),
}


def dense_gradient(ys, w, *weights):
    return tf.convert_to_tensor(tso.gradients(ys, w, *weights)[0])


def check_slope(ys, w):
    """Compare the gradient of `sum(ys)` with a difference quotient along one direction."""
    total, gradient = tf.reduce_sum(ys), dense_gradient(ys, w)
    with session() as opened:
        ahead, behind = (opened.run(total, {w: AT + step * DIRECTION}) for step in (1e-6, -1e-6))
        found = np.sum(opened.run(gradient, {w: AT}) * DIRECTION)
    assert abs(found) > 1e-4
    np.testing.assert_allclose(found, (ahead - behind) / 2e-6, rtol=1e-5)


@pytest.fixture
def w():
    return tf.placeholder(tf.float64, [3, 3])


@pytest.mark.parametrize("model", MODELS.values(), ids=list(MODELS))
@pytest.mark.quick_cases(1)
def test_a_gradient_penalty(w, model):
    check_slope(dense_gradient(model(w) ** 2, w) ** 2, w)


@pytest.mark.regression
def test_stock_refuses_what_tso_differentiates(w):
    x = tf.zeros_like(STEPS[0, 0])
    first = dense_gradient(tf.map_fn(lambda row: tf.sin(row + x), w), x)
    check_slope(first, w)
    with pytest.raises(TypeError, match="Second-order"):
        tf.gradients(first, w)


@pytest.mark.slow
def test_a_gradient_that_was_taken_in_a_loop(w):
    check_slope(gradient_in_a_map(w) ** 2, w)


@pytest.mark.slow
def test_two_steps_of_maml(w):
    fast = w
    for _ in range(2):
        fast = fast - 0.1 * dense_gradient(MODELS["scan"](fast) ** 2, fast)
    check_slope(MODELS["scan"](fast), w)


@pytest.mark.slow
def test_a_third_derivative(w):
    check_slope(dense_gradient(dense_gradient(MODELS["cond"](w), w) ** 2, w) ** 2, w)


@pytest.mark.slow
def test_several_second_derivatives_of_one_gradient(w):
    x = tf.constant(STEPS[0])
    first = dense_gradient(repeat(lambda i, h: either(i, h, w) + tf.sin(x), x), w)
    with session() as opened:
        before = opened.run(first, {w: AT})
        by_x = dense_gradient(first**2, x)
        by_w = dense_gradient(first**2, w)
        found = opened.run([first, by_x, by_w], {w: AT})
    unrolled = x
    for i in range(3):
        unrolled = (unrolled * tf.sin(unrolled) if i % 2 else tf.tanh(unrolled @ w)) + tf.sin(x)
    expected = run(tf.gradients(tf.gradients(unrolled, w)[0] ** 2, [x, w]), {w: AT})
    for each, wanted in zip(found, [before, *expected]):
        np.testing.assert_allclose(each, wanted, rtol=1e-9)


def test_dropout_keeps_its_mask(w):
    def step(state, x):
        mask = tf.nn.dropout(tf.ones_like(x), rate=0.5)
        return tf.tanh((state[0] * mask + x) @ w), mask

    states, masks = tf.scan(step, STEPS, (w[:2], STEPS[0]))
    h = w[:2]
    for at, x in enumerate(STEPS):
        h = tf.tanh((h * 2 * tf.to_double(masks[at] > 0) + x) @ w)
    found = dense_gradient(dense_gradient(states[-1], w), w, DIRECTION)
    expected = tf.gradients(tf.gradients(h, w), w, DIRECTION)[0]
    np.testing.assert_allclose(*run([found, expected], {w: AT}), rtol=1e-9)


def test_a_first_derivative_adds_nothing_to_earlier_loops(graph, w):
    fast = w - dense_gradient(MODELS["scan"](w), w)
    dense_gradient(MODELS["scan"](fast), fast)
    dense_gradient(MODELS["scan"](w - tf.stop_gradient(fast)), w)
    assert not [op for op in graph.get_operations() if "stack_links" in op.name]


@pytest.mark.parametrize("name", ["while_loop", "cond"])
@pytest.mark.slow
def test_per_example_gradients_of_a_penalty(w, name):
    penalties = tf.reduce_sum(dense_gradient(MODELS[name](w) ** 2, w) ** 2, 1)
    (found,) = tso.per_example_gradients(penalties, w, method="loop")
    rows = [dense_gradient(penalties[index], w) for index in (0, 2)]
    found, rows = run([found, rows], {w: AT})
    np.testing.assert_allclose(found[::2], rows, rtol=1e-9)


def test_an_imported_gradient_is_refused(w):
    first = dense_gradient(MODELS["while_loop"](w), w)
    exported = tf.train.export_meta_graph()
    with tf.Graph().as_default() as other, pytest.raises(tso.UnsupportedGraphError, match="import"):
        tf.train.import_meta_graph(exported)
        tso.gradients(*map(other.get_tensor_by_name, [first.name, w.name]))


def random_step(choose, depth, w):
    """Return a function of a count and a state, made of loops, conds and plain ops."""
    kind = choose(["loop", "map", "cond", "chain"] if depth else ["product", "gate", "same"])
    a, b = (random_step(choose, depth - 1, w) if depth else None for _ in range(2))
    overlap, divisor = choose([1, 10]), choose([2, 3])
    return {
        "product": lambda i, h: tf.tanh(h @ w),
        "gate": lambda i, h: h * tf.cos(h + w[0]),
        "same": lambda i, h: h,
        "chain": lambda i, h: a(i, h) + b(i + 1, h) / 2,
        "loop": lambda i, h: repeat(a, h, i % 3 + 1, parallel_iterations=overlap),
        "map": lambda i, h: tf.reshape(tf.map_fn(lambda row: a(i, row[None]), h), tf.shape(h)),
        "cross_entropy": lambda w: cross_entropy(
            repeat(lambda _, h: tf.tanh(h @ w) * cross_entropy(h)[:, None], w[:2])
        ),
        "cond": lambda i, h: tf.cond(i % divisor > 0, lambda: a(i, h), lambda: b(i, h)),
    }[kind]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 3])
def test_random_nests_of_loops_and_conds(w, seed):
    step = random_step(random.Random(seed).choice, 2, w)
    check_slope(dense_gradient(repeat(step, unsized(STEPS[0]) @ w) ** 2, w) ** 2, w)
