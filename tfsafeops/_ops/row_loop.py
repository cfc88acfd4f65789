"""The result of a loop whose step `i` reads row `i` and writes row `i`, as `map_fn`'s does."""

from typing import Any, Dict, List

from tfsafeops._forms.form import Dense, Form
from tfsafeops._graph.node import Node
from tfsafeops._graph.shapes import widened
from tfsafeops._graph.signature import by_rows
from tfsafeops._ops.record import ANY, Rule, SharedInput, define
from tfsafeops._ops.sample import Sample
from tfsafeops._tf import tf


class RowLoop(Node):
    """Stands for `stack` where its rows are the examples, with the loop's body closed.

    Its inputs are the tensors that the steps read a row of, and then those that they read whole.
    """

    def __init__(self, stack: Node, result: Node, rows: List[Node], whole: List[Node]) -> None:
        super().__init__(stack.tensor, stack.body)
        self.stack, self.result = stack, result  # the loop's result is the array that is stacked
        self.kind, self.inputs = ROW_LOOP.types[0], [*rows, *whole]
        self.signature = by_rows(*range(len(rows)), shared=range(len(rows), len(self.inputs)))
        self.dims, self.reads_feeds = stack.dims, stack.reads_feeds
        self.holds_batch_data = stack.holds_batch_data
        self.frame: Any = None
        self.entries: Dict[Node, List[Node]] = {}  # what stands for a whole input in the body
        self.tells_position = False

    def __str__(self) -> str:
        return str(self.result)


def _of_steps(shared_input: SharedInput) -> Form:
    """Each step's ordinary gradient is that of its row."""
    assert shared_input.factors is not None
    steps = shared_input.factors[shared_input.position][0].right
    return Dense(shared_input.examples.summed(widened(steps), shared_input.unfolding, []))


def _has_steps(node: Node, index: int) -> bool:
    assert isinstance(node, RowLoop)
    operand = node.inputs[index]
    is_beside = node.result.body is node.body and operand.tensor.dtype != tf.variant
    return is_beside and operand in node.entries and None not in operand.static_shape


def _mapping(s: Sample, op: Any) -> tf.Tensor:
    kernel = s.weight(3, 2)

    def of_row(row: tf.Tensor) -> tf.Tensor:
        return tf.sin((row - tf.reduce_mean(row, 0)) @ kernel)[::-1]

    s.use_control_flow(None)
    return tf.map_fn(of_row, s.floats(2, 3))


ROW_LOOP = define(
    "<row-loop>", lambda node: node.signature, _mapping, rules={ANY: Rule(_of_steps, _has_steps)}
)
