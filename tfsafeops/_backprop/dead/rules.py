"""What each type of op does to dead entries. An op without a rule keeps all its inputs live."""

import enum
import math
from typing import Any, Callable, Dict, NamedTuple, Optional, Tuple

from tfsafeops._backprop.dead import masks
from tfsafeops._backprop.dead.masks import Mask
from tfsafeops._tf import tf

Bounds = Tuple[float, float]
ANY: Bounds = (-math.inf, math.inf)
_UNIT: Bounds = (0, 1)
_NOT_NEGATIVE: Bounds = (0, math.inf)


class Family(enum.Enum):
    OPAQUE = enum.auto()
    FLAT = enum.auto()  # its result does not move with its inputs
    ENTRYWISE = enum.auto()
    LINEAR = enum.auto()  # it moves, copies and adds entries
    REDUCTION = enum.auto()
    ROWS = enum.auto()  # each result reads one row of the input
    PRODUCT = enum.auto()  # matrix products and convolutions
    CARRIER = enum.auto()  # control flow and arrays, which hand a gradient on bit for bit


class Selects(enum.Enum):
    """How an op can leave entries of an input out of its result."""

    BY_CONDITION = enum.auto()
    BY_INDEX = enum.auto()
    BY_VALUE = enum.auto()
    BY_FACTOR = enum.auto()  # the other operand, where that is a zero that does not move


class Singularity(NamedTuple):
    """Where an operand makes the op's value or slope infinite or NaN."""

    operand: int = 0
    domain: Bounds = ANY
    poles: Tuple[float, ...] = ()
    is_root: bool = False  # the value is finite at a pole, and only the slope is not


class DeadRule(NamedTuple):
    family: Family = Family.OPAQUE
    has_slope: bool = False  # its gradient multiplies by something made of the forward values
    selects: Optional[Selects] = None
    singularity: Optional[Singularity] = None
    # The entries of input `index` that the live entries of the first output read.
    back: Optional[Callable[[tf.Operation, int, tf.Tensor], Mask]] = None
    # The entries of input `index` that the op selects.
    chosen: Optional[Callable[[tf.Operation, int], Mask]] = None
    bounds: Optional[Callable[..., Bounds]] = None  # from those of the floating inputs
    zero_if: Tuple[int, ...] = ()  # the result is zero wherever one of these inputs is
    vanishes: bool = False  # the result is zero where the input is minus infinity


def _same(op: tf.Operation, index: int, mask: tf.Tensor) -> Mask:
    return mask  # whoever reads it fits it to the input's shape


def _unreduced(op: tf.Operation, index: int, mask: tf.Tensor) -> Mask:
    return mask if mask.shape.ndims == 0 else masks.unreduced(op, masks.whole(mask, op.outputs[0]))


def _rows(op: tf.Operation, index: int, mask: tf.Tensor) -> Mask:
    return tf.reduce_any(masks.whole(mask, op.outputs[0]), -1, keepdims=True)


def _row_of_loss(op: tf.Operation, index: int, mask: tf.Tensor) -> Mask:
    return tf.expand_dims(mask, -1)


def _factor(op: tf.Operation, index: int, mask: tf.Tensor) -> Mask:
    named = masks.labels(op)
    return named and masks.relabelled(mask, named[1], named[0][index])


def _bias(op: tf.Operation, index: int, mask: tf.Tensor) -> Mask:
    return mask if index == 0 or op.get_attr("data_format") == b"NHWC" else None


def _normalised(op: tf.Operation, index: int, mask: tf.Tensor) -> Mask:
    rank = op.inputs[0].shape.ndims
    if index != 0 or rank is None:
        return None
    if not op.get_attr("is_training"):
        return mask
    channels = 1 if op.get_attr("data_format").startswith(b"NC") else rank - 1
    others = [axis for axis in range(rank) if axis != channels]
    return tf.reduce_any(masks.whole(mask, op.outputs[0]), others, keepdims=True)


def _branch(op: tf.Operation, index: int) -> Mask:
    condition, rank = op.inputs[0], op.outputs[0].shape.ndims
    if op.type == "Select" and condition.shape.ndims not in (0, rank or 0):  # it may choose rows
        shape = tf.shape(condition)
        ones = tf.ones([tf.rank(op.outputs[0]) - tf.size(shape)], tf.int32)
        sizes = condition.shape.as_list() + [1] * (rank - 1) if rank and condition.shape else None
        condition = tf.reshape(condition, tf.concat([shape, ones], 0))
        condition.set_shape(sizes)
    return condition if index == 1 else tf.logical_not(condition)


