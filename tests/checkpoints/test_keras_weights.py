"""A checkpoint in the layers of any Keras. The cells of the other files need Keras 2."""

import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.layers.reference import assert_all_close, keras, normal


@pytest.mark.parametrize("by_name", [False, True])
def test_var_list_takes_a_layers_weights(by_name, tmp_path):
    x, values = normal(4, 3, dtype="float32"), normal(3, 2, dtype="float32")
    layer = keras.layers.Dense(2, use_bias=False)
    output = layer(tf.constant(x))
    name = "softmax_w" if by_name else tf.global_variables()[0].op.name
    with tf.Graph().as_default(), tf.Session() as session:
        saved = tf.Variable(values)
        session.run(saved.initializer)
        path = tf.train.Saver({name: saved}).save(session, str(tmp_path / "model"))
    with tf.Session() as session:
        var_list = {name: layer.kernel} if by_name else layer.weights
        tso.restore_checkpoint(session, path, var_list=var_list)
        assert_all_close(session.run(output), x @ values, 1e-5)
