"""The oracles and inputs that the layer's tests share."""

import contextlib

import numpy as np
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.support import KERAS_3, TF1, session
from tfsafeops._recurrence.compiled import FORWARD_OP
from tfsafeops._tf.tensors import backing_variable

keras = tensorflow.keras
BATCH, STEPS, FEATURES, UNITS = 4, 5, 3, 2
TOLERANCE = 1e-5 if KERAS_3 else 1e-10  # its own layers round float64 to float32

# Right padding, left padding, holes, and nothing at all.
PRESENT = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)

KINDS = {
    "lstm": (tso.lstm_layer, keras.layers.LSTM, {}),
    "gru": (tso.gru_layer, keras.layers.GRU, {"reset_after": False}),
    "gru_reset_after": (tso.gru_layer, keras.layers.GRU, {"reset_after": True}),
}


def our_layer(kind, units=UNITS, **options):
    make, _, own = KINDS[kind]
    return make(units, **own, **options)


def stock_layer(kind, units=UNITS, **options):
    _, make, own = KINDS[kind]
    return make(units, **own, **options)


def first_state(kind, dtype="float64"):
    return [normal(BATCH, UNITS, seed=k, dtype=dtype) for k in ((1, 2) if kind == "lstm" else (1,))]


def twins(kind, **options):
    """Our layer and the stock one, built eagerly with the same random weights."""
    options = {"return_sequences": True, "return_state": True, "dtype": "float64", **options}
    layers = our_layer(kind, **options), stock_layer(kind, **options)
    for layer in layers:
        layer.build((BATCH, STEPS, FEATURES))
        layer.set_weights(random_weights(layer))
    return layers


def normal(*shape, seed=0, dtype="float64"):
    return np.random.RandomState(seed).normal(size=shape).astype(dtype)


def fed(value, known=1):
    """`value` as a tensor of which only the last `known` axes have static sizes."""
    shape = [None] * (value.ndim - known) + list(value.shape[value.ndim - known :])
    return tf.placeholder_with_default(value, shape)


def random_weights(layer, seed=0):
    return [
        normal(*tf.TensorShape(w.shape).as_list(), seed=seed + i, dtype=tf.as_dtype(w.dtype).name)
        for i, w in enumerate(layer.weights)
    ]


def quick_session():
    """Without Grappler, which takes longer than these small graphs run."""
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return session(config)


@contextlib.contextmanager
def randomised_session():
    """Biases and gains start as constants, which would hide a wrong order of the gates."""
    with quick_session() as opened:
        for at, each in enumerate(tf.trainable_variables()):
            value = normal(*each.shape.as_list(), seed=at, dtype=each.dtype.base_dtype.name) / 2
            opened.run(each.initializer, {each.initializer.inputs[1]: value})
        yield opened


def evaluate(fetches, feed=None):
    with randomised_session() as opened:
        return opened.run(fetches, feed)


def load(opened, layer, values):
    assignments = [backing_variable(weight).initializer for weight in layer.weights]
    opened.run(assignments, {each.inputs[1]: value for each, value in zip(assignments, values)})


def uses_kernel(tensors):
    """Whether computing `tensors` runs the compiled kernel."""
    ops = [tensor.op for tensor in tf.nest.flatten(tensors)]
    needed = tf.graph_util.extract_sub_graph(ops[0].graph.as_graph_def(), [op.name for op in ops])
    return any(node.op == FORWARD_OP for node in needed.node)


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


def _gate(z):
    return np.clip(0.2 * z + 0.5, 0, 1) if TF1 else 1 / (1 + np.exp(-z))


def _products(value, mask, kernel, gates):
    reads = np.broadcast_to(value[:, None] * mask, (len(value), gates, len(kernel)))
    return np.einsum("bgm,mgn->gbn", reads, kernel.reshape(len(kernel), gates, -1))


def numpy_layer(kind, x, kernel, recurrent_kernel, bias, masks, gate=_gate):
    """The output sequence under the installed Keras' default activations."""
    gates, units = 4 if kind == "lstm" else 3, len(recurrent_kernel)
    on_x, on_h = masks.get("input", 1), masks.get("recurrent", 1)
    recurrent_kernel = recurrent_kernel * masks.get("weight", 1)
    bias, recurrent_bias, *_ = *bias.reshape(-1, gates, 1, units), 0
    h = c = np.zeros((len(x), units))
    outputs = []
    for now in x.swapaxes(0, 1):
        of_x = _products(now, on_x, kernel, gates) + bias
        of_h = _products(h, on_h, recurrent_kernel, gates) + recurrent_bias
        if kind == "lstm":
            i, f, g, o = of_x + of_h
            c = gate(f) * c + gate(i) * np.tanh(g)
            h = gate(o) * np.tanh(c)
        else:
            z, r, _ = gate(of_x + of_h)
            reset = _products(r * h, on_h, recurrent_kernel, gates) if kind == "gru" else r * of_h
            h = z * h + (1 - z) * np.tanh(of_x[2] + reset[2])
        outputs.append(h)
    return np.stack(outputs, 1)
