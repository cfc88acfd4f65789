"""Building a private step: as functions in an eager program, or as ops of a session's graph."""

import itertools
import weakref
from typing import Any, Callable, Dict, List, Sequence, Tuple

from tfsafeops._graph.solver import reachable
from tfsafeops._privacy import keys
from tfsafeops._privacy.data import form_of
from tfsafeops._privacy.examples import map_leaves, with_leaves
from tfsafeops._privacy.objectives import Objective
from tfsafeops._privacy.replicas import Replicas
from tfsafeops._privacy.step import Context, Program, Step, rows_in
from tfsafeops._privacy.step_ops import Addition, Controls, cause_of, check_free_of_size
from tfsafeops._recurrence.compiled import compiled_in_graphs
from tfsafeops._tf import tensors, tf, tracing
from tfsafeops._tf.autograph import without_autograph
from tfsafeops.errors import InvalidArgumentError

_NUMBER = tf.TensorSpec([], tf.float64)
_UPDATE_SPECS = [keys.KEY_SPEC, _NUMBER, _NUMBER]  # the key, the deviation and the divisor

# By the id of a loss or a model, its last step and what that was built for.
_BUILT: Dict[int, Tuple[Any, Any]] = {}


def step_for(context: Context, replicas: Replicas, samples: List[tuple]) -> Step:
    """Building takes seconds, so a step serves all trainers that differ only in their numbers."""
    objective, rule = context.objective, context.rule

    def purpose() -> Any:
        structure = map_leaves(lambda each: each.dtype.kind in "US" or each.dtype, samples[0])
        settings = (
            type(rule),
            len(rule.bounds),
            structure,
            id(replicas.strategy),
            context.seed is None,
        )
        return None if objective.makes_variables else (settings, objective.purpose())

    kept = _steps_beside(objective)
    with objective.building():
        built, step = kept.get(id(objective.owner), (None, None))
        if step is None or built is None or built != purpose() or not step.can_take(samples):
            step = (_EagerStep if objective.graph is None else _SessionStep)(rule, replicas)
        step.prepare(context, samples)
        kept[id(objective.owner)] = purpose(), step
    return step


def _steps_beside(objective: Objective) -> Dict[int, Tuple[Any, Any]]:
    """A step lives as long as its graph, or else its owner, to which it holds no reference."""
    if objective.graph is not None:
        return tensors.private_store(objective.graph, "private_steps")
    if id(objective.owner) not in _BUILT:
        try:
            weakref.finalize(objective.owner, _BUILT.pop, id(objective.owner))
        except TypeError:
            return {}
        _BUILT[id(objective.owner)] = None, None
    return _BUILT