def _equal_to_result(op: tf.Operation, index: int) -> Mask:
    """Ties are all live, and so is whatever may have made the result NaN."""
    result = op.outputs[0]
    if rule_of(op.type).family is Family.REDUCTION:
        result = masks.unreduced(op, result)
    return tf.equal(op.inputs[index], result) | tf.is_nan(result)


def _other_factor(op: tf.Operation, index: int) -> Mask:
    is_cast = op.inputs[1 - index].op.type == "Cast"
    source = op.inputs[1 - index].op.inputs[0] if is_cast else op.inputs[1 - index]
    return source if source.dtype == tf.bool else masks.nonzero(op.inputs[1 - index])


def _other_matrix(op: tf.Operation, index: int) -> Mask:
    named = masks.labels(op)
    other = masks.nonzero(op.inputs[1 - index])
    return named and masks.relabelled(other, named[0][1 - index], named[0][index])


def _first(a: Bounds, *_: Bounds) -> Bounds:
    return a


def _union(*each: Bounds) -> Bounds:
    return min(low for low, _ in each), max(high for _, high in each)


def _sum(*terms: Bounds) -> Bounds:
    return sum(low for low, _ in terms), sum(high for _, high in terms)


def _negated(a: Bounds) -> Bounds:
    return -a[1], -a[0]


def _product(a: Bounds, b: Bounds) -> Bounds:
    ends = [x * y if x and y else 0 for x in a for y in b]
    return min(ends), max(ends)


def _inverse(a: Bounds) -> Bounds:
    return (1 / a[1], 1 / a[0] if a[0] else math.inf) if a[0] >= 0 and a[1] > 0 else ANY


def _magnitude(a: Bounds) -> Bounds:
    return max(a[0], -a[1], 0), max(-a[0], a[1])


def _root(a: Bounds) -> Bounds:
    return max(a[0], 0) ** 0.5, max(a[1], 0) ** 0.5


def _power(a: Bounds, exponent: Bounds) -> Bounds:
    is_even = exponent[0] == exponent[1] and exponent[0] % 2 == 0
    return _NOT_NEGATIVE if a[0] >= 0 or is_even else ANY


def _total(a: Bounds) -> Bounds:
    return a[0] if a[0] >= 0 else -math.inf, a[1] if a[1] <= 0 else math.inf


def _within(bounds: Bounds) -> Callable[..., Bounds]:
    return lambda *_: bounds


def _each_end(choose: Callable[[float, float], float]) -> Callable[..., Bounds]:
    return lambda a, b: (choose(a[0], b[0]), choose(a[1], b[1]))


_RULES: Dict[str, DeadRule] = {}
_OPAQUE, _CARRIER = DeadRule(), DeadRule(Family.CARRIER, bounds=_union)


def rule_of(op_type: str) -> DeadRule:
    if op_type.startswith(("TensorArray", "TensorList", "Optional")):
        return _CARRIER
    return _RULES.get(op_type, _OPAQUE)


def _define(op_types: str, family: Family, **fields: object) -> None:
    if family is Family.ENTRYWISE:
        fields.setdefault("back", _same)
    _RULES.update(dict.fromkeys(op_types.split(), DeadRule(family, **fields)))  # type: ignore[arg-type]


def _curve(op_types: str, singularity: Optional[Singularity] = None, **fields: object) -> None:
    _define(op_types, Family.ENTRYWISE, has_slope=True, singularity=singularity, **fields)


_AT_ZERO = Singularity(domain=_NOT_NEGATIVE, poles=(0,))
_DIVISOR = Singularity(operand=1, poles=(0,))
_OVERFLOWS = Singularity(domain=(-math.inf, 10))  # half precision's limit

_define("StopGradient", Family.FLAT, bounds=_first)
_define("Floor Ceil Round Rint Sign FloorDiv", Family.FLAT)
_define("ZerosLike", Family.FLAT, bounds=_within((0, 0)))
_define("OnesLike", Family.FLAT, bounds=_within((1, 1)))
_define("OneHot RandomUniform", Family.FLAT, bounds=_within(_UNIT))

_define("Enter RefEnter Switch RefSwitch Merge RefMerge IdentityN", Family.CARRIER, bounds=_union)
_define("Exit RefExit NextIteration RefNextIteration", Family.CARRIER, bounds=_union)

