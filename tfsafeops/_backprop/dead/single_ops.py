"""Dead entries for a caller that differentiates ops one at a time, outside any backward pass."""

from typing import Any, Callable, List, Mapping, Optional, Sequence

from tfsafeops._backprop.dead import exact, masks, rules
from tfsafeops._backprop.dead.flow import Flow
from tfsafeops._backprop.dead.hazards import Hazards
from tfsafeops._backprop.dead.liveness import Liveness
from tfsafeops._backprop.dead.ranges import Ranges
from tfsafeops._tf import op_gradients, tensors, tf


class DeadEntries:
    """What the selections between `xs` and `ys` leave out, if all entries of `ys` are live."""

    def __init__(self, ys: Sequence[tf.Tensor], xs: Sequence[tf.Tensor]) -> None:
        self._hazards = Hazards(Flow(ys, xs), {})
        wanted = [source.outputs[0] for source in self._hazards.guarded]
        self._liveness = Liveness(self._hazards, wanted, {}, [])

    def cleaner(self, op: tf.Operation, index: int) -> Optional[Callable[[tf.Tensor], tf.Tensor]]:
        """Return what takes NaN out of the dead entries of an input's gradient, or of a stack."""
        source = self._hazards.flow.top.find(op)
        if source is None or source not in self._hazards.guarded or index not in source.inputs:
            return None
        live = masks.fitted(self._liveness.of_input(source, index), op.inputs[index])
        if live is None:
            return None
        return lambda found: tf.where_v2(live | tf.is_finite(found), found, tf.zeros_like(found))


def input_gradient(op: tf.Operation, index: int, cotangents: Mapping[int, tf.Tensor]) -> Any:
    """Do as `op_gradients.input_gradient` does, for an op that is differentiated on its own."""
    if op.type in rules.WRONG_AT_ZERO:
        leaves = [out for each in tensors.ancestors(op.inputs[index]) for out in _leaves(each)]
        flow = Flow(op.outputs, leaves)
        source = flow.results[0].source
        for replacement in exact.replacements([source], Ranges()).values():
            gradient = tf.cast(cotangents[0], op.outputs[0].dtype.base_dtype)
            return replacement(op, op_gradients.gradient_function(op), gradient)[index]
    return op_gradients.input_gradient(op, index, cotangents)


def _leaves(op: tf.Operation) -> List[tf.Tensor]:
    return [] if op.inputs or op.type == "Const" else list(op.outputs)
