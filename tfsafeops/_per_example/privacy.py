"""What clipping needs for its bound: errors and warnings now, and checks in each run."""

from typing import Any, List, NamedTuple, Optional, Union

from tfsafeops._analysis import findings
from tfsafeops._analysis.findings import GraphFinding, Kind
from tfsafeops._analysis.picking import is_checkable, is_in_reach, own_rows, placing_of
from tfsafeops._analysis.separation import Separation
from tfsafeops._analysis.size_origins import FedLengths
from tfsafeops._analysis.sources import is_source
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._forms.examples import Examples
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.solver import reachable
from tfsafeops._ops.loops import plain
from tfsafeops._ops.record import Placing, Trait, has, record_of
from tfsafeops._per_example.assertions import assertion
from tfsafeops._per_example.one_pass.checks import Checks, Guess
from tfsafeops._per_example.plan import Plan
from tfsafeops._tf import callers, contexts, tensors, tf
from tfsafeops.errors import ExamplesMixError, SafetyWarning

_ALLOW = "Pass allow_mixing=True to clip anyway, with no bound on what one example can change."
KEEP_APART = "Private training needs each example's loss to depend on that example alone."


def separation(plan: Plan, clip_norm: Any) -> Optional[Separation]:
    """Raise unless no example's loss reads another. Return the proof, if one was needed."""
    found = [*plan.analysis.findings, *bound_from_batch(plan, clip_norm)]
    if found and found[0].may_mix:
        raise ExamplesMixError(
            "clipped_gradient_sum bounds an example's effect only if no other example's loss "
            f"depends on it, and that is not proved: {found[0]} {_ALLOW}"
        )
    if found:
        callers.warn(
            "Adding or removing one example may move clipped_gradient_sum by more than clip_norm, "
            f"so it is not fit for differential privacy as it stands: {findings.described(found)} "
            f"{_ALLOW}",
            SafetyWarning,
        )
    return None if plan.has_one_example else plan.analysis.separation


def bound_from_batch(plan: Plan, clip_norm: Any) -> List[GraphFinding]:
    """Find the inputs of the batch from which a bound is computed."""
    bounds = [each for each in tf.nest.flatten(clip_norm) if isinstance(each, tf.Tensor)]
    views = [ForwardGraph(each, {}) for each in bounds if not tensors.is_eager(each)]
    remedy = "Pass a bound that the batch does not set."
    return [
        findings.found(Kind.BOUND, "clip_norm is computed from {}", node, remedy=remedy)
        for view in views
        for node in view.nodes
        if _is_of_the_batch(node, plan)
    ]


def _is_of_the_batch(node: Node, plan: Plan) -> bool:
    known, shape = plan.graph.find(node.tensor), node.tensor.shape
    is_data = known and is_source(known) and not known.is_public
    if known and is_data and isinstance(plan.analysis.separation.states.get(known), Layout):
        return True
    return has(node, Trait.FED) and bool(shape.ndims) and not shape.is_fully_defined()


class Condition(NamedTuple):
    """What a proof assumed, and only a run can tell."""

    holds: tf.Tensor
    fault: str  # what is wrong if it does not
    shape: Optional[tf.Tensor] = None

    def asserted(self, advice: str) -> tf.Operation:
        shown = [] if self.shape is None else ["Its shape:", self.shape]
        return assertion(self.holds, f"{self.fault} {advice}", *shown)


def conditions_of(proof: Separation, count: Any) -> List[Union[Condition, Guess]]:
    """Return all that the bound rests on. `count` is the number of losses in the run."""
    return [*conditions_of_layouts(proof, count), *map(_within_padding, proof.fed_lengths)]


def _within_padding(fed: FedLengths) -> Condition:
    shape, lengths = tf.shape(fed.padded.tensor), tf.cast(fed.lengths.tensor, tf.float32)
    holds = tf.reduce_all(lengths <= tf.cast(shape[fed.axis] + fed.spare, tf.float32))
    fault = (
        f"A length in {fed.lengths} is more than axis {fed.axis} of {fed.padded} holds, so its "
        "mask does not hide how far the batch is padded. Cut the lengths where you cut the data."
    )
    return Condition(holds, fault, shape)


