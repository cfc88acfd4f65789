"""Building the masks of live entries, from the selections back to the ops that need them.

A mask cannot be handed from one loop, branch or function to another, but the gradient can. So
there it travels in the sign of the gradient's zeros: -0 is dead, and +0 is zero by chance. Control
flow copies these bits, and a sum of zeros is -0 only if all its terms are.
"""

import functools
from typing import Container, Dict, Iterable, List, NamedTuple, Set, Tuple

from tfsafeops._backprop.dead import masks, ranges
from tfsafeops._backprop.dead.flow import FlowOp, FlowValue
from tfsafeops._backprop.dead.hazards import Hazards
from tfsafeops._backprop.dead.masks import Mask
from tfsafeops._backprop.dead.rules import Family, Selects
from tfsafeops._graph.ordering import sources_first
from tfsafeops._graph.solver import reachable
from tfsafeops._tf import tf
from tfsafeops._tf.selecting import kept

_INTEGERS = {2: tf.int16, 4: tf.int32, 8: tf.int64}


class Live(NamedTuple):
    """The entries on which the result may depend.

    Unless it `is_firm`, a factor of zero made some of the others dead. A later derivative may be
    taken for that factor, so their finite values must stay.
    """

    mask: Mask = None
    is_firm: bool = True


class Liveness:
    """The masks of the `wanted` values. Each is built when the backward pass has come to it."""

    def __init__(
        self,
        hazards: Hazards,
        wanted: List[FlowValue],
        seeds: Dict[FlowValue, tf.Tensor],
        signed: List[FlowValue],
    ) -> None:
        """`seeds` weigh some results, and a pass around this one has `signed` gradients here."""
        self._hazards, self._seeds = hazards, seeds
        self._known: Dict[FlowValue, Live] = {}
        self._linear: Dict[FlowOp, List[Mask]] = {}
        self._choices: Dict[tuple, Mask] = {}
        self._results = set(hazards.flow.results)
        wanted = wanted + signed
        needed = reachable(wanted, self._following)
        at_edges = [each for each in needed if hazards.reach(each) and self._is_carried(each)]
        at_edges += signed
        # The gradients of these values hold their masks.
        self.signed: Set[FlowValue] = set(reachable(at_edges, self._carried_to))

    def _outputs(self, reader: FlowOp) -> List[FlowValue]:
        return [each for each in reader.outputs if each in self._hazards.used and each.moves]

    def _following(self, value: FlowValue) -> List[FlowValue]:
        """Return the values whose masks that of `value` is made of."""
        if not self._hazards.reach(value):
            return []
        return [
            output
            for reader, index in self._hazards.readers(value)
            if reader.rule.back or reader.rule.family in (Family.LINEAR, Family.CARRIER)
            if not self._hazards.holds_state(reader, index)
            for output in self._outputs(reader)
        ]

    def _is_carried(self, value: FlowValue) -> bool:
        return any(
            reader.rule.family is Family.CARRIER
            or (reader.op.type == "Identity" and self._is_carried(reader.outputs[0]))
            for reader, _ in self._hazards.readers(value)
        )

    def _carried_to(self, value: FlowValue) -> List[FlowValue]:
        readers = self._hazards.readers(value)
        return [out for reader, _ in readers if carries(reader) for out in self._outputs(reader)]

    def before_custom_gradients(self) -> Container[FlowValue]:
        """Return the values that a custom gradient's zeros come back to. A tape calls it unseen."""
        top = self._hazards.flow.top

        def carried_from(value: FlowValue) -> List[FlowValue]:
            inputs = value.source.inputs.values() if carries(value.source) else ()
            return [each for each in inputs if each.scope is top]

        customs = (s for s in top.sources.values() if s.op.type == "IdentityN" and not carries(s))
        return reachable((v for each in customs for v in each.inputs.values()), carried_from)

    def read_signs(self, value: FlowValue, gradient: tf.Tensor) -> None:
        integers = _INTEGERS[gradient.dtype.size]
        bits = tf.bitcast(gradient, integers)
        self._known[value] = Live(tf.not_equal(bits, tf.constant(integers.min, integers)), False)

    def of_input(self, reader: FlowOp, index: int) -> Mask:
        for output in self._outputs(reader):
            self.of(output)
        return self._of_input(reader, index).mask

    def of(self, value: FlowValue) -> Live:
        def unknown(each: FlowValue) -> Iterable[Tuple[FlowValue, bool]]:
            is_settled = each in self._known or each in self.signed or self._is_carried(each)
            return () if is_settled else ((later, False) for later in self._following(each))

        for each in sources_first([value], unknown):
            if each not in self._known:
                self._known[each] = self._of_readers(each)
        return self._known[value]

    def _of_readers(self, value: FlowValue) -> Live:
        is_result = value in self._results
        if value in self.signed or not self._hazards.reach(value):
            return Live()
        if is_result and value not in self._seeds:
            return Live()
        parts = [Live(masks.nonzero(self._seeds[value]), False)] if is_result else []
        readers = self._hazards.readers(value)
        for reader, index in readers:
            part = self._of_input(reader, index)
            if part.mask is None:
                return Live()
            parts.append(part)
        if not parts:
            return Live(tf.constant(False))
        found = {id(each.mask): each.mask for each in parts}.values()
        if is_result or not all(keeps_shape(*each) for each in readers):
            found = {id(each): masks.fitted(each, value.tensor) for each in found}.values()
        return Live(functools.reduce(tf.logical_or, found), all(each.is_firm for each in parts))

    def _of_input(self, reader: FlowOp, index: int) -> Live:
        """Return what `reader` alone makes live of an input. It may be broadcast."""
        op, rule = reader.op, reader.rule
        outputs = [self._known.get(each, Live()) for each in self._outputs(reader)]
        is_firm = all(each.is_firm for each in outputs)
        selects = bool(self._hazards.selection(reader, index))
        if not outputs:
            return Live(tf.constant(False))
        if rule.family is Family.LINEAR:
            return Live(self._of_linear(reader, selects)[index], is_firm)
        mask = None
        if rule.back and self._outputs(reader) == reader.outputs[:1]:
            mask = outputs[0].mask
            mask = mask if mask is None else rule.back(op, index, mask)
        if selects and rule.chosen:
            mask = masks.both(mask, self._chosen(reader, index))
            if rule.selects is Selects.BY_FACTOR:
                is_firm = is_firm and _is_cast_condition(reader.inputs[1 - index])
        return Live(mask, is_firm)

    def _chosen(self, reader: FlowOp, index: int) -> Mask:
        assert reader.rule.chosen is not None
        key: tuple = (reader, index)
        if reader.rule.selects is Selects.BY_CONDITION:  # one condition often serves several
            key = (reader.op.type, reader.inputs[0], index, reader.outputs[0].tensor.shape.ndims)
        if key not in self._choices or key[-1] is None:
            self._choices[key] = reader.rule.chosen(reader.op, index)
        return self._choices[key]

    def _of_linear(self, reader: FlowOp, selects: bool) -> List[Mask]:
        if reader not in self._linear:
            given = [
                self._known.get(each, Live()).mask
                if each in self._hazards.used or not each.moves
                else tf.constant(False)
                for each in reader.outputs
            ]
            is_needed = selects or any(each is not None for each in given)
            found = masks.through_linear(reader.op, given) if is_needed else None
            self._linear[reader] = found or [None] * len(reader.inputs)
        return self._linear[reader]


