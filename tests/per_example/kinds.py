"""Models that find their rows by index, or hide their axes, and still keep examples apart."""

import importlib

import numpy as np
import tensorflow.compat.v1 as tf

from tests.per_example.checker import per_example
from tests.per_example.models import cross_entropy, dense, layer_norm, listed

KINDS, CONTRIB = {}, {}
columns = tf.feature_column


def contrib(name):
    return importlib.import_module(f"tensorflow.contrib.{name}")


def sparse(d, values, counts=(3, 0, 2), width=6):
    """Return a fed sparse batch. `values` makes its values from their number."""
    places = [(row, at) for row, count in enumerate(counts[: d.batch]) for at in range(count)]
    return tf.SparseTensor(
        d.fed(np.int64(places).reshape(-1, 2), [None, 2]),
        d.fed(values(len(places)), [None]),
        d.fed(np.int64([d.batch, width]), [2]),
    )


def sparse_ids(d, limit=7, counts=(3, 1, 2)):
    return sparse(d, lambda count: d.random.randint(limit, size=count), counts)


def sparse_floats(d, counts=(3, 0, 2)):
    return sparse(d, lambda count: np.float32(d.random.rand(count) + 0.5), counts)


def lengths_of(d, values=(4, 1, 2)):
    return d.fed(np.int32(values[: d.batch]), [d.batch if d.static else None])


def shards(d, *shape):
    return [d.weight(rows, *shape) for rows in (4, 3)]


def _sampled(loss, partitioned=False, true=1, **options):
    def model(d):
        hidden, labels = tf.tanh(dense(d, d.floats(3), 4)), tf.to_int64(d.ids(7, true))
        tables = (shards(d, 4), shards(d)) if partitioned else (d.weight(7, 4), d.weight(7))
        return loss(*tables, labels, hidden, 4, 7, true, **options)

    return model


KINDS["sampled_softmax"] = _sampled(tf.nn.sampled_softmax_loss)
KINDS["nce_of_two_labels"] = _sampled(tf.nn.nce_loss, true=2, remove_accidental_hits=True)
KINDS["partitioned_nce"] = _sampled(tf.nn.nce_loss, partitioned=True, partition_strategy="div")


@listed(KINDS)
def tied_sampled_softmax_over_tokens(d):
    table, words = d.weight(7, 4, use_resource=True), d.ids(7, 4, unknown=[1])
    hidden = tf.reshape(tf.tanh(dense(d, tf.gather(table, words), 4)), [-1, 4])
    labels = tf.reshape(tf.to_int64(d.ids(7, 4, unknown=[1])), [-1, 1])
    drawn = tf.nn.uniform_candidate_sampler(labels, 1, 9, False, 7)  # so some repeat
    losses = tf.nn.sampled_softmax_loss(table, d.weight(7), labels, hidden, 9, 7, 1, drawn)
    mask = tf.sequence_mask(lengths_of(d), tf.shape(words)[1], tf.float32)
    return tf.reshape(losses, tf.shape(words)) * mask


def _bag(combiner, weighted=False, partitioned=False, safe=False, **options):
    def model(d):
        ids = sparse_ids(d, counts=(3, 0, 2) if safe else (3, 1, 2))
        weights = sparse_floats(d, (3, 0, 2) if safe else (3, 1, 2)).values
        weights = tf.SparseTensor(ids.indices, weights, ids.dense_shape) if weighted else None
        lookup = tf.nn.safe_embedding_lookup_sparse if safe else tf.nn.embedding_lookup_sparse
        table = shards(d, 3) if partitioned else d.weight(7, 3)
        pooled = lookup(table, ids, weights, combiner=combiner, **options)
        return cross_entropy(dense(d, pooled, 3), d.ids(3))

    return model


KINDS["bag_of_words"] = _bag("mean")
KINDS["weighted_bag"] = _bag("sqrtn", weighted=True)
KINDS["partitioned_bag"] = _bag("sum", partitioned=True)
KINDS["bag_with_a_norm_limit"] = _bag("sqrtn", max_norm=0.5)
KINDS["bag_with_empty_rows"] = _bag("mean", weighted=True, safe=True)


@listed(KINDS)
def bags_of_sentences_in_one_table(d):
    table, words = d.weight(7, 3), tf.where(tf.reshape(d.ids(4, 2, 3), [-1, 3]) > 0)
    rows = tf.sparse.segment_mean(
        table, *tf.unstack(tf.to_int32(words), axis=1)[::-1], None, 2 * tf.size(d.ids(2))
    )
    title = tf.nn.embedding_lookup_sparse(table, sparse_ids(d), None)
    return per_example(tf.reshape(rows, [-1, 2, 3]) * title[:, None] + tf.nn.l2_loss(table))


