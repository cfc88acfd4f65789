"""Gaussian noise with whole tails. TensorFlow's own sampler stops at 5.678 deviations."""

import math
from typing import Any, Iterator, List, Sequence, Tuple

from tfsafeops._privacy.keys import stream
from tfsafeops._tf import native, tf
from tfsafeops._tf.randomness import random_words

_RARE_BITS = 26  # an exponential number that is rarer is too coarse, if made of 31 random bits
_OP = "TfsafeopsNoiseV1"
_GROUP = 2**23  # entries that are drawn together: few ops for many variables, and little memory


def with_noise(
    sums: Sequence[tf.Tensor], key: tf.Tensor, deviation: tf.Tensor, factor: tf.Tensor
) -> List[tf.Tensor]:
    """Return (each sum + independent noise in every entry) * `factor`, in float32 or float64."""
    noised: List[tf.Tensor] = []
    for number, group in enumerate(_groups(sums)):
        sizes, dtype = [each.shape.num_elements() for each in group], group[0].dtype
        with tf.control_dependencies([*noised[-1:], group[0]]):  # one group in memory at a time
            own = stream(key, number)
        pairs = (sum(sizes) + 1) // 2
        flat = _normal_pairs(pairs, own, tf.cast(deviation, dtype))
        parts = tf.split(flat, [*sizes, 2 * pairs - sum(sizes)])
        scale = tf.cast(factor, dtype)
        noised += [
            (each + tf.reshape(part, each.shape)) * scale for each, part in zip(group, parts)
        ]
    return noised


def with_compiled_noise(
    sums: Sequence[tf.Tensor], key: tf.Tensor, deviation: tf.Tensor, factor: tf.Tensor
) -> List[tf.Tensor]:
    """Do as `with_noise` does, in the compiled kernel if it can. The graph must not be exported."""
    if not native.serves(*sums):
        return with_noise(sums, key, deviation, factor)

    def noised(number: int, total: tf.Tensor) -> tf.Tensor:
        inputs = [tf.reshape(total, [-1]), key, deviation, factor]
        (flat,) = native.create(_OP, inputs, 1, {"stream": number, "rare_bits": _RARE_BITS})
        return tf.reshape(flat, total.shape)

    return [noised(*each) for each in enumerate(sums)]


def _groups(sums: Sequence[tf.Tensor]) -> Iterator[List[tf.Tensor]]:
    group: List[tf.Tensor] = []
    size = 0
    for each in sums:
        size += each.shape.num_elements()
        if group and (size > _GROUP or each.dtype != group[0].dtype):
            yield group
            group, size = [], each.shape.num_elements()
        group.append(each)
    if group:
        yield group


def _normal_pairs(count: int, key: tf.Tensor, deviation: tf.Tensor) -> tf.Tensor:
    """Box and Muller's method: a uniform angle, and a radius whose square is exponential."""
    dtype, rare = deviation.dtype, _RARE_BITS * math.log(2)
    integers = tf.int64 if dtype == tf.float64 else tf.int32

    def signed_uniform(draw: Any) -> tf.Tensor:
        words = random_words(count, stream(key, 0, draw), integers)
        return (tf.cast(words, dtype) + 0.5) * (-1 / integers.min)

    def exponential(draw: Any) -> tf.Tensor:
        return -tf.log(tf.abs(signed_uniform(draw)))

    # An exponential number that is past a point lies a new exponential number past it. So the
    # rare ones are drawn again, as often as it takes, and the tail has no end.
    def has_rare(rounds: tf.Tensor, drawn: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(drawn) > tf.cast(rounds, dtype) * rare

    def again(rounds: tf.Tensor, drawn: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
        point = tf.cast(rounds, dtype) * rare
        return rounds + 1, tf.where(drawn > point, point + exponential(rounds + 1), drawn)

    _, drawn = tf.while_loop(has_rare, again, (tf.constant(1), exponential(1)), back_prop=False)
    radius, angle = tf.sqrt(2 * tf.abs(drawn)) * deviation, signed_uniform(0) * math.pi
    return tf.concat([radius * tf.cos(angle), radius * tf.sin(angle)], 0)
