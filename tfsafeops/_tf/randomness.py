"""Random bits from a key of three 64-bit words, and keys that no graph holds.

TensorFlow's own unseeded ops start from 32 bits of the system's, and under XLA from a constant.
"""

import os
from typing import Any, Dict

import numpy as np

from tfsafeops._tf import VERSION, internal, seeding, tensors, tf, variables, xla
from tfsafeops.errors import UnsupportedGraphError

KEY_SPEC = tf.TensorSpec([3], tf.int64)
# Only the later ops keep more than 64 bits of their seed under XLA.
TAKES_COUNTERS = VERSION >= (2, 5)
_PHILOX = 1
_SYSTEM_SOURCE = "/dev/urandom"
_MARK = "_tfsafeops_key"


def system_key() -> np.ndarray:
    return np.frombuffer(os.urandom(24), np.int64).copy()


def fresh_key() -> tf.Tensor:
    """Return a key that is new from the system whenever this op runs."""
    if tf.executing_eagerly():
        return tf.constant(system_key())
    if not xla.is_compiling():
        return as_key(_read_from_system())
    # XLA cannot reach the system, so the key is passed in. One call may use it many times.
    if variables.is_eager_outside():
        graphs = tensors.enclosing_graphs(tf.get_default_graph())
        function = next(each for each in graphs if not each.is_control_flow_graph)
        passed = function.capture_call_time_value(_key_for_a_call, KEY_SPEC)
    else:
        with tf.init_scope():
            passed = _read_from_system()
    return as_key(passed + nonce(1 if seeding.demands_seeds() else 0))


def as_key(tensor: Any) -> tf.Tensor:
    """Mark `tensor` as a key, so that what it is made of is not taken for training data."""
    key = tf.identity(tensor, name="key")
    setattr(key, _MARK, True)
    return key


def is_key(tensor: tf.Tensor) -> bool:
    return hasattr(tensor, _MARK)


def nonce(seed: int) -> tf.Tensor:
    """Return three words that are public, but differ whenever this op runs."""
    low, high = tf.constant(0, tf.int64), tf.constant(2**62, tf.int64)
    return tf.raw_ops.RandomUniformInt(shape=[3], minval=low, maxval=high, seed=seed, seed2=seed)


def as_counters(key: tf.Tensor) -> Dict[str, Any]:
    """Return the arguments of a V2 stateless op. Its draws count on in the key's last word."""
    own, counter = tf.split(key, [1, 2])
    words = {"key": own, "counter": tf.reverse(counter, [0])}
    return {**{name: tf.bitcast(each, tf.uint64) for name, each in words.items()}, "alg": _PHILOX}


def random_words(count: Any, key: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Return `count` signed integers, uniform over all of `dtype`."""
    if TAKES_COUNTERS:
        return tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=[count], dtype=dtype, **as_counters(key)
        )

    def draw(seed: tf.Tensor) -> tf.Tensor:
        low, high = tf.constant(dtype.min, dtype), tf.constant(dtype.max, dtype)
        return tf.raw_ops.StatelessRandomUniformInt(
            shape=[count], seed=seed, minval=low, maxval=high
        )

    if not xla.is_compiling():
        return draw(key[:2])
    halves = key[:2], key[:2] // 2**32 + key[:2]  # this XLA takes 64 bits at a time
    return tf.bitwise.bitwise_xor(*(draw(tf.cast(each, tf.int32)) for each in halves))


def _key_for_a_call() -> tf.Tensor:
    if internal("saved_model.save_context:in_save_context")():
        raise UnsupportedGraphError(
            "A private step with jit_compile=True cannot be saved, since the file would hold the "
            "key of its noise. Save the model without that function, or leave jit_compile out."
        )
    return tf.constant(system_key())


def _read_from_system() -> tf.Tensor:
    """Stock ops read the system's source where it is a file, so an exported graph still runs."""
    if not os.path.exists(_SYSTEM_SOURCE):
        return tf.reshape(tf.py_func(system_key, [], tf.int64), [3])
    with tf.device("/device:CPU:0"):
        # No other reader takes a file without a size. 32 lines hold some 8,000 bytes.
        lines = tf.raw_ops.TextLineDataset(
            filenames=_SYSTEM_SOURCE, compression_type="", buffer_size=1024
        )
        text = {"output_types": [tf.string], "output_shapes": [[None]]}
        batches = tf.raw_ops.BatchDataset(input_dataset=lines, batch_size=32, **text)
        first = tf.raw_ops.TakeDataset(input_dataset=batches, count=1, **text)
        (batch,) = tf.raw_ops.DatasetToSingleElement(dataset=first, **text)
        # The bytes lack the two line endings, which adding two draws makes up for.
        words = tf.io.decode_raw(tf.strings.substr(tf.strings.reduce_join(batch), 0, 48), tf.int64)
        return tf.reduce_sum(tf.reshape(words, [2, 3]), 0)
