"""Write golden pickles: `python tests/package/make_golden.py FOLDER`.

Those in `golden/` were written by 0.1.0: `plain` on TensorFlow 1.15.5, and `keras` on 2.22 with
tf-keras, since TensorFlow 1 cannot pickle a layer. They stand for what users have saved. When a
test of them fails, mend the library and leave them alone.
"""

import gzip
import pathlib
import pickle
import sys
import tempfile

import numpy as np
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso

X = np.linspace(-1, 1, 24, dtype="float32").reshape([2, 4, 3])


def plain():
    with tf.Graph().as_default() as graph, tempfile.TemporaryDirectory() as folder:
        w = tf.get_variable("w", [3])
        entries = [entry._replace(x=None) for entry in tso.explain(X * w, [w])]
        tf.map_fn(lambda row: tf.add_n([row, row * w, tf.sin(row)]), X, parallel_iterations=2)
        findings = [finding._replace(source=None) for finding in tso.audit(graph)]
        other = tf.get_variable("other", [])
        with tf.Session() as session:
            session.run([w.initializer, other.initializer])
            path = tf.train.Saver().save(session, f"{folder}/model")
            restored = tso.restore_checkpoint(session, path, var_list=[w])
    return {
        "names": {name: getattr(tso, name) for name in tso.__all__},
        "custom objects": tso.custom_objects(),
        "optimizer": tso.safe_optimizer(tf.train.GradientDescentOptimizer(0.25), colocate=False),
        "error": tso.ExamplesMixError("text"),
        "entries": entries,
        "findings": findings,
        "restored": restored,
    }


def keras():
    layer = tso.lstm_layer(2, recurrent_dropout=0.25, seed=7, input_shape=[None, 3])
    model = tensorflow.keras.Sequential([layer])
    output = model(X).numpy().tolist()
    wrapper = tso.RecurrentDropoutWrapper(tf.nn.rnn_cell.GRUCell(2), 0.5, training=True, seed=3)
    w, explained = tensorflow.Variable([1.0, 2.0, 3.0], name="w"), []
    tf.function(lambda: explained.append(tso.explain(X * w, [w])))()
    return {
        "layer": layer,
        "model": model,
        "json": model.to_json(),
        "output": output,
        "wrapper": wrapper,
        "stack": tso.multi_rnn_cell(wrapper, 2),
        "explanation": explained[0],
    }


if __name__ == "__main__":
    make = keras if tf.executing_eagerly() else plain
    with gzip.open(pathlib.Path(sys.argv[1], f"{make.__name__}.pickle.gz"), "xb") as file:
        pickle.dump(make(), file, protocol=4)
