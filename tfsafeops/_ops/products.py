"""Products of matrices, linear algebra, and the kernels of whole recurrent cells."""

from typing import Any, Callable, Dict, Hashable, List, Optional, Sequence

from tfsafeops._forms import placed
from tfsafeops._forms.factored import Outer, StackedOuter
from tfsafeops._forms.form import Dense, Form
from tfsafeops._graph.node import (
    Node,
    dims,
    input_labels,
    integers,
    output_labels,
    output_rank,
    sizes_for,
)
from tfsafeops._graph.shapes import static_shape, transposed, widened
from tfsafeops._graph.signature import Labels, Signature, UnknownAxes, aligned, by_rows
from tfsafeops._ops.items import item_by_item
from tfsafeops._ops.record import ANY, Rule, SharedInput, Trait, define
from tfsafeops._ops.reductions import along, on_trailing
from tfsafeops._ops.sample import Sample
from tfsafeops._tf import tf


def arranged(form: Form, operand: Node, axes: Sequence[int]) -> Form:
    """Turn a form that runs through `operand`'s `axes` in that order into one of `operand`."""
    sizes = sizes_for(operand)
    shape = [sizes[axis] for axis in axes]
    order = [list(axes).index(axis) for axis in range(len(axes))]
    if order == sorted(order) and form.shape == static_shape(sizes):
        return form
    if None in static_shape(sizes) or None in form.shape:
        stack = form.dense()
        stack = tf.reshape(stack, [tf.shape(stack)[0], *shape])
        return Dense(transposed(stack, [0, *(1 + axis for axis in order)]))
    return placed.transpose(placed.reshape(form, shape), order)


@item_by_item
def _factors(shared_input: SharedInput) -> Form:
    node, index, unfolding = shared_input.node, shared_input.position, shared_input.unfolding
    own, output = input_labels(node, index), output_labels(node)
    other, labels = widened(shared_input.value(1 - index)), list(input_labels(node, 1 - index))
    labels = [("one", axis) if label is None else label for axis, label in enumerate(labels)]
    alone = [axis for axis, label in enumerate(labels) if label not in (*own, *output)]
    if alone:
        other = tf.reduce_sum(other, alone)
        labels = [label for label in labels if label in (*own, *output)]
    cotangent = widened(shared_input.cotangent)
    lacking = [axis for axis, label in enumerate(output) if label not in (*own, *labels)]
    if lacking:
        cotangent = tf.reduce_sum(cotangent, lacking)
    example = output[unfolding.axis]
    output = tuple(label for axis, label in enumerate(output) if axis not in lacking)

    heads = [label for label in own if label in labels and label in output]
    rows = [label for label in own if label in labels and label not in output]
    columns = [label for label in own if label not in labels and label in output]
    folded = [label for label in output if label not in own]

    sizes = dict(zip(own, shared_input.operand.static_shape))

    def factor(tensor: tf.Tensor, axes: Sequence[Hashable], side: List[Hashable]) -> tf.Tensor:
        groups = [
            [axes.index(label) for label in group] for group in [heads] * bool(heads) + [side]
        ]
        # The weight tells these sizes, where an input of unknown shape does not.
        known = [sizes.get(label) if label in side else None for label in axes]
        if tensor.shape.as_list() != tensor.shape.merge_with(known).as_list():
            tensor = tf.identity(tensor)
            tensor.set_shape(known)
        return shared_input.examples.stacked(
            tensor,
            unfolding._replace(axis=axes.index(example)),
            groups,
            [axes.index(label) for label in folded],
        )

    parts = factor(other, labels, rows), factor(cotangent, output, columns)
    covered = [own.index(label) for label in heads + rows + columns]
    ones = [axis for axis in range(len(own)) if axis not in covered]
    return arranged(
        (StackedOuter if heads else Outer)(*parts), shared_input.operand, covered + ones
    )


def _has_factors(node: Node, index: int) -> bool:
    if len(node.inputs) != 2 or node.inputs[1 - index].dims is None:
        return False
    elsewhere = (*input_labels(node, 1 - index), *output_labels(node), None)
    return all(label in elsewhere for label in input_labels(node, index))


