"""`PrivateTrainer`."""

import contextlib
import itertools
import math
import weakref
from typing import Any, Dict, Iterator, List, Mapping, Optional, Sequence, Tuple, Union

import numpy as np

from tfsafeops._per_example.clipping import clipping_rule
from tfsafeops._privacy import arguments
from tfsafeops._privacy.accounting import Steps, checked_run, epsilon_of, least_noise
from tfsafeops._privacy.data import read_ahead
from tfsafeops._privacy.keys import host_key
from tfsafeops._privacy.ledger import Ledger
from tfsafeops._privacy.objectives import Context, objective_and_data
from tfsafeops._privacy.optimizer import is_private
from tfsafeops._privacy.replicas import Replicas
from tfsafeops._privacy.sampling import Sampler
from tfsafeops._privacy.step_building import step_for
from tfsafeops._privacy.step_ops import has_open_rows
from tfsafeops._tf import callers, tf, tracing
from tfsafeops.errors import InvalidArgumentError, SafetyWarning, UnsupportedTensorFlowError

ClipNorm = Union[float, Sequence[float], str]


class StepReport:
    """What one step of private training did. Only `step`, `epoch` and `epsilon` may be published.

    Attributes:
        step: the number of steps that are done, so from 1, with those before `initial_epoch`.
        epoch: the step's epoch, from 0. `ends_epoch` says whether the step is its last.
        examples: the size of the batch.
        clipped, not_finite: how many gradients were scaled down, and how many counted as zero.
        loss, median_norm: over the finite examples, with the norms before clipping. They are NaN
            if there was none.
    """

    def __init__(self, place: Tuple[int, int, bool], figures: np.ndarray, account: Any) -> None:
        (self.step, self.epoch, self.ends_epoch), self._account = place, account
        self._finite = figures[np.isfinite(figures[:, 1])]
        self.examples, self.clipped = len(figures), int(self._finite[:, 2].sum())
        self.not_finite = len(figures) - len(self._finite)
        self.loss = float(self._finite[:, 0].mean()) if len(self._finite) else math.nan
        self._logs: Dict[str, Any] = {}

    @property
    def median_norm(self) -> float:
        return float(np.median(self._finite[:, 1])) if len(self._finite) else math.nan

    @property
    def epsilon(self) -> float:
        """The ledger's total after this step. Working it out takes a moment."""
        history, delta, most = self._account
        return min(epsilon_of(history, delta), most)  # fewer steps spend no more than all do

    def __repr__(self) -> str:
        names = ("step", "epoch", "loss", "examples", "clipped", "not_finite", "median_norm")
        return f"StepReport({', '.join(f'{name}={getattr(self, name):.6g}' for name in names)})"


