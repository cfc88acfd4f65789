"""Ops that work entry by entry."""

import operator
from typing import Any, Dict, Optional

import numpy as np

from tfsafeops._forms import transforms
from tfsafeops._graph.node import Node, dims, entries, labels
from tfsafeops._graph.shapes import widened, working_dtype
from tfsafeops._graph.signature import LEADING, Signature, UnknownAxes, aligned, unchanged
from tfsafeops._graph.size import product
from tfsafeops._ops import ragged, values
from tfsafeops._ops.broadcasts import ADDING, broadcasting
from tfsafeops._ops.record import Trait, behind, define, family, first, has, is_a, record_of
from tfsafeops._ops.sample import Sample, of_floats
from tfsafeops._ops.sources import CONSTANT, IDENTITY, VARIABLE
from tfsafeops._tf import tf


def _axes(node: Node) -> Signature:
    ranks = [operand.rank for operand in node.inputs if operand.rank is not None]
    unranked = [index for index, operand in enumerate(node.inputs) if operand.rank is None]
    rank = node.tensor.shape.ndims
    if rank is None:
        rank = max(ranks, default=0)
        if unranked and not rank and _is_weighted_penalty(node):
            node.assumed_rank = True
        elif unranked and not rank:
            if len({node.inputs[index] for index in unranked}) > 1:
                return Signature(LEADING, dict.fromkeys(range(len(node.inputs))), any_rank=True)
            scalars = dict.fromkeys(range(len(node.inputs)), ())
            return unchanged()._replace(inputs={**scalars, **unchanged(*unranked).inputs})
        elif unranked:
            # Beside activations, an operand of unknown rank is a rate or a label, never larger.
            if all(_is_weight_like(operand) for operand in node.inputs if operand.rank == rank):
                raise UnknownAxes
            node.assumed_rank = True
    output = tuple(range(rank))
    inputs = [None if item.dims is None else aligned(item.dims, output) for item in node.inputs]
    return Signature(output, dict(enumerate(inputs)))


def _ranks(node: Node, rank: Optional[int]) -> Dict[int, int]:
    ranks = [operand.tensor.shape.ndims for operand in node.inputs]
    if ranks.count(None) != 1:
        return {}
    index, others = ranks.index(None), max((each for each in ranks if each), default=0)
    if rank is not None and rank > others:
        return {index: rank}
    # What is fed as it is may be a rate. What is looked up is more likely to have a row each.
    source = behind(node.inputs[index], Trait.KEEPS_ORDER)
    beside = node.inputs[:index] + node.inputs[index + 1 :]
    are_weights = all(is_a(behind(each), CONSTANT, VARIABLE) for each in beside)
    return {index: others} if has(source, Trait.LOOKS_UP) and not are_weights else {}


def _is_weighted_penalty(node: Node) -> bool:
    """Say whether `node` multiplies a sum over weights by a fed coefficient."""
    sums = [item for item in node.inputs if has(item, Trait.REDUCES) or is_a(item, ADD, ADD_N)]
    is_fed = any(has(item, Trait.FED) for item in node.inputs)
    return is_a(node, MUL) and is_fed and not all(item.reads_feeds for item in sums)


def _is_weight_like(node: Node) -> bool:
    return is_a(node, CONSTANT, IDENTITY, VARIABLE) and None not in node.static_shape


def _unit(s: Sample) -> tf.Tensor:
    return 0.5 + 0.4 * tf.sin(s.floats(2, 3))


def _both_ways(s: Sample, op: Any) -> Any:
    shared = 0.5 + 0.4 * tf.sin(s.weight(3))
    return op(_unit(s), shared), op(shared, _unit(s))


def _of_ids(s: Sample, op: Any) -> tf.Tensor:
    return op(s.ids(9, 2, 3), 1 + s.ids(3, 1, 3))


def _of_flags(s: Sample, op: Any) -> tf.Tensor:
    return op(s.ids(2, 2, 3) > 0, s.ids(2, 1, 3) > 0)


def _complex(s: Sample, op: Any) -> tf.Tensor:
    parts = s.floats(2, 3), _unit(s)
    return op(*parts) if op.__name__ == "Complex" else op(tf.complex(*parts))


