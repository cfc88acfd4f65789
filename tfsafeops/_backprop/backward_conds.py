"""Turning the gradients of conds in v1 loops into conds, so that they have a gradient too.

TensorFlow builds them from bare Switch and Merge ops, which it would take for a loop's own, and
with no record of which ops are dead in which iterations. That follows from the edges.
"""

from typing import Collection, Dict, List, Optional, Sequence, Tuple

from tfsafeops._graph.walk import inputs_first, is_back_edge, push_of
from tfsafeops._tf import contexts, op_gradients, rewiring, tf
from tfsafeops._tf.contexts import Context
from tfsafeops.errors import UnsupportedGraphError

_ENTERS = ("Enter", "RefEnter")
_LEFT_ALONE = ("Exit", "RefExit", "ControlTrigger")


class Branches:
    """The branches of the conds that `ys` depends on. Those in `loops` are all made real."""

    def __init__(self, ys: Sequence[tf.Tensor], loops: Collection[Context]) -> None:
        ops = inputs_first([y.op for y in ys], _sources)
        self._branches: Dict[Tuple[str, int], Context] = {
            _key(*contexts.cond_branch(context)): context
            for context in set(map(contexts.context_of, ops))
            if contexts.is_cond(context)
        }
        self._bare: Dict[tf.Operation, Context] = {}  # each bare Switch, and where it runs
        for op in ops:
            context = contexts.context_of(op)
            if op.type in _ENTERS and context is not None:
                if contexts.innermost_loop(contexts.outer(context)) in loops:
                    self._enter(op, context)
            elif contexts.innermost_loop(context) in loops and not _is_in_place(op, context):
                self._place(op, context)
        for op in ops:
            if _is_loop_switch(op) and contexts.context_of(op) in loops:
                _read_once(op.outputs[1])

    def branch(self, around: Context, predicate: tf.Tensor, outcome: int) -> Context:
        key = _key(predicate, outcome)
        if key not in self._branches:
            self._branches[key] = rewiring.new_branch(around, predicate, outcome)
        return self._branches[key]

    def _place(self, op: tf.Operation, context: Context) -> None:
        places = [self._where(tensor) for tensor in op.inputs]
        if op.type in ("Merge", "RefMerge"):
            place = _around_both(op, places)
        else:
            awaited = [self._bare.get(each) or _after(each) for each in op.control_inputs]
            place = _innermost([context, *places, *awaited])
        if op.type in ("Switch", "RefSwitch"):
            self._bare[op] = place
            return
        for index, own in enumerate(places):
            self._route(op, index, own if op.type.endswith("Merge") else place)
        if place is not context:
            rewiring.move_op(op, place)

    def _enter(self, op: tf.Operation, loop: Context) -> None:
        if op is rewiring.counter_entry(loop):
            place = _innermost([contexts.outer(loop), self._where(op.inputs[0])])
            if place is not contexts.outer(loop):
                rewiring.move_loop(loop, place)
        self._route(op, 0, contexts.outer(loop))

    def _where(self, tensor: tf.Tensor) -> Context:
        """Return the branch or the loop in which `tensor` is alive."""
        switch = tensor.op
        if switch not in self._bare:
            return contexts.context_of(tensor)
        return self.branch(self._bare[switch], switch.inputs[1], tensor.value_index)

    def _route(self, op: tf.Operation, index: int, place: Context) -> None:
        """Let an input enter by a Switch of the branch, whose gradient is zero where not taken."""
        tensor = given = op.inputs[index]
        while tensor.op in self._bare:
            tensor = tensor.op.inputs[0]
        carries = tensor.dtype.base_dtype.is_floating or tensor.dtype.is_complex
        if tensor is not given or (carries and contexts.context_of(tensor) is not place):
            contexts.replace_input(op, index, rewiring.read_in(place, tensor))


def _sources(op: tf.Operation) -> List[tf.Operation]:
    found = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    loop = contexts.context_of(op)
    is_entry = op.type in _ENTERS and contexts.is_loop(loop)
    return [*found, rewiring.counter_entry(loop)] if is_entry else found


def _is_in_place(op: tf.Operation, context: Context) -> bool:
    """Whether `op` is part of the machinery of a loop or of a real cond."""
    if op.type in ("Switch", "RefSwitch"):
        if contexts.is_cond(context) and op.inputs[1] is contexts.cond_branch(context)[0]:
            return True
        # A pop is also guarded by a cond around its whole loop, which nothing in the loop merges.
        push = push_of(op.inputs[0])
        is_idle = push is not None and contexts.is_loop(contexts.context_of(push))
        return is_idle or _is_loop_switch(op)
    # A branch's push may be meant to run when the branch does not.
    is_settled = contexts.is_cond(context) and (op is context.pivot.op or op.type == "StackPushV2")
    closes_loop = is_back_edge(op) or any(is_back_edge(tensor.op) for tensor in op.inputs)
    return is_settled or closes_loop or op.type in _LEFT_ALONE


def _is_loop_switch(op: tf.Operation) -> bool:
    return op.type in ("Switch", "RefSwitch") and op.inputs[1].op.type == "LoopCond"


def _read_once(variable: tf.Tensor) -> None:
    """Of the gradients of a loop variable's readers, TensorFlow would keep only the last."""
    readers = variable.consumers()  # one for each edge
    if len(readers) > 1 and op_gradients.can_carry(variable):
        loop = contexts.context_of(variable)
        with contexts.inside(variable.graph, loop), tf.device(variable.device):
            rewiring.redirect(readers, variable, tf.identity(variable))


def _around_both(merge: tf.Operation, places: List[Context]) -> Context:
    keys = [_key(*contexts.cond_branch(place)) for place in places if contexts.is_cond(place)]
    if len(places) != 2 or not keys or keys != [(keys[0][0], 0), (keys[0][0], 1)]:
        raise UnsupportedGraphError(
            f"'{merge.name}' does not join the two branches of one cond, so the loop that it is "
            "in has no second derivative. Build the loop after tf.enable_control_flow_v2()."
        )
    return contexts.outer(places[0])


def _after(op: tf.Operation) -> Optional[Context]:
    return contexts.context_of(op.outputs[0] if op.outputs else op)


def _innermost(places: List[Context]) -> Context:
    return max(places, key=lambda place: len(contexts.lineage(place)))


def _key(predicate: tf.Tensor, outcome: int) -> Tuple[str, int]:
    return predicate.name, outcome
