"""Loops, branches and functions in both versions of control flow, and their arrays."""

from typing import Any, Callable, Dict, Optional

import numpy as np

from tfsafeops._graph.node import Node
from tfsafeops._graph.signature import LEADING, Labels, Signature, UnknownAxes, unchanged
from tfsafeops._ops import values
from tfsafeops._ops.record import Trait, always, define, family
from tfsafeops._ops.sample import Example, Sample, swapped
from tfsafeops._ops.sources import define_identity, same_form, shape_only
from tfsafeops._tf import tf

_STACKED: Labels = (None, *LEADING)
_JOINED: Labels = (None, *LEADING[1:])


def _join(node: Node) -> Signature:
    if node.kind in MERGE.types and node.tensor.value_index:  # which input was chosen
        raise UnknownAxes
    return unchanged(*range(len(node.inputs) - node.choosers))


def _argument(node: Node) -> np.ndarray:
    if len(node.inputs) != 1:
        raise UnknownAxes
    return values.operand(node)


def _loop_state(node: Node, index: int) -> str:
    return f"{node} carries weights through the state of a loop"


def _blocks_merge(node: Node, index: int) -> Optional[str]:
    if not node.choosers:
        return _loop_state(node, index)
    differ = node.inputs[index].dims != node.dims
    return f"the branches of {node} give weights whose shapes may differ" if differ else None


def _blocks_join(node: Node, index: int) -> Optional[str]:
    if len(node.inputs) == 1:
        return None
    inner = node.inputs[index].body
    return _loop_state(node, index) if inner and inner.is_loop else _blocks_merge(node, index)