class _EagerStep(Step):
    """Traces each function when it is first needed."""

    _discarding: Any = None

    def _built(
        self, context: Context, part: tuple, specs: List[tf.TensorSpec], is_free: bool
    ) -> Program:
        objective = context.objective
        if objective.makes_variables:
            objective.build(with_leaves(part, specs))
        if objective.makes_variables:  # such a function is traced twice, and this one is quick
            self._traced(
                lambda _, *given: objective.make_variables(with_leaves(part, given)), specs
            )
        return self._traced_program(context, part, specs, is_free, is_rerun=False)

    def _built_rerun(self, context: Context, program: Program, part: tuple) -> Program:
        return self._traced_program(context, part, program.specs, is_free=False, is_rerun=True)

    def _traced_program(
        self,
        context: Context,
        part: tuple,
        specs: List[tf.TensorSpec],
        is_free: bool,
        is_rerun: bool,
    ) -> Program:
        ops, rows, causes, additions = self._ops, rows_in(specs), [""], []

        def add(replica: int, *given: tf.Tensor) -> Dict[str, Any]:
            inputs, controls = (
                with_leaves(part, given[: len(specs)]),
                Controls(*given[len(specs) :]),
            )
            forward = ops.forward(
                context.objective, inputs, controls.key, context.seed, not is_rerun
            )
            if rows and is_free:
                check_free_of_size(forward.loss, rows)
            self.log_names = list(forward.logs) or self.log_names
            proof = None
            if rows or not is_rerun:
                proof = ops.proof(context.objective, forward, inputs)
                causes.append(cause_of(proof, rows))
            if proof is None or is_rerun or causes[-1]:
                additions.append((ops.alone(forward.loss, proof, controls, replica), True))
            else:
                additions.append((ops.in_one_pass(proof, controls, replica), False))
            return {**additions[-1][0].results, "logs": forward.logs}

        run = self._traced(add, [*specs, *self._control_specs(context)])
        addition, is_alone = additions[-1]
        program = Program(specs, lambda _, given: run(given), is_alone)
        program.rows = program.rows or addition.rows
        self._warn(causes[-1])
        return program

    def _built_update(self, context: Context) -> Callable[[Context, List[Any]], Any]:
        def update(replica: int, key: tf.Tensor, deviation: Any, divisor: Any) -> None:
            with compiled_in_graphs():
                self._ops.update(context.optimizer, key, deviation, divisor, replica)

        run, replicas = self._traced(update, _UPDATE_SPECS), self._replicas.count
        return lambda _, given: run([given] * replicas)

    def _discard(self, context: Context) -> None:
        discard = self._ops.discard
        self._discarding = self._discarding or self._traced(lambda at: discard(at) and None, [])
        self._discarding([])

    def _traced(self, function: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> Any:
        """Return a function from each replica's arrays to each replica's results."""

        @without_autograph
        def in_all(*given: tf.Tensor) -> Any:
            size = len(specs)
            return self._replicas.each(lambda at: function(at, *given[at * size :][:size]))

        nameless = [tf.TensorSpec(each.shape, each.dtype) for each in specs]
        with tracing.scope_of(self._replicas.strategy):
            run = tracing.traced(in_all, nameless * self._replicas.count)
        return lambda given: run(*itertools.chain(*given))


class _SessionStep(Step):
    """Builds all its ops at once, since the graph may be finalised before the first step."""

    def can_take(self, samples: List[tuple]) -> bool:
        return all(map(self._programs[0].takes, samples))

    def _built(
        self, context: Context, part: tuple, specs: List[tf.TensorSpec], is_free: bool
    ) -> Program:
        if self._programs:  # a second call of the function might make variables of its own
            raise InvalidArgumentError(
                f"An example has the shapes and types {form_of(part)}, which the "
                "graph was not built for. Build the loss on placeholders with None for each size "
                "that varies, and pass that tensor."
            )
        objective, ops = context.objective, self._ops
        fed = objective.placeholders or [tf.placeholder(each.dtype, each.shape) for each in specs]
        inputs = with_leaves(part, fed)
        forward = ops.forward(objective, inputs, None, context.seed, with_metrics=True)
        rows = rows_in(specs)
        if rows and is_free:
            check_free_of_size(forward.loss, rows)
        self.log_names = list(forward.logs)
        with tf.name_scope("private_step"):
            own = [tf.placeholder(s.dtype, s.shape) for s in self._control_specs(context)[:2]]
            controls = Controls(own[0], own[1], keys.session_key(forward.loss.graph))
            proof = ops.proof(objective, forward, inputs)
            alone = ops.alone(forward.loss, proof, controls, 0)
            is_alone = bool(cause_of(proof, rows))
            first = alone if is_alone else ops.in_one_pass(proof, controls, 0)
            self._discarding = ops.discard(0)

        def runner(addition: Addition, logs: Any, updates: Any) -> Callable[..., Any]:
            fetches = {**addition.results, "logs": logs}, tf.group(addition.op, *updates)
            return lambda used, given: [_run(used, fetches, [*fed, *controls], given[0])[0]]

        program = Program(specs, runner(first, forward.logs, forward.updates), is_alone)
        program.rerun = Program(specs, runner(alone, {}, forward.updates), is_alone=True)
        program.rows = program.rows or first.rows
        self._fed = fed
        self._warn("" if rows == 1 and proof.is_proved else cause_of(proof, rows))
        return program

    def _built_update(self, context: Context) -> Callable[[Context, List[Any]], Any]:
        with tf.name_scope("private_step"):
            key, deviation, divisor = fed = [
                tf.placeholder(s.dtype, s.shape) for s in _UPDATE_SPECS
            ]
        op = self._ops.update(context.optimizer, key, deviation, divisor, 0)
        read = reachable(
            [op], lambda each: [*(one.op for one in each.inputs), *each.control_inputs]
        )
        for each in self._fed:
            if each.op in read:
                raise InvalidArgumentError(
                    f"A setting of the optimizer is computed from the batch ('{each.name}'), so "
                    "the update would tell of it without noise. Use a constant, a schedule, or a "
                    "placeholder in run's feed_dict."
                )
        return lambda used, given: _run(used, op, fed, given)

    def _discard(self, context: Context) -> None:
        context.session.run(self._discarding)


def _run(context: Context, fetches: Any, fed: Sequence[tf.Tensor], values: Sequence[Any]) -> Any:
    return context.session.run(fetches, {**(context.feed or {}), **dict(zip(fed, values))})
