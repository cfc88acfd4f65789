"""One backward pass, in which the few ops that need it get a guarded gradient."""

import collections
import contextlib
import functools
from typing import Any, Container, Dict, Iterator, List, Optional, Sequence, Set

from tfsafeops._backprop.dead import exact, guards, liveness, rules
from tfsafeops._backprop.dead.flow import Flow, FlowOp, FlowScope, FlowValue
from tfsafeops._backprop.dead.hazards import Cause, Hazards, Reach, is_branch_switch
from tfsafeops._backprop.dead.liveness import Liveness
from tfsafeops._backprop.dead.numerics import NumericsCheck
from tfsafeops._backprop.dead.rules import Selects
from tfsafeops._graph.copying import copy_op
from tfsafeops._graph.solver import reachable
from tfsafeops._graph.walk import inputs_first
from tfsafeops._tf import autodiff, bodies, gathers, gradient_hooks, recomputed, tf
from tfsafeops._tf.op_gradients import GradientFunction, as_list
from tfsafeops._tf.tensors import differentiated_in, is_symbolic

SCOPE = "dead_entries"  # in the names of the ops of a guarded gradient


class GuardedPass(gradient_hooks.Supervisor):
    """The pass from `ys` to `xs`. The zeros of `seeds`, one for each of `ys`, make entries dead."""

    def __init__(
        self, ys: Any, xs: Any, seeds: Any = None, stops: Any = None, check_numerics: bool = False
    ) -> None:
        results = list(filter(is_symbolic, differentiated_in(ys)))
        stopped = filter(is_symbolic, differentiated_in(stops))
        flow = self._flow = Flow(results, differentiated_in(xs), stopped)
        seeds = as_list(seeds) if len(as_list(seeds)) == len(results) else ()
        seeded = {
            value: seed
            for value, seed in zip(flow.results, seeds)
            if _is_mask(seed) and flow.results.count(value) == 1
        }
        beyond = {value: {Cause.OPS: Reach.POSITION} for value in seeded}
        signed: List[FlowValue] = []
        outer = gradient_hooks.current()
        if isinstance(outer, GuardedPass):
            signed = outer._hand_down(flow, beyond)
        hazards = Hazards(flow, beyond)
        self._hazards: Hazards = hazards
        self._exact = exact.replacements(hazards.moving, hazards.ranges)
        self._liveness: Liveness = Liveness(hazards, guards.wanted_masks(hazards), seeded, signed)
        self._guards = guards.Guards(hazards, self._liveness)
        self._check = NumericsCheck(hazards) if check_numerics else None
        self._busy = self._ops_with_work()
        self._scopes: List[List[FlowScope]] = [[flow.top]]
        self._inside: Optional[FlowOp] = None
        self._by_chance: Container[FlowValue] = ()  # the signs of their gradients mean nothing
        self._by_type: Dict[str, List[FlowOp]] = collections.defaultdict(list)
        for source in flow.top.sources.values():
            self._by_type[source.op.type].append(source)

    def _hand_down(self, inner: Flow, beyond: Dict[FlowValue, Any]) -> List[FlowValue]:
        """Tell a pass that stands in for one op's gradient what selects after that op.

        Return the values at its ends whose gradients hold masks.
        """
        call = self._inside
        if call is None:
            return []
        beyond.update(dict.fromkeys(inner.results, self._hazards.reaches_after(call)))
        signed: List[FlowValue] = []
        if any(map(self._is_signed, call.arguments.values())):
            signed += [v for source in inner.sources for v in source.outputs if v.is_target]
        used = [each for each in call.outputs if each in self._hazards.used]
        return (
            signed + inner.results if call.arguments and all(map(self._is_signed, used)) else signed
        )

    def _ops_with_work(self) -> Set[FlowOp]:
        flow, hazards, signed = self._flow, self._hazards, self._liveness.signed
        found = {*hazards.guarded, *hazards.flooded, *self._exact}
        readers = (r for each in hazards.guarded for r, _ in each.outputs[0].readers)
        found.update(each for each in readers if each.rule.selects is Selects.BY_CONDITION)
        found.update(hazards.moving if self._check else ())
        found.update(value.source for value in signed)
        found.update(reader for value in signed for reader, _ in value.readers)
        found.update(filter(self._has_signs, flow.owners))
        found.update(each for each in hazards.moving if gathers.has_wrong_gradient(each.op))
        # A function's stored backward pass may be stock's, which recomputes with other masks.
        calls = (each.scope.call for each in flow.sources if recomputed.result_count(each.op))
        found.update(filter(None, calls))
        return set(reachable(found, lambda source: filter(None, [source.scope.call])))

    @contextlib.contextmanager
    def running(self, on_tape: bool = False) -> Iterator[None]:
        """TensorFlow's own pass goes here."""
        owners = [
            each for call, each in self._flow.owners.items() if on_tape and call in self._busy
        ]
        self._by_chance = self._liveness.before_custom_gradients() if on_tape else {}
        with gradient_hooks.supervised_by(self), gradient_hooks.calls_on_tape(filter(None, owners)):
            yield

    def checked(self, gradients: List[Any]) -> List[Any]:
        return gradients if self._check is None else self._check.checked(gradients)

    def differentiate(self, op: tf.Operation, stock: GradientFunction, *cotangents: Any) -> Any:
        source = self._find(op)
        if source not in self._busy:
            with self._within(None, []):
                return stock(op, *cotangents)
        with tf.name_scope(SCOPE):
            return self._differentiate(
                [source], op, stock, list(cotangents), may_defer=self._check is None
            )

    def on_tape(
        self, op_type: str, inputs: Any, outputs: Any, stock: GradientFunction, *cotangents: Any
    ) -> Any:
        twins = self._candidates(op_type, inputs, outputs)
        if not any(each in self._busy for each in twins):
            with self._within(None, []):
                return stock(None, *cotangents)
        if len(twins) > 1 and all(each is None for each in inputs):
            return self._unknown_op(twins, as_list(stock(None, *cotangents)))
        twins.sort(key=lambda each: each not in self._hazards.guarded)
        with tf.name_scope(SCOPE):
            return self._differentiate(twins, twins[0].op, stock, list(cotangents), may_defer=False)

    def of_v1_function(self, op: tf.Operation) -> Optional[GradientFunction]:
        source = self._find(op)
        if source is None or source not in self._busy or not source.arguments:
            return None
        return functools.partial(_by_copy, source.scope.bodies[source][0])

    def _candidates(self, op_type: str, inputs: Any, outputs: Any) -> List[FlowOp]:
        """Return the ops that a tape's entry may stand for."""
        ops = [each.op for each in outputs if is_symbolic(each)][:1]
        kept = [each for each in inputs if is_symbolic(each)][:1]
        if not ops and not kept:  # then its gradient reads none of them, and needs no guard
            return list(self._by_type[op_type]) if self._liveness.signed else []
        ops = ops or [op for op in kept[0].consumers() if _matches(op, op_type, inputs)]
        return list(filter(None, map(self._flow.top.find, dict.fromkeys(ops))))

    def _find(self, op: tf.Operation) -> Optional[FlowOp]:
        return next(filter(None, (scope.find(op) for scope in self._scopes[-1])), None)

    def _unknown_op(self, candidates: List[FlowOp], found: List[Any]) -> List[Any]:
        """A tape does not say which op this is. None of its zeros may pass for dead."""
        if liveness.carries(candidates[0]):
            return found
        signed = self._liveness.signed
        places = {at for each in candidates for at, v in each.inputs.items() if v in signed}
        return [
            liveness.with_signs(each, None) if at in places and each is not None else each
            for at, each in enumerate(found)
        ]

    @contextlib.contextmanager
    def _within(self, source: Optional[FlowOp], scopes: List[FlowScope]) -> Iterator[None]:
        before, self._inside = self._inside, source
        self._scopes.append(scopes)
        try:
            yield
        finally:
            self._scopes.pop()
            self._inside = before

    def _has_signs(self, source: FlowOp) -> bool:
        values = [*source.inputs.values(), *source.arguments.values(), *source.outputs]
        return not self._liveness.signed.isdisjoint(values)

    def _differentiate(
        self,
        twins: List[FlowOp],
        op: tf.Operation,
        function: GradientFunction,
        cotangents: List[Any],
        may_defer: bool,
    ) -> List[Any]:
        source, hazards = twins[0], self._hazards

        def stock(*given: Any) -> List[Any]:
            anew = gradient_hooks.traced_anew(self._flow.owners.get(source))
            with self._within(source, source.scope.bodies.get(source, [])), anew:
                return as_list(function(*given))

        for index, (value, given) in enumerate(zip(source.outputs, cotangents)):
            if value in self._by_chance and self._is_signed(value) and given is not None:
                cotangents[index] = liveness.with_signs(given, None)
        if source.arguments or (liveness.carries(source) and self._has_signs(source)):
            return self._through_carrier(source, op, stock, cotangents)
        if len(twins) == 1:
            self._read_signs(source, cotangents)
        given = list(cotangents)
        if source in self._exact:
            stock = functools.partial(_exactly, self._exact[source], stock)
        if cotangents[0] is not None and source.rule.has_slope:
            cotangents[0] = tf.convert_to_tensor(cotangents[0])
        if source in hazards.flooded and cotangents[0] is not None:
            cotangents[0] = self._guards.without_flood(source, tf.convert_to_tensor(cotangents[0]))
        if source in hazards.guarded and cotangents[0] is not None:
            found = self._guards.differentiate(twins, op, stock, cotangents, may_defer)
        else:
            found = stock(op, *cotangents)
        if may_defer and source.rule.selects is Selects.BY_CONDITION:
            found = self._guards.through_selection(source, cotangents[0], found)
        for index, value in source.inputs.items():
            if self._is_signed(value) and found[index] is not None:
                mask = self._liveness.of_input(source, index) if len(twins) == 1 else None
                found[index] = liveness.with_signs(found[index], mask)
        return found if self._check is None else self._check.noting(source, op, given, found)

    def _is_signed(self, value: FlowValue) -> bool:
        return value in self._liveness.signed and value.tensor.dtype.is_floating

    def _read_signs(self, source: FlowOp, cotangents: List[Any]) -> None:
        for value, cotangent in zip(source.outputs, cotangents):
            if self._is_signed(value) and isinstance(cotangent, tf.Tensor):
                self._liveness.read_signs(value, cotangent)

    def _through_carrier(
        self, source: FlowOp, op: tf.Operation, stock: GradientFunction, cotangents: List[Any]
    ) -> List[Any]:
        """TensorFlow gives +0 to what a loop, a cond or a call leaves unused. Make that -0."""
        if not self._liveness.signed:
            return stock(op, *cotangents)
        if op.type == "Identity" and source.inputs[0] not in self._liveness.signed:
            self._read_signs(source, cotangents)
        if source.arguments or op.type == "Exit" or is_branch_switch(op):
            for index, (value, given) in enumerate(zip(source.outputs, cotangents)):
                is_idle = value.moves and value not in self._hazards.used
                if is_idle and isinstance(given, tf.Tensor) and given.dtype.is_floating:
                    cotangents[index] = liveness.as_dead(given)
                elif is_idle and op.type in bodies.LOOPS and given is not None:
                    cotangents[index] = liveness.as_dead_list(given, op.inputs[index])
        found = stock(op, *cotangents)
        if op.type in bodies.BRANCHES:
            branches = source.scope.bodies[source]
            taken = tf.cast(op.inputs[0], tf.int32 if "Case" in op.type else tf.bool)
            for index, value in source.arguments.items():
                readers = {reader.outputs[0].scope for reader, _ in self._hazards.readers(value)}
                idle = [at for at, scope in enumerate(branches) if scope not in readers]
                if idle and self._is_signed(value) and isinstance(found[index], tf.Tensor):
                    found[index] = liveness.dead_in_branches(found[index], taken, idle)
        return found