_KEEPS_ZERO: Dict[str, Any] = {"zero_if": (0,)}
_define("Identity Snapshot Cast EnsureShape", Family.ENTRYWISE, bounds=_first, **_KEEPS_ZERO)
_define("Conj Real CheckNumerics", Family.ENTRYWISE, bounds=_first, **_KEEPS_ZERO)
_define("Neg", Family.ENTRYWISE, bounds=_negated, **_KEEPS_ZERO)
_define("Add AddV2 AddN", Family.ENTRYWISE, bounds=_sum)
_define("Sub", Family.ENTRYWISE, bounds=lambda a, b: _sum(a, _negated(b)))
_define("BiasAdd", Family.ENTRYWISE, back=_bias)
_define("LeakyRelu", Family.ENTRYWISE, **_KEEPS_ZERO)
_define("ReluGrad Relu6Grad LeakyReluGrad", Family.ENTRYWISE)

_curve("Abs", bounds=_magnitude, **_KEEPS_ZERO)
_curve("Square", bounds=lambda a: _product(_magnitude(a), _magnitude(a)), **_KEEPS_ZERO)
_curve("SquaredDifference", bounds=_within(_NOT_NEGATIVE))
_curve("Tanh Sin Erf Softsign", bounds=_within((-1, 1)), **_KEEPS_ZERO)
_curve("Cos", bounds=_within((-1, 1)))
_curve("Sigmoid", bounds=_within(_UNIT), vanishes=True)
_curve("Softplus Erfc", bounds=_within(_NOT_NEGATIVE))
_curve("Elu Selu", bounds=_within((-2, math.inf)), **_KEEPS_ZERO)
_curve("Tan Atan Asinh", **_KEEPS_ZERO)
_curve("BesselI0e BesselI1e FloorMod DivNoNan")
_curve("TanhGrad SigmoidGrad SoftplusGrad SoftsignGrad EluGrad SeluGrad")
_curve("RsqrtGrad ReciprocalGrad InvGrad")
_curve("Exp", _OVERFLOWS, bounds=lambda a: (0, 1 if a[1] <= 0 else math.inf), vanishes=True)
_curve("Expm1", _OVERFLOWS, bounds=_within((-1, math.inf)), **_KEEPS_ZERO)
_curve("Sinh Cosh", Singularity(domain=(-10, 10)))
_curve("Log Lgamma Digamma", _AT_ZERO)
_curve("Log1p", Singularity(domain=(-1, math.inf), poles=(-1,)), **_KEEPS_ZERO)
_curve("Sqrt", _AT_ZERO._replace(is_root=True), bounds=_root, **_KEEPS_ZERO)
_curve("Pow", _AT_ZERO._replace(is_root=True), bounds=_power)
_curve("Rsqrt", _AT_ZERO, bounds=lambda a: _inverse(_root(a)))
_curve("Reciprocal Inv SqrtGrad", Singularity(poles=(0,)))
_curve("RealDiv Div", _DIVISOR, bounds=lambda a, b: _product(a, _inverse(b)), **_KEEPS_ZERO)
_curve("Xdivy", _DIVISOR)
_curve("Atan2", _DIVISOR._replace(is_root=True))
_curve("Xlogy Polygamma", _AT_ZERO._replace(operand=1))
_curve("Xlog1py", Singularity(1, (-1, math.inf), (-1,)))
_curve("Asin Acos", Singularity(domain=(-1, 1), poles=(-1, 1), is_root=True))
_curve("Atanh Erfinv", Singularity(domain=(-1, 1), poles=(-1, 1)))
_curve("Ndtri", Singularity(domain=_UNIT, poles=(0, 1)))
_curve("Acosh", Singularity(domain=(1, math.inf), poles=(1,), is_root=True))
_curve(
    "Mul MulNoNan", selects=Selects.BY_FACTOR, chosen=_other_factor, bounds=_product, zero_if=(0, 1)
)

_BY_VALUE = {"selects": Selects.BY_VALUE, "chosen": _equal_to_result}
_define("Relu Relu6", Family.ENTRYWISE, bounds=_within(_NOT_NEGATIVE), **_BY_VALUE, **_KEEPS_ZERO)
_define("Maximum", Family.ENTRYWISE, bounds=_each_end(max), **_BY_VALUE)
_define("Minimum", Family.ENTRYWISE, bounds=_each_end(min), **_BY_VALUE)
_define("ClipByValue", Family.ENTRYWISE, bounds=lambda _, a, b: (a[0], b[1]), **_BY_VALUE)
_define("Max Min", Family.REDUCTION, has_slope=True, back=_unreduced, bounds=_first, **_BY_VALUE)
_define(
    "Select SelectV2", Family.ENTRYWISE, selects=Selects.BY_CONDITION, chosen=_branch, bounds=_union
)

