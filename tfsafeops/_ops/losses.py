"""The ops of losses: cross entropies, connectionist temporal classification, and sampling."""

import functools
from typing import Any, Optional

from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.signature import Labels, Signature, aligned
from tfsafeops._graph.size import Size
from tfsafeops._ops import placing
from tfsafeops._ops.record import Placing, Trait, define
from tfsafeops._ops.sample import Sample, swapped
from tfsafeops._ops.sparse import define_listing
from tfsafeops._tf import tf

_STEPS: Labels = (None, "batch", None)


def _cross_entropy(node: Node) -> Signature:
    matrix = ("row", "class")
    inputs = [matrix if item.dims is None else aligned(item.dims, matrix) for item in node.inputs]
    output = matrix[: 1 + node.tensor.value_index]
    return Signature(output, dict(enumerate(inputs)), frozenset({"class"}))


define(
    "SoftmaxCrossEntropyWithLogits",
    _cross_entropy,
    lambda s, op: op(s.floats(3), tf.one_hot(s.ids(3), 3))[0],
    Trait.BROADCASTS,
    ranks=lambda node, rank: {0: 2},
)
define(
    "SparseSoftmaxCrossEntropyWithLogits",
    lambda node: _cross_entropy(node)._replace(inputs={0: ("row", "class"), 1: ("row",)}),
    lambda s, op: op(s.floats(3), s.ids(3))[0],
    ranks=lambda node, rank: {0: 2, 1: 1},
)


def _sparse_ctc(node: Node) -> Signature:
    output = _STEPS if node.tensor.value_index else ("batch",)
    return Signature(output, {0: _STEPS, 1: ("item", None), 2: ("item",), 3: ("batch",)})


def _labels(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    if node.label_of(layout.axis) is None:
        return None
    return placing.scattered(node, 1, 0, [2], placing.places_of(node, layout, batch), batch)


def _aligning(s: Sample, op: Any) -> tf.Tensor:
    places = tf.where(s.ids(1, 1) < 1)
    return op(swapped(s.floats(3, 4)), places, tf.gather_nd(1 + s.ids(2, 1), places), 2 + s.ids(2))[
        0
    ]


def _dense_ctc(node: Node) -> Signature:
    """A `tf.custom_gradient` lists its function's result first, then the arguments."""
    rows = dict.fromkeys(range(2, len(node.inputs)), ("batch",))
    return Signature(("batch",), {1: _STEPS, **rows}, ignored=frozenset({0}))


define(
    "CTCLoss CTCLossV2",
    _sparse_ctc,
    _aligning,
    Trait.SCATTERS,
    attributes="preprocess_collapse_repeated ctc_merge_repeated ignore_longer_outputs_than_inputs",
    places=_labels,
    from_start=lambda node, index, axis: index == 1,
    stops_at={(0, 0): 3},
)
DENSE_CTC = define(
    "<ctc>",
    _dense_ctc,
    lambda s, op: tf.nn.ctc_loss_v2(
        1 + s.ids(3, 2), swapped(s.floats(3, 4)), 1 + s.ids(2), 3 + s.ids(1)
    ),
    stops_at={(1, 0): 4, (2, 1): 3},
)


def _sampler(node: Node) -> Signature:
    """Only the expected counts of the labels depend on these."""
    if node.tensor.value_index == 1:
        return Signature((0, 1), {0: (0, 1)})
    return Signature((None,), {}, ignored=frozenset({0}))


def _sampling(s: Sample, op: Any) -> tf.Tensor:
    """Without `unique`, the labels' counts do not depend on what is drawn."""
    count, unique = (4, True) if op.__name__ == "AllCandidateSampler" else (3, False)
    return op(tf.cast(s.ids(4, 2), tf.int64), 2, count, unique, range_max=4, unigrams=[1] * 4)[1]


def _hitting(s: Sample, op: Any) -> tf.Tensor:
    rows, places, _ = op(tf.cast(s.ids(4, 1), tf.int64), tf.constant([2, 0, 1], tf.int64), 1)
    return tf.unsorted_segment_sum(tf.cast(1 + places, tf.float32), rows, s.size)


# A sampler that learns from the labels has no record.
_define_sampler = functools.partial(
    define,
    axes=_sampler,
    example=_sampling,
    attributes="seed seed2 vocab_file distortion num_reserved_ids num_shards shard unigrams",
)
UNIFORM_SAMPLER = _define_sampler("UniformCandidateSampler")
LOG_UNIFORM_SAMPLER = _define_sampler("LogUniformCandidateSampler")
UNIGRAM_SAMPLER = _define_sampler("FixedUnigramCandidateSampler")
_define_sampler("AllCandidateSampler")
LEARNING_SAMPLERS = ("LearnedUnigramCandidateSampler", "ThreadUnsafeUnigramCandidateSampler")
define_listing("ComputeAccidentalHits", _hitting, attributes="seed seed2")
