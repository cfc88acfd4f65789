"""Building ops again on other inputs: one op, a piece of a graph, or a piece inside a v1 loop."""

from typing import Dict, List, Mapping, Optional, Sequence, Tuple

from tfsafeops._graph.walk import is_back_edge
from tfsafeops._tf import autodiff, callers, contexts, loops, tf

_GROUP_PREFIX = b"loc:@"

OpMap = Mapping[tf.Operation, tf.Operation]


def copy_op(
    op: tf.Operation,
    inputs: Sequence[tf.Tensor],
    name: Optional[str] = None,
    attrs: Optional[Mapping[str, tf.AttrValue]] = None,
    **types: tf.DType,
) -> tf.Operation:
    """Build `op` in the default graph, on its device and with its gradient, for inputs of any size.

    `attrs` replaces attributes. If `types` retypes the op, all its outputs take that type.
    """
    kept = {k: v for k, v in op.node_def.attr.items() if k not in ("_class", "_output_shapes")}
    kept.update(attrs or {})
    dtypes = [output.dtype for output in op.outputs]
    for attribute, dtype in types.items():
        kept[attribute] = tf.AttrValue(type=dtype.as_datatype_enum)
        dtypes = [dtype] * len(dtypes)
    with tf.device(op.device):
        copy = tf.get_default_graph().create_op(
            op.type, list(inputs), dtypes, name=name, attrs=kept
        )
    callers.note_original(copy, op)
    return copy


class Copier:
    """Copies ops, inputs first, so that each reads the copies before it. No size may change.

    `values` says what stands for a tensor, by its name. Any other input is read where it is.
    """

    def __init__(self, values: Mapping[str, tf.Tensor]) -> None:
        self.values = dict(values)
        self._copies: Dict[tf.Operation, tf.Operation] = {}

    def tensor(self, original: tf.Tensor) -> tf.Tensor:
        return self.values.get(original.name, original)

    def copy(self, op: tf.Operation) -> tf.Operation:
        with tf.control_dependencies([self._copies.get(each, each) for each in op.control_inputs]):
            return self._note(op, copy_op(op, [self.tensor(each) for each in op.inputs]))

    def _note(self, op: tf.Operation, copy: tf.Operation) -> tf.Operation:
        self._copies[op] = copy
        for original, output in zip(op.outputs, copy.outputs):
            output.set_shape(original.shape)
            self.values.setdefault(original.name, output)
        return copy


def copy_into_loop(
    ops: Sequence[tf.Operation],
    results: Sequence[tf.Tensor],
    given: Mapping[str, tf.Tensor],
    substitutes: OpMap,
    frame: contexts.Context,
) -> List[tf.Tensor]:
    """Copy `ops`, with any v1 loops that they form, into the v1 loop that is being built.

    Returns the copies of `results`. `substitutes` maps ops to the members of `ops` that replace
    them. An input that is neither copied nor `given` is captured from `frame`, where it is.
    """
    graph = tf.get_default_graph()
    loop = contexts.current_context(graph)
    with tf.name_scope("backward"), contexts.inside(graph, loops.Verbatim(loop)), loops.only_on(""):
        copier = _LoopCopier(given, loop, substitutes, frame)
        for op in ops:
            copier.copy(op)
        for merge, index, tensor in copier.cycles:
            contexts.replace_input(merge, index, copier.tensor(tensor))
        return [copier.tensor(result) for result in results]


class _LoopCopier(Copier):
    def __init__(
        self,
        values: Mapping[str, tf.Tensor],
        loop: contexts.Context,
        substitutes: OpMap,
        frame: contexts.Context,
    ) -> None:
        super().__init__(values)
        self.cycles: List[Tuple[tf.Operation, int, tf.Tensor]] = []
        self._loop, self._substitutes, self._frame = loop, substitutes, frame
        self._graph = tf.get_default_graph()
        self._frame_prefix = f"{self._graph.get_name_scope()}/".encode()
        self._groups: Dict[bytes, bytes] = {}
        # Depending on this keeps an op from running after the loop's last iteration.
        self._pivot = loop.GetControlPivot().op

    def copy(self, op: tf.Operation) -> tf.Operation:
        inputs = [self.tensor(op.inputs[0] if is_back_edge(t.op) else t) for t in op.inputs]
        awaited = [self._control(source) for source in op.control_inputs]
        attrs, changed = op.node_def.attr, {}
        if "frame_name" in attrs:
            changed["frame_name"] = tf.AttrValue(s=self._frame_prefix + attrs["frame_name"].s)
        copy = copy_op(op, inputs, op.name.rpartition("/template/")[2], changed)
        loops.add_control_inputs(copy, awaited if inputs or awaited else [self._pivot])
        if "_class" in attrs:
            autodiff.place(
                copy, op.device, [self._groups.get(g, g) for g in attrs["_class"].list.s]
            )
        self._groups[_GROUP_PREFIX + op.name.encode()] = _GROUP_PREFIX + copy.name.encode()
        self.cycles += [(copy, at, t) for at, t in enumerate(op.inputs) if is_back_edge(t.op)]
        return self._note(op, copy)

    def tensor(self, original: tf.Tensor) -> tf.Tensor:
        tensor = self._substitutes.get(original.op, original.op).outputs[original.value_index]
        if tensor.name not in self.values:
            is_reference = tensor.dtype != tensor.dtype.base_dtype
            identity = tf.raw_ops.RefIdentity if is_reference else tf.raw_ops.Identity
            # The loop makes an op with nothing but captured inputs wait for the pivot.
            with contexts.inside(self._graph, self._loop), tf.device(tensor.device):
                self.values[tensor.name] = identity(input=tensor, name="captured")
        return self.values[tensor.name]

    def _control(self, original: tf.Operation) -> tf.Operation:
        op = self._substitutes.get(original, original)
        if op not in self._copies:
            # Only a tensor can enter a loop. This one is dead whenever the op is.
            with contexts.inside(self._graph, self._frame), tf.control_dependencies([op]):
                token = tf.constant(0.0, name="token")
            self._copies[op] = self.tensor(token).op
        return self._copies[op]
