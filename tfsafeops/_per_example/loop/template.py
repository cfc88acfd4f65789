"""A backward pass that is built beside its forward pass, and copied into the example loop.

`tf.gradients` attaches each backward v1 loop to its forward loop, so it cannot be called in
another loop. The template itself never runs.
"""

from typing import Any, Callable, List, Sequence

from tfsafeops._backprop.sums import safe_sums
from tfsafeops._graph.copying import copy_into_loop
from tfsafeops._graph.loop_values import SavedLoopValues
from tfsafeops._graph.walk import inputs_first
from tfsafeops._ops.control_flow import ENTER, V1_CONTROL_FLOW
from tfsafeops._ops.record import Trait, type_has
from tfsafeops._tf import contexts, loops, tf
from tfsafeops.errors import UnsupportedGraphError

Backward = Callable[[tf.Tensor, List[tf.Tensor], tf.Tensor], List[Any]]  # like `gradients`


class Template:
    """The gradients of `ys` for `xs`, given a cotangent that is not known yet."""

    def __init__(self, ys: tf.Tensor, xs: Sequence[tf.Tensor], backward: Backward) -> None:
        graph = ys.graph
        # Outside any cond, so that counters and arrays can be added to the loops before it.
        self._frame = contexts.loop_of(ys)
        with contexts.inside(graph, self._frame), tf.name_scope("template"):
            self._cotangent = tf.placeholder_with_default(tf.zeros_like(ys), ys.shape)
            self._start, known = loops.serial(self._cotangent.op), len(graph.get_operations())
            self._gradients = self._differentiate(ys, xs, backward)
            self.saved = SavedLoopValues(graph.get_operations()[known:], self._start, self._frame)
        self._ops = self._backward_ops()
        self.saved.track_gradient_arrays(self._ops)

    def copy(self, cotangent: tf.Tensor) -> List[Any]:
        """Return the gradients for `cotangent`, which is a tensor of the v1 loop being built."""
        copies = copy_into_loop(
            self._ops,
            self._results(),
            {self._cotangent.name: cotangent},
            self.saved.reads,
            self._frame,
        )
        if any(op.type in V1_CONTROL_FLOW for op in self._ops):
            message = "per-example gradients through v1 loops and conds have no gradient"
            copies = [tf.raw_ops.PreventGradient(input=one, message=message) for one in copies]
        remaining = iter(copies)
        return tf.nest.map_structure(
            lambda tensor: None if tensor is None else next(remaining),
            self._gradients,
            expand_composites=True,
        )

    def _differentiate(
        self, ys: tf.Tensor, xs: Sequence[tf.Tensor], backward: Backward
    ) -> List[Any]:
        try:
            with safe_sums(ys.graph, everywhere=True):
                return backward(ys, list(xs), self._cotangent)
        except ValueError as error:
            if not loops.crosses_an_outer_loop(error):
                raise
            raise UnsupportedGraphError(
                f"'{ys.name}' is computed in a loop, and depends on xs through another v1 loop "
                "that ran before it. TensorFlow has no gradient for that. Stack the losses, and "
                "ask for their per-example gradients after the loop."
            ) from error

    def _results(self) -> List[tf.Tensor]:
        parts = tf.nest.flatten(self._gradients, expand_composites=True)
        return [tensor for tensor in parts if tensor is not None]

    def _backward_ops(self) -> List[tf.Operation]:
        """Return the ops that each example runs, inputs first."""
        reads = self.saved.reads

        def sources(op: tf.Operation) -> List[tf.Operation]:
            return backward([*(tensor.op for tensor in op.inputs), *op.control_inputs])

        def backward(ops: List[tf.Operation]) -> List[tf.Operation]:
            return [reads.get(op, op) for op in ops if self._is_backward(op)]

        return inputs_first(backward([tensor.op for tensor in self._results()]), sources)

    def _is_backward(self, op: tf.Operation) -> bool:
        if loops.serial(op) <= self._start:
            return False
        # A gradient function may create variables and placeholders.
        if type_has(op.type, Trait.UNIQUE) or op in self.saved.arrays:
            return False
        loop = contexts.loop_of(op)
        if loop is self._frame:
            return op.type not in ENTER.types
        return loop is not None and loops.serial(loop.pivot.op) > self._start
