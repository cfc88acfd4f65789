"""Builds the example that an op's record carries."""

import functools
import importlib
import inspect

import numpy as np
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.support import KERAS_3, TF1, control_flow
from tfsafeops._ops.record import RECORDS
from tfsafeops._ops.sample import Sample
from tfsafeops._tf import op_gradients

# The op types that this TensorFlow has, and the kinds of node that are no op.
KINDS = sorted(kind for kind in RECORDS if kind.startswith("<") or hasattr(tf.raw_ops, kind))
# TensorFlow no longer writes these, but old graphs hold them. Each shares a newer op's record.
NOT_RUN = {
    "CTCLossV2",  # which has no kernel for a CPU
    "Variable",
    "PlaceholderV2",
    "DynamicStitch",
    "BiasAddV1",
    *([] if TF1 else ["ParseExample", "<padded-rows>"]),
}


class Batched(Sample):
    """Each input is fed, and a weight lies behind each float."""

    def __init__(self, data, scopes):
        self.data, self.scopes, self.weights = data, scopes, []
        self.size = tf.size(data.floats())

    def floats(self, *shape):
        values = self.data.floats(*shape)
        return tf.nn.bias_add(values, self.weight(shape[-1])) if shape else values

    def ids(self, limit, *shape):
        return self.data.ids(limit, *shape)

    def weight(self, *shape):
        """A constant takes a fifth of the ops of a variable, and has a gradient too."""
        self.weights.append(tf.constant(self.data.random.uniform(-0.8, 0.8, shape), tf.float32))
        return self.weights[-1]

    outer_weight = weight

    def variable(self, *shape, resource):
        self.weights.append(self.data.weight(*shape, use_resource=resource))
        return self.weights[-1]

    def use_control_flow(self, version):
        version = version or (1 if TF1 else 2)
        self.scopes.enter_context(control_flow(version))  # its gradient needs that version too

    def flag(self):
        return self.data.fed(True, [])

    def fused_layer(self, sequences):
        layer = tso.lstm_layer(2, return_sequences=True)
        outputs = layer(sequences)
        self.weights += [each.value if KERAS_3 else each for each in layer.weights]
        return outputs


class AmongWeights(Batched):
    """The "examples" are two rows of a weight, so all real examples share the results."""

    def __init__(self, batched):
        self.data, self.weights, self.size = batched.data, batched.weights, tf.constant(2)

    def floats(self, *shape):
        return self.weight(2, *shape)

    def ids(self, limit, *shape):
        return tf.constant(self.data.random.randint(limit, size=(2, *shape)), tf.int32)


def raw_op(kind):
    """Return the op with positional arguments. One that has no gradient stops them."""
    if TF1 and "Block" in kind:
        importlib.import_module("tensorflow.contrib.rnn")  # which registers the gradient
    function = inspect.unwrap(getattr(tf.raw_ops, kind, lambda: None))

    def call(*args, **options):
        known = inspect.signature(function).parameters
        found = function(*args, **{name: each for name, each in options.items() if name in known})
        outputs = tf.nest.flatten(found)
        is_cut = outputs[0].dtype != tf.variant and not op_gradients.has_gradient(outputs[0].op)
        carries = is_cut and any(op_gradients.can_carry(each) for each in outputs[0].op.inputs)
        return tf.nest.map_structure(tf.stop_gradient, found) if carries else found

    call.__name__ = kind
    return call


def results_of(kind, sample):
    """Return the example's results, as floats."""
    return list(map(_as_floats, tf.nest.flatten(RECORDS[kind].example(sample, raw_op(kind)))))


def _as_floats(tensor):
    if tensor.dtype == tf.string:
        tensor = tf.strings.to_hash_bucket_fast(tensor, 7)
    if tensor.dtype.is_complex:
        tensor = tf.real(tensor) + 2 * tf.imag(tensor)
    return tf.cast(tensor, tf.float32)


def losses_of(results):
    """Return one loss for each example, whose cotangents differ from entry to entry."""
    terms = [tf.sin(result) for result in results]
    sums = [tf.reduce_sum(term, np.arange(1, term.shape.ndims, dtype=np.int32)) for term in terms]
    return functools.reduce(tf.add, sums)
