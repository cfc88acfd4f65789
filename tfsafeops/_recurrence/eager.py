"""Run an eager call as a graph, since a loop of eager ops takes six times as long."""

import functools
from typing import Any, Callable, Dict, Hashable, List, NamedTuple, Optional, Tuple

import tensorflow

from tfsafeops._recurrence.extras import Extras
from tfsafeops._recurrence.operands import AXES, Operands
from tfsafeops._recurrence.steps import Tensors
from tfsafeops._tf import devices, fixed_gradients, tapes, tf

_TRACES_KEPT = 256

Body = Callable[[Any, Operands], Tensors]


class _Argument(NamedTuple):
    shape: Tuple[Optional[int], ...]
    dtype: tf.DType
    watched: bool  # a function's gradient is computed for all of its arguments, wanted or not


def call_traced(body: Body, route: Hashable, operands: Operands, batch_axis: int) -> Tensors:
    """Return `body(route, operands)`, by one trace for the first batch size and one for others."""
    flat = _flat(operands)
    general = tuple(
        None if tensor is None else _argument(tensor, axes) for tensor, axes in zip(flat, _VARYING)
    )
    batch = int(operands.inputs.shape[batch_axis])
    traces = _traces(body, route, general, devices.eager_device())
    known = batch if not traces or batch in traces else None
    if known not in traces:
        traces[known] = _trace(body, route, general, known, batch_axis)
    return fixed_gradients.call_unchecked(traces[known], [t for t in flat if t is not None])


def _flat(operands: Operands) -> List[Any]:
    inputs, state, *rest, extras = operands
    return [inputs, *rest, *extras, *state]


def _nested(flat: List[Any]) -> Operands:
    extras = len(Operands._fields) - 2
    state = extras + len(Extras._fields)
    return Operands._make([flat[0], flat[state:], *flat[1:extras], Extras(*flat[extras:state])])


_VARYING = [axes.count("t") + axes.count("b") for axes in _flat(AXES)]  # they come first


def _argument(tensor: tf.Tensor, varying_axes: int) -> _Argument:
    shape = (*[None] * varying_axes, *tensor.shape.as_list()[varying_axes:])
    return _Argument(shape, tensor.dtype, tapes.is_watched(tensor))


@functools.lru_cache(_TRACES_KEPT)
def _traces(*_: Hashable) -> Dict[Optional[int], Any]:
    return {}


def _trace(
    body: Body,
    route: Hashable,
    arguments: Tuple[Optional[_Argument], ...],
    batch: Optional[int],
    batch_axis: int,
) -> Any:
    def function(*tensors: tf.Tensor) -> Tensors:
        given = iter(tensors)
        flat: List[Any] = [each and next(given) for each in arguments]
        flat = [
            tf.stop_gradient(tensor) if each and not each.watched else tensor
            for each, tensor in zip(arguments, flat)
        ]
        operands = _nested(flat)
        operands.inputs.set_shape([*[None] * batch_axis, batch, *[None] * (2 - batch_axis)])
        for each in operands.state:
            each.set_shape([batch, None])
        return body(route, operands)

    signature = [tf.TensorSpec(each.shape, each.dtype) for each in arguments if each]
    return tensorflow.function(function, autograph=False).get_concrete_function(*signature)
