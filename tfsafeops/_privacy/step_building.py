"""Building a private step: as functions in an eager program, or as ops of a session's graph."""

import contextlib
import itertools
import weakref
from typing import Any, Callable, Dict, List, Optional, Tuple

from tfsafeops._privacy import keys
from tfsafeops._privacy.data import form_of
from tfsafeops._privacy.examples import map_leaves, with_leaves
from tfsafeops._privacy.mechanism import Mechanism
from tfsafeops._privacy.objectives import Context, Objective
from tfsafeops._privacy.replicas import Replicas
from tfsafeops._privacy.step import MISFITS, Program, Run, Step, rows_in
from tfsafeops._privacy.step_ops import Addition, Controls, cause_of, ops_behind
from tfsafeops._privacy.traces import numbers_in
from tfsafeops._tf import tensors, tf, tracing
from tfsafeops._tf.autograph import without_autograph
from tfsafeops._tf.sessions import SessionCall
from tfsafeops.errors import InvalidArgumentError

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

    def _built(
        self,
        context: Context,
        part: tuple,
        specs: List[tf.TensorSpec],
        is_free: bool,
        first: Optional[Program] = None,
    ) -> Program:
        objective, ops, additions = context.objective, self._ops, []
        rows = first.rows if first else rows_in(specs)
        if objective.makes_variables and not first:
            objective.build(with_leaves(part, specs))
        if objective.makes_variables and not first:  # it is traced twice, and this one is quick
            self._traced(lambda _, *x: objective.make_variables(with_leaves(part, x)), specs)

        def add(replica: int, *given: tf.Tensor) -> List[tf.Tensor]:
            inputs, controls = with_leaves(part, given[:-3]), Controls(*given[-3:])
            forward = ops.forward(context, inputs, controls.key, with_metrics=not first)
            if is_free:
                _check_free_of_size(objective, part, specs)
            logs = {} if first else forward.logs
            self.log_names = list(logs) or self.log_names
            proof = ops.proof(objective, forward, inputs) if rows or not first else None
            cause = cause_of(proof, rows) if proof and not first else ""
            self._warn(cause)
            if cause and is_free:
                raise ValueError("An example that runs alone is quickest without copies.")
            if proof is None or first or cause:
                sizes = rows, context.usual_rows
                additions.append(ops.alone(forward.loss, proof, *sizes, controls, replica))
            else:
                additions.append(ops.in_one_pass(proof, controls, replica))
            return additions[-1].results(logs)

        run = self._traced(add, [*specs, *Controls.specs(context.rule)])
        return Program(specs, run, additions[-1])

    def _compiled(self, function: Callable[..., tf.Operation], specs: List[tf.TensorSpec]) -> Run:
        return self._traced(lambda *given: function(*given) and None, specs)

    def _traced(self, function: Callable[..., Any], specs: List[tf.TensorSpec]) -> Run:
        @without_autograph
        def in_all(*given: tf.Tensor) -> Any:
            size = len(specs)
            return self._replicas.each(lambda at: function(at, *given[at * size :][:size]))

        nameless = [tf.TensorSpec(each.shape, each.dtype) for each in specs]
        with tracing.scope_of(self._replicas.strategy):
            run = tracing.traced(in_all, nameless * self._replicas.count)
        return lambda _, given: run(*itertools.chain(*given))


class _SessionStep(Step):
    """Builds all its ops at once, since the graph may be finalised before the first step."""

    def can_take(self, samples: List[tuple]) -> bool:
        return all(map(self._programs[0].takes, samples))

    def _built(
        self,
        context: Context,
        part: tuple,
        specs: List[tf.TensorSpec],
        is_free: bool,
        first: Optional[Program] = None,
    ) -> Program:
        if self._programs:  # a second call of the function might make variables of its own
            raise InvalidArgumentError(
                f"An example has the shapes and types {form_of(part)}, which the "
                "graph was not built for. Build the loss on placeholders with None for each size "
                "that varies, and pass that tensor."
            )
        objective, ops, rows = context.objective, self._ops, rows_in(specs)
        self._fed = objective.placeholders or _placeholders(specs)
        inputs = with_leaves(part, self._fed)
        forward = ops.forward(context, inputs, None, with_metrics=True)
        if is_free:
            _check_free_of_size(objective, part, specs)
        self.log_names = list(forward.logs)

        def program_of(addition: Addition, logs: Dict[str, Any]) -> Program:
            op = tf.group(addition.op, *forward.updates)
            return Program(
                specs, _run([*self._fed, *controls], addition.results(logs), op), addition
            )

        with tf.name_scope("private_step"):
            weights, bounds = _placeholders(Controls.specs(context.rule)[:2])
            controls = Controls(weights, bounds, keys.session_key(forward.loss.graph))
            proof = ops.proof(objective, forward, inputs)
            alone = ops.alone(forward.loss, proof, rows, context.usual_rows, controls, 0)
            if cause_of(proof, rows):
                program = program_of(alone, forward.logs)
            else:
                program = program_of(ops.in_one_pass(proof, controls, 0), forward.logs)
                program.rerun = program_of(alone, {})
            for method in Mechanism.discard, Mechanism.fill:
                self._chore(method)
        self._warn("" if proof.is_proved and objective.placeholders else cause_of(proof, rows))
        return program

    def _compiled(self, function: Callable[..., tf.Operation], specs: List[tf.TensorSpec]) -> Run:
        with tf.name_scope("private_step"):
            fed = _placeholders(specs)
        op = function(0, *fed)
        read = ops_behind([op])
        for each in self._fed:
            if each.op in read:
                raise InvalidArgumentError(
                    f"A setting of the optimizer is computed from the batch ('{each.name}'), so "
                    "the update would tell of it without noise. Use a constant, a schedule, or a "
                    "placeholder in run's feed_dict."
                )
        return _run(fed, [], op)


def _check_free_of_size(objective: Objective, part: tuple, specs: List[tf.TensorSpec]) -> None:
    """Raise if the loss uses a batch size that we chose as a number, which a second one shows."""
    found = []

    def refuse_a_variable(*_: Any, **__: Any) -> None:
        raise ValueError("The function makes its variables anew in each call.")

    @without_autograph
    def trace(*given: tf.Tensor) -> None:
        with tf.variable_creator_scope(refuse_a_variable):
            found.append(numbers_in(objective.forward(with_leaves(part, given), False).loss))

    with contextlib.suppress(*MISFITS):  # then the size is the function's own choice
        for more in 0, 1:
            shapes = [[rows_in(specs) + more, *each.shape[1:]] for each in specs]  # type: ignore[operator]
            tracing.traced(trace, [tf.TensorSpec(n, s.dtype) for n, s in zip(shapes, specs)])
    if len(found) == 2 and found[0] != found[1]:
        raise ValueError("The loss computes with the size of the batch.")


def _placeholders(specs: List[tf.TensorSpec]) -> List[tf.Tensor]:
    return [tf.placeholder(each.dtype, each.shape) for each in specs]


def _run(fed: List[tf.Tensor], fetches: List[tf.Tensor], op: tf.Operation) -> Run:
    call = SessionCall(fed, fetches, op)
    return lambda used, given: [call(used.session, given[0] if given else [], used.feed or {})]
