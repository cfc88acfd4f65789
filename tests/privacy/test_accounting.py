"""Epsilon, the noise for an epsilon, and Poisson batches."""

import collections
import math
import pickle

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from scipy import stats

import tfsafeops as tso
from tests.cli.launch import python

RUN = {"sampling_rate": 2048 / 60000, "steps": 1171, "delta": 1e-5}


# By the PLDAccountant of dp-accounting 0.6.0 at its defaults. The first is 2.60 by Rényi's bound.
@pytest.mark.parametrize(
    "noise, rate, steps, delta, expected",
    [
        (2.15, 2048 / 60000, 1171, 1e-5, 2.3884),
        (1.1, 256 / 60000, 14062, 1e-5, 2.3817),
        (0.6, 0.001, 100000, 1e-6, 6.9612),
        (0.5, 0.1, 100, 1e-5, 31.371),
        (1.0, 0.5, 3, 1e-3, 3.8657),
        (1.0, 0.01, 1, 1e-5, 0.19945),
    ],
)
def test_epsilon_is_a_tight_upper_bound(noise, rate, steps, delta, expected):
    found = tso.compute_epsilon(
        noise_multiplier=noise, sampling_rate=rate, steps=steps, delta=delta
    )
    assert expected <= found <= expected * 1.005


@pytest.mark.parametrize(
    "noise, steps, target",
    [
        (1, 1, 1e-5),
        (10, 100, 1e-5),
        (3, 40, 0.1),
        (0.2, 1, 1e-12),
        (150, 10**4, 1e-12),
        (4000, 10**7, 1e-12),
    ],
)
def test_whole_batches_give_the_gaussian_mechanisms_own_epsilon(noise, steps, target):
    def delta(epsilon):  # Balle and Wang, 2018, theorem 8
        shift = math.sqrt(steps) / noise
        low, high = (math.erfc((epsilon / shift + s * shift / 2) / 2**0.5) / 2 for s in (1, -1))
        return high - math.exp(epsilon) * low

    found = tso.compute_epsilon(noise_multiplier=noise, sampling_rate=1, steps=steps, delta=target)
    assert delta(found) <= target < delta(found * 0.995)


@pytest.mark.parametrize("seed", range(4))
def test_two_sampled_steps_against_their_integral(seed):
    random = np.random.RandomState(seed)
    noise, rate, target = (
        random.uniform(0.6, 3),
        10 ** random.uniform(-3, 0),
        10 ** -random.uniform(3, 12),
    )
    outcomes, width = np.linspace(-12 * noise, 1 + 12 * noise, 1500, retstep=True)
    absent, sampled = (stats.norm.pdf(outcomes, mean, noise) * width for mean in (0, 1))
    present = (1 - rate) * absent + rate * sampled

    def delta(epsilon):
        pairs = np.outer(present, present), np.outer(absent, absent)
        return max(np.maximum(p - math.exp(epsilon) * q, 0).sum() for p, q in (pairs, pairs[::-1]))

    found = tso.compute_epsilon(noise_multiplier=noise, sampling_rate=rate, steps=2, delta=target)
    assert delta(found) <= target < delta(found * 0.99)


@pytest.mark.parametrize("target", [0.3, 3, 20])
def test_the_noise_is_the_least_that_keeps_to_the_target(target):
    noise = tso.compute_noise_multiplier(epsilon=target, **RUN)
    assert tso.compute_epsilon(noise_multiplier=noise, **RUN) <= target
    assert tso.compute_epsilon(noise_multiplier=noise * 0.995, **RUN) > target


def test_no_steps_and_no_noise():
    assert tso.compute_epsilon(noise_multiplier=1, **{**RUN, "steps": 0}) == 0
    assert tso.compute_epsilon(noise_multiplier=0, **RUN) == math.inf


@pytest.mark.parametrize(
    "name, values",
    {
        "delta": [0, 1, 1e-20, math.nan, "1e-5"],
        "sampling_rate": [0, 1.5, 256, None],
        "steps": [-1, 2.5, 10**12, True],
        "epsilon": [0, -1, math.inf, 1e-6],
    }.items(),
)
def test_bad_numbers(name, values):
    for value in values:
        with pytest.raises(tso.InvalidArgumentError, match=name):
            tso.compute_noise_multiplier(**{"epsilon": 1, **RUN, name: value})


@pytest.mark.slow
def test_the_accountant_is_loaded_on_first_use():
    program = "import sys, tfsafeops; print('tfsafeops._privacy.composition' in sys.modules)"
    assert python("-c", program).stdout.split() == ["False"]


@pytest.mark.parametrize("count, size", [(5, 0.5), (50, 10), (400, 390)])
@pytest.mark.quick_cases(1)
def test_each_example_joins_each_batch_independently(count, size):
    steps, rate = 4000, size / count
    batches = tso.poisson_batches(np.arange(count), size, steps=steps, seed=0)
    joined = np.array([np.bincount(batch, minlength=count) for batch in batches])
    assert len(batches) == len(joined) == steps and joined.max() == 1
    assert np.abs(joined.mean(0) - rate).max() < 4.5 * np.sqrt(rate * (1 - rate) / steps)
    assert joined.sum(1).var() == pytest.approx(size * (1 - rate), rel=0.1)
    pairs = np.corrcoef(np.hstack([joined[1:, :50], joined[:-1, :50]]).T)
    assert np.abs(np.triu(pairs, 1)).max() < 0.1


def test_batches_keep_the_structure_and_may_be_empty():
    pair = collections.namedtuple("pair", "x y")
    data = pair({"a": np.arange(12).reshape(6, 2), "b": [np.arange(6)]}, [0, 1, 2, 3, 4, 5])
    batches = list(tso.poisson_batches(data, 1, steps=40, seed=1))
    assert (0, 2) in {batch.x["a"].shape for batch in batches}
    for batch in batches:
        assert list(batch.x["a"][:, 0] // 2) == list(batch.x["b"][0]) == list(batch.y)
    (whole,) = tso.poisson_batches(data.y, 6, steps=1)
    assert list(whole) == data.y


def test_only_a_seed_repeats_batches_and_a_second_pass_does_not():
    def drawn(seed, passes=1):
        np.random.seed(0)
        batches = tso.poisson_batches(np.arange(200), 100, steps=1, seed=seed)
        return [list(next(iter(batches))) for _ in range(passes)]

    assert drawn(2**40) == drawn(2**40) != drawn(0)
    assert drawn(None) != drawn(None)
    first, second = drawn(0, passes=2)
    assert first != second
    sent = pickle.dumps(tso.poisson_batches(np.arange(200), 100, steps=1))
    assert [*map(list, pickle.loads(sent))] != [*map(list, pickle.loads(sent))]


def test_bad_data():
    for data, size, text in [
        (np.zeros(4), 5, "only 4 examples"),
        ((np.zeros(4), np.zeros(3)), 2, r"\[4, 3\] entries"),
        (tf.data.Dataset.range(4), 2, "NumPy arrays"),
        (tf.zeros([4]), 2, "NumPy arrays"),
        (iter(range(4)), 2, "NumPy arrays"),
        (np.zeros(4), 0, "expected_batch_size is 0"),
    ]:
        with pytest.raises(tso.InvalidArgumentError, match=text):
            tso.poisson_batches(data, size, steps=1)
