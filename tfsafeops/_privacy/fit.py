"""`fit_private`: Keras' loop of epochs, validation and callbacks around a `PrivateTrainer`."""

import contextlib
import math
import weakref
from typing import Any, Dict, Iterator, List, Mapping, Optional, Sequence, Set, Union

import numpy as np

from tfsafeops._privacy import fit_data
from tfsafeops._privacy.fit_callbacks import Callbacks, Logs
from tfsafeops._privacy.fit_data import Validation
from tfsafeops._privacy.fit_model import ModelLoss
from tfsafeops._privacy.ledger import Ledger
from tfsafeops._privacy.progress import Progress
from tfsafeops._privacy.trainer import ClipNorm, PrivateTrainer, StepReport
from tfsafeops._tf import callers, tf, tracing, training
from tfsafeops._tf.keras import keras
from tfsafeops.errors import InvalidArgumentError, SafetyWarning

_FOR_TUNING = ("clipped", "median_norm", "not_finite")
_LEDGERS: "weakref.WeakKeyDictionary[Any, Ledger]" = weakref.WeakKeyDictionary()


def fit_private(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    clip_norm: ClipNorm,
    batch_size: float,
    epochs: int,
    delta: float,
    epsilon: Optional[float] = None,
    noise_multiplier: Optional[float] = None,
    examples_at_once: Optional[int] = None,
    ledger: Optional[Ledger] = None,
    initial_epoch: int = 0,
    seed: Optional[int] = None,
    sample_weight: Any = None,
    class_weight: Optional[Mapping[int, float]] = None,
    validation_data: Any = None,
    validation_split: float = 0.0,
    callbacks: Optional[Sequence[Any]] = None,
    verbose: Union[int, str] = "auto",
) -> Any:
    """Train a compiled Keras model by DP-SGD on Poisson batches, and return its `History`.

    The weights are private, and the model stays a stock model. The history's "epsilon" is what all
    calls on this model had spent by the end of each epoch. Its other figures are unprotected: the
    loss and the metrics, the share of examples "clipped", their "median_norm" before clipping, and
    the number that were "not_finite". `history.params` holds the "noise_multiplier".

    Args:
        x, y: NumPy arrays, or lists or dicts of them, with the examples on axis 0. Or `x` is an
            object with a length whose `[i]` is `(x, y)` or `(x, y, weight)` for one example, or a
            finite `tf.data.Dataset` of such examples.
        clip_norm: the largest L2 norm of an example's gradient; a list with one for each of
            `model.trainable_weights`; or "auto", which divides each gradient by its norm plus 0.01.
        ledger: the `Ledger` of what the model has spent. Without one, the model object keeps its
            own, or the last that it was given, for as long as it lives.

    The other arguments are those of `PrivateTrainer` and of `Model.fit`.
    """
    objective = ModelLoss(model)
    trainee, progress = objective.trainee, Progress(verbose, epochs)
    calls = Callbacks(callbacks, trainee)
    ledger = _ledger_of(model, ledger)
    calls.check_ledger(getattr(ledger, "path", None))
    given = x, y, sample_weight
    data, validation = fit_data.training_and_validation(given, validation_data, validation_split)
    data = fit_data.as_the_model_takes_it(data, trainee, class_weight, seed)
    with tracing.scope_of(tracing.strategy_of([model])):
        example, steps_done = data.example(0), 0
        for backup in calls.backups:
            backup.set_model(model)
            backup.on_train_begin()
            initial_epoch, steps_done = trainee.restored_place(initial_epoch)
        trainer = PrivateTrainer(
            objective,
            model.optimizer,
            data,
            clip_norm=clip_norm,
            batch_size=batch_size,
            epochs=epochs,
            delta=delta,
            epsilon=epsilon,
            noise_multiplier=noise_multiplier,
            examples_at_once=examples_at_once,
            ledger=ledger,
            initial_epoch=initial_epoch,
            seed=seed,
        )
        trainer._skip(steps_done)
        objective.check_weights(example)
        size = min(math.ceil(batch_size), int(examples_at_once or len(data)))
        loop = _Loop(trainer, trainee, calls, progress, validation, trainee.batch_size or size)
        params = {"epochs": int(epochs), "steps": math.ceil(len(data) / batch_size)}
        try:
            return loop.fit({**params, "batch_size": batch_size, "samples": len(data)})
        finally:
            _LEDGERS[model] = trainer.ledger
            model.history = loop.history
            trainee.reset_metrics()  # or a saved model would hold their totals


def _ledger_of(model: Any, given: Optional[Ledger]) -> Optional[Ledger]:
    own = _LEDGERS.get(model)
    if own and isinstance(given, Ledger) and given.path and given.steps < own.steps:
        callers.warn(
            f"This model has taken {own.steps} private steps, but {given.path} holds {given.steps}"
            ". Unless the model has new weights since, epsilon will be too small: pass the same "
            "ledger to all calls, from the first one on.",
            SafetyWarning,
        )
    return own if given is None else given


