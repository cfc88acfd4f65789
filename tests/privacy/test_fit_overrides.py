"""Each way in which Keras lets a model change its step: it trains as in `fit`, or is refused."""

import numpy as np
import pytest
import tensorflow

import tfsafeops as tso
from tests.privacy import test_fit
from tests.privacy.oracle import X, Y, assert_close
from tests.privacy.test_fit import fit
from tests.support import KERAS_3, needs_tf2

pytestmark = [*test_fit.pytestmark, pytest.mark.filterwarnings("error::tfsafeops.FallbackWarning")]
keras = tensorflow.keras
layers = keras.layers
WEIGHTS = np.arange(12) / 5.5


def compiled(kind=keras.Sequential, loss="mse", optimizer=None, rows=None, **options):
    model = kind([keras.Input([3], rows), layers.Dense(1, **options)])
    model.compile(optimizer or keras.optimizers.SGD(0.1), loss)
    return model


class Penalised(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=KERAS_3 ^ 1):
        penalty = tensorflow.reduce_mean((y_pred - x) ** 2) if training else 0.0
        return super().compute_loss(x, y, y_pred, sample_weight) + penalty


class Logging(keras.Sequential):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return {
            **super().compute_metrics(x, y, y_pred, sample_weight),
            "top": tensorflow.reduce_max(y),
        }


class Doubling(keras.Sequential):
    def call(self, inputs, training=None, mask=None):
        return super().call(inputs * (2.0 if training else 1.0))


def averaging():
    return compiled(
        optimizer=keras.optimizers.Adam(0.1, use_ema=True, weight_decay=0.5, clipnorm=0.1)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "make, options",
    [
        pytest.param(lambda: compiled(Penalised), {}, marks=needs_tf2, id="compute_loss"),
        pytest.param(lambda: compiled(Logging), {}, marks=needs_tf2, id="compute_metrics"),
        pytest.param(averaging, {}, marks=needs_tf2, id="optimizer"),
        pytest.param(lambda: compiled(Doubling), {}, id="call"),
        pytest.param(lambda: compiled(kernel_constraint="unit_norm"), {}, id="constraint"),
        pytest.param(lambda: compiled(rows=12), {}, id="batch_size"),
        pytest.param(compiled, {"sample_weight": WEIGHTS}, id="sample_weight"),
        pytest.param(compiled, {"class_weight": {0: 3.0, 1: 0.5}}, id="class_weight"),
    ],
)
def test_without_clipping_and_noise_it_trains_as_fit_does(make, options):
    stock, ours, y = make(), make(), np.float32(Y > 0)[:, None]
    ours.set_weights(stock.get_weights())
    expected = stock.fit(X, y, batch_size=12, epochs=2, verbose=0, **options).history
    found = fit(ours, X, y, clip_norm=1e6, epochs=2, **options).history
    assert_close(ours.get_weights(), stock.get_weights(), 1e-4)
    assert set(expected) < set(found)


@needs_tf2
def test_what_fit_private_would_pass_over_is_refused():
    def overriding(base, method):
        return type("Own", (base,), {method: lambda *_: None})

    patched = compiled()
    patched.train_step = lambda data: {}
    for model, text in [
        *((compiled(overriding(keras.Sequential, m)), m) for m in ("train_step", "fit")),
        (compiled(overriding(keras.Sequential, "make_train_function")), "make_train_function"),
        (compiled(optimizer=overriding(keras.optimizers.SGD, "minimize")()), "minimize"),
        (patched, "train_step"),
    ]:
        with pytest.raises(tso.UnsupportedGraphError, match=f"(?s)own {text}.*PrivateTrainer"):
            fit(model)
    model = keras.Sequential([keras.Input([4, 3], 2), layers.SimpleRNN(1, stateful=True)])
    model.compile("sgd", "mse")
    with pytest.raises(tso.UnsupportedGraphError, match="stateful=False"):
        fit(model)


