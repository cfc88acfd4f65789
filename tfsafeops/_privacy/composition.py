"""Epsilon for many steps of the sampled Gaussian mechanism, from its privacy loss distribution.

The privacy loss of an outcome says, as a logarithm, how much likelier it is with an example than
without. The losses of steps add up, so their distributions are convolved, by a Fourier transform.
Its rounding errors would drown the far tail that a small delta asks about. So the distributions
are first tilted toward that tail, and every approximation errs toward a larger epsilon.
"""

import math
from typing import Callable, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
from scipy import optimize, special

_TAIL = 11  # deviations of the noise, past which a step's loss counts as infinite
_POINTS_IN_A_DEVIATION, _MOST_POINTS_IN_A_STEP, _MOST_POINTS = 16, 30_000, 2**20
_FINEST_INTERVAL = 1e-12
_OUTSIDE = 1e-10  # of the tilted distribution's mass, on each side of the transform's window
_ROUNDING = 2e-15  # of one term of a transform


class _Losses(NamedTuple):
    """A step that is taken some `times`. Its loss is `points` intervals, with these chances."""

    points: np.ndarray
    log_masses: np.ndarray
    times: int


def epsilon(history: Sequence[Tuple[float, float, int]], delta: float) -> float:
    """Return an upper bound for some (noise multiplier, sampling rate, number of steps)."""
    steps = sum(count for _, _, count in history)
    finite_delta = delta - steps * 2 * special.ndtr(-_TAIL)
    # Any grid gives an upper bound. One that follows the loss's own spread is quick and tight.
    variance = sum(
        count * min(rate**2 * math.expm1(noise**-2), noise**-2) for noise, rate, count in history
    )
    interval = max(
        math.sqrt(variance / steps) / _POINTS_IN_A_DEVIATION,
        *(
            _loss(1 + _TAIL * noise, noise, rate) / _MOST_POINTS_IN_A_STEP
            for noise, rate, _ in history
        ),
        _FINEST_INTERVAL,
    )
    while True:
        removing, adding = zip(*(_one_step(*each, interval) for each in history))
        found = [_composed(each, interval, finite_delta) for each in (removing, adding)]
        if None not in found:
            return max([0.0, *filter(None, found)])
        interval *= 2


def _loss(outcome: float, noise: float, rate: float) -> float:
    if_sampled = math.log(rate) + (outcome - 0.5) / noise**2
    return float(np.logaddexp(math.log1p(-rate) if rate < 1 else -math.inf, if_sampled))


def _one_step(noise: float, rate: float, count: int, interval: float) -> List[_Losses]:
    """Return the losses on a grid, for an example that is removed and for one that is added.

    The outcomes between two points are shared out so that their chances with and without the
    example are both kept (Doroshenko et al., Connect the Dots, 2022). Merging them again gives the
    true outcomes, so no loss is understated.
    """
    ends = (_loss(outcome, noise, rate) for outcome in (-_TAIL * noise, 1 + _TAIL * noise))
    lowest, highest = (each / interval for each in ends)
    points = np.arange(math.floor(lowest), math.ceil(highest) + 1)
    losses = points * interval
    # The ratio of the chances, less the part that an unsampled example has in it.
    sampled = np.where(losses > -0.5, np.expm1(losses) + rate, np.exp(losses) - (1 - rate)) / rate
    with np.errstate(divide="ignore"):
        outcomes = 0.5 + noise**2 * np.log(np.maximum(sampled, 0))

    def between_points(mean: float) -> np.ndarray:
        below, above = (special.ndtr(sign * (outcomes - mean) / noise) for sign in (1, -1))
        return np.where(outcomes[1:] < mean, np.diff(below), -np.diff(above))

    absent = between_points(0)
    gaps = np.exp(losses[:-1]) * math.expm1(interval) / rate
    raised = np.clip((between_points(1) - sampled[:-1] * absent) / gaps, 0, absent)
    without = np.append(absent - raised, 0) + np.append(0, raised)
    points, log_without = points[without > 0], np.log(without[without > 0])
    return [
        _Losses(points, log_without + points * interval, count),
        _Losses(-points, log_without, count),
    ]


