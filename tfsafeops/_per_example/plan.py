"""Choosing a method for each of `xs`, and saying why."""

import collections
import copy
import enum
from typing import Dict, List, NamedTuple, Optional, Sequence

from tfsafeops._analysis import findings
from tfsafeops._analysis.examples import is_one_of_many
from tfsafeops._analysis.findings import GraphFinding
from tfsafeops._analysis.result import Analysis
from tfsafeops._analysis.trace import Unproved
from tfsafeops._graph.node import Node
from tfsafeops._ops.control_flow import EXIT
from tfsafeops._ops.record import is_a
from tfsafeops._per_example.arguments import Target
from tfsafeops._per_example.fallback import can_fold
from tfsafeops._tf import callers, contexts, tensors, tf
from tfsafeops.errors import (
    FallbackWarning,
    InvalidArgumentError,
    SafetyWarning,
    UnsupportedGraphError,
)

_NAMES_SHOWN = 4


class Method(enum.Enum):
    ONE_PASS = "one_pass"
    LOOP = "loop"
    UNCONNECTED = "unconnected"


class Choice(NamedTuple):
    target: Target
    nodes: List[Node]
    method: Method
    finding: Optional[GraphFinding] = None  # why one pass cannot serve


class Plan:
    """A caller that has made the `analysis` of `ys` and `targets` may pass it."""

    def __init__(
        self,
        ys: tf.Tensor,
        targets: Sequence[Target],
        method: str,
        analysis: Optional[Analysis] = None,
    ) -> None:
        self.ys, self.method = ys, method
        self._can_fall_back: Optional[bool] = None
        xs = [target.tensor for target in targets]
        self.analysis = analysis or Analysis(ys, xs, copies={} if method == "loop" else None)
        self.graph, self.paths = self.analysis.graph, self.analysis.paths
        self.has_one_example = self.analysis.has_one_loss
        self._earlier_loop = self._find_earlier_loop()
        self.choices = list(map(self._choose, targets, self.analysis.nodes_of_xs))

    @property
    def can_fall_back(self) -> bool:
        """Whether a run that disproves a guess of the proof can take the loop instead."""
        if self._can_fall_back is None:
            xs = [node.tensor for choice in self.choices for node in choice.nodes]
            self._can_fall_back = self.method == "auto" and can_fold(self.ys, xs)
        return self._can_fall_back

    def by_loop(self) -> "Plan":
        """Return the plan in which every connected target takes the loop."""
        plan = copy.copy(self)
        plan.choices = [
            choice._replace(method=Method.LOOP) if choice.nodes else choice
            for choice in self.choices
        ]
        return plan

    def chosen(self, method: Method) -> Dict[int, Choice]:
        return {i: choice for i, choice in enumerate(self.choices) if choice.method is method}

    def _choose(self, target: Target, nodes: List[Node]) -> Choice:
        nodes = [node for node in nodes if node in self.paths.states]
        if not nodes or not (target.dtype.is_floating or target.dtype.is_complex):
            return Choice(target, [], Method.UNCONNECTED)
        if self.method == "loop":
            return Choice(target, nodes, Method.LOOP)
        finding = next(filter(None, map(self._obstacle, nodes)), None)
        return Choice(target, nodes, Method.LOOP if finding else Method.ONE_PASS, finding)

    def _find_earlier_loop(self) -> Optional[Node]:
        here = contexts.innermost_loop(contexts.current_context(self.ys.graph))
        if here is contexts.innermost_loop(contexts.context_of(self.ys)):
            return None
        return next((node for node in self.paths.states if is_a(node, EXIT)), None)

    def _obstacle(self, node: Node) -> Optional[GraphFinding]:
        state = self.paths.states[node]
        if node.tensor.dtype.is_complex or not self.graph.is_top_level(node):
            return findings.no_rule("{} is complex, or inside the model's control flow", node)
        if self._earlier_loop is not None:
            template = "one pass cannot reverse {} from inside another v1 loop"
            remedy = "Make this call outside your loop."
            return findings.no_rule(template, self._earlier_loop)._replace(remedy=remedy)
        if node.dims is None:
            return findings.unknown_shape("the rank of {} is unknown", node)
        return state.finding if isinstance(state, Unproved) and not self.has_one_example else None

    def enforce(self, method: str) -> None:
        """Raise or warn if `method` promised more than the plan gives."""
        if self.has_one_example and method != "loop" and not is_one_of_many(self.graph.root):
            for finding in self.analysis.findings:
                raise InvalidArgumentError(
                    f'ys has a single row: {finding} Pass method="loop" to take it for one example.'
                )
        if not self.chosen(Method.ONE_PASS) and not self.chosen(Method.LOOP):
            callers.warn(
                f"ys ('{self.ys.name}') depends on none of xs ({_names(self.choices)}), so there "
                "is no gradient. A slice, a cast or a read that is made after the loss is a new "
                "tensor: pass the variable itself, or the very tensor that the model uses.",
                SafetyWarning,
            )
        by_finding: Dict[Optional[GraphFinding], List[Choice]] = collections.defaultdict(list)
        for choice in self.chosen(Method.LOOP).values():
            by_finding[choice.finding].append(choice)
        if method == "loop" or not by_finding:
            return
        by_reason = {str(finding): group for finding, group in by_finding.items()}
        causes = " ".join(f"For {_names(group)}: {reason}" for reason, group in by_reason.items())
        if method == "one_pass":
            raise UnsupportedGraphError(
                f'method="one_pass" cannot give exact gradients here. {causes} Pass method="auto", '
                "which is exact on any model, at the cost of one backward pass for each example."
            )
        warned = tensors.private_store(self.ys.graph, "fallbacks")
        if not warned.keys() >= by_reason.keys():
            warned.update(dict.fromkeys(by_reason))
            callers.warn(
                "Per-example gradients fall back to a loop, which is exact but costs one whole "
                f'backward pass for each example. {causes} Pass method="loop" to accept that, and '
                "see tso.explain for all that is in the way of one pass.",
                FallbackWarning,
            )


def _names(choices: Sequence[Choice]) -> str:
    shown = ", ".join(choice.target.name for choice in choices[:_NAMES_SHOWN])
    hidden = len(choices) - _NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown
