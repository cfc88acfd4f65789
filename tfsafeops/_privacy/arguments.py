"""Checking the numbers that private training is given."""

import math
from typing import Any, Optional

from tfsafeops._per_example.arguments import plain_number
from tfsafeops.errors import InvalidArgumentError

_ADVICE = {
    "accumulation_steps": "Pass how many calls make one update, 1 or more.",
    "batch_size": "Pass the mean number of examples in a batch.",
    "delta": "Pass a probability between 0 and 1, well below 1 / the number of examples.",
    "epochs": "Pass a whole number of passes over the data, 1 or more.",
    "epsilon": "Pass a positive, finite number, such as 3.",
    "examples_at_once": "Pass a whole number of examples, or None for the whole batch.",
    "expected_batch_size": "Pass the mean number of examples in a batch.",
    "initial_epoch": "Pass the number of epochs that are done already.",
    "noise_multiplier": "Pass the noise's deviation over clip_norm: a finite number, such as 1.1.",
    "sampling_rate": "Pass the expected batch size over the number of examples, in (0, 1].",
    "seed": "Pass a whole number of 0 or more, or None for fresh randomness.",
    "steps": "Pass a whole number of steps.",
    "validation_split": "Pass the share of the examples to hold out, from 0 to below 1.",
}


def number(
    name: str, value: Any, *, zero: bool = False, below: float = math.inf, most: float = math.inf
) -> float:
    """Return a positive, finite `value`, which may also be `zero` if that says so."""
    plain = plain_number(value)
    if plain is None or not (
        (plain > 0 or (zero and plain == 0)) and plain < below and plain <= most
    ):
        raise _refusal(name, value)
    return float(plain)


def whole_number(name: str, value: Any, *, zero: bool = False) -> int:
    if not number(name, value, zero=zero).is_integer():
        raise _refusal(name, value)
    return int(value)


def checked_seed(seed: Any) -> Optional[int]:
    return None if seed is None else whole_number("seed", seed, zero=True)


def sampling_rate(name: str, batch_size: Any, count: int) -> float:
    if number(name, batch_size) > count:
        raise InvalidArgumentError(
            f"{name} is {batch_size}, but the data has only {count} examples. Pass at most that."
        )
    return float(batch_size) / count


def _refusal(name: str, value: Any) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is {value!r}. {_ADVICE[name]}")
