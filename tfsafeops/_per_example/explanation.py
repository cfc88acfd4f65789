"""What `explain` returns: each method, whether clipping is accepted, and all that is in the way."""

from typing import Dict, Hashable, List, NamedTuple, Optional, Set, Tuple

from tfsafeops._analysis import findings
from tfsafeops._analysis.findings import GraphFinding
from tfsafeops._analysis.gradient_paths import GradientPaths
from tfsafeops._analysis.separation import Separation
from tfsafeops._analysis.view import ancestors_of
from tfsafeops._per_example.plan import Choice, Method, Plan

ACCEPTED, WARNED, REFUSED = "accepted", "warned", "refused"

_REASONS = {
    Method.ONE_PASS: "every op up to ys keeps examples apart",
    Method.UNCONNECTED: "no gradient of ys reaches it",
}
_VERDICTS = {
    ACCEPTED: "Clipping is accepted.",
    WARNED: "Clipping is accepted with a warning, and private_optimizer refuses the loss.",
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
        effect = {WARNED: ", so clipping warns", REFUSED: ", so clipping is refused"}
        fact = findings.located(self.reason, self.locations)
        return f"{fact}{effect.get(self.clipping, '')}. {self.way_out}"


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
            choice.target.given,
            choice.target.name.strip("'"),
            choice.method.value,
            _REASONS.get(choice.method) or str(choice.finding).rstrip("."),
        )
        for choice in plan.choices
    )
    looped = plan.chosen(Method.LOOP)
    if looped:
        report.loop_passes = plan.paths.batch if isinstance(plan.paths.batch, int) else None
    objections = plan.analysis.findings
    report.clipping = _verdict(objections)
    if report.clipping == REFUSED and not plan.has_one_example:
        objections = Separation(plan.graph, plan.paths.on_path, go_on=True).findings or objections
    report.blockers = _blockers(_slowing(plan, looped) if looped else {}, objections)
    return report


def _verdict(objections: List[GraphFinding]) -> str:
    if any(each.may_mix for each in objections):
        return REFUSED
    return WARNED if objections else ACCEPTED


def _slowing(plan: Plan, looped: Dict[int, Choice]) -> Dict[GraphFinding, Set[int]]:
    """Return all that is in the way of one pass, each with the positions of the `xs` behind it."""
    targets = [node for choice in looped.values() for node in choice.nodes]
    found = {}
    for finding, stopped in GradientPaths(plan.graph, targets, go_on=True).stops.items():
        behind = set(ancestors_of(stopped))
        found[finding] = {at for at, choice in looped.items() if behind.intersection(choice.nodes)}
    for at in looped.keys() - set().union(*found.values()):
        found.setdefault(looped[at].finding, set()).add(at)  # type: ignore[arg-type]
    return found


def _blockers(
    slowing: Dict[GraphFinding, Set[int]], objections: List[GraphFinding]
) -> Tuple[Blocker, ...]:
    """Findings that name the same op, or ops of one batch norm, are one blocker."""
    first_with: Dict[Hashable, GraphFinding] = {}
    groups: Dict[GraphFinding, List[GraphFinding]] = {}
    for finding in [*slowing, *objections]:
        keys = [findings.batch_norm_of(node) or (node.op, node.body) for node in finding.culprits]
        first = next((first_with[key] for key in keys if key in first_with), finding)
        groups.setdefault(first, []).append(finding)
        first_with.update({key: first for key in keys if key not in first_with})
    return tuple(
        Blocker(
            first.fact,
            first.locations,
            first.remedy,
            tuple(sorted({at for each in groups[first] for at in slowing.get(each, ())})),
            _verdict([each for each in groups[first] if each in objections]),
        )
        for first in sorted(groups, key=lambda each: [node.position for node in each.culprits])
    )
