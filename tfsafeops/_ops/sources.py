"""Ops that bring values into the graph, make them, read shapes, or hand a tensor on."""

from typing import Any, Dict, List, Optional, Tuple

import numpy as np

from tfsafeops._forms.form import Form
from tfsafeops._graph.node import Node, dims, entries, integers, output_rank
from tfsafeops._graph.signature import LEADING, Signature, UnknownAxes, aligned, unchanged
from tfsafeops._graph.size import Size, product
from tfsafeops._ops import values
from tfsafeops._ops.broadcast_gradients import as_one_op
from tfsafeops._ops.broadcasts import ADDING
from tfsafeops._ops.declarations import declare_separable
from tfsafeops._ops.record import OpRecord, Trait, behind, define, is_a, rank_changed_by
from tfsafeops._ops.sample import Example, Sample
from tfsafeops._tf import op_gradients, tensors, tf


def same_form(node: Node, index: int, form: Form) -> Form:
    return form


def define_identity(types: str, example: Example, **facts: Any) -> OpRecord:
    facts = {
        "value": values.operand,
        "shape": lambda node: dims(node.inputs[0]),
        "ranks": rank_changed_by(0),
        **facts,
    }
    traits = facts.pop("traits", Trait.COPIES) | Trait.IDENTITY | Trait.KEEPS_ORDER | Trait.LINEAR
    return define(types, unchanged(0), example, traits=traits, keeps_zero=all, **facts)


def _handed_on(s: Sample, op: Any) -> tf.Tensor:
    return op(s.floats(2, 3))


def _reading(s: Sample, op: Any) -> tf.Tensor:
    is_resource = op.__name__ in ("ReadVariableOp", "VarHandleOp")
    variable = s.variable(3, resource=is_resource)
    return s.floats(3) * (op(variable.op.outputs[0]) if op.__name__ == "RefIdentity" else variable)


def _one_of_several(tensor: tf.Tensor) -> Optional[Tuple[str, List[tf.Tensor]]]:
    is_plain = op_gradients.gradient_override(tensor.op) is None
    return ("Identity", [tensor.op.inputs[tensor.value_index]]) if is_plain else None


IDENTITY = define_identity(
    "Identity ReadVariableOp RefIdentity Snapshot",
    lambda s, op: (_handed_on if op.__name__ in ("Identity", "Snapshot") else _reading)(s, op),
    traits=Trait.READS_VARIABLE | Trait.COPIES,
    pull=same_form,
)
define("IdentityN", None, lambda s, op: op([s.floats(2), s.floats(3)]), stands_for=_one_of_several)
define_identity(
    "EnsureShape", lambda s, op: op(s.floats(3), [None, 3]), attributes="shape", pull=same_form
)
define_identity("DeepCopy GuaranteeConst", _handed_on)
define_identity("StopGradient", _handed_on, traits=Trait.NONE)
define_identity("PreventGradient", lambda s, op: op(tf.to_float(s.ids(3, 2))), attributes="message")
define_identity(
    "Print", lambda s, op: op(s.floats(3), [0], first_n=0), attributes="message first_n summarize"
)

VARIABLE = define(
    "Variable VariableV2 VarHandleOp",
    None,
    _reading,
    attributes="shape container shared_name debug_name allowed_devices",
    traits=Trait.UNIQUE,
)
CONSTANT = define(
    "Const",
    None,
    lambda s, op: s.floats(3) * [1.0, 2.0, 3.0] + tf.ones([s.size, 3]),
    attributes="value",
    traits=Trait.STATIC,
    value=lambda node: tensors.constant(node.op).astype(object),
)


def _iterated(s: Sample, op: Any) -> tf.Tensor:
    rates = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(0.5).repeat())
    if op.__name__ == "IteratorGetNextSync":
        return s.floats(3) * op(rates.get_next().op.inputs[0], [tf.float32], [[]])[0]
    return s.floats(3) * rates.get_next()


def _queued(s: Sample, op: Any) -> tf.Tensor:
    is_v2 = op.__name__.endswith("V2")
    make = tf.raw_ops.FIFOQueueV2 if is_v2 else tf.raw_ops.FIFOQueue
    put = tf.raw_ops.QueueEnqueueV2 if is_v2 else tf.raw_ops.QueueEnqueue
    count = [1] if "Many" in op.__name__ or "UpTo" in op.__name__ else []
    queue = make(component_types=[tf.float32], shapes=[[]])
    with tf.control_dependencies([put(handle=queue, components=[0.5])]):
        return s.floats(3) * tf.reshape(op(queue, *count, [tf.float32])[0], [])


