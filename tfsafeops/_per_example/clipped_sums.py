"""Clipping each example's gradient by a rule, and adding them up."""

import functools
from typing import Any, Dict, List, Optional, Tuple

from tfsafeops._analysis.separation import Separation
from tfsafeops._forms import precision, transforms
from tfsafeops._forms.chunks import Chunk, Chunks
from tfsafeops._forms.form import Dense, Derived, Form, total
from tfsafeops._forms.grams import compiled_grams
from tfsafeops._forms.rows import Rows
from tfsafeops._ops.convolutions import NEED_AN_EXAMPLE
from tfsafeops._ops.record import is_a
from tfsafeops._per_example import privacy
from tfsafeops._per_example.assertions import guarded
from tfsafeops._per_example.clipping import Clipped, ClippingRule, checked_in_run
from tfsafeops._per_example.loop.isolation import Isolation
from tfsafeops._per_example.plan import Plan
from tfsafeops._per_example.reductions import (
    BatchGradients,
    ByTarget,
    building,
    in_order,
    reduced,
    squared_norm,
    with_added,
)
from tfsafeops._tf import VERSION, tf

# The sums that a part of the targets gives, and what those add to the squared norms.
_Partial = Tuple[ByTarget, tf.Tensor]


def clipped_sums(
    plan: Plan,
    rule: ClippingRule,
    proof: Optional[Separation],
    *,
    weights: Optional[tf.Tensor] = None,
    caller_reruns: bool = False,
    never_empty: bool = False,
    zeros: bool = True,
    advice: str = privacy.KEEP_APART,
) -> Clipped:
    """Return the sums of the examples' clipped gradients. The caller has judged `plan`.

    Args:
        proof: that the examples are separate. What it guessed is checked in each run.
        weights: 1 for each example that counts in the sums, and 0 for a copy that fills the batch.
        caller_reruns: build nothing for a run that disproves a guess, that holds an example which
            is not finite, or that float32 is too coarse for. Such a run gives `holds` false, and
            the caller then clips each example alone. Otherwise `holds` is always true.
            In an eager program, such a caller's function must never be exported.
        zeros: give zeros, and not None, for a target that has no gradient.
        advice: how the message of a check that fails ends.
    """
    rule = rule.of_variables([True] * len(plan.choices))

    def build() -> Clipped:
        with building(plan.ys, "clipped_gradient_sum"):
            batch = BatchGradients(plan, caller_reruns)
            conditions = privacy.conditions_of(proof, batch.count) if proof else []
            checks = [] if caller_reruns else [each.asserted(advice) for each in conditions]
            counted = None if weights is None else tf.cast(weights, tf.float64)
            checked = checked_in_run(rule)
            clipping = functools.partial(_Clipping, checked, proof, counted)
            if caller_reruns:
                found, squares, holds = clipping(batch).quick()
                holds = functools.reduce(tf.logical_and, [each.holds for each in conditions], holds)
            else:
                found, squares = reduced(batch, lambda each: clipping(each).exact())
                holds = True
            with tf.control_dependencies(checks):
                sums = in_order(plan, found, [], zeros)
                return checked.clipped(sums, squares, batch.dtype, holds)

    def of_no_examples() -> Clipped:
        nothing = tf.zeros([0, len(rule.bounds)], tf.float64)
        return rule.clipped(in_order(plan, {}, [], True), nothing, tf.float32, True)

    may_fail = VERSION >= (2, 0) and any(is_a(n, *NEED_AN_EXAMPLE) for n in plan.paths.on_path)
    if never_empty or not may_fail or plan.ys.shape.num_elements():
        return build()
    return tf.cond(tf.size(plan.ys) > 0, build, of_no_examples, strict=True)


