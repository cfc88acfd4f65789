"""Signatures of the ops that compute: elementwise, reducing, multiplying and convolving."""

from typing import Callable, Dict, Hashable, List, Optional

from tfsafeops._per_example.proof.graph import Node
from tfsafeops._per_example.proof.signature import (
    FIRST_AXIS_KEPT,
    LEADING,
    Labels,
    Signature,
    UnknownAxes,
    aligned,
    axes,
    dims,
    integers,
    kinds,
    labels,
    output_rank,
    unchanged,
)

ELEMENTWISE = kinds(
    """Abs Acos Acosh Add AddN Angle ApproximateEqual AsString Asin Asinh Atan Atan2 Atanh
    BesselI0e BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil
    CheckNumerics ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu
    EluGrad Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs Floor FloorDiv FloorMod
    Greater GreaterEqual Igamma Igammac Imag Inv Invert IsFinite IsInf IsNan LeakyRelu
    LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr
    Maximum Minimum Mod Mul MulNoNan Ndtri Neg NotEqual Polygamma Pow Real RealDiv
    Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad RightShift Rint Round Rsqrt
    RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad
    Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference StringToHashBucket
    StringToHashBucketFast StringToHashBucketStrong StringToNumber Sub Tan Tanh TanhGrad
    TruncateDiv TruncateMod Xdivy Xlog1py Xlogy Zeta"""
)
REDUCTIONS = kinds("""All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod Sum""")
CONVOLUTIONS = frozenset({"Conv2D", "Conv3D", "DepthwiseConv2dNative"})
TRANSPOSED_CONVOLUTIONS = frozenset(
    {"Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput"}
)
_PENALTIES = frozenset({"Add", "AddN", "L2Loss", "Sum"})
_WEIGHT_LIKE = frozenset({"Const", "Identity", "Variable"})


def _elementwise(node: Node) -> Signature:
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


def _is_weighted_penalty(node: Node) -> bool:
    """Say whether `node` multiplies a sum over weights by a fed coefficient."""
    sums = [item for item in node.inputs if item.kind in _PENALTIES and not item.reads_feeds]
    fed = [item for item in node.inputs if item.kind.startswith("Placeholder")]
    return node.kind == "Mul" and bool(sums and fed)


def _is_weight_like(node: Node) -> bool:
    return node.kind in _WEIGHT_LIKE and None not in node.static_shape


def _select(node: Node) -> Signature:
    condition = node.inputs[0]
    same = unchanged(1, 2)
    return same._replace(
        inputs={0: None if condition.dims is None else labels(condition), **same.inputs}
    )


def _channels_first(node: Node) -> bool:
    return node.attr("data_format", "NHWC").startswith("NC")


def _per_channel(node: Node, rank: int) -> Signature:
    channel = (1 if _channels_first(node) else rank - 1,)
    output = tuple(range(rank))
    return Signature(output, {0: output, **dict.fromkeys(range(1, len(node.inputs)), channel)})


def _batch_norm(node: Node) -> Signature:
    if node.tensor.value_index:
        raise UnknownAxes
    signature = _per_channel(node, len(node.attr("data_format")))
    if node.attr("is_training"):
        return signature._replace(
            across=frozenset(signature.output) - set(signature.inputs[1] or ())
        )
    return signature


def _reduction(node: Node) -> Signature:
    if node.inputs[0].dims is None and min(integers(node.inputs[1]), default=0) > 0:
        return FIRST_AXIS_KEPT
    operand = labels(node.inputs[0])
    reduced = axes(node.inputs[1], len(operand))
    output = [None if label in reduced else label for label in operand]
    if not node.attr("keep_dims", False):
        output = [label for label in output if label is not None]
    return Signature(tuple(output), {0: operand})


def _along(find_axes: Callable[[Node, int], List[int]]) -> Callable[[Node], Signature]:
    """For ops that keep their input's shape, and work across some axes."""

    def signature(node: Node) -> Signature:
        output = labels(node.inputs[0])
        return Signature(output, {0: output}, frozenset(find_axes(node, len(output))))

    return signature


def _on_trailing(count: int, operands: int = 1, results: Optional[int] = None) -> Callable:
    """For ops that turn the last `count` axes of their first operands into `results` others."""

    def signature(node: Node) -> Signature:
        batch = labels(node.inputs[0])[:-count]
        inputs = {i: aligned(dims(node.inputs[i])[:-count], batch) for i in range(operands)}
        if any(len(dims(node.inputs[i])) != len(batch) + count for i in range(operands)):
            raise UnknownAxes
        return Signature(batch + (None,) * (count if results is None else results), dict(inputs))

    return signature


def _into_matrices(*operands: int) -> Callable[[Node], Signature]:
    def signature(node: Node) -> Signature:
        batch = tuple(range(output_rank(node) - 2))
        return Signature((*batch, None, None), dict.fromkeys(operands, batch))

    return signature


def _ctc_loss(node: Node) -> Signature:
    """The op itself sorts the sparse labels by example."""
    steps: Labels = (None, "batch", None)
    output = steps if node.tensor.value_index else ("batch",)
    return Signature(output, {0: steps, 3: ("batch",)}, ignored=frozenset({1, 2}))


def _by_rows(*operands: int, shared: Labels = ()) -> Callable[[Node], Signature]:
    """For ops whose first axis is a batch."""
    inputs: Dict = {**dict.fromkeys(operands, ("batch",)), **dict.fromkeys(shared, ())}
    return lambda node: Signature(("batch",), inputs, any_rank=True)


