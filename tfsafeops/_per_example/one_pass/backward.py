"""One backward pass that notes the cotangents wherever the examples meet something shared."""

import collections
import functools
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

from tfsafeops._analysis.gradient_paths import GradientPaths
from tfsafeops._analysis.inlining import Copy
from tfsafeops._analysis.trace import Shared, State
from tfsafeops._backprop.fused import FUSED_OPS, WeightFactors
from tfsafeops._backprop.gradients import gradients
from tfsafeops._backprop.recomputation import keeping_values
from tfsafeops._forms.examples import Examples
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Body, Node
from tfsafeops._ops.control_flow import ENTER
from tfsafeops._ops.record import is_a, record_of
from tfsafeops._ops.row_loop import RowLoop
from tfsafeops._ops.vouched import FUSED
from tfsafeops._per_example.assertions import assertion, collecting
from tfsafeops._per_example.one_pass.checks import Checks
from tfsafeops._per_example.one_pass.exits import never_fails
from tfsafeops._per_example.one_pass.handover import Handover
from tfsafeops._per_example.one_pass.steps import StepGradients
from tfsafeops._tf import contexts, op_gradients, opened, tf, xla
from tfsafeops._tf.gradient_hooks import replaced_gradients

_ADVICE = 'Pass method="loop", which assumes nothing.'


Site = Tuple[tf.Operation, Optional[Body]]
# Runs at the end of a body's backward function. What it returns runs after the op that calls that.
Collect = Callable[[Body, Handover], Callable[[], None]]


def site_of(node: Node) -> Site:
    return node.op, node.body


class NotedGradient(NamedTuple):
    """What one op's gradient function was given, and what it returned."""

    context: contexts.Context
    inputs: List[tf.Tensor]
    output_gradients: List[Any]
    input_gradients: List[Any]
    factors: Optional[Dict[int, List[WeightFactors]]]


