"""Ops that work entry by entry."""

from typing import Any, Dict, Optional

import numpy as np

from tfsafeops._forms import transforms
from tfsafeops._forms.form import Form
from tfsafeops._graph.node import (
    Node,
    dims,
    entries,
    input_labels,
    integers,
    labels,
    output_labels,
    tensor_of,
)
from tfsafeops._graph.shapes import widened, working_dtype
from tfsafeops._graph.signature import LEADING, Signature, UnknownAxes, aligned, unchanged
from tfsafeops._graph.size import product
from tfsafeops._ops import ragged, values
from tfsafeops._ops.broadcasts import ADDING, broadcasting, summed
from tfsafeops._ops.record import (
    ANY,
    OpRecord,
    Rule,
    SharedInput,
    Trait,
    behind,
    define,
    first,
    has,
    is_a,
    rank_changed_by,
    record_of,
)
from tfsafeops._ops.sample import Example, Sample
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
    is_made = has(source, Trait.LOOKS_UP) and not all(
        map(_is_weight, node.inputs[:index] + node.inputs[index + 1 :])
    )
    return {index: others} if is_made else {}


def _is_weight(node: Node) -> bool:
    return is_a(behind(node), CONSTANT, VARIABLE)


def _is_weighted_penalty(node: Node) -> bool:
    """Say whether `node` multiplies a sum over weights by a fed coefficient."""
    sums = [item for item in node.inputs if has(item, Trait.REDUCES) or is_a(item, ADD, ADD_N)]
    is_fed = any(has(item, Trait.FED) for item in node.inputs)
    return is_a(node, MUL) and is_fed and not all(item.reads_feeds for item in sums)


def _is_weight_like(node: Node) -> bool:
    return is_a(node, CONSTANT, IDENTITY, VARIABLE) and None not in node.static_shape


def _define(types: str, example: Example, traits: Trait = Trait.NONE, **facts: Any) -> OpRecord:
    return _define_inert(types, example, traits, **{**broadcasting(), **facts})


def _define_inert(
    types: str, example: Example, traits: Trait = Trait.NONE, **facts: Any
) -> OpRecord:
    """For ops through which no form of a real weight passes."""
    traits |= Trait.ELEMENTWISE
    return define(types, _axes, example, traits=traits, ranks=_ranks, **facts)


def _any(s: Sample, op: Any) -> tf.Tensor:
    return op(s.floats(2, 3))


def _unit(s: Sample) -> tf.Tensor:
    return 0.5 + 0.4 * tf.sin(s.floats(2, 3))


def _both_ways(s: Sample, op: Any) -> Any:
    shared = 0.5 + 0.4 * tf.sin(s.weight(3))
    return op(_unit(s), shared), op(shared, _unit(s))


def _of_ids(s: Sample, op: Any) -> tf.Tensor:
    return op(s.ids(9, 2, 3), 1 + s.ids(3, 1, 3))


def _of_flags(s: Sample, op: Any) -> tf.Tensor:
    return op(s.ids(2, 2, 3) > 0, s.ids(2, 1, 3) > 0)


def _complex(s: Sample) -> tf.Tensor:
    return tf.complex(s.floats(2, 3), _unit(s))


def _of_sizes(s: Sample, op: Any) -> Any:
    """Also give it a shape, so that the `value` is put to use."""
    ones = tf.ones([s.size, op(tf.shape(s.floats(6))[1], 2)])
    return ones, _of_ids(s, op) if op.__name__.startswith("Floor") else _both_ways(s, op)


def _smaller(node: Node) -> np.ndarray:
    """`tf.bincount` clamps its size from both sides, often to one number."""
    for limit, other in (node.inputs, node.inputs[::-1]):
        floors = other.inputs if is_a(other, MAXIMUM) else []
        if (
            limit.is_known
            and node.dims == ()
            and any(each.is_known and entries(each) == entries(limit) for each in floors)
        ):
            return limit.value
    return values.of_integers(min)(node)