def _staged(s: Sample, op: Any) -> tf.Tensor:
    with tf.control_dependencies([tf.raw_ops.Stage(values=[0.5], shared_name="rates")]):
        return s.floats(3) * tf.reshape(op([tf.float32], shared_name="rates")[0], [])


def _parsed(s: Sample, op: Any) -> tf.Tensor:
    features = {"x": tf.io.FixedLenFeature([2], tf.float32, [1.0, 2.0])}
    return s.floats(2) * tf.io.parse_example(tf.fill([s.size], ""), features)["x"]


def _decoded(s: Sample, op: Any) -> tf.Tensor:
    """A data set hands over its sparse and ragged batches in this way."""
    if op.__name__.startswith("Ragged"):
        stored = tf.raw_ops.RaggedTensorToVariant(
            rt_nested_splits=[[0, 1]], rt_dense_values=[0.5], batched_input=False
        )
        found = op(stored, 1, 1, tf.float32, stored.op.get_attr("Tsplits"))[1]
    else:
        stored = tf.io.serialize_many_sparse(tf.SparseTensor([[0, 0]], [0.5], [1, 1]))
        found = op(stored, tf.float32)[1]
    return s.floats(3) * tf.reshape(declare_separable(found), [])


def _only_static(node: Node) -> List[Optional[Size]]:
    raise UnknownAxes


define(
    "Placeholder PlaceholderV2",
    None,
    lambda s, op: s.floats(3) * tf.to_float(s.flag()),
    attributes="shape",
    traits=Trait.FED | Trait.UNIQUE,
    stands_for=lambda tensor: ("VarHandleOp", []) if tensor.dtype == tf.resource else None,
)
define(
    "PlaceholderWithDefault",
    unchanged(0),
    lambda s, op: op(s.floats(3), [None, 3]),
    attributes="shape",
    traits=Trait.FED | Trait.UNIQUE,
    shape=_only_static,
    pull=same_form,
)
define(
    "IteratorGetNext IteratorGetNextSync",
    None,
    _iterated,
    attributes="output_shapes",
    traits=Trait.FED,
)
define(
    """QueueDequeue QueueDequeueMany QueueDequeueUpTo QueueDequeueV2 QueueDequeueManyV2
    QueueDequeueUpToV2""",
    None,
    _queued,
    attributes="timeout_ms",
    traits=Trait.FED,
)
define(
    "Unstage",
    None,
    _staged,
    attributes="capacity memory_limit container shared_name",
    traits=Trait.FED,
)
DECODED = define(
    "DeserializeManySparse DeserializeSparse RaggedTensorFromVariant",
    None,
    _decoded,
    attributes="input_ragged_rank output_ragged_rank",
    traits=Trait.FED,
)
define(
    "ParseExample ParseExampleV2",
    None,
    _parsed,
    attributes="dense_shapes num_sparse",
    traits=Trait.FED,
)


def shape_only(node: Node) -> Signature:
    return Signature(LEADING, {}, ignored=frozenset(range(len(node.inputs))), any_rank=True)


def _shape(node: Node) -> np.ndarray:
    return values.array(dims(node.inputs[node.tensor.value_index]))


def _define_reader(types: str, example: Example, value: Any) -> None:
    define(
        types,
        shape_only,
        example,
        traits=Trait.READS_SHAPE | Trait.READS_VARIABLE | Trait.STATIC,
        value=value,
    )


_define_reader("Shape", lambda s, op: tf.ones(op(s.floats(2, 3))), _shape)
_define_reader("ShapeN", lambda s, op: tf.ones(op([s.floats(2), s.floats(3)])[1]), _shape)
_define_reader(
    "VariableShape",
    lambda s, op: s.floats(3) * tf.ones(op(s.variable(3, resource=True).handle)),
    _shape,
)
_define_reader(
    "Size",
    lambda s, op: tf.reshape(tf.ones([op(s.floats(2, 3))]), [-1, 6]),
    lambda node: values.array([product(dims(node.inputs[0]))], ()),
)
define(
    "Rank",  # which is the same in every batch
    shape_only,
    lambda s, op: tf.ones([s.size, op(s.floats(2, 3))]),
    value=lambda node: values.array([len(dims(node.inputs[0]))], ()),
    traits=Trait.STATIC,
)
_LIKE: Dict[str, Any] = {"traits": Trait.FILLS, "shape": lambda node: dims(node.inputs[0])}
_ONES = define("OnesLike", shape_only, _handed_on, **_LIKE)
_ZEROS = define("ZerosLike", shape_only, _handed_on, **_LIKE)