def conditions_of_layouts(proof: Separation, count: Any) -> List[Union[Condition, Guess]]:
    graph, checks = proof.graph, Checks(Examples(proof.batch, count))
    found: List[Union[Condition, Guess]] = []
    for node in proof.graph.inputs or ():
        if isinstance(proof.states.get(node), Layout) and (node.dims or ())[:1] != (proof.batch,):
            shape, fault = tf.shape(node.tensor), f"{node} does not have one row for each loss."
            found.append(Condition(tf.equal(shape[0], count), fault, shape))
    for node, state in proof.states.items():
        if not isinstance(state, Layout):
            continue
        found += _not_spread(proof.graph, node, state, count)
        placing = placing_of(node, state, proof.batch)
        regrouped = record_of(node).tracing.regroup or (is_source(node) and state[1:3] != (1, 1))
        is_guess = regrouped or node.assumed_rank or own_rows(node, proof.batch) or placing
        if not (is_guess and is_in_reach(graph, node, state)):
            continue
        if is_checkable(graph, node, placing or Placing({})):
            # What is broadcast from one row holds no example's data, unless it was sent there.
            found += _guessed(checks, node, state, count, not (placing or has(node, Trait.SUMS)))
        elif not placing and not graph.is_top_level(node):
            found += _guessed_in_branch(proof, node, state)
    return found


def _guessed(
    checks: Checks, node: Node, layout: Layout, count: Any, may_be_one: bool
) -> List[Guess]:
    guess = checks.guess(node, layout, node.tensor, may_be_one=may_be_one)
    return [] if guess is None else [guess._replace(holds=guess.holds | (count <= 1))]


def _guessed_in_branch(proof: Separation, node: Node, layout: Layout) -> List[Condition]:
    """Check in the v1 branch of `node`. Where that does not run, the condition holds."""
    ys, branches = proof.graph.root.tensor, proof.graph.branches_around(node) or []
    with contexts.inside(ys.graph, branches[0]):
        count = tf.shape(ys)[0]
        guesses = _guessed(Checks(Examples(proof.batch, count)), node, layout, count, True)
        holds = [tf.identity(guess.holds) for guess in guesses]
    for branch in branches if holds else ():
        predicate, side = contexts.cond_branch(branch)
        with contexts.inside(ys.graph, contexts.outer(branch)):
            otherwise = tf.raw_ops.Switch(data=True, pred=predicate)[1 - side]
            holds = [tf.raw_ops.Merge(inputs=[holds[0], otherwise])[0]]
    fault = f"{node} does not keep to each example's own rows in this run."
    return [Condition(each, fault) for each in holds]


def _not_spread(graph: ForwardGraph, node: Node, layout: Layout, count: Any) -> List[Condition]:
    """Broadcasting must not hand a whole batch of unknown rank to each example."""
    ranked = [operand.dims for operand in node.inputs if operand.dims is not None]
    if not has(node, Trait.ELEMENTWISE) or len(ranked) == len(node.inputs) or not node.rank:
        return []
    from_the_end = [axis - node.rank for axis in range(node.rank) if axis != layout.axis]
    spread = [
        at
        for at in from_the_end
        if all(sizes[at:][:1] == (1,) or len(sizes) < -at for sizes in ranked)
    ]
    found = []
    # At the top level, the rank of the result itself is checked.
    for source in _unranked_behind(node) if spread or not graph.is_top_level(node) else ():
        if graph.is_top_level(source):
            shape = tf.shape(source.tensor)
            sizes = tf.gather(
                tf.concat([[1] * node.rank, shape], 0)[-node.rank :],
                tf.constant([node.rank + at for at in spread], tf.int32),
            )
            has_rows = tf.size(shape) >= node.rank - layout.axis
            message = (
                f"{node} broadcasts {source}, which has an entry for each example, so that each "
                f"example reads them all. Give the two the same rank."
            )
            is_safe = has_rows | tf.reduce_all(tf.not_equal(sizes, count)) | (count <= 1)
            is_safe &= (tf.size(shape) <= node.rank) | (count <= 1)
            found.append(Condition(is_safe, message, shape))
    return found


def _unranked_behind(node: Node) -> List[Node]:
    def unranked(each: Node) -> List[Node]:
        operands = (plain(operand, Trait.IDENTITY) for operand in each.inputs)
        found = [operand for operand in operands if operand.tensor.shape.ndims is None]
        return found if has(each, Trait.ELEMENTWISE) else []

    return [each for each in reachable([node], unranked) if not has(each, Trait.ELEMENTWISE)]
