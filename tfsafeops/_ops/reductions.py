"""Ops that work across some axes and leave the others apart."""

from typing import Any, Callable, Dict, List, Optional

import numpy as np

from tfsafeops._forms import transforms
from tfsafeops._forms.form import Form
from tfsafeops._graph.node import (
    Node,
    axes,
    dims,
    input_labels,
    integers,
    labels,
    output_labels,
    sizes_for,
)
from tfsafeops._graph.signature import (
    FIRST_AXIS_KEPT,
    Signature,
    UnknownAxes,
    aligned,
    by_rows,
    without,
)
from tfsafeops._graph.size import product
from tfsafeops._ops import values
from tfsafeops._ops.broadcast_gradients import as_unbroadcast
from tfsafeops._ops.record import Trait, define, family
from tfsafeops._ops.sample import Sample, of_floats
from tfsafeops._tf import op_gradients, tf


def _reduced(node: Node) -> Signature:
    if node.inputs[0].dims is None and min(integers(node.inputs[1]), default=0) > 0:
        return FIRST_AXIS_KEPT
    operand = labels(node.inputs[0])
    output = without(operand, axes(node.inputs[1], len(operand)))
    if not node.attr("keep_dims", False):
        output = tuple(label for label in output if label is not None)
    return Signature(output, {0: operand})


def _spread_back(node: Node, index: int, form: Form) -> Form:
    operand, kept = node.inputs[0], output_labels(node)
    ones = tf.ones(sizes_for(node), node.tensor.dtype.base_dtype)
    slopes = tf.cast(op_gradients.input_gradient(node.op, 0, {0: ones}), form.dtype)
    pairs = zip(input_labels(node, 0), sizes_for(operand))
    shape = [size if label in kept else 1 for label, size in pairs]
    return transforms.derive(
        form,
        operand.static_shape,
        lambda stack: tf.reshape(stack, [tf.shape(stack)[0], *shape]) * slopes,
    )


def _product_of_sizes(node: Node) -> np.ndarray:
    items = list(values.vector(node))
    if None in items or not integers(node.inputs[1]):
        raise UnknownAxes
    return values.array([product(items)], (1,) if node.attr("keep_dims") else ())


def _rank_before(node: Node, rank: Optional[int]) -> Dict[int, int]:
    count = 0 if node.attr("keep_dims") else node.inputs[1].tensor.shape.num_elements()
    return {} if rank is None or count is None else {0: rank + count}


def _two_ways(s: Sample, op: Any) -> Any:
    return op(s.floats(2, 3), 1), op(s.floats(2, 3), [-1], keep_dims=True)


def _of_equal_sizes(node: Node) -> np.ndarray:
    distinct = set(values.vector(node))
    if len(distinct) != 1 or node.rank != 0:
        raise UnknownAxes
    return values.array(distinct, ())


_define = family(_reduced, Trait.REDUCES, attributes="keep_dims", ranks=_rank_before)
_SPREADING: Any = {"keeps_zero": all, "pull": _spread_back}
SUM = _define(
    "Sum",
    _two_ways,
    Trait.LINEAR | Trait.SUMS,
    of_sums=lambda x, total: total(x),
    stands_for=as_unbroadcast,
    **_SPREADING,
)
MEAN = _define(
    "Mean",
    _two_ways,
    Trait.LINEAR,
    of_sums=lambda x, total: total(x) / total(tf.ones_like(x)),
    **_SPREADING,
)
MAX = _define("Max", _two_ways, value=_of_equal_sizes, **_SPREADING)
MIN = _define("Min", _two_ways, **_SPREADING)
QUANTIFIER = _define("All Any", lambda s, op: op(s.floats(2, 3) > 0, 1), stands_for=as_unbroadcast)
_define("ArgMax ArgMin", of_floats(2, 3, dimension=2))
NORM = _define("EuclideanNorm", _two_ways)
PRODUCT = _define(
    "Prod",
    lambda s, op: (_two_ways(s, op), tf.ones([s.size, op(tf.shape(s.floats(2, 3))[1:], 0)])),
    value=_product_of_sizes,
)
L2_LOSS = define(
    "L2Loss",
    lambda node: Signature((), {0: labels(node.inputs[0])}),
    lambda s, op: s.floats(2) * op(s.weight(3)),
    Trait.REDUCES,
    of_sums=lambda x, total: total(tf.square(x)) / 2,
)


def along(find_axes: Callable[[Node, int], List[int]]) -> Callable[[Node], Signature]:
    """For ops that keep their input's shape, and work across some axes."""

    def signature(node: Node) -> Signature:
        output = labels(node.inputs[0])
        return Signature(output, {0: output}, frozenset(find_axes(node, len(output))))

    return signature


def on_trailing(count: int, operands: int = 1, results: Optional[int] = None) -> Callable:
    """For ops that turn the last `count` axes of their first operands into `results` others."""

    def signature(node: Node) -> Signature:
        batch = labels(node.inputs[0])[:-count]
        inputs = {i: aligned(dims(node.inputs[i])[:-count], batch) for i in range(operands)}
        if any(len(dims(node.inputs[i])) != len(batch) + count for i in range(operands)):
            raise UnknownAxes
        return Signature(batch + (None,) * (count if results is None else results), dict(inputs))

    return signature


def _signal(s: Sample, op: Any) -> tf.Tensor:
    name, real = op.__name__, s.floats(2, 4, 4)
    signal = real if name.startswith("R") else tf.complex(real, tf.sin(real))
    if "R" not in name:
        return op(signal)
    return op(signal if name.startswith("R") else signal[..., :3], [4] * (1 + name.endswith("2D")))


define("LogSoftmax Softmax", along(lambda _, rank: [rank - 1]), of_floats(2, 3))
define(
    "Cumprod Cumsum CumulativeLogsumexp",
    along(lambda node, rank: axes(node.inputs[1], rank)),
    lambda s, op: op(2 + tf.sin(s.floats(2, 3)), 1),
    attributes="exclusive reverse",
)
define("TopKV2", on_trailing(1), of_floats(2, 3, k=2), attributes="sorted", sizing=(1,))
define("FFT IFFT IRFFT RFFT", on_trailing(1), _signal)
define("FFT2D IFFT2D IRFFT2D RFFT2D", on_trailing(2), _signal)


def _choosing(s: Sample, op: Any) -> tf.Tensor:
    seed = [tf.random.uniform([2], 0, 1000, tf.int64)] * op.__name__.startswith("Stateless")
    return op(1e6 * tf.one_hot(s.ids(3), 3), 2, *seed)


define("Multinomial", by_rows(0), _choosing, attributes="seed seed2")
define("StatelessMultinomial", by_rows(0), _choosing, Trait.KEYED)
