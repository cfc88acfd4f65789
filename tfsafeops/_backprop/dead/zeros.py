"""The entries that are zero for all `xs` nearby, so that an infinite slope there is harmless."""

import functools
import math
from typing import Dict, List, Optional

from tfsafeops._backprop.dead import masks, ranges, rules
from tfsafeops._backprop.dead.flow import FlowOp, FlowValue
from tfsafeops._backprop.dead.hazards import Hazards
from tfsafeops._backprop.dead.rules import Family, Selects
from tfsafeops._graph.copying import copy_op
from tfsafeops._tf import tf

Zeros = Optional[tf.Tensor]  # a mask that broadcasts to the tensor's shape, or None for no entry


def constant_zeros(
    hazards: Hazards, value: FlowValue, known: Dict[FlowValue, Zeros], depth: int = 6
) -> Zeros:
    if value not in known and depth:
        known[value] = _of_source(hazards, value, known, depth - 1)
    return known.get(value)


def _of_source(
    hazards: Hazards, value: FlowValue, known: Dict[FlowValue, Zeros], depth: int
) -> Zeros:
    source, tensor = value.source, value.tensor
    op, rule = source.op, source.rule
    if not value.moves:
        return ~masks.nonzero(tensor) if hazards.ranges.may_be_zero(value) else None
    if value.is_target or rule.family is Family.CARRIER:
        return None

    def of(index: int) -> Zeros:
        return constant_zeros(hazards, source.inputs[index], known, depth)

    parts = [of(index) for index in rule.zero_if if index in source.inputs]
    if rule.family is Family.PRODUCT:
        parts = [_of_factor(op, index, each) for index, each in enumerate(parts)]
    elif rule.selects is Selects.BY_CONDITION and rule.chosen:
        zeros = ((index, of(index)) for index in (1, 2))
        parts = [masks.both(rule.chosen(op, at), z) for at, z in zeros if z is not None]
    elif rule.selects is Selects.BY_VALUE and rule.zero_if:
        parts.append(op.inputs[0] < 0)
    elif op.type == "Maximum":
        zeros = ((index, of(index)) for index in (0, 1))
        parts = [z & (op.inputs[1 - at] < 0) for at, z in zeros if z is not None]
    elif op.type == "Pow" and hazards.ranges.bounds(source.inputs[1])[0] > 0:
        parts = [of(0)]
    elif op.type == "Prod":
        axes, keeps = op.inputs[1], op.get_attr("keep_dims")
        factors = (masks.whole(each, op.inputs[0]) for each in [of(0)] if each is not None)
        parts = [tf.reduce_any(each, axes, keeps) for each in factors]
    elif rule.vanishes and source.inputs[0] in hazards.causes:
        parts = [tf.equal(op.inputs[0], tf.cast(-math.inf, tensor.dtype))]
    elif op.type in rules.SUMS or (
        rule.family is Family.LINEAR and rule.selects != Selects.BY_VALUE
    ):
        floats = ranges.operands_of(source)
        given = [of(at) if each in floats else None for at, each in source.inputs.items()]
        parts = [_of_linear(source, given, tensor.value_index)]
    found = [each for each in parts if each is not None]
    return functools.reduce(tf.logical_or, found) if found else None


def _of_factor(op: tf.Operation, index: int, zeros: Zeros) -> Zeros:
    """Return the entries of a product in whose sum all factors from one operand are zero."""
    named = masks.labels(op)
    if zeros is None or named is None:
        return None
    others = masks.relabelled(~zeros, named[0][index], named[1])
    return None if others is None else ~others


def _of_linear(source: FlowOp, zeros: List[Zeros], output: int) -> Zeros:
    """Run the op on ones in the place of all else."""
    op = source.op
    if op.type in rules.ADDITIONS:
        return None if any(z is None for z in zeros) else functools.reduce(tf.logical_and, zeros)
    if all(each is None for each in zeros) and op.type not in rules.FILL_WITH_ZEROS:
        return None
    inputs = [
        tensor
        if not tensor.dtype.is_floating
        else tf.ones_like(tensor)
        if mask is None
        else tf.cast(masks.whole(~mask, tensor), tensor.dtype.base_dtype)
        for tensor, mask in zip(op.inputs, zeros)
    ]
    return ~masks.nonzero(copy_op(op, inputs).outputs[output])
