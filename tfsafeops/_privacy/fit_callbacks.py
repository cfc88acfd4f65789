"""Keras callbacks, which may show a private run's unprotected figures and may not steer by them.

If the time at which a run stops, its learning rate or the weights that it keeps followed the
training loss, the weights would tell of the examples without noise.
"""

import contextlib
import functools
import operator
import os
import string
from typing import Any, Callable, Collection, Dict, Iterator, List, NoReturn, Optional, Set

import numpy as np

from tfsafeops._tf import scopes, tf, training
from tfsafeops._tf.keras import keras
from tfsafeops.errors import InvalidArgumentError

Logs = Dict[str, Any]

_LOGGERS = {"BaseLogger", "CSVLogger", "History", "ProgbarLogger", "RemoteMonitor", "TensorBoard"}
_BASES = {"Callback", "LambdaCallback", "TensorBoardVersionSelector", "object"}
_CHANGES = ("set_weights", "load_weights", "save", "save_weights", "export")
_TESTS = {"less", "less_equal", "greater", "greater_equal", "isnan", "isinf", "isfinite"}
_UNPROTECTED = "is measured on the private data without noise, so epsilon would not cover"
_MONITOR = (
    "Monitor a metric of public validation_data instead. Neither the training arrays nor a "
    "validation_split count as such."
)


class Callbacks:
    """Hands each callback the figures that it may have.

    Keras' own loggers get all. Its other callbacks, and any with a `monitor`, get the public ones.
    The rest get all, but one that has read an unprotected figure may then change nothing.
    """

    def __init__(self, given: Any, trainee: training.Trainee) -> None:
        listed = tf.nest.flatten(getattr(given, "callbacks", given))
        self.given = [each for each in listed if each is not None]
        for callback in self.given:
            if not hasattr(callback, "set_model"):
                raise InvalidArgumentError(f"callbacks holds {callback!r}. Pass Keras callbacks.")
            if _is_a(callback, "TerminateOnNaN"):
                raise InvalidArgumentError(
                    f"TerminateOnNaN stops the run by the loss, which {_UNPROTECTED} that choice. "
                    "Leave it out: an example that is not finite counts as zero, and 'not_finite' "
                    "in the history says how many there were."
                )
        self.backups = [each for each in self.given if _is_a(each, "BackupAndRestore")]
        self.may_save = not all(map(_only_logs, self.given))
        self._trainee = trainee
        self._watches = {id(each): _Watch(each, trainee) for each in self.given}

    def check_monitors(self, unprotected: Collection[str]) -> None:
        for callback in self.given:
            monitor, path = getattr(callback, "monitor", None), getattr(callback, "filepath", "")
            if monitor in list(unprotected) and getattr(callback, "save_best_only", True):
                raise InvalidArgumentError(
                    f"{type(callback).__name__} steers the run by '{monitor}', which "
                    f"{_UNPROTECTED} its choices. {_MONITOR}"
                )
            fields = string.Formatter().parse(path) if _is_a(callback, "ModelCheckpoint") else ()
            for name in [name for _, name, _, _ in fields if name in unprotected]:
                raise InvalidArgumentError(
                    f"ModelCheckpoint would put '{name}' into a file's name, but that figure "
                    f"{_UNPROTECTED} it. Name the files by the epoch, or by a public metric."
                )

    def check_ledger(self, path: Any) -> None:
        for callback in self.backups:
            folder = os.path.realpath(str(callback.backup_dir)) + os.sep
            if path is None or str(path).startswith(folder):
                raise InvalidArgumentError(
                    "BackupAndRestore resumes from weights whose epsilon only a ledger on disk can "
                    "count. Pass ledger=tso.Ledger(path), with a path outside backup_dir, which "
                    "Keras deletes at the end."
                )

    def call(
        self,
        hook: str,
        number: Optional[int],
        logs: Logs,
        unprotected: Optional[Set[str]] = None,
        but: Collection[Any] = (),
    ) -> None:
        """Call a hook of each. What one adds to `logs`, the later ones get."""
        unprotected = set() if unprotected is None else unprotected
        leading = [] if number is None else [number]
        for callback in (each for each in self.given if each not in but):
            watch = self._watches[id(callback)]
            if _only_logs(callback):
                own = dict(logs)
            elif _steers(callback):
                own = {name: each for name, each in logs.items() if name not in unprotected}
            else:
                own = _WatchedLogs(logs, unprotected, watch)
            with watch.in_hook():
                getattr(callback, hook)(*leading, own)
            added = {name: each for name, each in dict.items(own) if name not in logs}
            logs.update(added)
            unprotected.update(added if watch.has_read else ())

    def relay(self) -> List[Any]:
        """Return what `evaluate` takes, to pass on the batches of public validation data."""
        found = keras.callbacks.Callback()
        for hook in ("on_test_batch_begin", "on_test_batch_end"):
            setattr(found, hook, lambda n, logs=None, h=hook: self.call(h, n, dict(logs or {})))
        return [found] if self.given else []