def _gradient_of_one_matrix(node: Node) -> Optional[Callable[..., Any]]:
    """Where one matrix serves a whole stack, a CPU's kernel would read all of it for each entry."""
    stack, matrix = (each.tensor for each in node.inputs)
    if node.body or node.attr("adj_x") or not matrix.shape.is_fully_defined():
        return None
    *ones, rows, columns = shape = matrix.shape.as_list()
    is_real = stack.dtype.is_floating and stack.dtype == matrix.dtype == node.tensor.dtype
    if not is_real or set(ones) - {1} or 0 in shape or (stack.shape.ndims or 0) < len(shape):
        return None
    is_turned = node.attr("adj_y")
    inner, outer = (columns, rows) if is_turned else (rows, columns)

    def gradient(op: tf.Operation, cotangent: tf.Tensor) -> List[tf.Tensor]:
        sides = [tf.reshape(op.inputs[0], [-1, inner]), tf.reshape(cotangent, [-1, outer])]
        weights = tf.reshape(op.inputs[1], [rows, columns])
        of_stack = tf.matmul(sides[1], weights, transpose_b=not is_turned)
        of_matrix = tf.matmul(*(sides[::-1] if is_turned else sides), transpose_a=True)
        return [tf.reshape(of_stack, tf.shape(op.inputs[0])), tf.reshape(of_matrix, shape)]

    return gradient


def _matmul(*transposes: str) -> Callable[[Node], Signature]:
    def signature(node: Node) -> Signature:
        batches = [dims(operand)[:-2] for operand in node.inputs]
        batch = tuple(range(max(map(len, batches))))
        matrices = [("row", "sum"), ("sum", "column")]
        inputs = [
            aligned(sizes, batch) + (matrix[::-1] if node.attr(transpose) else matrix)
            for sizes, matrix, transpose in zip(batches, matrices, transposes)
        ]
        return Signature((*batch, "row", "column"), dict(enumerate(inputs)))

    return signature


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


_PRODUCT: Dict[str, Any] = {"rules": {ANY: Rule(_factors, _has_factors)}, "keeps_zero": any}
_MATMUL = {
    "traits": Trait.LAYER | Trait.SUMS | Trait.BROADCASTS,
    "operand_rank": lambda node: 2 if all(x.rank in (None, 2) for x in node.inputs) else None,
    "ranks": lambda node, rank: {0: rank or 2} if node.inputs[1].tensor.shape.ndims == 2 else {},
    **_PRODUCT,
}
define(
    "MatMul",
    _matmul("transpose_a", "transpose_b"),
    lambda s, op: (
        op(s.floats(4), s.weight(4, 2)),
        tf.transpose(op(s.weight(4, 2), s.floats(4), transpose_a=True, transpose_b=True)),
    ),
    attributes="transpose_a transpose_b grad_a grad_b",
    **{**_MATMUL, "traits": Trait.LAYER | Trait.SUMS | Trait.ANY_ROWS},
)
define(
    "BatchMatMul",
    _matmul("adj_x", "adj_y"),
    lambda s, op: tf.transpose(
        op(tf.transpose(s.floats(2, 4), [1, 2, 0]), s.weight(2, 4, 3), adj_x=True), [1, 0, 2]
    ),
    attributes="adj_x adj_y grad_x grad_y",
    **_MATMUL,
)
define(
    "BatchMatMulV2 BatchMatMulV3",
    _matmul("adj_x", "adj_y"),
    lambda s, op: [
        op(*pair, **({"Tout": tf.float32} if op.__name__.endswith("3") else {}), adj_y=True)
        for pair in [
            (s.floats(2, 3, 4), s.weight(2, 2, 4)),
            (s.floats(1, 3, 4), s.weight(2, 2, 4)),
            (s.weight(1, 2, 4), s.floats(3, 4)),
            (s.floats(3, 4), s.weight(1, 2, 4)),
        ]
    ],
    gradient=_gradient_of_one_matrix,
    attributes="adj_x adj_y grad_x grad_y",
    **_MATMUL,
)
define(
    "Einsum",
    _einsum,
    lambda s, op: (
        op([s.floats(2, 4), s.weight(4, 3, 2)], "btd,dhk->bhtk"),
        op([s.floats(3, 4), s.weight(3, 4, 2)], "bhd,hde->bhe"),
        op([s.floats(2, 4), s.weight(4)], "...d,d->..."),
    ),
    attributes="equation",
    traits=Trait.SUMS | Trait.BROADCASTS,
    **_PRODUCT,
)


def _into_matrices(*operands: int) -> Callable[[Node], Signature]:
    def signature(node: Node) -> Signature:
        batch = tuple(range(output_rank(node) - 2))
        return Signature((*batch, None, None), dict.fromkeys(operands, batch))

    return signature


def _invertible(s: Sample) -> tf.Tensor:
    root = tf.sin(s.floats(2, 3, 3))
    return tf.matmul(root, root, transpose_b=True) + tf.eye(3)


def _diagonals(types: str, axes: Any, operands: Callable[[Sample], list], *settings: Any) -> None:
    """The later versions of these ops take settings that the first one lacks."""
    define(
        f"{types} {types}V2 {types}V3",
        axes,
        lambda s, op: op(*operands(s), *(settings if op.__name__ != types else ())),
        attributes="align",
    )


