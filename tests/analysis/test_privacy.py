"""What the proof behind `clipped_gradient_sum` accepts, warns of and refuses."""

import warnings

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import quick_only
from tests.support import control_flow, needs_keras_2, session, weight

LENGTHS = np.int32([5, 3, 2, 3])


class Sequences:
    """A batch that is padded, with junk, to its longest sequence. That is the first."""

    def __init__(self):
        self.x = tf.placeholder(tf.float32, [None, None, 2], "x")
        self.lengths = tf.placeholder(tf.int32, [None], "lengths")
        self.labels = tf.placeholder(tf.int32, [None, None], "labels")
        self.batch, self.steps = tf.shape(self.x)[0], tf.shape(self.x)[1]
        self.hidden = tf.tanh(tf.tensordot(self.x, weight("kernel", 2, 3), 1) + weight("bias", 3))
        self.ys = tf.reduce_sum(self.hidden[:, 0], 1)
        self.mask = tf.sequence_mask(self.lengths, self.steps, tf.float32)

    def feed(self, rows):
        x = np.random.RandomState(0).randn(4, 5, 2)
        x[np.arange(5) >= LENGTHS[:, None]] = 0.7
        x = x[rows, : LENGTHS[rows].max()]
        return {self.x: x, self.labels: x.argmax(2), self.lengths: LENGTHS[rows]}


def number(tensor):
    return tf.cast(tensor, tf.float32)


def looped(s, limit, frozen=False, carried=tf.identity):
    def step(time, h):
        h = carried(h)
        following = tf.sin(h + s.hidden[:, 0])
        return time + 1, tf.where(time < s.lengths, following, h) if frozen else following

    return tf.while_loop(lambda time, _: time < limit, step, (0, s.hidden[:, 0]))[1]


def rnn(s, masked=True):
    cell = tf.nn.rnn_cell.DropoutWrapper(tf.nn.rnn_cell.LSTMCell(3), 1.0)
    return tf.nn.dynamic_rnn(cell, s.hidden, s.lengths if masked else None, dtype=tf.float32)


def both_ways(s):
    cells = tf.nn.rnn_cell.BasicRNNCell(2), tf.nn.rnn_cell.GRUCell(2)
    outputs, _ = tf.nn.bidirectional_dynamic_rnn(*cells, s.x, s.lengths, dtype=tf.float32)
    return tf.reduce_sum(tf.concat(outputs, 2), 1)


def token_losses(s, hidden):
    logits = tf.reshape(hidden, [-1, 3]) @ weight("out", 3, 4) + weight("out_bias", 4)
    labels = tf.reshape(tf.argmax(s.x, 2), [-1])
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    return tf.reshape(losses * tf.reshape(s.mask, [-1]), [s.batch, -1])


def labelled(s, hidden, labels, lengths):
    logits = tf.tensordot(hidden, weight("out", 3, 4), 1) + weight("out_bias", 4)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    return losses * tf.sequence_mask(lengths, tf.shape(labels)[1], tf.float32)


def next_token(s):
    cell, lengths = tf.nn.rnn_cell.GRUCell(3), s.lengths - 1
    hidden, _ = tf.nn.dynamic_rnn(cell, s.x[:, :-1], lengths, dtype=tf.float32)
    return labelled(s, hidden, s.labels[:, 1:], lengths)


def last_step(s, stride):
    return tf.gather(tf.reshape(s.hidden, [-1, 3]), tf.range(s.batch) * stride + s.lengths - 1)


