"""What counts as an example, and the remedy that each finding gives."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.support import run, weight
from tfsafeops._analysis.findings import Kind
from tfsafeops._graph.solver import leaves, reachable, solve
from tfsafeops._privacy.sums import prove


def kinds(loss, w):
    return {each.kind for each in prove(loss, [w]).findings}


def test_the_tokens_of_a_ragged_or_sparse_batch_are_not_its_examples():
    table = weight("table", 6, use_resource=True)
    ragged = tf.ragged.placeholder(tf.int32, 1, [])
    sparse = tf.sparse.placeholder(tf.int32, name="words")
    parsed = tf.io.parse_example(
        tf.placeholder(tf.string, [None]), {"w": tf.VarLenFeature("int64")}
    )
    for ids in (ragged.flat_values, sparse.values, parsed["w"].values):
        assert kinds(tf.gather(table, ids), table) == {Kind.NOT_EXAMPLES}
    with tf.name_scope("critic"):
        assert not kinds(tf.gather(table, tf.placeholder(tf.int32, [None], "values")), table)

    @tf.function(autograph=False)
    def step(weights, words, labels):
        assert not kinds(tf.gather(table, labels) * weights, table)
        assert kinds(tf.gather(table, words.flat_values), table) == {Kind.NOT_EXAMPLES}

    step(tf.ones([2]), tf.ragged.constant([[1, 2], [3]]), tf.constant([0, 1]))


def test_groups_of_rows_are_examples_only_if_an_input_has_a_row_for_each():
    x, ids, w = tf.placeholder(tf.float32, [None, 2]), tf.placeholder(tf.int32, [None]), weight("w")
    labels = tf.placeholder(tf.float32, [None])
    by_ids = tf.unsorted_segment_mean(x[:, 0] * w, ids, tf.size(labels))
    in_pairs = tf.reduce_sum(tf.reshape(x * w, [-1, 4]), 1)
    assert kinds(tf.unsorted_segment_mean(x[:, 0] * w, ids, 2), w) == {Kind.NOT_EXAMPLES}
    assert kinds(in_pairs, w) == {Kind.NOT_EXAMPLES}
    assert not kinds(by_ids * labels, w) and not kinds(in_pairs * labels, w)


@pytest.mark.parametrize(
    "count",
    [
        lambda ids, size: tf.bincount(ids, minlength=size, maxlength=size),
        lambda ids, size: tf.unsorted_segment_sum(tf.ones_like(ids), ids, size),
        lambda ids, size: tf.scatter_nd(ids[:, None], tf.ones_like(ids), [size]),
    ],
)
def test_a_count_of_labels_over_the_batch_is_mixing(count):
    x, labels, w = tf.placeholder(tf.float32, [None]), tf.placeholder(tf.int32, [None]), weight("w")
    with pytest.raises(tso.ExamplesMixError):
        tso.clipped_gradient_sum(x * w * tf.to_float(count(labels, tf.size(x))), w, 1.0)


@pytest.mark.parametrize("rows", [None, 5])
def test_one_loss_over_several_rows_is_not_one_example(rows):
    x, w = tf.placeholder(tf.float32, [rows, 2]), weight("w", 2)
    losses = tf.reduce_sum(x * w, 1)
    with pytest.raises(tso.InvalidArgumentError, match="per_example_losses"):
        tso.per_example_gradient_norms(tf.reduce_mean(losses, keepdims=True), w)
    first = tf.reshape(losses[0], [1])
    assert tso.per_example_gradient_norms(first, w).shape == [1]
    with pytest.raises(tso.ExamplesMixError, match="several examples"):
        tso.clipped_gradient_sum(first, w, 1.0)
    one = tf.placeholder(tf.float32, [1, 2])
    assert not kinds(tf.reduce_mean(one * w), w)


def test_images_of_one_channel_are_not_one_example():
    images, w = tf.placeholder(tf.float32, [None, 1, 4, 4]), weight("w")
    with pytest.raises(tso.ExamplesMixError, match="several examples"):
        tso.clipped_gradient_sum(tf.reduce_mean(images * w)[None], w, 1.0)
    steps = tf.placeholder(tf.float32, [None, 1, 4])
    assert tso.explain(tf.reduce_mean(steps * w, [0, 2]), w).clipping == "accepted"


@pytest.mark.parametrize("shape", [None, [None]])
def test_a_rate_without_a_size_beside_one_example_is_not_a_batch(shape):
    x, rate, w = tf.placeholder(tf.float32, [1, 2]), tf.placeholder(tf.float32, shape), weight("w")
    dropped = x / (1 - rate)
    dropped.set_shape(x.shape)  # as dropout does
    for scaled in (x * tf.reshape(rate, []) * 4, dropped):
        rows = tso.per_example_gradients(scaled * w, w)
        np.testing.assert_allclose(run(rows, {x: [[1, 2]], rate: [0.5]}), [[6]])
        assert tso.explain(scaled * w, w).clipping == "accepted"
    for several in (tf.reduce_mean(rate), tf.reduce_mean(tf.reshape(rate, [5, 2]) * x)):
        with pytest.raises(tso.InvalidArgumentError, match="several examples"):
            tso.per_example_gradients(x * w * several, w)


def test_each_message_gives_the_remedy_of_its_own_finding():
    x, w = tf.placeholder(tf.float32, [None, 2]), weight("w", 2)
    mean, variance = tf.nn.moments(x, 0)
    losses = {
        "layer or group norm": (x - mean) / variance * w,
        "from each example alone": (x - tf.reduce_max(x, 0)) * w,
        "set_shape": tf.reduce_sum(tf.placeholder(tf.float32), tf.placeholder(tf.int32, []))
        * x
        * w,
        "If it keeps the examples apart": tf.reshape(tf.py_func(lambda a: a, [x], x.dtype), [-1, 2])
        * w,
        "divide the clipped sum": x * w / tf.to_float(tf.size(x)),
    }
    for remedy, each in losses.items():
        message = str(prove(tf.reshape(tf.reduce_sum(each, -1), [-1]), [w]).error())
        assert [other for other in losses if other in message] == [remedy]


def test_explain_adds_no_op_for_weights_inside_a_call():
    w = weight("w", 2, 1, use_resource=True)

    @tf.function(autograph=False)
    def step(x):
        ys = tf.function(lambda h: h @ w, autograph=False)(x)
        before = len(ys.graph.get_operations())
        assert tso.explain(ys, w)[0].method == "one_pass"
        assert len(ys.graph.get_operations()) == before

    step(tf.placeholder(tf.float32, [None, 2]))


@pytest.mark.parametrize("seed", range(5))
def test_the_solver_agrees_with_powers_of_a_matrix(seed):
    edges = np.random.RandomState(seed).rand(12, 12) < 0.12
    within = [np.linalg.matrix_power(edges + np.eye(12), k)[0] > 0 for k in range(12)]
    distances = {0: 0}

    def neighbours(vertex):
        return np.flatnonzero(edges[vertex]).tolist()

    def relax(vertex):
        nearer = [n for n in neighbours(vertex) if distances[vertex] + 1 < distances.get(n, 99)]
        distances.update(dict.fromkeys(nearer, distances[vertex] + 1))
        return nearer

    solve([0], relax, priority=lambda vertex: -vertex)
    assert distances == {v: int(np.argmax(within, 0)[v]) for v in np.flatnonzero(within[-1])}
    assert set(reachable([0], neighbours)) == set(distances)
    assert set(leaves([0], neighbours)) == {v for v in distances if not edges[v].any()}
