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
EPSILON, DELTA, TARGETS = 1.0, 1e-5, 4000


def model_with_dropout():
    """Its gradient is the same for all weights: 1 in the row of an id, and the dropped features."""
    ids, features = keras.Input([1], dtype="int32"), keras.Input([8])
    own = keras.layers.Flatten()(keras.layers.Embedding(2 * TARGETS + 1, 1)(ids))
    shared = keras.layers.Dense(1, use_bias=False)(keras.layers.Dropout(0.5, seed=1)(features))
    model = keras.Model([ids, features], keras.layers.Add()([own, shared]))
    model.compile(keras.optimizers.SGD(1.0), lambda y, found: y * found)
    return model


def releases(model, targets, seeds):
    """The targets come first, so that they move each other example to another row of the mask."""
    ids = np.r_[1 : targets + 1, np.zeros(400, int)][:, None]
    x = [ids, np.r_[np.zeros([targets, 8]), np.random.RandomState(0).normal(size=[400, 8]) * 9]]

    def weights():
        return np.vstack(sorted(model.get_weights(), key=len))[:, 0]

    seen = [weights()]
    for seed in seeds:
        options = {"epsilon": EPSILON, "batch_size": len(ids), "seed": seed, "ledger": tso.Ledger()}
        history = test_fit.fit(model, x, np.ones([len(ids), 1]), clip_norm=1, **options)
        assert history.history["epsilon"][-1] <= EPSILON
        seen.append(weights())
    return -np.diff(seen, axis=0) * len(ids)


def breaks_the_claim(absent, present):
    deviation = np.sqrt((absent.var() + present.var()) / 2) + 1e-9
    shift = (present.mean() - absent.mean()) / deviation
    shift = max(shift - 3 * np.sqrt(2 / len(absent)), 1e-3)  # less its own uncertainty
    cdf, ratio = stats.norm.cdf, EPSILON / shift
    return cdf(shift / 2 - ratio) - np.exp(EPSILON) * cdf(-shift / 2 - ratio) > DELTA


def many_targets_in_one_run(model):
    """Each has a row of the table to itself, and half of them are in the data."""
    rows = releases(model, TARGETS, [0])[0, -2 * TARGETS :]
    return breaks_the_claim(rows[TARGETS:], rows[:TARGETS])


def one_target_in_many_runs(model):
    """The first runs teach the attacker what the target does to any weight."""
    absent, present = (releases(model, n, range(30 * n, 30 * n + 30))[:, :10] for n in (0, 1))
    learnt = present[:10].mean(0) - absent[:10].mean(0)
    return breaks_the_claim(absent[10:] @ learnt, present[10:] @ learnt)


def test_the_attacks_stay_within_epsilon():
    model = model_with_dropout()
    assert not many_targets_in_one_run(model) and not one_target_in_many_runs(model)


def test_the_attack_finds_that_half_the_noise_is_missing(monkeypatch):
    stock = step.Step.update

    def halved(self, context, key, deviation, divisor):
        stock(self, context, key, deviation / 2, divisor)

    monkeypatch.setattr(step.Step, "update", halved)
    assert many_targets_in_one_run(model_with_dropout())


def test_the_attack_finds_that_the_dropout_masks_are_known(monkeypatch):
    stock = trainer.host_key

    def fixed(seed, label, *others):
        return stock(0 if label == "model" else seed, label, *others)

    monkeypatch.setattr(trainer, "host_key", fixed)
    assert one_target_in_many_runs(model_with_dropout())
