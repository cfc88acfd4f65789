"""Runs of `fit_private` that need a process of their own: `python -m ... PROGRAM FOLDER`."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfsafeops as tso
from tests.privacy import oracle
from tests.privacy.oracle import X, Y, assert_close
from tests.privacy.test_fit import fit, linear
from tests.privacy.test_trainer import Linear, trainer, unknown

keras = tf.keras


def killed(folder):
    """The first run is killed in its third epoch. The second resumes."""
    ledger = tso.Ledger(folder / "ledger.json")
    is_first = not ledger.steps

    def kill(batch, logs):
        if is_first and ledger.steps == 10:
            os.kill(os.getpid(), signal.SIGKILL)

    model = linear()
    callbacks = [
        keras.callbacks.BackupAndRestore(str(folder / "backup")),
        keras.callbacks.LambdaCallback(on_batch_end=kill),
    ]
    history = fit(model, epsilon=3, batch_size=3, epochs=4, ledger=ledger, callbacks=callbacks)
    print(json.dumps([history.epoch, int(model.optimizer.iterations.numpy())]))


def with_two_devices():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def mirrored(folder):
    with_two_devices()
    strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    check_steps(strategy, folder)
    with strategy.scope():
        model, optimizer = Linear(), keras.optimizers.SGD(1.0)
    with pytest.warns(tso.FallbackWarning):
        made = trainer(
            lambda x, y: model.mean(unknown(x), y),
            (X[:5], Y[:5]),
            optimizer,
            var_list=model.weights,
            batch_size=5,
        )
    assert_close(model.after(made)[0], oracle.after_a_step(1.5, 5, X[:5], Y[:5]))


def worker(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    model = check_steps(strategy, folder)
    with pytest.raises(tso.InvalidArgumentError, match="different orders"):
        fit(model, np.roll(X, strategy.cluster_resolver.task_id, 0))


def check_steps(strategy, folder):
    with strategy.scope():
        model = linear(metrics=["mae"])
        layers = [
            keras.layers.Embedding(500, 20),
            keras.layers.Dropout(0.1),
            keras.layers.Flatten(),
        ]
        table = keras.Sequential([keras.Input([1]), *layers])
        table.compile(keras.optimizers.SGD(1.0), "mse")
    history = fit(model, examples_at_once=3, callbacks=[keras.callbacks.Callback()]).history
    assert_close(model.get_weights(), oracle.after_a_step(1.5, 12))
    errors = X @ oracle.W + oracle.B - Y
    assert_close(history["loss"] + history["mae"], [np.mean(errors**2) / 2, np.abs(errors).mean()])

    for steps in (2, 4):
        (before,) = table.get_weights()
        options = {
            "noise_multiplier": 2,
            "batch_size": 1,
            "ledger": tso.Ledger(folder / "ledger.json"),
        }
        history = fit(table, np.zeros([2, 1], int), np.zeros([2, 20]), **options).history
        oracle.assert_gaussian((table.get_weights()[0] - before)[1:], 2 * 1.5 * 2**0.5)
        spent = tso.compute_epsilon(noise_multiplier=2, sampling_rate=0.5, steps=steps, delta=1e-5)
        assert history["epsilon"] == [spent]
    print(table.get_weights()[0].sum())
    return model


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
