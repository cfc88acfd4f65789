"""Gradients for ops whose stock gradient fails at a zero, whatever comes after them."""

from typing import Any, Callable, Dict, List

from tfsafeops._backprop.dead import masks, rules
from tfsafeops._backprop.dead.flow import FlowOp
from tfsafeops._backprop.dead.ranges import Ranges, constant
from tfsafeops._tf import tf
from tfsafeops._tf.gradient_hooks import ShownOp
from tfsafeops._tf.op_gradients import GradientFunction, as_list
from tfsafeops._tf.selecting import kept

Exact = Callable[[tf.Operation, GradientFunction, tf.Tensor], List[Any]]


def _of_norm(op: tf.Operation, stock: GradientFunction, gradient: tf.Tensor) -> List[Any]:
    """A norm has slope 0 at 0, which is its least subgradient."""
    is_positive = masks.nonzero(op.outputs[0])
    outputs = [kept(is_positive, op.outputs[0], 1)]
    inputs = list(op.inputs)
    if op.type == "Pow":
        inputs[0] = kept(masks.nonzero(inputs[0]), inputs[0], 1)
    return as_list(stock(ShownOp(op, inputs, outputs), kept(is_positive, gradient, 0)))


def _of_zeroth_power(op: tf.Operation, stock: GradientFunction, gradient: tf.Tensor) -> List[Any]:
    """Stock's slope of `x ** 0` is `0 / x`."""
    base, exponent = op.inputs
    counts = masks.nonzero(exponent)
    shown = ShownOp(op, [base, kept(counts, exponent, 1)], op.outputs)
    return as_list(stock(shown, kept(counts, gradient, 0)))


def _of_running_product(
    op: tf.Operation, stock: GradientFunction, gradient: tf.Tensor
) -> List[Any]:
    """Stock divides by the factors. For a zero, take the products with a one in its place.

    From the third zero on, the first and second derivatives are zero.
    """
    factors, axis = op.inputs
    exclusive, reverse = op.get_attr("exclusive"), op.get_attr("reverse")

    def sums(products: tf.Tensor) -> tf.Tensor:
        return tf.cumsum(products * gradient, axis, exclusive, not reverse)

    is_regular = masks.nonzero(factors)
    result = sums(op.outputs[0]) / kept(is_regular, factors, 1)
    zeros_so_far = tf.cumsum(tf.cast(~is_regular, tf.float32), axis, reverse=reverse)
    for count in (1, 2):
        is_other = is_regular | tf.not_equal(zeros_so_far, count)
        products = tf.math.cumprod(kept(is_other, factors, 1), axis, exclusive, reverse)
        result = kept(is_other, result, sums(products))
    stock(op, gradient)  # for whoever watches the pass. Nothing reads its result.
    return [result, None]


def replacements(sources: List[FlowOp], ranges: Ranges) -> Dict[FlowOp, Exact]:
    found: Dict[FlowOp, Exact] = {}
    for source in sources:
        op_type = source.op.type if source.rule.has_slope else None
        if op_type == "EuclideanNorm" or (op_type and ranges.is_norm(source)):
            if ranges.may_be_zero(source.inputs[0]):
                found[source] = _of_norm
        elif op_type == "Cumprod" and ranges.may_be_zero(source.inputs[0]):
            found[source] = _of_running_product
        elif op_type == "Pow" and _has_zero_exponent(source, ranges):
            found[source] = _of_zeroth_power
    return found


def _has_zero_exponent(source: FlowOp, ranges: Ranges) -> bool:
    base, exponent = source.inputs.values()
    is_fixed = constant(exponent) is not None or ranges.bounds(exponent) == (0, 0)
    is_counted = exponent.source.op.type in rules.COUNTERS and not exponent.moves
    return (is_fixed or is_counted) and ranges.may_be_zero(exponent) and ranges.may_be_zero(base)
