"""From a user's loss to clipped sums that one example cannot move by more than the bound."""

from typing import Any, List, NamedTuple, Optional, Sequence

from tfsafeops._analysis import effects, findings
from tfsafeops._analysis.comparisons import comparisons
from tfsafeops._analysis.findings import GraphFinding, Kind
from tfsafeops._analysis.inference import analyse
from tfsafeops._analysis.result import Analysis
from tfsafeops._analysis.sources import brings_data, is_source
from tfsafeops._analysis.view import ForwardGraph
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node
from tfsafeops._ops.record import is_a
from tfsafeops._ops.sources import CONSTANT
from tfsafeops._per_example import arguments, privacy
from tfsafeops._per_example.clipped_sums import clipped_sums as sums_of_plan
from tfsafeops._per_example.clipping import Clipped, clipping_rule
from tfsafeops._per_example.losses.splitting import taken_apart, warn_of_scaling
from tfsafeops._per_example.plan import Method, Plan
from tfsafeops._tf import tensors, tf
from tfsafeops.errors import ExamplesMixError, InvalidArgumentError, UnsupportedGraphError

_JOINS_THE_ROWS = (Kind.MIXES, Kind.NOT_EXAMPLES, Kind.NOT_SPLIT)


class LossProof(NamedTuple):
    """With no `findings`, one pass gives sums that one example moves by the bound at most."""

    plan: Optional[Plan]  # there is none for a loss that was not split
    findings: List[GraphFinding]
    scalar: Optional[ForwardGraph] = None  # the view of the loss, unless that is a vector

    @property
    def is_proved(self) -> bool:
        return not self.findings

    @property
    def view(self) -> ForwardGraph:
        """That of the loss as the user gave it."""
        return self.scalar or self.plan.graph  # type: ignore[union-attr]

    @property
    def is_split(self) -> bool:
        """Whether the plan has each example's own loss, also in a batch of its copies."""
        if self.plan is None or any(each.kind is Kind.NOT_EXAMPLES for each in self.findings):
            return False
        return not self.findings or (self.plan.ys.shape.num_elements() or 1) > 1

    @property
    def refusals(self) -> List[GraphFinding]:
        return [each for each in self.findings if each.kind in findings.CHANGES_THE_MODEL]

    def error(self, advice: str = "") -> UnsupportedGraphError:
        found = self.refusals or self.findings
        if found[0].kind is Kind.WRITES:
            error, text = UnsupportedGraphError, str(found[0])
        elif found[0].kind in findings.KEEPS_VALUES_APART:
            why = "adding or removing one example may move the clipped sum by more than clip_norm"
            error, text = ExamplesMixError, f"{why}: {findings.described(found)}"
        elif found[0].kind is Kind.COMPARES:
            error, text = ExamplesMixError, f"an example's loss depends on the others: {found[0]}"
        else:  # the other findings may only follow from the first
            error, text = ExamplesMixError, f"its examples are not proved separate: {found[0]}"
        return error(f"This loss cannot be trained privately, since {text} {advice}".rstrip())

    def clipped_sums(self, clip_norm: Any, **options: Any) -> Clipped:
        """The `options` are those of `_per_example.clipped_sums`."""
        if self.plan is None or self.findings:
            raise self.error()
        rule = clipping_rule(clip_norm)
        of_bound = privacy.bound_from_batch(self.plan, rule.bounds)
        if of_bound:
            raise LossProof(None, of_bound).error()
        self.plan.enforce("auto")
        proof = None if self.plan.has_one_example else self.plan.analysis.separation
        return sums_of_plan(self.plan, rule, proof, **options)


