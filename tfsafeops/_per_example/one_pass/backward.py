"""One backward pass that notes the cotangents wherever the examples meet something shared."""

import functools
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

from tfsafeops._backprop.fused import FUSED_OPS, WeightFactors
from tfsafeops._backprop.gradients import gradients
from tfsafeops._per_example.assertions import assertion, collecting
from tfsafeops._per_example.forms.examples import Examples
from tfsafeops._per_example.graph.layout import Layout
from tfsafeops._per_example.graph.node import (
    Node,
)
from tfsafeops._per_example.one_pass.checks import Checks
from tfsafeops._per_example.one_pass.exits import never_fails
from tfsafeops._per_example.ops.control_flow import (
    ENTER,
)
from tfsafeops._per_example.ops.record import (
    is_a,
)
from tfsafeops._per_example.ops.vouched import FUSED
from tfsafeops._per_example.proof.gradient_paths import GradientPaths
from tfsafeops._per_example.proof.inlining import Copy
from tfsafeops._per_example.proof.picking import own_rows
from tfsafeops._per_example.proof.trace import Shared, State
from tfsafeops._tf import contexts, op_gradients, tf, xla

_ADVICE = 'Pass method="loop", which assumes nothing.'


class Record(NamedTuple):
    context: contexts.Context
    output_gradients: List[Any]
    input_gradients: List[Any]
    factors: Optional[Dict[int, List[WeightFactors]]]


class BackwardPass:
    """Differentiates the loss for `targets`.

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
        self.records: Dict[tf.Operation, Record] = {}
        self.meetings: Dict[tf.Operation, List[Node]] = {}
        self._checks = Checks(self.examples)
        self._checked_late: Dict[tf.Operation, List[Node]] = {}
        # By forward and backward context, unless they are asserted there.
        self._late: Optional[Dict[Any, List[tf.Tensor]]] = None
        is_compiling = xla.is_compiling()
        if conditions is not None or is_compiling:
            self._late = {}

        early, watched, wanted, inside = [], {}, set(targets), []
        for node, state in self.states.items():
            if isinstance(state, Shared) and is_a(node, ENTER):
                watched[node.op] = node
            if not isinstance(state, Layout):
                continue
            meets = any(node.inputs[i] in self.states for i in paths.shared_operands(node))
            if meets:
                self.meetings.setdefault(node.op, []).append(node)
                watched[node.op] = node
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
                    self._checked_late.setdefault(node.op, []).append(node)
                    watched[node.op] = node

        ys = paths.graph.root.tensor
        guesses = [guess for guess in early if guess is not None]
        checks = [guess.asserted(_ADVICE) for guess in guesses if conditions is None]
        if self.examples.doubtful and not any(paths.is_assumed(*pair) for pair in inside):
            # Which rows were picked says nothing of sizes, and XLA must know these.
            sized = [each.holds for each in guesses if not own_rows(each.node, paths.batch)]
            fits = functools.reduce(tf.logical_and, sized, tf.constant(True))
            self.examples.rows = tf.where_v2(fits, count, 1)
        self.examples.unfold_after(checks)
        with tf.control_dependencies(checks):
            ones = tf.ones_like(ys)
        replacements = {
            op: functools.partial(self._differentiate, op_gradients.gradient_function(op), node)
            for op, node in watched.items()
        }
        for op, copy in paths.graph.copies.items():
            replacements[op] = functools.partial(_through_copy, copy)
        with op_gradients.replaced_gradients(replacements):
            found = gradients(ys, [node.tensor for node in targets], ones)
        self.gradients = dict(zip(targets, found))
        late = [
            never_fails(held, forward, backward, contexts.context_of(ys))
            for (forward, backward), held in (self._late or {}).items()
        ]
        if conditions is not None:
            conditions += [*(guess.holds for guess in guesses), *late]
        else:
            for holds in late:  # under XLA, which makes the results NaN
                assertion(holds, f"A loop or a cond did not keep the examples apart. {_ADVICE}")

    def _differentiate(self, stock: Any, node: Node, op: tf.Operation, *given: Any) -> List[Any]:
        cotangents = list(given)
        for late in self._checked_late.get(op, ()):
            index, layout = late.tensor.value_index, self.states[late]
            if cotangents[index] is not None and isinstance(layout, Layout):
                cotangent = tf.convert_to_tensor(cotangents[index])
                guess = self._checks.guess(late, layout, cotangent, meets=op in self.meetings)
                if guess is not None and self._late is not None:
                    place = contexts.context_of(late.tensor), contexts.current_context(op.graph)
                    self._late.setdefault(place, []).append(guess.holds)
                elif guess is not None:
                    with collecting():  # it may be dead or in another frame, so it guards nothing
                        check = guess.asserted(_ADVICE)
                    with tf.control_dependencies([check]):
                        cotangents[index] = tf.identity(cotangent)
        factors = None
        if is_a(node, FUSED):
            found, factors = FUSED_OPS[str(node.override)].backward(op, cotangents)
        else:
            found = stock(op, *cotangents)
        found = op_gradients.as_list(found)
        self.records[op] = Record(contexts.current_context(op.graph), cotangents, found, factors)
        return found


def _through_copy(copy: Copy, call: tf.Operation, *cotangents: Any) -> List[Any]:
    results, given = zip(*(pair for pair in zip(copy.results, cotangents) if pair[1] is not None))
    return gradients(list(results), copy.arguments, list(given))
