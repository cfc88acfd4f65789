"""The loops and conds around the op that is being built, in either version of control flow."""

from typing import ContextManager, NamedTuple

from tfsafeops._tf import contexts, internal, tf
from tfsafeops._tf.tensors import captured_from

_LoopBody = internal("ops.control_flow_v2_func_graphs:WhileBodyFuncGraph")
_Branch = internal("ops.control_flow_v2_func_graphs:CondBranchFuncGraph")
_Defun = internal("framework.function:_FuncGraph")


class ControlScope(NamedTuple):
    """A graph's top level, a loop's body or a cond's branch."""

    graph: tf.Graph
    context: contexts.Context

    @property
    def is_loop(self) -> bool:
        if self.context is None:
            return isinstance(self.graph, _LoopBody)
        return contexts.is_loop(self.context)

    @property
    def is_in_defun(self) -> bool:
        return isinstance(self.graph, _Defun)

    def outside(self) -> "ControlScope":
        if self.context is not None:
            return ControlScope(self.graph, contexts.outer(self.context))
        return _current_place_in(self.graph.outer_graph)

    def outside_conds(self) -> "ControlScope":
        place = self
        while not place.is_loop and (place.context is not None or isinstance(place.graph, _Branch)):
            place = place.outside()
        return place

    def entered(self) -> ContextManager[None]:
        return contexts.inside(self.graph, self.context)

    def carries(self, tensor: tf.Tensor) -> bool:
        """Whether `tensor` is one of this loop's variables."""
        if tensor.graph is not self.graph:
            return False
        if self.context is None:
            return tensor.op.type == "Placeholder" and captured_from(tensor) is None
        sources = {each.op for each in tensor.op.inputs} if tensor.op.type == "Merge" else set()
        return any(enter.op in sources for enter in self.context.loop_enters)


def current_place() -> ControlScope:
    return _current_place_in(tf.get_default_graph())


def _current_place_in(graph: tf.Graph) -> ControlScope:
    return ControlScope(graph, contexts.current_context(graph))
