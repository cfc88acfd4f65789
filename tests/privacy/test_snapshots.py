"""What makes a trainer trace a loss function again, and what does not."""

import functools

import numpy as np
import pytest
import tensorflow

import tfsafeops as tso
from tests.support import needs_tf2
from tfsafeops._privacy.snapshots import snapshot

SETTINGS = {"beta": 1.0}


class Part:
    def __init__(self):
        self.rate, self.dtype, self._cache = 0.1, np.dtype("float32"), []


class Model:
    SCALE = 1.0

    def __init__(self):
        self._config, self.blocks = {"weight": 1.0}, [{"parts": [Part()]}]
        self.blocks[0]["parts"][0].owner = self

    @property
    def weight(self):
        return self._config["weight"]

    def term(self, x):
        return SETTINGS["beta"] * self.SCALE * x

    def __call__(self, x):
        return self.weight * self.term(x)


@pytest.mark.parametrize(
    "change, matters",
    [
        (lambda model, patch: patch.setitem(SETTINGS, "beta", 5.0), True),
        (lambda model, patch: patch.setattr(Model, "SCALE", 5.0), True),
        (lambda model, patch: model._config.update(weight=5.0), True),
        (lambda model, patch: setattr(model.blocks[0]["parts"][0], "rate", 0.5), True),
        (lambda model, patch: setattr(model.blocks[0]["parts"][0], "dtype", np.dtype("f8")), True),
        (lambda model, patch: model.blocks[0]["parts"][0]._cache.append(1), False),
    ],
)
@pytest.mark.parametrize("wrap", [functools.partial, lambda model: lambda x: model(x)])
def test_a_setting_counts_wherever_the_function_finds_it(change, matters, wrap, monkeypatch):
    model = Model()
    function = wrap(model)
    before = snapshot(function)
    assert snapshot(function) == before
    change(model, monkeypatch)
    assert (snapshot(function) != before) == matters


def test_too_much_to_compare_counts_as_changed():
    rows = [[0] * 1000 for _ in range(1000)]
    function = functools.partial(print, rows)
    assert snapshot(function) != snapshot(function)


@needs_tf2
@pytest.mark.eager
def test_training_a_keras_model_changes_nothing_that_counts():
    keras, traces = tensorflow.keras, []
    model = keras.Sequential([keras.Input([2]), keras.layers.Dropout(0.1), keras.layers.Dense(1)])

    def loss(x):
        traces.append(None)
        return model(x, training=True)[:, 0]

    for clip_norm in 1.0, 2.0:
        settings = {"batch_size": 4, "epochs": 1, "delta": 1e-5, "noise_multiplier": 1}
        settings.update(clip_norm=clip_norm, var_list=model.trainable_variables)
        data = np.ones([4, 2], "float32")
        list(tso.PrivateTrainer(loss, keras.optimizers.SGD(), data, **settings).run())
        model(data)
    assert len(traces) == 1