PRIVATE = {
    "the first step": lambda s: s.ys,
    "a masked sum": lambda s: tf.reduce_sum(s.hidden * s.mask[..., None], 1),
    "a masked mean": lambda s: (
        tf.reduce_sum(s.hidden[..., 0] * s.mask, 1) / tf.reduce_sum(s.mask, 1)
    ),
    "masked by a choice": lambda s: tf.where_v2(
        tf.sequence_mask(s.lengths, s.steps), s.hidden[..., 0], 0.0
    ),
    "masked by a product": lambda s: tf.matmul(s.mask[:, None], s.hidden),
    "flattened tokens": lambda s: token_losses(s, s.hidden),
    "the last step": lambda s: last_step(s, s.steps),
    "the last step by tuples": lambda s: tf.gather_nd(
        s.hidden, tf.stack([tf.range(s.batch), s.lengths - 1], 1)
    ),
    "a table of positions": lambda s: (s.hidden[..., 0] + weight("places", 9)[: s.steps]) * s.mask,
    "a state that stops": lambda s: looped(s, tf.reduce_max(s.lengths), frozen=True),
    "our layer": lambda s: labelled(
        s, tso.gru_layer(3, return_sequences=True)(s.x), s.labels, s.lengths
    ),
    "our layer's masked state": lambda s: tso.lstm_layer(3)(
        s.x, mask=tf.sequence_mask(s.lengths, s.steps)
    ),
    "a fed rate": lambda s: s.ys * tf.placeholder_with_default(0.5, []),
}
RECURRENT = {
    "the state": lambda s: rnn(s)[1].h,
    "the outputs": lambda s: tf.sin(rnn(s)[0] + 1),
    "errors of the outputs": lambda s: (
        2 * tf.reduce_sum(tf.square(rnn(s)[0][..., :2] - s.x), [1, 2])
    ),
    "masked losses": lambda s: token_losses(s, rnn(s)[0]),
    "masked losses alone": lambda s: token_losses(s, rnn(s, masked=False)[0]),
    "both directions": both_ways,
    "fed labels": lambda s: labelled(s, rnn(s)[0], s.labels, s.lengths),
    "the next token": next_token,
    "our state, in both directions": lambda s: tf.concat(
        tso.bidirectional_dynamic_rnn(
            tf.nn.rnn_cell.GRUCell(2), tf.nn.rnn_cell.GRUCell(2), s.x, s.lengths, dtype=tf.float32
        )[1],
        1,
    ),
}
RANK = "Give it a shape"
SIZE, PADDING, POSITION = "size of the batch", "padded length", "position in the batch"
DOUBTFUL = {
    "divided by the batch size": (SIZE, lambda s: s.ys / number(s.batch)),
    "a sum of ones": (SIZE, lambda s: s.ys / tf.reduce_sum(tf.ones_like(s.ys))),
    "a cond on the batch size": (SIZE, lambda s: tf.cond(s.batch > 3, lambda: s.ys, lambda: -s.ys)),
    "as many steps as examples": (SIZE, lambda s: looped(s, s.batch)),
    "a count of tokens": (PADDING, lambda s: s.ys / number(s.steps)),
    "an unmasked sum": (PADDING, lambda s: s.hidden),
    "a mean over the padding": (PADDING, lambda s: tf.reduce_mean(s.hidden[..., 0] * s.mask, 1)),
    "a bias after the mask": (PADDING, lambda s: s.hidden * s.mask[..., None] + weight("late", 3)),
    "a softmax over steps": (PADDING, lambda s: tf.nn.softmax(s.hidden[..., 0]) * s.mask),
    "the last entry": (PADDING, lambda s: s.hidden[:, -1]),
    "reversed steps": (PADDING, lambda s: s.hidden[:, ::-1, 0] * s.mask),
    "a squared sum of padding": (
        PADDING,
        lambda s: tf.square(tf.reduce_sum(s.hidden[..., 0] * s.mask + 1, 1)),
    ),
    "steps and features scrambled": (
        PADDING,
        lambda s: tf.reshape(s.hidden, [s.batch, 3, -1])[:, 1] * s.mask,
    ),
    "a mask that is too short": (
        PADDING,
        lambda s: s.hidden[:, :-1, 0] * tf.sequence_mask(s.lengths, s.steps - 1, tf.float32),
    ),
    "a state that runs on": (
        PADDING,
        lambda s: looped(s, tf.reduce_max(s.lengths)) * number(s.lengths)[:, None],
    ),
    "a gradient that each step cuts": (
        PADDING,
        lambda s: looped(s, s.steps, True, tf.stop_gradient),
    ),
    "a loss of unknown rank": (
        RANK,
        lambda s: tf.placeholder_with_default(s.x, None) * weight("scale"),
    ),
    "as many features as examples": (SIZE, lambda s: s.hidden[:, 0, : s.batch]),
    "a step too few": (
        PADDING,
        lambda s: labelled(s, s.hidden[:, :-1], s.labels[:, 1:], s.lengths),
    ),
    "our layer's last state": (PADDING, lambda s: tso.lstm_layer(3)(s.x)),
    "our layer, backward": (
        PADDING,
        lambda s: tso.lstm_layer(1, go_backwards=True, return_sequences=True)(s.x)[..., 0] * s.mask,
    ),
    "our layer's state, under a mask that is true in the padding": (
        PADDING,
        lambda s: tso.lstm_layer(3)(s.x, mask=~tf.sequence_mask(s.lengths - 1, s.steps)),
    ),
    "a range": (POSITION, lambda s: s.ys * number(tf.range(s.batch))),
    "a running count": (SIZE, lambda s: s.ys * tf.cumsum(tf.ones_like(s.ys))),
    "a stored row each": (SIZE, lambda s: s.ys * tf.constant([1.0, -1, 2, 3])[: s.batch]),
    "noise that is never new": (
        POSITION,
        lambda s: s.ys * tf.random.stateless_normal([s.batch], [1, 2]),
    ),
}
MIXING = {
    "a value through a shape": lambda s: (
        s.ys * number(tf.size(tf.zeros([tf.reduce_max(s.lengths)])))
    ),
    "the shortest length": lambda s: tf.reduce_sum(s.hidden[:, : tf.reduce_min(s.lengths)], 1),
    "a state that stops too soon": lambda s: looped(s, tf.reduce_min(s.lengths), frozen=True),
    "a loop to the longest length": lambda s: looped(s, tf.reduce_max(s.lengths)),
    "the largest label as an index": lambda s: s.ys * tf.range(9.0)[tf.reduce_max(s.lengths)],
    "a step that the others choose": lambda s: (
        s.hidden[:, tf.reduce_max(s.lengths) - 1] * s.mask[:, :1]
    ),
    "a count of distinct values": lambda s: s.ys * number(tf.size(tf.unique(s.lengths)[0])),
    "a seed from the batch": lambda s: (
        s.ys * tf.random.stateless_normal([], [1, tf.reduce_sum(s.lengths)])
    ),
}