def prove(
    loss: Any,
    variables: Sequence[Any],
    inputs: Optional[Sequence[tf.Tensor]] = None,
    metrics: Sequence[Any] = (),
) -> LossProof:
    """Analyse a scalar loss, or one for each example.

    A caller that owns the data names the `inputs` whose axis 0 is the example. The findings then
    also say where one pass cannot serve, whether an op does compare the examples, and what is
    written from the batch, apart from `metrics`.
    """
    _check_loss(loss)
    targets = arguments.checked_targets(loss, variables)
    xs = [target.tensor for target in targets]
    plan, scalar = None, None
    try:
        if loss.shape.num_elements() == 1:
            scalar = analyse(loss, {}, inputs)
            examples = _constant_batch(scalar) if inputs is None else None
            analysis = taken_apart(scalar, xs, examples)
        else:
            analysis = Analysis(loss, xs, inputs)
    except (InvalidArgumentError, UnsupportedGraphError) as error:
        if scalar is None:
            raise
        fact = "tso.per_example_losses could not take it apart"
        found = [getattr(error, "finding", GraphFinding(Kind.NOT_SPLIT, fact, (), str(error)))]
    else:
        plan, found = Plan(analysis.ys, targets, "auto", analysis), analysis.findings_of_privacy
        warn_of_scaling(analysis.graph, (analysis.graph.root.dims or [None])[0])
    if inputs is None:
        return LossProof(plan, found)
    # A table of all pairs can be taken apart too, into each example with itself.
    compared = comparisons(scalar or analysis.graph, bool(found)) if found or scalar else []
    writes = effects.kept_from(loss, inputs, metrics)
    slow = [choice.finding for choice in plan.chosen(Method.LOOP).values()] if plan else []
    return LossProof(plan, [*compared, *writes, *found, *filter(None, slow)], scalar)


def is_time_major(loss: tf.Tensor, inputs: Sequence[tf.Tensor], proof: LossProof) -> bool:
    """Say whether the loss joins the inputs' rows, and provably keeps their axis 1 apart."""
    is_vector = proof.scalar is None
    if is_vector and proof.findings and proof.plan and _follows(proof.plan.analysis, 1):
        return True
    is_joined = any(is_vector or each.kind in _JOINS_THE_ROWS for each in proof.findings)
    # A loop over a fixed number of examples looks like one over steps, which would be fed whole.
    if not is_joined or any(each.shape[:2].is_fully_defined() for each in inputs):
        return False
    total = tf.reduce_sum(loss) if is_vector else loss  # a vector may have a loss for each token

    def splits(axis: int) -> bool:
        graph = analyse(total, {}, inputs)
        arrays = [node for node in graph.inputs or () if (node.rank or 0) > 1]
        try:
            return bool(arrays) and _follows(taken_apart(graph, (), arrays[0], axis), axis)
        except (InvalidArgumentError, UnsupportedGraphError):
            return False

    return splits(1) and not (is_vector and splits(0))


def _follows(analysis: Analysis, axis: int) -> bool:
    states = analysis.separation.states
    arrays = [node for node in analysis.graph.inputs or () if node.rank != 1]
    return bool(arrays) and all(states.get(node) == Layout(axis) for node in arrays)


def _check_loss(loss: Any) -> None:
    if tensors.is_eager(loss):
        raise InvalidArgumentError(
            "loss is an eager tensor, from which no example's own gradient can be had. Pass the "
            "function that computes it, with args=(batch,); or make this call in a tf.function. "
            "For a Keras model, use tso.fit_private."
        )
    if not isinstance(loss, tf.Tensor) or not loss.dtype.is_floating:
        found = loss.dtype.name if isinstance(loss, tf.Tensor) else type(loss).__name__
        raise InvalidArgumentError(f"loss is of type {found}. Pass a floating-point tensor.")
    if loss.shape.ndims is None or any(size != 1 for size in loss.shape.as_list()[1:]):
        raise InvalidArgumentError(
            f"loss has the shape {loss.shape}. Pass a scalar, or a vector with one entry for each "
            "example: reduce the other axes with tf.reduce_sum or tf.reduce_mean, or use set_shape."
        )


def _constant_batch(graph: ForwardGraph) -> Optional[Node]:
    """Where nothing is fed, the examples are arrays that became constants. Return the largest."""
    nodes = [node for node in graph.nodes if node.tensor.shape.ndims != 0]
    if any(map(brings_data, nodes)):
        return None
    arrays = [node for node in nodes if is_a(node, CONSTANT) and is_source(node)]
    return max(arrays, key=lambda each: each.tensor.shape.num_elements()) if arrays else None
