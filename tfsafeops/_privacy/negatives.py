"""The negatives of a sampled loss, drawn from a key. TensorFlow's samplers start from 32 bits."""

from typing import List, Tuple

from tfsafeops._graph.copying import copy_op
from tfsafeops._ops.losses import LOG_UNIFORM_SAMPLER, UNIFORM_SAMPLER, UNIGRAM_SAMPLER
from tfsafeops._privacy.keys import stream
from tfsafeops._tf import randomness, tf

SAMPLERS = (*UNIFORM_SAMPLER.types, *LOG_UNIFORM_SAMPLER.types, *UNIGRAM_SAMPLER.types)


def with_key(op: tf.Operation, labels: tf.Tensor, key: tf.Tensor) -> List[tf.Tensor]:
    """Return the classes that `op` would draw, and the expected counts of `labels` and of these."""
    count, is_unique = op.get_attr("num_sampled"), op.get_attr("unique")
    if is_unique and count > op.get_attr("range_max"):
        return list(copy_op(op, [labels]).outputs)  # which fails, and says why
    chances = _chances(op)
    ends = tf.cumsum(chances)

    def draw(number: tf.Tensor, size: int) -> tf.Tensor:
        words = randomness.random_words(size, stream(key, 0, number), tf.int64)
        points = tf.abs(tf.cast(words, tf.float64)) * (ends[-1] / 2**63)
        return tf.searchsorted(ends, points, out_type=tf.int64)

    def draw_more(number: tf.Tensor, drawn: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
        return number + 1, tf.concat([drawn, draw(number, 2 * count)], 0)

    classes, tries = draw(tf.constant(0), count), tf.constant(count, tf.float64)
    if is_unique:
        _, drawn = tf.while_loop(
            lambda _, drawn: tf.size(tf.unique(drawn)[0]) < count,
            draw_more,
            (tf.constant(1), classes),
            (tf.TensorShape([]), tf.TensorShape([None])),
            back_prop=False,
        )
        distinct, places = tf.unique(drawn)
        classes = tf.reshape(distinct[:count], [count])
        is_early = tf.equal(tf.cumsum(tf.cast(places >= count - 1, tf.int32)), 0)
        tries = tf.reduce_sum(tf.cast(is_early, tf.float64)) + 1

    def expected(some: tf.Tensor) -> tf.Tensor:
        chance = tf.gather(chances, some)
        of_repeats = -tf.math.expm1(tries * tf.math.log1p(-chance))
        return tf.cast(tf.where_v2(tries > count, of_repeats, chance * count), tf.float32)

    return [classes, expected(labels), expected(classes)]


def _chances(op: tf.Operation) -> tf.Tensor:
    size = op.get_attr("range_max")
    classes = tf.range(size, dtype=tf.int64)
    if op.type in UNIFORM_SAMPLER.types:
        return tf.fill([size], tf.constant(1 / size, tf.float64))
    if op.type in LOG_UNIFORM_SAMPLER.types:
        weights = tf.math.log1p(1 / tf.cast(classes + 1, tf.float64))
        return weights / tf.reduce_sum(weights)
    # The op reads its own table. A class's expected count in a single draw is its chance.
    attrs = dict.fromkeys(["num_true", "num_sampled"], tf.AttrValue(i=1))
    once = copy_op(op, [classes[:, None]], attrs={**attrs, "unique": tf.AttrValue(b=False)})
    return tf.cast(once.outputs[1][:, 0], tf.float64)
