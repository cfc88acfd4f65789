"""Fills in each node's signature, sizes and value, from the sources to the loss."""

from typing import Any, Callable, Dict, FrozenSet, List, Mapping, Optional, Sequence

from tfsafeops._backprop.fused import FUSED_OPS, Role
from tfsafeops._per_example.declarations import Declaration, declaration_of
from tfsafeops._per_example.graph.size import (
    Product,
    Size,
    Symbol,
    expect_equal,
    of_symbol,
    product,
)
from tfsafeops._per_example.proof import arithmetic, movement
from tfsafeops._per_example.proof.graph import JOIN, Dims, ForwardGraph, Node
from tfsafeops._per_example.proof.signature import (
    LEADING,
    Labels,
    Signature,
    UnknownAxes,
    aligned,
    dims,
    entries,
)
from tfsafeops._per_example.proof.sources import batch_sources, carries_values, is_fed, is_variable
from tfsafeops._per_example.proof.values import value_of
from tfsafeops._tf import tensors, tf

SIGNATURES = {**arithmetic.SIGNATURES, **movement.SIGNATURES}

Partial = Sequence[Optional[Size]]


def analyse(
    ys: tf.Tensor, assume_matrices: bool, copies: Mapping[tf.Operation, Any]
) -> ForwardGraph:
    """With `assume_matrices`, a matmul's operand of unknown rank is taken for a matrix."""
    graph = ForwardGraph(ys, copies)
    sizes = _Sizes(graph)
    for node in graph.nodes:
        node.reads_feeds = is_fed(node) or any(operand.reads_feeds for operand in node.inputs)
        sizes.rank_operands(node, assume_matrices)
        try:
            node.signature = _signature(node)
        except UnknownAxes:
            node.signature = None
        node.dims = sizes.infer(node)
        node.value = value_of(node)
        node.is_known = node.kind in SIGNATURES
    graph.batch_sources = batch_sources(graph)
    for node in graph.descendants(list(graph.batch_sources), carries_values):
        node.holds_batch_data = True
    return graph


def _signature(node: Node) -> Optional[Signature]:
    if node.override in FUSED_OPS:
        return _fused(node)
    declaration = declaration_of(node.op, node.override) if node.inputs else None
    if declaration is not None:
        return _declared(node, declaration)
    if node.override is None and node.kind in SIGNATURES:
        return SIGNATURES[node.kind](node)
    return None


def _fused(node: Node) -> Signature:
    fused = FUSED_OPS[str(node.override)]
    roles = dict(enumerate(fused.input_axes(node.op)))

    def batch_at(axis: object) -> Labels:
        return (*[None] * axis, "batch") if isinstance(axis, int) else ()

    ignored = frozenset(index for index, role in roles.items() if role is Role.INTERNAL)
    return Signature(
        batch_at(fused.output_axes(node.op)[node.tensor.value_index]),
        {index: batch_at(role) for index, role in roles.items() if index not in ignored},
        ignored=ignored,
        any_rank=True,
    )


def _declared(node: Node, declaration: Declaration) -> Signature:
    output = LEADING if declaration.elementwise else LEADING[:1]
    # tf.custom_gradient lists its function's results first, then the arguments.
    is_custom = node.kind == "IdentityN" and str(node.override).startswith("CustomGradient")
    results = node.tensor.value_index + 1 if is_custom else 0
    inputs: Dict[int, Optional[Labels]] = {}
    for index, operand in enumerate(node.inputs[results:], results):
        shared = index - results in declaration.shared_inputs or is_variable(operand)
        inputs[index] = () if shared or operand.rank == 0 else output
        if declaration.elementwise and inputs[index] and operand.dims and node.tensor.shape.ndims:
            inputs[index] = aligned(operand.dims, output[: node.tensor.shape.ndims])
    return Signature(output, inputs, ignored=frozenset(range(results)), any_rank=True)


