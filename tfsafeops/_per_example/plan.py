"""Choosing a method for each of `xs`, and saying why."""

import collections
import copy
import enum
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from tfsafeops._analysis.gradient_paths import GradientPaths
from tfsafeops._analysis.inference import analyse
from tfsafeops._analysis.inlining import Copy, inlined
from tfsafeops._analysis.trace import Unproved
from tfsafeops._graph.node import Node
from tfsafeops._ops.control_flow import EXIT
from tfsafeops._ops.record import is_a
from tfsafeops._per_example.arguments import Target
from tfsafeops._per_example.fallback import can_fold
from tfsafeops._per_example.one_pass.rules import obstacle
from tfsafeops._tf import callers, calls, contexts, tensors, tf
from tfsafeops.errors import FallbackWarning, SafetyWarning, UnsupportedGraphError

_NAMES_SHOWN = 4


class Method(enum.Enum):
    ONE_PASS = "one_pass"
    LOOP = "loop"
    UNCONNECTED = "unconnected"


class Choice(NamedTuple):
    target: Target
    nodes: List[Node]
    method: Method
    cause: str
    reason: str  # the same, with the user's lines


class Plan:
    def __init__(self, ys: tf.Tensor, targets: Sequence[Target], method: str) -> None:
        self.ys, self._method = ys, method
        self._can_fall_back: Optional[bool] = None
        self._prove(targets, method, copies={})
        if method != "loop":
            # A copy keeps every form as it is, but would have to run a loop or a cond again.
            holders = {node.caller for node in self.paths.in_functions}
            holders -= {
                node.caller
                for node in self.paths.in_functions
                if not all(body.is_call for body in node.bodies)
            }
            last_read: Dict[tf.Operation, int] = {}
            for node in self.paths.states:
                if node.op in holders and node.op.type in calls.TYPES:
                    last_read[node.op] = max(node.tensor.value_index, last_read.get(node.op, 0))
            copies = {op: inlined(op, index) for op, index in last_read.items()}
            if any(copies.values()):
                self._prove(targets, method, {op: each for op, each in copies.items() if each})

    def _prove(self, targets: Sequence[Target], method: str, copies: Dict[Any, Copy]) -> None:
        self.graph = analyse(self.ys, copies)
        nodes = [self.graph.standing_for(target.tensor) for target in targets]
        every = [node for group in nodes for node in group]
        self.paths = GradientPaths(self.graph, every, obstacle)
        self._earlier_loop = self._find_earlier_loop()
        self.choices = [self._choose(*pair, method) for pair in zip(targets, nodes)]

    @property
    def has_one_example(self) -> bool:
        return self.paths.batch == 1

    @property
    def can_fall_back(self) -> bool:
        """Whether a run that disproves a guess of the proof can take the loop instead."""
        if self._can_fall_back is None:
            xs = [node.tensor for choice in self.choices for node in choice.nodes]
            self._can_fall_back = self._method == "auto" and can_fold(self.ys, xs)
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

    def _choose(self, target: Target, nodes: List[Node], method: str) -> Choice:
        nodes = [node for node in nodes if node in self.paths.states]
        if not nodes or not (target.dtype.is_floating or target.dtype.is_complex):
            method_taken, nodes, cause = Method.UNCONNECTED, [], "no gradient of ys reaches it"
        else:
            causes = ["it was asked for"] if method == "loop" else map(self._obstacle, nodes)
            flaw = next(filter(None, causes), None)
            method_taken = Method.LOOP if flaw else Method.ONE_PASS
            cause = flaw or "every op up to ys keeps examples apart"
        return Choice(target, nodes, method_taken, cause, self.graph.mentions.located(cause))

    def _find_earlier_loop(self) -> Optional[Node]:
        here = contexts.innermost_loop(contexts.current_context(self.ys.graph))
        if here is contexts.innermost_loop(contexts.context_of(self.ys)):
            return None
        return next((node for node in self.paths.states if is_a(node, EXIT)), None)

    def _obstacle(self, node: Node) -> Optional[str]:
        state = self.paths.states[node]
        if node.tensor.dtype.is_complex or not self.graph.is_top_level(node):
            return f"{node} is complex, or inside the model's control flow"
        if self._earlier_loop is not None:
            return f"one pass cannot reverse {self._earlier_loop} from inside another v1 loop"
        if node.dims is None:
            return f"the rank of {node} is unknown; set_shape may help"
        return state.reason if isinstance(state, Unproved) and not self.has_one_example else None

    def enforce(self, method: str) -> None:
        """Raise or warn if `method` promised more than the plan gives."""
        if not self.chosen(Method.ONE_PASS) and not self.chosen(Method.LOOP):
            callers.warn(
                f"ys ('{self.ys.name}') depends on none of xs ({_names(self.choices)}), so there "
                "is no gradient. A slice, a cast or a read that is made after the loss is a new "
                "tensor: pass the variable itself, or the very tensor that the model uses.",
                SafetyWarning,
            )
        by_reason: Dict[str, List[Choice]] = collections.defaultdict(list)
        for choice in self.chosen(Method.LOOP).values():
            by_reason[choice.reason].append(choice)
        if method == "loop" or not by_reason:
            return
        causes = " ".join(f"For {_names(group)}: {reason}." for reason, group in by_reason.items())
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
