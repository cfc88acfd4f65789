"""The cells that the tests use: stock ones, and the ways in which users write their own."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.support import KERAS_3, needs_contrib

if KERAS_3:  # for every module that imports this one, since their classes derive from cells
    pytest.skip("Keras 3 has no TensorFlow 1 cells", allow_module_level=True)

rnn_cell = tf.nn.rnn_cell
UNITS = 4
UNOPTIMISED = tf.ConfigProto()  # Grappler takes longer than these small graphs do
UNOPTIMISED.graph_options.rewrite_options.disable_meta_optimizer = True


def contrib():
    import tensorflow

    return tensorflow.contrib.rnn


def layer_norm_lstm(*args, **options):
    from tensorflow.contrib.rnn.python.ops.rnn_cell import LayerNormLSTMCell

    return LayerNormLSTMCell(*args, **options, layer_norm=True)


def sequences(batch=2, steps=3, depth=UNITS):
    values = np.random.RandomState(0).randn(batch, steps, depth)
    return tf.constant(values, tf.float32)


def unroll(cell, inputs=None, **options):
    inputs = sequences() if inputs is None else inputs
    if isinstance(cell.output_size, tf.TensorShape):
        inputs = tf.tile(inputs[:, :, None], [1, 1, 3, 1])
    return tf.nn.dynamic_rnn(cell, inputs, dtype=inputs.dtype, **options)


def variables():
    return [(variable.op.name, variable.shape.as_list()) for variable in tf.global_variables()]


class Sized(rnn_cell.RNNCell):
    state_size = UNITS
    output_size = UNITS


class BuildsWeights(Sized):
    def __init__(self, gain):
        super().__init__()
        self.options = {"gain": gain * 2}

    def build(self, shape):
        self.kernel = self.add_weight("kernel", [int(shape[-1]), UNITS])

    def call(self, inputs, state):
        new = tf.tanh(tf.matmul(inputs, self.kernel) * self.options["gain"] + state)
        return new, new


class CachesLazily(Sized):
    def __init__(self):
        super().__init__()
        self.kernel = None
        self.ready = False
        self.biases = []

    def make_weights(self):
        self.kernel = tf.get_variable("kernel", [UNITS, UNITS])
        self.biases.append(tf.get_variable("bias", [UNITS]))
        self.ready = True

    def call(self, inputs, state):
        if not self.ready:
            self.make_weights()
        new = tf.tanh(tf.matmul(inputs + state, self.kernel) + tf.add_n(self.biases))
        return new, new


class SkipsSuper(Sized):
    def __init__(self, scope):
        self._scope = scope

    def __call__(self, inputs, state, scope=None):
        with tf.variable_scope(self._scope):
            if not hasattr(self, "kernel"):
                self.kernel = tf.get_variable("kernel", [UNITS, UNITS])
        new = tf.tanh(tf.matmul(inputs + state, self.kernel))
        return new, new


class HoldsLayers(Sized):
    def __init__(self):
        super().__init__()
        self.first = tf.layers.Dense(UNITS)
        second = tf.keras.layers.Dense(UNITS)
        self.steps = [self.apply_first, lambda x: second(x), lambda x: self.first(x)]

    def apply_first(self, x):
        return self.first(x)

    def call(self, inputs, state):
        new = inputs + state
        for step in self.steps:
            new = step(new)
        return new, new


class Projection:
    def __init__(self):
        self.kernel = None

    def __call__(self, x):
        if self.kernel is None:
            self.kernel = tf.get_variable("projection", [UNITS, UNITS])
        return tf.matmul(x, self.kernel)


class HoldsHelper(Sized):
    def __init__(self, helper):
        super().__init__()
        self.helper = helper

    def call(self, inputs, state):
        new = self.helper(inputs + state)
        return new, new


class ScaledLSTM(rnn_cell.LSTMCell):
    def __init__(self, scale):
        super().__init__(UNITS, use_peepholes=True)
        self.scale = scale

    def call(self, inputs, state):
        return super().call(inputs * self.scale, state)


def variational(cell):
    return rnn_cell.DropoutWrapper(
        cell, 0.5, 0.5, variational_recurrent=True, input_size=UNITS, dtype=tf.float32
    )


_DETERMINISTIC = {
    "lstm": lambda: rnn_cell.LSTMCell(UNITS),
    "lstm_projected": lambda: rnn_cell.LSTMCell(7, num_proj=UNITS, activation=lambda x: x / 2),
    "lstm_named": lambda: rnn_cell.LSTMCell(UNITS, name="memory", forget_bias=0.3),
    "basic_lstm": lambda: rnn_cell.BasicLSTMCell(UNITS, state_is_tuple=False),
    "gru": lambda: rnn_cell.GRUCell(UNITS),
    "frozen_rnn": lambda: rnn_cell.BasicRNNCell(UNITS, trainable=False),
    "keras_lstm": lambda: tf.keras.layers.LSTMCell(UNITS, activation=lambda x: x / 2),
    "keras_named": lambda: tf.keras.layers.LSTMCell(UNITS, name="memory", dropout=0.5),
    "wrappers": lambda: rnn_cell.DeviceWrapper(
        rnn_cell.ResidualWrapper(rnn_cell.DropoutWrapper(rnn_cell.GRUCell(UNITS))), "/cpu:0"
    ),
    "nested_stack": lambda: rnn_cell.MultiRNNCell([rnn_cell.GRUCell(n) for n in (3, UNITS)]),
    "builds_weights": lambda: BuildsWeights(0.7),
    "caches_lazily": CachesLazily,
    "skips_super": lambda: SkipsSuper("old"),
    "holds_layers": HoldsLayers,
    "holds_helper": lambda: HoldsHelper(Projection()),
    "subclass": lambda: ScaledLSTM(tf.constant(3.0)),
}
_CONTRIB = {
    "nas": lambda: contrib().NASCell(UNITS),
    "conv_lstm": lambda: contrib().Conv1DLSTMCell(
        input_shape=[3, UNITS], output_channels=UNITS, kernel_shape=[2]
    ),
    "layer_norm": lambda: contrib().LayerNormBasicLSTMCell(UNITS),
    "block": lambda: contrib().LSTMBlockCell(UNITS),
    "attention": lambda: contrib().AttentionCellWrapper(rnn_cell.GRUCell(UNITS), 2),
    "projection": lambda: contrib().OutputProjectionWrapper(rnn_cell.GRUCell(5), UNITS),
}


def cases(everywhere, contrib_only):
    return [pytest.param(make, id=name) for name, make in everywhere.items()] + [
        pytest.param(make, id=name, marks=needs_contrib) for name, make in contrib_only.items()
    ]


FACTORIES = cases(_DETERMINISTIC, _CONTRIB)
