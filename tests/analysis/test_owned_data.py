"""What is proved for a caller that owns the data, and what is found where it is not."""

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

from tests.per_example.checker import quick_only
from tests.support import control_flow, needs_contrib, needs_keras_2, run, session, weight
from tfsafeops._analysis.findings import Kind
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._privacy.sums import prove

BOUND = 0.05


class Sentences:
    """Five of them, with junk past each one's end."""

    def __init__(self, steps=None):
        random = np.random.RandomState(0)
        self.x = tf.placeholder(tf.float32, [None, steps, 3], "x")
        self.lengths = tf.placeholder(tf.int32, [None], "lengths")
        self.others = tf.placeholder(tf.int32, [None], "others")
        self.tags = tf.placeholder(tf.int32, [None, steps], "tags")
        self.data = {
            self.x: random.randn(5, 4, 3),
            self.lengths: np.array([2, 4, 1, 3, 2]),
            self.others: np.array([4, 1, 3, 2, 3]),
            self.tags: random.randint(3, size=(5, 4)),
        }
        self.hidden = tf.tanh(tf.tensordot(self.x, weight("kernel", 3, 3), 1))
        self.first = self.hidden[:, 0]

    def proof(self, loss, **options):
        return prove(loss, tf.trainable_variables(), list(self.data), **options)


def kinds(proof):
    return {each.kind for each in proof.findings}


def assert_as_if_alone(s, loss):
    proof = s.proof(loss)
    assert proof.findings == []
    clipped = proof.clipped_sums(BOUND, caller_reruns=True, never_empty=True)
    plain = list(map(tf.convert_to_tensor, tf.gradients(loss, tf.trainable_variables())))
    with session() as opened:
        sums, holds = opened.run([clipped.sums, clipped.holds], s.data)
        rows = [opened.run(plain, {k: v[[i]] for k, v in s.data.items()}) for i in range(5)]
    rows = [np.concatenate([each.ravel() for each in row]) for row in rows]
    expected = sum(row * min(1, BOUND / np.linalg.norm(row)) for row in rows)
    assert holds
    np.testing.assert_allclose(np.concatenate([x.ravel() for x in sums]), expected, atol=1e-5)


def attention(s):
    mask = tf.cast(s.tags > 0, tf.float32)
    scores = tf.matmul(s.hidden, s.hidden, transpose_b=True) - 9 * (1 - mask[:, None])
    return tf.reduce_mean(tf.sin(tf.nn.softmax(scores) @ s.x))


def penalty(s):
    slopes = tf.gradients(tf.sin(s.hidden), s.x)[0]
    return tf.reduce_mean(tf.square(slopes))


SEPARATE = {
    "attention with a fed mask": attention,
    "a mean over the padding": lambda s: tf.reduce_mean(tf.sin(s.hidden)),
    "the last entry": lambda s: tf.reduce_sum(s.hidden[:, -1], 1),
    "a derivative by the inputs": penalty,
    "a public table": lambda s: tf.reduce_mean(
        s.first @ tf.placeholder_with_default(tf.eye(3), [3, None])
    ),
}


@pytest.mark.parametrize("name", quick_only(["attention with a fed mask"], SEPARATE))
def test_widths_and_other_feeds_are_public(name):
    s = Sentences(4 if name == "a derivative by the inputs" else None)
    assert_as_if_alone(s, SEPARATE[name](s))


def decoded(s, attends=False, lengths=None, **options):
    parts, cell = tensorflow.contrib.seq2seq, tf.nn.rnn_cell.BasicRNNCell(3)
    if attends:
        cell = parts.AttentionWrapper(cell, parts.BahdanauAttention(2, s.hidden, s.others), 3)
    start = cell.zero_state(tf.shape(s.x)[0], tf.float32)
    helper = parts.TrainingHelper(s.hidden, s.lengths if lengths is None else lengths)
    decoder = parts.BasicDecoder(cell, helper, start)
    outputs, state, _ = parts.dynamic_decode(decoder, **options)
    return outputs.rnn_output, state


def masked_sum(outputs, lengths):
    mask = tf.sequence_mask(lengths, tf.shape(outputs)[1], tf.float32)
    return tf.reduce_sum(tf.sin(outputs[..., 0] + 1) * mask, 1)