def _wide_and_deep(d, features, wide, deep):
    hidden = tf.tanh(dense(d, columns.input_layer(features, deep), 2))
    return per_example(hidden + columns.linear_model(features, wide, 2))


@listed(KINDS)
def feature_columns(d):
    features = {"words": d.ids(6, 3, low=-1), "colour": d.ids(6, 1), "age": d.floats(1)}
    words, colour = (columns.categorical_column_with_identity(n, 6) for n in ("words", "colour"))
    age = columns.numeric_column("age")
    ages = columns.bucketized_column(age, [0.0, 0.5])
    wide = [words, ages, columns.crossed_column([ages, "colour", words], 9)]
    deep = [columns.embedding_column(words, 3), columns.indicator_column(colour), age]
    return _wide_and_deep(d, features, wide, deep)


@listed(KINDS)
def sparse_feature_columns(d):
    ids = sparse_ids(d, counts=(3, 0, 2))
    strings = tf.SparseTensor(ids.indices, tf.as_string(ids.values), ids.dense_shape)
    features = {"tags": strings, "ids": d.ids(5, 2), "counts": 2 + tf.sin(d.floats(2))}
    tags = columns.categorical_column_with_vocabulary_list("tags", ["1", "4"], num_oov_buckets=2)
    hashed = columns.categorical_column_with_hash_bucket("ids", 5, tf.int32)
    weighted = columns.weighted_categorical_column(hashed, "counts")
    deep = [columns.embedding_column(each, 2) for each in (tags, weighted)]
    return _wide_and_deep(
        d, features, [tags, weighted], [*deep, *map(columns.indicator_column, (tags, weighted))]
    )


@listed(KINDS)
def one_feature_in_two_columns(d):
    ids, words = sparse_ids(d), columns.categorical_column_with_identity("words", 7)
    counts = tf.SparseTensor(ids.indices, sparse_floats(d, (3, 1, 2)).values, ids.dense_shape)
    weighted = columns.indicator_column(columns.weighted_categorical_column(words, "counts"))
    return per_example(columns.linear_model({"words": ids, "counts": counts}, [words, weighted]))


@listed(KINDS)
def sequence_columns(d):
    words = columns.sequence_categorical_column_with_identity("words", 7)
    layer = tf.keras.experimental.SequenceFeatures([columns.embedding_column(words, 2)])
    steps, lengths = layer({"words": sparse_ids(d, counts=(3, 2, 0))})
    return per_example(tf.reduce_mean(steps, 1) * tf.to_float(lengths)[:, None])


@listed(KINDS)
def sparse_attention(d):
    scores = tf.sparse.add(sparse_floats(d), sparse_floats(d, (1, 2, 2)))
    scores = tf.SparseTensor(scores.indices, scores.values * d.weight(), scores.dense_shape)
    pooled = tf.sparse.sparse_dense_matmul(tf.sparse.softmax(scores), d.weight(6, 6))
    return per_example(tf.sparse.add(scores, pooled))


@listed(KINDS)
def routed_experts(d):
    hidden = tf.tanh(dense(d, d.floats(3), 3))
    experts = tf.argmax(hidden, 1, output_type=tf.int32)
    places = tf.dynamic_partition(tf.range(tf.shape(hidden)[0]), experts, 3)
    parts = [dense(d, part, 2) for part in tf.dynamic_partition(hidden, experts, 3)]
    return per_example(tf.dynamic_stitch(places, parts))


@listed(KINDS)
def factorisation_machine(d):
    x, factors = sparse_floats(d), d.weight(6, 3)
    squares = tf.SparseTensor(x.indices, x.values**2, x.dense_shape)
    pairs = tf.sparse.sparse_dense_matmul(x, factors) ** 2
    pairs -= tf.sparse.sparse_dense_matmul(squares, factors**2)
    return per_example(pairs + tf.sparse.sparse_dense_matmul(x, d.weight(6, 1)))


@listed(KINDS)
def sparse_features_with_dropout(d):
    x = sparse_floats(d, (3, 1, 2))
    x /= tf.sparse.reduce_sum(x, 1, keepdims=True)
    kept = tf.sparse.retain(x, tf.random_uniform(tf.shape(x.values)) < 0.7) * 2.0
    return per_example(tf.sparse.sparse_dense_matmul(kept, d.weight(6, 2)))


@listed(KINDS)
def sparse_batches_of_a_data_set(d):
    rows = tf.SparseTensor([[0, 0], [0, 1], [2, 0]], np.int64([1, 4, 1]), [3, 2])
    batches = tf.data.Dataset.from_tensor_slices(rows).repeat().batch(3)
    words = tf.data.make_one_shot_iterator(batches).get_next()
    return per_example(tf.nn.safe_embedding_lookup_sparse([d.weight(7, 3)], words))


