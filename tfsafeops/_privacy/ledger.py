"""The record of the private steps that a model has taken, in memory or in a file."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any, Iterable, Iterator, Optional, Sequence, Tuple

import filelock

from tfsafeops._privacy.accounting import Steps, epsilon_of
from tfsafeops.errors import InvalidArgumentError

_FORMAT, _VERSION = "tfsafeops ledger", 1


class Ledger:
    """What private training has spent so far.

    Args:
        path: a JSON file, which is read if it exists. Each step is recorded there before it
            changes a weight, so the file never holds less than was spent, however a run ends.
    """

    def __init__(self, path: Any = None) -> None:
        if not (path is None or isinstance(path, (str, os.PathLike))):
            raise InvalidArgumentError(f"path is {path!r}. Pass the name of a JSON file, or None.")
        self.path = None if path is None else Path(os.path.realpath(os.path.expanduser(path)))
        self._history: Tuple[Steps, ...] = ()
        self._is_in_use = False
        self._catch_up()

    @property
    def steps(self) -> int:
        """The number of steps that have been taken."""
        return _count(self.history)

    def epsilon(self, delta: float) -> float:
        """Return an upper bound on the epsilon that all the steps have spent together."""
        return epsilon_of(self.history, delta)

    @property
    def history(self) -> Tuple[Steps, ...]:
        if not self._is_in_use:
            self._catch_up()
        return self._history

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keep all other runs from the ledger. The system lifts the lock if this process dies."""
        with contextlib.ExitStack() as held:
            if self._is_in_use:
                raise self._in_use()
            if self.path is not None:
                held.callback(self._locked(self.path).release)
            self._catch_up()
            self._is_in_use = True
            held.callback(setattr, self, "_is_in_use", False)
            yield

    def record(self, noise_multiplier: float, sampling_rate: float) -> None:
        """Count one more step. A file has it on disk when this returns."""
        step, history = Steps(float(noise_multiplier), float(sampling_rate), 1), self._history
        if history and history[-1][:2] == step[:2]:
            step, history = step._replace(count=history[-1].count + 1), history[:-1]
        if self.path is not None:
            _write(self.path, (*history, step))
        self._history = (*history, step)

    def adopt(self, history: Iterable[Sequence[Any]]) -> None:
        """Take over the history of a copy of this ledger, if that has more steps."""
        copied = tuple(Steps(float(noise), float(rate), int(n)) for noise, rate, n in history)
        self._history = max(self._history, copied, key=_count)

    def __reduce__(self) -> Any:
        return Ledger, (self.path and str(self.path),), [tuple(each) for each in self._history]

    __setstate__ = adopt

    def __repr__(self) -> str:
        return f"<Ledger of {self.steps} steps{f' in {self.path}' if self.path else ''}>"

    def _catch_up(self) -> None:
        saved = None if self.path is None else _read(self.path)
        if saved is not None and _count(saved) < _count(self._history):
            raise InvalidArgumentError(
                f"The ledger {self.path} has {_count(saved):,} steps, but it had "
                f"{_count(self._history):,}, so an older copy has replaced it. Put the newer back."
            )
        self._history = saved or self._history

    def _locked(self, path: Path) -> Any:
        lock = filelock.FileLock(f"{path}.lock")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise self._in_use() from None
        except OSError as error:
            raise InvalidArgumentError(
                f"The ledger {path} cannot be written ({error}). Pass a path in a writable folder."
            ) from None
        return lock

    def _in_use(self) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"Another run is writing {f'the ledger {self.path}' if self.path else 'this ledger'}, "
            "and two at once would each miss what the other spends. Wait for it to end, or stop it."
        )


def _count(history: Tuple[Steps, ...]) -> int:
    return sum(each.count for each in history)


def _checksum(history: Tuple[Steps, ...]) -> str:
    numbers = [[float(noise).hex(), float(rate).hex(), count] for noise, rate, count in history]
    return hashlib.sha256(json.dumps(numbers).encode()).hexdigest()


def _read(path: Path) -> Optional[Tuple[Steps, ...]]:
    try:
        saved = json.loads(path.read_bytes())
        is_newer = saved["format"] == _FORMAT and saved["version"] > _VERSION
        history = () if is_newer else tuple(Steps(**each) for each in saved["steps"])
        header = saved["format"], saved["version"], saved.get("checksum")
        if header == (_FORMAT, _VERSION, _checksum(history)):
            return history
        cause = "a later tfsafeops wrote it" if is_newer else "its checksum or version is wrong"
    except FileNotFoundError:
        return None
    except OSError as error:
        cause = str(error.strerror)
    except ValueError as error:
        cause = f"it is not whole JSON: {error}"
    except (KeyError, TypeError):
        cause = "it lacks a ledger's fields"
    raise InvalidArgumentError(
        f"{path} cannot be read as a ledger ({cause}), so what has been spent is unknown. It is "
        "left as it is. Put an undamaged copy in its place, or pass a new path for a new model."
    )


def _write(path: Path, history: Tuple[Steps, ...]) -> None:
    """Replace the file in one move, so that no crash leaves half of it."""
    saved = {
        "format": _FORMAT,
        "version": _VERSION,
        "steps": [each._asdict() for each in history],
        "checksum": _checksum(history),
    }
    partial = f"{path}.tfsafeops-partial"
    with open(partial, "w", encoding="utf-8") as file:
        file.write(json.dumps(saved, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)