class _Clipping:
    def __init__(
        self,
        rule: ClippingRule,
        proof: Optional[Separation],
        counted: Optional[tf.Tensor],
        batch: BatchGradients,
    ) -> None:
        self._rule, self._proof, self._counted, self._batch = rule, proof, counted, batch
        forms = {} if batch.looped else batch.forms
        self._streamed = {index: form for index, form in forms.items() if _is_best_streamed(form)}
        self._kept = [index for index in batch.forms if index not in self._streamed]
        self._grouped = batch.grouped({i: rule.group_of(i) for i in self._kept}, len(rule.bounds))
        self._may_be_spoilt = False

    def exact(self) -> _Partial:
        squares, trusted = self._grouped.norms(self._rule.floors())
        found, squares = self._others(squares)
        sums = self._grouped.sums(self._scales(squares), trusted, self._counted)
        return guarded(({**found, **dict(zip(self._kept, sums))}, squares), self._batch.assumptions)

    def quick(self) -> Tuple[ByTarget, tf.Tensor, tf.Tensor]:
        """Also return whether the results hold."""
        with compiled_grams():
            squares, trusted = self._grouped.quick_norms(self._rule.floors())
        found, squares = self._others(squares)
        scales = self._scales(squares)
        conditions = [trusted, precision.can_scale_quickly(scales), *(self._batch.conditions or ())]
        if self._counted is not None:
            scales *= self._counted[:, None]
        sums = self._grouped.quick_sums(scales)
        holds = tf.reduce_all([*conditions, *self._batch.assumptions])
        return {**found, **dict(zip(self._kept, sums))}, squares, holds

    def _scales(self, squares: tf.Tensor) -> tf.Tensor:
        scales = self._rule.scales(squares, self._batch.dtype)
        if not self._may_be_spoilt:
            return scales
        # One example may have spoilt every row, and a sum of zeros would hide that.
        whole = tf.reduce_sum(squares, -1, keepdims=True)
        return tf.where_v2(tf.is_finite(whole), scales, whole)

    def _others(self, squares: tf.Tensor) -> _Partial:
        """Clip the gradients that have to be formed as they are formed, so that it is done once."""
        if self._batch.looped:
            return self._in_loop(squares)
        return self._in_chunks(squares) if self._streamed else ({}, squares)

    def _in_chunks(self, others: tf.Tensor) -> _Partial:
        rule, forms = self._rule, self._streamed

        def step(chunk: Chunk, sums: List[tf.Tensor]) -> Tuple[List[tf.Tensor], tf.Tensor]:
            formed = [Dense(form.dense(chunk)) for form in forms.values()]
            counted = chunk.new(tf.float64)
            if self._counted is not None:
                counted *= chunk(self._counted)
            groups = list(map(rule.group_of, forms))
            grouped = precision.Grouped(formed, groups, len(rule.bounds), tf.size(counted))
            squares, trusted = grouped.norms(rule.floors())
            squares += chunk(others)
            terms = grouped.sums(self._scales(squares), trusted, counted)
            return [before + term for before, term in zip(sums, terms)], squares

        chunks = Chunks(others, sum(form.width for form in forms.values()))
        zeros = [tf.zeros(form.shape, form.dtype) for form in forms.values()]
        sums, squares = chunks.scan(step, zeros, tf.float64)
        return dict(zip(forms, sums)), squares

    def _in_loop(self, others: tf.Tensor) -> _Partial:
        rule, batch, zero = self._rule, self._batch, tf.zeros([], tf.float64)
        xs = [choice.target.tensor for choice in batch.looped.values()]
        isolation = self._proof and Isolation(self._proof, xs)
        backward = isolation.gradients if isolation and isolation.is_complete else None
        self._may_be_spoilt = backward is None and not batch.plan.has_one_example
        # XLA compiles the gathers even for an empty batch.
        others = tf.pad(others, [[0, 1], [0, 0]])
        counted = None if self._counted is None else tf.pad(self._counted, [[0, 1]])

        def add(example: tf.Tensor, row: ByTarget, state: Any) -> Any:
            own = rule.grouped({index: squared_norm(each) for index, each in row.items()})
            squares = tf.gather(others, example) + tf.stack([total(g or [zero]) for g in own])
            scales = self._scales(squares)
            if counted is not None:
                scales *= tf.gather(counted, example)
            roots = tf.unstack(tf.sqrt(scales))  # a scale itself may be too small for float32
            cast: Dict[Any, tf.Tensor] = {}
            clipped = {}
            for index, each in row.items():
                key = rule.group_of(index), each.dtype
                root = cast[key] if key in cast else tf.cast(roots[key[0]], each.dtype)
                cast[key], clipped[index] = root, tf.math.multiply_no_nan(each, root) * root
            return with_added(state[0], clipped), state[1].write(example, squares)

        groups = [len(rule.bounds)]
        initial = batch.zeros(), batch.array(tf.float64, groups)
        (sums, squares), present = batch.fold(initial, add, backward)
        return {index: sums[index] for index in present}, batch.stacked(squares, groups)


def _is_best_streamed(form: Form) -> bool:
    """A normalised weight's gradients, for one, have to be formed to get their norms."""
    terms = transforms.terms_of(form)
    if None in form.shape or any(isinstance(term, Rows) for term in terms):
        return False
    return any(isinstance(term, Derived) for term in terms)