def clip(ys, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", tso.SafetyWarning)
        return tso.clipped_gradient_sum(ys, tf.trainable_variables(), 0.01, **options)


def error_of_removal(s, total):
    """Return how far the sum is from those of the first example and of the others, apart."""
    with session() as opened:
        whole, first, rest = (
            opened.run(total, s.feed(rows)) for rows in (slice(4), slice(1), slice(1, 4))
        )
    return max(np.abs(a - b - c).max() for a, b, c in zip(whole, first, rest) if a is not None)


def connected(tensors):
    return [each for each in tensors if each is not None]


@pytest.mark.parametrize(
    "name", quick_only(["a masked sum", "the last step", "a state that stops"], PRIVATE)
)
@pytest.mark.quick_cases(1)
def test_a_private_model_passes_and_keeps_the_bound(name):
    s = Sequences()
    with control_flow(1):
        assert error_of_removal(s, connected(clip(PRIVATE[name](s)))) < 1e-7


@needs_keras_2
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.filterwarnings("ignore::tfsafeops.FallbackWarning")
@pytest.mark.slow
def test_stock_dynamic_rnn_passes(name, version):
    with control_flow(version), tf.variable_scope("", use_resource=version == 2):
        s = Sequences()
        assert error_of_removal(s, connected(clip(RECURRENT[name](s)))) < 1e-7


MASKED = ["a masked sum", "flattened tokens", "our layer's masked state"]


@needs_keras_2
@pytest.mark.parametrize(
    "name", quick_only(MASKED[:1], [*MASKED, "the state", "the outputs", "the next token"])
)
def test_a_length_beyond_the_padding_fails_the_run(name):
    """That example would count more steps in a batch that another one makes wider."""
    with control_flow(1):
        s = Sequences()
        total = connected(clip({**PRIVATE, **RECURRENT}[name](s)))
    with session() as opened:
        opened.run(total, s.feed(slice(4)))
        with pytest.raises(tf.errors.InvalidArgumentError, match="lengths.* more than axis 1 of"):
            opened.run(total, {**s.feed(slice(4)), s.lengths: [5, 6, 2, 3]})


def test_a_length_is_not_held_against_another_axis():
    x, lengths = tf.placeholder(tf.float32, [None] * 3), tf.placeholder(tf.int64, [None])
    ys = x[:, :, 0] * weight("scale") * tf.sequence_mask(lengths, tf.shape(x)[1], tf.float32)
    with session() as opened:
        total = opened.run(clip(ys), {x: np.ones([2, 4, 1]), lengths: [4, 2]})
    np.testing.assert_allclose(total, [0.02], 1e-5)


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_dependence_on_size_padding_or_position_is_warned_of(name):
    cause, build = DOUBTFUL[name]
    with pytest.raises(tso.SafetyWarning, match=cause):
        clip(build(Sequences()))


@pytest.mark.parametrize("name", MIXING)
def test_a_dependence_on_other_examples_is_refused(name):
    with pytest.raises(tso.ExamplesMixError):
        clip(MIXING[name](Sequences()))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tfsafeops.FallbackWarning")
@pytest.mark.parametrize("name", [*DOUBTFUL, *MIXING])
def test_each_of_those_does_depend_on_the_batch(name):
    s = Sequences()
    ys = MIXING[name](s) if name in MIXING else DOUBTFUL[name][1](s)
    total = tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1e9, allow_mixing=True)
    with session() as opened:
        runs = [
            opened.run(connected(total), s.feed(rows)) for rows in ([0, 1, 2, 3], [0, 2], [1, 3])
        ]
    assert max(np.abs(whole - a - b).max() for whole, a, b in zip(*runs)) > 1e-3


