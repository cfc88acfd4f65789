"""The ops that a sentence of the proof names, and the user's lines that built them."""

import collections
import re
from typing import Dict, List, Sequence

from tfsafeops._graph.node import Node
from tfsafeops._tf import callers

_NAME = re.compile(r"'[^']+' \(\w+\)(?: inside '[^']+')?")  # as `Node` writes it


class Mentions:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._by_name: Dict[str, List[Node]] = collections.defaultdict(list)

    def nodes(self, text: str) -> List[Node]:
        """Return those that `text` names, in its order. An input counts only if it is alone."""
        for node in () if self._by_name else self._nodes:
            self._by_name[str(node)].append(node)
        named = [node for name in _NAME.findall(text) for node in self._by_name[name]]
        return [node for node in named if node.inputs] or named

    def lines(self, text: str) -> List[str]:
        found = (callers.users_line(node.op) for node in self.nodes(text))
        return list(dict.fromkeys(filter(None, found)))

    def located(self, text: str) -> str:
        """Add the lines to the first clause of `text`, which says what is wrong."""
        lines, (fact, *rest) = self.lines(text), re.split(r"(; |\. |\.$)", text, maxsplit=1)
        return f"{fact} (at {' and '.join(lines)}){''.join(rest)}" if lines else text
