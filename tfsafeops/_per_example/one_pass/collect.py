"""From the cotangents of one backward pass to the form of each target's gradients."""

import collections
import contextlib
from typing import Any, Callable, ContextManager, Dict, List, Optional, Sequence

from tfsafeops._analysis.gradient_paths import GradientPaths
from tfsafeops._analysis.trace import Shared
from tfsafeops._backprop.dead.single_ops import DeadEntries
from tfsafeops._backprop.fused import WeightFactors
from tfsafeops._backprop.sums import safe_sums
from tfsafeops._forms.form import Form, Scaled
from tfsafeops._forms.routes import Routes
from tfsafeops._forms.sums import merge
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Body, Node, shaped_like
from tfsafeops._graph.shapes import widened
from tfsafeops._ops.control_flow import ENTER, SWITCH
from tfsafeops._ops.record import Output, SharedInput, is_a, record_of
from tfsafeops._ops.row_loop import RowLoop
from tfsafeops._per_example.one_pass import rules
from tfsafeops._per_example.one_pass.backward import BackwardPass, site_of
from tfsafeops._per_example.one_pass.exits import BranchExit, LoopExit
from tfsafeops._per_example.one_pass.handover import Handover
from tfsafeops._tf import contexts, opened, tf


def forms_of(
    paths: GradientPaths, targets: Sequence[Node], count: Any, conditions: Optional[List[tf.Tensor]]
) -> Dict[Node, Optional[Form]]:
    """Return the form of each of `targets`, or None where TensorFlow gives no gradient."""
    backward = BackwardPass(paths, targets, count, conditions)
    collector = _Collector(paths, backward, targets)
    gradients = backward.run(collector.in_body)
    with safe_sums(tf.get_default_graph()):
        collector.collect(None)
        return {target: collector.form_of(target, gradients[target]) for target in targets}


