"""Callbacks of `fit_private` may show the unprotected figures, and may not steer by them."""

import numpy as np
import pytest
import tensorflow

import tfsafeops as tso
from tests.privacy import test_fit
from tests.privacy.oracle import B, W, X, Y, assert_close
from tests.privacy.test_fit import fit, linear
from tests.support import TF1

pytestmark = test_fit.pytestmark
keras = tensorflow.keras
calls = keras.callbacks
PUBLIC = X[:4] + 1, Y[:4]


def test_those_that_steer_by_the_private_data_are_refused_before_the_first_step(tmp_path):
    model, path = linear(metrics=["mae"]), str(tmp_path / "{loss:.2f}.weights.h5")
    best = calls.ModelCheckpoint(path[:-20] + ".weights.h5", "loss", 0, True, True)
    for callback, options in [
        (calls.TerminateOnNaN(), {}),
        (calls.EarlyStopping("loss"), {}),
        (calls.ReduceLROnPlateau("median_norm"), {}),
        (calls.EarlyStopping("val_loss"), {"validation_split": 0.25, "batch_size": 9}),
        (calls.EarlyStopping("val_loss"), {"validation_data": (X[:4], Y[:4])}),
        (calls.ModelCheckpoint(path, save_weights_only=True), {}),
        (best, {}),
    ]:
        with pytest.raises(tso.InvalidArgumentError, match="without noise"):
            fit(model, callbacks=[callback], **options)
    assert_close(model.get_weights(), [W, B], 0)


def test_a_callback_of_ones_own_cannot_steer_by_them(tmp_path):
    model = linear()

    def stop():
        model.stop_training = True

    def slow_down():
        if TF1:
            keras.backend.set_value(model.optimizer.lr, 0.1)
        else:
            model.optimizer.learning_rate.assign(0.1)

    for act, text in [
        (lambda logs: logs["loss"] < 0 and stop(), "tests its value"),
        (lambda logs: np.isnan(logs.get("loss")) and stop(), "tests its value"),
        (lambda logs: dict(logs)["loss"] * 2 > 0 and stop(), "stops the run"),
        (lambda logs: float(logs["clipped"]) >= 0 and slow_down(), "learning rate"),
        (lambda logs: sum(logs.values()) and model.save(str(tmp_path / "m.h5")), "model.save"),
    ]:
        callback = calls.LambdaCallback(on_epoch_end=lambda _, logs, act=act: act(logs))
        with pytest.raises(tso.InvalidArgumentError, match=text):
            fit(model, callbacks=[callback])
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_loggers_get_all_figures_and_public_data_may_steer(tmp_path):
    model, seen, path = linear(), [], tmp_path / "log.csv"

    def note(epoch, logs):
        seen.append((f"{logs['loss']:.3f}", logs["loss"], sorted(model.history.history)))

    given = [
        calls.LambdaCallback(on_epoch_end=note),
        calls.EarlyStopping("val_loss", patience=1, min_delta=1e9),
        calls.CSVLogger(str(path)),
    ]
    history = fit(model, callbacks=given, validation_data=PUBLIC, epochs=5).history
    assert [each[:2] for each in seen] == [(f"{loss:.3f}", loss) for loss in history["loss"]]
    assert len(seen) == 2 and seen[1][2] == ["epsilon", "val_loss"] and seen[0][1] > 0
    assert {"loss", "median_norm", "epsilon"} < set(path.read_text().splitlines()[0].split(","))


def test_no_callback_finds_a_metrics_total_in_the_model():
    metric, held = keras.metrics.MeanAbsoluteError(name="error"), []
    model = linear(metrics=[metric])

    def look(*_):
        metrics = [metric] if TF1 else model.metrics
        held.extend(
            keras.backend.get_value(v) if TF1 else v.numpy() for m in metrics for v in m.variables
        )

    hooks = ["train_batch_begin", "train_batch_end", "test_batch_end", "test_end", "epoch_end"]
    watch = calls.Callback()
    vars(watch).update({f"on_{hook}": look for hook in hooks})
    still = calls.LearningRateScheduler(lambda epoch: 0.0)
    options = {"batch_size": 3, "validation_split": 0.25, "seed": 0}
    history = fit(model, callbacks=[watch, still], **options).history
    look()
    assert len(held) > 10 and not np.any(held)
    errors = np.concatenate(
        list(tso.poisson_batches(np.abs(X @ W + B - Y)[:9], 3, steps=3, seed=0))
    )
    assert_close(history["error"], [errors.mean()])
