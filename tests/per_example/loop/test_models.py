"""On any model, row i equals `tf.gradients(ys[i], xs)` in the same run."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.per_example.loop import models
from tests.per_example.loop.rows import check_rows, looped_rows, trainable
from tests.support import TF1, control_flow, needs_contrib, weight

BOTH = [
    models.conds,
    models.graph_network_on_an_lstm,
    models.map_in_scan,
    models.embedding_in_a_loop,
    models.python_and_custom_gradients,
]
USUAL = [
    models.batch_norm_and_dropout,
    models.dynamic_rnn,
    models.keras_lstm,
    models.growing_state_and_random_length,
    models.complex_intermediates,
    models.nested_functions,
]
V1_MACHINERY = [
    models.array_without_a_loop,
    models.raw_rnn,
    models.keras_gru,
    models.three_loops_of_varying_length,
    models.loops_and_conds_in_a_loop,
    models.loops_in_both_branches,
    models.recomputed_loop,
]

# Each TensorFlow runs every model that suits its usual control flow, and a few under the other.
CASES = [
    *((1, model) for model in (BOTH + USUAL + V1_MACHINERY if TF1 else BOTH[:3])),
    *((2, model) for model in (BOTH[:3] if TF1 else BOTH + USUAL)),
    pytest.param(1, models.fused_cell, marks=needs_contrib),
]


def check_model(model):
    x = tf.placeholder(tf.float32, [None, models.STEPS, models.WIDTH])
    outputs = model(x)
    ys = tf.reduce_sum(tf.sin(outputs + 1), list(range(1, outputs.shape.rank)))
    feed = {x: np.random.RandomState(0).normal(size=[3, models.STEPS, models.WIDTH])}
    check_rows(looped_rows(ys, trainable()), ys, trainable(), feed)


@pytest.mark.slow
@pytest.mark.parametrize("version, model", CASES)
def test_rows_equal_the_definition(version, model):
    with control_flow(version):
        check_model(model)


programs = st.recursive(
    st.sampled_from([("scale",), ("drop",), ("mix",)]),
    lambda inner: st.one_of(
        st.tuples(st.just("loop"), inner, st.integers(0, 2)),
        st.tuples(st.just("map"), inner),
        st.tuples(st.sampled_from(["toss", "then"]), inner, inner),
    ),
    max_leaves=3,
)


def interpret(program, h, w):
    """Apply a nest of loops and conds to `h`, whose shape it keeps."""
    kind, *parts = program

    def part(index, value):
        return tf.reshape(interpret(parts[index], value, w), tf.shape(value))

    def loop_step(count, value):
        return count + 1, tf.ensure_shape(part(0, value), h.shape)

    result = {
        "scale": lambda: tf.sin(h * w) + h,
        "drop": lambda: h + tf.nn.dropout(h * w, rate=0.3),
        "mix": lambda: tf.tanh(models.centred(h)),
        "loop": lambda: tf.while_loop(lambda count, _: count < parts[1], loop_step, (0, h))[1],
        "map": lambda: tf.map_fn(lambda row: part(0, row[None])[0], h),
        "toss": lambda: tf.cond(
            tf.random_uniform([]) < 0.5, lambda: part(0, h), lambda: part(1, h)
        ),
        "then": lambda: part(1, part(0, h)),
    }[kind]()
    return tf.ensure_shape(result, h.shape)


# Shrinking would take minutes.
@pytest.mark.slow
@hypothesis.settings(max_examples=5, phases=[hypothesis.Phase.generate])
@hypothesis.given(programs)
def test_random_nests_of_v1_loops_and_conds(program):
    with tf.Graph().as_default(), control_flow(1):
        tf.set_random_seed(0)
        w = weight("w", models.WIDTH)
        check_model(lambda x: interpret(("loop", program, 2), x * w, w))
