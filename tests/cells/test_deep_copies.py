import copy

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.cells import zoo
from tests.cells.zoo import UNITS, rnn_cell, unroll, variables
from tests.support import needs_contrib, run, session

CANNOT_COPY = (TypeError, NotImplementedError)


def encode_twice(cell, copy_of=copy.deepcopy):
    """What a bucketed model does: each bucket encodes with a new copy and decodes with `cell`."""
    results = []
    for reuse in (None, True):
        with tf.variable_scope("model", reuse=reuse):
            encoded, _ = unroll(copy_of(cell), scope="encoder")
            results.append(unroll(cell, encoded, scope="decoder")[0])
    return results


def dropped(cell):
    return tso.RecurrentDropoutWrapper(cell, 0.5, training=tf.placeholder_with_default(False, []))


def gru():
    return rnn_cell.GRUCell(UNITS)


def assert_buckets_agree(make):
    first, second = run(encode_twice(make()))
    np.testing.assert_array_equal(first, second)
    found = variables()
    with tf.Graph().as_default():
        encode_twice(make(), lambda _: make())
        assert found == variables()


@pytest.mark.parametrize(
    "make",
    [
        lambda: tso.multi_rnn_cell(gru, 2),
        pytest.param(
            lambda: tso.multi_rnn_cell(dropped(gru()), 2, share_weights=True),
            marks=pytest.mark.slow,
        ),
        lambda: dropped(rnn_cell.LSTMCell(UNITS)),
    ],
    ids=["stack", "tied", "wrapper"],
)
def test_our_cells_can_be_copied_after_use(make):
    assert_buckets_agree(make)


@pytest.mark.regression
@pytest.mark.parametrize(
    "make",
    [
        gru,
        pytest.param(
            lambda: rnn_cell.DropoutWrapper(rnn_cell.MultiRNNCell([gru(), zoo.CachesLazily()])),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["one", "wrapped_stack"],
)
def test_stock_cells_under_the_patch(make):
    with tso.patch():
        assert_buckets_agree(make)
    with tf.Graph().as_default(), pytest.raises(CANNOT_COPY):
        encode_twice(make())


def test_a_copy_keeps_what_is_shared():
    stack = tso.multi_rnn_cell(gru, 2)
    unroll(stack)
    first, second = copy.deepcopy([stack, stack])
    assert first is second is not stack and not first.weights
    unroll(first, scope="copy")
    assert not copy.deepcopy(first).weights


def test_keras_cells_cannot_be_found_again_by_name():
    with pytest.raises(tso.InvalidArgumentError, match="reuse=True.*Keras' GRUCell"):
        encode_twice(tso.multi_rnn_cell(lambda: tf.keras.layers.GRUCell(UNITS), 2))


@needs_contrib
@pytest.mark.slow
@pytest.mark.parametrize("patched", [False, True])
def test_a_bucketed_model_shares_its_weights_between_buckets(patched):
    import tensorflow

    seq2seq = tensorflow.contrib.legacy_seq2seq
    tokens, ones = [tf.constant([1, 2])] * 2, [tf.ones([2])] * 2

    def losses(cell):
        def model(source, target):
            return seq2seq.embedding_attention_seq2seq(source, target, cell, 5, 5, UNITS)

        return seq2seq.model_with_buckets(tokens, tokens, tokens, ones, [(2, 2)] * 2, model)[1]

    if patched:
        with tso.patch():
            both = losses(rnn_cell.MultiRNNCell([gru(), gru()]))
    else:
        both = losses(tso.multi_rnn_cell(gru, 2))
    with session(zoo.UNOPTIMISED) as opened:
        first, second = opened.run(both)
    assert first == second
    assert sum("gates/kernel" in name for name, _ in variables()) == 4