def with_signs(gradient: tf.Tensor, live: Mask) -> tf.Tensor:
    """Give each zero of `gradient` its sign. The slope for `gradient` stays 1."""
    gradient = tf.convert_to_tensor(gradient)
    live = masks.fitted(live, gradient)
    if live is None:
        zeros = gradient - tf.stop_gradient(gradient)
    else:
        sign = 2 * tf.cast(live, gradient.dtype) - 1
        flipped = sign * gradient
        zeros = sign * (flipped - tf.stop_gradient(flipped))
    return kept(masks.nonzero(gradient), gradient, zeros)


def as_dead(gradient: tf.Tensor) -> tf.Tensor:
    """Make the zeros of `gradient` -0. Negation will not do: some builds subtract from +0."""
    integers = _INTEGERS[gradient.dtype.size]
    negative_zero = tf.bitcast(tf.constant(integers.min, integers), gradient.dtype)
    return kept(masks.nonzero(gradient), gradient, negative_zero)


def as_dead_list(gradient: tf.Tensor, of: tf.Tensor) -> tf.Tensor:
    """Do so for a list that a v2 loop only reads, such as the elements of `map_fn`."""
    if of.op.type != "TensorListFromTensor" or not of.op.inputs[0].dtype.is_floating:
        return gradient
    whole, shape = of.op.inputs
    zeros = as_dead(tf.zeros_like(whole))
    return tf.raw_ops.TensorListFromTensor(tensor=zeros, element_shape=shape)


def dead_in_branches(gradient: tf.Tensor, chooser: tf.Tensor, idle: List[int]) -> tf.Tensor:
    """Mark the zeros that a v2 cond gives an input which the branch taken does not read."""
    index = tf.cast(~chooser, tf.int32) if chooser.dtype == tf.bool else chooser
    is_idle = tf.reduce_any(tf.equal(tf.reshape(index, []), idle))
    return kept(~is_idle, gradient, as_dead(gradient))


def keeps_shape(source: FlowOp, index: int) -> bool:
    """Whether the op is known to give each entry of this input one entry of its result."""
    others = (each for at, each in source.inputs.items() if at != index)
    if source.rule.family is not Family.ENTRYWISE:
        return False
    if source.op.type == "Select" or all(each.tensor.shape.ndims == 0 for each in others):
        return True
    shape = source.inputs[index].tensor.shape
    result = source.outputs[0].tensor.shape
    return result.is_fully_defined() and shape.is_fully_defined() and shape == result


def carries(source: FlowOp) -> bool:
    return source.rule.family is Family.CARRIER or (
        source.op.type == "Identity" and source.rule.family is Family.ENTRYWISE
    )


def _is_cast_condition(value: FlowValue) -> bool:
    inputs = list(value.source.inputs.values())
    return value.source.op.type == "Cast" and not ranges.operands_of(value.source) and bool(inputs)
