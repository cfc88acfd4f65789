"""Sizes that are constants in each trace of a function, and yet follow the batch."""

from typing import Any, Dict, Hashable, List, NamedTuple, Set

import numpy as np

from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.node import Node
from tfsafeops._graph.solver import reachable
from tfsafeops._ops.elementwise import CAST
from tfsafeops._ops.record import is_a
from tfsafeops._ops.sources import CONSTANT
from tfsafeops._per_example.losses.batch_sizes import SIZE_NAME
from tfsafeops._privacy.leaks import batch_of
from tfsafeops._tf import bodies, tensors, tf
from tfsafeops.errors import ExamplesMixError

_REMEDY = (
    "Give the tf.function an input_signature with None for each size that varies, so that the "
    "proof can follow it; or pad all batches to one length; or use tso.PrivateTrainer."
)


class _TracedSizes(NamedTuple):
    examples: Any
    widths: Dict[str, List[Any]]  # of each input, apart from the examples' axis
    counting: Set[str]  # the constants that equal the count, or one over it


class Traces:
    """Each trace is proved alone, so what changes from one to the next is held here."""

    def __init__(self) -> None:
        self._seen: Dict[Hashable, List[_TracedSizes]] = {}

    def check(self, forward: ForwardGraph, step: Hashable) -> None:
        graphs = tensors.enclosing_graphs(forward.root.op.graph)
        names = [each.name for each in graphs if each.building_function]
        if not names:
            return
        now, earlier = _sizes(forward), self._seen.setdefault((names[-1], step), [])
        for before in earlier:
            for name in now.widths.keys() & before.widths.keys():
                changed = [p for p in zip(before.widths[name], now.widths[name]) if _differ(*p)]
                if changed:
                    raise ExamplesMixError(
                        f"This step was traced with a size of {changed[0][0]} in '{name}', and now "
                        f"with {changed[0][1]}. If the longest example sets that size, the others' "
                        f"gradients may depend on it. {_REMEDY}"
                    )
            if _differ(before.examples, now.examples) and before.counting & now.counting:
                raise ExamplesMixError(
                    f"'{min(before.counting & now.counting)}' is the batch's size as a Python "
                    "number, such as x.shape[0], so each example's gradient depends on how many "
                    f"others there are. Use tf.reduce_mean or tf.shape. {_REMEDY}"
                )
        earlier += [] if now in earlier else [now]


def numbers_in(loss: tf.Tensor) -> List[Any]:
    """Return the constants that the loss computes with, apart from sizes that TensorFlow named.

    If two traces differ in them, the function has used a size as a number, as in a division.
    """

    def is_a_number(op: tf.Operation) -> bool:
        is_cast = any(each.type in CAST.types for each in op.outputs[0].consumers())
        return op.outputs[0].dtype.is_floating or (is_cast and not SIZE_NAME.search(op.name))

    def inside(op: tf.Operation) -> List[tf.Operation]:
        graphs = bodies.functions_of(op).graphs if op.type in bodies.TYPES else []
        return [each for graph in graphs for each in graph.get_operations()]

    ops = reachable([loss.op], lambda op: [*(each.op for each in op.inputs), *inside(op)])
    constants = [op for op in ops if op.type in CONSTANT.types and is_a_number(op)]
    return [np.unique(tensors.constant(op)).tobytes() for op in constants]


def _is_the_count(constant: tf.Operation, count: int) -> bool:
    return bool(np.isclose(float(tensors.constant(constant)), [count, 1 / count], 1e-3, 0).any())


def _differ(one: Any, other: Any) -> bool:
    return None not in (one, other) and one != other


def _sizes(forward: ForwardGraph) -> _TracedSizes:
    size = forward.root.dims[0] if forward.root.dims else None
    count = size if isinstance(size, int) else None

    def widths(node: Node) -> List[Any]:
        dims = list(node.dims or ())
        axis = dims.index(size) if size in dims else 0
        return [each if isinstance(each, int) else None for each in dims[:axis] + dims[axis + 1 :]]

    def counts(node: Node) -> bool:
        is_number = is_a(node, CONSTANT) and node.dims == () and node.tensor.dtype.is_floating
        return bool(count and is_number and _is_the_count(node.op, count))

    return _TracedSizes(
        count,
        {node.op.name: widths(node) for node in batch_of(forward)},
        {node.op.name for node in forward.nodes if counts(node)},
    )