class _Loop:
    """A callback may stop it, but nothing makes it longer."""

    def __init__(
        self,
        trainer: PrivateTrainer,
        trainee: training.Trainee,
        calls: Callbacks,
        progress: Progress,
        validation: Optional[Validation],
        batch_size: int,
    ) -> None:
        self._trainer, self._trainee, self._model = trainer, trainee, trainee.model
        self._calls, self._progress = calls, progress
        self._validation, self._batch_size = validation, batch_size
        self._session = trainee.session()
        others = [*trainer._step.log_names, *trainee.distributed_logs()]
        self._names = list(dict.fromkeys(["loss", *others, *_FOR_TUNING]))
        self._unprotected: Set[str] = set(self._names)
        self.history = keras.callbacks.History()

    def fit(self, params: Dict[str, Any]) -> Any:
        validated = [f"val_{name}" for name in self._try_validation()]
        if self._validation is not None and self._validation.is_private:
            self._unprotected.update(validated)
        self._calls.check_monitors(self._unprotected)
        params.update(
            noise_multiplier=self._trainer.noise_multiplier,
            metrics=[*self._names, *validated, "epsilon"],
            verbose=self._progress.verbose,
            do_validation=self._validation is not None,
        )
        # Until the end, a callback finds only the public figures in `model.history`.
        public = self._model.history = keras.callbacks.History()
        for each in (*self._calls.given, self.history, public):
            if each not in self._calls.backups:
                each.set_model(self._model)
            each.set_params(dict(params))
        self.history.on_train_begin()
        public.on_train_begin()
        self._model.stop_training, logs = False, {}
        self._calls.call("on_train_begin", None, {}, but=self._calls.backups)
        with contextlib.closing(self._trainer.run(self._session)) as reports:  # type: ignore[type-var]
            for epoch, steps in self._trainer._remaining():
                logs = self._epoch(epoch, steps, reports)
                self.history.on_epoch_end(epoch, logs)
                public.on_epoch_end(epoch, {n: logs[n] for n in logs if n not in self._unprotected})
                if self._model.stop_training:
                    break
        self._trainee.finish()
        self._calls.call("on_train_end", None, dict(logs), self._unprotected)
        return self.history

    def _epoch(self, epoch: int, steps: range, reports: Iterator[StepReport]) -> Logs:
        trainee, calls, tally = self._trainee, self._calls, _Tally(self._names)
        self._progress.begin(epoch, len(steps))
        calls.call("on_epoch_begin", epoch, {})
        trainee.reset_metrics()  # a callback may have evaluated the model
        # An account of each step would be slow, so the bar shows where the epoch will end.
        ahead = (
            {"epsilon": self._trainer._epsilon_after(len(steps))} if self._progress.is_live else {}
        )
        # A callback may save the model, so between steps its metrics hold nothing.
        blank = totals = trainee.metric_state() if calls.may_save else []
        for done, batch in enumerate(steps, 1):
            calls.call("on_train_batch_begin", batch, {})
            trainee.set_state(totals)
            report = next(reports)
            logs = tally.add(report, trainee.distributed_logs())
            totals = blank and trainee.metric_state()
            trainee.set_state(blank)
            calls.call("on_train_batch_end", batch, dict(logs), self._unprotected)
            self._progress.advance(done, {**logs, **ahead})
            if self._model.stop_training:
                break
        trainee.reset_metrics()
        logs = {**tally.whole(), **self._validate(), "epsilon": report.epsilon}
        self._progress.end(done, logs)
        calls.call("on_epoch_end", epoch, logs, self._unprotected)
        return logs

    def _validate(self) -> Logs:
        if self._validation is None:
            return {}
        is_private = self._validation.is_private
        self._calls.call("on_test_begin", None, {})
        logs = self._evaluate(self._validation, [] if is_private else self._calls.relay())
        self._calls.call("on_test_end", None, dict(logs), set(logs) if is_private else None)
        named = {f"val_{name}": value for name, value in logs.items()}
        self._unprotected.update(named if is_private else ())
        return named

    def _try_validation(self) -> Logs:
        """Fail now, and not once an epoch's epsilon is spent."""
        batch = self._validation and self._validation.first_batch(self._batch_size)
        try:
            return self._evaluate(batch, []) if batch else {}
        except (AttributeError, IndexError, TypeError, ValueError, tf.errors.OpError) as error:
            raise InvalidArgumentError(
                f"The model cannot be evaluated on validation_data: {error}\nPass (x, y) or "
                "(x, y, sample_weight) like the training arrays, or a data set of batches."
            ) from error

    def _evaluate(self, validation: Validation, calls: List[Any]) -> Logs:
        is_stopped = getattr(self._model, "stop_training", False)  # TensorFlow 1 resets it
        size = None if validation.comes_in_batches else self._batch_size
        logs = self._trainee.evaluate(validation.data, size, calls)
        self._trainee.reset_metrics()
        self._model.stop_training = getattr(self._model, "stop_training", False) or is_stopped
        return {name: _plain(value) for name, value in logs.items()}


class _Tally:
    """An epoch's figures so far."""

    def __init__(self, names: List[str]) -> None:
        self._logs: Logs = dict.fromkeys(names, math.nan)
        self._norms: List[np.ndarray] = []
        self._sums = np.zeros(4)

    def add(self, report: StepReport, metrics: Logs) -> Logs:
        finite = report.examples - report.not_finite
        self._norms.append(report._finite[:, 1])
        self._sums += [finite, finite and finite * report.loss, report.clipped, report.not_finite]
        count, loss, clipped, not_finite = self._sums.tolist()
        self._logs.update(
            {name: _plain(each) for name, each in {**report._logs, **metrics}.items()}
        )
        self._logs.update(
            loss=loss / count if count else math.nan,
            clipped=clipped / (count + not_finite) if count else math.nan,
            not_finite=not_finite,
        )
        if finite:
            self._logs["median_norm"] = report.median_norm
        return self._logs

    def whole(self) -> Logs:
        """Until now, the median was that of the last step."""
        norms = np.concatenate(self._norms)
        return {**self._logs, "median_norm": float(np.median(norms)) if norms.size else math.nan}


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value
