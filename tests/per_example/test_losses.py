"""The oracle is the same model, built for a batch of one and run on each example."""

import warnings

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, assert_close
from tests.per_example.kinds import KINDS
from tests.support import needs_tf2, run

STEPS, CLASSES = 5, 3
STATIC = pytest.mark.parametrize("static", [False, True])


class Tagger:
    def __init__(self, data, kernel):
        self.x, self.labels = data.floats(STEPS, 2), data.ids(CLASSES, STEPS)
        self.lengths, self.kernel = data.ids(STEPS + 1, low=1), kernel
        self.logits = tf.tensordot(self.x, kernel, 1)
        self.flags = tf.sequence_mask(self.lengths, STEPS)
        self.mask = tf.cast(self.flags, tf.float32)
        self.losses = cross_entropy(self.labels, self.logits)


def cross_entropy(labels, logits):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)


def total_loss(m):
    before = len(tf.losses.get_losses())
    tf.losses.sparse_softmax_cross_entropy(m.labels, m.logits, m.mask)
    tf.losses.mean_squared_error(m.x[:, 0, :1], m.logits[:, 0, :1], 0.5)
    return tf.add_n([*tf.losses.get_losses()[before:], 0.1 * tf.nn.l2_loss(m.kernel)])


def flattened(m, order=(0, 1)):
    logits = tf.reshape(tf.transpose(m.logits, [*order, 2]), [-1, CLASSES])
    labels, mask = (tf.reshape(tf.transpose(each, order), [-1]) for each in (m.labels, m.mask))
    return tf.reduce_sum(cross_entropy(labels, logits) * mask) / (tf.reduce_sum(mask) + 1e-8)


def size_of(m):
    return tf.cast(tf.shape(m.x)[0], tf.float32)


def real_tokens(m):
    return [tf.boolean_mask(each, m.flags) for each in (m.labels, m.logits)]


def over_the_count_of_real_tokens(m):
    losses = cross_entropy(*real_tokens(m))
    return tf.reduce_sum(losses / tf.cast(tf.shape(losses)[0], tf.float32))


def sparse_features(m):
    places = tf.where(m.flags)
    words = tf.SparseTensor(
        places, tf.gather_nd(m.labels, places) % 2, tf.shape(m.flags, out_type=tf.int64)
    )
    return tf.reduce_mean(tf.sin(tf.nn.safe_embedding_lookup_sparse([2 * m.kernel], words)))


def decayed_items(m):
    rows = tf.where(m.flags)[:, 0]
    items = tf.gather(2 * m.kernel, tf.boolean_mask(m.labels, m.flags) % 2)
    pooled = tf.unsorted_segment_sum(items, rows, tf.shape(m.x)[0])
    return tf.reduce_mean(tf.sin(pooled)) + tf.nn.l2_loss(items)


def with_input_penalty(mean):
    def loss_of(m):
        loss = mean(tf.sin(m.logits))
        return loss + 9 * tf.nn.l2_loss(tf.gradients(loss, m.x)[0])

    return loss_of


def adversarial(m):
    loss = tf.losses.sparse_softmax_cross_entropy(m.labels, m.logits)
    moved = tf.stop_gradient(m.x + tf.gradients(loss, m.x)[0])
    return loss + tf.losses.sparse_softmax_cross_entropy(m.labels, tf.tensordot(moved, m.kernel, 1))


def curvature(m):
    """The second derivative tiles and divides by 1, as that of a mean over one entry would."""
    x = m.x[:, 0]
    (slope,) = tf.gradients(tf.tanh((x / 1.0) @ m.kernel), x)
    return tf.reduce_mean(tf.gradients(slope, x)[0] ** 2)


def by_keras(m):
    loss = tensorflow.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return loss(m.labels, m.logits, m.mask)


