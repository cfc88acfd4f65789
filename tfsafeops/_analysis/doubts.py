"""The ways in which a gradient may depend on the batch, though not on other examples' values."""

from typing import Callable, Dict, List

from tfsafeops._graph.node import Node


class Doubts:
    """Each is a sentence with its way out. A warning has the first of each kind."""

    def __init__(self, located: Callable[[str], str]) -> None:
        self._located = located
        self._by_kind: Dict[str, str] = {}
        self.every: List[str] = []
        self.of_the_batch: List[str] = []  # those that a batch of one example would not share

    def sentences(self) -> List[str]:
        return list(map(self._located, self._by_kind.values()))

    def _note(self, kind: str, sentence: str) -> None:
        self._by_kind.setdefault(kind, sentence)
        self.every.append(sentence)

    def of_batch_size(self, reader: Node) -> None:
        fact = f"{reader} depends on the size of the batch"
        self.of_the_batch.append(fact)
        self._note(
            "size", f"{fact}. Pass losses that do not, and divide the clipped sum by a constant."
        )

    def of_position(self, node: Node) -> None:
        fact = f"{node} depends on an example's position in the batch"
        self.of_the_batch.append(fact)
        self._note(
            "position",
            f"{fact}. Feed such values with the examples, or draw them anew in each run.",
        )

    def of_padding(self, reader: Node, source: Node) -> None:
        if source.tensor.shape.ndims is None:
            unknown = f"{reader} may depend on a size of {source}, whose rank is unknown."
            self._note("rank", f"{unknown} Give it a shape.")
            return
        self._note(
            "padding",
            f"{reader} may depend on the padded length, which comes from {source}. Multiply by "
            "tf.sequence_mask(lengths) before you sum over steps, or give all batches one static "
            "length.",
        )

    def of_unproved(self, reason: str) -> None:
        self._note("unproved", f"{reason}.")

    def of_unchecked(self, node: Node) -> None:
        self._note(
            "unchecked",
            f"Whether {node} keeps to each example's own rows cannot be checked inside a loop, a "
            "branch or a function. Move it out, or give its input a static shape and use "
            "batch_dims.",
        )

    def of_input(self, reader: Node, source: Node) -> None:
        self._note(
            "input",
            f"{reader} lets every example read all of {source}, which may come from the batch. If "
            "it does not, say so with tso.declare_separable.",
        )