def _cast_value(node: Node) -> np.ndarray:
    """A Jacobian shifts the axes that are not negative, by adding a comparison to them."""
    flags = node.inputs[0]
    masks = record_of(flags).lengths.masks
    if masks is None:
        return values.operand(node)
    position, result = masks
    return values.of_integers(lambda *pair: int((pair[position] >= pair[1 - position]) == result))(
        flags
    )


def _cast(node: Node, index: int, form: Form) -> Form:
    return transforms.cast(form, working_dtype(node.inputs[0].tensor.dtype))


_define(
    """Abs Asinh Atan Ceil Elu Erf Floor Relu Relu6 Rint Round Selu Sign Sin Softsign Square
    Tanh""",
    _any,
    keeps_zero=all,
)
_define(
    "Neg",
    lambda s, op: (_any(s, op), tf.ones([s.size, op(-2)])),
    keeps_zero=all,
    value=lambda node: values.array(
        [-each for each in integers(node.inputs[0])], values.operand(node).shape
    ),
)
_define("BesselI0e BesselI1e Cos Erfc Sigmoid Softplus", _any)
_define(
    """Acos Asin Atanh Cosh Digamma Erfinv Exp Expm1 Inv Lgamma Log Log1p Ndtri Reciprocal Rsqrt
    Sinh Sqrt Tan""",
    lambda s, op: op(_unit(s)),
)
_define("Acosh", lambda s, op: op(1 + _unit(s)))
_define("LeakyRelu", _any, attributes="alpha", keeps_zero=all)
_define("FakeQuantWithMinMaxArgs", _any, attributes="min max num_bits narrow_range")
_define_inert("Bucketize", lambda s, op: op(s.floats(2, 3), [0.0, 0.5]), attributes="boundaries")
_define(
    "CheckNumerics", lambda s, op: op(s.floats(2, 3), "checked"), attributes="message", **ADDING
)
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
    pull=_cast,
)

ADD = _define(
    "Add AddV2",
    _of_sizes,
    Trait.LINEAR,
    keeps_zero=all,
    value=values.combined(values.total),
    **ADDING,
)
ADD_N = _define(
    "AddN",
    lambda s, op: op([s.floats(2, 3), s.floats(2, 3)]),
    Trait.LINEAR,
    keeps_zero=all,
    **ADDING,
)
SUB = _define(
    "Sub",
    _of_sizes,
    Trait.LINEAR,
    keeps_zero=all,
    value=values.combined(values.difference),
    places=ragged.row_lengths,
    **broadcasting(lambda node, index: -1 if index else 1),
)
MUL = _define(
    "Mul",
    _of_sizes,
    Trait.LINEAR,
    keeps_zero=any,
    value=values.combined(lambda a, b: product([a, b])),
    **broadcasting(lambda node, index: widened(node.inputs[1 - index].tensor)),
)
REAL_DIV = _define(
    "RealDiv",
    lambda s, op: (_both_ways(s, op), op(s.floats(3), 2.0)),
    Trait.LINEAR,
    keeps_zero=first,
    **broadcasting(
        lambda node, index: (
            tf.reciprocal(widened(node.inputs[1].tensor))
            if index == 0 and node.inputs[1].dims == ()
            else None
        )
    ),
)
_define("FloorDiv", _of_sizes, value=values.combined(values.quotient))
_define("FloorMod", _of_sizes, value=values.of_integers(lambda a, b: a % b if b else None))
DIV = _define("Div DivNoNan", _both_ways, Trait.LINEAR, keeps_zero=first)
MAXIMUM = _define(
    "Maximum", _both_ways, Trait.PICKS, keeps_zero=all, value=values.combined(values.larger)
)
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
_define_inert("ApproximateEqual", lambda s, op: op(_unit(s), _unit(s), 0.2), attributes="tolerance")
_define("Polygamma Zeta", lambda s, op: op(2.0, 1 + _unit(s)))
_define("Betainc", lambda s, op: op(2.0, 3.0, _unit(s)))
_define("ClipByValue", lambda s, op: op(tf.stop_gradient(s.floats(2, 3)), -0.5, 0.5))
_define_inert("Complex", lambda s, op: _complex(s))
_define_inert("Angle ComplexAbs Conj Imag Real", lambda s, op: op(_complex(s)))

