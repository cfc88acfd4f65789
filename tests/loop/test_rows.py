"""Row i equals `tf.gradients(ys[i], xs)` in the same run."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.loop import models
from tests.loop.rows import assert_same_rows, defined_rows, looped_rows, trainable
from tests.support import needs_contrib, session

BATCH = 3

MODELS = [
    models.batch_norm_and_dropout,
    models.conds,
    models.array_without_a_loop,
    models.stacked_dynamic_rnn,
    models.raw_rnn,
    models.keras_lstm_and_gru,
    pytest.param(models.fused_cell, marks=needs_contrib),
    models.graph_network_on_an_lstm,
    models.map_in_scan,
    models.three_loops_of_varying_length,
    models.loops_and_conds_in_a_loop,
    models.loops_in_both_branches,
    models.growing_state_and_random_length,
    models.embedding_in_a_loop,
    models.python_and_custom_gradients,
    models.recomputed_loop,
    models.complex_intermediates,
    models.nested_functions,
]


@pytest.mark.parametrize("model", MODELS)
def test_rows_equal_the_definition(either_control_flow, model):
    x = tf.placeholder(tf.float32, [None, models.STEPS, models.WIDTH])
    outputs = model(x)
    ys = tf.reduce_sum(tf.sin(outputs + 1), tf.range(1, tf.rank(outputs)))
    ys.set_shape([None])
    # The first row cannot be spoilt by an earlier one, so the last two are checked.
    fetches = [looped_rows(ys, trainable())[-2:], defined_rows(ys[-2:], trainable(), 2)]
    feed = {x: np.random.RandomState(0).normal(size=[BATCH, models.STEPS, models.WIDTH])}
    with session() as opened:
        for _ in range(2):
            assert_same_rows(*opened.run(fetches, feed))
