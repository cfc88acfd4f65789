"""Sums in loops that Grappler can turn into a temporary variable.

It folds a tree of additions into one `AddN` for each shape among the terms. When memory is
short, it accumulates an `AddN` of three or more terms and a static shape in a variable.
"""

import collections
from typing import Iterator, List, NamedTuple, Optional, Set, Tuple

from tfsafeops._backprop.sums import FOLDED_MARK
from tfsafeops._tf import tf
from tfsafeops._tf.nodes import FORWARDERS, VARIABLES, Edge, InlinedOp, Shape, source_of

FIX = (
    "Take gradients with tso.gradients or tso.safe_optimizer. For a sum of the forward pass, or to "
    "leave the graph as it is, create the session with config=tso.session_config()."
)

_LIST_SUMS = ("AddN", "AccumulateNV2")
_FOLDABLE = ("Add", "AddV2", "AddN")
_INPUTS = ("Placeholder", "PlaceholderWithDefault", "IteratorGetNext")
_CPU_THRESHOLD = 0.8 * 256 * 2**20  # a CPU always reports 256 MiB
_ITEM_SIZES = {
    tf.as_dtype(name).as_datatype_enum: tf.as_dtype(name).size
    for name in ["float16", "float64", "int64", "complex64", "complex128", "uint8", "bool"]
}


class WideSum(NamedTuple):
    node: InlinedOp
    terms: int
    shape: Optional[Shape]


def wide_sums(nodes: List[InlinedOp]) -> List[WideSum]:
    found = []
    absorbed: Set[InlinedOp] = set()
    for node in reversed(nodes):
        overlaps = any(frame.parallel_iterations != 1 for frame in node.frames)
        is_sum = node.op in _FOLDABLE + _LIST_SUMS and _dtype(node) != tf.variant.as_datatype_enum
        if is_sum and overlaps and node not in absorbed:
            counts = collections.Counter(_shapes_of_terms(node, absorbed))
            if None in counts and len(counts) > 1:  # assume the worst of the unrecorded shapes
                unrecorded = counts.pop(None)
                counts[counts.most_common(1)[0][0]] += unrecorded
            found += [WideSum(node, terms, shape) for shape, terms in counts.items() if terms > 2]
    return found[::-1]


def _shapes_of_terms(root: InlinedOp, absorbed: Set[InlinedOp]) -> Iterator[Optional[Shape]]:
    pending = [root]
    while pending:
        part = pending.pop()
        for term in part.inputs:
            inner = _absorbed_sum(root, term)
            if inner is not None:
                absorbed.add(inner)
                pending.append(inner)
            elif part.op in _LIST_SUMS:
                shape = Edge(part, 0).shape
                yield term.shape if shape is None else shape
            elif not _is_scalar_constant(term):
                yield term.shape


def _can_fold(node: InlinedOp) -> bool:
    return node.op in _FOLDABLE and node.attr(FOLDED_MARK) is None and not node.has_control_edges


def _absorbed_sum(root: InlinedOp, term: Edge) -> Optional[InlinedOp]:
    node = term.node
    while node.op == "Identity" and node.consumers == 1 and node.inputs:  # Grappler removes these
        node = node.inputs[0].node
    alone = node.consumers == 1 and node.definition.device == root.definition.device
    return node if alone and _can_fold(root) and _can_fold(node) else None


def _is_scalar_constant(term: Edge) -> bool:
    source = source_of(term, FORWARDERS).node
    return source.op == "Const" and not source.definition.attr["value"].tensor.tensor_shape.dim


def find(nodes: List[InlinedOp], any_size: bool) -> Iterator[Tuple[InlinedOp, str]]:
    sums = wide_sums(nodes)
    if not sums:
        return
    # Grappler's estimate of the peak lies between these two.
    outputs = [Edge(node, port) for node in nodes for port in range(len(node.shapes or ()))]
    everything = sum(_bytes(output.node, output.shape) for output in outputs)
    weights = sum(_bytes(node, _stored_shape(node)) for node in nodes if node.op in VARIABLES)
    is_small = everything + weights < _CPU_THRESHOLD
    sizes_are_fed = _unknown_sizes_are_fed(nodes)
    for node, terms, shape in sums:
        is_safe = is_small and shape is not None and (-1 not in shape or sizes_are_fed)
        if is_safe and not any_size:
            continue
        if shape is None:
            verdict = "Its shape is not recorded, so whether this size triggers it is unknown."
        elif -1 in shape:
            verdict = "It is safe for as long as Grappler cannot infer the sizes shown as -1."
        elif weights + terms * _bytes(node, shape) > _CPU_THRESHOLD:
            verdict = "This size would trigger it on a CPU."
        elif is_small:
            verdict = "This size would not trigger it, but a larger model would."
        else:
            verdict = "This size may trigger it on a CPU."
        sized = "" if shape is None else f" of shape {list(shape)}"
        message = (
            f"This sum of {terms} terms{sized} is in a loop. Once Grappler estimates that the "
            "graph needs 80% of the device's memory (205 MiB on a CPU), it fails with "
            f"'AlreadyExistsError ... tmp_var'. {verdict}"
        )
        yield node, message


def _unknown_sizes_are_fed(nodes: List[InlinedOp]) -> bool:
    """Whether some input leaves a size open, and none has a default that would tell Grappler."""

    def is_open(node: InlinedOp) -> bool:
        shapes = [Edge(node, port).shape for port in range(len(node.shapes or ()))]
        return any(shape is None or -1 in shape for shape in shapes)

    open_inputs = {node.op for node in nodes if node.op in _INPUTS and is_open(node)}
    return bool(open_inputs) and "PlaceholderWithDefault" not in open_inputs


def _dtype(node: InlinedOp) -> Optional[int]:
    attribute = node.attr("T") or node.attr("dtype")
    return None if attribute is None else attribute.type


def _stored_shape(variable: InlinedOp) -> Optional[Shape]:
    attribute = variable.attr("shape")
    return None if attribute is None else tuple(dim.size for dim in attribute.shape.dim)


def _bytes(node: InlinedOp, shape: Optional[Shape]) -> int:
    size = _ITEM_SIZES.get(_dtype(node), 4)
    for length in shape or ():
        size *= abs(length)  # like Grappler, count an unknown size as one
    return size