@listed(KINDS)
def deep_sets(d):
    owners = d.fed(np.int32([2, 0, 2, 1, -1, 0, 2]) % 4 % max(d.batch, 1), [None])
    items = tf.tanh(dense(d, d.fed(np.float32(d.random.randn(7, 3)), [None, 3]), 4))
    labels = d.ids(3)
    pooled = [
        pool(items, owners, tf.size(labels))
        for pool in (tf.unsorted_segment_mean, tf.unsorted_segment_max)
    ]
    return cross_entropy(dense(d, tf.concat(pooled, 1), 3), labels)


@listed(KINDS)
def attention_within_bags(d):
    owners = d.fed(np.int32([0, 0, 1, 2, 2, 2]), [None])
    items = tf.tanh(dense(d, d.fed(np.float32(d.random.randn(6, 3)), [None, 3]), 4))
    query = tf.gather(dense(d, d.floats(2), 4), owners)
    scores = tf.exp(tf.reduce_sum(items * query, 1, keepdims=True))
    scores /= tf.gather(tf.segment_sum(scores, owners), owners)
    return per_example(tf.segment_sum(items * scores, owners))


def _ragged(make, pool):
    def model(d):
        words = d.fed(d.random.randint(7, size=7), [None])
        vectors = tf.ragged.map_flat_values(tf.gather, d.weight(7, 3), make(d, words))
        return cross_entropy(dense(d, pool(vectors), 3), d.ids(3))

    return model


def _by_splits(d, words):
    return tf.RaggedTensor.from_row_splits(words, d.fed(np.int64([0, 4, 5, 7]), [None]))


def _by_lengths(d, words):
    return tf.RaggedTensor.from_row_lengths(words, lengths_of(d))


def _by_rows(d, words):
    return tf.RaggedTensor.from_value_rowids(words, d.fed(np.int64([0, 0, 0, 1, 2, 2, 2]), [None]))


def _from_padded(d, words):
    return tf.RaggedTensor.from_tensor(d.ids(7, 4), lengths_of(d))


def _mean_and_max(vectors):
    return tf.reduce_mean(vectors, 1) + tf.reduce_max(vectors, 1)


KINDS["ragged_by_splits"] = _ragged(_by_splits, _mean_and_max)
KINDS["ragged_by_lengths"] = _ragged(_by_lengths, _mean_and_max)
KINDS["ragged_by_rows"] = _ragged(_by_rows, _mean_and_max)
KINDS["ragged_from_padded"] = _ragged(_from_padded, _mean_and_max)
KINDS["ragged_padded_again"] = _ragged(_by_splits, lambda x: tf.reduce_sum(x.to_tensor(), 1))


@listed(KINDS)
def ragged_made_sparse(d):
    words = _by_splits(d, d.fed(d.random.randint(7, size=7), [None])).to_sparse()
    return per_example(tf.nn.embedding_lookup_sparse(d.weight(7, 3), words, None))


def _tokens(d):
    hidden, labels = dense(d, d.floats(4, 2, unknown=[1]), 3), d.ids(3, 4, unknown=[1])
    return hidden, labels, tf.sequence_mask(lengths_of(d), tf.shape(labels)[1])


@listed(KINDS)
def real_tokens_only(d):
    hidden, labels, mask = _tokens(d)
    logits = dense(d, tf.boolean_mask(hidden, mask), 3)
    losses = cross_entropy(logits, tf.boolean_mask(labels, mask))
    return tf.unsorted_segment_sum(losses, tf.where(mask)[:, 0], tf.shape(labels)[0])


@listed(KINDS)
def real_tokens_put_back(d):
    hidden, labels, mask = _tokens(d)
    places = tf.to_int32(tf.where(mask))
    outputs = tf.tanh(dense(d, tf.gather_nd(hidden, places), 3))
    return tf.scatter_nd(places, cross_entropy(outputs, labels[mask]), tf.shape(labels))


@listed(KINDS)
def last_step_by_a_mask(d):
    hidden, last = dense(d, d.floats(4, 2), 3), tf.one_hot(lengths_of(d) - 1, 4, dtype=tf.int32)
    picked = tf.boolean_mask(hidden, tf.cast(last, tf.bool))
    return cross_entropy(picked * tf.dynamic_partition(hidden, last, 2)[1], d.ids(3))


@listed(KINDS)
def pieces_pooled_into_words(d):
    hidden = tf.tanh(dense(d, d.floats(4, 2), 3))
    count = tf.shape(hidden)[0]
    words = tf.reshape(d.ids(2, 4) + 2 * tf.range(count)[:, None], [-1])
    pooled = tf.unsorted_segment_sum(tf.reshape(hidden, [-1, 3]), words, 2 * count)
    return per_example(tf.reshape(pooled, [-1, 2, 3]))