def _scanning(s: Sample, op: Any) -> tf.Tensor:
    if op.__name__.startswith("Ref"):
        return _carrying_a_reference(s)
    steps, state, flag, kernel = swapped(s.floats(2, 3)), s.floats(3), s.flag(), s.weight(3, 3)

    def step(h: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        return tf.tanh(x + tf.cond(flag, lambda: h @ kernel, lambda: -h))

    s.use_control_flow(2 if op.__name__.startswith(("<join>", "TensorList")) else 1)
    return swapped(tf.scan(step, steps, state))


def _carrying_a_reference(s: Sample) -> tf.Tensor:
    rate, flag = tf.Variable(0.5, trainable=False, use_resource=False).op.outputs[0], s.flag()

    def step(time: tf.Tensor, h: tf.Tensor, carried: tf.Tensor) -> Any:
        scaled = tf.cond(flag, lambda: h * carried, lambda: h)
        return time + 1, scaled, tf.raw_ops.RefIdentity(input=carried)

    s.use_control_flow(1)
    _, h, last = tf.while_loop(lambda time, *_: time < 2, step, (0, s.floats(2), rate))
    return h * last


_joining = family(_join, Trait.JOIN, keeps_zero=all, pull=same_form)
# An argument or a result of a function, a v2 loop or a v2 cond.
JOIN = _joining("<join>", _scanning, value=_argument, blocks=_blocks_join)
MERGE = _joining("Merge RefMerge", _scanning, blocks=_blocks_merge)
EXIT = define("Exit RefExit", _join, _scanning, Trait.JOIN, blocks=_loop_state)
# What a function sees of a tensor of an outer graph.
CAPTURE = define_identity(
    "<capture>", lambda s, op: s.floats(3) * s.outer_weight(3), pull=same_form
)
# The backward pass itself carries forms out through an Enter or a Switch.
ENTER = define_identity(
    "Enter RefEnter",
    _scanning,
    attributes="is_constant parallel_iterations",
    blocks=lambda node, index: None if node.attr("is_constant") else _loop_state(node, index),
)
SWITCH = define_identity("Switch RefSwitch", _scanning)
LOOP_COND = define_identity("LoopCond", _scanning)
NEXT_ITERATION = define_identity(
    "NextIteration RefNextIteration", _scanning, value=None, blocks=_loop_state
)
# The gradients of these belong to the frame and the arrays of their forward pass.
V1_CONTROL_FLOW = frozenset(
    [*ENTER.types, *SWITCH.types, "Merge"]
    + [f"TensorArray{verb}V3" for verb in ("Grad", "Write", "Scatter", "Split")]
)


def _array(
    types: str, output: Labels, inputs: Dict[int, Any], example: Example = _scanning, **facts: Any
) -> None:
    """A TensorArray or a tensor list counts as having its elements' axes."""

    def axes(node: Node) -> Signature:
        if output is _JOINED and node.tensor.value_index:  # the elements' lengths
            raise UnknownAxes
        return Signature(output, inputs, any_rank=True)

    facts.update(from_start=always, shortens=lambda node: 0, blocks=_loop_state)
    define(types, axes, example, Trait.ARRAY, **facts)


def _concatenating(s: Sample, op: Any) -> tf.Tensor:
    s.use_control_flow(2 if "List" in op.__name__ else 1)
    steps = swapped(s.floats(2, 3))
    array = tf.TensorArray(tf.float32, 2).write(0, steps).write(1, tf.sin(steps))
    return swapped(tf.ensure_shape(array.concat(), [4, None, 3]))


def _listing(use: Callable[[Any, tf.Tensor, tf.Tensor], tf.Tensor]) -> Example:
    """`use` gets the op, a list of two steps, and those steps stacked. It returns some steps."""

    def example(s: Sample, op: Any) -> tf.Tensor:
        steps = swapped(s.floats(2, 3))
        items = tf.raw_ops.TensorListFromTensor(tensor=steps, element_shape=[-1, 3])
        return swapped(use(op, items, steps))

    return example


def _overwriting(op: Any, items: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    if op.__name__ == "EmptyTensorList":
        items, steps = op([-1, 3], -1, tf.float32), tf.stop_gradient(steps)
    items = tf.raw_ops.TensorListScatterIntoExistingList(
        input_handle=items, tensor=2 * steps, indices=[1, 0]
    )
    return tf.raw_ops.TensorListStack(
        input_handle=items, element_shape=[-1, 3], element_dtype=tf.float32
    )


_SETTINGS = "dynamic_size clear_after_read identical_element_shapes tensor_array_name"
_array("TensorArrayV3", LEADING, {}, attributes=_SETTINGS, sizing=(0,))
_array("TensorArrayScatterV3", LEADING, {2: _STACKED, 3: LEADING})
_array("TensorArrayReadV3", LEADING, {2: LEADING})
_array("TensorArrayWriteV3", LEADING, {2: LEADING, 3: LEADING})
_array("TensorArrayGatherV3", _STACKED, {2: LEADING})
_array("TensorArrayConcatV3", _JOINED, {1: _JOINED}, _concatenating)

_array("TensorListReserve", LEADING, {}, sizing=(0, 1))
_array("TensorListFromTensor", LEADING, {0: _STACKED}, sizing=(1,))
_array("TensorListGetItem", LEADING, {0: LEADING}, sizing=(2,))
_array(
    "TensorListSetItem",
    LEADING,
    {0: LEADING, 2: LEADING},
    attributes="resize_if_index_out_of_bounds",
)
_array("TensorListStack", _STACKED, {0: LEADING}, attributes="num_elements", sizing=(1,))
_array("TensorListConcatV2", _JOINED, {0: _JOINED}, _concatenating, sizing=(1, 2))
_array(
    "TensorListGather",
    _STACKED,
    {0: LEADING},
    _listing(lambda op, items, _: op(items, [1, 0], [-1, 3], tf.float32)),
    sizing=(2,),
)
_array(
    "TensorListScatterIntoExistingList", LEADING, {0: LEADING, 1: _STACKED}, _listing(_overwriting)
)
_array("EmptyTensorList", LEADING, {}, _listing(_overwriting))

_measuring = family(shape_only, Trait.READS_SHAPE)
_measuring(
    "TensorArraySizeV3",
    lambda s, op: s.floats(3)[:, : op(*tf.raw_ops.TensorArrayV3(size=2, dtype=tf.float32))],
)
_measuring("TensorListLength", _listing(lambda op, items, steps: steps[: op(items)]))
_measuring(
    "TensorListElementShape",
    _listing(lambda op, items, steps: steps[..., : op(items, tf.int32)[1]]),
)