def translation(s):
    longest = tf.reduce_max(s.lengths)
    logits, _ = decoded(s, attends=True, impute_finished=True, maximum_iterations=longest)
    mask = tf.sequence_mask(s.lengths, dtype=tf.float32)
    return tensorflow.contrib.seq2seq.sequence_loss(logits, s.tags[:, :longest], mask)


def tagger(s):
    return -tf.reduce_mean(
        tensorflow.contrib.crf.crf_log_likelihood(s.hidden, s.tags, s.lengths)[0]
    )


FROM_CONTRIB = {
    "masked outputs": lambda s: masked_sum(decoded(s)[0], s.lengths),
    "outputs that end in zeros": lambda s: tf.reduce_sum(
        decoded(s, impute_finished=True)[0], [1, 2]
    ),
    "a state that stops": lambda s: tf.reduce_sum(decoded(s, impute_finished=True)[1], 1),
    "three steps at most": lambda s: masked_sum(decoded(s, maximum_iterations=3)[0], s.lengths),
    "one length for all": lambda s: tf.reduce_mean(
        decoded(s, lengths=tf.ones_like(s.lengths) * tf.shape(s.x)[1])[0]
    ),
    "translation": translation,
    "a CRF": tagger,
}


@needs_contrib
@pytest.mark.parametrize("name", quick_only(["masked outputs"], FROM_CONTRIB))
def test_decoders_and_taggers(name):
    s = Sentences()
    assert_as_if_alone(s, FROM_CONTRIB[name](s))


OUTLIVED = {
    "no mask": lambda s: tf.reduce_sum(decoded(s)[0], [1, 2]),
    "another mask": lambda s: masked_sum(decoded(s)[0], s.others),
    "as many steps as examples": lambda s: tf.reduce_sum(
        decoded(s, lengths=tf.fill(tf.shape(s.lengths), tf.minimum(tf.size(s.lengths), 3)))[0],
        [1, 2],
    ),
    "a state that runs on": lambda s: decoded(s)[1][:, 0],
    "the last output": lambda s: decoded(s, impute_finished=True)[0][:, -1, 0],
    "a mean over the steps": lambda s: tf.reduce_mean(decoded(s, impute_finished=True)[0], [1, 2]),
    "the steps of the shortest": lambda s: masked_sum(
        decoded(s, maximum_iterations=tf.reduce_min(s.lengths))[0], s.lengths
    ),
    "the steps of other lengths": lambda s: masked_sum(
        decoded(s, maximum_iterations=tf.reduce_max(s.others))[0], s.lengths
    ),
}


@needs_contrib
@pytest.mark.parametrize("name", quick_only(["no mask", "another mask"], OUTLIVED))
def test_a_decoder_whose_steps_the_others_decide_is_not_proved(name):
    s = Sentences()
    losses = OUTLIVED[name](s)
    proof = s.proof(losses)
    assert proof.findings and not proof.refusals
    with session() as opened:
        alone = [opened.run(losses, {k: v[[i]] for k, v in s.data.items()}) for i in range(5)]
        assert not np.allclose(opened.run(losses, s.data), np.ravel(alone), atol=1e-4)


