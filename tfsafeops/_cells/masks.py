"""Dropout masks: checking rates and seeds, and drawing independent, repeatable masks."""

import collections
import contextlib
import hashlib
import numbers
import weakref
from typing import Any, Callable, Counter, Iterator, MutableMapping, Optional

import numpy as np

from tfsafeops._tf import tf
from tfsafeops._tf.seeding import seeding_scope
from tfsafeops.errors import InvalidArgumentError

_DRAWS: MutableMapping[Any, Counter[Optional[int]]] = weakref.WeakKeyDictionary()


def plain(value: Any) -> Any:
    """Return a scalar of NumPy's, or an array with no axes, as Python's own. Leave all else."""
    return value.item() if isinstance(value, (np.generic, np.ndarray)) and not value.ndim else value


def checked_rate(name: str, rate: Any) -> float:
    """Return `rate`, the value of the argument `name`, as a float in [0, 1)."""
    rate = plain(rate)
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) < 1:
        raise InvalidArgumentError(
            f"{name}={rate!r} is not a number in [0, 1). Pass the fraction of units to drop, "
            f"such as {name}=0.2, and not a percentage or a keep probability."
        )
    return float(rate)


def checked_seed(seed: Any) -> Optional[int]:
    seed = plain(seed)
    if seed is None:
        return None
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise InvalidArgumentError(f"seed={seed!r} is not an integer. Pass an integer or None.")
    return int(seed)


def checked_training(training: Any) -> Any:
    """Return `training` as a Python bool if it is one (or 0 or 1), else as a scalar bool tensor."""
    training = plain(training)
    if tf.is_tensor(training):
        flag = tf.convert_to_tensor(training)
        if flag.shape.is_compatible_with([]) and (flag.dtype.is_bool or flag.dtype.is_integer):
            return tf.cast(tf.reshape(flag, []) if flag.shape.rank is None else flag, tf.bool)
    elif isinstance(training, numbers.Integral) and training in (0, 1):
        return bool(training)
    raise InvalidArgumentError(
        f"training={training!r} is not a flag. Pass True, False or a scalar boolean tensor."
    )


def draw_mask(
    shape: Any, rate: Any, dtype: tf.DType, seed: Optional[int], training: Any = True
) -> tf.Tensor:
    """Return a mask of zeros and `1 / (1 - rate)`, new in each run; all ones unless `training`.

    Each call gets a stream of its own, so equal seeds do not give equal masks. With `seed` or
    the graph's seed, a program that makes the same calls gets the same streams.
    """
    return _mask(lambda precise: _uniform(shape, precise, seed), rate, dtype, training)


def draw_key(seed: Optional[int]) -> tf.Tensor:
    """Return a key for `keyed_mask`, new in each run, from a stream of its own."""
    # A GPU's stateless kernels read their key on the host. Only int32 stays there through a loop.
    with tf.device("/device:CPU:0"):
        return tf.bitcast(_uniform([], tf.float64, seed), tf.int32)


def keyed_mask(shape: Any, rate: Any, dtype: tf.DType, key: tf.Tensor, training: Any) -> tf.Tensor:
    """Return a mask like `draw_mask`'s that is the same wherever `key` is."""
    # The op that TensorFlow 2 prefers would copy the key to the device for each mask.
    return _mask(
        lambda precise: tf.raw_ops.StatelessRandomUniform(shape=shape, seed=key, dtype=precise),
        rate,
        dtype,
        training,
    )


def _mask(
    uniform: Callable[[tf.DType], tf.Tensor], rate: Any, dtype: tf.DType, training: Any
) -> tf.Tensor:
    # Half precision has too few values in [0, 1) to hit a small rate.
    precise = tf.float64 if dtype == tf.float64 else tf.float32
    # At a rate of zero the mask is exactly one, so a tensor flag needs no cond.
    if tf.is_tensor(rate) or training is not True:
        rate = tf.cast(rate, precise) if tf.is_tensor(rate) else tf.constant(rate, precise)
        rate = rate if training is True else rate * tf.cast(training, precise)
        share = 1 - rate
    else:  # eager ops are much quicker on Python's numbers
        rounded = precise.as_numpy_dtype(rate)
        rate, share = float(rounded), float(precise.as_numpy_dtype(1) - rounded)
    kept = tf.cast(tf.greater_equal(uniform(precise), rate), precise)
    return tf.cast(tf.realdiv(kept, share), dtype)


def next_stream(seed: Optional[int]) -> int:
    """Return a number that is new in each call, and the same when the program starts again."""
    draws = _DRAWS.setdefault(seeding_scope(), collections.Counter())
    draws[seed] += 1
    digest = hashlib.sha256(f"{seed} {draws[seed]}".encode()).digest()
    return int.from_bytes(digest[:7], "little")


@contextlib.contextmanager
def streams_given_back() -> Iterator[None]:
    """What is drawn inside takes no stream from the masks that are drawn later."""
    scope = seeding_scope()
    before = collections.Counter(_DRAWS.get(scope, {}))
    try:
        yield
    finally:
        _DRAWS[scope] = before


def _uniform(shape: Any, dtype: tf.DType, seed: Optional[int]) -> tf.Tensor:
    graph_seed, _ = tf.random.get_seed(None)
    if seed is None and graph_seed is None:
        return tf.random.uniform(shape, dtype=dtype)
    stream = next_stream(seed)
    if tf.executing_eagerly():
        # A stateful op would leave one cached kernel behind for each stream.
        key = tf.constant([graph_seed or 0, stream], tf.int64)
        return tf.random.stateless_uniform(shape, key, dtype=dtype)
    return tf.random.uniform(shape, dtype=dtype, seed=stream)