def _matmul(node: Node) -> Signature:
    swapped = [
        node.attr("transpose_a") or node.attr("adj_x"),
        node.attr("transpose_b") or node.attr("adj_y"),
    ]
    batches = [() if node.op.type == "MatMul" else dims(item)[:-2] for item in node.inputs]
    batch = tuple(range(max(map(len, batches))))
    matrices = [("row", "sum"), ("sum", "column")]
    inputs = [
        aligned(sizes, batch) + (matrix[::-1] if swap else matrix)
        for sizes, matrix, swap in zip(batches, matrices, swapped)
    ]
    return Signature((*batch, "row", "column"), dict(enumerate(inputs)))


def _einsum(node: Node) -> Signature:
    left, output = node.attr("equation").replace("...", ".").split("->")
    terms = left.split(",")
    if any(len(set(term)) < len(term) for term in [*terms, output]):
        raise UnknownAxes
    batches = []
    for term, operand in zip(terms, node.inputs):
        start = term.find(".")
        batches.append(
            dims(operand)[start:][: len(dims(operand)) - len(term) + 1] if "." in term else ()
        )
    batch = tuple(range(max(map(len, batches))))

    def expanded(term: str, ellipsis: Labels) -> Labels:
        before, dot, after = term.partition(".")
        return (*before, *(ellipsis if dot else ()), *after)

    inputs = [expanded(term, aligned(sizes, batch)) for term, sizes in zip(terms, batches)]
    return Signature(expanded(output, batch), dict(enumerate(inputs)))


def _cross_entropy(node: Node) -> Signature:
    matrix = ("row", "class")
    sparse = node.kind.startswith("Sparse")
    inputs = [matrix if item.dims is None else aligned(item.dims, matrix) for item in node.inputs]
    if sparse:
        inputs = [matrix, ("row",)]
    output = matrix[: 1 + node.tensor.value_index]
    return Signature(output, dict(enumerate(inputs)), frozenset({"class"}))


def _block_lstm(node: Node) -> Signature:
    sequence: Labels = (None, "batch")
    inputs: Dict[int, Optional[Labels]] = {1: sequence, 2: ("batch",), 3: ("batch",)}
    return Signature(sequence, {**dict.fromkeys(range(4, 9), ()), **inputs}, any_rank=True)


def _one_hot(node: Node) -> Signature:
    indices = labels(node.inputs[0])
    output: List[Hashable] = list(indices)
    output.insert(node.attr("axis") % (len(indices) + 1), None)
    return Signature(tuple(output), {0: indices, 2: (), 3: ()})


def _each(names: str, rule: Callable) -> Dict[str, Callable]:
    return dict.fromkeys(names.split(), rule)


SIGNATURES: Dict[str, Callable[[Node], Signature]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(CONVOLUTIONS, _by_rows(0, shared=(1,))),
    **dict.fromkeys(TRANSPOSED_CONVOLUTIONS, _by_rows(2, shared=(1,))),
    **_each("Softmax LogSoftmax", _along(lambda node, rank: [rank - 1])),
    **_each(
        "Cumsum Cumprod CumulativeLogsumexp ReverseV2",
        _along(lambda node, rank: axes(node.inputs[1], rank)),
    ),
    **_each("MatrixBandPart Cholesky MatrixInverse", _along(lambda _, rank: [rank - 2, rank - 1])),
    **_each("TopKV2 FFT IFFT RFFT IRFFT", _on_trailing(1)),
    **_each("FFT2D IFFT2D RFFT2D IRFFT2D", _on_trailing(2)),
    **_each("MatrixSolve MatrixTriangularSolve", _on_trailing(2, operands=2)),
    **_each("MatrixDeterminant LogMatrixDeterminant", _on_trailing(2, results=0)),
    **_each("MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3", _on_trailing(2, results=1)),
    **_each("MatrixDiag MatrixDiagV2 MatrixDiagV3", _into_matrices(0)),
    **_each("MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3", _into_matrices(0, 1)),
    **_each("CTCLoss CTCLossV2", _ctc_loss),
    **_each("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits", _cross_entropy),
    **_each("BlockLSTM BlockLSTMV2", _block_lstm),
    **_each(
        """AvgPool AvgPool3D DepthToSpace ExtractImagePatches ExtractVolumePatches LRN MaxPool
        MaxPool3D MaxPoolV2 Multinomial ResizeArea ResizeBicubic ResizeBilinear
        ResizeNearestNeighbor SpaceToDepth""",
        _by_rows(0),
    ),
    **_each("RGBToHSV HSVToRGB AdjustHue AdjustSaturation", _on_trailing(1)),
    "AdjustContrastv2": _on_trailing(3),
    "BiasAdd": lambda node: _per_channel(node, len(dims(node.inputs[0]))),
    "Einsum": _einsum,
    "FusedBatchNorm": _batch_norm,
    "GRUBlockCell": _by_rows(0, 1, shared=(2, 3, 4, 5)),
    "L2Loss": lambda node: Signature((), {0: labels(node.inputs[0])}),
    "LSTMBlockCell": _by_rows(0, 1, 2, shared=(3, 4, 5, 6, 7)),
    "MatMul": _matmul,
    "OneHot": _one_hot,
    "Roll": _along(lambda node, rank: axes(node.inputs[2], rank)),
    "Select": _select,
}
