"""Per-example gradients in a `tf.function`, where the first gradient changes the forward loop."""

import numpy as np
import pytest
import tensorflow as tf

import tfsafeops as tso
from tests.layers.reference import (
    BATCH,
    FEATURES,
    STEPS,
    TOLERANCE,
    assert_all_close,
    normal,
    twins,
)
from tests.support import needs_tf2
from tfsafeops._tf.tensors import backing_variable

pytestmark = [pytest.mark.eager, needs_tf2, pytest.mark.slow]

X = normal(BATCH, STEPS, FEATURES)


def losses(layer, x):
    return tf.reduce_sum(tf.sin(layer(x)[0]), [1, 2])


WAYS = {
    "directly": losses,
    "nested": lambda layer, x: tf.function(losses, autograph=False)(layer, x),
    "cond": lambda layer, x: tf.cond(tf.size(x) > 0, lambda: losses(layer, x), lambda: x[:, 0, 0]),
}


@pytest.mark.parametrize(
    "way, method, jit_compile",
    [
        ("directly", "loop", False),
        ("directly", "one_pass", True),
        ("nested", "one_pass", False),
        ("cond", "loop", False),
    ],
)
def test_rows_and_then_the_plain_gradient(way, method, jit_compile):
    ours, stock = twins("gru_reset_after")
    weights = list(map(backing_variable, ours.weights))

    @tf.function(
        input_signature=[tf.TensorSpec([None, None, FEATURES], tf.float64)],
        autograph=False,
        jit_compile=jit_compile,
    )
    def step(x):
        ys = WAYS[way](ours, x)
        return ys, tso.per_example_gradients(ys, weights, method=method), tf.gradients(ys, weights)

    with tf.GradientTape(persistent=True) as tape:
        ys = tf.unstack(losses(stock, X))
    rows = [np.stack(each) for each in zip(*(tape.gradient(y, stock.weights) for y in ys))]
    assert_all_close(step(X), [np.stack(ys), rows, [each.sum(0) for each in rows]], TOLERANCE)


def test_a_gradient_leaves_one_forward_loop_to_run():
    layer = twins("lstm")[0]

    def step(x):
        ys = losses(layer, x)
        return [ys, *tf.gradients(ys, x)]

    graph = tf.function(step, autograph=False).get_concrete_function(X).graph
    outputs = [output.op.name for output in graph.outputs]
    needed = tf.compat.v1.graph_util.extract_sub_graph(graph.as_graph_def(), outputs)
    assert sum("While" in node.op for node in needed.node) == 2  # and one backward
