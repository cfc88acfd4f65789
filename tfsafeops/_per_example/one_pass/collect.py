"""From the cotangents of one backward pass to the form of each target's gradients."""

import collections
import contextlib
from typing import Any, ContextManager, Dict, List, Optional, Sequence

from tfsafeops._backprop.sums import safe_sums
from tfsafeops._per_example.forms.form import Form, Scaled
from tfsafeops._per_example.forms.shapes import widened
from tfsafeops._per_example.forms.sums import merge
from tfsafeops._per_example.one_pass.backward import BackwardPass
from tfsafeops._per_example.one_pass.exits import BranchExit, LoopExit
from tfsafeops._per_example.proof.gradient_paths import GradientPaths
from tfsafeops._per_example.proof.graph import Node
from tfsafeops._per_example.proof.layout import Layout
from tfsafeops._per_example.proof.shards import SHARDED_GATHER
from tfsafeops._per_example.proof.trace import Shared
from tfsafeops._per_example.rules import meetings, parameters
from tfsafeops._per_example.rules.broadcasts import shaped_like
from tfsafeops._tf import contexts, tf


def forms_of(
    paths: GradientPaths, targets: Sequence[Node], count: Any
) -> Dict[Node, Optional[Form]]:
    """Return the form of each of `targets`, or None where TensorFlow gives no gradient."""
    backward = BackwardPass(paths, targets, count)
    with safe_sums(tf.get_default_graph()):
        collector = _Collector(paths, backward)
        return {target: collector.form_of(target) for target in targets}


class _Collector:
    def __init__(self, paths: GradientPaths, backward: BackwardPass) -> None:
        self._paths, self._backward, self._examples = paths, backward, backward.examples
        self._graph = tf.get_default_graph()
        self._terms: Dict[Node, List[Form]] = collections.defaultdict(list)
        self._forms: Dict[Node, Form] = {}
        self._backward_loops = {
            self._loop_of(contexts.context_of(op)): record.context
            for op, record in backward.records.items()
        }
        for node in {node.op: node for node in backward.meetings}.values():
            if node.op in backward.records:
                with self._beside(node):
                    self._split(node)
        for node in reversed(list(backward.states)):
            if node in self._terms:
                with self._beside(node):
                    self._pass_on(node)

    def form_of(self, target: Node) -> Optional[Form]:
        gradient, state = self._backward.gradients[target], self._backward.states.get(target)
        if gradient is None:
            return None
        if target in self._forms:
            return self._forms[target]
        gradient = shaped_like(target, widened(tf.convert_to_tensor(gradient)))
        if isinstance(state, Layout):
            unfolding = self._examples.unfolding(target, state)
            return meetings.of_own_entries(target, gradient, unfolding, self._examples)
        return Scaled(tf.zeros([self._examples.count], gradient.dtype), tf.zeros_like(gradient))

    def _split(self, node: Node) -> None:
        """Add the terms that a meeting gives to its shared inputs."""
        record, layout = self._backward.records[node.op], self._backward.states[node]
        assert isinstance(layout, Layout)
        unfolding = self._examples.unfolding(node, layout)
        for index in self._shared_inputs(node):
            operand = node.inputs[index]
            if node.kind != SHARDED_GATHER and record.input_gradients[index] is None:
                continue
            if record.factors is not None:
                factors = record.factors[index]
                form = meetings.of_fused_op(operand, factors, unfolding, self._examples)
            else:
                cotangent = tf.convert_to_tensor(record.output_gradients[node.tensor.value_index])
                meeting = meetings.Meeting(
                    node, index, shaped_like(node, cotangent), unfolding, self._examples
                )
                form = meetings.RULES[node.kind](meeting)
            self._terms[operand].append(form)

    def _pass_on(self, node: Node) -> None:
        form = self._forms[node] = merge(self._terms.pop(node))
        for index in self._shared_inputs(node):
            if node.kind not in parameters.CONTROL_FLOW:
                pulled = parameters.pull(node, index, form)
            elif self._paths.graph.is_top_level(node):
                pulled = form  # the caller is in this loop or branch too
            elif node.kind == "Switch":
                pulled = BranchExit(node, self._examples.count).leave(form)
            elif node.op in self._backward.records:
                loop = self._backward.records[node.op].context
                pulled = LoopExit(node, self._examples.count, loop).leave(form)
            else:
                continue
            self._terms[node.inputs[index]].append(pulled)

    def _shared_inputs(self, node: Node) -> List[int]:
        states = self._backward.states
        indices = self._paths.shared_operands(node)
        return [index for index in indices if isinstance(states.get(node.inputs[index]), Shared)]

    def _beside(self, node: Node) -> ContextManager[Any]:
        """Enter the context in which `node`'s cotangent lives."""
        loop = self._loop_of(contexts.context_of(node.tensor))
        if self._paths.graph.is_top_level(node) or loop not in self._backward_loops:
            return contextlib.nullcontext()
        context = self._backward_loops[loop]
        if context is contexts.current_context(self._graph):
            return contextlib.nullcontext()
        return contexts.inside(self._graph, context)

    @staticmethod
    def _loop_of(context: contexts.Context) -> contexts.Context:
        return next(filter(contexts.is_loop, contexts.lineage(context)), None)