_define("Sum", Family.REDUCTION, back=_unreduced, bounds=_total)
_define("Mean", Family.REDUCTION, back=_unreduced, bounds=_first)
_define("Prod EuclideanNorm", Family.REDUCTION, has_slope=True, back=_unreduced)
_define("L2Loss", Family.REDUCTION, has_slope=True, back=_same, bounds=_within(_NOT_NEGATIVE))

_define("Reshape ExpandDims Squeeze Transpose Tile BroadcastTo Fill", Family.LINEAR, bounds=_first)
_define("ReverseV2 ReverseSequence Roll MirrorPad SpaceToDepth DepthToSpace", Family.LINEAR)
_define("Pack ConcatV2", Family.LINEAR, bounds=_union)
_define("Pad PadV2 Cumsum ScatterNd TensorScatterAdd SpaceToBatchND Diag", Family.LINEAR)
_define("MatrixDiag MatrixDiagV2 MatrixDiagV3 AvgPool AvgPool3D", Family.LINEAR)
_define("SegmentSum SegmentMean DynamicStitch BatchToSpaceND", Family.LINEAR)
_define("Split SplitV Unpack DynamicPartition", Family.LINEAR, bounds=_first)
_BY_INDEX = {"selects": Selects.BY_INDEX}
_define("StridedSlice Slice Gather GatherV2 GatherNd", Family.LINEAR, bounds=_first, **_BY_INDEX)
_define("DiagPart MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3", Family.LINEAR, **_BY_INDEX)
_define("MatrixBandPart MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3", Family.LINEAR, **_BY_INDEX)
_define("TensorScatterUpdate UnsortedSegmentSum", Family.LINEAR, **_BY_INDEX)
_define("TopKV2 MaxPool MaxPool3D", Family.LINEAR, selects=Selects.BY_VALUE)

_define("Softmax", Family.ROWS, has_slope=True, back=_rows, bounds=_within(_UNIT), vanishes=True)
_define("LogSoftmax", Family.ROWS, has_slope=True, back=_rows, bounds=_within((-math.inf, 0)))
_define(
    "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
    Family.ROWS,
    has_slope=True,
    back=_row_of_loss,
)
_define(
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
    Family.ROWS,
    has_slope=True,
    back=_normalised,
)
_define("Cumprod", Family.OPAQUE, has_slope=True)

_define(
    "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum",
    Family.PRODUCT,
    has_slope=True,
    selects=Selects.BY_FACTOR,
    back=_factor,
    chosen=_other_matrix,
    zero_if=(0, 1),
)
_define(
    "Conv2D Conv3D DepthwiseConv2dNative Conv2DBackpropInput Conv3DBackpropInputV2",
    Family.PRODUCT,
    has_slope=True,
    back=masks.through_convolution,
)

# A custom gradient that TensorFlow itself puts on an activation.
ACTIVATION = DeadRule(Family.ENTRYWISE, has_slope=True, back=_same)

# The groups of op types that the analyses ask about, beside the rules.
ADDITIONS = ("Add", "AddV2", "AddN")
SUMS = (*ADDITIONS, "Sum", "Mean")
SIGNED_SUMS = (*ADDITIONS, "Sub")
SQUARES = ("Square", "SquaredDifference", "L2Loss")
ROOTS = ("Sqrt", "Pow")
SCALINGS = ("Mul", "RealDiv")
KEEP_A_DEGREE = (*SUMS, "Identity", "Cast")
WRONG_AT_ZERO = (*ROOTS, "EuclideanNorm", "Cumprod")  # `exact` may replace their gradients
SLOPE_FROM_RESULT = ("Pow", "SqrtGrad", "RsqrtGrad")
SLOPE_FROM_A_FACTOR = ("RealDiv", "Div", "Prod")  # beside those that are `zero_if` any input is
FILL_WITH_ZEROS = ("Pad", "ScatterNd")
READ_ONLY_A_SHAPE = ("ZerosLike", "OnesLike")
HAND_ON = ("Identity", "Switch", "Enter")
FINITENESS_TESTS = ("IsNan", "IsFinite")
COUNTERS = ("Range", "Cast")
SIZES = ("Shape", "ShapeN", "Size")
INDEX_ARITHMETIC = (*SUMS, "Pack", "StridedSlice", "Sub", "Identity")
UNIFORM_DRAWS = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
VARIABLES = ("VariableV2", "Variable", "VarHandleOp", "ReadVariableOp", "ResourceGather")
PLACEHOLDERS = ("Placeholder", "PlaceholderWithDefault")
FIXED_WEIGHTS = ("Const", "OneHot")


def is_draw(op_type: str, distribution: str = "") -> bool:
    return "Random" in op_type and distribution in op_type
