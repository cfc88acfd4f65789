"""Loops, branches and functions in both versions of control flow, and their arrays."""

from typing import Any, Callable, Dict, Optional

import numpy as np

from tfsafeops._graph.node import Node
from tfsafeops._graph.signature import LEADING, Labels, Signature, UnknownAxes, unchanged
from tfsafeops._ops import values
from tfsafeops._ops.record import OpRecord, Trait, always, define
from tfsafeops._ops.sample import Example, Sample
from tfsafeops._ops.sources import define_identity, same_form, shape_only
from tfsafeops._tf import tf

_STACKED: Labels = (None, *LEADING)
_JOINED: Labels = (None, *LEADING[1:])


def _join(node: Node) -> Signature:
    return unchanged(*range(len(node.inputs) - node.choosers))


def _merge(node: Node) -> Signature:
    if node.tensor.value_index:
        raise UnknownAxes
    return _join(node)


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


def _scanning(version: int) -> Example:
    def example(s: Sample, op: Any) -> tf.Tensor:
        steps, state, flag = tf.transpose(s.floats(2, 3), [1, 0, 2]), s.floats(3), s.flag()
        kernel = s.weight(3, 3)

        def step(h: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
            return tf.tanh(x + tf.cond(flag, lambda: h @ kernel, lambda: -h))

        s.use_control_flow(version)
        return tf.transpose(tf.scan(step, steps, state), [1, 0, 2])

    return example


def _carrying_a_reference(s: Sample, op: Any) -> tf.Tensor:
    rate, flag = tf.Variable(0.5, trainable=False, use_resource=False).op.outputs[0], s.flag()

    def step(time: tf.Tensor, h: tf.Tensor, carried: tf.Tensor) -> Any:
        scaled = tf.cond(flag, lambda: h * carried, lambda: h)
        return time + 1, scaled, tf.raw_ops.RefIdentity(input=carried)

    s.use_control_flow(1)
    _, h, last = tf.while_loop(lambda time, *_: time < 2, step, (0, s.floats(2), rate))
    return h * last


def _in_v1(s: Sample, op: Any) -> tf.Tensor:
    return (_carrying_a_reference if op.__name__.startswith("Ref") else _scanning(1))(s, op)


# An argument or a result of a function, a v2 loop or a v2 cond.
JOIN = define(
    "<join>",
    _join,
    _scanning(2),
    traits=Trait.JOIN,
    keeps_zero=all,
    value=_argument,
    pull=same_form,
    blocks=_blocks_join,
)
# What a function sees of a tensor of an outer graph.
CAPTURE = define_identity(
    "<capture>", lambda s, op: s.floats(3) * s.outer_weight(3), pull=same_form
)
# The backward pass itself carries forms out through an Enter or a Switch.
ENTER = define_identity(
    "Enter RefEnter",
    _in_v1,
    attributes="frame_name is_constant parallel_iterations",
    blocks=lambda node, index: None if node.attr("is_constant") else _loop_state(node, index),
)
SWITCH = define_identity("Switch RefSwitch", _in_v1)
LOOP_COND = define_identity("LoopCond", _in_v1)
NEXT_ITERATION = define_identity(
    "NextIteration RefNextIteration", _in_v1, value=None, blocks=_loop_state
)
MERGE = define(
    "Merge RefMerge",
    _merge,
    _in_v1,
    traits=Trait.JOIN,
    keeps_zero=all,
    pull=same_form,
    blocks=_blocks_merge,
)
EXIT = define("Exit RefExit", _join, _in_v1, traits=Trait.JOIN, blocks=_loop_state)


def _define_array(
    types: str, output: Labels, inputs: Dict[int, Optional[Labels]], example: Example, **facts: Any
) -> OpRecord:
    """A TensorArray or a tensor list counts as having its elements' axes."""

    def axes(node: Node) -> Signature:
        if output is _JOINED and node.tensor.value_index:  # the elements' lengths
            raise UnknownAxes
        return Signature(output, inputs, any_rank=True)

    return define(
        types,
        axes,
        example,
        traits=Trait.ARRAY,
        from_start=always,
        shortens=lambda node: 0,
        blocks=_loop_state,
        **facts,
    )


def _listing(use: Callable[[Any, tf.Tensor, tf.Tensor], tf.Tensor]) -> Example:
    """`use` gets the op, a list of two steps, and those steps stacked. It returns some steps."""

    def example(s: Sample, op: Any) -> tf.Tensor:
        steps = tf.transpose(s.floats(2, 3), [1, 0, 2])
        items = tf.raw_ops.TensorListFromTensor(tensor=steps, element_shape=[-1, 3])
        return tf.transpose(use(op, items, steps), [1, 0, 2])

    return example


def _concatenating(version: int) -> Example:
    def example(s: Sample, op: Any) -> tf.Tensor:
        s.use_control_flow(version)
        steps = tf.transpose(s.floats(2, 3), [1, 0, 2])
        array = tf.TensorArray(tf.float32, 2).write(0, steps).write(1, tf.sin(steps))
        return tf.transpose(tf.ensure_shape(array.concat(), [4, None, 3]), [1, 0, 2])

    return example


def _stack(items: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.TensorListStack(
        input_handle=items, element_shape=[-1, 3], element_dtype=tf.float32
    )


_V1, _V2 = _scanning(1), _scanning(2)
_define_array(
    "TensorArrayV3",
    LEADING,
    {},
    _V1,
    attributes="""element_shape dynamic_size clear_after_read identical_element_shapes
    tensor_array_name""",
    sizing=(0,),
)
_define_array("TensorArrayScatterV3", LEADING, {2: _STACKED, 3: LEADING}, _V1)
_define_array("TensorArrayReadV3", LEADING, {2: LEADING}, _V1)
ARRAY_WRITE = _define_array("TensorArrayWriteV3", LEADING, {2: LEADING, 3: LEADING}, _V1)
_define_array("TensorArrayGatherV3", _STACKED, {2: LEADING}, _V1, attributes="element_shape")
_define_array(
    "TensorArrayConcatV3",
    _JOINED,
    {1: _JOINED},
    _concatenating(1),
    attributes="element_shape_except0",
)
define(
    "TensorArraySizeV3",
    shape_only,
    lambda s, op: s.floats(3)[:, : op(*tf.raw_ops.TensorArrayV3(size=2, dtype=tf.float32))],
    traits=Trait.READS_SHAPE,
)

_define_array("TensorListReserve", LEADING, {}, _V2, sizing=(0, 1))
_define_array("TensorListFromTensor", LEADING, {0: _STACKED}, _V2, sizing=(1,))
_define_array("TensorListGetItem", LEADING, {0: LEADING}, _V2, sizing=(2,))
LIST_WRITE = _define_array(
    "TensorListSetItem",
    LEADING,
    {0: LEADING, 2: LEADING},
    _V2,
    attributes="resize_if_index_out_of_bounds",
)
_define_array(
    "TensorListStack", _STACKED, {0: LEADING}, _V2, attributes="num_elements", sizing=(1,)
)
_define_array("TensorListConcatV2", _JOINED, {0: _JOINED}, _concatenating(2), sizing=(1, 2))
_define_array(
    "TensorListGather",
    _STACKED,
    {0: LEADING},
    _listing(lambda op, items, _: op(items, [1, 0], [-1, 3], tf.float32)),
    sizing=(2,),
)
_define_array(
    "TensorListScatterIntoExistingList",
    LEADING,
    {0: LEADING, 1: _STACKED},
    _listing(lambda op, items, steps: _stack(op(items, 2 * steps, [1, 0]))),
)
_define_array(
    "EmptyTensorList",
    LEADING,
    {},
    _listing(
        lambda op, _, steps: _stack(
            tf.raw_ops.TensorListScatterIntoExistingList(
                input_handle=op([-1, 3], -1, tf.float32),
                tensor=tf.stop_gradient(steps),
                indices=[1, 0],
            )
        )
    ),
)
define(
    "TensorListLength",
    shape_only,
    _listing(lambda op, items, steps: steps[: op(items)]),
    traits=Trait.READS_SHAPE,
)
define(
    "TensorListElementShape",
    shape_only,
    _listing(lambda op, items, steps: steps[..., : op(items, tf.int32)[1]]),
    traits=Trait.READS_SHAPE,
)
