"""The one analysis of the examples' losses, and its result."""

from typing import Any, Dict, List, Optional, Sequence

from tfsafeops._analysis import examples, findings
from tfsafeops._analysis.findings import GraphFinding
from tfsafeops._analysis.gradient_paths import GradientPaths
from tfsafeops._analysis.inference import analyse
from tfsafeops._analysis.inlining import Copy, copies_for
from tfsafeops._analysis.separation import Separation
from tfsafeops._graph.layout import Layout
from tfsafeops._ops.effects import is_random
from tfsafeops._tf import tf


class Analysis:
    """All that is known of `ys`, whose axis 0 is the example, and of its gradients by `xs`.

    A caller that owns the data names the `inputs` whose axis 0 is the example. Their other sizes,
    and all else that is fed, are then public. A called function that one pass cannot serve from
    outside is copied into its caller. Unless those `copies` are given, finding any takes one more
    view.
    """

    def __init__(
        self,
        ys: tf.Tensor,
        xs: Sequence[tf.Tensor] = (),
        inputs: Optional[Sequence[tf.Tensor]] = None,
        copies: Optional[Dict[tf.Operation, Copy]] = None,
    ) -> None:
        self.ys = ys
        self._separation: Optional[Separation] = None
        self._view(xs, inputs, copies or {})
        found = copies_for(self.paths) if copies is None else None
        if found:
            self._view(xs, inputs, found)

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
        if self.findings or self.has_one_loss:
            return self.findings
        return [*examples.of_other_units(self.separation), *self._public_randomness()]

    def _public_randomness(self) -> List[GraphFinding]:
        """Whoever knows an op's seed knows what it draws for each position in the batch."""
        secret = self.graph.computed_from([node for node in self.graph.nodes if node.is_key])
        remedy = "Leave its seed to the private step, or feed such values with the examples."
        return [
            findings.position(node)._replace(remedy=remedy)
            for node, state in self.separation.states.items()
            if isinstance(state, Layout) and node not in secret
            if is_random(node.op.type) and not node.op.op_def.is_stateful
        ]