@needs_keras_2
@pytest.mark.parametrize("version", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_unrolled_steps_that_skip_their_masks(version):
    with control_flow(version), tf.variable_scope("", use_resource=True):
        s = Sentences(4)
        cell, steps = tf.nn.rnn_cell.BasicRNNCell(2), tf.unstack(s.hidden, axis=1)[:2]
        outputs, state = tf.nn.static_rnn(cell, steps, dtype=tf.float32, sequence_length=s.lengths)
        assert_as_if_alone(s, tf.reduce_sum(tf.sin(outputs[1]) + state, 1))


def test_a_shortcut_that_differs_from_the_mask_is_not_proved():
    s = Sentences()
    old, new, longest = s.first, s.hidden[:, 1], tf.reduce_max(s.lengths)

    def is_proved(test, shortcut, time=2, lengths=s.lengths):
        chosen = tf.cond(test, lambda: shortcut, lambda: tf.where(lengths <= time, old, new))
        return s.proof(tf.reduce_sum(chosen, 1)).is_proved

    assert is_proved(longest <= 2, old) and is_proved(tf.reduce_min(s.lengths) > 2, new)
    assert not is_proved(longest <= 2, new)
    assert not is_proved(longest > 2, new)
    assert not is_proved(longest <= 2, old, time=1)
    assert not is_proved(longest <= 2, old, lengths=s.others)


def test_rows_that_are_picked_in_a_branch_are_checked_there():
    s = Sentences()
    taken = tf.placeholder(tf.bool, [])

    def last():
        rows = tf.range(tf.shape(s.x)[0]) * tf.shape(s.x)[1] + s.lengths - 1
        return tf.gather(tf.reshape(s.x, [-1, 3]), rows)

    with control_flow(1):
        inner = tf.cond(taken, lambda: tf.cond(taken, last, lambda: s.x[:, 1]), lambda: s.x[:, 0])
        proof = s.proof(tf.reduce_sum(inner * s.first, 1))
        holds = proof.clipped_sums(BOUND, caller_reruns=True, never_empty=True).holds
    reaches_back = {**s.data, s.lengths: [2, 0, 1, 3, 2]}
    with session() as opened:
        assert opened.run(holds, {**s.data, taken: True})
        assert opened.run(holds, {**reaches_back, taken: False})
        assert not opened.run(holds, {**reaches_back, taken: True})


def normalised(rows):
    return tf.nn.batch_normalization(rows, *tf.nn.moments(rows, 0), None, None, 1e-3)


def opaque(rows):
    return tf.reshape(tf.py_func(lambda each: np.tanh(each), [rows], tf.float32), [-1, 3])


def sum_of_growing_array(s):
    def step(time, array):
        return time + 1, array.write(time, s.first)

    start = 0, tf.TensorArray(tf.float32, 0, dynamic_size=True)
    _, array = tf.while_loop(lambda time, _: time < tf.shape(s.x)[0], step, start)
    return tf.reduce_sum(array.stack(), 0)


COMPARING = {
    "batch norm": lambda s: normalised(s.first),
    "batch norm over tokens": lambda s: normalised(tf.reshape(s.hidden, [-1, 3])),
    "fused batch norm": lambda s: tf.nn.fused_batch_norm(s.hidden[:, None], [1.0] * 3, [0.0] * 3)[
        0
    ],
    "batch norm behind an unknown op": lambda s: normalised(opaque(s.x[:, 0])) * s.first,
    "in-batch negatives": lambda s: tf.nn.log_softmax(s.first @ tf.transpose(s.hidden[:, 1])),
    "distances between examples": lambda s: s.first[:, None] - s.first[None],
    "a baseline": lambda s: s.first * (s.x[:, 0] - tf.reduce_mean(s.x)),
    "a softmax over the batch": lambda s: tf.nn.softmax(s.first, 0),
}
ONLY_UNPROVED = {
    "an unknown op": (Kind.UNKNOWN_OP, lambda s: opaque(s.x[:, 0]) * s.first),
    "a weighted mean behind one": (
        Kind.UNKNOWN_OP,
        lambda s: opaque(s.x[:, 0]) * s.first / tf.reduce_sum(tf.to_float(s.lengths)),
    ),
    "a mask that makes a mean behind one": (
        Kind.UNKNOWN_OP,
        lambda s: (
            opaque(s.x[:, 0]) * s.first * tf.where_v2(s.x[:, 0] > 0, 1 / tf.reduce_sum(s.x), 0)
        ),
    ),
    "a mean that is added to each loss": (
        Kind.MIXES,
        lambda s: 2 * (s.first + tf.reduce_mean(tf.square(s.hidden))),
    ),
    "an array with an element for each example": (Kind.BATCH_SIZE, sum_of_growing_array),
    "a row for each position": (
        Kind.POSITION,
        lambda s: s.first * tf.placeholder(tf.float32, [None, 3]),
    ),
    "noise that anyone can draw": (
        Kind.POSITION,
        lambda s: (
            s.first * tf.random.stateless_normal(tf.shape(s.first), tf.placeholder(tf.int32, [2]))
        ),
    ),
    "a weight without a rule": (
        Kind.NO_RULE,
        lambda s: s.first * tf.custom_gradient(lambda w: (2 * w, tf.abs))(weight("w", 3) + 0),
    ),
}


@pytest.mark.parametrize("name", COMPARING)
def test_a_known_comparison_of_examples_is_a_refusal(name):
    s = Sentences(4)
    proof = s.proof(tf.reduce_mean(tf.sin(COMPARING[name](s))))
    assert {each.kind for each in proof.refusals} == {Kind.COMPARES}
    assert ("layer or group norm" in str(proof.error())) == ("batch norm" in name)


@pytest.mark.parametrize("name", ONLY_UNPROVED)
def test_what_is_merely_not_proved_is_none(name):
    s, (kind, build) = Sentences(), ONLY_UNPROVED[name]
    proof = s.proof(tf.reduce_sum(build(s), 1))
    assert kind in kinds(proof) and not proof.refusals


def test_losses_that_are_not_the_rows_are_not_proved():
    s = Sentences(4)
    for losses in (
        tf.reduce_sum(tf.reshape(s.first, [-1, 6]), 1),
        tf.reduce_sum(
            tf.transpose(tf.placeholder_with_default(s.x, [None] * 3), [1, 0, 2]), [1, 2]
        ),
        tf.unsorted_segment_mean(s.first[:, 0], s.lengths, 5),
    ):
        assert not s.proof(losses * weight(f"scale{id(losses)}")).is_proved


def test_a_session_runs_only_the_writes_that_the_loss_or_the_model_asks_for():
    s = Sentences()
    loss, average = tf.reduce_mean(s.first), weight("average", trainable=False)
    tf.train.GradientDescentOptimizer(1.0).minimize(loss)
    update = tf.assign(average, tf.reduce_mean(s.x))
    assert s.proof(loss).is_proved
    with tf.control_dependencies([update]):
        waiting = tf.identity(loss)
    assert kinds(s.proof(waiting)) == {Kind.WRITES}
    assert s.proof(waiting, metrics=[average]).is_proved
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
    assert kinds(s.proof(loss)) == {Kind.WRITES}


@pytest.mark.parametrize("owns_the_data", [False, True])
@pytest.mark.parametrize("reduce, views", [(tf.reduce_mean, 2), (lambda losses: losses, 1)])
def test_a_step_views_its_graph_once_before_the_losses_are_split_and_once_after(
    monkeypatch, owns_the_data, reduce, views
):
    s, viewed, stock = Sentences(4), [], ForwardGraph.__init__
    monkeypatch.setattr(ForwardGraph, "__init__", lambda *a: viewed.append(stock(*a)))
    last = weight("last", 3, 1, use_resource=True)

    @tf.function(autograph=False)
    def step(x):
        losses = tf.function(lambda h: (h @ last)[:, 0], autograph=False)(x)
        return prove(reduce(losses), [last], [x] if owns_the_data else None).clipped_sums(1.0).sums

    step(s.x[:, 0])
    assert len(viewed) == views


IN_A_CALL = {
    "a guess": lambda h, w: tf.gather(tf.reshape(h * w, [-1]), 3 * tf.range(tf.shape(h)[0])),
    "a norm": lambda h, w: tf.reduce_sum(h * w / tf.norm(w), 1),
    "a penalty": lambda h, w: tf.nn.l2_loss(w) + tf.reduce_sum(w),
}


@pytest.mark.parametrize("name", IN_A_CALL)
@pytest.mark.quick_cases(1)
def test_a_call_that_is_copied_into_its_caller_takes_no_third_view(monkeypatch, name):
    viewed, stock = [], ForwardGraph.__init__
    monkeypatch.setattr(ForwardGraph, "__init__", lambda *a: viewed.append(stock(*a)))
    w, x = weight("w", 3, use_resource=True), tf.placeholder(tf.float32, [None, 3])

    @tf.function(autograph=False)
    def step(x):
        hidden, call = tf.tanh(x * w), tf.function(IN_A_CALL[name], autograph=False)
        losses = tf.sin(call(hidden, 2 * w) + hidden[:, 1])
        proof = prove(tf.reduce_mean(losses), [w])
        assert len(proof.plan.graph.copies) == 1 and len(viewed) == 2
        return proof.clipped_sums(BOUND).sums[0], [tf.gradients(losses[i], w)[0] for i in range(2)]

    total, rows = run(step(x), {x: [[1, 2, -1], [0.5, -2, 1]]})
    scales = np.minimum(1, BOUND / np.linalg.norm(rows, axis=1))
    np.testing.assert_allclose(total, scales @ rows, 1e-4)