class BackwardPass:
    """Differentiates the loss for `targets`, when it is `run`.

    What the proof guessed is asserted first. Given a list of `conditions`, it goes there instead,
    and where it does not hold the results are void.
    """

    def __init__(
        self,
        paths: GradientPaths,
        targets: Sequence[Node],
        count: Any,
        conditions: Optional[List[tf.Tensor]],
    ) -> None:
        self.states: Dict[Node, State] = paths.leading_to(targets)
        self.examples = Examples(paths.batch, count)
        self.noted: Dict[Site, NotedGradient] = {}
        self.sharing_ops: Dict[Site, List[Node]] = {}
        self._graph, self._targets, self._conditions = paths.graph, targets, conditions
        self._checks, self.steps = Checks(self.examples), StepGradients()
        self._entries: Dict[Site, Tuple[Node, List[Node]]] = {}  # of weights, into a `RowLoop`
        self._own_gradients: Dict[Site, Callable[..., Any]] = {}
        self._opened: Set[Body] = set()
        self._checked_late: Dict[Site, List[Node]] = {}
        self._watched: Dict[Optional[Body], Dict[tf.Operation, Optional[Node]]]
        self._watched = collections.defaultdict(dict)
        # By body, forward context and backward context, unless they are asserted there.
        self._late: Optional[Dict[Optional[Body], Dict[Any, List[tf.Tensor]]]] = None
        is_compiling = xla.is_compiling()
        if conditions is not None or is_compiling:
            self._late = collections.defaultdict(dict)

        early, wanted, inside = [], set(targets), []
        for node, state in self.states.items():
            if isinstance(state, Shared) and is_a(node, ENTER):
                self._watch(node)
            elif isinstance(state, Shared):
                self._open(node)
            if not isinstance(state, Layout):
                continue
            own_gradient = None if node.override else record_of(node).one_pass.gradient(node)
            if own_gradient is not None:
                self._own_gradients[site_of(node)] = own_gradient
                self._watch(node)
            meets = any(node.inputs[i] in self.states for i in paths.shared_operands(node))
            if meets:
                self.sharing_ops.setdefault(site_of(node), []).append(node)
                self._watch(node)
            if meets and isinstance(node, RowLoop):
                self._watch_steps(node, paths.shared_operands(node))
            if meets or node in wanted or paths.is_assumed(node, state):
                is_outside = paths.graph.is_top_level(node)
                # An assertion of sizes that comes first is sure to fail before the form does.
                is_first = is_outside and conditions is None and node.tensor.shape.ndims is not None
                # XLA cannot pass a size into a v1 branch, so a misfit there fails to compile.
                around = contexts.lineage(contexts.context_of(node.tensor))
                is_fixed = is_compiling and any(map(contexts.is_cond, around))
                if not (is_first or is_fixed or self._checks.fits_always(node, state)):
                    self.examples.doubtful.add(node)
                if is_outside:
                    early.append(self._checks.guess(node, state, node.tensor, meets=meets))
                else:
                    inside.append((node, state))
                    self._checked_late.setdefault(site_of(node), []).append(node)
                    self._watch(node)

        self._guesses = guesses = [guess for guess in early if guess is not None]
        checks = [guess.asserted(_ADVICE) for guess in guesses if conditions is None]
        if self.examples.doubtful and not any(paths.is_assumed(*pair) for pair in inside):
            # Which rows were picked says nothing of sizes, and XLA must know these.
            sized = [condition for each in guesses for condition in each.of_sizes]
            fits = functools.reduce(tf.logical_and, sized, tf.constant(True))
            self.examples.rows = tf.where_v2(fits, count, 1)
        self.examples.unfold_after(checks)
        with tf.control_dependencies(checks):
            self._ones = tf.ones_like(paths.graph.root.tensor)

    def run(self, collect: Collect) -> Dict[Node, Any]:
        """Return the ordinary gradients. That of a weight is void, unless it is None."""
        ys, replacements = self._graph.root.tensor, self._replacements(None, collect)
        for op, copy in self._graph.copies.items():
            replacements[op] = functools.partial(_through_copy, copy)
        with replaced_gradients(replacements), keeping_values():
            found = gradients(ys, [node.tensor for node in self._targets], self._ones)
        late = [
            never_fails(held, forward, backward, contexts.context_of(ys))
            for (forward, backward), held in (self._late or {}).get(None, {}).items()
        ]
        if self._conditions is not None:
            self._conditions += [*(guess.holds for guess in self._guesses), *late]
        else:
            for holds in late:  # under XLA, which makes the results NaN
                assertion(holds, f"A loop or a cond did not keep the examples apart. {_ADVICE}")
        return dict(zip(self._targets, found))

    def _watch(self, node: Node) -> None:
        self._watched[node.body][node.op] = node
        self._open(node)

    def _open(self, node: Node) -> None:
        self._opened.update(node.bodies)
        for body in node.bodies:
            self._watched[body.outer].setdefault(body.op, None)

    def _watch_steps(self, node: RowLoop, indices: List[int]) -> None:
        for entry in (each for index in indices for each in node.entries[node.inputs[index]]):
            op = entry.op if is_a(entry, ENTER) else node.result.op
            self._entries.setdefault((op, node.body), (node, []))[1].append(entry)
            self._watched[node.body].setdefault(op, None)

    def _replacements(self, body: Optional[Body], collect: Collect) -> Dict[tf.Operation, Any]:
        found = {}
        for op, node in self._watched[body].items():
            inner = self._graph.bodies.get((op, body), [])
            stock = self._own_gradients.get((op, body)) or op_gradients.gradient_function(op)
            if (op, body) in self._entries:
                rows, entries = self._entries[op, body]
                if inner:
                    stock = functools.partial(self.steps.through_v2_loop, rows, entries)
                else:
                    stock = functools.partial(self.steps.through_v1_entry, entries[0], stock)
            elif self._opened.intersection(inner):
                stock = functools.partial(self._through_bodies, inner, collect)
            found[op] = functools.partial(self._differentiate, stock, node, body)
        return found

    def _through_bodies(
        self, bodies: List[Body], collect: Collect, op: tf.Operation, *cotangents: Any
    ) -> List[Any]:
        """Differentiate a call, a v2 loop or a v2 cond, and bring out what was noted inside."""
        outer, afterwards, conditions = bodies[0].outer, [], []

        def inside(graph: tf.Graph, differentiate: Callable[[], List[Any]]) -> Any:
            (body,) = (each for each in bodies if each.graph is graph)
            with replaced_gradients(self._replacements(body, collect)):
                found = differentiate()
            handover = Handover(body, self.examples.count)
            afterwards.append(collect(body, handover))
            held = [t for each in (self._late or {}).get(body, {}).values() for t in each]
            if held:
                conditions.append(handover.always(functools.reduce(tf.logical_and, held)))
            return found, handover.extras

        def state_of(tensor: tf.Tensor, body: Optional[Body]) -> Optional[State]:
            node = self._graph.find(tensor, body)
            return None if node is None else self.states.get(node)

        states = [state_of(argument, bodies[0]) for argument in bodies[0].graph.inputs]
        results = [state_of(output, outer) for output in op.outputs]
        found = opened.gradients(
            op,
            bodies[0].functions,
            [
                each if state or not bodies[0].is_call else None
                for each, state in zip(cotangents, results)
            ],
            inside,
            unused={at for at, pair in enumerate(zip(states, results)) if pair == (None, None)},
            zeros={at for at, state in enumerate(states) if isinstance(state, Shared)},
        )
        for finish in afterwards:
            finish()
        for holds in conditions:
            self._note(holds(), op.outputs[0], outer)
        return found

    def _note(self, holds: tf.Tensor, forward: tf.Tensor, body: Optional[Body]) -> None:
        assert self._late is not None
        place = contexts.context_of(forward), contexts.current_context(forward.graph)
        self._late[body].setdefault(place, []).append(holds)

    def _differentiate(
        self, stock: Any, node: Optional[Node], body: Optional[Body], op: tf.Operation, *given: Any
    ) -> List[Any]:
        cotangents, site = list(given), (op, body)
        for late in self._checked_late.get(site, ()):
            index, layout = late.tensor.value_index, self.states[late]
            if cotangents[index] is not None and isinstance(layout, Layout):
                cotangent = tf.convert_to_tensor(cotangents[index])
                guess = self._checks.guess(late, layout, cotangent, meets=site in self.sharing_ops)
                if guess is not None and self._late is not None:
                    self._note(guess.holds, late.tensor, body)
                elif guess is not None:
                    with collecting():  # it may be dead or in another frame, so it guards nothing
                        check = guess.asserted(_ADVICE)
                    with tf.control_dependencies([check]):
                        cotangents[index] = tf.identity(cotangent)
        factors = None
        if node is not None and is_a(node, FUSED):
            found, factors = FUSED_OPS[str(node.override)].backward(op, cotangents)
        else:
            found = stock(op, *cotangents)
        found = op_gradients.as_list(found)
        context = contexts.current_context(op.graph)
        self.noted[site] = NotedGradient(context, list(op.inputs), cotangents, found, factors)
        return found


def _through_copy(copy: Copy, call: tf.Operation, *cotangents: Any) -> List[Any]:
    results, given = zip(*(pair for pair in zip(copy.results, cotangents) if pair[1] is not None))
    return gradients(list(results), copy.arguments, list(given))