class PrivateTrainer:
    """Trains any loss by DP-SGD. It draws the batches, and counts the epsilon that they spend.

    In a graph it builds all its ops at once, so make it before the variables are initialised.

    Args:
        loss: a tensor of a graph, or a function of a batch. It is a scalar, such as a mean, or a
            vector with an entry for each example.
        optimizer: a plain optimizer of `tf.train` or Keras.
        data: for a tensor, a dict from placeholders to arrays. For a function, a tuple of its
            arguments, with the examples on axis 0. Or an object with a length whose `[i]` is one
            example in that form, or a finite `tf.data.Dataset` of single examples.
        clip_norm: the largest L2 norm of an example's gradient; a list with one for each variable;
            or "auto", which divides each gradient by its norm plus 0.01.
        batch_size: the mean size of a batch.
        epochs: there are `epochs * examples // batch_size` steps, less those of `initial_epoch`.
        delta: the other half of the (epsilon, delta) guarantee.
        epsilon: what the ledger may hold at the end. The noise is the least that keeps to it.
        noise_multiplier: in place of `epsilon`, the noise's standard deviation over `clip_norm`.
        var_list: the variables to train. In a graph, the default is all trainable ones.
        examples_at_once: the most examples on a device at one time. It changes no result.
        ledger: the `Ledger` of what the variables' earlier training has spent.
        initial_epoch: the number of epochs that an earlier run with this ledger has done.
        seed: makes the batches, the noise and the model's own randomness repeatable, for tests.
    """

    def __init__(
        self,
        loss: Any,
        optimizer: Any,
        data: Any,
        *,
        clip_norm: ClipNorm,
        batch_size: float,
        epochs: int,
        delta: float,
        epsilon: Optional[float] = None,
        noise_multiplier: Optional[float] = None,
        var_list: Any = None,
        examples_at_once: Optional[int] = None,
        ledger: Optional[Ledger] = None,
        initial_epoch: int = 0,
        seed: Optional[int] = None,
    ) -> None:
        if not hasattr(optimizer, "apply_gradients") or is_private(optimizer):
            raise InvalidArgumentError(
                f"optimizer is {optimizer!r}. Pass a plain optimizer of tf.train or Keras; the "
                "trainer adds the clipping and the noise."
            )
        if (epsilon is None) == (noise_multiplier is None):
            raise InvalidArgumentError(
                f"{'Neither' if epsilon is None else 'Each'} of epsilon and noise_multiplier is "
                "given. Pass one: epsilon, for the noise to follow from it, or else "
                "noise_multiplier."
            )
        if not (ledger is None or isinstance(ledger, Ledger)):
            raise InvalidArgumentError(f"ledger is {ledger!r}. Pass tso.Ledger(path), or None.")
        self._epsilon = None if epsilon is None else arguments.number("epsilon", epsilon)
        self.noise_multiplier = (
            math.nan
            if epsilon
            else arguments.number("noise_multiplier", noise_multiplier, zero=True)
        )
        rule = clipping_rule(clip_norm, finite=self.noise_multiplier != 0)
        if any(map(tf.is_tensor, rule.bounds)):
            raise InvalidArgumentError('clip_norm is a tensor. Pass a number, a list or "auto".')
        self._epochs = arguments.whole_number("epochs", epochs)
        self._seed, self.ledger = arguments.checked_seed(seed), ledger or Ledger()
        objective, self._data = objective_and_data(loss, data, var_list)
        self._count = len(self._data)
        self._rate = arguments.sampling_rate("batch_size", batch_size, self._count)
        self._batch_size = arguments.number("batch_size", batch_size)
        self._delta = checked_run(self._rate, self._end_of(self._epochs), delta)[2]
        if self._delta * self._count >= 1:
            callers.warn(
                f"delta is {delta:g}, which allows publishing some of the {self._count:,} examples "
                "as they are. Pass a delta well below 1 / their number.",
                SafetyWarning,
            )
        at_once = self._count if examples_at_once is None else examples_at_once
        self._at_once = arguments.whole_number("examples_at_once", at_once)
        initial_epoch = arguments.whole_number("initial_epoch", initial_epoch, zero=True)
        if initial_epoch > self._epochs:
            raise InvalidArgumentError(
                f"initial_epoch is {initial_epoch}, but epochs is {epochs}. Pass as epochs the "
                "whole run's number, with those that are done."
            )
        self._replicas = Replicas([optimizer, *objective.holders()], objective.graph is None)
        self._replicas.check_alike(
            [
                self._count,
                self._batch_size,
                self._epochs,
                self._delta,
                rule.sensitivity,
                self._epsilon or -self.noise_multiplier,
            ],
            "differ in their data or settings. Give each of them all the data, and the same call.",
        )
        if self._replicas.total > 1 and not tracing.adds_up_replicas(optimizer):
            raise UnsupportedTensorFlowError(
                "This version of Keras 3 does not add the replicas' gradients up. Upgrade Keras."
            )
        usual_rows = min(math.ceil(self._batch_size / self._replicas.total), self._at_once)
        self._context = Context(objective, optimizer, rule, usual_rows, self._seed)
        self._has_warned = False
        samples = self._data.samples()
        self._step, self._spare = step_for(self._context, self._replicas, samples), samples[0]
        self._start_at(self._end_of(initial_epoch))

    def __len__(self) -> int:
        return self._end_of(self._epochs) - self._first

    def run(
        self, session: Any = None, feed_dict: Optional[Mapping[Any, Any]] = None
    ) -> Iterator[StepReport]:
        """Take the steps, and yield a report after each. Nothing runs unless you iterate.

        After a `break`, another call goes on with the steps that remain.

        Args:
            session: in a graph, the session that holds the variables. The default is the current.
            feed_dict: public values, such as a dropout rate. It is read again for each step.
        """
        objective = self._context.objective
        if objective.graph is None and (session is not None or feed_dict):
            raise InvalidArgumentError("In eager mode, call run() without a session or feed_dict.")
        if objective.graph is not None:
            session = session or tf.get_default_session()
            if getattr(session, "graph", None) is not objective.graph:
                raise InvalidArgumentError(
                    "The trainer is built in a graph. Pass a session of that graph: run(session)."
                )
            own = [each.name for each in objective.placeholders or ()]
            for key in feed_dict or ():
                fed = objective.graph.get_tensor_by_name(key) if isinstance(key, str) else key
                if isinstance(fed, tf.Tensor) and (has_open_rows(fed) or fed.name in own):
                    raise InvalidArgumentError(
                        f"feed_dict holds '{fed.name}', which has rows like those that the trainer "
                        "feeds from data. Pass it in data; feed_dict is for public values of a "
                        "known shape."
                    )
        started = [True] * (not len(self))
        steps = self._steps(self._context._replace(session=session, feed=feed_dict), started)
        weakref.finalize(steps, _warn_unless, started).atexit = False
        return steps

    def _end_of(self, epochs: int) -> int:
        return int(epochs * self._count // self._batch_size)

    def _remaining(self) -> Iterator[Tuple[int, range]]:
        """Yield each epoch that has steps left, with their numbers in it."""
        for epoch in range(self._epochs):
            start, end = self._end_of(epoch), self._end_of(epoch + 1)
            if self._done < end:
                yield epoch, range(self._done - start, end - start)

    def _skip(self, steps: int) -> None:
        """Resume within an epoch."""
        if steps:
            self._start_at(min(self._first + steps, self._end_of(self._epochs)))

    def _epsilon_after(self, steps: int) -> float:
        history = (*self.ledger.history, Steps(self.noise_multiplier, self._rate, steps))
        return min(epsilon_of(history, self._delta), self._epsilon or math.inf)

    def _start_at(self, step: int) -> None:
        self._first = self._done = step
        self._share_ledger()
        starts = [self._end_of(epoch) for epoch in range(self._epochs)]
        last = max((each for each in starts if each < step), default=0)  # of the last epoch begun
        epochs = sum(rate * count for _, rate, count in self.ledger.history)
        if step and epochs <= last * self._rate + 1e-9 and self.noise_multiplier != 0:
            held = f"holds only {self.ledger.steps} steps" if self.ledger.steps else "is empty"
            raise InvalidArgumentError(
                f"The run resumes after {step} steps, but its ledger {held}, so what they spent "
                "would not be counted. Pass the ledger as the first run left it, as "
                "tso.Ledger(path). If those epochs used public data only, leave initial_epoch out."
            )
        self._choose_noise()

    def _share_ledger(self) -> None:
        """The first worker alone writes the ledger. The others keep a copy in memory."""
        if self._replicas.workers > 1:
            is_first = self._replicas.worker == 0
            rows = np.reshape(self.ledger.history if is_first else [], [-1, len(Steps._fields)])
            history = self._replicas.gathered(rows)
            if not is_first:
                self.ledger = Ledger()
                self.ledger.adopt(history)

    def _choose_noise(self) -> None:
        self._planned_after = self.ledger.history
        remaining = self._end_of(self._epochs) - self._done
        if self._epsilon is not None and remaining:
            self.noise_multiplier = least_noise(
                self._epsilon, self._delta, self._rate, remaining, self._planned_after
            )

    def _steps(self, context: Context, started: List[bool]) -> Iterator[StepReport]:
        started.append(True)
        is_over = self._done == self._end_of(self._epochs)
        self._done = self._first if is_over else self._done
        self._share_ledger()
        with self.ledger.exclusive():
            if is_over or self.ledger.history != self._planned_after:
                self._choose_noise()
            for epoch, _ in self._remaining():
                yield from self._epoch(context, epoch)

    def _epoch(self, context: Context, epoch: int) -> Iterator[StepReport]:
        self._data.begin_epoch()
        if self._replicas.workers > 1:
            self._replicas.check_alike(
                [self._data.checksum()],
                "hold different examples, or hold them in different orders, so one might be in a "
                "batch twice. Give each of them the same data, without shuffling or randomness.",
            )
        end = self._end_of(epoch + 1)
        items = self._batches(range(self._done, end))
        with contextlib.closing(read_ahead(items) if self._data.is_slow else items) as batches:  # type: ignore[type-var]
            while self._done < end:
                figures, logs = self._take_step(context, iter(batches.__next__, None))
                account = self._planned_after, self._delta, self._epsilon or math.inf
                report = StepReport((self._done, epoch, self._done == end), figures, account)
                report._logs = logs
                self._warn_of(report)
                yield report

    def _batches(self, steps: range) -> Iterator[Optional[List[tuple]]]:
        """Yield this worker's parts, and None after each batch."""
        replicas, sampler = self._replicas, Sampler(self._count, self._rate, self._seed)
        for step in steps:
            positions = sampler.draw(step)
            own = positions[positions % replicas.workers == replicas.worker]
            yield from self._data.parts(own, self._at_once * replicas.count)
            yield None

    def _take_step(self, context: Context, batch: Iterator[Any]) -> Tuple[np.ndarray, Any]:
        labels = "model", self._done, self._replicas.worker
        keys = (host_key(self._seed, *labels, number) for number in itertools.count())
        figures, logs = [np.zeros([0, 3])], {}
        self._step.begin(context)
        for part in itertools.chain.from_iterable(batch):
            outcome = self._step.add(context, part, keys)
            figures, logs = figures + outcome.figures, outcome.logs
        self._step.end(context, self._spare, keys)
        self.ledger.record(self.noise_multiplier, self._rate)  # before any weight can show the step
        deviation = self.noise_multiplier and self.noise_multiplier * context.rule.sensitivity
        key = host_key(self._seed, "noise", self._done)
        self._step.update(context, key, deviation, self._batch_size)
        self._done, self._planned_after = self._done + 1, self.ledger.history
        return self._replicas.gathered(np.concatenate(figures)), logs

    def _warn_of(self, report: StepReport) -> None:
        if report.not_finite and not self._has_warned:
            self._has_warned = True
            callers.warn(
                f"In step {report.step}, the gradients of {report.not_finite} of {report.examples} "
                "examples were not finite, and counted as zero. Look for NaN in the data, or use "
                "tso.gradients(..., check_numerics=True) to find the op. 'not_finite' counts them "
                "from now on.",
                SafetyWarning,
            )


def _warn_unless(started: List[bool]) -> None:
    if not started:
        callers.warn(
            "trainer.run() took no step, since nothing iterated over it. Write "
            "`for report in trainer.run(): ...`.",
            SafetyWarning,
        )
