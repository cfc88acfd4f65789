"""Write golden files into a new folder: `python -m tests.recurrence.make_golden FOLDER`.

Those in `golden/` were written by version 0.2.0 on TensorFlow 1.15.5, and stand for what users have
exported. When their test fails, mend the library and leave them alone.
"""

import gzip
import pathlib
import sys
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf

from tests.layers.reference import BATCH, FEATURES, KINDS, PRESENT, STEPS, normal, our_layer
from tfsafeops._tf import devices


def stack_of_each_cell(compiled):
    """Return a loss and what it depends on."""
    hidden = x = tf.constant(normal(BATCH, STEPS, FEATURES))
    options = {"compiled": compiled, "return_sequences": True, "dtype": "float64"}
    for name in ("kernel", "recurrent"):
        options[f"{name}_initializer"] = lambda shape, dtype=None: normal(*shape)
    layers = [our_layer(kind, **options) for kind in KINDS]
    for layer in layers:
        hidden = layer(hidden, mask=tf.constant(PRESENT))
    return tf.reduce_sum(tf.sin(hidden)), [x, *(w for layer in layers for w in layer.weights)]


def write(folder, way):
    with mock.patch.object(devices, "building_for_gpu", lambda: way == "gpu"):
        loss, sources = stack_of_each_cell(way == "compiled")
    sources = [getattr(each, "handle", each) for each in sources]
    gradients = tf.gradients(loss, sources)
    for name, tensors in (("loss", [loss]), ("sources", sources), ("gradients", gradients)):
        tf.get_collection_ref(name).extend(tensors)
    with tf.Session() as opened:
        opened.run(tf.global_variables_initializer())
        np.savez(folder / f"{way}.npz", *opened.run(gradients))
    exported = tf.train.export_meta_graph().SerializeToString()
    (folder / f"{way}.meta.gz").write_bytes(gzip.compress(exported))


if __name__ == "__main__":
    target = pathlib.Path(sys.argv[1])
    target.mkdir()
    for way in ("portable", "compiled", "gpu"):
        with tf.Graph().as_default():
            write(target, way)
