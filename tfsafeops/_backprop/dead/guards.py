"""The gradient of one op at which a dead entry may meet an infinite value or slope."""

import functools
import math
from typing import Any, Dict, List, Sequence, Set

from tfsafeops._backprop.dead import masks, ranges, rules
from tfsafeops._backprop.dead.flow import FlowOp, FlowValue
from tfsafeops._backprop.dead.hazards import Hazards
from tfsafeops._backprop.dead.liveness import Live, Liveness, keeps_shape
from tfsafeops._backprop.dead.masks import Mask
from tfsafeops._backprop.dead.rules import Family
from tfsafeops._backprop.dead.zeros import constant_zeros
from tfsafeops._tf import tensors, tf
from tfsafeops._tf.gradient_hooks import ShownOp
from tfsafeops._tf.op_gradients import GradientFunction, as_list
from tfsafeops._tf.selecting import kept

_HARMLESS = 0.5  # within the domain of every op that is shown it


def harmless_operands(graph: tf.Graph) -> Dict[Any, None]:
    """Return the (op, index) of each operand that a guard replaces where no use is live."""
    return tensors.private_store(graph, "harmless_operands")


def wanted_masks(hazards: Hazards) -> List[FlowValue]:
    guarded = (each for each in hazards.moving if each in hazards.guarded)
    return [each.outputs[0] for each in guarded if _goes_by_structure(hazards, each)]


def _goes_by_structure(hazards: Hazards, source: FlowOp) -> bool:
    return bool(hazards.poles(source)) or hazards.is_direct(source.outputs[0])


class Guards:
    def __init__(self, hazards: Hazards, liveness: Liveness) -> None:
        self._hazards, self._liveness = hazards, liveness
        self._zeros: Dict[FlowValue, Mask] = {}
        self._dirty: Set[FlowValue] = set()  # their gradients' dead entries are not zero yet

    def without_flood(self, source: FlowOp, gradient: tf.Tensor) -> tf.Tensor:
        """Drop an infinite gradient where the op's result is a zero that does not move."""
        zeros = constant_zeros(self._hazards, source.outputs[0], self._zeros)
        if zeros is None:
            return gradient
        # An infinite value that a later op hides sends back NaN. One that shows must go on showing.
        stays = tf.is_finite(gradient) if self._hazards.flooded[source] else ~tf.is_nan(gradient)
        return kept(~zeros | stays, gradient, 0)

    def differentiate(
        self,
        twins: Sequence[FlowOp],
        op: tf.Operation,
        stock: GradientFunction,
        cotangents: List[Any],
        may_defer: bool,
    ) -> List[Any]:
        """Return the guarded gradients of one of `twins`, which a tape cannot tell apart."""
        source, gradient = twins[0], cotangents[0]
        live = self._live(twins, op, gradient)
        if live.mask is None:
            return as_list(stock(op, *cotangents))
        moving = [index for index, value in source.inputs.items() if value.moves]
        summed = [index for index in moving if _is_summed(source, index)]
        if summed:
            op = self._with_harmless_operands(source, op, live)
        found = as_list(stock(op, *cotangents))
        if (
            summed
            and source not in self._hazards.singular
            and source.rule.family is not Family.ROWS
        ):
            return found
        for index in moving:
            if index in summed or found[index] is None:
                continue
            if may_defer and self._is_left_to_source(source, index):
                self._dirty.add(source.inputs[index])
            else:
                found[index] = self._cleaned(source, op, index, live, found[index], gradient)
        return found

    def through_selection(self, source: FlowOp, gradient: Any, found: List[Any]) -> List[Any]:
        """Hand the whole gradient to a branch whose own guard selects, which saves a pass."""
        for index in (1, 2):
            is_left = keeps_shape(source, index) and self._is_left_to_source(source, index)
            if is_left and found[index] is not None:
                self._dirty.add(source.inputs[index])
                found[index] = tf.convert_to_tensor(gradient)
        return found

    def _live(self, twins: Sequence[FlowOp], op: tf.Operation, gradient: tf.Tensor) -> Live:
        """Beside a value that is NaN or has overflowed, a zero gradient is never one by chance.

        At a pole it may be, as in `sqrt(x) ** 2`, and there the selections' own masks decide.
        """
        hazards, source = self._hazards, twins[0]
        if len(twins) == 1 and hazards.is_direct(source.outputs[0]):
            return self._liveness.of(source.outputs[0])
        mask, poles = masks.nonzero(gradient), hazards.poles(source)
        if poles:
            operand = op.inputs[hazards.singular[source].operand]
            at_poles = (tf.equal(operand, tf.cast(each, gradient.dtype)) for each in poles)
            # Where one twin is live at a pole, their common input has no finite gradient.
            structures = (self._liveness.of(each.outputs[0]).mask for each in twins)
            is_live = functools.reduce(masks.either, structures)
            mask |= masks.both(is_live, functools.reduce(tf.logical_or, at_poles))
        return Live(mask, False)

    def _cleaned(
        self, source: FlowOp, op: tf.Operation, index: int, live: Live, found: Any, given: tf.Tensor
    ) -> tf.Tensor:
        found = tf.convert_to_tensor(found)
        mask = _of_input(source, op, index, live)
        if mask is None:
            return found
        is_unary = source.rule.family is Family.ENTRYWISE and _others_are_scalars(source, index)
        if not keeps_shape(source, index):
            mask = masks.fitted(mask, found)
        if not live.is_firm:
            is_regular = tf.is_finite(found)
            singularity = self._hazards.singular.get(source)
            if singularity is not None and singularity.operand == index and is_unary:
                # The slope may come out finite there, but its own slope does not.
                is_regular &= tf.is_finite(op.outputs[0])
                is_regular &= _is_inside(op.inputs[index], -math.inf, singularity.poles)
            return kept(mask | is_regular, found, 0)
        # The incoming gradient is zero just there, and a full tensor is quicker than a scalar.
        is_zero = keeps_shape(source, index) and source.outputs[0] not in self._dirty
        return kept(mask, found, given if is_zero else 0)

    def _is_left_to_source(self, source: FlowOp, index: int) -> bool:
        """Whether the op before will clean the same entries, so that a chain is cleaned once."""
        hazards, value = self._hazards, source.inputs[index]
        before = value.source
        varying = [at for at, each in before.inputs.items() if ranges.constant(each) is None]
        is_chain = (
            before in hazards.guarded
            and before not in hazards.flooded
            and not value.is_target
            and before.rule.family is source.rule.family is Family.ENTRYWISE
            and len(hazards.readers(value)) == len(varying) == 1
            and _others_are_scalars(before, varying[0])
            and hazards.is_direct(value)
            and (source not in hazards.guarded or hazards.is_direct(source.outputs[0]))
        )
        live = self._liveness.of(value) if is_chain else Live()
        return live.is_firm and live.mask is not None  # any other mask spares finite entries

    def _with_harmless_operands(self, source: FlowOp, op: tf.Operation, live: Live) -> Any:
        """For a gradient that sums over entries, and so cannot be cleaned afterwards."""
        inputs, outputs = list(op.inputs), list(op.outputs)
        singularity = self._hazards.singular.get(source)
        for index, value in source.inputs.items():
            is_singular = singularity is not None and singularity.operand == index
            is_suspect = is_singular or self._hazards.causes.get(value)
            if not is_suspect or not value.tensor.dtype.is_floating:
                continue
            if not is_singular and not self._hazards.is_read(source, index):
                continue
            operand = inputs[index]
            mask = masks.fitted(_of_input(source, op, index, live), operand)
            if mask is None:
                continue
            if not live.is_firm:
                is_regular = _is_finite_along(operand, mask, source.rule.family is Family.PRODUCT)
                if singularity is not None and is_singular:
                    is_regular &= _is_inside(operand, singularity.domain[0], singularity.poles)
                mask |= is_regular
            inputs[index] = kept(mask, operand, _HARMLESS)
            harmless_operands(source.op.graph)[source.op, index] = None
        if source.op.type in rules.SLOPE_FROM_RESULT:
            outputs[0] = kept(live.mask | tf.is_finite(outputs[0]), outputs[0], _HARMLESS)
        return ShownOp(op, inputs, outputs)


