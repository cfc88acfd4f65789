"""Running a private step, in a session or in functions: add each part of a batch, then update."""

import functools
import itertools
import math
import weakref
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from tfsafeops._per_example.clipping import ClippingRule
from tfsafeops._privacy import keys
from tfsafeops._privacy.data import form_of
from tfsafeops._privacy.examples import leaves
from tfsafeops._privacy.mechanism import Mechanism
from tfsafeops._privacy.objectives import Context
from tfsafeops._privacy.replicas import Replicas
from tfsafeops._privacy.step_ops import Addition, StepOps
from tfsafeops._tf import callers, optimizers, tf, tracing
from tfsafeops.errors import Error, FallbackWarning, InvalidArgumentError

Arrays = List[np.ndarray]
Run = Callable[[Context, List[Arrays]], List[List[Any]]]  # from and to a list for each replica
_NUMBER = tf.TensorSpec([], tf.float64)
MISFITS = (TypeError, ValueError, tf.errors.InvalidArgumentError)
_IF_FIXED = (
    "\nIf the loss takes batches of one size only, as with tf.reshape(x, [32, -1]), give its "
    "placeholders that size, or pass it as examples_at_once."
)


class Outcome(NamedTuple):
    figures: List[np.ndarray]  # with a row (loss, norm, is clipped) for each example
    logs: Dict[str, Any]  # the last values of a model's metrics
    void: List[Arrays]  # pieces that were not added, since one pass did not hold for them


class Program:
    """Adds parts that fit `specs`.

    `run` takes the arrays and the `Controls` of each replica. It gives each one's figures, whether
    they hold unless the examples run alone, and the logs.
    """

    def __init__(self, specs: List[tf.TensorSpec], run: Run, addition: Addition) -> None:
        self.specs, self.run, self.is_alone = specs, run, addition.holds is None
        self.is_compiled, self._if_filled = addition.is_compiled, addition.if_filled
        self.dtypes: Optional[List[Any]] = None  # of the arrays, unless any can be fed
        self.rerun: Optional[Program] = None  # for a part on which one pass does not hold
        self.fix_rows(rows_in(specs) or addition.rows)

    def fix_rows(self, rows: Optional[int]) -> None:
        if self._if_filled and (rows or 1) > 1:
            raise self._if_filled
        self.rows = rows

    def takes(self, part: tuple) -> bool:
        shapes, dtypes = zip(*form_of(part))
        return self.dtypes in (None, list(dtypes)) and all(map(_fits, self.specs, shapes))


