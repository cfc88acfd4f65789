"""An attack on `fit_private`: from one step, tell whether an example was in the data.

The mean of an attacker's score moves by some deviations when the example joins. For Gaussian
noise, that number gives the least epsilon that can be true.
"""

import numpy as np
import pytest
import tensorflow
from scipy import stats

import tfsafeops as tso
from tests.privacy import test_fit
from tfsafeops._privacy import step, trainer

pytestmark = [*test_fit.pytestmark, pytest.mark.slow]
keras = tensorflow.keras
EPSILON, DELTA = 1.0, 1e-5


def model_with_dropout():
    """Its gradient is its input, whatever its weights are. The first input has no dropout."""
    kept, dropped = keras.Input([1]), keras.Input([8])
    both = keras.layers.Concatenate()([kept, keras.layers.Dropout(0.5, seed=1)(dropped)])
    model = keras.Model([kept, dropped], keras.layers.Dense(1, use_bias=False)(both))
    model.compile(keras.optimizers.SGD(1.0), lambda y, found: y * found)
    return model


def releases(model, x, seeds):
    seen = [model.get_weights()[0][:, 0]]
    for seed in seeds:
        options = {"epsilon": EPSILON, "batch_size": len(x), "seed": seed, "ledger": tso.Ledger()}
        history = test_fit.fit(model, np.split(x, [1], 1), np.ones([len(x), 1]), **options)
        assert history.history["epsilon"][-1] <= EPSILON
        seen.append(model.get_weights()[0][:, 0])
    return np.diff(seen, axis=0) * len(x)


def breaks_the_claim(runs):
    others = np.c_[np.zeros(100), np.random.RandomState(0).normal(size=[100, 8]) * 9]
    # It comes first, so that it moves every other example to another row of the mask.
    with_target, model = np.r_[np.eye(1, 9) * 9, others], model_with_dropout()
    absent = releases(model, others, range(runs))
    present = releases(model, with_target, range(runs, 2 * runs))
    learnt = present[:20].mean(0) - absent[:20].mean(0)
    shifts = []
    for direction in -np.eye(9)[0], learnt:
        scores = absent[20:] @ direction, present[20:] @ direction
        deviation = np.sqrt(np.mean([each.var() for each in scores]))
        shifts.append((scores[1].mean() - scores[0].mean()) / deviation)
    shift = max(max(shifts) - 2.5 * np.sqrt(2 / (runs - 20)), 1e-3)  # less its own uncertainty
    cdf, ratio = stats.norm.cdf, EPSILON / shift
    return cdf(shift / 2 - ratio) - np.exp(EPSILON) * cdf(-shift / 2 - ratio) > DELTA


def test_the_attack_stays_within_epsilon():
    assert not breaks_the_claim(900)


def test_the_attack_finds_that_half_the_noise_is_missing(monkeypatch):
    stock = step.Step.update

    def halved(self, context, key, deviation, divisor):
        stock(self, context, key, deviation / 2, divisor)

    monkeypatch.setattr(step.Step, "update", halved)
    assert breaks_the_claim(900)


@pytest.mark.parametrize("purpose", ["model", "noise"])
def test_the_attack_finds_a_key_that_is_fixed(monkeypatch, purpose):
    stock = trainer.host_key

    def fixed(seed, label, *others):
        return stock(0 if label == purpose else seed, label, *others)

    monkeypatch.setattr(trainer, "host_key", fixed)
    assert breaks_the_claim(80)
