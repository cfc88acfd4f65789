"""Epsilon, from the privacy loss distributions of Google's `dp-accounting`.

That library and SciPy take a second to load, so they are imported on first use.
"""

import functools
import math
from typing import Any, List

import numpy as np

from tfsafeops._privacy import arguments
from tfsafeops.errors import InvalidArgumentError

_LEAST_NOISE, _MOST_NOISE = 0.1, 1e4  # between which a multiplier is searched for
_SEARCH_TOLERANCE = 1e-3
_SMALLEST_EPSILON = 1e-3  # a smaller target is met by delta alone, and is likely meant for it
_SMALLEST_DELTA = 1e-12  # below it, the rounding of the library's Fourier transform would decide
_MOST_STEPS = 10**8
_TAIL = 10  # deviations of the noise, past which lies a mass of 1e-23
_POINTS_IN_A_DEVIATION, _MOST_POINTS = 8, 20_000


def compute_epsilon(
    *, noise_multiplier: float, sampling_rate: float, steps: int, delta: float
) -> float:
    """Return an upper bound on epsilon for `steps` steps of DP-SGD on Poisson batches.

    Args:
        noise_multiplier: the noise's standard deviation over the clip norm. 0 gives infinity.
        sampling_rate: the probability with which an example joins a batch.
        steps: the number of updates.
        delta: the other half of the (epsilon, delta) guarantee.
    """
    noise = arguments.number("noise_multiplier", noise_multiplier, zero=True)
    return _epsilon(noise, *_checked_run(sampling_rate, steps, delta))


def compute_noise_multiplier(
    *, epsilon: float, sampling_rate: float, steps: int, delta: float
) -> float:
    """Return the least noise multiplier, to 0.1%, at which `compute_epsilon` is at most `epsilon`.

    The other arguments are those of `compute_epsilon`. The result is never below 0.1.
    """
    target = arguments.number("epsilon", epsilon)
    run = _checked_run(sampling_rate, steps, delta)
    floor = max(_epsilon(_MOST_NOISE, *run), _SMALLEST_EPSILON)
    if target <= floor:
        raise InvalidArgumentError(
            f"epsilon={epsilon:g} is out of reach: for {steps} steps at a sampling rate of "
            f"{sampling_rate:g}, it must be above {floor:.2g}, or the noise drowns every gradient. "
            "Allow a larger epsilon, or take fewer steps or smaller batches."
        )
    too_little, enough = _LEAST_NOISE, _MOST_NOISE
    while enough > too_little * (1 + _SEARCH_TOLERANCE):
        middle = math.sqrt(too_little * enough)
        too_little, enough = (
            (too_little, middle) if _epsilon(middle, *run) <= target else (middle, enough)
        )
    return enough


def _checked_run(sampling_rate: Any, steps: Any, delta: Any) -> tuple:
    run = (
        arguments.number("sampling_rate", sampling_rate, most=1),
        arguments.whole_number("steps", steps, zero=True),
        arguments.number("delta", delta, below=1),
    )
    if delta < _SMALLEST_DELTA or steps > _MOST_STEPS:
        raise InvalidArgumentError(
            f"delta is {delta:g} and there are {steps:,} steps, but the accountant is reliable "
            f"only for a delta of {_SMALLEST_DELTA:g} or more, and at most {_MOST_STEPS:,} steps."
        )
    return run


@functools.lru_cache(maxsize=1024)
def _epsilon(noise: float, rate: float, steps: int, delta: float) -> float:
    if not steps:
        return 0.0
    if noise < _LEAST_NOISE / 2:  # one step's loss leaves the range of a float
        return math.inf
    composed = (each.self_compose(steps) for each in _one_step(min(noise, _MOST_NOISE), rate))
    return float(max(each.get_epsilon_for_delta(delta) for each in composed))


@functools.lru_cache(maxsize=4)
def _one_step(noise: float, rate: float) -> List[Any]:
    """Return distributions of one step's privacy loss, for adding and for removing an example."""
    import dp_accounting

    # Any grid gives an upper bound. One that follows the loss's own spread is quick and tight.
    largest = _loss(1 + _TAIL * noise, noise, rate)
    spread = min(rate * math.sqrt(math.expm1(noise**-2)), 1 / noise)
    interval = max(spread / _POINTS_IN_A_DEVIATION, largest / _MOST_POINTS)
    if not hasattr(dp_accounting, "pld"):
        return _described_to_first_release(noise, rate, interval)
    make = dp_accounting.pld.privacy_loss_distribution.from_gaussian_mechanism
    return [make(noise, sampling_prob=rate, value_discretization_interval=interval)]


def _loss(outcome: float, noise: float, rate: float) -> float:
    """Return how much likelier an `outcome` is with the example than without, as a logarithm."""
    if_sampled = math.log(rate) + (outcome - 0.5) / noise**2
    return float(np.logaddexp(math.log1p(-rate) if rate < 1 else -math.inf, if_sampled))


def _described_to_first_release(noise: float, rate: float, interval: float) -> List[Any]:
    """Version 0.0.2, the only one for TensorFlow 1's NumPy, has no sampled Gaussian built in.

    So it is given the outcomes' probabilities with and without the example. Those between two
    points of the grid are shared out so that both probabilities are kept, as later versions do
    (Doroshenko et al., Connect the Dots, 2022). Merging them again gives the true outcomes, so no
    privacy loss is understated.
    """
    from dp_accounting.privacy_loss_distribution import PrivacyLossDistribution
    from scipy.stats import norm

    lowest, highest = (
        _loss(x, noise, rate) / interval for x in (-_TAIL * noise, 1 + _TAIL * noise)
    )
    points = np.arange(math.floor(lowest), math.ceil(highest) + 1)
    ratios = np.exp(points * interval)
    with np.errstate(divide="ignore"):
        edges = 0.5 + noise**2 * np.log(np.maximum(ratios - (1 - rate), 0) / rate)

    def between_edges(mean: float) -> np.ndarray:
        below, above = norm.cdf(edges, mean, noise), norm.sf(edges, mean, noise)
        return np.where(edges[1:] < mean, np.diff(below), -np.diff(above))

    absent = between_edges(0)
    present = (1 - rate) * absent + rate * between_edges(1)
    raised = np.clip((present - ratios[:-1] * absent) / np.diff(ratios), 0, absent)
    without = np.append(absent - raised, 0) + np.append(0, raised)
    return [
        PrivacyLossDistribution(dict(zip(at.tolist(), masses)), interval, 2 * norm.sf(_TAIL))
        for at, masses in ((points, without * ratios), (-points, without))
    ]