_define_inert(
    "BitwiseAnd BitwiseOr BitwiseXor LeftShift Mod RightShift TruncateDiv TruncateMod", _of_ids
)
_define_inert("IsFinite IsInf IsNan", _any)
_define_inert("Invert", lambda s, op: op(s.ids(9, 2, 3)))
_define_inert("Equal", _of_ids, Trait.COMPARES, attributes="incompatible_shape_error")
_define_inert(
    "NotEqual", _of_ids, Trait.COMPARES, attributes="incompatible_shape_error", keeps_zero=all
)
_define_inert("Less", _of_ids, Trait.COMPARES, masks=(0, False))
_define_inert("Greater", _of_ids, Trait.COMPARES, masks=(1, False))
_define_inert("GreaterEqual", _of_ids, Trait.COMPARES, masks=(0, True))
_define_inert("LessEqual", _of_ids, Trait.COMPARES, masks=(1, True))
_define_inert("LogicalNot", lambda s, op: op(s.floats(2, 3) > 0), Trait.LOGICAL)
_define_inert("LogicalOr", _of_flags, Trait.LOGICAL, keeps_zero=all)
_define_inert("LogicalAnd", _of_flags, Trait.LOGICAL, keeps_zero=any)

_define_inert(
    "AsString",
    lambda s, op: op(s.ids(9, 2, 3)),
    attributes="precision scientific shortest width fill",
)
_define_inert(
    "StringLength StringLower StringStrip StringToNumber StringUpper",
    lambda s, op: op(tf.as_string(s.ids(9, 2, 3))),
    attributes="unit encoding",
)
_define_inert(
    "StaticRegexReplace",
    lambda s, op: op(tf.as_string(s.ids(9, 2, 3)), "[1-3]", "x"),
    attributes="pattern rewrite replace_global",
)
_define_inert(
    "StringToHashBucket StringToHashBucketFast",
    lambda s, op: op(tf.as_string(s.ids(9, 2, 3)), 5),
    attributes="num_buckets",
)
_define_inert(
    "StringToHashBucketStrong",
    lambda s, op: op(tf.as_string(s.ids(9, 2, 3)), 5, [1, 2]),
    attributes="num_buckets key",
)


def _bitcast(node: Node) -> Signature:
    if node.tensor.dtype.size != node.inputs[0].tensor.dtype.size:
        raise UnknownAxes
    return unchanged(0)


define(
    "Bitcast",
    _bitcast,
    lambda s, op: op(s.floats(2, 3), tf.int32) > 0,
    attributes="type",
    shape=lambda node: dims(node.inputs[0]),
)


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
    traits=Trait.SELECTS,
    shape=lambda node: dims(node.inputs[1] if node.inputs[1].dims else node.inputs[2]),
    pull=broadcasting()["pull"],
)


def _per_channel(node: Node, rank: int) -> Signature:
    channel = (1 if node.attr("data_format", "NHWC").startswith("NC") else rank - 1,)
    output = tuple(range(rank))
    return Signature(output, {0: output, **dict.fromkeys(range(1, len(node.inputs)), channel)})


def batch_norm_axes(node: Node) -> Signature:
    if node.tensor.value_index:
        raise UnknownAxes
    signature = _per_channel(node, len(node.attr("data_format")))
    if not node.attr("is_training"):
        return signature
    return signature._replace(across=frozenset(signature.output) - set(signature.inputs[1] or ()))


def _batch_norm(shared_input: SharedInput) -> Form:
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
    batch_norm_axes,
    lambda s, op: op(
        s.floats(2, 3, 2), s.weight(2), s.weight(2), [0.1, -0.2], [0.5, 2.0], is_training=False
    )[0],
    attributes="epsilon data_format is_training exponential_avg_factor",
    rules={ANY: Rule(_batch_norm)},
)
