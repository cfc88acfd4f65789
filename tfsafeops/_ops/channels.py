"""Ops with a weight for each channel: a bias, batch norm, and the gradient of that."""

from typing import Any

from tfsafeops._forms.form import Form
from tfsafeops._graph.node import Node, dims, input_labels, output_labels, tensor_of
from tfsafeops._graph.shapes import widened
from tfsafeops._graph.signature import Signature, UnknownAxes
from tfsafeops._ops.broadcasts import ADDING, summed
from tfsafeops._ops.record import ANY, Rule, SharedInput, Trait, define, rank_changed_by
from tfsafeops._ops.sample import Sample
from tfsafeops._tf import tf

_MOMENTS = [0.1, -0.2], [0.5, 2.0]  # for the examples


def _per_channel(node: Node, rank: int) -> Signature:
    channel = (1 if node.attr("data_format", "NHWC").startswith("NC") else rank - 1,)
    output = tuple(range(rank))
    return Signature(output, {0: output, **dict.fromkeys(range(1, len(node.inputs)), channel)})


def _batch_norm(node: Node) -> Signature:
    if node.tensor.value_index:
        raise UnknownAxes
    signature = _per_channel(node, len(node.attr("data_format")))
    if not node.attr("is_training"):
        return signature
    return signature._replace(across=frozenset(signature.output) - set(signature.inputs[1] or ()))


def _scale_or_offset(shared_input: SharedInput) -> Form:
    node, gradient = shared_input.node, widened(shared_input.cotangent)
    if shared_input.position == 1:
        shape = [-1 if label in input_labels(node, 1) else 1 for label in output_labels(node)]
        mean, variance = (tf.reshape(each.tensor, shape) for each in node.inputs[3:5])
        centred = widened(tensor_of(node.inputs[0])) - mean
        gradient *= centred * tf.rsqrt(variance + node.attr("epsilon"))
    return summed(shared_input, gradient)


define(
    "BiasAdd BiasAddV1",
    lambda node: _per_channel(node, len(dims(node.inputs[0]))),
    lambda s, op: op(s.floats(2, 3), s.weight(3)),
    attributes="data_format",
    traits=Trait.ANY_ROWS,
    ranks=rank_changed_by(0),
    **ADDING,
)
BATCH_NORM = define(
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
    _batch_norm,
    lambda s, op: op(s.floats(2, 3, 2), s.weight(2), s.weight(2), *_MOMENTS, is_training=False)[0],
    attributes="epsilon data_format is_training exponential_avg_factor",
    rules={ANY: Rule(_scale_or_offset)},
)


def _batch_norm_gradient(node: Node) -> Signature:
    """In training, the statistics that it is handed are those of its input 1."""
    forward = _batch_norm(node)
    inputs = {**forward.inputs, 1: forward.output}
    if not node.attr("is_training"):
        return forward._replace(inputs={i: inputs[i] for i in range(5)}, ignored=frozenset({5}))
    if any(not each.inputs or each.inputs[0] is not node.inputs[1] for each in node.inputs[3:]):
        raise UnknownAxes
    return forward._replace(inputs={i: inputs[i] for i in range(3)}, ignored=frozenset({3, 4, 5}))


def _normalising(s: Sample, op: Any) -> tf.Tensor:
    operands = s.floats(2, 3, 2), s.floats(2, 3, 2), [0.5, 2.0]
    return op(*operands, *_MOMENTS, reserve_space_3=[], is_training=False)[0]


define(
    "FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3",
    _batch_norm_gradient,
    _normalising,
    attributes="epsilon data_format is_training",
)
