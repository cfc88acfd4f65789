"""Copy ops, with any v1 loops that they form, into the v1 loop that is being built."""

from typing import Dict, List, Mapping, Sequence, Tuple

from tfsafeops._graph.walk import is_back_edge
from tfsafeops._tf import autodiff, contexts, loops, tf

_GROUP_PREFIX = b"loc:@"

OpMap = Mapping[tf.Operation, tf.Operation]


def copy_into_loop(
    ops: Sequence[tf.Operation],
    results: Sequence[tf.Tensor],
    given: OpMap,
    substitutes: OpMap,
    frame: contexts.Context,
) -> List[tf.Tensor]:
    """Copy `ops`, which are listed inputs first, and return the copies of `results`.

    `given` maps ops to what stands for them in the loop, and `substitutes` to the members of `ops`
    that replace them. Any other input is captured from `frame`, where the originals are.
    """
    graph = tf.get_default_graph()
    loop = contexts.current_context(graph)
    verbatim = loops.Verbatim(loop)
    with tf.name_scope("backward"), contexts.inside(graph, verbatim), loops.only_on(""):
        copier = _Copier(loop, given, substitutes, frame)
        for op in ops:
            copier.copy(op)
        copier.close_cycles()
        return [copier.tensor(result) for result in results]


class _Copier:
    def __init__(
        self, loop: contexts.Context, given: OpMap, substitutes: OpMap, frame: contexts.Context
    ) -> None:
        self._graph = tf.get_default_graph()
        self._frame_prefix = f"{self._graph.get_name_scope()}/".encode()
        self._loop, self._substitutes, self._frame = loop, substitutes, frame
        self._copies: Dict[tf.Operation, tf.Operation] = dict(given)
        self._groups: Dict[bytes, bytes] = {}
        self._captured: Dict[str, tf.Tensor] = {}
        self._cycles: List[Tuple[tf.Operation, int, tf.Tensor]] = []
        # Depending on this keeps an op from running after the loop's last iteration.
        self._pivot = self._loop.GetControlPivot().op

    def copy(self, op: tf.Operation) -> None:
        back_edges = {index: t for index, t in enumerate(op.inputs) if is_back_edge(t.op)}
        inputs = [self.tensor(op.inputs[0] if is_back_edge(t.op) else t) for t in op.inputs]
        awaited = [self._control(source) for source in op.control_inputs]
        attrs = dict(op.node_def.attr)
        groups = attrs.pop("_class").list.s if "_class" in attrs else []
        if "frame_name" in attrs:
            attrs["frame_name"] = tf.AttrValue(s=self._frame_prefix + attrs["frame_name"].s)
        dtypes = [output.dtype for output in op.outputs]
        name = op.name.rpartition("/template/")[2]
        copy = self._graph.create_op(op.type, inputs, dtypes, name=name, attrs=attrs)
        loops.add_control_inputs(copy, awaited if inputs or awaited else [self._pivot])
        if op.device or groups:
            autodiff.place(copy, op.device, [self._groups.get(group, group) for group in groups])
        for output, original in zip(copy.outputs, op.outputs):
            output.set_shape(original.shape)
        self._copies[op] = copy
        self._groups[_GROUP_PREFIX + op.name.encode()] = _GROUP_PREFIX + copy.name.encode()
        self._cycles += [(copy, index, tensor) for index, tensor in back_edges.items()]

    def close_cycles(self) -> None:
        for merge, index, tensor in self._cycles:
            contexts.replace_input(merge, index, self.tensor(tensor))

    def tensor(self, original: tf.Tensor) -> tf.Tensor:
        """Return what stands for `original` in the loop."""
        copy = self._copies.get(self._substitutes.get(original.op, original.op))
        return self._capture(original) if copy is None else copy.outputs[original.value_index]

    def _control(self, original: tf.Operation) -> tf.Operation:
        op = self._substitutes.get(original, original)
        if op in self._copies:
            return self._copies[op]
        name = f"^{op.name}"
        if name not in self._captured:
            # Only a tensor can enter a loop. This one is dead whenever the op is.
            with contexts.inside(self._graph, self._frame), tf.control_dependencies([op]):
                token = tf.constant(0.0, name="token")
            self._captured[name] = self._capture(token)
        return self._captured[name].op

    def _capture(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.name not in self._captured:
            is_reference = tensor.dtype != tensor.dtype.base_dtype
            identity = tf.raw_ops.RefIdentity if is_reference else tf.raw_ops.Identity
            # The loop makes an op with nothing but captured inputs wait for the pivot.
            with contexts.inside(self._graph, self._loop), tf.device(tensor.device):
                self._captured[tensor.name] = identity(input=tensor, name="captured")
        return self._captured[tensor.name]