_in_matrices = along(lambda _, rank: [rank - 2, rank - 1])
define("MatrixBandPart", _in_matrices, lambda s, op: op(s.floats(2, 3, 3), 1, 0))
define(
    "Cholesky MatrixInverse", _in_matrices, lambda s, op: op(_invertible(s)), attributes="adjoint"
)
define(
    "MatrixSolve MatrixTriangularSolve",
    on_trailing(2, operands=2),
    lambda s, op: op(_invertible(s), s.floats(2, 3, 1)),
    attributes="adjoint lower",
    traits=Trait.BROADCASTS,
)
define(
    "LogMatrixDeterminant MatrixDeterminant",
    on_trailing(2, results=0),
    lambda s, op: op(_invertible(s)),
)


def _diagonal_part(node: Node) -> Signature:
    """A band of several diagonals has an axis more than a single one."""
    batch = tuple(range(len(dims(node.inputs[0])) - 2))
    is_band = len(node.inputs) > 1 and len(set(integers(node.inputs[1]))) > 1
    return Signature((*batch, *[None] * (1 + is_band)), {0: batch})


_diagonals("MatrixDiagPart", _diagonal_part, lambda s: [s.floats(2, 3, 3)], 0, 0.0)
_diagonals("MatrixDiag", _into_matrices(0), lambda s: [s.floats(2, 3)], 0, -1, -1, 0.0)
_diagonals("MatrixSetDiag", _into_matrices(0, 1), lambda s: [s.floats(2, 3, 3), s.floats(2, 3)], 0)


def _block_lstm(node: Node) -> Signature:
    sequence: Labels = (None, "batch")
    inputs: Dict[int, Optional[Labels]] = {1: sequence, 2: ("batch",), 3: ("batch",)}
    return Signature(sequence, {**dict.fromkeys(range(4, 9), ()), **inputs}, any_rank=True)


def _fixed(*shapes: List[int]) -> List[tf.Tensor]:
    """Return weights that take no gradient, since no rule gives theirs."""
    return [
        tf.reshape(tf.sin(tf.range(float(tf.TensorShape(s).num_elements()))), s) for s in shapes
    ]


define(
    "BlockLSTM BlockLSTMV2",
    _block_lstm,
    lambda s, op: tf.transpose(
        op(
            2,
            tf.transpose(s.floats(2, 3), [1, 0, 2]),
            s.floats(2),
            s.floats(2),
            *_fixed([5, 8], [2], [2], [2], [8]),
        )[-1],
        [1, 0, 2],
    ),
    attributes="forget_bias cell_clip use_peephole",
    extents=(0,),
)


def _lstm_cell_weight(shared_input: SharedInput) -> Form:
    """The cell's own gradient op gives that of the gates, from the cotangents of c and of h."""
    op, examples, unfolding = shared_input.node.op, shared_input.examples, shared_input.unfolding
    names = [each.name for each in (*op.op_def.input_arg, *op.op_def.output_arg)]
    given = dict(zip(names, [*shared_input.inputs, *op.outputs[:-1]]))
    for name, index in (("cs_grad", 1), ("h_grad", 6)):
        read = shared_input.outputs.get(index)
        given[name] = tf.zeros_like(shared_input.cotangent) if read is None else read.cotangent
    gates = tf.raw_ops.LSTMBlockCellGrad(**given, use_peephole=op.get_attr("use_peephole"))[1]
    gates.set_shape([None, shared_input.operand.static_shape[-1]])
    if shared_input.operand.rank == 1:
        return Dense(examples.summed(widened(gates), unfolding, []))
    reads = tf.concat([given["x"], given["h_prev"]], 1)
    reads.set_shape([None, shared_input.operand.static_shape[0]])
    return Outer(*(examples.stacked(widened(part), unfolding, [[1]]) for part in (reads, gates)))


def _stepping(s: Sample, op: Any) -> Any:
    peepholes = _fixed([2], [2], [2])
    outputs = op(s.floats(3), s.floats(2), s.floats(2), s.weight(5, 8), *peepholes, s.weight(8))
    return outputs[1], outputs[6]


define(
    "LSTMBlockCell",
    by_rows(0, 1, 2, shared=range(3, 8)),
    _stepping,
    attributes="forget_bias cell_clip use_peephole",
    rules=dict.fromkeys(
        [3, 7], Rule(_lstm_cell_weight, lambda node, i: None not in node.inputs[i].static_shape)
    ),
)
define(
    "GRUBlockCell",
    by_rows(0, 1, shared=range(2, 6)),
    lambda s, op: op(s.floats(3), s.floats(2), *_fixed([5, 4], [5, 2], [4], [2]))[-1],
)