LOSSES = {
    "mean": lambda m: tf.reduce_mean(m.losses),
    "a constant stays": lambda m: tf.reduce_sum(m.losses) / 4,
    "over the size": lambda m: tf.reduce_sum(m.losses) / size_of(m),
    "over the size first": lambda m: tf.reduce_sum(m.mask * (m.losses / size_of(m))),
    "over all entries": lambda m: tf.reduce_sum(m.losses) / tf.cast(tf.size(m.mask), tf.float32),
    "over a count of ones": lambda m: (
        tf.reduce_sum(m.losses) / tf.reduce_sum(tf.ones_like(m.losses) + tf.zeros_like(m.losses))
    ),
    "over the lengths": lambda m: (
        tf.reduce_sum(m.losses * m.mask) / tf.cast(tf.reduce_sum(m.lengths), tf.float32)
    ),
    "batch first, then steps": lambda m: tf.reduce_sum(tf.sqrt(tf.reduce_mean(m.losses, 0))),
    "time-major": lambda m: tf.reduce_sum(tf.reduce_mean(tf.transpose(m.losses), 1)),
    "flattened": flattened,
    "flattened time-major": lambda m: flattened(m, (1, 0)),
    "tf.losses with decay": total_loss,
    "boolean_mask": lambda m: tf.reduce_mean(tf.boolean_mask(m.losses, m.flags)),
    "boolean_mask first": lambda m: tf.reduce_mean(cross_entropy(*real_tokens(m))),
    "tf.losses of real tokens": lambda m: tf.losses.sparse_softmax_cross_entropy(*real_tokens(m)),
    "over the count of real tokens": over_the_count_of_real_tokens,
    "a mask over its mean": lambda m: tf.reduce_mean(m.losses * (m.mask / tf.reduce_mean(m.mask))),
    "sparse features": sparse_features,
    "heads in a list": lambda m: tf.reduce_mean([tf.reduce_max(m.losses), tf.nn.l2_loss(m.logits)]),
    "unrolled": lambda m: sum(map(tf.reduce_mean, tf.unstack(m.losses, axis=1))),
    "checked": lambda m: tf.check_numerics(tf.reduce_mean(m.losses), "The loss"),
    "a root": lambda m: tf.norm(m.logits),
    "keras": by_keras,
    "decayed items": decayed_items,
    "the gradient of a mean": with_input_penalty(tf.reduce_mean),
    "the gradient of tf.losses": with_input_penalty(tf.losses.compute_weighted_loss),
    "adversarial": adversarial,
    "a division by one": curvature,
    "the gradient of a sum over a constant": with_input_penalty(lambda x: tf.reduce_sum(x / 60)),
    "of shape [1]": lambda m: tf.reshape(
        tf.reduce_sum(m.losses * m.mask) / tf.reduce_sum(m.mask), [1]
    ),
    "in and out of shape [1]": lambda m: tf.reduce_mean(m.losses)[None][0],
    "with its axes kept": lambda m: tf.reduce_mean(m.losses, keepdims=True),
    "over a named size": lambda m: (
        tf.reduce_sum(m.losses) / tf.to_float(tf.shape(m.x, name="batch")[0])
    ),
    "a choice by the size": lambda m: tf.reduce_mean(tf.where(size_of(m) > 2, m.losses, -m.losses)),
    "the size in the model": lambda m: tf.reduce_mean(tf.nn.softmax(m.logits * size_of(m))[..., 0]),
}


def rows_alone(loss_of, data, kernel):
    one = Data(1, static=True, dtype=tf.float32)
    loss = loss_of(Tagger(one, kernel))
    fetches, pairs = (
        [tf.reshape(loss, []), tf.gradients(loss, kernel)[0]],
        list(zip(one.feed, data.feed.values())),
    )
    with tf.Session() as opened:
        feeds = [{x: value[i : i + 1] for x, value in pairs} for i in range(data.batch)[:5]]
        return map(np.array, zip(*[opened.run(fetches, feed) for feed in feeds]))


def tagger(batch=4, static=False):
    data = Data(batch, static, tf.float32)
    return data, Tagger(data, tf.constant(data.random.randn(2, CLASSES), tf.float32))


@STATIC
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.quick_cases(6)
def test_each_entry_is_the_loss_of_that_example_alone(name, static):
    data, model = tagger(static=static)
    with warnings.catch_warnings():
        warnings.simplefilter("error", tso.SafetyWarning)
        losses = tso.per_example_losses(LOSSES[name](model))
        total = tso.clipped_gradient_sum(losses, model.kernel, 0.1, method="one_pass")[0]
    expected, rows = rows_alone(LOSSES[name], data, model.kernel)
    found = run([losses, total], data.feed)
    assert_close(found[0], expected, 1e-5, "losses")
    scales = np.minimum(1, 0.1 / np.linalg.norm(rows, axis=(1, 2)))
    assert_close(found[1], np.tensordot(scales, rows, 1), 1e-4, "clipped sum")