@needs_tf2
def test_a_loss_that_would_cancel_the_weights_is_refused():
    class Normalising(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            errors = (y_pred[:, 0] - y) ** 2 * sample_weight
            return tensorflow.reduce_sum(errors) / tensorflow.reduce_sum(sample_weight)

    models = [compiled(Normalising)]
    if KERAS_3 and tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 7):
        models.append(compiled(loss=keras.losses.MeanSquaredError("mean_with_sample_weight")))
    for model in models:
        with pytest.raises(tso.UnsupportedGraphError, match="weight would cancel"):
            fit(model, sample_weight=WEIGHTS)


def assert_steps_as_examples_alone(loss, variables, data, clip_norm=0.1):
    rows = []
    for at in range(len(data[0])):
        with tensorflow.GradientTape() as tape:
            value = loss(*(tensorflow.constant(each[at : at + 1]) for each in data))
        rows.append(np.hstack([np.ravel(each) for each in tape.gradient(value, variables)]))
    expected = np.mean([row * min(1, clip_norm / np.linalg.norm(row)) for row in rows], 0)
    before = np.hstack([np.ravel(each) for each in variables])
    options = {"batch_size": len(rows), "epochs": 1, "delta": 1e-5, "noise_multiplier": 0}
    trainer = tso.PrivateTrainer(
        loss, keras.optimizers.SGD(1.0), data, var_list=variables, clip_norm=clip_norm, **options
    )
    (report,) = trainer.run()
    assert report.clipped
    assert_close([before - np.hstack([np.ravel(each) for each in variables])], [expected])


def network(inputs, outputs):
    return keras.Sequential([keras.Input([inputs]), layers.Dense(4, "tanh"), layers.Dense(outputs)])


def random_run(loss, variables):
    """Return the mean loss of the first and of the last steps."""
    options = {"clip_norm": "auto", "batch_size": 6, "epochs": 60, "delta": 1e-5, "seed": 0}
    adam = keras.optimizers.Adam(0.05)
    trainer = tso.PrivateTrainer(
        loss, adam, X + 3, var_list=variables, noise_multiplier=0.3, **options
    )
    losses = [report.loss for report in trainer.run()]
    return np.nanmean(losses[:5]), np.nanmean(losses[-10:])


@needs_tf2
@pytest.mark.slow
def test_a_variational_autoencoder():
    encoder, decoder = network(3, 4), network(2, 3)

    def loss(x, noise=None):
        mean, log_variance = tensorflow.split(encoder(x), 2, axis=1)
        noise = tensorflow.random.normal(tensorflow.shape(mean)) if noise is None else noise
        made = decoder(mean + noise * tensorflow.exp(log_variance / 2))
        divergence = (mean**2 + tensorflow.exp(log_variance) - 1 - log_variance) / 2
        return tensorflow.reduce_mean(
            tensorflow.reduce_sum((made - x) ** 2, 1)
        ) + tensorflow.reduce_mean(divergence)

    variables = encoder.trainable_variables + decoder.trainable_variables
    assert_steps_as_examples_alone(loss, variables, (X[:4], X[4:8, :2]))
    first, last = random_run(loss, variables)
    assert last < first / 3


@needs_tf2
@pytest.mark.slow
def test_the_discriminator_of_a_gan():
    generator, discriminator = network(2, 3), network(3, 1)
    entropy, before = keras.losses.BinaryCrossentropy(from_logits=True), generator.get_weights()

    def loss(x, noise=None):
        noise = tensorflow.random.normal([tensorflow.shape(x)[0], 2]) if noise is None else noise
        real, made = discriminator(x), discriminator(generator(noise))
        return entropy(tensorflow.ones_like(real), real) + entropy(
            tensorflow.zeros_like(made), made
        )

    assert_steps_as_examples_alone(loss, discriminator.trainable_variables, (X[:4], X[4:8, :2]))
    first, last = random_run(loss, discriminator.trainable_variables)
    assert last < first / 3
    assert_close(generator.get_weights(), before, 0)
