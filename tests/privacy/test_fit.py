"""`fit_private`: the guarantee, and the loop around it."""

import gc
import math
import weakref

import numpy as np
import pytest
import scipy.sparse
import tensorflow

import tfsafeops as tso
from tests.privacy import oracle
from tests.privacy.oracle import B, W, X, Y, as_keras_runs, assert_close, assert_gaussian
from tests.support import TF1

pytestmark = [as_keras_runs, pytest.mark.filterwarnings("ignore:Do not pass an .input_shape")]
keras = tensorflow.keras
layers = keras.layers


def linear(**options):
    """Its loss is the oracle's."""
    model = keras.Sequential([layers.Dense(1, input_shape=[3])])
    model.compile(
        keras.optimizers.SGD(1.0), lambda y, found: keras.losses.mse(y, found) / 2, **options
    )
    model.set_weights([W[:, None], B[None]])
    return model


def fit(model, x=X, y=Y, **options):
    noise = {} if "epsilon" in options else {"noise_multiplier": 0}
    usual = {"clip_norm": 1.5, "batch_size": 12, "epochs": 1, "delta": 1e-5, "verbose": 0}
    return tso.fit_private(model, x, y, **{**usual, **noise, **options})


def test_the_steps_are_those_of_the_poisson_batches_however_many_are_in_memory():
    model, expected = linear(), [W, B]
    batches = list(tso.poisson_batches((X, Y), 2, steps=12, seed=3))
    assert {0, 3} <= {len(x) for x, _ in batches}
    for x, y in batches:
        expected = oracle.after_a_step(1.5, 2, x, y, *expected)
    for at_once in (None, 1, 2):
        model.set_weights([W[:, None], B[None]])
        history = fit(model, batch_size=2, epochs=2, seed=3, examples_at_once=at_once)
        assert_close(model.get_weights(), expected, 1e-4)
    assert history.history["epsilon"] == [math.inf] * 2


def test_each_step_has_new_noise_in_every_row_even_if_its_batch_is_empty():
    model = keras.Sequential([layers.Embedding(500, 20, input_shape=[1]), layers.Flatten()])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    seen = [model.get_weights()[0]]
    watch = keras.callbacks.LambdaCallback(
        on_batch_end=lambda batch, logs: seen.extend(model.get_weights())
    )
    for seed in (None, None, 1, 1):
        np.random.seed(0)
        options = {"noise_multiplier": 2, "clip_norm": [0.25], "batch_size": 0.5, "seed": seed}
        fit(model, np.zeros([1, 1], int), np.zeros([1, 20]), callbacks=[watch], **options)
    steps = np.diff(seen, axis=0)[:, 1:].reshape([8, -1])
    for each in steps:
        assert_gaussian(each, 2 * 0.25 / 0.5)
    assert np.abs(np.triu(np.corrcoef(steps[:6]), 1)).max() < 0.07
    assert_close(steps[4:6], steps[6:])


class Recorder(keras.callbacks.Callback):
    def __init__(self, stop_after=None):
        super().__init__()
        self.events, self.stop_after = [], stop_after

    def on_train_batch_end(self, batch, logs=None):
        self.events.append(batch)
        self.params["epochs"] = self.params["steps"] = 99
        self.model.stop_training = len(self.events) == self.stop_after

    def on_test_end(self, logs=None):
        self.events.append("test")

    def on_train_end(self, logs=None):
        self.events.append("end")


def test_the_history_the_bar_the_callbacks_and_the_target(capsys):
    model, recorder = linear(metrics=["mae"]), Recorder()
    options = {"epsilon": 2, "batch_size": 5, "epochs": 3, "validation_data": (X[:4], Y[:4])}
    history = fit(model, callbacks=[recorder], verbose=1, **options)
    assert isinstance(history, keras.callbacks.History) and history is model.history
    assert recorder.events == [0, 1, "test", 0, 1, "test", 0, 1, 2, "test", "end"]
    run = {"sampling_rate": 5 / 12, "delta": 1e-5}
    noise = tso.compute_noise_multiplier(epsilon=2, steps=7, **run)
    spent = [tso.compute_epsilon(noise_multiplier=noise, steps=n, **run) for n in (2, 3, 4, 7)]
    logs = history.history
    assert history.params["noise_multiplier"] == noise
    assert logs["epsilon"] == [spent[0], *spent[2:]] and 1.99 < spent[-1] <= 2
    assert sorted(map(len, logs.values())) == [3] * 8
    assert logs["val_loss"][-1] == pytest.approx(model.evaluate(X[:4], Y[:4], verbose=0)[0], 1e-4)
    shown = capsys.readouterr().out
    assert "Epoch 3/3" in shown and "val_loss" in shown and f"epsilon: {spent[-1]:.4f}" in shown

    with pytest.raises(tso.InvalidArgumentError, match="spent"):
        fit(model, **options)
    stopped = fit(model, callbacks=[Recorder(stop_after=4)], ledger=tso.Ledger(), **options)
    assert stopped.history["epsilon"] == spent[:2] and capsys.readouterr().out == ""