@pytest.mark.parametrize(
    "name, batch",
    [
        ("time-major", STEPS),
        ("flattened time-major", STEPS),
        ("tf.losses with decay", STEPS),
        # From 1,000 entries on, TensorFlow fills a tensor in place of storing it.
        ("tf.losses with decay", 1000),
        ("over a count of ones", 1000),
    ],
)
def test_static_sizes_that_could_mislead(name, batch):
    data, model = tagger(batch, static=True)
    expected, _ = rows_alone(LOSSES[name], data, model.kernel)
    found = run(tso.per_example_losses(LOSSES[name](model)), data.feed)
    assert_close(found[: len(expected)], expected, 1e-5, name)


@STATIC
@pytest.mark.parametrize("batch", [0, 1])
def test_the_smallest_batches(batch, static):
    data, model = tagger(batch, static)
    found = run([tso.per_example_losses(tf.reduce_mean(model.losses)), model.losses], data.feed)
    assert_close(found[0], found[1].sum(1) / STEPS, 1e-5, "losses")


@pytest.mark.parametrize("fed", [False, True])
def test_examples_on_another_axis_keep_their_dropout_masks(fed):
    values = np.float32(np.random.rand(4, 4, 2)), np.float32(np.random.rand(4, 4) < 0.8)
    x, mask = (
        tf.placeholder_with_default(each, [None, None, 2][: each.ndim])
        if fed
        else tf.constant(each)
        for each in values
    )
    terms = tf.reduce_sum(tf.nn.dropout(x, rate=0.5), 2) * mask
    losses = tso.per_example_losses(tf.reduce_sum(terms) / tf.reduce_sum(mask), x, axis=1)
    found, terms = run([losses, terms])
    np.testing.assert_allclose(found, terms.sum(0) / values[1].sum(0), 1e-5)


@STATIC
@pytest.mark.parametrize(
    "loss_of",
    [
        lambda m: tf.reduce_mean(tf.square(m.logits - tf.reduce_mean(m.logits, 0))),
        lambda m: tf.reduce_sum(tf.sin(m.losses / tf.reduce_mean(m.mask))),
        lambda m: tf.reduce_sum(m.losses / tf.reduce_mean(m.losses, 0)),
        lambda m: tf.reduce_mean(tf.matmul(m.logits[:, 0], m.logits[:, 1], transpose_b=True)),
        lambda m: tf.reduce_mean(tf.nn.softmax(m.losses, 0) * m.losses),
        lambda m: tf.reduce_mean(tf.cumsum(m.losses)),
        lambda m: tf.reduce_mean(tf.sin(m.losses[:, None] - m.losses[None])),
        lambda m: tf.reduce_mean(
            tf.reshape(m.losses, [-1]) * tf.reshape(tf.transpose(m.mask), [-1])
        ),
    ],
)
def test_a_loss_that_mixes_is_refused(loss_of, static):
    with pytest.raises(tso.ExamplesMixError, match="per_example_losses needs"):
        tso.per_example_losses(loss_of(tagger(static=static)[1]))


def _halved_gradient(x):
    return tso.declare_separable(
        tf.custom_gradient(lambda x: (tf.identity(x), lambda dy: dy / 2))(x)
    )


@STATIC
def test_what_it_cannot_rebuild_is_refused(static):
    _, m = tagger(static=static)
    flag, count = tf.placeholder(tf.bool, []), tf.shape(m.x)[0]
    for loss, message in [
        (
            tf.reduce_mean(tf.nn.softmax(_halved_gradient(m.logits * size_of(m)))),
            "size of the batch",
        ),
        (tf.reduce_mean(m.losses[:, 0] * tf.range(size_of(m))), "position|size of the batch"),
        (
            tf.nn.l2_loss(tf.nn.softmax(m.losses + tf.to_float(m.labels * count))),
            "size of the batch",
        ),
        (tf.nn.l2_loss(tf.nn.softmax(tf.where(count > 2, m.x, -m.x))), "size of the batch"),
        (with_input_penalty(lambda x: tf.reduce_mean(tf.concat([x, x * x], 0)))(m), "batch|axis"),
        (tf.cond(flag, lambda: tf.reduce_mean(m.losses), lambda: 0.0), "has no rule"),
    ]:
        with pytest.raises(tso.UnsupportedGraphError, match=message):
            tso.per_example_losses(loss)


