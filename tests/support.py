"""Helpers that all tests share."""

import contextlib
import itertools
import os

import pytest
import tensorflow
import tensorflow.compat.v1 as tf

from benchmarks import graphs
from tfsafeops._kernel import library

TF_VERSION = tuple(int(part) for part in tf.__version__.split(".")[:2])
TF1 = TF_VERSION < (2, 0)
_LAYER = tensorflow.keras.layers.Layer
KERAS_3 = hasattr(tensorflow.keras, "ops")

needs_keras_2 = pytest.mark.skipif(KERAS_3, reason="Keras 3 has no v1 cells or graph optimizers")
needs_tf_keras = pytest.mark.skipif(
    not _LAYER.__module__.startswith("tf_keras."), reason="reads what the tf-keras package wrote"
)
needs_contrib = pytest.mark.skipif(not TF1, reason="tf.contrib exists only in TensorFlow 1")
needs_tf2 = pytest.mark.skipif(TF1, reason="tests behaviour of TensorFlow 2")
needs_kernel = pytest.mark.skipif(
    library.load().functions is None and not os.environ.get("REQUIRE_KERNEL"),
    reason="the compiled kernel was not built",
)


def instruction_sets():
    choose = library.load().functions.tfsafeops_choose
    try:
        yield from itertools.takewhile(bool, map(choose, itertools.count()))
    finally:
        choose(0)


def weight(name, *shape, dtype=tf.float32, **options):
    initializer = tf.random_uniform_initializer(-0.5, 0.5)
    return tf.get_variable(name, shape, dtype, initializer, **options)


@contextlib.contextmanager
def session(config=None):
    """An initialised session with two devices, and threads enough for iterations to overlap."""
    config = config or tf.ConfigProto(device_count={"CPU": 2}, inter_op_parallelism_threads=8)
    with tf.Session(config=config) as opened:
        opened.run(tf.variables_initializer(tf.global_variables()))
        yield opened


def run(fetches, feed=None):
    with session() as opened:
        return opened.run(fetches, feed)


def peak_bytes(fetch, feed=None):
    """The most that a run holds at one time. It runs on this thread, so that no ops overlap."""
    trace = tf.RunMetadata()
    with session(tf.ConfigProto(inter_op_parallelism_threads=-1)) as opened:
        opened.run(fetch, feed, tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE), trace)
    return graphs.peak_bytes(trace)


@contextlib.contextmanager
def control_flow(version):
    """Build loops and conds with control flow v1 or v2."""
    switches = {1: tf.disable_control_flow_v2, 2: tf.enable_control_flow_v2}
    before = 2 if tf.control_flow_v2_enabled() else 1
    switches[version]()
    try:
        yield
    finally:
        switches[before]()


def under_memory_pressure(tensors):
    """Return the sum of `tensors`' magnitudes, in a graph that Grappler thinks needs 256 MiB.

    The large variable is never initialised, so it costs nothing. Grappler's simulation reaches
    it only at the end of a long chain, and holds its memory while it visits the loop bodies.
    """
    total = tf.add_n([tf.cast(tf.reduce_sum(tf.abs(t)), tf.float32) for t in tensors])
    chain = total
    for _ in range(120):
        chain = tf.atan2(chain, total)
    large = tf.raw_ops.VariableV2(shape=[2**26], dtype=tf.float32)
    with tf.control_dependencies([chain]):
        never = tf.raw_ops.IsVariableInitialized(ref=large) & (chain > 9)
    return total + tf.cast(never, tf.float32)