def _composed(steps: Sequence[_Losses], interval: float, delta: float) -> Optional[float]:
    """Return the epsilon of `steps`, or None if the grid is too fine for them."""

    def log_moment(tilt: float) -> float:
        return sum(each.times * _log_moment(each, tilt * interval) for each in steps)

    def by_moments(tilt: float) -> float:
        """Rényi's bound, as Canonne, Kamath and Steinke (2020) convert it."""
        return (log_moment(tilt) - math.log(delta * (1 + tilt))) / tilt - math.log1p(1 / tilt)

    tilt, bound = _least(by_moments, interval)
    if bound <= 0:
        return 0.0
    scale = log_moment(tilt)

    def end(side: int) -> float:
        """Chernoff's bound on how far the tilted losses reach."""
        slack = -scale - math.log(_OUTSIDE)
        return side * _least(lambda by: (log_moment(tilt + side * by) + slack) / by, interval)[1]

    first, last = math.floor(end(-1) / interval), math.ceil(end(1) / interval)
    size = 2 ** (last - first + 1).bit_length()
    if size > _MOST_POINTS:
        return None
    losses = np.arange(first, first + size) * interval
    masses = np.roll(_tilted_sum(steps, tilt * interval, size), -(first % size))
    # In units of delta. What lies past the window's end counts as an infinite loss.
    untilted = np.exp(np.minimum(scale - tilt * losses - math.log(delta), 500))
    return min(bound, _least_epsilon(losses, masses * untilted, 1 - _OUTSIDE * untilted[-1]))


def _log_moment(losses: _Losses, tilt: float) -> float:
    terms = losses.log_masses + tilt * losses.points
    largest = terms.max()
    return largest + math.log(np.exp(np.maximum(terms - largest, -200)).sum())


def _least(function: Callable[[float], float], interval: float) -> Tuple[float, float]:
    """Return a tilt at which `function` is about least, and its value there."""
    found = optimize.minimize_scalar(
        lambda exponent: function(math.exp(exponent) / interval),
        bounds=(-25, 2),
        method="bounded",
        options={"xatol": 0.02},
    )
    return math.exp(found.x) / interval, float(found.fun)


def _tilted_sum(steps: Sequence[_Losses], tilt: float, size: int) -> np.ndarray:
    """Return no less than the chance of each sum of points. Wrapping round only adds to it."""
    spectrum = np.ones(size // 2 + 1, complex)
    for each in steps:
        masses = np.exp(each.log_masses + tilt * each.points - _log_moment(each, tilt))
        own = np.fft.rfft(np.bincount(each.points % size, masses, size))
        # Most terms of a high power vanish, and are slow to work out.
        stays = np.abs(own) > 1e-40 ** (1 / each.times)
        spectrum[stays] *= own[stays] ** each.times
        spectrum[~stays] = 0
    count = sum(each.times for each in steps)
    return np.fft.irfft(spectrum, size) + _ROUNDING * (1 + count * np.abs(spectrum).mean())


def _least_epsilon(losses: np.ndarray, masses: np.ndarray, allowed: float) -> float:
    def delta_at(index: int) -> float:
        return -float(np.sum(masses[index:] * np.expm1(losses[index] - losses[index:])))

    if allowed <= 0:
        return math.inf
    too_low, enough = -1, len(losses) - 1
    while enough > too_low + 1:
        middle = (too_low + enough) // 2
        too_low, enough = (too_low, middle) if delta_at(middle) <= allowed else (middle, enough)
    if too_low < 0:
        return float(losses[0])
    # Between two points, delta is linear in exp(epsilon).
    above, below = delta_at(too_low), delta_at(enough)
    step = math.expm1(losses[enough] - losses[too_low])
    return float(losses[too_low]) + math.log1p(step * (above - allowed) / (above - below))
