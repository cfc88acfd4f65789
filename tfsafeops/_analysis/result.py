"""The one analysis of the examples' losses, and its result."""

from typing import Any, Dict, List, Optional, Sequence

from tfsafeops._analysis import examples
from tfsafeops._analysis.findings import GraphFinding
from tfsafeops._analysis.gradient_paths import GradientPaths
from tfsafeops._analysis.inference import analyse
from tfsafeops._analysis.inlining import copies_for
from tfsafeops._analysis.separation import Separation
from tfsafeops._graph.node import Node
from tfsafeops._ops.effects import is_random
from tfsafeops._tf import tf


class Analysis:
    """All that is known of `ys`, whose axis 0 is the example, and of its gradients by `xs`.

    A caller that owns the data names the `inputs` whose axis 0 is the example. Their other sizes,
    and all else that is fed, are then public. With `copy_calls`, a called function that holds
    weights is copied into its caller, where one pass can reach them.
    """

    def __init__(
        self,
        ys: tf.Tensor,
        xs: Sequence[tf.Tensor] = (),
        inputs: Optional[Sequence[tf.Tensor]] = None,
        copy_calls: bool = True,
    ) -> None:
        self.ys = ys
        self._separation: Optional[Separation] = None
        self._view(xs, inputs, {})
        copies = copies_for(self.paths) if copy_calls else {}
        if copies:
            self._view(xs, inputs, copies)

    def _view(self, xs: Sequence[tf.Tensor], inputs: Any, copies: Dict[Any, Any]) -> None:
        self.graph = analyse(self.ys, copies, inputs)
        self.nodes_of_xs = list(map(self.graph.standing_for, xs))
        self.paths = GradientPaths(self.graph, [n for nodes in self.nodes_of_xs for n in nodes])

    @property
    def has_one_loss(self) -> bool:
        return self.paths.batch == 1

    @property
    def separation(self) -> Separation:
        if self._separation is None:
            self._separation = Separation(self.graph, self.paths.on_path)
        return self._separation

    @property
    def findings(self) -> List[GraphFinding]:
        """Why one row of `ys` may move a clipped sum by more than the bound. The worst is first."""
        return examples.of_one_loss(self.graph) if self.has_one_loss else self.separation.findings

    @property
    def findings_of_privacy(self) -> List[GraphFinding]:
        """The same of one row of the inputs."""
        is_settled = self.findings or self.has_one_loss
        return self.findings if is_settled else examples.of_other_units(self.separation)

    @property
    def random_nodes(self) -> List[Node]:
        return [node for node in self.graph.nodes if is_random(node.op)]