class Step:
    def __init__(self, rule: ClippingRule, replicas: Replicas) -> None:
        self._ops, self._replicas = StepOps(rule, replicas.count), replicas
        self._programs: List[Program] = []
        self._updates: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._chores: Dict[Any, Run] = {}
        self._holds_sums = self._is_empty = self._is_filled = False
        self._has_run = self._has_warned = False
        self.log_names: List[str] = []

    def can_take(self, samples: List[tuple]) -> bool:
        return True

    def prepare(self, context: Context, samples: List[tuple]) -> None:
        for sample in samples:
            self._program_for(context, sample, samples)
        if context.optimizer not in self._updates:
            with tracing.scope_of(self._replicas.strategy):
                optimizers.build(context.optimizer, self._ops.variables)
            self._updates[context.optimizer] = self._compiled(
                functools.partial(self._ops.update, context.optimizer),
                [keys.KEY_SPEC, _NUMBER, _NUMBER],
            )

    def begin(self, context: Context) -> None:
        if self._holds_sums:  # of a step that was interrupted, and whose examples may come again
            self._discard(context)
        self._holds_sums, self._is_empty, self._is_filled = True, True, False
        self._ops.state.begin_step()

    def add(self, context: Context, part: tuple, fresh_keys: Iterator[Any]) -> Outcome:
        """Add the clipped gradients of a part's examples."""
        program = self._program_for(context, part, [part])
        arrays = [
            np.asarray(a, s.dtype.as_numpy_dtype) for a, s in zip(leaves(part), program.specs)
        ]
        self._is_empty = False
        run = self._run if self._has_run else self._first_run
        outcome, self._has_run = run(context, program, arrays, fresh_keys), True
        for piece in outcome.void:
            if program.rerun is None:
                with context.objective.building():
                    program.rerun = self._built(context, part, program.specs, False, program)
            program.rerun.fix_rows(program.rows)
            rerun = self._run(context, program.rerun, piece, fresh_keys)
            outcome.figures.extend(rerun.figures)
            if np.isfinite(rerun.figures).all():
                self._warn("a batch broke an assumption about its sizes, or overflowed float32.")
        return outcome

    def end(self, context: Context, spare: tuple, fresh_keys: Iterator[Any]) -> None:
        """Leave the model's own state as one forward pass does, whatever the batch held."""
        if self._is_empty and self._ops.state.updated:
            self.add(context, spare, fresh_keys)
            self._discard(context)
        self._ops.state.end_step(context.session)

    def update(self, context: Context, key: np.ndarray, deviation: float, divisor: float) -> None:
        numbers = [key, np.array(deviation, float), np.array(divisor, float)]
        self._updates[context.optimizer](context, [numbers] * self._replicas.count)
        self._holds_sums = False

    def _program_for(self, context: Context, part: tuple, others: List[tuple]) -> Program:
        for program in self._programs:
            if program.takes(part):
                return program
        demanded = context.objective.specs(part)
        for spec, (shape, _) in zip(demanded, form_of(part)):
            if not _fits(spec, shape):
                raise InvalidArgumentError(
                    f"The loss takes {repr(spec.name) if spec.name else 'an input'} of shape "
                    f"{spec.shape}, but an example in the data has the shape {shape}. Axis 0 must "
                    "be the example; feed a time-major input through a tf.transpose."
                )
        seen = [[shape for shape, _ in form_of(each)] for each in others]
        seen += [[spec.shape.as_list()[1:] for spec in each.specs] for each in self._relaxable()]
        first_error = None
        for specs, is_free in _candidates(demanded, part, seen, context.usual_rows):
            try:
                with context.objective.building():
                    program = self._built(context, part, specs, is_free)
                if not context.objective.placeholders:
                    program.dtypes = [dtype for _, dtype in form_of(part)]
                self._programs.append(program)
                return program
            except MISFITS as error:  # as when the model computes with x.shape[0]
                if isinstance(error, Error) or context.objective.placeholders:
                    raise
                first_error = first_error or error
        raise first_error  # type: ignore[misc]

    def _relaxable(self) -> List[Program]:
        return [each for each in self._programs if all(s.shape.ndims for s in each.specs)]

    def _run(self, context: Context, program: Program, arrays: Arrays, fresh_keys: Any) -> Outcome:
        count, replicas = len(arrays[0]), self._replicas.count
        size = 1 if program.is_alone else program.rows or math.ceil(count / replicas)
        if program.is_compiled and not program.rows:  # two runs, whose sizes soon come again
            size -= size % 2 ** (size.bit_length() // 2)
        bounds, outcome = np.array(context.rule.bounds), Outcome([], {}, [])
        if program.is_alone and not self._is_filled:
            self._chore(Mechanism.fill)(context, [])
            self._is_filled = True
        for first in range(0, count, size * replicas):
            starts = range(first, first + size * replicas, size)
            pieces = [[each[start : start + size] for each in arrays] for start in starts]
            given = [
                [*_filled(each, arrays, program.rows), bounds, next(fresh_keys)] for each in pieces
            ]
            self._ops.state.begin_run(context.session)
            for piece, (figures, *others) in zip(pieces, program.run(context, given)):
                if program.is_alone or others.pop(0):
                    outcome.figures.append(figures[: len(piece[0])])
                elif len(piece[0]):
                    outcome.void.append(piece)
                outcome.logs.update(zip(self.log_names, others))
        return outcome

    def _first_run(
        self, context: Context, program: Program, arrays: Arrays, fresh_keys: Any
    ) -> Outcome:
        """A graph may fix its batch size inside, as by `zero_state(32)`. Only a run shows that."""
        might_fit = len(arrays[0]) == context.usual_rows > 1 and context.objective.placeholders
        try:
            if might_fit and not (program.rows or program.is_alone):  # so try another size first
                any_key = itertools.repeat(keys.host_key(None))
                self._run(context, program, [each[1:] for each in arrays], any_key)
                self._discard(context)
            return self._run(context, program, arrays, fresh_keys)
        except tf.errors.InvalidArgumentError as error:
            if program.rows:
                raise
            self._discard(context)  # whatever the failed run had added
            program.rows = context.usual_rows
            try:
                outcome = self._run(context, program, arrays, fresh_keys)
            except tf.errors.InvalidArgumentError:
                raise type(error)(error.node_def, error.op, error.message + _IF_FIXED) from None
            finally:
                program.rows = None
        program.fix_rows(context.usual_rows)
        return outcome

    def _discard(self, context: Context) -> None:
        self._chore(Mechanism.discard)(context, [])
        self._is_filled = False

    def _chore(self, method: Callable[[Mechanism], tf.Operation]) -> Run:
        if method not in self._chores:
            mechanisms = self._ops.mechanisms
            self._chores[method] = self._compiled(lambda replica: method(mechanisms[replica]), [])
        return self._chores[method]

    def _warn(self, cause: str) -> None:
        if cause and not self._has_warned:
            self._has_warned = True
            callers.warn(
                "Private training runs each example alone, forward and backward. That is exact and "
                "private, but takes as long as a plain step for every example. One pass over the "
                f"batch cannot be used, since {cause}",
                FallbackWarning,
            )

    def _built(
        self,
        context: Context,
        part: tuple,
        specs: List[tf.TensorSpec],
        is_free: bool,
        first: Optional[Program] = None,
    ) -> Program:
        """Return a program for `specs`, or the rerun of the `first` one."""
        raise NotImplementedError

    def _compiled(self, function: Callable[..., tf.Operation], specs: List[tf.TensorSpec]) -> Run:
        """Return what runs `function(replica, *given)`, which reads no example."""
        raise NotImplementedError


def _candidates(
    demanded: List[tf.TensorSpec], part: tuple, seen: List[List[Any]], usual_rows: int
) -> Iterator[Tuple[List[tf.TensorSpec], bool]]:
    """Yield the specs to build for, from the most general to those that any model takes.

    With each comes whether its batch size is our free choice, which no value may depend on.
    """
    exact = [list(shape) for shape, _ in form_of(part)]
    alike = [shapes for shapes in seen if list(map(len, shapes)) == list(map(len, exact))]
    loose = [
        [
            size if all(each[i][axis] == size for each in alike) else None
            for axis, size in enumerate(shape)
        ]
        for i, shape in enumerate(exact)
    ]
    fixed = rows_in(demanded)
    if all(spec.name for spec in demanded):  # they are placeholders
        yield demanded, False
        return
    choices: Any = [(None, False), (usual_rows, usual_rows > 1), (1, False), (usual_rows, False)]
    for rows, is_free in [(fixed, False)] if fixed else choices:
        for shapes in [exact] if loose == exact else [loose, exact]:
            yield (
                [tf.TensorSpec([rows, *shape], s.dtype) for shape, s in zip(shapes, demanded)],
                is_free,
            )


def _fits(spec: tf.TensorSpec, shape: Sequence[Any]) -> bool:
    return spec.shape[1:].is_compatible_with(shape)


def rows_in(specs: Sequence[tf.TensorSpec]) -> Optional[int]:
    sizes = [spec.shape.as_list()[0] for spec in specs if spec.shape.ndims]
    return next(filter(None, sizes), None)


def _filled(piece: Arrays, spare: Arrays, rows: Optional[int]) -> Arrays:
    """Return `piece` with copies up to a fixed batch size, and then each row's weight.

    A replica that has no example is given a `spare` one.
    """
    count = len(piece[0])
    if count == (rows or count or 1):
        return [*piece, np.ones(count)]
    positions = np.arange(rows or 1)
    piece = [each[positions % (count or 1)] for each in (piece if count else spare)]
    return [*piece, np.asarray(positions < count, float)]
