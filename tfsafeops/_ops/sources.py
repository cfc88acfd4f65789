"""Ops that bring values into the graph, make them, read shapes, or hand a tensor on."""

from typing import Any, List, Optional

import numpy as np

from tfsafeops._forms.form import Form
from tfsafeops._graph.node import Node, dims, entries, integers, output_rank
from tfsafeops._graph.signature import LEADING, Signature, UnknownAxes, aligned, unchanged
from tfsafeops._graph.size import Size, product
from tfsafeops._ops import values
from tfsafeops._ops.broadcast_gradients import as_one_op
from tfsafeops._ops.broadcasts import ADDING
from tfsafeops._ops.declarations import declare_separable
from tfsafeops._ops.patterns import Simpler
from tfsafeops._ops.record import Trait, behind, define, family, is_a, rank_changed_by
from tfsafeops._ops.sample import Sample, of_floats
from tfsafeops._tf import op_gradients, tensors, tf


def same_form(node: Node, index: int, form: Form) -> Form:
    return form


def _reading(s: Sample, op: Any) -> tf.Tensor:
    if op.__name__ in ("Identity", "Snapshot"):
        return op(s.floats(2, 3))
    variable = s.variable(3, resource=op.__name__ in ("ReadVariableOp", "VarHandleOp"))
    return s.floats(3) * (op(variable.op.outputs[0]) if op.__name__ == "RefIdentity" else variable)


def _one_of_several(tensor: tf.Tensor) -> Simpler:
    is_plain = op_gradients.gradient_override(tensor.op) is None
    return ("Identity", [tensor.op.inputs[tensor.value_index]]) if is_plain else None


_IDENTICAL = Trait.IDENTITY | Trait.KEEPS_ORDER | Trait.LINEAR
_SAME: Any = {"value": values.operand, "shape": values.like(0), "ranks": rank_changed_by(0)}
define_identity = family(unchanged(0), _IDENTICAL | Trait.COPIES, keeps_zero=all, **_SAME)

IDENTITY = define_identity(
    "Identity ReadVariableOp RefIdentity Snapshot", _reading, Trait.READS_VARIABLE, pull=same_form
)
define_identity("EnsureShape", lambda s, op: op(s.floats(3), [None, 3]), pull=same_form)
define_identity("DeepCopy GuaranteeConst", of_floats(2, 3))
define_identity("PreventGradient", lambda s, op: op(tf.to_float(s.ids(3, 2))), attributes="message")
define_identity("Print", of_floats(3, data=[0], first_n=0), attributes="message first_n summarize")
define("StopGradient", unchanged(0), of_floats(2, 3), _IDENTICAL, keeps_zero=all, **_SAME)
define("IdentityN", None, lambda s, op: op([s.floats(2), s.floats(3)]), stands_for=_one_of_several)

