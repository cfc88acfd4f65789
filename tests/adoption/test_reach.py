"""`safe_optimizer` says when the gradients are taken where it cannot make them safe."""

import contextlib
import warnings

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.support import KERAS_3, TF_VERSION, needs_tf2

keras = tensorflow.keras


@contextlib.contextmanager
def warns(count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [each for each in caught if each.category is tso.SafetyWarning]
    assert len(ours) == count and all("tso.patch()" in str(each.message) for each in ours)


@pytest.mark.parametrize(
    "gradient, count",
    [
        (lambda _, loss, w: tf.gradients(loss, w)[0], 1),
        (lambda _, loss, w: tso.gradients(loss, w)[0], 0),
        (lambda optimizer, loss, _: optimizer.compute_gradients(loss)[0][0], 0),
    ],
    ids=["stock", "ours", "its own"],
)
def test_gradients_that_are_handed_over(gradient, count):
    w = tf.get_variable("w", [])
    optimizer = tso.safe_optimizer(tf.train.GradientDescentOptimizer(0.1))
    with warns(count):
        for _ in range(2):
            optimizer.apply_gradients([(gradient(optimizer, w * w, w), w)])


@needs_tf2
@pytest.mark.eager
@pytest.mark.parametrize("patched", [False, True])
def test_fit(patched, tmp_path):
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(tso.safe_optimizer(keras.optimizers.SGD(0.25)), "mse")
    uses_its_own_tape = KERAS_3 or TF_VERSION < (2, 2)
    scope = tso.patch() if patched else contextlib.ExitStack()
    with warns(int(uses_its_own_tape and not patched)), scope:
        model.fit(np.ones([2, 2]), np.ones([2, 1]), verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], 0.5)
    path = str(tmp_path / ("model.keras" if KERAS_3 else "model.h5"))
    model.save(path)
    assert type(keras.models.load_model(path).optimizer).__name__ == "SGD"
