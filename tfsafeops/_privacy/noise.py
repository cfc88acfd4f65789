"""The Gaussian mechanism."""

import math
from typing import Any, List, Sequence

import numpy as np

from tfsafeops._graph.shapes import widened
from tfsafeops._per_example import arguments as per_example_arguments
from tfsafeops._tf import seeding, tf
from tfsafeops._tf.tensors import backing_variable
from tfsafeops.errors import InvalidArgumentError

_KEYS = 2**62


def checked_clip_norm(clip_norm: Any, is_noised: bool, *, tensors: bool) -> Any:
    """Return a float or a tensor, or a list of them."""
    is_list = per_example_arguments.is_list_of_bounds(clip_norm)
    bounds = [backing_variable(each) for each in (clip_norm if is_list else [clip_norm])]
    given = [each[()] if isinstance(each, np.ndarray) else each for each in bounds]
    bounds = [each for each in given if not (tensors and tf.is_tensor(each))]
    is_valid = given and all(map(per_example_arguments.is_positive_number, bounds))
    if not is_valid or (is_noised and math.inf in bounds):
        raise InvalidArgumentError(
            f"clip_norm is {clip_norm!r}. Pass a positive, finite number, the largest norm that an "
            "example's gradient may have, or a list with one for each variable."
        )
    given = [each if tf.is_tensor(each) else float(each) for each in given]
    return given if is_list else given[0]


def deviation(clip_norm: Any, multiplier: float) -> Any:
    """One example moves the sums by `clip_norm` at most, or by the L2 norm of a list."""
    if not multiplier:
        return 0.0
    bounds = [
        tf.cast(each, tf.float64) if tf.is_tensor(each) else each
        for each in tf.nest.flatten(clip_norm)
    ]
    return multiplier * sum(each**2 for each in bounds) ** 0.5


def draw_key(random: np.random.RandomState) -> np.ndarray:
    return random.randint(_KEYS, size=2, dtype=np.int64)


def fresh_key() -> tf.Tensor:
    """Return a key that is new in each run and each session, whatever the graph's seed."""
    if seeding.demands_seeds():
        return tf.raw_ops.NonDeterministicInts(shape=[2], dtype=tf.int64) % _KEYS
    # With both seeds 0 the kernel seeds itself from the system, so no saved graph holds a secret.
    low, high = tf.constant(0, tf.int64), tf.constant(_KEYS, tf.int64)
    return tf.raw_ops.RandomUniformInt(shape=[2], minval=low, maxval=high, seed=0, seed2=0)


def noised(sums: Sequence[tf.Tensor], key: tf.Tensor, stddev: Any, divisor: Any) -> List[tf.Tensor]:
    """Return each sum with noise in all its entries, divided. Each has a stream of its own."""
    found = []
    stddev, divisor = (tf.convert_to_tensor(each, tf.float64) for each in (stddev, divisor))
    for index, total in enumerate(sums):
        wide = widened(total)
        noise = tf.random.stateless_normal(tf.shape(wide), key + [index, 0], dtype=wide.dtype)
        wide += noise * tf.cast(stddev, wide.dtype)
        found.append(tf.cast(wide / tf.cast(divisor, wide.dtype), total.dtype))
        found[-1].set_shape(total.shape)
    return found