@STATIC
def test_the_gradient_of_a_mean_over_counted_tokens_is_refused(static):
    _, m = tagger(static=static)
    loss_of = with_input_penalty(lambda x: tf.losses.compute_weighted_loss(x[..., 0], m.mask))
    with pytest.raises(tso.ExamplesMixError, match="batch|together"):
        tso.per_example_losses(loss_of(m))


def test_the_size_of_an_input_whose_values_are_not_read():
    def loss_of(m):
        return tf.nn.l2_loss(tf.nn.softmax(m.logits * tf.to_float(tf.shape(m.labels)[0])))

    data, m = tagger()
    expected, _ = rows_alone(loss_of, data, m.kernel)
    assert_close(run(tso.per_example_losses(loss_of(m)), data.feed), expected, 1e-5, "losses")


def test_the_gradient_of_a_mean_keeps_its_dropout_masks():
    data, m = tagger()
    terms = tf.sin(tf.nn.dropout(m.x, rate=0.5))
    penalty = tf.reduce_sum(tf.gradients(tf.reduce_mean(terms), m.x)[0])
    expected = tf.reduce_mean(tf.gradients(terms, m.x)[0], [1, 2])
    assert_close(*run([tso.per_example_losses(penalty), expected], data.feed), 1e-5, "losses")


@pytest.mark.parametrize("term", [tf.nn.l2_loss, tf.reduce_mean])
def test_a_term_over_fed_items(term):
    random = np.random.RandomState(0)
    owners, ids = (tf.placeholder(tf.int32, [None]) for _ in range(2))
    targets, table = tf.placeholder(tf.float32, [None, 2]), np.float32(random.randn(5, 2))
    items = tf.gather(table, ids)
    pooled = tf.unsorted_segment_sum(items, owners, tf.shape(targets)[0])
    loss = tf.reduce_mean((pooled - targets) ** 2) + term(items)
    bags, rows = [[4, 1, 1], [0], [2, 3]], random.randn(3, 2)
    batch = {owners: [0, 0, 0, 1, 2, 2], ids: sum(bags, []), targets: rows}
    alone = [{owners: [0] * len(bag), ids: bag, targets: [row]} for bag, row in zip(bags, rows)]
    found = run(tso.per_example_losses(loss), batch)
    assert_close(found, [run(loss, feed) for feed in alone], 1e-5, "losses")


def test_a_penalty_with_as_many_entries_as_the_losses():
    data = Data(3, static=True, dtype=tf.float32)
    kernel = data.weight(2, 3)
    errors, gram = tf.square(data.floats(2) @ kernel), tf.matmul(kernel, kernel, transpose_a=True)
    penalty = tf.losses.mean_squared_error(np.eye(3), gram)
    losses = tso.per_example_losses(tf.reduce_mean(errors) + penalty)
    found, errors_, penalty = run([losses, errors, penalty], data.feed)
    assert_close(found, errors_.mean(1) + penalty, 1e-5, "losses")
    by_hand = tf.reduce_sum(gram) / tf.to_float(tf.size(gram))
    with pytest.raises(tso.UnsupportedGraphError, match="Leave the batch size None"):
        tso.per_example_losses(tf.reduce_mean(errors) + by_hand)


def test_items_are_not_taken_for_examples():
    table, values = tf.Variable(tf.ones([6])), tf.placeholder(tf.int32, [None])
    words = tf.RaggedTensor.from_row_lengths(values, tf.placeholder(tf.int64, [None]))
    dense = tf.reduce_mean(tf.placeholder(tf.float32, [2, 6]) @ table[:, None])
    for loss in (
        tf.reduce_mean(tf.gather(table, words)),
        tf.reduce_mean(tf.gather(table, values)) + dense,
    ):
        with pytest.raises(tso.InvalidArgumentError, match="unclear which is the batch"):
            tso.per_example_losses(loss)


def test_groups_are_not_taken_for_examples():
    x, groups = tf.placeholder(tf.float32, [None]), tf.placeholder(tf.int32, [None])
    with pytest.raises(tso.InvalidArgumentError, match="unclear which is the batch"):
        tso.per_example_losses(tf.reduce_mean(tf.unsorted_segment_mean(tf.sin(x), groups, 2)))