@pytest.mark.slow
def test_the_metrics_weights_and_schedules_of_fit():
    model = linear(metrics=["mae"])
    expected = model.evaluate(X[:9], Y[:9], verbose=0)
    still = keras.callbacks.LearningRateScheduler(lambda epoch: 0.0)
    options = {"batch_size": 9, "validation_split": 0.25, "examples_at_once": 5, "epochs": 2}
    logs = fit(model, callbacks=[still], **options).history
    norms = np.abs(X @ W + B - Y)[:9] * np.sqrt((X[:9] ** 2).sum(1) + 1)
    figures = [logs[name][1] for name in ("clipped", "median_norm", "not_finite")]
    assert_close(figures, [np.mean(norms > 1.5), np.median(norms), 0], 1e-4)
    error = "mean_absolute_error" if TF1 else "mae"
    assert_close([logs["loss"][1], logs[error][1]], expected, 1e-4)
    assert len(logs["val_loss"]) == 2
    assert_close(model.get_weights(), [W, B], 0)

    labels, model = (Y > 0).astype(int), linear()
    fit(model, y=labels, class_weight={0: 0}, sample_weight=np.arange(12)[:, None] < 8)
    kept = np.flatnonzero(labels[:8])
    assert_close(model.get_weights(), oracle.after_a_step(1.5, 12, X[kept], labels[kept]))


def test_an_interrupted_step_leaves_nothing_behind():
    model = keras.Sequential([layers.Embedding(2, 1, input_shape=[1]), layers.Flatten()])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.set_weights([np.zeros([2, 1])])
    with pytest.raises(tensorflow.errors.InvalidArgumentError):
        fit(model, np.array([[0], [7]]), np.ones(2), batch_size=2, examples_at_once=1)
    fit(model, np.array([[1], [1]]), np.ones(2), batch_size=2)
    assert_close(model.get_weights(), [[0, 1.5]])


def test_bad_values_are_refused_before_the_first_step():
    model = linear()
    for options, text in [
        ({"delta": 1}, "delta is 1"),
        ({"batch_size": 13}, "only 12 examples"),
        ({"epsilon": 1, "noise_multiplier": 1}, "Pass one"),
        ({"noise_multiplier": None}, "Pass one"),
        ({"epsilon": 1e-9}, "out of reach"),
        ({"epochs": 0}, "epochs is 0"),
        ({"clip_norm": -1}, "clip_norm is -1"),
        ({"clip_norm": [1, 2, 3]}, "list of 3, but there are 2"),
        ({"examples_at_once": 0}, "examples_at_once is 0"),
        ({"y": Y[:5]}, r"\[12, 5\] entries"),
        ({"y": None}, "y is None"),
        ({"x": tensorflow.data.Dataset.range(3)}, "one by one"),
        ({"validation_data": (X, Y[:5])}, "validation_data"),
        ({"validation_data": (X[:, :2], Y)}, "cannot be evaluated on validation_data"),
        ({"validation_data": tensorflow.data.Dataset.from_tensors((X[:, :2], Y))}, "evaluated"),
        ({"class_weight": {"0": 2}}, "key '0'"),
        ({"verbose": 5}, "verbose is 5"),
    ]:
        with pytest.raises(tso.InvalidArgumentError, match=text):
            fit(model, **options)
    assert_close(model.get_weights(), [W, B], 0)
    with pytest.raises(tso.InvalidArgumentError, match="model.compile"):
        fit(keras.Sequential([layers.Dense(1)]))


class Centring(layers.Layer):
    """Its loss keeps the examples apart, but it remembers them."""

    def build(self, shape):
        self.centre = self.add_weight(
            name="centre", shape=[3], initializer="zeros", trainable=False
        )

    def call(self, x):
        update = self.centre.assign(tensorflow.reduce_mean(x, 0))
        if TF1:
            self.add_update(update)
        return x + 0


