"""Keras' progress bar, with the epsilon spent."""

from typing import Any, Dict

import numpy as np

from tfsafeops._tf.keras import keras
from tfsafeops.errors import InvalidArgumentError


class Progress:
    """`verbose` is as in `fit`: 0 shows nothing, 1 a bar, and 2 a line for each epoch."""

    def __init__(self, verbose: Any, epochs: int) -> None:
        if verbose not in ("auto", 0, 1, 2):
            raise InvalidArgumentError(f'verbose is {verbose!r}. Pass 0, 1, 2 or "auto".')
        self.verbose, self._epochs = 1 if verbose == "auto" else int(verbose), epochs
        self.is_live = self.verbose == 1
        self._bar: Any = None

    def begin(self, epoch: int, steps: int) -> None:
        if self.verbose:
            print(f"Epoch {epoch + 1}/{self._epochs}")
            self._bar = keras.utils.Progbar(steps, verbose=self.verbose)

    def advance(self, done: int, logs: Dict[str, Any]) -> None:
        if self.is_live and done < self._bar.target:  # the last line waits for validation
            self._show(done, logs)

    def end(self, done: int, logs: Dict[str, Any]) -> None:
        if self.verbose:
            self._bar.target = done
            self._show(done, logs)

    def _show(self, done: int, logs: Dict[str, Any]) -> None:
        self._bar.stateful_metrics.update(logs)  # they are means over the epoch already
        self._bar.update(
            done, [(name, value) for name, value in logs.items() if not np.ndim(value)]
        )