def _of_text(s: Sample, op: Any) -> tf.Tensor:
    return op(tf.as_string(s.ids(9, 2, 3)), pattern="[1-3]", rewrite="x", num_buckets=5, key=[1, 2])


def _of_sizes(s: Sample, op: Any) -> Any:
    """Also give it a shape, so that the `value` is put to use."""
    ones = tf.ones([s.size, op(tf.shape(s.floats(6))[1], 2)])
    return ones, _of_ids(s, op) if op.__name__.startswith("Floor") else _both_ways(s, op)


def _smaller(node: Node) -> np.ndarray:
    """`tf.bincount` clamps its size from both sides, often to one number."""
    for limit, other in (node.inputs, node.inputs[::-1]):
        floors = [each for each in other.inputs if each.is_known and other.kind == "Maximum"]
        if node.dims == () and limit.is_known and entries(limit) in map(entries, floors):
            return limit.value
    return values.of_integers(min)(node)


def _cast_value(node: Node) -> np.ndarray:
    """A Jacobian shifts the axes that are not negative, by adding a comparison to them."""
    flags = node.inputs[0]
    masks = record_of(flags).lengths.masks
    if masks is None:
        return values.operand(node)
    at, result = masks
    return values.of_integers(lambda *pair: int((pair[at] >= pair[1 - at]) == result))(flags)


def _slope_of_a_quotient(node: Node, index: int) -> Any:
    divisor = node.inputs[1]
    return tf.reciprocal(widened(divisor.tensor)) if index == 0 and divisor.dims == () else None


_define = family(_axes, Trait.ELEMENTWISE, ranks=_ranks, **broadcasting())
_linear = family(_axes, Trait.ELEMENTWISE | Trait.LINEAR, ranks=_ranks, keeps_zero=all, **ADDING)
_inert = family(_axes, Trait.ELEMENTWISE, ranks=_ranks)  # no form of a real weight passes these
_ANY_FLOATS = of_floats(2, 3, boundaries=[0.0, 0.5], message="checked")

_define(
    """Abs Asinh Atan Ceil Elu Erf Floor LeakyRelu Relu Relu6 Rint Round Selu Sign Sin Softsign
    Square Tanh""",
    _ANY_FLOATS,
    attributes="alpha",
    keeps_zero=all,
)
_define(
    "Neg",
    lambda s, op: (op(s.floats(2, 3)), tf.ones([s.size, op(-2)])),
    keeps_zero=all,
    value=values.of_integers(operator.neg),
)
_define("BesselI0e BesselI1e Cos Erfc Sigmoid Softplus", _ANY_FLOATS)
_define(
    """Acos Asin Atanh Cosh Digamma Erfinv Exp Expm1 Inv Lgamma Log Log1p Ndtri Reciprocal Rsqrt
    Sinh Sqrt Tan""",
    lambda s, op: op(_unit(s)),
)
_define("Acosh", lambda s, op: op(1 + _unit(s)))
_define("FakeQuantWithMinMaxArgs", _ANY_FLOATS, attributes="min max num_bits narrow_range")
_define("CheckNumerics", _ANY_FLOATS, **ADDING)
CAST = _define(
    "Cast",
    lambda s, op: (
        op(s.floats(2, 3), tf.float64),
        tf.ones([s.size, 1 + op(tf.constant(2) >= 2, tf.int32)]),
        op(s.size, tf.int64) * 0 + op(s.ids(3), tf.int64),
    ),
    Trait.KEEPS_ORDER | Trait.LINEAR,
    keeps_zero=all,
    attributes="Truncate",
    value=_cast_value,
    pull=lambda node, _, form: transforms.cast(form, working_dtype(node.inputs[0].tensor.dtype)),
)

