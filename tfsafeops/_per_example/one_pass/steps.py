"""The gradient that each step of a loop over the examples gives to what all steps read."""

from typing import Any, Callable, Dict, List, Sequence

from tfsafeops._forms.form import total
from tfsafeops._graph.node import Node
from tfsafeops._graph.shapes import as_dense
from tfsafeops._per_example.one_pass.exits import LoopExit
from tfsafeops._per_example.one_pass.handover import Handover
from tfsafeops._tf import contexts, opened, tf


class StepGradients:
    """Stacks the steps' gradients of `entries`: the weights as a loop's body has them."""

    def __init__(self) -> None:
        self._stacks: Dict[Node, Callable[[], tf.Tensor]] = {}

    def taken(self, entries: Sequence[Node]) -> List[tf.Tensor]:
        """Return their sum, first step first. It covers all the loop's results, so comes once."""
        found = [self._stacks.pop(entry)() for entry in entries if entry in self._stacks]
        return [tf.reverse(total(found)[0], [0])] if found else []

    def through_v2_loop(
        self, rows: Node, entries: List[Node], op: tf.Operation, *cotangents: Any
    ) -> List[Any]:
        body, count = entries[0].bodies[0], tf.shape(rows.tensor)[0]
        arguments = {id(tensor): index for index, tensor in enumerate(body.graph.inputs)}
        places = {arguments[id(entry.tensor)]: entry for entry in entries}

        def inside(_: tf.Graph, differentiate: Callable[[], List[Any]]) -> Any:
            found, handover = differentiate(), Handover(body, 1, count)
            for index, entry in places.items():
                if found[index] is not None:
                    self._stacks[entry] = handover.steps(_as_a_term(entry, found[index]))
            return found, handover.extras

        return opened.gradients(op, body.functions, cotangents, inside, zeros=places)

    def through_v1_entry(self, entry: Node, stock: Any, op: tf.Operation, gradient: Any) -> Any:
        loop = contexts.current_context(op.graph)

        def stack() -> tf.Tensor:  # the backward loop has to be finished first
            with contexts.inside(op.graph, loop):
                return LoopExit(entry, 1, loop).stacked(_as_a_term(entry, gradient))

        self._stacks[entry] = stack
        return stock(op, gradient)


def _as_a_term(entry: Node, gradient: Any) -> tf.Tensor:
    return tf.reshape(as_dense(gradient), [1, 1, *entry.inputs[0].static_shape])
