"""What clipping needs for its bound: errors and warnings now, and checks in each run."""

from typing import Any, List, Optional

from tfsafeops._analysis.picking import is_checkable, own_rows, placing_of
from tfsafeops._analysis.separation import Separation
from tfsafeops._analysis.sources import is_source
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._forms.examples import Examples
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._graph.size import is_top_level
from tfsafeops._ops.loops import plain
from tfsafeops._ops.record import Placing, Trait, has, record_of
from tfsafeops._per_example.assertions import assertion
from tfsafeops._per_example.one_pass.checks import Checks
from tfsafeops._per_example.plan import Plan
from tfsafeops._tf import callers, tensors, tf
from tfsafeops.errors import ExamplesMixError, SafetyWarning

_ALLOW = "Pass allow_mixing=True to clip anyway, with no bound on what one example can change."
KEEP_APART = (
    "Private training needs each example's loss to depend on that example alone. In place of batch "
    "normalisation, use layer or group normalisation, or call a frozen one with training=False."
)


def separation(plan: Plan, clip_norm: Any) -> Optional[Separation]:
    """Raise unless no example's loss reads another. Return the proof, if one was needed."""
    if plan.has_one_example:
        return None
    proof = Separation(plan.graph, plan.paths.on_path)
    if proof.mixing is not None:
        raise ExamplesMixError(
            "clipped_gradient_sum bounds an example's effect only if no other example's loss "
            f"depends on it, and that is not proved: {proof.mixing}. {_ALLOW}"
        )
    doubts = _doubts(proof, clip_norm)
    if doubts:
        callers.warn(
            "Adding or removing one example may move clipped_gradient_sum by more than clip_norm, "
            f"so it is not fit for differential privacy as it stands. {doubts} {_ALLOW}",
            SafetyWarning,
        )
    return proof


def strict_separation(plan: Plan, clip_norm: Any) -> Optional[Separation]:
    """Do as `separation` does, but raise where that warns."""
    if plan.has_one_example:
        return None
    proof = Separation(plan.graph, plan.paths.on_path)
    if proof.mixing is not None:
        raise not_private(proof.mixing)
    doubts = _doubts(proof, clip_norm)
    if doubts:
        raise ExamplesMixError(
            "This loss cannot be trained privately, since adding or removing one example may move "
            f"the clipped sum by more than clip_norm. {doubts}"
        )
    return proof


def not_private(mixing: str) -> ExamplesMixError:
    return ExamplesMixError(
        "This loss cannot be trained privately, since its examples are not proved separate: "
        f"{mixing}. {KEEP_APART}"
    )


def _doubts(proof: Separation, clip_norm: Any) -> str:
    sources = (_batch_behind(bound, proof) for bound in tf.nest.flatten(clip_norm))
    source = next(filter(None, sources), None)
    advice = f"clip_norm is computed from {source}. Pass a bound that the batch does not set."
    return " ".join([*proof.doubts.sentences(), *([advice] if source else [])])


def _batch_behind(clip_norm: Any, proof: Separation) -> Optional[Node]:
    if not isinstance(clip_norm, tf.Tensor) or tensors.is_eager(clip_norm):
        return None
    for node in ForwardGraph(clip_norm, {}).nodes:
        known = proof.graph.find(node.tensor)
        is_batch = known and is_source(known) and isinstance(proof.states.get(known), Layout)
        if is_batch or (
            has(node, Trait.FED)
            and node.tensor.shape.ndims
            and not node.tensor.shape.is_fully_defined()
        ):
            return node
    return None


def confirm_separation(proof: Separation, count: Any, advice: str = _ALLOW) -> List[tf.Operation]:
    checks, found = Checks(Examples(proof.batch, count)), []
    for node, state in proof.states.items():
        if not isinstance(state, Layout):
            continue
        found += _confirm_not_spread(proof.graph, node, state, count, advice)
        placing = placing_of(node, state, proof.batch)
        regrouped = record_of(node).tracing.regroup or (is_source(node) and state[1:3] != (1, 1))
        is_guess = regrouped or node.assumed_rank or own_rows(node, proof.batch) or placing
        is_outside = is_checkable(proof.graph, node, placing or Placing({}))
        if is_guess and is_outside and all(map(is_top_level, [*state.stated, state.units(1)])):
            # What is broadcast from one row holds no example's data, unless it was sent there.
            is_gathered = bool(placing) or has(node, Trait.SUMS)
            guess = checks.guess(node, state, node.tensor, may_be_one=not is_gathered)
            if guess is not None:
                found.append(guess._replace(holds=guess.holds | (count <= 1)).asserted(advice))
    return found


def _confirm_not_spread(
    graph: ForwardGraph, node: Node, layout: Layout, count: Any, advice: str
) -> List[tf.Operation]:
    """Fail a run in which broadcasting hands a whole batch of unknown rank to each example."""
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
                f"example reads them all. Give the two the same rank. {advice} Its shape:"
            )
            is_safe = has_rows | tf.reduce_all(tf.not_equal(sizes, count)) | (count <= 1)
            is_safe &= (tf.size(shape) <= node.rank) | (count <= 1)
            found.append(assertion(is_safe, message, shape))
    return found


def _unranked_behind(node: Node) -> List[Node]:
    pending, seen, sources = list(node.inputs), set(), []
    while pending:
        each = plain(pending.pop(), Trait.IDENTITY)
        if each not in seen and each.tensor.shape.ndims is None:
            seen.add(each)
            if has(each, Trait.ELEMENTWISE):
                pending += each.inputs
            else:
                sources.append(each)
    return sources
