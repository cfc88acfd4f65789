"""From the view of a scalar loss to the analysis of its examples' losses."""

from typing import Any, Container, List, Optional, Sequence

import numpy as np

from tfsafeops._analysis import findings
from tfsafeops._analysis.inlining import copies_ahead
from tfsafeops._analysis.result import Analysis
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.node import Node
from tfsafeops._graph.solver import reachable
from tfsafeops._ops.elementwise import DIV, MUL, REAL_DIV
from tfsafeops._ops.record import Trait, behind, has, is_a
from tfsafeops._ops.slices import only_adds_axes
from tfsafeops._ops.sources import constant_in
from tfsafeops._per_example.losses.last_ops import LossSplitter
from tfsafeops._per_example.losses.locating import ExampleLocator
from tfsafeops._per_example.losses.one_example import SIZE_OF_ONE
from tfsafeops._per_example.reductions import building
from tfsafeops._tf import callers, tf
from tfsafeops.errors import SafetyWarning


def taken_apart(
    graph: ForwardGraph,
    xs: Sequence[tf.Tensor],
    examples: Optional[Node] = None,
    axis: int = 0,
) -> Analysis:
    """Build the `[B]` losses. They are those of the examples alone unless a finding says not."""
    locator = ExampleLocator(graph, examples, axis % (examples.rank or 1) if examples else 0)
    with building(graph.root.tensor, "per_example_losses"):
        splitter = None if locator.batch == 1 else LossSplitter(graph, locator)
        locator.check_guess()
        losses = splitter.losses() if splitter else tf.reshape(graph.root.tensor, [1])
    copies = copies_ahead(graph, xs, locator.layouts, locator.batch) if splitter and xs else {}
    analysis = Analysis(losses, xs, graph.named_inputs, copies)
    for reader in splitter.sizes.readers if splitter else ():
        if analysis.graph.find(reader.tensor):
            analysis.separation.note(findings.batch_size(reader))
    return analysis


def warn_of_scaling(graph: ForwardGraph, batch: Any, but: Container[Node] = ()) -> None:
    """Warn if the losses of a private call end with a division by a multiple of a static `batch`.

    Nothing tells such a number from one that only happens to fit. Those in `but` are dealt with.
    """
    if not isinstance(batch, int) or batch < 2:
        return

    def terms(node: Node) -> List[Node]:
        is_linear = has(node, Trait.LINEAR | Trait.SELECTS) or only_adds_axes(node)
        return [each for each in node.inputs if is_linear and each.reads_feeds >= node.reads_feeds]

    for node in reachable([graph.root], terms):
        divisor = node.holds_batch_data and _divisor(node, batch, but)
        if divisor:
            return callers.warn(
                f"The loss is divided by the number {divisor}, and the batch's static size is "
                f"{batch}. If that is no accident, each example's gradient is {batch} times "
                "smaller than you meant, and the noise and the regularisers are not. Use "
                "tf.reduce_mean, or divide by tf.shape(x)[0].",
                SafetyWarning,
            )


def _divisor(node: Node, batch: int, but: Container[Node]) -> Optional[int]:
    """Half of a squared error is no mean over two examples, and most small factors are weights."""
    if is_a(node, DIV, REAL_DIV):
        number = _number(node.inputs[1], but)
        return int(number) if number >= batch and not number % batch else None
    factors = [_number(each, but) for each in node.inputs] if is_a(node, MUL) else []
    counts = [count for count in (batch, 2 * batch) if count > 2]
    return next((n for n in counts if np.isclose(factors, 1 / n, 1e-4, 0).any()), None)


def _number(node: Node, but: Container[Node]) -> float:
    source = behind(node, Trait.KEEPS_ORDER)
    value = None if SIZE_OF_ONE in source.op.name or node in but else constant_in(source)
    return 0.0 if value is None else float(np.real(value))
