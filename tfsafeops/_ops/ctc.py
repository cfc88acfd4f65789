"""Connectionist temporal classification, with sparse labels and with dense ones."""

from typing import Any, Optional

from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.signature import Labels, Signature
from tfsafeops._graph.size import Size
from tfsafeops._ops import placing
from tfsafeops._ops.record import Placing, Trait, define
from tfsafeops._ops.sample import Sample
from tfsafeops._tf import tf

_STEPS: Labels = (None, "batch", None)


def _sparse(node: Node) -> Signature:
    output = _STEPS if node.tensor.value_index else ("batch",)
    return Signature(output, {0: _STEPS, 1: ("item", None), 2: ("item",), 3: ("batch",)})


def _labels(node: Node, layout: Layout, batch: Size) -> Optional[Placing]:
    if node.label_of(layout.axis) is None:
        return None
    return placing.scattered(node, 1, 0, [2], placing.places_of(node, layout, batch), batch)


def _logits(s: Sample) -> tf.Tensor:
    return tf.transpose(s.floats(3, 4), [1, 0, 2])


def _aligning(s: Sample, op: Any) -> tf.Tensor:
    places = tf.where(s.ids(1, 1) < 1)
    return op(_logits(s), places, tf.gather_nd(1 + s.ids(2, 1), places), 2 + s.ids(2))[0]


def _dense(node: Node) -> Signature:
    """A `tf.custom_gradient` lists its function's result first, then the arguments."""
    rows = dict.fromkeys(range(2, len(node.inputs)), ("batch",))
    return Signature(("batch",), {1: _STEPS, **rows}, ignored=frozenset({0}))


define(
    "CTCLoss CTCLossV2",
    _sparse,
    _aligning,
    attributes="preprocess_collapse_repeated ctc_merge_repeated ignore_longer_outputs_than_inputs",
    traits=Trait.POOLS,
    places=_labels,
    from_start=lambda node, index, axis: index == 1,
    stops_at={(0, 0): 3},
)
DENSE_CTC = define(
    "<ctc>",
    _dense,
    lambda s, op: tf.nn.ctc_loss_v2(1 + s.ids(3, 2), _logits(s), 1 + s.ids(2), 3 + s.ids(1)),
    stops_at={(1, 0): 4, (2, 1): 3},
)
