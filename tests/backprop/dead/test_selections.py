"""Each kind of dead entry, and what must stay as it is."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.backprop.dead.oracle import INF, NAN, assert_cured, differences, quick_session, total
from tests.support import needs_tf2

GRID = np.array([[0.0, 2.0, 0.5], [-1.0, 0.0, 3.0]])
ON = np.array([[0.0, 1.0, 1.0], [0.0, 0.0, 1.0]])
ROWS = np.array([[0.0, 0.0, 0.0], [1.0, 2.0, 0.5]])
MATRIX = np.array([[0.3, 0.7], [0.2, 0.4], [0.9, 0.1]])
SECOND = np.array([False, True])
HOLES = np.array([[NAN, 1.0, 2.0], [0.5, NAN, INF]])
PADDED = np.array([[NAN, INF, 1.0], [1.0, 2.0, 0.5]])


def where(condition, x):
    return tf.where_v2(condition, x, tf.zeros([], x.dtype))


def attention(x):
    weights = tf.nn.softmax(x + np.array([[-INF] * 3, [0, -INF, 0]]))
    return tf.where(SECOND, tf.matmul(weights, MATRIX * x[0, 1]), tf.zeros([2, 2], x.dtype))


def entropy(x):
    logs = tf.nn.log_softmax(x + np.array([0, -INF, 0]))
    return where([True, False, True], tf.exp(logs) * logs)


def paths(x):
    """Sums of probabilities in logarithms, as in a CRF."""
    rows = tf.reduce_logsumexp(x + np.array([[-INF] * 3, [0, -INF, 0]]), 1)
    return tf.reduce_logsumexp(rows)


def distances(x):
    squares = tf.reduce_sum(tf.square(x), 1, keepdims=True)
    products = tf.reduce_sum(x[:, None] * x, 2)
    return tf.sqrt(tf.maximum(squares - 2 * products + tf.transpose(squares), 0))


def convolved(x):
    signal = np.array([1, 2, -1, 3, NAN, INF]).reshape(1, 1, 6, 1)
    return tf.sin(tf.nn.conv2d(signal, tf.reshape(x, [1, 3, 1, 2]), [1] * 4, "VALID"))[:, :, :2]


CASES = {
    "branch": (lambda x: tf.where(x > 0.1, tf.log(x), x), GRID),
    "else branch": (lambda x: tf.where(x < 0.1, x, tf.rsqrt(x) * x + tf.sin(x**1.5)), GRID),
    "rows": (lambda x: tf.where(SECOND, tf.log(x), x), ROWS),
    "counted": (lambda x: tf.log(x)[:, 2] / tf.cast(2 * tf.size(x) - 1, x.dtype), GRID),
    "overflow": (lambda x: where(x < 1, tf.exp(900 * (x - 1)) * x), GRID),
    "maximum": (lambda x: tf.maximum(tf.log(x * x), -3), GRID),
    "clip": (lambda x: tf.clip_by_value(1 / tf.square(x), 0.2, 3), GRID),
    "relu": (lambda x: tf.nn.relu(tf.log(x * x) + 0.5), GRID),
    "greatest": (lambda x: tf.reduce_max(tf.log(x * x), 1), GRID),
    "slice": (lambda x: tf.transpose(x**0.5)[2], GRID),
    "sliced root": (lambda x: tf.sqrt(x)[:, 2] + tf.log(x)[:, 2], GRID),
    "split": (lambda x: tf.split(x**0.5, [2, 1], 1)[1], GRID),
    "boolean mask": (lambda x: tf.boolean_mask(tf.log(x), ON > 0), GRID),
    "diagonal": (lambda x: tf.linalg.diag_part(1 / x[:, 1:]), GRID),
    "factor": (lambda x: tf.abs(x) ** 0.5 * ON, GRID),
    "matrix of zeros": (lambda x: tf.matmul(np.array([[0.0, 2.0]]), tf.abs(x) ** 0.5), ROWS),
    "sum, then rows": (lambda x: where(SECOND, tf.reduce_sum(tf.log(x), 1)), ROWS),
    "product, then rows": (lambda x: tf.matmul(x**0.5, MATRIX)[1], ROWS),
    "broadcast divisor": (lambda x: where(SECOND[:, None], x / x[:, :1]), ROWS),
    "moving exponent": (lambda x: where(x > 0.1, x ** x[0, 2]), GRID),
    "two readers": (lambda x: (lambda y: where(x > 1, y) + y * y * ON)(tf.abs(x) ** 0.5), GRID),
    "zero inside": (lambda x: tf.sqrt(ON * x * x[0, 1]), GRID),
    "relu inside": (lambda x: tf.nn.relu(x - 0.2) ** 0.5, GRID),
    "zero row inside": (lambda x: tf.sqrt(tf.matmul(ROWS, x)), MATRIX),
    "moved zeros inside": (lambda x: (tf.transpose(ON * x) * x[0, 1]) ** 0.5, GRID),
    "zero factor inside": (lambda x: tf.reduce_prod(ON * (x + 2), 1) ** 0.5, GRID),
    "masked weights inside": (lambda x: tf.nn.softmax(x + np.array([0, -INF, 0])) ** 0.5, GRID),
    "impossible paths": (paths, GRID),
    "expanded distance": (distances, GRID),
    "zeroth power": (lambda x: x[..., None] ** np.arange(3.0), GRID),
    "distance": (lambda x: tf.sqrt(tf.reduce_sum(tf.squared_difference(x[:, None], x), 2)), GRID),
    "cubic norm": (lambda x: tf.norm(x, 3, axis=1), ROWS),
    "moments": (lambda x: tf.sqrt(tf.nn.moments(x, [1])[1]), ROWS),
    "masked row": (attention, GRID),
    "entropy": (entropy, GRID),
    "missing labels": (lambda x: where(np.isfinite(HOLES), tf.squared_difference(x, HOLES)), GRID),
    "padded row": (lambda w: tf.tanh(tf.matmul(PADDED, w) * w[0] + w[1])[1], MATRIX),
    "padded einsum": (
        lambda w: tf.sigmoid(tf.einsum("bi,io->ob", tf.constant(PADDED), w))[:, 1],
        MATRIX,
    ),
    "padded signal": (convolved, MATRIX),
}


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_the_true_one(name):
    assert_cured(*CASES[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_with_unknown_sizes_and_grappler(name):
    assert_cured(*CASES[name], shape="rank", session=tf.Session)


@pytest.mark.parametrize("name", ["branch", "rows", "broadcast divisor", "sum, then rows"])
def test_with_an_unknown_rank(name):
    assert_cured(*CASES[name], shape="unknown")


@needs_tf2
def test_a_euclidean_norm_has_slope_zero_at_zero():
    assert_cured(lambda x: tf.math.reduce_euclidean_norm(x, 1), ROWS, stock_fails=False)


@pytest.mark.parametrize("exclusive, reverse", [(False, False), (True, True)])
def test_products_with_zeros_to_the_second_derivative(exclusive, reverse):
    def slope(x):
        y = total(tf.math.cumprod(x, 1, exclusive, reverse)) + total(tf.reduce_prod(x, 1))
        return tso.gradients(y, x)[0]

    at = [[2, 0, 3, 4], [0, 2, 0, 5], [3, 0, 0, 0]]
    assert_cured(lambda x: tf.math.cumprod(x, 1, exclusive, reverse), at, stock_fails=False)
    assert_cured(slope, at, stock_fails=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["branch", "else branch", "sliced root", "broadcast divisor", "missing labels", "padded row"],
)
def test_second_derivatives(name):
    function, at = CASES[name]
    assert_cured(lambda x: tso.gradients(total(function(x) ** 2), x)[0], at, stock_fails=False)


def test_a_factor_of_zero_keeps_its_mixed_derivative():
    x, weight = tf.constant([4.0, 0.0]), tf.placeholder(tf.float32, [2])
    (first,) = tso.gradients(weight * x**0.5, x)
    (mixed,) = tso.gradients(first[0], weight)
    with quick_session() as session:
        found = session.run([first, mixed], {weight: [0, 0]})
    np.testing.assert_array_equal(found, [[0, 0], [0.25, 0]])


def test_an_exact_fit_keeps_its_curvature():
    data, w = tf.placeholder(tf.float64, [2, 3]), tf.placeholder(tf.float64, [3, 2])
    errors = tf.matmul(data, w) - np.nan_to_num(ROWS) @ MATRIX
    (first,) = tso.gradients(where(SECOND[:, None], tf.square(errors)), w)
    (second,) = tso.gradients(total(first), w)
    with quick_session() as session:
        expected = differences(lambda at: session.run(total(first), {data: ROWS, w: at}), MATRIX)
        np.testing.assert_allclose(session.run(second, {data: PADDED, w: MATRIX}), expected, 1e-6)


@pytest.mark.parametrize("outer", [tf.sin, tf.identity])
def test_a_branch_stays_unselected_where_all_is_finite(outer):
    x, scale = tf.placeholder(tf.float64, [2]), tf.placeholder(tf.float64, [])
    y = tf.where(x > 1, outer(scale * tf.log(x)), tf.exp(x) / scale)
    with quick_session() as session:
        found = session.run([each.gradients(y, x) for each in (tso, tf)], {x: [0.5, 2], scale: 3})
    np.testing.assert_array_equal(*found)


def test_zeros_of_grad_ys_are_a_mask():
    x = tf.constant([0.0, 4.0])
    with quick_session() as session:
        found = session.run(tso.gradients(x**0.5, x, tf.constant([0.0, 2.0]))[0])
    np.testing.assert_array_equal(found, [0, 0.5])


NOT_FINITE = {
    "a zero by chance": lambda x: where(x >= 0, (x**0.5) ** 2),
    "the same behind a product": lambda x: tf.matmul((x**0.5)[None] ** 2, MATRIX[:2])[0],
    "a pole that is undone": lambda x: where(x >= 0, tf.exp(tf.log(x))),
    "a moving factor": lambda x: where(x >= 0, x**0.5 * x**0.5),
    "a true pole": lambda x: where(x >= 0, tf.sqrt(x)),
    "an infinite result": lambda x: tf.log(x * [0.0, 1.0]),
    "a root that is too deep": lambda x: tf.square(x) ** 0.25,
    "a live NaN": lambda x: where(x >= 0, tf.square(x - [NAN, 1])),
}


@pytest.mark.parametrize("name", NOT_FINITE)
def test_nothing_is_invented(name):
    x = tf.placeholder(tf.float64, [2])
    (found,) = tso.gradients(NOT_FINITE[name](x), x)
    with quick_session() as session:
        assert not np.isfinite(session.run(found, {x: [0, 1]})[0])


def perceptron(x):
    hidden = tf.nn.relu(tf.matmul(x[:, 0], tf.get_variable("v", [4, 4])))
    logits = tf.matmul(tf.nn.dropout(hidden, rate=0.5), tf.get_variable("w", [4, 3]))
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels=[0, 1], logits=logits)


def transformer(x):
    w = tf.get_variable("w", [4, 4])
    mean, variance = tf.nn.moments(x, [2], keep_dims=True)
    h = tf.tensordot((x - mean) * tf.rsqrt(variance + 1e-6), w, 1)
    scores = tf.matmul(h, h, transpose_b=True) / tf.sqrt(4.0)
    weights = tf.nn.softmax(tf.where_v2(np.tri(3) > 0, scores, -1e9))
    h = h + tf.matmul(weights, h)
    return h * tf.tanh(h + 0.04 * h**3)


def last_state(x):
    w = tf.get_variable("w", [4, 4])
    return tf.scan(lambda h, x: tf.tanh(tf.matmul(h + x, w)), tf.transpose(x, [1, 0, 2]))[-1]


def gated(x):
    z = tf.matmul(x[:, 0], tf.get_variable("w", [4, 4]))
    return tf.sigmoid(z[:, :2]) * tf.tanh(z[:, 2:])


@pytest.mark.parametrize("model", [perceptron, transformer, last_state, gated])
def test_an_ordinary_model_gains_no_op(model):
    def count(library):
        with tf.Graph().as_default() as graph:
            y = tf.reduce_mean(model(tf.placeholder(tf.float32, [None, 3, 4])))
            library.gradients(y, tf.trainable_variables())
        return sum(op.type not in ("AddN", "Const") for op in graph.get_operations())

    assert count(tso) == count(tf)