class _Sizes:
    def __init__(self, graph: ForwardGraph) -> None:
        self._graph = graph
        self._broadcasts: Dict[FrozenSet[Size], Size] = {}

    def infer(self, node: Node) -> Dims:
        tensor = node.tensor
        shape = tensors.stored_shape(tensor) if tensor.dtype == tf.resource else tensor.shape
        static = None if shape.ndims is None else shape.as_list()
        if static is not None and all(static):
            return tuple(static)
        try:
            derived = self._derive(node, static)
        except UnknownAxes:
            derived = static
        if derived is None:
            return None
        known_sizes: Partial = [None] * len(derived) if static is None else static
        if len(known_sizes) != len(derived):
            derived = known_sizes
        # A size of zero becomes a symbol too, so that sizes can always be divided.
        return tuple(
            known or size or self._fresh(node, axis)
            for axis, (known, size) in enumerate(zip(known_sizes, derived))
        )

    def rank_operands(self, node: Node, assume_matrices: bool) -> None:
        """Give sizes to operands whose rank only the op that reads them tells."""
        if node.kind == "MatMul" and (assume_matrices or node.op.type == "MatMul"):
            rank = 2 if all(operand.rank in (None, 2) for operand in node.inputs) else None
        else:
            rank = node.tensor.shape.ndims if node.kind in arithmetic.CONVOLUTIONS else None
        for operand in node.inputs if rank else ():
            if operand.dims is None:
                operand.dims = tuple(self._fresh(operand, axis) for axis in range(rank or 0))
                node.assumed_rank = node.tensor.shape.ndims is None

    def _fresh(self, node: Node, axis: int, like: Sequence[Size] = ()) -> Product:
        size = of_symbol(Symbol(node.tensor, axis, self._graph.is_top_level(node)))
        for other in like:
            expect_equal(size, other)
        return size

    def _derive(self, node: Node, static: Optional[Partial]) -> Optional[Partial]:
        signature = node.signature
        if signature is None or node.kind == "PlaceholderWithDefault":
            return static
        if node.kind in movement.JOINS:
            return self._joined(node, signature, static)
        if node.kind in _SHAPE_RULES:
            return _SHAPE_RULES[node.kind](node)
        if signature.any_rank and static is None:
            return None
        rank = len(static) if signature.any_rank and static is not None else len(signature.output)
        sizes = [self._along(node, signature, axis) for axis in range(rank)]
        if node.kind == "Tile":
            pairs = zip(dims(node.inputs[0]), entries(node.inputs[1]))
            return [None if count is None else product([size, count]) for size, count in pairs]
        return sizes

    def _joined(
        self, node: Node, signature: Signature, static: Optional[Partial]
    ) -> Optional[Partial]:
        options = [node.inputs[index].dims for index in signature.inputs]
        if node.kind == JOIN and len(node.inputs) == 1:
            return options[0] or static
        ranks = {None if option is None else len(option) for option in options}
        rank = len(static) if static is not None else ranks.pop() if len(ranks) == 1 else None
        if rank is None:
            return None
        ranked = [option for option in options if option is not None and len(option) == rank]
        sizes: List[Size] = []
        for axis in range(rank):
            along = [option[axis] for option in ranked]
            settled = len(ranked) == len(options) and len(set(along)) == 1
            # A symbol may stand for another size in the next iteration, so it stays inside.
            fixed = settled and isinstance(along[0], int)
            sizes.append(along[0] if fixed else self._fresh(node, axis, along))
        return sizes

    def _along(self, node: Node, signature: Signature, axis: int) -> Optional[Size]:
        label = signature.output[axis] if axis < len(signature.output) else None
        if label is None:
            return None
        found: List[Size] = []
        certain = not node.assumed_rank or node.kind not in arithmetic.ELEMENTWISE
        for index, labels in signature.inputs.items():
            operand = node.inputs[index]
            if labels is None or label not in labels:
                certain &= labels is not None
            elif operand.dims is None or labels.index(label) >= len(operand.dims):
                certain = False
            else:
                found.append(operand.dims[labels.index(label)])
        known = [size for size in found if isinstance(size, int) and size > 1]
        if known:
            return known[0]
        if not certain:
            return self._fresh(node, axis, found)
        if not found:
            return 1 if node.kind in arithmetic.ELEMENTWISE else None
        return self._broadcast(node, axis, [size for size in found if size != 1] or [1])

    def _broadcast(self, node: Node, axis: int, sizes: List[Size]) -> Size:
        if len(set(sizes)) == 1:
            return sizes[0]
        parts = frozenset().union(*map(_broadcast_parts, sizes))
        if parts not in self._broadcasts:
            size = self._broadcasts[parts] = self._fresh(node, axis, sizes)
            next(iter(size.powers))[0].broadcast_of = parts
        return self._broadcasts[parts]


def _broadcast_parts(size: Size) -> FrozenSet[Size]:
    if isinstance(size, Product) and size.coefficient == 1 and len(size.powers) == 1:
        ((symbol, power),) = size.powers
        if power == 1 and symbol.broadcast_of:
            return symbol.broadcast_of
    return frozenset({size})


def _reshaped(node: Node) -> Partial:
    shape = node.tensor.shape
    static = shape.as_list() if shape.ndims is not None else None
    asked = (
        entries(node.inputs[1]) if static is None or node.inputs[1].value is not None else static
    )
    sizes = [None if size in (-1, 0) else size for size in asked]
    if static is not None:
        sizes = [known or size for known, size in zip(static, sizes)]
    if sizes.count(None) == 1 and node.inputs[0].dims is not None:
        others = [size for size in sizes if size is not None]
        sizes[sizes.index(None)] = product(node.inputs[0].dims, over=others)
    return sizes


def _range(node: Node) -> Partial:
    start, limit, step = (entries(setting)[0] for setting in node.inputs)
    return [limit if start == 0 and step == 1 else None]


_SHAPE_RULES: Dict[str, Callable[[Node], Partial]] = {
    **dict.fromkeys(movement.IDENTITIES | {"ZerosLike", "OnesLike"}, lambda n: dims(n.inputs[0])),
    **dict.fromkeys(movement.RANDOM | {"Fill"}, lambda node: entries(node.inputs[0])),
    "BroadcastTo": lambda node: entries(node.inputs[1]),
    "Range": _range,
    "Reshape": _reshaped,
    "Select": lambda node: dims(node.inputs[1] if node.inputs[1].dims else node.inputs[2]),
}
