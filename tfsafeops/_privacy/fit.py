"""`fit_private`."""

import functools
import math
from typing import Any, Callable, Dict, Iterable, Iterator, List, Mapping, Optional, Sequence, Union

import numpy as np

from tfsafeops._privacy import arguments, fit_data, noise
from tfsafeops._privacy.accounting import compute_epsilon, compute_noise_multiplier
from tfsafeops._privacy.optimizer import is_private
from tfsafeops._privacy.progress import Progress
from tfsafeops._privacy.sampling import Sampler, generator, take
from tfsafeops._privacy.step import step_for
from tfsafeops._tf import callers, tf, training
from tfsafeops._tf.keras import KERAS_3, keras, require_tensorflow_backend
from tfsafeops._tf.variables import is_eager_outside
from tfsafeops.errors import InvalidArgumentError, SafetyWarning, UnsupportedGraphError

Logs = Dict[str, Any]


def fit_private(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    clip_norm: Union[float, Sequence[float]],
    batch_size: float,
    epochs: int,
    delta: float,
    epsilon: Optional[float] = None,
    noise_multiplier: Optional[float] = None,
    examples_at_once: Optional[int] = None,
    seed: Optional[int] = None,
    sample_weight: Any = None,
    class_weight: Optional[Mapping[int, float]] = None,
    validation_data: Any = None,
    validation_split: float = 0.0,
    callbacks: Optional[Sequence[Any]] = None,
    verbose: Union[int, str] = "auto",
) -> Any:
    """Train a compiled Keras model by DP-SGD on Poisson batches, and return its `History`.

    The history also has "epsilon": what this call had spent by the end of each epoch. The weights
    are private; the training loss and metrics are not. The model stays a stock model.

    Args:
        x, y: NumPy arrays, or lists or dicts of them, with the examples on axis 0.
        clip_norm: the largest L2 norm of an example's gradient, or a list with one bound for each
            of `model.trainable_weights`.
        batch_size: the mean size of a batch.
        epochs: there are `epochs * len(x) // batch_size` steps.
        delta: the other half of the (epsilon, delta) guarantee.
        epsilon: what the whole run may spend. The noise is then the least that keeps to it.
        noise_multiplier: in place of `epsilon`, the noise's standard deviation over `clip_norm`.
        examples_at_once: the most examples in memory at one time. It does not change the result.
        seed: makes the batches and the noise repeatable, for tests.

    The other arguments are those of `Model.fit`.
    """
    trainee = _checked_model(model)
    data, count, validation = fit_data.training_and_validation(
        (x, y, sample_weight), class_weight, validation_data, validation_split
    )
    if y is None and getattr(model, "loss", None) and not trainee.overrides("compute_loss"):
        raise InvalidArgumentError("y is None, but the model is compiled with a loss. Pass y.")
    rate = arguments.sampling_rate("batch_size", batch_size, count)
    epochs = arguments.whole_number("epochs", epochs)
    at_once = count if examples_at_once is None else examples_at_once
    at_once, seed = (
        arguments.whole_number("examples_at_once", at_once),
        arguments.checked_seed(seed),
    )
    steps = int(epochs * count // batch_size)
    account: Dict[str, Any] = {"sampling_rate": rate, "delta": delta}
    multiplier = _multiplier(epsilon, noise_multiplier, steps=steps, **account)
    spent = functools.partial(compute_epsilon, noise_multiplier=multiplier, **account)
    budget = spent(steps=steps)
    clip_norm = noise.checked_clip_norm(clip_norm, multiplier > 0, tensors=False)
    progress = Progress(verbose, epochs)
    given = _checked_callbacks(callbacks)

    data, dtypes = trainee.standardized(data)
    step = step_for(trainee, data, dtypes, clip_norm)
    _warn_of_monitors(given, step.metric_names)
    evaluated_at_once = min(math.ceil(batch_size), at_once)
    _try_validation(trainee, validation, evaluated_at_once)
    sampler, keys = Sampler(count, rate, seed), generator(seed, stream=1)
    stddev = noise.deviation(clip_norm, multiplier)

    def train() -> Logs:
        parts = _parts(data, sampler.draw(), at_once)
        return step.run(parts, noise.draw_key(keys), stddev, batch_size)

    names = [*step.metric_names, *(f"val_{name}" for name in step.metric_names if validation)]
    calls = trainee.callbacks(
        given,
        [*names, "epsilon"],
        epochs=epochs,
        steps=math.ceil(count / batch_size),
        verbose=progress.verbose,
        do_validation=validation is not None,
        batch_size=batch_size,
        samples=count,
    )
    # Fewer steps spend no more than all of them do, whatever the accountant's rounding.
    run = _Run(trainee, calls, progress, train, lambda done: min(spent(steps=done), budget))
    ends = (int(epoch * count // batch_size) for epoch in range(1, epochs + 1))
    return run.fit(ends, step.metric_names, validation, evaluated_at_once)


class _Run:
    """The loop of `fit`. A callback may stop it, but nothing makes it longer."""

    def __init__(
        self,
        trainee: training.Trainee,
        calls: Any,
        progress: Progress,
        train: Callable[[], Logs],
        spent: Callable[[int], float],
    ) -> None:
        self._trainee, self._model, self._calls = trainee, trainee.model, calls
        self._progress, self._train, self._spent = progress, train, spent
        self._steps = 0

    def fit(self, ends: Iterable[int], names: List[str], validation: Any, batch_size: int) -> Any:
        history, logs = self._model.history, {}
        self._model.stop_training = False
        self._calls.on_train_begin()
        for epoch, end in enumerate(ends):
            first = self._steps
            logs = {**dict.fromkeys(names, math.nan), **self._train_epoch(epoch, end)}
            if validation is not None:
                logs.update(self._validate(validation, batch_size))
            logs["epsilon"] = self._spent(self._steps)
            self._progress.end(self._steps - first, logs)
            self._trainee.reset_metrics()  # a checkpoint may hold them
            self._calls.on_epoch_end(epoch, logs)
            if self._model.stop_training:
                break
        self._trainee.finish()
        self._calls.on_train_end(logs)
        self._model.history = history
        return history

    def _train_epoch(self, epoch: int, end: int) -> Logs:
        """Return the metrics, unless all batches were empty."""
        logs: Logs = {}
        self._trainee.reset_metrics()
        self._progress.begin(epoch, end - self._steps)
        self._calls.on_epoch_begin(epoch)
        committed = {"epsilon": self._spent(end)}  # an account of each step would be slow
        for batch in range(end - self._steps):
            self._calls.on_train_batch_begin(batch, {})
            logs.update(self._train())
            self._steps += 1
            self._calls.on_train_batch_end(batch, dict(logs))
            self._progress.advance(batch + 1, {**logs, **committed})
            if self._model.stop_training:
                break
        return logs

    def _validate(self, data: fit_data.Data, batch_size: int) -> Logs:
        is_stopped = self._model.stop_training  # which TensorFlow 1's `evaluate` resets
        logs = _evaluate(self._trainee, data, batch_size, self._calls)
        self._model.stop_training = self._model.stop_training or is_stopped
        return {f"val_{name}": value for name, value in logs.items()}


def _evaluate(trainee: training.Trainee, data: fit_data.Data, batch_size: int, calls: Any) -> Logs:
    return trainee.evaluate(data, None if fit_data.comes_in_batches(data) else batch_size, calls)


def _try_validation(trainee: training.Trainee, data: Any, batch_size: int) -> None:
    """Fail now, and not once an epoch's epsilon is spent."""
    batch = data and fit_data.first_batch(data, batch_size)
    if batch is not None:
        try:
            _evaluate(trainee, batch, batch_size, None)
        except (AttributeError, IndexError, TypeError, ValueError, tf.errors.OpError) as error:
            raise InvalidArgumentError(
                f"The model cannot be evaluated on validation_data: {error}\nPass (x, y) or "
                "(x, y, sample_weight), in the form of the training data."
            ) from error


def _parts(data: Any, positions: np.ndarray, at_once: int) -> Iterator[Any]:
    """Yield a batch in parts of even size. An empty one has none, so it never meets the model."""
    count = math.ceil(len(positions) / at_once)
    for part in np.array_split(positions, count) if count else ():
        yield take(data, part)


def _multiplier(epsilon: Optional[float], noise_multiplier: Optional[float], **run: Any) -> float:
    if (epsilon is None) == (noise_multiplier is None):
        raise InvalidArgumentError(
            f"{'Neither' if epsilon is None else 'Each'} of epsilon and noise_multiplier is given. "
            "Pass one: epsilon, for the noise to follow from it, or else noise_multiplier."
        )
    if epsilon is None:
        return arguments.number("noise_multiplier", noise_multiplier, zero=True)
    return compute_noise_multiplier(epsilon=epsilon, **run)


def _checked_model(model: Any) -> training.Trainee:
    if keras is None or not isinstance(model, keras.layers.Layer) or not hasattr(model, "fit"):
        raise InvalidArgumentError(
            f"model is a {type(model).__module__}.{type(model).__name__}. Pass a model of "
            "tf.keras; for any other, use tso.private_optimizer."
        )
    require_tensorflow_backend("tso.fit_private")
    optimizer = getattr(model, "optimizer", None)
    if not hasattr(optimizer, "apply_gradients") or is_private(optimizer):
        raise InvalidArgumentError(
            "The model has no plain optimizer of tf.keras. Call model.compile(optimizer, loss) "
            "first; fit_private adds the clipping and the noise."
        )
    trainee = training.trainee_of(model)
    by_hand = "Write the loop with tso.private_optimizer and tso.poisson_batches."
    if trainee.overrides("train_step"):
        raise UnsupportedGraphError(
            f"{type(model).__name__} has its own train_step, which fit_private would pass over. "
            f"Put the loss in compute_loss or add_loss. Or else: {by_hand}"
        )
    if trainee.is_distributed:
        raise UnsupportedGraphError(f"fit_private runs under no distribution strategy. {by_hand}")
    if not tf.executing_eagerly() and (KERAS_3 or is_eager_outside()):
        raise InvalidArgumentError("Call fit_private where you would call fit: in eager mode.")
    layers = [each for each in trainee.layers[::-1] if not isinstance(each, keras.metrics.Metric)]
    stateful = [layer.name for layer in layers if getattr(layer, "stateful", False)]
    if stateful:
        raise UnsupportedGraphError(
            f"The layer '{stateful[0]}' is stateful, so it hands one example's state to the "
            "example in its place in the next batch. Make it with stateful=False."
        )
    return trainee


def _checked_callbacks(callbacks: Any) -> List[Any]:
    given = [each for each in tf.nest.flatten(getattr(callbacks, "callbacks", callbacks)) if each]
    for callback in given:
        if not hasattr(callback, "set_model"):
            raise InvalidArgumentError(f"callbacks holds {callback!r}. Pass Keras callbacks.")
        if any("BackupAndRestore" in kind.__name__ for kind in type(callback).__mro__):
            raise InvalidArgumentError(
                "BackupAndRestore would resume from weights whose epsilon this call cannot count. "
                "Use ModelCheckpoint, and give tso.compute_epsilon the steps of all your calls."
            )
    return given


def _warn_of_monitors(callbacks: List[Any], names: List[str]) -> None:
    for callback in callbacks:
        if getattr(callback, "monitor", None) in names and getattr(
            callback, "save_best_only", True
        ):
            callers.warn(
                f"{type(callback).__name__} steers the run by '{callback.monitor}', which is "
                "measured on the training data without noise, so epsilon does not cover its "
                "choices. Monitor a metric of public validation data.",
                SafetyWarning,
            )