def _judged(labels, scores):
    return tensorflow.keras.losses.BinaryCrossentropy(from_logits=True)(labels, scores)


def _judged_apart(real, fake):
    return _judged(tf.ones_like(real), real) + _judged(tf.zeros_like(fake), fake)


def _judged_together(real, fake):
    size = [tf.shape(real)[0], 1]
    return 2 * _judged(tf.concat([tf.ones(size), tf.zeros(size)], 0), tf.concat([real, fake], 0))


@STATIC
@pytest.mark.parametrize(
    "loss_of, is_fixed", [(_judged_apart, False), (_judged_together, False), (_judged_apart, True)]
)
def test_the_loss_of_a_discriminator(loss_of, is_fixed, static):
    """Each example brings a generated one, unless a Python number says how many there are."""
    data = Data(static=static, dtype=tf.float32)
    x, kernel = data.floats(4), data.weight(4, 1)
    noise = tf.random.normal([3 if is_fixed else tf.shape(x)[0], 2])
    scores = [each @ kernel for each in (x, tf.tanh(noise @ data.weight(2, 4)))]
    losses = tso.per_example_losses(loss_of(*scores))
    assert tso.explain(losses, kernel).clipping == "accepted"
    found, (real, fake) = run([losses, scores], data.feed)
    fake = np.logaddexp(0, fake[:, 0])
    assert_close(
        found, np.logaddexp(0, -real[:, 0]) + (fake.mean() if is_fixed else fake), 1e-5, ""
    )


@pytest.mark.parametrize(
    "loss_of, warns",
    [
        (lambda m: tf.reduce_sum(m.losses) / 5 + tf.nn.l2_loss(m.kernel), True),
        (lambda m: tf.reduce_sum(0.2 * m.losses * m.mask, 1), True),
        (lambda m: tf.reduce_sum(m.losses) / 4 + tf.nn.l2_loss(m.kernel) / 5, False),
        (lambda m: tf.reduce_sum(m.losses) / tf.to_float(tf.size(m.losses)), False),
    ],
)
@pytest.mark.quick_cases(2)
def test_a_private_call_tells_of_a_division_by_the_static_size(loss_of, warns):
    data = Data(5, static=True, dtype=tf.float32)
    loss = loss_of(Tagger(data, data.weight(2, CLASSES)))
    optimizer = tso.private_optimizer(
        tf.train.GradientDescentOptimizer(1), clip_norm=1, noise_multiplier=1, expected_batch_size=5
    )
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        optimizer.minimize(loss)
    assert any("5 times smaller" in str(each.message) for each in warned) == warns


def test_a_function_in_a_graph():
    data, m = tagger()
    found = run([tso.per_example_losses(tf.reduce_mean, args=(m.losses,)), m.losses], data.feed)
    assert_close(found[0], found[1].mean(1), 1e-5, "losses")


@needs_tf2
@pytest.mark.eager
def test_a_function_in_eager_code():
    traces = []

    def loss(x, scale):
        traces.append(x)
        return tf.reduce_mean(scale * x**2)

    for size in (3, 4, 1, 5):
        x = np.float32(np.random.rand(size, 2))
        found = tso.per_example_losses(loss, args=(x, tf.constant(2.0)))
        np.testing.assert_allclose(found, 2 * (x**2).mean(1), 1e-5)
    assert len(traces) == 2
    found = tso.per_example_losses(loss, x, 1, args=(x, 2.0))
    np.testing.assert_allclose(found, 2 * (x**2).mean(0), 1e-5)
    with pytest.raises(tso.InvalidArgumentError, match="unclear which is the batch"):
        words = tf.ragged.constant([[1.0, 2.0], [3.0]])
        tso.per_example_losses(lambda x: tf.reduce_mean(x.flat_values**2), args=(words,))


def test_a_static_size_that_may_be_another_tensors_is_refused():
    data = Data(3, static=True)
    x = data.floats(3)
    total = tf.reduce_sum(x @ data.weight(3, 3))
    unread = data.ids(2, 7)
    counts = tf.size(x), tf.size(unread), tf.reduce_sum(tf.ones_like(unread)), tf.shape(x[:2])[0]
    for count in (*counts, tf.size(x[1:]), tf.size(x, name="entries")):
        with pytest.raises(tso.UnsupportedGraphError, match="Leave the batch size None"):
            tso.per_example_losses(total / tf.cast(count, x.dtype))


