"""The oracles and inputs that the layer's tests share."""

import numpy as np
import tensorflow
import tensorflow.compat.v1 as tf

from tests.support import TF1, session

keras = tensorflow.keras
BATCH, STEPS, FEATURES, UNITS = 4, 5, 3, 2

# Right padding, left padding, holes, and nothing at all.
PRESENT = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)


def normal(*shape, seed=0, dtype="float64"):
    return np.random.RandomState(seed).normal(size=shape).astype(dtype)


def fed(value, known=1):
    """`value` as a tensor of which only the last `known` axes have static sizes."""
    shape = [None] * (value.ndim - known) + list(value.shape[value.ndim - known :])
    return tf.placeholder_with_default(value, shape)


def random_weights(layer, seed=0):
    return [
        normal(*w.shape.as_list(), seed=seed + i, dtype=w.dtype.as_numpy_dtype)
        for i, w in enumerate(layer.weights)
    ]


def quick_session():
    """Without Grappler, which takes longer than these small graphs run."""
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return session(config)


def load(opened, layer, values):
    feed = {w.initializer.inputs[1]: value for w, value in zip(layer.weights, values)}
    opened.run([w.initializer for w in layer.weights], feed)


def weighted_sum(outputs):
    """A loss for each example, in which every element of every output has its own weight."""
    total = 0
    for k, output in enumerate(tf.nest.flatten(outputs)):
        ramp = tf.cast(tf.range(tf.size(output)) + k, output.dtype)
        weighted = output * tf.reshape(tf.cos(ramp), tf.shape(output))
        total += tf.reduce_sum(weighted)
    return total


def assert_all_close(actual, expected, tolerance=1e-10):
    actual, expected = tf.nest.flatten(actual), tf.nest.flatten(expected)
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=False)


def numpy_lstm(x, kernel, recurrent_kernel, bias, masks):
    """The output sequence under the installed Keras' default activations."""

    def gate(z):
        return np.clip(0.2 * z + 0.5, 0, 1) if TF1 else 1 / (1 + np.exp(-z))

    batch, units = len(x), len(recurrent_kernel)
    on_x = np.broadcast_to(masks.get("input", 1), (batch, 4, x.shape[2]))
    on_h = np.broadcast_to(masks.get("recurrent", 1), (batch, 4, units))
    h = c = np.zeros((batch, units))
    outputs = []
    for now in x.swapaxes(0, 1):
        i, f, g, o = (
            np.einsum("bgm,mgn->gbn", now[:, None] * on_x, kernel.reshape(-1, 4, units))
            + np.einsum("bgm,mgn->gbn", h[:, None] * on_h, recurrent_kernel.reshape(-1, 4, units))
            + bias.reshape(4, 1, units)
        )
        c = gate(f) * c + gate(i) * np.tanh(g)
        h = gate(o) * np.tanh(c)
        outputs.append(h)
    return np.stack(outputs, 1)