VARIABLE = define(
    "Variable VariableV2 VarHandleOp",
    None,
    _reading,
    Trait.UNIQUE,
    attributes="container shared_name debug_name allowed_devices",
)
CONSTANT = define(
    "Const",
    None,
    lambda s, op: s.floats(3) * [1.0, 2.0, 3.0] + tf.ones([s.size, 3]),
    Trait.STATIC,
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
    queue = make(component_types=[tf.float32], shapes=[[]])
    with tf.control_dependencies([put(handle=queue, components=[0.5])]):
        return s.floats(3) * tf.reshape(op(queue, n=1, component_types=[tf.float32])[0], [])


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


_fed = family(None, Trait.FED)
_fed(
    "Placeholder PlaceholderV2",
    lambda s, op: s.floats(3) * tf.to_float(s.flag()),
    Trait.UNIQUE,
    stands_for=lambda tensor: ("VarHandleOp", []) if tensor.dtype == tf.resource else None,
)
_fed("IteratorGetNext IteratorGetNextSync", _iterated)
_fed(
    """QueueDequeue QueueDequeueMany QueueDequeueUpTo QueueDequeueV2 QueueDequeueManyV2
    QueueDequeueUpToV2""",
    _queued,
    attributes="timeout_ms",
)
_fed("Unstage", _staged, attributes="capacity memory_limit container shared_name")
_fed("ParseExample ParseExampleV2", _parsed)
DECODED = _fed("DeserializeManySparse DeserializeSparse RaggedTensorFromVariant", _decoded)
define(
    "PlaceholderWithDefault",
    unchanged(0),
    lambda s, op: op(s.floats(3), [None, 3]),
    Trait.FED | Trait.UNIQUE,
    shape=lambda node: [None] * output_rank(node),  # what is fed need not have the default's sizes
    pull=same_form,
)


def shape_only(node: Node) -> Signature:
    return Signature(LEADING, {}, ignored=frozenset(range(len(node.inputs))), any_rank=True)


_measuring = family(
    shape_only,
    Trait.READS_SHAPE | Trait.READS_VARIABLE | Trait.STATIC,
    value=lambda node: values.array(dims(node.inputs[node.tensor.value_index])),
)
_measuring("Shape", lambda s, op: tf.ones(op(s.floats(2, 3))))
_measuring("ShapeN", lambda s, op: tf.ones(op([s.floats(2), s.floats(3)])[1]))
_measuring(
    "VariableShape", lambda s, op: s.floats(3) * tf.ones(op(s.variable(3, resource=True).handle))
)
_measuring(
    "Size",
    lambda s, op: tf.reshape(tf.ones([op(s.floats(2, 3))]), [-1, 6]),
    value=lambda node: values.array([product(dims(node.inputs[0]))], ()),
)
define(
    "Rank",  # which is the same in every batch
    shape_only,
    lambda s, op: tf.ones([s.size, op(s.floats(2, 3))]),
    Trait.STATIC,
    value=lambda node: values.array([len(dims(node.inputs[0]))], ()),
)
_LIKE = define("OnesLike ZerosLike", shape_only, of_floats(2, 3), Trait.FILLS, shape=values.like(0))


def constant_in(node: Node) -> Any:
    """Return the number that all entries of `node` are, or None."""
    if node.kind == "Fill":
        node = behind(node.inputs[1])
    if is_a(node, _LIKE):
        return int(node.kind == "OnesLike")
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


def _spread(node: Node, operand: int, shape: int) -> Signature:
    output = tuple(range(rank_from(node, shape)))
    return Signature(output, {operand: aligned(dims(node.inputs[operand]), output)})


def _filled(node: Node) -> np.ndarray:
    shape = integers(node.inputs[0])
    if np.prod(shape) > values.MAX_ENTRIES:
        raise UnknownAxes
    return values.array(entries(node.inputs[1]) * int(np.prod(shape)), shape)


def _drawing(s: Sample, op: Any) -> tf.Tensor:
    words = tf.random.uniform([3], 0, 1000, tf.int64)
    if op.__name__.endswith("V2"):
        key, counter = tf.split(tf.bitcast(words, tf.uint64), [1, 2])
        return op([s.size, 3], key, counter, 1, minval=0, maxval=5, dtype=tf.float32)
    seed = words[:2] if op.__name__.startswith("Stateless") else 0
    return op([s.size, 3], seed=seed, minval=0, maxval=5, dtype=tf.float32)


_random = family(
    lambda node: Signature(tuple(range(rank_from(node, 0))), {}), **values.shaped_by(0)
)
RANDOM = (
    _random(
        "RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal",
        _drawing,
        attributes="seed seed2",
    ),
    _random(
        """StatelessRandomNormal StatelessRandomUniform StatelessRandomUniformInt
        StatelessTruncatedNormal StatelessRandomNormalV2 StatelessRandomUniformV2
        StatelessRandomUniformIntV2 StatelessTruncatedNormalV2""",
        _drawing,
        Trait.KEYED,
    ),
)
define(
    "RngReadAndSkip",  # which gives the state from before the skip
    Signature((None,), {0: (None,)}, ignored=frozenset({1, 2})),
    lambda s, op: tf.random.Generator.from_seed(0).uniform([s.size, 3]),
)
define(
    "Fill",
    lambda node: _spread(node, operand=1, shape=0),
    lambda s, op: op([s.size, 3], s.weight()),
    Trait.FILLS,
    value=_filled,
    **values.shaped_by(0),
    **ADDING,
)
define(
    "BroadcastTo",
    lambda node: _spread(node, operand=0, shape=1),
    lambda s, op: (op(s.weight(3), [s.size, 2, 3]), op(s.floats(1, 3), [s.size, 2, 3])),
    Trait.KEEPS_ORDER,
    stands_for=as_one_op,
    **values.shaped_by(1),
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
