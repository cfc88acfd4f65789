import copy
import pickle
import threading

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.backprop import loops, placements
from tests.hazards import has_wide_sum, temporaries_in_loops
from tests.support import (
    TF1,
    TF_VERSION,
    control_flow,
    needs_contrib,
    needs_keras_2,
    needs_tf2,
    session,
)

keras = tensorflow.keras
# Later Keras optimizers work only eagerly and in tf.function.
graph_optimizers = getattr(keras.optimizers, "legacy", keras.optimizers)


def stock(optimizer):
    return optimizer


def model():
    with tf.variable_scope("model", use_resource=True):
        return loops.simple_loop()


def synchronised(optimizer):
    return tf.train.SyncReplicasOptimizer(optimizer, replicas_to_aggregate=1)


def step():
    return tf.train.get_or_create_global_step()


ENTRY_POINTS = {
    "minimize": lambda safe: safe(tf.train.AdamOptimizer()).minimize(model()[0]),
    "compute_gradients": lambda safe: safe(tf.train.AdamOptimizer()).compute_gradients(*model()),
    "callable loss": lambda safe: safe(tf.train.AdamOptimizer()).minimize(lambda: model()[0]),
    "inside SyncReplicas": lambda safe: synchronised(safe(tf.train.AdamOptimizer())).minimize(
        model()[0], step()
    ),
    "around SyncReplicas": lambda safe: safe(synchronised(tf.train.AdamOptimizer())).minimize(
        model()[0], step()
    ),
    "get_gradients": lambda safe: safe(graph_optimizers.Adam()).get_gradients(*model()),
    "get_updates": lambda safe: safe(graph_optimizers.Adam()).get_updates(*model()),
    "Keras minimize": lambda safe: safe(graph_optimizers.Adam()).minimize(
        lambda: model()[0], tf.trainable_variables
    ),
}
TAPED = ("callable loss", "Keras minimize")
OF_KERAS_2 = ("get_gradients", "get_updates", "Keras minimize")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[needs_keras_2] * (n in OF_KERAS_2)) for n in ENTRY_POINTS]
)
@pytest.mark.quick_cases(2)
def test_each_entry_point_is_safe_and_makes_the_same_variables(name):
    def build(safe):
        with tf.Graph().as_default() as graph:
            ENTRY_POINTS[name](safe)
            return has_wide_sum(graph), [variable.name for variable in tf.global_variables()]

    with control_flow(2 if name in TAPED else 1):  # a tape cannot see into a v1 loop
        stock_hazard, stock_names = build(stock)
        hazard, names = build(tso.safe_optimizer)
    assert stock_hazard and not hazard
    assert names == stock_names


def test_training_takes_the_same_steps_without_temporaries():
    def train(safe):
        with tf.Graph().as_default():
            tf.set_random_seed(1)
            loss, (w,) = model()
            optimizer = safe(tf.train.MomentumOptimizer(0.01, 0.9))
            update = optimizer.minimize(loss)
            with session() as opened:
                for _ in range(3):
                    opened.run(update)
                values = opened.run([w, optimizer.get_slot(w, "momentum")])
            return values, temporaries_in_loops(update)

    (expected, stock_hazards), (got, hazards) = train(stock), train(tso.safe_optimizer)
    assert stock_hazards and not hazards
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "options, asked, expected",
    [({}, False, True), ({"colocate": False}, False, False), ({"colocate": False}, True, True)],
)
def test_colocation(options, asked, expected):
    with tf.device(placements.SECOND):
        loss = tf.sin(tf.get_variable("x", []))
    optimizer = tso.safe_optimizer(tf.train.AdamOptimizer(), **options)
    ((gradient, _),) = optimizer.compute_gradients(loss, colocate_gradients_with_ops=asked)
    assert (gradient.device == placements.SECOND) == expected


def fit_recurrent_model(optimizer):
    """Return the trained weights, and whether the training step has a hazard."""
    seen = []

    def loss(expected, predicted):
        seen.append(predicted.graph)
        return tf.reduce_mean(tf.square(expected - predicted))

    cell = keras.layers.LSTMCell(2, implementation=1)
    network = keras.Sequential([keras.layers.RNN(cell, input_shape=(3, 2))])
    random = np.random.RandomState(0)
    network.set_weights([random.uniform(-1, 1, w.shape) for w in network.get_weights()])
    network.compile(optimizer, loss)
    network.fit(random.rand(4, 3, 2), random.rand(4, 2), epochs=2, shuffle=False, verbose=0)
    return network, has_wide_sum(seen[-1])


def assert_fits_alike(make_optimizer):
    expected, stock_hazard = fit_recurrent_model(make_optimizer())
    weights = expected.get_weights()
    if not tf.executing_eagerly():
        keras.backend.clear_session()
    network, hazard = fit_recurrent_model(tso.safe_optimizer(make_optimizer()))
    assert stock_hazard and not hazard
    for got, wanted in zip(network.get_weights(), weights):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6)
    return network


