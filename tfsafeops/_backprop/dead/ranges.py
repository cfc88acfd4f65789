"""What the ops that make a value show about its entries, before anything runs."""

import math
from typing import Dict, Iterator, List, Optional

import numpy as np

from tfsafeops._backprop.dead import rules
from tfsafeops._backprop.dead.flow import FlowOp, FlowValue
from tfsafeops._backprop.dead.rules import ANY, Bounds, Family, Selects, Singularity
from tfsafeops._tf import tensors, tf

_DEPTH = 24  # how many ops a question looks back. Giving up only costs a guard.
_EPSILON = 0.01


class Ranges:
    def __init__(self) -> None:
        self._bounds: Dict[FlowValue, Bounds] = {}

    def bounds(self, value: FlowValue, depth: int = _DEPTH) -> Bounds:
        if value not in self._bounds and depth:
            self._bounds[value] = ANY  # for a loop that comes back to it
            low, high = self._from_source(value, depth - 1)
            if 0 < low < (1e-7 if value.tensor.dtype == tf.float16 else 1e-37):
                low = 0  # it underflows
            self._bounds[value] = (low, high) if low <= high else ANY
        return self._bounds.get(value, ANY)

    def _from_source(self, value: FlowValue, depth: int) -> Bounds:
        source = value.source
        if value.is_target:
            return ANY
        if value.tensor.dtype == tf.bool:
            return 0, 1
        if source.op.type in rules.SIZES:
            return 1, math.inf  # an empty tensor has no entries to guard
        array = constant(value)
        if array is not None:
            return (float(array.min()), float(array.max())) if array.size else ANY
        operands = operands_of(source) or list(source.inputs.values())[:1]
        if source.rule.bounds is None or not operands:
            return ANY
        if is_square(source):
            return 0, math.inf
        return source.rule.bounds(*(self.bounds(each, depth) for each in operands))

    def may_be_zero(self, value: FlowValue) -> bool:
        array = constant(value)
        if array is not None:
            return not array.all()
        low, high = self.bounds(value)
        return low <= 0 <= high and not any(map(_is_noise, nearby_sources(value, 2)))

    def singularity(self, source: FlowOp) -> Optional[Singularity]:
        """Return what of the op's singularity its operand may reach, or None."""
        found = source.rule.singularity
        if found is None or not source.outputs[0].tensor.dtype.is_floating:
            return None
        operand = source.inputs[found.operand]
        if source.op.type == "Pow":
            exponent = constant(source.inputs[1])
            least = self.bounds(source.inputs[1])[0]
            if exponent is not None and (exponent % 1 == 0).all():
                found = found._replace(domain=ANY, poles=() if least >= 0 else found.poles)
            elif least >= 2:  # below that, the second derivative has a pole
                found = found._replace(poles=())
        elif (source.op.type == "Rsqrt" or found.domain == ANY) and self._has_epsilon(operand):
            return None
        low, high = self.bounds(operand)
        poles = tuple(pole for pole in found.poles if low <= pole <= high)
        if poles == (0,) and not self.may_be_zero(operand):
            poles = ()
        is_outside = low < found.domain[0] or high > found.domain[1]
        return found._replace(poles=poles) if poles or is_outside else None

    def _has_epsilon(self, value: FlowValue) -> bool:
        """Whether a divisor is `variance + 1e-5` or the like, which its author has made safe."""
        source = value.source
        terms = source.inputs.values() if source.op.type in ("Add", "AddV2") else ()
        return any(low > 0 and high <= _EPSILON for low, high in map(self.bounds, terms))

    def is_norm(self, source: FlowOp) -> bool:
        """Whether the op takes the root of a sum of powers, and so has a finite slope near zero."""
        if source.op.type not in ("Sqrt", "Pow") or not source.inputs[0].moves:
            return False
        low, high = self.bounds(source.inputs[1]) if source.op.type == "Pow" else (0.5, 0.5)
        return high < 1 and low * self._degree(source.inputs[0], _DEPTH // 2) > 1 - 1e-6

    def _degree(self, value: FlowValue, depth: int) -> float:
        """Return `p` if `value` is a sum of `p`-th powers of magnitudes, and else 0."""
        source = value.source
        op, moving = source.op, [each for each in operands_of(source) if each.moves]
        if value.is_target or not depth or not moving:
            return 0
        if op.type in rules.SQUARES or is_square(source):
            return 2
        if op.type == "Pow":
            is_magnitude = self.bounds(value)[0] >= 0 and not source.inputs[1].moves
            return max(self.bounds(source.inputs[1])[0], 0) if is_magnitude else 0
        is_scaled = op.type in ("Mul", "RealDiv") and len(moving) == 1
        is_scaled = is_scaled and (op.type == "Mul" or source.inputs[0].moves)
        is_sum = op.type in ("Add", "AddV2", "AddN", "Sum", "Mean", "Identity", "Cast")
        is_moved = source.rule.family in (Family.LINEAR, Family.CARRIER)
        is_chosen = source.rule.selects in (Selects.BY_CONDITION, Selects.BY_VALUE)
        if not (is_scaled or is_sum or is_moved or is_chosen):
            return 0
        if not is_scaled and any(self.bounds(each)[0] < 0 for each in operands_of(source)):
            return 0
        return min(self._degree(each, depth - 1) for each in moving)


def operands_of(source: FlowOp) -> List[FlowValue]:
    return [each for each in source.inputs.values() if each.tensor.dtype.is_floating]


def is_square(source: FlowOp) -> bool:
    return source.op.type == "Mul" and source.inputs[0] is source.inputs[1]


def constant(value: FlowValue) -> Optional[np.ndarray]:
    """Return the numbers of a constant, also where it has entered a loop, a cond or a function."""
    source = value.source
    while not value.is_target and _hands_on(source):
        value = source.inputs[0]
        source = value.source
    dtype = value.tensor.dtype
    if source.op.type != "Const" or value.is_target or not (dtype.is_floating or dtype.is_integer):
        return None
    array = tensors.constant(source.op)
    return array.astype(np.float32) if dtype == tf.bfloat16 else array


def _is_noise(source: FlowOp) -> bool:
    return "Normal" in source.op.type and "Random" in source.op.type


def _hands_on(source: FlowOp) -> bool:
    if source.op.type in ("Identity", "Switch", "Enter"):
        return True
    return source.rule is rules.rule_of("Merge") and len(source.inputs) == 1


def nearby_sources(value: FlowValue, depth: int = 6) -> Iterator[FlowOp]:
    """Yield the last few ops that a mask or a condition is made by."""
    source = value.source
    yield source
    if depth and not value.moves and source.op.type not in ("IsNan", "IsFinite"):
        for each in source.inputs.values():
            yield from nearby_sources(each, depth - 1)
