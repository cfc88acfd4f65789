"""Epsilon for some steps of DP-SGD, and the noise for an epsilon."""

import collections
import functools
import math
from typing import Any, Counter, NamedTuple, Sequence, Tuple

from tfsafeops._privacy import arguments
from tfsafeops.errors import InvalidArgumentError

_LEAST_NOISE, _MOST_NOISE = 0.1, 1e4  # between which a multiplier is searched for
_SEARCH_TOLERANCE = 1e-3
_SMALLEST_EPSILON = 1e-3  # a smaller target is met by delta alone, and is likely meant for it
_SMALLEST_DELTA, _MOST_STEPS = 1e-12, 10**8
_SMALLEST_RATE = 1e-12  # a smaller one counts as this, which only overstates epsilon


class Steps(NamedTuple):
    """Some steps that were all taken alike."""

    noise_multiplier: float
    sampling_rate: float
    count: int  # type: ignore[assignment]


def compute_epsilon(
    *, noise_multiplier: float, sampling_rate: float, steps: int, delta: float
) -> float:
    """Return an upper bound on epsilon for `steps` steps of DP-SGD on Poisson batches.

    Args:
        noise_multiplier: the noise's standard deviation over the clip norm. 0 gives infinity.
        sampling_rate: the probability with which an example joins a batch.
        steps: the number of updates, at most 10^8.
        delta: the other half of the (epsilon, delta) guarantee, from 1e-12 to below 1.
    """
    noise = arguments.number("noise_multiplier", noise_multiplier, zero=True)
    rate, steps, delta = checked_run(sampling_rate, steps, delta)
    return epsilon_of([Steps(noise, rate, steps)], delta)


def compute_noise_multiplier(
    *, epsilon: float, sampling_rate: float, steps: int, delta: float
) -> float:
    """Return the least noise multiplier, to 0.1%, at which `compute_epsilon` is at most `epsilon`.

    The other arguments are those of `compute_epsilon`. The result is never below 0.1.
    """
    return least_noise(epsilon, delta, sampling_rate, steps)


def least_noise(
    epsilon: Any, delta: Any, rate: Any, steps: Any, past: Sequence[Steps] = ()
) -> float:
    """Return the least multiplier that keeps `past` and `steps` more steps within `epsilon`."""
    target = arguments.number("epsilon", epsilon)
    rate, steps, delta = checked_run(rate, steps, delta)

    def total(noise: float) -> float:
        return epsilon_of([*past, Steps(noise, rate, steps)], delta)

    floor = max(total(_MOST_NOISE), _SMALLEST_EPSILON)
    # An earlier search for the same target may have left this much of it, which is of no use.
    if (
        past
        and steps
        and target <= max(floor, epsilon_of(past, delta) * (1 + 5 * _SEARCH_TOLERANCE))
    ):
        raise InvalidArgumentError(
            f"epsilon={target:g} leaves nothing for {steps:,} more steps: the "
            f"{sum(each.count for each in past):,} steps in the ledger have spent "
            f"{epsilon_of(past, delta):.3g} at delta={delta:g}, and epsilon bounds the total. "
            "Pass a larger epsilon to train on."
        )
    if target < floor or target <= _SMALLEST_EPSILON:
        raise InvalidArgumentError(
            f"epsilon={target:g} is out of reach: for {steps} steps at a sampling rate of "
            f"{rate:g}, it must be above {floor:.2g}, or the noise drowns every gradient. "
            "Allow a larger epsilon, or take fewer steps or smaller batches."
        )
    if total(_LEAST_NOISE) <= target:
        return _LEAST_NOISE
    from scipy import optimize  # SciPy takes a second to load

    exponent = optimize.brentq(
        lambda exponent: math.log(total(math.exp(exponent)) / target + 1e-9),
        math.log(_LEAST_NOISE),
        math.log(2 * _MOST_NOISE),
        xtol=_SEARCH_TOLERANCE / 4,
    )
    noise = math.exp(exponent + _SEARCH_TOLERANCE / 4)
    while total(noise) > target:
        noise *= 1 + _SEARCH_TOLERANCE / 2
    return noise


def epsilon_of(history: Sequence[Steps], delta: Any) -> float:
    counts: Counter[Tuple[float, float]] = collections.Counter()
    for noise, rate, count in history:
        counts[min(noise, _MOST_NOISE), max(rate, _SMALLEST_RATE)] += count
    delta = checked_run(1, sum(counts.values()), delta)[2]
    merged = sorted(Steps(noise, rate, count) for (noise, rate), count in counts.items() if count)
    return _epsilon(tuple(merged), delta)


def checked_run(sampling_rate: Any, steps: Any, delta: Any) -> Tuple[float, int, float]:
    rate = arguments.number("sampling_rate", sampling_rate, most=1)
    steps = arguments.whole_number("steps", steps, zero=True)
    delta = arguments.number("delta", delta, below=1)
    if delta < _SMALLEST_DELTA or steps > _MOST_STEPS:
        raise InvalidArgumentError(
            f"delta is {delta:g} and there are {steps:,} steps, but the accountant answers only "
            f"for a delta of {_SMALLEST_DELTA:g} or more, and at most {_MOST_STEPS:,} steps."
        )
    return rate, steps, delta


@functools.lru_cache(maxsize=1024)
def _epsilon(history: Tuple[Steps, ...], delta: float) -> float:
    if not history:
        return 0.0
    if history[0].noise_multiplier < _LEAST_NOISE / 2:  # one step's loss is too large for a float
        return math.inf
    from tfsafeops._privacy import composition  # SciPy takes a second to load

    return composition.epsilon(history, delta)