@pytest.mark.slow
@pytest.mark.eager
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(keras.optimizers.Adam, id="Keras"),
        pytest.param(
            tf.train.AdamOptimizer,
            id="tf.train",
            marks=pytest.mark.skipif(not TF1, reason="Keras takes these gradients by its own tape"),
        ),
    ],
)
def test_compile_and_fit(make):
    try:
        assert_fits_alike(make)
    finally:
        keras.backend.clear_session()


@needs_tf2
@pytest.mark.eager
@needs_keras_2
def test_the_patch_covers_the_tape_that_the_proxy_cannot_reach():
    with tso.patch():
        _, hazard = fit_recurrent_model(tf.train.AdamOptimizer())
    assert not hazard


@pytest.mark.eager
@needs_keras_2
def test_a_saved_model_names_the_real_optimizer(tmp_path):
    path = str(tmp_path / "model.h5")
    network = keras.Sequential([keras.layers.Dense(1, input_shape=(2,))])
    network.compile(tso.safe_optimizer(keras.optimizers.Adam(0.25)), "mse")
    network.train_on_batch(np.ones([2, 2]), np.ones([2, 1]))
    network.save(path)
    network.save_weights(str(tmp_path / "checkpoint"))
    loaded = keras.models.load_model(path).optimizer
    assert type(loaded).__name__ == "Adam"
    assert loaded.get_config()["learning_rate"] == 0.25
    keras.backend.clear_session()


@pytest.mark.slow
@pytest.mark.skipif(TF_VERSION >= (2, 16), reason="TensorFlow 2.16 removed Estimators")
def test_estimator(tmp_path):
    hazards = []

    def model_fn(features, mode, params):
        loss, _ = model()
        update = params["optimizer"].minimize(loss, step())
        hazards.append(has_wide_sum(loss.graph))
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)

    def train(safe):
        estimator = tf.estimator.Estimator(
            model_fn,
            str(tmp_path / safe.__name__),
            tf.estimator.RunConfig(tf_random_seed=1),
            params={"optimizer": safe(tf.train.AdamOptimizer(0.1))},  # the Estimator deep-copies it
        )
        return estimator.train(lambda: tf.zeros([1]), steps=2).get_variable_value("model/w")

    np.testing.assert_allclose(train(stock), train(tso.safe_optimizer), rtol=1e-4)
    assert hazards == [True, False]


@pytest.mark.slow
@needs_contrib
def test_optimize_loss():
    optimizer = tso.safe_optimizer(tf.train.AdamOptimizer())
    update = tensorflow.contrib.layers.optimize_loss(
        model()[0], None, None, optimizer, summaries=[]
    )
    assert not has_wide_sum(update.graph)


@needs_tf2
@pytest.mark.eager
@needs_keras_2
def test_it_trains_eagerly_and_in_a_function_without_noise(caplog):
    w = tensorflow.Variable(1.0)
    optimizer = tso.safe_optimizer(keras.optimizers.SGD(0.25))

    def descend():
        optimizer.minimize(lambda: w * w, [w])

    descend()
    tf.function(descend)()
    assert w.numpy() == 0.25
    assert not caplog.records


def test_the_proxy_is_transparent():
    inner = tf.train.AdamOptimizer(name="Mine")
    optimizer = tso.safe_optimizer(inner)
    assert isinstance(optimizer, tf.train.AdamOptimizer)
    assert optimizer.get_name() == "Mine"
    optimizer.note = 1
    assert inner.note == 1
    assert optimizer == inner and {inner: 1}[optimizer]


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), tso.safe_optimizer],
    ids=["copy", "deepcopy", "pickle", "twice"],
)
def test_copies_stay_safe(duplicate, graph):
    duplicate(tso.safe_optimizer(tf.train.AdamOptimizer())).minimize(model()[0])
    assert not has_wide_sum(graph)


def test_other_threads_and_later_calls_stay_stock():
    hazards = []

    def differentiate():
        with tf.Graph().as_default() as graph:
            tf.gradients(*model())
        hazards.append(has_wide_sum(graph))

    class Interrupted(tf.train.AdamOptimizer):
        def compute_gradients(self, *args, **kwargs):
            differentiate()
            thread = threading.Thread(target=differentiate)
            thread.start()
            thread.join()
            raise KeyError

    with pytest.raises(KeyError):
        tso.safe_optimizer(Interrupted()).minimize(tf.constant(1.0))
    differentiate()
    assert hazards == [False, True, True]


@pytest.mark.parametrize("value", ["adam", None, tf.train.AdamOptimizer])
def test_only_an_optimizer_is_accepted(value):
    with pytest.raises(tso.InvalidArgumentError, match="Pass an instance"):
        tso.safe_optimizer(value)
