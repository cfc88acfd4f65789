"""An op that works along an axis mixes the examples exactly where they lie on that axis."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, check, per_example


def _sizes(x):
    return [tf.shape(x)[0], 3, 3]


# Each takes [3, 3, 3], and is told an axis: along 0 it mixes the examples, along 1 it does not.
ALONG = {
    "sum": lambda x, axis: x * tf.reduce_sum(x, axis, keepdims=True),
    "mean_dropping_the_axis": lambda x, axis: x + tf.expand_dims(tf.reduce_mean(x, axis), axis),
    "max": lambda x, axis: x - tf.reduce_max(x, axis, keepdims=True),
    "prod": lambda x, axis: x - tf.reduce_prod(x, axis, keepdims=True),
    "softmax": lambda x, axis: tf.nn.softmax(x, axis),
    "cumsum": lambda x, axis: tf.cumsum(x, axis),
    "reverse": lambda x, axis: tf.reverse(x, [axis]),
    "roll": lambda x, axis: tf.roll(x, 1, axis),
    "shift": lambda x, axis: tf.concat(tf.split(x, [1, 2], axis)[::-1], axis),
    "pad_and_slice": lambda x, axis: tf.slice(
        tf.pad(x, [[axis == other, 0] for other in range(3)]), [0] * 3, _sizes(x)
    ),
    "stride": lambda x, axis: x[(slice(None),) * axis + (slice(None, None, -1),)],
    "first": lambda x, axis: x * x[(slice(None),) * axis + (slice(1),)],
    "gather": lambda x, axis: tf.gather(x, [2, 0, 0], axis=axis),
    "restack": lambda x, axis: tf.stack(tf.unstack(x, 3, axis)[::-1], axis),
    "swap_with_last": lambda x, axis: tf.transpose(x, [[2, 1, 0], [0, 2, 1]][axis]) * x,
    "tensordot": lambda x, axis: tf.transpose(
        tf.tensordot(np.tril(np.ones([3, 3])), x, [[1], [axis]]), [[0, 1, 2], [1, 0, 2]][axis]
    ),
    "reverse_sequence": lambda x, axis: tf.reverse_sequence(x, [3, 2, 3], axis, 2 - 2 * axis),
    "regroup": lambda x, axis: tf.reshape(
        tf.reverse(tf.reshape(x, [[9, -1], [-1, 9]][axis]), [axis]), _sizes(x)
    ),
    "top_k": lambda x, axis: (
        x
        * tf.transpose(
            tf.nn.top_k(tf.transpose(x, [[2, 1, 0], [0, 2, 1]][axis]), 1)[0],
            [[2, 1, 0], [0, 2, 1]][axis],
        )
    ),
}


def _model(function):
    data = Data(batch=3, static=True)
    return data, per_example(function(data.floats(3, 3) * data.weight(3, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ALONG)
def test_along_the_examples_an_op_mixes(name):
    data, ys = _model(lambda x: ALONG[name](x, 0))
    assert tso.explain(ys, tf.trainable_variables())[0].method == "loop"
    with pytest.raises(tso.ExamplesMixError, match="allow_mixing=True"):
        tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0)
    check(ys, data, method="auto", reductions=False, mixes=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALONG)
def test_along_another_axis_it_takes_one_pass(name):
    data, ys = _model(lambda x: ALONG[name](x, 1))
    check(ys, data, reductions=False)