class _Collector:
    def __init__(
        self, paths: GradientPaths, backward: BackwardPass, targets: Sequence[Node]
    ) -> None:
        self._paths, self._backward, self._examples = paths, backward, backward.examples
        self._graph = tf.get_default_graph()
        self._terms: Dict[Node, List[Form]] = collections.defaultdict(list)
        self._forms: Dict[Node, Form] = {}
        self._routes = Routes()
        self._backward_loops: Dict[contexts.Context, contexts.Context] = {}
        self._nodes: Dict[Optional[Body], List[Node]] = collections.defaultdict(list)
        for node in reversed(list(backward.states)):
            self._nodes[node.body].append(node)
        # Only selections among weights count, so that no example's entries depend on another's.
        read = (v for node in backward.states if not self._is_common(node) for v in node.inputs)
        ends = [each.tensor for each in dict.fromkeys(read) if self._is_common(each)]
        self._dead = DeadEntries(ends, [each.tensor for each in targets])

    def _is_common(self, node: Node) -> bool:
        state = self._backward.states.get(node)
        return isinstance(state, Shared) and self._paths.graph.is_top_level(node)

    def collect(self, body: Optional[Body]) -> None:
        """Find the forms of the shared tensors of `body`, whose backward pass is complete."""
        backward = self._backward
        if body is None:
            for (op, inner), noted in backward.noted.items():
                if inner is None:
                    self._backward_loops[self._loop_of(contexts.context_of(op))] = noted.context
        for site, outputs in backward.sharing_ops.items():
            if site[1] is body and site in backward.noted:
                with self._beside(outputs[0]):
                    self._split(outputs)
        self._pass_all_on(body)

    def in_body(self, body: Body, handover: Handover) -> Callable[[], None]:
        self.collect(body)
        return self._handed_over(body, handover)

    def _pass_all_on(self, body: Optional[Body]) -> None:
        for node in self._nodes[body]:
            if node in self._terms:
                with self._beside(node):
                    self._pass_on(node)

    def _handed_over(self, body: Body, handover: Handover) -> Callable[[], None]:
        arguments = [self._paths.graph.find(each, body) for each in body.graph.inputs]
        leaving = {
            node: handover.form(node.inputs[0], self._forms.pop(node))
            for node in arguments
            if node is not None and node in self._forms
        }

        def arrive() -> None:
            for node, form in leaving.items():
                self._terms[node.inputs[0]].append(form())
                self._routes.extend(node, node.inputs[0])

        return arrive

    def form_of(self, target: Node, gradient: Any) -> Optional[Form]:
        state = self._backward.states.get(target)
        if gradient is None:
            return None
        if target in self._forms:
            return self._forms[target]
        gradient = shaped_like(target, widened(tf.convert_to_tensor(gradient)))
        if isinstance(state, Layout):
            unfolding = self._examples.unfolding(target, state)
            return rules.of_own_entries(target, gradient, unfolding, self._examples)
        return Scaled(tf.zeros([self._examples.count], gradient.dtype), tf.zeros_like(gradient))

    def _split(self, nodes: List[Node]) -> None:
        """Add the terms that an op gives to its shared inputs. The examples read `nodes` of it."""
        node = nodes[0]
        noted, outputs = self._backward.noted[site_of(node)], {}
        for each in nodes:
            index, layout = each.tensor.value_index, self._backward.states[each]
            assert isinstance(layout, Layout)
            cotangent = noted.output_gradients[index]
            cotangent = tf.zeros_like(each.tensor) if cotangent is None else cotangent
            outputs[index] = Output(
                each,
                shaped_like(each, tf.convert_to_tensor(cotangent)),
                self._examples.unfolding(each, layout),
            )
        inputs = noted.inputs if node.is_its_op else [each.tensor for each in node.inputs]
        for index in sorted({index for each in nodes for index in self._shared_inputs(each)}):
            rule = record_of(node).rule(index)
            assert rule is not None
            factors = noted.factors
            is_reached = not node.is_its_op or noted.input_gradients[index] is not None
            if isinstance(node, RowLoop):
                steps = self._backward.steps.taken(node.entries[node.inputs[index]])
                factors = {index: [WeightFactors(None, each) for each in steps]}
                is_reached = bool(steps)
            if is_reached:
                shared_input = SharedInput(node, index, outputs, self._examples, factors, inputs)
                self._terms[node.inputs[index]].append(rule.form(shared_input))
                self._routes.add_use(node.inputs[index])

    def _pass_on(self, node: Node) -> None:
        form = self._forms[node] = self._routes.bounded(node, merge(self._terms.pop(node)))
        operands = [node.inputs[index] for index in self._shared_inputs(node)]
        if any(each.body and each.body.op is node.op for each in operands):
            return self._through_function(node, form, operands)
        for index in self._shared_inputs(node):
            if node.inputs[index].body is not node.body:
                continue  # it is handed over
            if not is_a(node, ENTER, SWITCH):
                clean = self._dead.cleaner(node.op, index) if self._is_common(node) else None
                pulled = rules.cleaned(rules.pull(node, index, form), clean)
            elif self._paths.graph.is_top_level(node):
                pulled = form  # the caller is in this loop or branch too
            elif is_a(node, SWITCH):
                pulled = BranchExit(node, self._examples.count).leave(form)
            elif site_of(node) in self._backward.noted:
                loop = self._backward.noted[site_of(node)].context
                pulled = LoopExit(node, self._examples.count, loop).leave(form)
            else:
                continue
            self._terms[node.inputs[index]].append(pulled)
            self._routes.extend(node, node.inputs[index])

    def _through_function(self, node: Node, form: Form, results: List[Node]) -> None:
        """Pass on the form of weights that a cond or a call gives out, in one more backward op."""
        bodies, arrivals = self._paths.graph.bodies[site_of(node)], []

        def inside(graph: tf.Graph, _: Any) -> Any:
            (body,) = (each for each in bodies if each.graph is graph)
            for result in (each for each in results if each.body is body):
                self._terms[result].append(form)
                self._routes.extend(node, result)
            self._pass_all_on(body)
            handover = Handover(body, self._examples.count)
            arrivals.append(self._handed_over(body, handover))
            return [], handover.extras

        opened.gradients(node.op, bodies[0].functions, [None] * len(node.op.outputs), inside)
        for arrive in arrivals:
            arrive()

    def _shared_inputs(self, node: Node) -> List[int]:
        states = self._backward.states
        indices = self._paths.shared_operands(node)
        return [index for index in indices if isinstance(states.get(node.inputs[index]), Shared)]

    def _beside(self, node: Node) -> ContextManager[Any]:
        """Enter the context in which `node`'s cotangent lives."""
        loop = self._loop_of(contexts.context_of(node.tensor))
        if node.body or self._paths.graph.is_top_level(node) or loop not in self._backward_loops:
            return contextlib.ExitStack()
        context = self._backward_loops[loop]
        if context is contexts.current_context(self._graph):
            return contextlib.ExitStack()
        return contexts.inside(self._graph, context)

    @staticmethod
    def _loop_of(context: contexts.Context) -> contexts.Context:
        return next(filter(contexts.is_loop, contexts.lineage(context)), None)