def _of_input(source: FlowOp, op: tf.Operation, index: int, live: Live) -> Mask:
    assert source.rule.back is not None
    return source.rule.back(op, index, live.mask)


def _is_finite_along(operand: tf.Tensor, mask: tf.Tensor, goes_by_rows: bool) -> tf.Tensor:
    """A product is spoilt by whole rows, and their sums are quicker to test than their entries."""
    if goes_by_rows and mask.shape and mask.shape.ndims == operand.shape.ndims:
        axes = [axis for axis, size in enumerate(mask.shape.as_list()) if size == 1]
        operand = tf.reduce_sum(operand, axes, keepdims=True)
    return tf.is_finite(operand)


def _is_inside(operand: tf.Tensor, least: float, poles: Sequence[float]) -> tf.Tensor:
    low = tf.cast(least, operand.dtype.base_dtype)
    parts = [tf.not_equal(operand, tf.cast(pole, low.dtype)) for pole in poles]
    return functools.reduce(tf.logical_and, parts, operand >= low)


def _others_are_scalars(source: FlowOp, index: int) -> bool:
    others = (each for at, each in source.inputs.items() if at != index)
    return all(each.tensor.shape.ndims == 0 for each in others)


def _is_summed(source: FlowOp, index: int) -> bool:
    """Whether one entry of an input's gradient is a sum over entries that may be live and dead."""
    family, tensor = source.rule.family, source.inputs[index].tensor
    if family is Family.ENTRYWISE:
        is_stretched = masks.is_broadcast(tensor, source.outputs[0].tensor)
        return is_stretched and not _others_are_scalars(source, index)
    return family is Family.PRODUCT or (
        family is Family.ROWS and index > 0 and len(source.inputs) > 2
    )
