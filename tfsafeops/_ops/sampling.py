"""The ops of sampled losses. A sampler that learns from the labels has no record."""

from typing import Any

from tfsafeops._graph.node import Node
from tfsafeops._graph.signature import Signature
from tfsafeops._ops.record import define
from tfsafeops._ops.sample import Sample
from tfsafeops._ops.sparse import define_listing
from tfsafeops._tf import tf


def _sampler(node: Node) -> Signature:
    """Only the expected counts of the labels depend on these."""
    if node.tensor.value_index == 1:
        return Signature((0, 1), {0: (0, 1)})
    return Signature((None,), {}, ignored=frozenset({0}))


def _sampling(s: Sample, op: Any) -> tf.Tensor:
    """Without `unique`, the labels' counts do not depend on what is drawn."""
    settings = {
        "AllCandidateSampler": [4],
        "FixedUnigramCandidateSampler": [4, "", 1, 0, 1, 0, [1] * 4],
    }
    labels = tf.cast(s.ids(4, 2), tf.int64)
    if op.__name__ == "AllCandidateSampler":
        return op(labels, 2, 4, True)[1]
    return op(labels, 2, 3, False, *settings.get(op.__name__, [4]))[1]


def _hitting(s: Sample, op: Any) -> tf.Tensor:
    rows, places, _ = op(tf.cast(s.ids(4, 1), tf.int64), tf.constant([2, 0, 1], tf.int64), 1)
    return tf.unsorted_segment_sum(tf.cast(1 + places, tf.float32), rows, s.size)


define(
    """AllCandidateSampler FixedUnigramCandidateSampler LogUniformCandidateSampler
    UniformCandidateSampler""",
    _sampler,
    _sampling,
    attributes="""num_true num_sampled unique range_max seed seed2 vocab_file distortion
    num_reserved_ids num_shards shard unigrams""",
)
define_listing(
    "ComputeAccidentalHits",
    _hitting,
    lambda node: ([], [0]),
    shared=(1,),
    lists=3,
    attributes="num_true seed seed2",
)