@pytest.mark.parametrize(
    "first, text",
    [
        (layers.BatchNormalization, "layer or group normalisation"),
        (Centring, "centre.* is assigned"),
    ],
)
def test_a_model_that_leaks_is_refused_and_left_as_it_was(first, text):
    model = keras.Sequential([first(input_shape=[3]), layers.Dense(1)])
    model.compile("sgd", "mse")
    before = model.get_weights()
    with pytest.raises(tso.UnsupportedGraphError, match=text):
        fit(model)
    assert_close(model.get_weights(), before, 0)


@pytest.mark.slow
def test_a_leak_from_an_input_that_the_loss_does_not_read():
    inputs = [keras.Input([3]), keras.Input([3])]
    heads = [layers.Dense(1)(inputs[0]), layers.BatchNormalization()(inputs[1])]
    model = keras.Model(inputs, heads)
    model.compile("sgd", ["mse", None])
    with pytest.raises(tso.UnsupportedGraphError, match="moving_.* is assigned"):
        fit(model, [X, X], [Y] if TF1 else [Y, Y])


@pytest.mark.slow
@pytest.mark.parametrize("form", [np.ndarray.tolist, scipy.sparse.csr_matrix])
def test_validation_data_in_other_forms(form):
    model = linear()
    history = fit(model, validation_data=(form(X), Y)).history
    assert_close(history["val_loss"], [model.evaluate(X, Y, verbose=0)])


def test_epsilon_is_the_total_of_all_calls_even_of_one_that_is_interrupted():
    def interrupt(batch, logs):
        if batch == 1:
            raise KeyboardInterrupt

    model, options = linear(metrics=["mae"]), {"batch_size": 3, "noise_multiplier": 2}
    with pytest.raises(KeyboardInterrupt):
        fit(model, callbacks=[keras.callbacks.LambdaCallback(on_batch_end=interrupt)], **options)
    total = tso.compute_epsilon(noise_multiplier=2, sampling_rate=0.25, steps=6, delta=1e-5)
    assert fit(model, **options).history["epsilon"] == [total]


@pytest.mark.slow
def test_a_file_that_lacks_the_models_earlier_steps_is_warned_of(tmp_path):
    model, ledger = linear(), tso.Ledger(tmp_path / "ledger.json")
    fit(model, batch_size=3, noise_multiplier=2)
    with pytest.warns(tso.SafetyWarning, match="has taken 4 private steps"):
        fit(model, batch_size=3, noise_multiplier=2, ledger=ledger)


@pytest.mark.slow
def test_a_second_call_may_have_longer_sequences():
    model = keras.Sequential([keras.Input([None, 3]), layers.GlobalAveragePooling1D(), linear()])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    for length in (2, 3):
        model.set_weights([W[:, None], B[None]])
        fit(model, np.stack([X] * length, 1))
        assert_close(model.get_weights(), oracle.after_a_step(0.75, 6))


class Rows:
    def __len__(self):
        return 12

    def __getitem__(self, at):
        return X[at], float(Y[at]), 2.0 * (at < 8)


@pytest.mark.slow
def test_sources_data_sets_memory_maps_and_objects(tmp_path):
    np.save(tmp_path / "x.npy", X)
    model, mapped = linear(), np.load(tmp_path / "x.npy", mmap_mode="r")
    dataset = tensorflow.data.Dataset.from_tensor_slices((X, Y)).shuffle(12)
    for x, y in (mapped, Y), (X.astype(object), Y.astype(object)), (dataset, None):
        model.set_weights([W[:, None], B[None]])
        fit(model, x, y)
        assert_close(model.get_weights(), oracle.after_a_step(1.5, 12))
    model.set_weights([W[:, None], B[None]])
    fit(model, Rows(), None)
    assert_close(model.get_weights(), oracle.after_a_step(0.75, 6, X[:8], Y[:8]))


@pytest.mark.slow
@pytest.mark.skipif(TF1, reason="a graph holds on to its layers")
def test_a_kept_step_follows_compile_and_does_not_keep_its_model():
    model = linear()
    fit(model)
    model.compile(model.optimizer, lambda y, found: 0 * found)
    fit(model)
    assert_close(model.get_weights(), oracle.after_a_step(1.5, 12))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