ADD = _linear("Add AddV2", _of_sizes, value=values.combined(values.total))
ADD_N = _linear("AddN", lambda s, op: op([s.floats(2, 3), s.floats(2, 3)]))
SUB = _linear(
    "Sub",
    _of_sizes,
    value=values.combined(values.difference),
    places=ragged.row_lengths,
    **broadcasting(lambda node, index: -1 if index else 1),
)
MUL = _linear(
    "Mul",
    _of_sizes,
    keeps_zero=any,
    value=values.combined(lambda a, b: product([a, b])),
    **broadcasting(lambda node, index: widened(node.inputs[1 - index].tensor)),
)
REAL_DIV = _linear(
    "RealDiv",
    lambda s, op: (_both_ways(s, op), op(s.floats(3), 2.0)),
    keeps_zero=first,
    **broadcasting(_slope_of_a_quotient),
)
DIV = _define("Div DivNoNan", _both_ways, Trait.LINEAR, keeps_zero=first)
_define("FloorDiv", _of_sizes, value=values.combined(values.quotient))
_define("FloorMod", _of_sizes, value=values.of_integers(lambda a, b: a % b if b else None))
_define("Maximum", _both_ways, Trait.PICKS, keeps_zero=all, value=values.combined(values.larger))
_define("Minimum", _both_ways, Trait.PICKS, keeps_zero=all, value=_smaller)
_define("SquaredDifference", _both_ways, keeps_zero=all)
_define("Igamma Igammac MulNoNan Pow Xdivy Xlog1py Xlogy", _both_ways)
# Not every TensorFlow can broadcast these, or their gradients.
_define(
    """Atan2 EluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad
    SoftplusGrad SoftsignGrad SqrtGrad TanhGrad""",
    lambda s, op: op(_unit(s), _unit(s)),
)
_define("LeakyReluGrad", lambda s, op: op(_unit(s), s.floats(2, 3)), attributes="alpha")
_define("Polygamma Zeta", lambda s, op: op(2.0, 1 + _unit(s)))
_define("Betainc", lambda s, op: op(2.0, 3.0, _unit(s)))
_define("ClipByValue", lambda s, op: op(tf.stop_gradient(s.floats(2, 3)), -0.5, 0.5))

_inert("Angle Complex ComplexAbs Conj Imag Real", _complex)
_inert("Bucketize IsFinite IsInf IsNan", _ANY_FLOATS)
_inert("BitwiseAnd BitwiseOr BitwiseXor LeftShift Mod RightShift TruncateDiv TruncateMod", _of_ids)
_inert("Invert", lambda s, op: op(s.ids(9, 2, 3)))
_inert("ApproximateEqual", lambda s, op: op(_unit(s), _unit(s), 0.2), attributes="tolerance")
_inert("Equal", _of_ids, Trait.COMPARES, attributes="incompatible_shape_error")
_inert("NotEqual", _of_ids, Trait.COMPARES, attributes="incompatible_shape_error", keeps_zero=all)
_inert("Less", _of_ids, Trait.COMPARES, masks=(0, False))
_inert("Greater", _of_ids, Trait.COMPARES, masks=(1, False))
_inert("GreaterEqual", _of_ids, Trait.COMPARES, masks=(0, True))
_inert("LessEqual", _of_ids, Trait.COMPARES, masks=(1, True))
_inert("LogicalNot", lambda s, op: op(s.floats(2, 3) > 0), Trait.LOGICAL)
_inert("LogicalOr", _of_flags, Trait.LOGICAL, keeps_zero=all)
_inert("LogicalAnd", _of_flags, Trait.LOGICAL, keeps_zero=any)
_inert(
    "AsString",
    lambda s, op: op(s.ids(9, 2, 3)),
    attributes="precision scientific shortest width fill",
)
_inert(
    """StaticRegexReplace StringLength StringLower StringStrip StringToHashBucket
    StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper""",
    _of_text,
    attributes="unit encoding replace_global",
)


def _bitcast(node: Node) -> Signature:
    if node.tensor.dtype.size != node.inputs[0].tensor.dtype.size:
        raise UnknownAxes
    return unchanged(0)


define("Bitcast", _bitcast, lambda s, op: op(s.floats(2, 3), tf.int32) > 0, shape=values.like(0))


def _select(node: Node) -> Signature:
    condition, same = node.inputs[0], unchanged(1, 2)
    flags = None if condition.dims is None else labels(condition)
    return same._replace(inputs={0: flags, **same.inputs})


_define(
    "SelectV2", lambda s, op: op(s.ids(2, 1, 3) > 0, s.weight(3), s.floats(2, 3)), Trait.SELECTS
)
define(
    "Select",
    _select,
    lambda s, op: op(s.ids(2) > 0, s.floats(2, 3), s.floats(2, 3)),
    Trait.SELECTS,
    shape=lambda node: dims(node.inputs[1] if node.inputs[1].dims else node.inputs[2]),
    pull=broadcasting()["pull"],
)