def _by_copy(scope: FlowScope, call: tf.Operation, *cotangents: Any) -> List[Any]:
    """Run a v1 function again, as TensorFlow's own gradient of it does, but where it is seen."""
    body: Any = scope.graph
    arguments = [tf.identity(each) for each in call.inputs]
    copies = {own.op: each.op for own, each in zip(body.inputs, arguments)}
    for op in inputs_first([y.op for y in body.outputs], lambda op: (t.op for t in op.inputs)):
        if op not in copies:
            copies[op] = copy_op(op, [copies[t.op].outputs[t.value_index] for t in op.inputs])
    scope.move_to(copies)
    given = [(y, g) for y, g in zip(body.outputs, cotangents) if y.dtype.is_floating]
    ys = [copies[y.op].outputs[y.value_index] for y, _ in given]
    return autodiff.stock_gradients(ys, arguments, [g for _, g in given])


def _exactly(replacement: exact.Exact, stock: GradientFunction, op: Any, *given: Any) -> List[Any]:
    return replacement(op, stock, given[0])


def _matches(op: tf.Operation, op_type: str, inputs: Sequence[Any]) -> bool:
    return op.type == op_type and all(a is None or a is b for a, b in zip(inputs, op.inputs))


def _is_mask(seed: Any) -> bool:
    """Whether `grad_ys` is a weight, and no gradient whose zeros may be there by chance."""
    if not is_symbolic(seed) or not seed.dtype.is_floating:
        return False
    if seed.op.type in rules.PLACEHOLDERS:
        return not seed.graph.building_function
    if seed.op.type == "Cast":
        return not seed.op.inputs[0].dtype.is_floating
    return seed.op.type in rules.FIXED_WEIGHTS
