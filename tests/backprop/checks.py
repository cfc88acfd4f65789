"""Comparisons that the gradient tests share."""

import numpy as np
import tensorflow.compat.v1 as tf


def colocated(*args, **kwargs):
    return tf.gradients(*args, colocate_gradients_with_ops=True, **kwargs)


def strict():
    """Two devices, no soft placement, and an error rather than a hang."""
    return tf.ConfigProto(device_count={"CPU": 2}, operation_timeout_in_ms=60_000)


def without_rewrites():
    """A config in which stock gradients are an oracle, since Grappler leaves them alone."""
    config = strict()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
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


def run_from_fixed_weights(fetches, config):
    """Return values and partitions. The n-th variable of every graph gets the same values."""
    random = np.random.RandomState(0)
    variables = tf.global_variables()
    values = {v.initializer.inputs[1]: random.uniform(-0.5, 0.5, v.shape) for v in variables}
    metadata = tf.RunMetadata()
    with tf.Session(config=config) as opened:
        opened.run([v.initializer for v in variables], values)
        options = tf.RunOptions(output_partition_graphs=True)
        return opened.run(fetches, None, options, metadata), metadata.partition_graphs