def _crf(unknown):
    def model(d):
        scores = dense(d, d.floats(4, 2, unknown=unknown), 3)
        tags = d.ids(3, 4, unknown=unknown)
        return -contrib("crf").crf_log_likelihood(scores, tags, lengths_of(d))[0]

    return model


CONTRIB["crf"], CONTRIB["crf_of_unknown_length"] = _crf([]), _crf([1])


def speech(d):
    return tf.transpose(dense(d, d.floats(8, 2, unknown=[1]), 4), [1, 0, 2]), lengths_of(
        d, (8, 5, 6)
    )


@listed(KINDS)
def ctc(d):
    labels = tf.cast(sparse_ids(d, 3), tf.int32)
    return tf.nn.ctc_loss(labels, *speech(d))


@listed(KINDS)
def ctc_of_dense_labels(d):
    logits, lengths = speech(d)
    return tf.nn.ctc_loss_v2(
        1 + d.ids(3, 2, unknown=[1]), logits, lengths_of(d, (2, 1, 2)), lengths
    )


@listed(KINDS)
def keras_ctc(d):
    probabilities = tf.nn.softmax(dense(d, d.floats(6, 2), 4))
    lengths = [each[:, None] for each in (2 + lengths_of(d), lengths_of(d, (2, 1, 2)))]
    return tf.keras.backend.ctc_batch_cost(d.ids(3, 2), probabilities, *lengths)


@listed(KINDS)
def fields_of_unknown_number(d):
    vectors = tf.nn.embedding_lookup(d.weight(9, 2), d.ids(9, 3, unknown=[1]))
    values = tf.reshape(d.floats(3, unknown=[1]), [-1, 3, 1])
    return tf.tanh(tf.reshape(vectors * values, [-1, 6]) @ d.weight(6, 1))


@listed(KINDS)
def labels_of_unknown_rank(d):
    labels = tf.one_hot(d.fed(d.random.randint(3, size=d.batch), None), 3)
    return -tf.reduce_sum(labels * tf.nn.log_softmax(dense(d, d.floats(3), 3)), 1)


@listed(KINDS)
def ids_of_unknown_rank(d):
    words, labels = (d.fed(d.random.randint(3, size=[d.batch, *rest]), None) for rest in ([], []))
    hidden = tf.tanh(tf.nn.embedding_lookup(d.weight(3, 2), words)) @ d.weight(2, 3) + d.weight(3)
    return cross_entropy(hidden, labels)


@listed(KINDS)
def offsets_by_newaxis(d):
    states = tf.tanh(dense(d, d.floats(5, 2), 3))
    positions = d.ids(5, 2) + tf.range(tf.shape(states)[0])[:, tf.newaxis] * 5
    return tf.gather(tf.reshape(states, [-1, 3]), positions)


@listed(KINDS)
def keras_sparse_cross_entropy(d):
    labels = d.fed(np.float32(d.random.randint(3, size=(d.batch, 1))), [None, None])
    return tf.keras.losses.sparse_categorical_crossentropy(
        labels, tf.nn.softmax(dense(d, d.floats(2), 3))
    )


@listed(KINDS)
def gradient_penalty(d):
    real, fake = d.floats(4, 4, 1), d.floats(4, 4, 1)
    x = real + d.floats(1, 1, 1) * (fake - real)
    hidden = tf.nn.conv2d(x, d.weight(2, 2, 1, 2), 1, "SAME")
    hidden = layer_norm(d, tf.maximum(hidden, 0.2 * hidden))
    pooled = [pool(hidden, 2, 2, "VALID") for pool in (tf.nn.avg_pool2d, tf.nn.max_pool2d)]
    score = dense(d, tf.reduce_mean(tf.concat(pooled, 3)[:, 1:], [1, 2]), 1)
    slopes = tf.sqrt(tf.reduce_sum(tf.square(tf.gradients(score, x)[0]), [1, 2, 3]))
    return score[:, 0] + 10 * tf.square(slopes - 1)


@listed(KINDS)
def input_gradient_regulariser(d):
    x = d.floats(2, 3)
    hidden = tf.transpose(tf.nn.softplus(dense(d, x, 3)), [0, 2, 1])
    logits = tf.reshape(tf.slice(hidden, [0, 1, 0], [-1, 2, -1]), [-1, 4]) @ d.weight(4, 3)
    losses = tf.nn.softmax_cross_entropy_with_logits_v2(tf.one_hot(d.ids(3), 3), logits)
    return losses + tf.reduce_sum(tf.square(tf.gradients(tf.reduce_sum(losses), x)[0]), [1, 2])
