"""Sparse, sampled and ragged models take one pass, and their near misses are refused."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example import kinds
from tests.per_example.checker import Data, check, per_example, quick_only
from tests.per_example.kinds import CONTRIB, KINDS, lengths_of, sparse_floats, sparse_ids
from tests.per_example.models import dense
from tests.support import KERAS_3, needs_contrib, run

QUICK = ["sampled_softmax", "bag_with_empty_rows", "real_tokens_put_back"]
REDUCED = {
    "tied_sampled_softmax_over_tokens",
    "partitioned_nce",
    "partitioned_bag",
    "factorisation_machine",
    "bags_of_sentences_in_one_table",
    "deep_sets",
    "routed_experts",
}
# What they are warned of, and rightly so.
DOUBTED = {
    "crf_of_unknown_length": "padded length",
    "ids_of_unknown_rank": "rank is unknown",
    "sequence_columns": "lets every example read all",  # of the sparse tensor's shape
}


def data(**options):
    return Data(dtype=tf.float32, **options)


def clip(ys):
    return tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0, method="one_pass")


@pytest.mark.parametrize(
    "name",
    [
        *quick_only(QUICK, KINDS),
        *(pytest.param(name, marks=[needs_contrib, pytest.mark.slow]) for name in CONTRIB),
    ],
)
@pytest.mark.quick_cases(1)
def test_a_model_takes_one_pass_and_is_proved_private(name):
    if KERAS_3 and name.endswith("columns"):
        pytest.skip("TensorFlow's input_layer needs Keras 2")
    d = data()
    ys = {**KINDS, **CONTRIB}[name](d)
    doubts = check(ys, d, reductions=name in REDUCED)
    assert DOUBTED[name] in doubts if name in DOUBTED else not doubts


def _items(d, count=7):
    return tf.tanh(dense(d, d.fed(np.float32(d.random.randn(count, 3)), [None, 3]), 3))


def _owners(d):
    return d.fed(np.int32([0, 0, 1, 1, 1, 2, 2]), [None])


def _hidden(d):
    return tf.tanh(dense(d, d.floats(3), 3))


def class_centres(d):
    hidden, labels = _hidden(d), d.ids(2)
    return hidden * tf.gather(tf.unsorted_segment_mean(hidden, labels, 2), labels)


def examples_regrouped(d):
    hidden = _hidden(d)
    return tf.unsorted_segment_sum(hidden, d.ids(3), tf.shape(hidden)[0])


def examples_regrouped_by_constants(d):
    return tf.unsorted_segment_sum(_hidden(d), [1, 0, 0], 3)


def graph_across_the_batch(d):
    links = sparse_floats(d)
    return tf.sparse.sparse_dense_matmul(
        tf.SparseTensor(links.indices, links.values, [3, 3]), _hidden(d)
    )


def items_for_the_next_example(d):
    return tf.unsorted_segment_sum(_items(d), (_owners(d) + 1) % 3, 3) * d.floats(3)


def softmax_over_all_items(d):
    return tf.segment_sum(tf.nn.softmax(_items(d), axis=0), _owners(d))


def items_in_reverse(d):
    return tf.segment_sum(_items(d)[::-1], _owners(d))


def ids_counted_over_the_batch(d):
    ids = sparse_ids(d)
    _, places, counts = tf.unique_with_counts(ids.values)
    weights = tf.SparseTensor(ids.indices, tf.to_float(tf.gather(counts, places)), ids.dense_shape)
    return tf.nn.embedding_lookup_sparse(d.weight(7, 3), ids, weights, combiner="sum")


def rows_by_order_of_arrival(d):
    return tf.gather(d.weight(3, 3), tf.unique(d.ids(7))[1])


def distinct_rows_normalised_together(d):
    distinct, places = tf.unique(d.ids(7))
    return tf.gather(tf.nn.softmax(tf.gather(d.weight(7, 3), distinct), axis=0), places)


def sums_over_equal_ids(d):
    distinct, places = tf.unique(d.ids(7))
    return tf.gather(tf.unsorted_segment_sum(_hidden(d), places, tf.size(distinct)), places)


def distinct_labels_as_negatives(d):
    rows = tf.gather(d.weight(7, 3), tf.unique(d.ids(7))[0])
    return tf.reduce_logsumexp(tf.matmul(_hidden(d), rows, transpose_b=True), 1)


def _sampled_from(d, draw):
    labels = tf.to_int64(d.ids(7, 1))
    return tf.nn.nce_loss(d.weight(7, 3), d.weight(7), labels, _hidden(d), 3, 7, 1, draw(labels))


def sampler_that_learns(d):
    return _sampled_from(d, lambda y: tf.nn.learned_unigram_candidate_sampler(y, 1, 3, True, 7))


def labels_as_samples(d):
    return _sampled_from(d, lambda y: (y[:, 0], tf.ones_like(y, tf.float32), tf.ones([3])))


def tokens_above_the_batch_mean(d):
    hidden = dense(d, d.floats(4, 2), 1)[..., 0]
    mask = hidden > tf.reduce_mean(hidden)
    return tf.unsorted_segment_sum(hidden[mask], tf.where(mask)[:, 0], tf.shape(hidden)[0])


def tokens_divided_by_their_total(d):
    hidden, mask = dense(d, d.floats(4, 2), 1)[..., 0], tf.sequence_mask(lengths_of(d), 4)
    chosen = hidden[mask] / tf.to_float(tf.size(hidden[mask]))
    return tf.unsorted_segment_sum(chosen, tf.where(mask)[:, 0], tf.shape(hidden)[0])


def tokens_summed_by_step(d):
    hidden, mask = dense(d, d.floats(3, 2), 1)[..., 0], tf.sequence_mask(lengths_of(d), 3)
    return tf.unsorted_segment_sum(hidden[mask], tf.where(mask)[:, 1], 3) * hidden[:, 0]


def ctc_of_the_next_example(d):
    labels = tf.roll(d.ids(3, 2), 1, 0)
    places = tf.where(labels >= 0)
    labels = tf.SparseTensor(
        places, tf.gather_nd(labels, places), tf.shape(labels, out_type=tf.int64)
    )
    return tf.nn.ctc_loss(labels, *kinds.speech(d))


def _routed(d, places, expert):
    hidden, experts = _hidden(d), d.fed(np.int32([1, 0, 1]), [None])
    places = tf.dynamic_partition(places(tf.range(tf.shape(hidden)[0])), experts, 2)
    return tf.dynamic_stitch(places, list(map(expert, tf.dynamic_partition(hidden, experts, 2))))


def experts_that_normalise_their_share(d):
    return _routed(d, lambda places: places, lambda part: tf.nn.softmax(part, axis=0))


def examples_stitched_in_reverse(d):
    return _routed(d, lambda places: places[::-1], tf.sin)


def items_of_the_first_rows(d):
    items = tf.sparse.slice(sparse_floats(d), [0, 0], [2, 9])
    return _hidden(d) * tf.unsorted_segment_sum(items.values, items.indices[:, 0], 3)[:, None]


def slopes_of_a_pool_across_the_batch(d):
    x, window = d.floats(2, 2, 1), {"ksize": [2, 1, 1, 1], "strides": [1] * 4, "padding": "SAME"}
    slopes = tf.raw_ops.AvgPoolGrad(orig_input_shape=tf.shape(x), grad=x, **window)
    return slopes * d.weight(1)


def penalty_through_batch_norm(d):
    x = d.floats(3)
    hidden = dense(d, x, 3)
    return tf.square(tf.gradients(tf.tanh(hidden - tf.reduce_mean(hidden, 0)), x)[0])


def penalty_of_a_shared_input(d):
    shift = tf.zeros([1, 3])
    return _hidden(d) * tf.gradients(tf.tanh(_hidden(d) + shift), shift)[0]


MIXING = [
    class_centres,
    examples_regrouped,
    examples_regrouped_by_constants,
    graph_across_the_batch,
    items_for_the_next_example,
    softmax_over_all_items,
    items_in_reverse,
    ids_counted_over_the_batch,
    rows_by_order_of_arrival,
    distinct_rows_normalised_together,
    sums_over_equal_ids,
    distinct_labels_as_negatives,
    sampler_that_learns,
    labels_as_samples,
    tokens_above_the_batch_mean,
    tokens_divided_by_their_total,
    tokens_summed_by_step,
    ctc_of_the_next_example,
    experts_that_normalise_their_share,
    examples_stitched_in_reverse,
    items_of_the_first_rows,
    penalty_through_batch_norm,
    penalty_of_a_shared_input,
]


@pytest.mark.parametrize("model", [*MIXING, slopes_of_a_pool_across_the_batch])
def test_a_near_miss_is_refused(model):
    with pytest.raises(tso.ExamplesMixError):
        clip(model(data()))


@pytest.mark.slow
@pytest.mark.parametrize("model", MIXING)
def test_a_near_miss_still_has_exact_rows(model):
    d = data()
    check(per_example(model(d)), d, method="auto", reductions=False, mixes=True)


def _owner_as_a_feature(d):
    owners = _owners(d)
    return tf.segment_sum(_items(d) * tf.to_float(owners)[:, None], owners)


def _row_of_a_token_as_a_feature(d):
    hidden, mask = dense(d, d.floats(4, 2), 1)[..., 0], tf.sequence_mask(lengths_of(d), 4)
    chosen = hidden[mask] * tf.to_float(tf.where(mask)[:, 0])
    return tf.unsorted_segment_sum(chosen, tf.where(mask)[:, 0], tf.shape(hidden)[0])


def _a_table_by_owner(d):
    owners = _owners(d)
    return tf.segment_sum(_items(d) * tf.gather(np.float32([[1], [-1], [2]]), owners), owners)


def _owners_summed(d):
    owners = _owners(d)
    return tf.segment_sum(_items(d), owners) * tf.to_float(tf.segment_sum(owners, owners))[:, None]


def _a_table_by_step(d):
    hidden, table = _hidden(d), tf.constant([1.0, -1.0, 2.0])
    return tf.map_fn(lambda i: hidden[i] * table[i], tf.range(tf.shape(hidden)[0]), tf.float32)


def _padding_among_the_items(d):
    hidden = dense(d, d.floats(4, 2, unknown=[1]), 1)[..., 0]
    mask = hidden > 0
    return tf.unsorted_segment_sum(hidden[mask], tf.where(mask)[:, 0], tf.shape(hidden)[0])


def _penalty_of_a_mean(d):
    x = d.floats(3)
    return tf.square(tf.gradients(tf.reduce_mean(tf.tanh(dense(d, x, 1))), x)[0])


@pytest.mark.parametrize(
    "model, doubt",
    [
        (_owner_as_a_feature, "position"),
        (_row_of_a_token_as_a_feature, "position"),
        (_a_table_by_owner, "position"),
        (_owners_summed, "position"),
        (_a_table_by_step, "position"),
        (_padding_among_the_items, "padded length"),
        (_penalty_of_a_mean, "size of the batch"),
    ],
)
@pytest.mark.quick_cases(1)
def test_a_doubt_about_items_is_warned_of(model, doubt):
    with pytest.warns(tso.SafetyWarning, match=doubt):
        tso.clipped_gradient_sum(model(data()), tf.trainable_variables()[:1], 1.0)


def _graphs(d, senders):
    """Each edge sends its message to a node of the example that `receivers` says."""
    nodes, graph_of, receivers = _items(d), _owners(d), d.fed(np.int32([0, 2, 3, 6]), [None])
    messages = dense(d, tf.gather(nodes, d.fed(np.int32(senders), [None])), 3)
    nodes += tf.unsorted_segment_sum(messages, receivers, tf.shape(nodes)[0])
    return tf.segment_sum(tf.sin(nodes), graph_of)


def _two_masks(d, other):
    hidden, mask = dense(d, d.floats(4, 2), 1)[..., 0], tf.sequence_mask(lengths_of(d), 4)
    rows = tf.where(tf.sequence_mask(lengths_of(d, other), 4))[:, 0]
    return tf.unsorted_segment_sum(tf.sin(hidden[mask]), rows, tf.shape(hidden)[0])


def _only_the_first_has_items(d, counts):
    pooled = tf.nn.embedding_lookup_sparse(d.weight(7, 3), sparse_ids(d, counts=counts), None)
    return per_example(_hidden(d) + pooled)


def _sparse_softmax(d, rows):
    places = d.fed(np.int64([rows, [0, 1, 2, 3]]).T, [None, 2])
    scores = tf.SparseTensor(places, _items(d, 4)[:, 0], d.fed(np.int64([3, 4]), [2]))
    return per_example(tf.sparse.sparse_dense_matmul(tf.sparse.softmax(scores), d.weight(4, 2)))


@pytest.mark.parametrize(
    "model, apart, mixed",
    [
        (_sparse_softmax, [0, 0, 1, 2], [2, 0, 0, 1]),
        (_graphs, [1, 4, 2, 5], [1, 4, 0, 5]),
        (_two_masks, (4, 1, 2), (3, 2, 2)),
        (_only_the_first_has_items, (3, 1, 2), (3, 0, 0)),
    ],
)
@pytest.mark.slow
def test_a_run_confirms_whose_the_items_are(model, apart, mixed):
    d = data()
    assert not check(model(d, apart), d, reductions=False)
    with tf.Graph().as_default():
        d = data()
        ys = model(d, mixed)
        check(ys, d, method="auto", reductions=False, mixes=True)
        with pytest.raises(tf.errors.InvalidArgumentError, match="allow_mixing"):
            run(tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0), d.feed)


def test_a_run_finds_a_gradient_that_is_summed_over_the_batch():
    d = data()
    hidden, shift = _hidden(d), d.fed(np.float32([[1, 2, 3]]), [None, 3])
    ys = hidden * tf.gradients(tf.sin(hidden + shift), shift)[0]
    with pytest.raises(tf.errors.InvalidArgumentError, match="allow_mixing"):
        run(tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0), d.feed)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [0, 1])
@pytest.mark.parametrize("name", ["sampled_softmax", "bag_with_empty_rows", "real_tokens_only"])
def test_the_smallest_batches(name, batch):
    d = data(batch=batch)
    check(KINDS[name](d), d)