class _Watch:
    """Raises if a callback that has read an unprotected figure changes the run or the model."""

    def __init__(self, callback: Any, trainee: training.Trainee) -> None:
        self._name, self._trainee = type(callback).__name__, trainee
        self._guards: Optional[contextlib.ExitStack] = None
        self.has_read = ""

    @contextlib.contextmanager
    def in_hook(self) -> Iterator[None]:
        with contextlib.ExitStack() as self._guards:
            try:
                if self.has_read:
                    self._guard(self._guards)
                yield
            finally:
                self._guards = None

    def note_read(self, name: str) -> None:
        if not self.has_read:
            self.has_read = name
            if self._guards is not None:
                self._guard(self._guards)

    def check_test(self) -> None:
        if self._guards is not None:
            self._refuse("tests its value")

    def _guard(self, guards: contextlib.ExitStack) -> None:
        model = self._trainee.model
        before = model.stop_training, self._trainee.learning_rate()

        def check(error: Any, *_: Any) -> None:
            if error is None and before != (model.stop_training, self._trainee.learning_rate()):
                self._refuse("stops the run or sets the learning rate")

        guards.push(check)
        for method in _CHANGES:
            refuse = functools.partial(self._refuse, f"calls model.{method}")
            guards.enter_context(scopes.shadowed(model, method, refuse))

    def _refuse(self, action: str, *_: Any, **__: Any) -> NoReturn:
        raise InvalidArgumentError(
            f"The callback {self._name} reads '{self.has_read}' and {action}. That figure "
            f"{_UNPROTECTED} a choice that follows from it. {_MONITOR} If it only shows the "
            "figure, do so in a callback that does nothing else, or use CSVLogger."
        )


class _Figure(float):
    """A float that can be shown and stored, and that no callback can compare."""

    watch: _Watch

    def _compare(self, test: Callable[[float, Any], bool], other: Any) -> bool:
        self.watch.check_test()
        return test(float(self), other)

    __lt__: Any = functools.partialmethod(_compare, operator.lt)
    __le__: Any = functools.partialmethod(_compare, operator.le)
    __gt__: Any = functools.partialmethod(_compare, operator.gt)
    __ge__: Any = functools.partialmethod(_compare, operator.ge)

    def __array_ufunc__(self, function: np.ufunc, method: str, *given: Any, **options: Any) -> Any:
        if function.__name__ in _TESTS:
            self.watch.check_test()
        plain = [float(each) if isinstance(each, _Figure) else each for each in given]
        return getattr(function, method)(*plain, **options)

    def __reduce__(self) -> Any:
        return float, (float(self),)


class _WatchedLogs(dict):
    def __init__(self, logs: Logs, unprotected: Set[str], watch: _Watch) -> None:
        super().__init__(logs)
        self._unprotected, self._watch = unprotected, watch

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if name not in self._unprotected:
            return value
        self._watch.note_read(name)
        if not isinstance(value, float):
            return value
        figure = _Figure(value)
        figure.watch = self._watch
        return figure

    def __iter__(self) -> Iterator[str]:  # or `dict(logs)` would not ask for each item
        return super().__iter__()

    def __reduce__(self) -> Any:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self.copy())

    def copy(self) -> Logs:
        return {name: self[name] for name in self}

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def pop(self, name: str, *default: Any) -> Any:
        found = self.get(name, *default) if default else self[name]
        super().pop(name, None)
        return found


def _is_a(callback: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(callback).__mro__)


def _only_logs(callback: Any) -> bool:
    return training.is_keras_own(type(callback)) and type(callback).__name__ in _LOGGERS


def _steers(callback: Any) -> bool:
    stock = {kind.__name__ for kind in type(callback).__mro__ if training.is_keras_own(kind)}
    return hasattr(callback, "monitor") or bool(stock - _LOGGERS - _BASES)
