"""What the ops that make a value show about its entries, before anything runs."""

import math
from typing import Dict, List, Optional

import numpy as np

from tfsafeops._backprop.dead import rules
from tfsafeops._backprop.dead.flow import FlowOp, FlowValue
from tfsafeops._backprop.dead.rules import ANY, Bounds, Family, Selects, Singularity
from tfsafeops._graph.solver import leaves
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
        is_entrywise = source.rule.family is Family.ENTRYWISE
        operands = (
            operands_of(source) or list(source.inputs.values())[: None if is_entrywise else 1]
        )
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
        noise = (rules.is_draw(each.op.type, "Normal") for each in nearby_sources(value, 2))
        return low <= 0 <= high and not any(noise)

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
        terms = source.inputs.values() if source.op.type in rules.ADDITIONS else ()
        return any(low > 0 and high <= _EPSILON for low, high in map(self.bounds, terms))

    def is_norm(self, source: FlowOp) -> bool:
        """Whether the op takes the root of a sum of powers, and so has a finite slope near zero."""
        if source.op.type not in rules.ROOTS or not source.inputs[0].moves:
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
        if _is_clamped_at_zero(source, self):  # `mean(x * x) - mean(x) ** 2`, kept from rounding
            terms = leaves(moving, _added_terms)
            if len(terms) > 1 and all(each.moves for each in terms):
                return 2 * any(self._degree(each, depth - 1) == 2 for each in terms)
        fixed = [self.bounds(each) for each in operands_of(source) if not each.moves]
        if op.type in rules.SCALINGS:
            is_scaled = len(moving) == 1 and (op.type == "Mul" or source.inputs[0].moves)
            # Of a factor that is fed nothing is known, and it is taken for a weight.
            keeps_degree = is_scaled and (fixed[0] == ANY or fixed[0][0] >= 0)
        else:
            is_moved = source.rule.family in (Family.LINEAR, Family.CARRIER)
            is_chosen = source.rule.selects in (Selects.BY_CONDITION, Selects.BY_VALUE)
            is_kept = is_moved or is_chosen or op.type in rules.KEEP_A_DEGREE
            keeps_degree = is_kept and all(low >= 0 for low, _ in fixed)
        return min(self._degree(each, depth - 1) for each in moving) if keeps_degree else 0


def _is_clamped_at_zero(source: FlowOp, ranges: Ranges) -> bool:
    others = [ranges.bounds(each) for each in source.inputs.values() if not each.moves]
    return source.op.type == "Relu" or (source.op.type == "Maximum" and others == [(0, 0)])


def _added_terms(value: FlowValue) -> List[FlowValue]:
    is_sum = value.source.op.type in rules.SIGNED_SUMS
    return list(value.source.inputs.values()) if is_sum else []


def operands_of(source: FlowOp) -> List[FlowValue]:
    return [each for each in source.inputs.values() if each.tensor.dtype.is_floating]


def is_square(source: FlowOp) -> bool:
    """Whether the op multiplies each entry by itself, and perhaps adds up the products."""
    if source.op.type == "Einsum" and len(source.inputs) == 2:
        first, _, second = source.op.get_attr("equation").partition(b"->")[0].partition(b",")
        return first == second and origin(source.inputs[0]) is origin(source.inputs[1])
    return source.op.type == "Mul" and origin(source.inputs[0]) is origin(source.inputs[1])


def origin(value: FlowValue) -> FlowValue:
    """Follow a value back through the ops that only hand it on."""
    while _hands_on(value.source) or value.source.op.type == "ReadVariableOp":
        if value.is_target:
            break
        value = value.source.inputs[0]
    return value


def constant(value: FlowValue) -> Optional[np.ndarray]:
    """Return the numbers of a constant, also where it has entered a loop, a cond or a function."""
    value = origin(value)
    op, dtype = value.source.op, value.tensor.dtype
    if op.type != "Const" or value.is_target or not (dtype.is_floating or dtype.is_integer):
        return None
    if value.array is None:
        array = tensors.constant(op)
        value.array = array.astype(np.float32) if dtype == tf.bfloat16 else array
    return value.array


def _hands_on(source: FlowOp) -> bool:
    if source.op.type in rules.HAND_ON:
        return 0 in source.inputs
    return source.rule is rules.rule_of("Merge") and list(source.inputs) == [0]


def nearby_sources(value: FlowValue, depth: int = 6) -> List[FlowOp]:
    """Return the last few ops that a mask or a condition is made by."""
    found, level = {value: None}, [value]
    for _ in range(depth):
        ends = (v for v in level if not v.moves and v.source.op.type not in rules.FINITENESS_TESTS)
        level = list({each: None for v in ends for each in v.source.inputs.values()})
        found.update(dict.fromkeys(level))
    return [each.source for each in found]
