"""What `explain` returns: each method, whether clipping is accepted, and all that is in the way."""

import re
from typing import Dict, Hashable, List, NamedTuple, Optional, Set, Tuple

from tfsafeops._analysis.onward import OnwardPaths, OnwardSeparation
from tfsafeops._analysis.separation import Separation
from tfsafeops._analysis.sources import is_source
from tfsafeops._analysis.view import ancestors_of
from tfsafeops._graph.node import Node
from tfsafeops._ops.elementwise import BATCH_NORM
from tfsafeops._ops.record import is_a
from tfsafeops._per_example.one_pass.rules import obstacle
from tfsafeops._per_example.plan import Choice, Method, Plan

ACCEPTED, WARNED, REFUSED = "accepted", "warned", "refused"

_NORMALISING = re.compile(r"(?i)(.*?(batch_?norm|(?<![^/])moments)[^/]*)")
_FOR_BATCH_NORM = "Use group or layer norm, or freeze its statistics with training=False."
_FOR_MIXING = "Compute that from each example alone, or take it from outside the batch."
_FOR_THE_LOOP = 'Write it with other ops, or pass method="loop" to accept the cost.'
_VERDICTS = {
    ACCEPTED: "Clipping is accepted.",
    WARNED: "Clipping is accepted with a warning, and private training is refused.",
    REFUSED: "Clipping is refused.",
}


class Entry(NamedTuple):
    x: object
    name: str
    method: str
    reason: str


class Blocker(NamedTuple):
    """What sends the `xs` at these `positions` to the loop, or what clipping objects to."""

    reason: str
    locations: Tuple[str, ...]  # each is "file:line"
    way_out: str
    positions: Tuple[int, ...]
    clipping: str

    def __str__(self) -> str:
        place = f" (at {' and '.join(self.locations)})" if self.locations else ""
        effect = {WARNED: ", so clipping warns", REFUSED: ", so clipping is refused"}
        return f"{self.reason}{place}{effect.get(self.clipping, '')}. {self.way_out}"


class Explanation(tuple):
    """One `Entry` for each of `xs`. It prints as a table with a line for each.

    A blocker stands on the line of the last `x` that it sends to the loop. The last line ends
    with any others, the verdict on clipping, and the cost.
    """

    # A pickle of 0.1.0 has only the entries.
    clipping: Optional[str] = None
    blockers: Tuple[Blocker, ...] = ()
    loop_passes: Optional[int] = 0  # backward passes of the whole batch; None is one per example

    def __str__(self) -> str:
        names, methods = (max(len(entry[column]) for entry in self) for column in (1, 2))
        lines = [
            f"{entry.name:{names}}  {entry.method:{methods}}  {self._notes(at)}"
            for at, entry in enumerate(self)
        ]
        return " ".join(["\n".join(lines), *self._ending()])

    __repr__ = __str__

    def _notes(self, at: int) -> str:
        own = [each for each in self.blockers if at in each.positions]
        notes = [str(each) for each in own if each.positions[-1] == at]
        if own and not notes:
            notes = [f"see {self[min(each.positions[-1] for each in own)].name}."]
        return " ".join(notes) or f"{self[at].reason}."

    def _ending(self) -> List[str]:
        if self.clipping is None:
            return []
        others = [str(each) for each in self.blockers if not each.positions]
        if self.loop_passes == 0:
            cost = "The cost is about one backward pass."
        else:
            count = self.loop_passes or "B"
            cost = (
                f"The loop costs a backward pass for each of the {count} examples, so up to "
                f"about {count} times a plain step."
            )
        return ["|", *others, _VERDICTS[self.clipping], cost]


def explained(plan: Plan) -> Explanation:
    report = Explanation(
        Entry(
            choice.target.given, choice.target.name.strip("'"), choice.method.value, choice.reason
        )
        for choice in plan.choices
    )
    found = _Blockers(plan)
    looped = plan.chosen(Method.LOOP)
    if looped:
        found.of_one_pass(looped)
        report.loop_passes = plan.paths.batch if isinstance(plan.paths.batch, int) else None
    report.clipping = ACCEPTED if plan.has_one_example else found.of_clipping()
    report.blockers = found.in_order()
    return report


class _Finding:
    def __init__(self, text: str, nodes: List[Node]) -> None:
        self.text, self.nodes = text, nodes
        self.positions: Set[int] = set()
        self.clipping = ACCEPTED


class _Blockers:
    """Sentences that name the same op, or ops of one batch norm, are one blocker."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._graph = plan, plan.graph
        self._by_key: Dict[Hashable, _Finding] = {}

    def of_one_pass(self, looped: Dict[int, Choice]) -> None:
        targets = [node for choice in looped.values() for node in choice.nodes]
        covered: Set[int] = set()
        for reason, stopped in OnwardPaths(self._graph, targets, obstacle).stops.items():
            behind = set(ancestors_of(stopped))
            positions = {at for at, choice in looped.items() if behind.intersection(choice.nodes)}
            self._note(reason).positions |= positions
            covered |= positions
        for at in looped.keys() - covered:
            self._note(looped[at].cause).positions.add(at)

    def of_clipping(self) -> str:
        """Return the verdict, which is the proof's own."""
        on_path = self._plan.paths.on_path
        proof = Separation(self._graph, on_path)
        verdict = REFUSED if proof.leaks else WARNED if proof.doubts.every else ACCEPTED
        if proof.leaks:
            first, proof = proof.leaks[0], OnwardSeparation(self._graph, on_path)
            leaks = [
                reason
                for reason, stopped in proof.stops.items()
                if any(map(is_source, ancestors_of(stopped)))
            ]
            for leak in [*leaks, *proof.leaks] or [first]:
                self._note(leak).clipping = REFUSED
        for doubt in proof.doubts.every:
            finding = self._note(doubt)
            if finding.clipping != REFUSED:
                finding.clipping = WARNED
        return verdict

    def in_order(self) -> Tuple[Blocker, ...]:
        findings = dict.fromkeys(self._by_key.values())
        ordered = sorted(findings, key=lambda each: [node.position for node in each.nodes])
        return tuple(map(self._blocker, ordered))

    def _note(self, text: str) -> _Finding:
        nodes = self._graph.mentions.nodes(text)
        keys = [_batch_norm_of(node) or (node.op, node.body) for node in nodes] or [text]
        known = (self._by_key[key] for key in keys if key in self._by_key)
        finding = next(known, None) or _Finding(text, nodes)
        for key in keys:
            self._by_key.setdefault(key, finding)
        return finding

    def _blocker(self, finding: _Finding) -> Blocker:
        reason, *rest = re.split(r"; |\. ", finding.text.rstrip("."), maxsplit=1)
        advice = [f"{each[0].upper()}{each[1:]}." for each in rest]
        if finding.clipping == REFUSED and any(map(_batch_norm_of, finding.nodes)):
            advice = [_FOR_BATCH_NORM]
        default = _FOR_MIXING if finding.clipping == REFUSED else _FOR_THE_LOOP
        return Blocker(
            reason,
            tuple(self._graph.mentions.lines(finding.text)),
            advice[0] if advice else default,
            tuple(sorted(finding.positions)),
            finding.clipping,
        )


def _batch_norm_of(node: Node) -> Optional[Hashable]:
    """Without the fused op, only the names tell that some ops make up a batch norm."""
    if is_a(node, BATCH_NORM):
        return node.op, node.body
    scope = _NORMALISING.match(node.op.name)
    return scope and (scope.group(), node.body)