def constant_in(node: Node) -> Any:
    """Return the number that all entries of `node` are, or None."""
    if is_a(node, _FILL):
        node = behind(node.inputs[1])
    if is_a(node, _ZEROS, _ONES):
        return int(is_a(node, _ONES))
    if not is_a(node, CONSTANT):
        return None
    found = np.unique(tensors.constant(node.op))
    return None if found.size > 1 else found[0] if found.size else 0


def is_zero(node: Node) -> bool:
    return bool(constant_in(node) == 0)


def rank_from(node: Node, setting: int) -> int:
    """Return the rank of an op's output, whose shape is the input `setting`."""
    shape = node.inputs[setting]
    return output_rank(node) if shape.value is None else shape.value.size


def _define_shaped(
    types: str, example: Example, setting: int = 0, spread: Optional[int] = None, **facts: Any
) -> OpRecord:
    """For ops that make a tensor of a given shape, perhaps from an input to `spread`."""

    def axes(node: Node) -> Signature:
        output = tuple(range(rank_from(node, setting)))
        if spread is None:
            return Signature(output, {})
        return Signature(output, {spread: aligned(dims(node.inputs[spread]), output)})

    facts.update(shape=lambda node: values.sizes_in(node.inputs[setting]), sizing=(setting,))
    return define(types, axes, example, **facts)


def _filled(node: Node) -> np.ndarray:
    shape = integers(node.inputs[0])
    if np.prod(shape) > values.MAX_ENTRIES:
        raise UnknownAxes
    return values.array(entries(node.inputs[1]) * int(np.prod(shape)), shape)


def _drawing(s: Sample, op: Any) -> tf.Tensor:
    """A stateless op takes a seed, or a key, a counter and an algorithm, before any bounds."""
    name, key = op.__name__, tf.random.uniform([3], 0, 1000, tf.int64)
    rest = [0, 5] if "Int" in name else [tf.float32]
    if name.endswith("V2"):
        rest = [*tf.split(tf.bitcast(key, tf.uint64), [1, 2]), 1, *rest]
    elif name.startswith("Stateless"):
        rest = [key[:2], *rest]
    return op([s.size, 3], *rest)


_STATEFUL = _define_shaped(
    "RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal",
    _drawing,
    attributes="seed seed2",
)
_STATELESS = _define_shaped(
    """StatelessRandomNormal StatelessRandomUniform StatelessRandomUniformInt
    StatelessTruncatedNormal StatelessRandomNormalV2 StatelessRandomUniformV2
    StatelessRandomUniformIntV2 StatelessTruncatedNormalV2""",
    _drawing,
    traits=Trait.KEYED,
)
RANDOM = _STATEFUL, _STATELESS
define(
    "RngReadAndSkip",  # which gives the state from before the skip
    Signature((None,), {0: (None,)}, ignored=frozenset({1, 2})),
    lambda s, op: tf.random.Generator.from_seed(0).uniform([s.size, 3]),
)
_FILL = _define_shaped(
    "Fill",
    lambda s, op: op([s.size, 3], s.weight()),
    spread=1,
    traits=Trait.FILLS,
    value=_filled,
    **ADDING,
)
_define_shaped(
    "BroadcastTo",
    lambda s, op: (op(s.weight(3), [s.size, 2, 3]), op(s.floats(1, 3), [s.size, 2, 3])),
    setting=1,
    spread=0,
    stands_for=as_one_op,
    traits=Trait.KEEPS_ORDER,
    **ADDING,
)


def _range_size(node: Node) -> List[Optional[Size]]:
    start, limit, step = (entries(setting)[0] for setting in node.inputs)
    return [limit if start == 0 and step == 1 else None]


def _range_value(node: Node) -> np.ndarray:
    span = range(*(integers(setting)[0] for setting in node.inputs))
    if len(span) > values.MAX_ENTRIES:
        raise UnknownAxes
    return values.array(span)


RANGE = define(
    "Range",
    unchanged(),
    lambda s, op: tf.gather(s.floats(6), op(1, 6, 2), axis=1) * tf.to_float(op(0, 3, 1)),
    shape=_range_size,
    value=_range_value,
    sizing=(1,),
)
