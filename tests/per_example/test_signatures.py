"""Each op that the proof lets examples pass through really keeps them apart."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, check, per_example


def _sizes(x):
    return [tf.shape(x)[0], 3, 3]


def _invertible(x):
    return x @ tf.linalg.matrix_transpose(x) + tf.eye(3, dtype=x.dtype)


def _image(x):
    return tf.cast(tf.tile(x[..., None], [1, 2, 2, 4]), tf.float32)


def _complex(x):
    return tf.complex(x, tf.square(x))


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
APART = {
    "pools": lambda x: tf.nn.avg_pool(tf.nn.max_pool(_image(x), 2, 1, "SAME"), 2, 2, "VALID"),
    "lrn": lambda x: tf.nn.lrn(_image(x)),
    "resize": lambda x: tf.image.resize_bilinear(tf.depth_to_space(_image(x), 2), [5, 5]),
    "mirror_pad": lambda x: tf.pad(x, [[0, 0], [1, 1], [0, 2]], "REFLECT"),
    "matrices": lambda x: tf.linalg.solve(tf.linalg.cholesky(_invertible(x)), tf.linalg.inv(x)),
    "determinant": lambda x: tf.linalg.det(x)[:, None] * tf.linalg.diag_part(x),
    "band": lambda x: tf.linalg.band_part(x, 1, 0) + tf.linalg.diag(x[:, 0]),
    "fft": lambda x: tf.abs(tf.signal.fft(tf.cast(_complex(x), tf.complex64))),
    "complex_matmul": lambda x: tf.real(_complex(x) @ _complex(x)),
    "activations": lambda x: (
        tf.nn.leaky_relu(x) * tf.nn.elu(x) + tf.nn.softplus(x) * tf.nn.relu6(x)
    ),
    "clip": lambda x: tf.clip_by_norm(tf.clip_by_value(x, -0.5, 0.5), 1.0, [1, 2]),
    "select_rows": lambda x: tf.where(x[:, 0, 0] > 0, x, tf.square(x)),
    "argmax": lambda x: x * tf.one_hot(tf.argmax(x, 2), 3, dtype=x.dtype),
    "sort": lambda x: tf.sort(x),
    "swish": tf.nn.swish,
    "set_diag": lambda x: tf.linalg.set_diag(x, x[:, 0]),
    "ctc": lambda x: tf.nn.ctc_loss(
        tf.SparseTensor([[0, 0], [1, 0], [2, 0]], [0, 1, 0], [3, 1]),
        tf.cast(x, tf.float32),
        [3, 2, 3],
        time_major=False,
    ),
}


def _model(function, static):
    data = Data(batch=3, static=static)
    return data, per_example(function(data.floats(3, 3) * data.weight(3, 3)))


@pytest.mark.parametrize("name", ALONG)
def test_along_the_examples_an_op_mixes(name):
    data, ys = _model(lambda x: ALONG[name](x, 0), static=True)
    assert tso.explain(ys, tf.trainable_variables())[0].method == "loop"
    with pytest.raises(tso.ExamplesMixError, match="allow_mixing=True"):
        tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0)
    check(ys, data, method="auto", reductions=False, mixes=True)


@pytest.mark.parametrize("name", ALONG)
def test_along_another_axis_it_takes_one_pass(name):
    data, ys = _model(lambda x: ALONG[name](x, 1), static=True)
    check(ys, data, reductions=False)


@pytest.mark.parametrize("name", APART)
def test_an_op_that_keeps_examples_apart_takes_one_pass(name):
    data, ys = _model(APART[name], static=False)
    check(ys, data, reductions=False)