def test_the_warning_is_at_the_users_line_and_the_sum_is_still_given():
    s = Sequences()
    with pytest.warns(tso.SafetyWarning, match="'share' .* size of the batch") as caught:
        total = tso.clipped_gradient_sum(
            tf.realdiv(s.ys, number(s.batch), "share"), tf.trainable_variables(), 1.0
        )
    assert [each.filename for each in caught if each.category is tso.SafetyWarning] == [__file__]
    assert len(connected(total)) == 2


@pytest.mark.filterwarnings("ignore::tfsafeops.FallbackWarning")
def test_rows_that_are_picked_where_no_run_can_check_them():
    s = Sequences()
    with control_flow(1):
        step = (0, s.hidden[:, 0])
        ys = tf.while_loop(lambda i, _: i < 1, lambda i, _: (1, last_step(s, s.steps)), step)[1]
        with pytest.warns(tso.SafetyWarning, match="cannot be checked inside"):
            total = tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1e9)
        plain = tf.gradients(ys, tf.trainable_variables())
    with session() as opened:
        found = opened.run([total, plain], {**s.feed(slice(4)), s.lengths: [5, 0, 2, 3]})
    for pair in zip(*found):
        np.testing.assert_allclose(*pair, atol=1e-5)


def test_a_clip_norm_from_the_batch():
    s = Sequences()
    xs = tf.trainable_variables()
    with pytest.warns(tso.SafetyWarning, match="clip_norm is computed from"):
        tso.clipped_gradient_sum(s.ys, xs, tf.reduce_mean(tso.per_example_gradient_norms(s.ys, xs)))


@pytest.mark.parametrize(
    "decode",
    [
        lambda text: tf.io.decode_raw(text, tf.float32),
        lambda text: tf.io.parse_tensor(text, tf.float32),
    ],
)
def test_a_batch_that_is_decoded_from_one_string(decode):
    x, kernel = tf.reshape(decode(tf.placeholder(tf.string, [])), [-1, 2]), weight("kernel", 2, 1)
    assert clip(x @ kernel)[0] is not None
    with pytest.raises(tso.ExamplesMixError):
        clip((x - tf.reduce_mean(x, 0)) @ kernel)


def test_a_batch_whose_size_is_fed():
    size = tf.placeholder(tf.int32, [])
    noise, kernel = tf.random_normal([size, 2]), weight("kernel", 2, 1)
    assert clip(noise @ kernel)[0] is not None
    for ys in (noise @ kernel / number(size), (noise - tf.reduce_mean(noise, 0)) @ kernel):
        with pytest.raises(tso.SafetyWarning, match=SIZE):
            clip(ys)


def test_a_shared_input_that_could_hold_the_batch():
    x, table = tf.placeholder(tf.float32, [None, 2]), tf.placeholder(tf.float32, [2, None])
    ys = (x * weight("scale", 2) @ table)[:, 0]
    with pytest.raises(tso.SafetyWarning, match="declare_separable"):
        clip(ys)
    tso.declare_separable(table)
    assert clip(ys)[0] is not None


def test_labels_of_unknown_rank_that_broadcast_over_the_batch():
    x, labels = tf.placeholder(tf.float32, [None, 2]), tf.placeholder(tf.float32)
    ys = tf.square(x @ weight("kernel", 2, 1) - labels)
    with pytest.warns(tso.SafetyWarning, match="Give it a shape"):
        total = tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0)
    with session() as opened:
        assert np.isfinite(opened.run(total, {x: np.ones([3, 2]), labels: np.ones([3, 1])})).all()
        with pytest.raises(tf.errors.InvalidArgumentError, match="each example reads them all"):
            opened.run(total, {x: np.ones([3, 2]), labels: np.ones(3)})


def test_a_shared_input_of_the_size_that_another_input_fixes_is_doubted():
    x, table = tf.placeholder(tf.float32, [3, 2]), tf.placeholder(tf.float32, [3, 2])
    scale = tf.Variable(1.0)
    ys = tf.matmul(tf.placeholder_with_default(x, [None, 2]) * scale, table, transpose_b=True)
    with pytest.warns(tso.SafetyWarning, match="lets every example read all"):
        tso.clipped_gradient_sum(ys, scale, 1.0)
