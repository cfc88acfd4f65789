"""Write golden files into a new folder: `python -m tests.layers.make_golden FOLDER`.

Those in `golden/` were written on TensorFlow 1.15.5, and stand for what users have saved. When a
test of them fails, mend the library and leave them alone.
"""

import gzip
import pathlib
import sys

import numpy as np
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.layers.reference import (
    BATCH,
    FEATURES,
    PRESENT,
    STEPS,
    UNITS,
    keras,
    normal,
    random_weights,
)

X = normal(BATCH, STEPS, FEATURES, dtype="float32")


def write_model(folder):
    layer = tso.lstm_layer(
        UNITS, recurrent_dropout=0.25, seed=7, return_sequences=True, input_shape=[None, FEATURES]
    )
    model = keras.Sequential([layer])
    model.set_weights(random_weights(layer))
    model.save(str(folder / "model.h5"))


def two_layers(make_layer, **options):
    """Return the loss and the weights of a stack with both layouts, and padding."""
    x = tf.placeholder_with_default(X, [None, None, FEATURES], name="x")
    training = tf.placeholder_with_default(False, [], name="training")
    options = {"recurrent_activation": "hard_sigmoid", **options}
    first = make_layer(UNITS, return_sequences=True, name="first", **options)
    second = make_layer(UNITS, time_major=True, name="second", **options)
    hidden = first(x, mask=tf.constant(PRESENT), training=training)
    output = second(tf.transpose(hidden, [1, 0, 2]), training=training)
    return tf.reduce_sum(tf.square(output - 0.5), name="loss"), first.weights + second.weights


def write_graph(folder):
    two_layers(tso.lstm_layer, dropout=0.1, recurrent_dropout=0.1)
    with tf.Session() as opened:
        opened.run(tf.global_variables_initializer())
        saver = tf.train.Saver()
        saver.save(opened, str(folder / "graph"), write_meta_graph=False, write_state=False)
    (folder / "graph.meta.gz").write_bytes(
        gzip.compress(saver.export_meta_graph().SerializeToString())
    )


def write_stock_results(folder):
    loss, weights = two_layers(keras.layers.LSTM)
    with tf.Session() as opened:
        tf.train.Saver().restore(opened, str(folder / "graph"))
        np.savez(folder / "stock.npz", *opened.run([loss, *tf.gradients(loss, weights)]))


if __name__ == "__main__":
    target = pathlib.Path(sys.argv[1])
    target.mkdir()
    for write in (write_model, write_graph, write_stock_results):
        with tf.Graph().as_default():
            write(target)