@STATIC
def test_sparse_inputs_do_not_lead_the_batch(static):
    data = Data(static=static, dtype=tf.float32)
    losses = KINDS["bag_with_empty_rows"](data)
    found, expected = run([tso.per_example_losses(tf.reduce_mean(losses)), losses], data.feed)
    assert_close(found, expected, 1e-6, "losses")


def test_a_batch_that_is_only_sparse():
    words = tf.SparseTensor(
        tf.placeholder(tf.int64, [None, 2]), tf.placeholder(tf.int64, [None]), [3, 2]
    )
    vectors = tf.nn.safe_embedding_lookup_sparse([tf.constant([[1.0], [2.0]])], words)
    losses = tso.per_example_losses(tf.reduce_mean(vectors))
    assert list(run(losses, {words.indices: [[0, 0], [2, 1]], words.values: [1, 0]})) == [2, 0, 1]


def test_bad_input():
    _, m = tagger()
    loss, fixed = tf.reduce_mean(m.losses), [tf.placeholder(tf.float32, [n]) for n in (2, 3)]
    for arguments, message in [
        ((m.losses,), "not a scalar"),
        ((1.0,), "of type float"),
        ((tf.reduce_sum(m.labels),), "of type int32"),
        ((tf.reduce_sum(m.kernel),), "no fed or iterated input"),
        ((sum(map(tf.reduce_sum, fixed)),), "unclear which is the batch"),
        ((loss, m.lengths), "not among"),
        ((loss, None, 1), "examples is a NoneType"),
        ((loss, m.x, 3), "axis is 3"),
    ]:
        with pytest.raises(tso.InvalidArgumentError, match=message):
            tso.per_example_losses(*arguments)
    with pytest.raises(tso.InvalidArgumentError, match="tso.per_example_losses"):
        tso.per_example_gradients(loss, m.kernel)


@needs_tf2
@pytest.mark.eager
@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_compiled_loss_of_a_keras_model(jit_compile):
    layers = tensorflow.keras.layers
    dense = layers.Dense(4, kernel_regularizer="l2")
    model = tensorflow.keras.Sequential([tensorflow.keras.Input([3]), dense, layers.Softmax()])
    model.compile(loss="sparse_categorical_crossentropy")
    x, y = np.float32(np.random.rand(4, 3)), np.array([0, 3, 1, 1])

    def loss(x, y):
        return model.compute_loss(x, y, model(x))

    alone = [loss(tf.constant(x[i : i + 1]), tf.constant(y[i : i + 1])) for i in range(4)]
    with pytest.raises(tso.InvalidArgumentError, match="inside a tf.function"):
        tso.per_example_losses(alone[0])
    for batch in (4, None):
        specs = [tf.TensorSpec([batch, 3]), tf.TensorSpec([batch], tf.int64)]
        losses = tensorflow.function(
            lambda x, y: tso.per_example_losses(loss(x, y)), specs, jit_compile=jit_compile
        )
        np.testing.assert_allclose(losses(x, y), alone, 1e-5)


@needs_tf2
@pytest.mark.eager
@pytest.mark.parametrize("ignored, last_axis", [(None, False), (0, False), (0, True)])
def test_keras_losses_that_leave_tokens_out(ignored, last_axis):
    keras = tensorflow.keras
    table = keras.layers.Embedding(4, 3, mask_zero=ignored is None)
    model = keras.Sequential([keras.Input([None]), table, keras.layers.Dense(4)])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(True, ignore_class=ignored))
    x = tf.constant([[1, 2, 3], [3, 0, 0], [2, 1, 0]])
    y = x[..., None] if last_axis else x

    def loss(x, y):
        return model.compute_loss(x, y, model(x))

    alone = [loss(x[i : i + 1], y[i : i + 1]) for i in range(3)]
    for batch in (3, None):
        specs = [tf.TensorSpec([batch, *each.shape[1:]], tf.int32) for each in (x, y)]
        losses = tensorflow.function(lambda x, y: tso.per_example_losses(loss(x, y)), specs)
        np.testing.assert_allclose(losses(x, y), alone, 1e-5)
