"""Comparisons that the gradient tests share."""

import numpy as np
import tensorflow.compat.v1 as tf


def colocated(*args, **kwargs):
    return tf.gradients(*args, colocate_gradients_with_ops=True, **kwargs)


def without_rewrites():
    """A config in which stock gradients are an oracle, since Grappler leaves them alone."""
    config = tf.ConfigProto(device_count={"CPU": 2}, operation_timeout_in_ms=60_000)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


def dense(gradients):
    def densify(gradient):
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient
        return tf.unsorted_segment_sum(gradient.values, gradient.indices, gradient.dense_shape[0])

    return [densify(gradient) for gradient in gradients if gradient is not None]


def assert_close(got, expected):
    assert len(got) == len(expected) > 0
    for one, other in zip(got, expected):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5 * np.abs(other).max())


def fixed_session(config):
    """A session whose variables have the same values in every graph that names them alike."""
    opened = tf.Session(config=config)
    random = np.random.RandomState(0)
    variables = tf.global_variables()
    values = {v.initializer.inputs[1]: random.uniform(-0.5, 0.5, v.shape) for v in variables}
    opened.run([v.initializer for v in variables], values)
    return opened
