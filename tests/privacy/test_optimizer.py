"""`private_optimizer`: its step, its noise, and the ways round it."""

import copy
import pickle
import sys

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.cli.launch import environment, python
from tests.privacy import oracle
from tests.privacy.oracle import B, W, X, Y, as_keras_runs, assert_close, assert_gaussian
from tests.support import TF1, needs_keras_2, needs_tf2, run, session

keras = tensorflow.keras


def private(optimizer=None, **settings):
    settings = {"clip_norm": 1.5, "noise_multiplier": 0, "expected_batch_size": 10, **settings}
    return tso.private_optimizer(optimizer or tf.train.GradientDescentOptimizer(1.0), **settings)


class Linear:
    def __init__(self):
        self.weights = [
            tf.Variable(W, name="w", use_resource=True),
            tf.Variable(B, name="b", use_resource=True),
        ]

    def __call__(self, x, y):
        return (tf.reduce_sum(x * self.weights[0], 1) + self.weights[1] - y) ** 2 / 2


class Fed(Linear):
    def __init__(self):
        super().__init__()
        self.x, self.y = tf.placeholder(tf.float32, [None, 3]), tf.placeholder(tf.float32, [None])
        self.losses = self(self.x, self.y)
        self.loss = tf.reduce_mean(self.losses)

    def feed(self, rows=slice(None)):
        return {self.x: X[rows], self.y: Y[rows]}

    def after(self, step, *batches):
        with session() as opened:
            for rows in batches or [slice(None)]:
                opened.run(step, self.feed(rows))
            return opened.run(self.weights)


@pytest.mark.parametrize(
    "values, slopes",
    [
        (lambda x, w: x / w, [0, -1, -1 / 16]),
        pytest.param(lambda x, w: w ** (x / 2), [0, 0.5, 0.25], marks=pytest.mark.slow),
        pytest.param(
            lambda x, w: x * w[1] * tf.log(tf.stop_gradient(w)),
            [0, np.log(4), 0],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_an_example_that_reads_a_weight_at_a_pole_does_not_drop_the_others(values, slopes):
    w, ids = tf.Variable([0.0, 1, 4]), tf.placeholder(tf.int32, [None])
    chosen = tf.one_hot(ids, 3)
    x = tf.reduce_sum(chosen, 1, keepdims=True)
    losses = tf.reduce_sum(tf.where_v2(chosen > 0, values(x, w), 0.0), 1)
    optimizer = private(expected_batch_size=1)
    fetches = optimizer.compute_gradients(losses, [w])[0][0], optimizer.not_finite
    with session() as opened:
        assert_close(opened.run(fetches, {ids: [1, 2]}), [slopes, 0])
        assert_close(opened.run(fetches, {ids: [1, 0, 2]}), [slopes, 1])


@pytest.mark.parametrize("clip_norm", [1.5, [1.0, 0.3]], ids=str)
def test_a_step_on_a_scalar_loss(clip_norm):
    model, steps = Fed(), tf.Variable(0)
    optimizer = private(clip_norm=clip_norm if clip_norm == 1.5 else [*clip_norm, 1])
    assert isinstance(optimizer, tf.train.GradientDescentOptimizer)
    model.weights.append(steps)
    found = model.after(optimizer.minimize(model.loss, steps))
    assert_close(found, [*oracle.after_a_step(clip_norm, 10), 1])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["vector", "kept axes", "constants", "function"])
def test_other_forms_of_the_loss(form):
    model = Fed()
    loss = {
        "vector": model.losses[:, None],
        "kept axes": tf.reduce_mean(model.losses, keepdims=True),
        "constants": tf.reduce_mean(model(tf.constant(X), tf.constant(Y))),
        "function": lambda: model.loss,
    }[form]
    assert_close(model.after(private().minimize(loss)), oracle.after_a_step(1.5, 10))


@pytest.mark.slow
def test_in_a_function_the_loss_is_not_run_on_an_empty_batch():
    model, optimizer = Fed(), private()

    def loss(x, y):
        with tf.control_dependencies([tf.Assert(tf.size(y) > 0, [y])]):
            return tf.reduce_mean(model(x, y))

    @tf.function
    def step(x, y):
        optimizer.minimize(loss, var_list=model.weights, args=(x, y))
        return y

    found = model.after(step(model.x, model.y), slice(0), slice(None))
    assert_close(found, oracle.after_a_step(1.5, 10))


@pytest.mark.slow
@pytest.mark.skipif(not TF1, reason="TensorFlow Privacy 0.2.2 is for TensorFlow 1")
def test_the_step_is_tensorflow_privacys(monkeypatch):
    monkeypatch.setattr(sys, "skip_tf_privacy_import", True, raising=False)
    theirs = pytest.importorskip("tensorflow_privacy.privacy.optimizers.dp_optimizer")
    model = Fed()
    ours = private(tf.train.AdamOptimizer(0.1), expected_batch_size=12).minimize(model.loss)
    peer = theirs.DPAdamGaussianOptimizer(1.5, 0.0, 12, learning_rate=0.1).minimize(model.losses)
    assert_close(*(model.after(step, *[slice(None)] * 3) for step in (ours, peer)))


def embedded(**settings):
    """Return the ids and the gradients of a table, a second one, and a weight that is not used."""
    ids = tf.placeholder(tf.int32, [None])
    tables = [tf.Variable(tf.zeros([500, 20])) for _ in range(3)]
    losses = tf.reduce_sum(tf.gather(tables[0], ids) * tf.gather(tables[1], ids), 1)
    pairs = private(noise_multiplier=2, **settings).compute_gradients(losses, tables)
    return ids, [gradient for gradient, _ in pairs]


def assert_independent(*draws):
    assert np.abs(np.triu(np.corrcoef([np.ravel(each) for each in draws]), 1)).max() < 0.07


def test_every_entry_gets_new_gaussian_noise_whatever_the_graphs_seed():
    ids, gradients = embedded(clip_norm=[3, 4, 12])
    with session() as opened:
        draws = opened.run(gradients, {ids: [1, 2]}) + opened.run(gradients, {ids: []})
    draws += run(gradients, {ids: [1, 2]})
    for each in draws:
        assert_gaussian(each, 2 * 13 / 10)
    assert_independent(*draws)


@pytest.mark.slow
def test_a_seed_repeats_the_noise_and_accumulating_draws_it_once():
    def draws(seed, calls=1):
        with tf.Graph().as_default():
            ids, gradients = embedded(seed=seed, accumulation_steps=calls)
            with session() as opened:
                return [opened.run(gradients[0], {ids: [0]}) for _ in range(2 * calls)]

    first, second = draws(1)
    assert_gaussian(first, 2 * 1.5 / 10)
    assert_independent(first, second, *draws(2))
    assert_close(draws(1, calls=2), [0 * first, first, 0 * first, second], 0)


def test_one_example_moves_the_gradient_by_the_bound_at_most():
    model = Fed()
    gradients = [pair[0] for pair in private().compute_gradients(model.loss)]
    with session() as opened:
        without = np.hstack(opened.run(gradients, model.feed()))
        for value in (3, 1e6, 1e30, np.inf, np.nan):
            feed = {model.x: np.vstack([X, [[value] * 3]]), model.y: np.append(Y, 0)}
            moved = np.linalg.norm(np.hstack(opened.run(gradients, feed)) - without) * 10
            assert moved == pytest.approx(1.5 if value < 1e30 else 0, abs=1e-4)


def keras_in_a_graph():
    return getattr(keras.optimizers, "legacy", keras.optimizers).SGD(1.0, momentum=0.5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tf.train.MomentumOptimizer(1.0, 0.5),
        pytest.param(keras_in_a_graph, marks=[pytest.mark.slow, needs_keras_2]),
    ],
    ids=["tf.train", "keras"],
)
def test_accumulated_calls_make_one_step(make):
    model = Fed()
    step = private(make(), accumulation_steps=3).minimize(model.loss, var_list=model.weights)
    parts = [slice(0, 5), slice(0, 0), slice(5, 12)]
    assert_close(model.after(step, *parts[:2]), [W, B], 0)
    first = oracle.after_a_step(1.5, 10)
    second = oracle.after_a_step(1.5, 10, X, Y, *first)
    expected = [now + 0.5 * (one - start) for now, one, start in zip(second, first, [W, B])]
    assert_close(model.after(step, *parts, *parts), expected)
    assert not any("total" in each.name for each in tf.global_variables()), "none is ever saved"


def test_it_applies_only_what_is_made_of_its_own_gradients():
    model, optimizer = Fed(), private()
    ours = [pair[0] for pair in optimizer.compute_gradients(model.loss)]
    plain = tf.gradients(model.loss, model.weights)
    others = [pair[0] for pair in private().compute_gradients(model.loss)]
    fed = [tf.placeholder(tf.float32, [3]), None]
    for gradients in (plain, others, fed, [W, B], [ours[0], plain[1]], [ours[0] * model.loss]):
        with pytest.raises(tso.InvalidArgumentError, match="without clipping or noise"):
            optimizer.apply_gradients(zip(gradients, model.weights))
    with pytest.raises(tso.InvalidArgumentError, match="without clipping or noise"):
        optimizer._apply_dense(plain[0], model.weights[0])
    halved = [each / 2 + 0 * weight for each, weight in zip(ours, model.weights)]
    step = optimizer.apply_gradients(zip(halved, model.weights))
    assert_close(model.after(step), oracle.after_a_step(1.5, 20))


def _flattened(model):
    return tf.reshape(model.x * model.weights[0], [-1])


def _padded(model):
    return tf.reduce_mean(tf.placeholder(tf.float32, [None, None]) * model.weights[1], 1)


@pytest.mark.parametrize(
    "loss, text",
    [
        (lambda m: tf.reduce_mean(m(m.x - tf.reduce_mean(m.x, 0), m.y)), "PrivateTrainer"),
        (lambda m: m(m.x / tf.reduce_max(m.x), m.y), "not proved separate"),
        (lambda m: m.losses / tf.to_float(tf.size(m.y)), "size of the batch"),
        (lambda m: m.losses * tf.to_float(tf.range(tf.size(m.y))), "position"),
        (_padded, "padded length"),
        (_flattened, "cannot be trained privately"),
        (lambda m: m.x * m.weights[0], "one entry for each example"),
    ],
)
def test_what_has_no_bound_is_refused(loss, text):
    model = Fed()
    with pytest.raises(tso.Error, match=text):
        private().minimize(loss(model), var_list=model.weights)


@pytest.mark.parametrize(
    "name, values",
    {
        "clip_norm": [0, None, np.inf, [], [1, -1], "1"],
        "noise_multiplier": [-1, np.nan, np.inf, None],
        "expected_batch_size": [0, None],
        "accumulation_steps": [0, 1.5],
        "seed": [-1, "0"],
        "optimizer": ["adam", tf.train.AdamOptimizer, private()],
    }.items(),
)
def test_bad_settings(name, values):
    for value in values:
        with pytest.raises(tso.InvalidArgumentError, match=name):
            private(**{"noise_multiplier": 1, name: value})


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.quick_cases(1)
def test_a_learning_rate_from_the_batch_is_refused(accumulated):
    model = Fed()

    def step(rate):
        optimizer = tf.train.MomentumOptimizer(rate, 0.9)
        return private(optimizer, accumulation_steps=accumulated).minimize(model.loss)

    assert step(tf.placeholder(tf.float32, [])) is not None
    largest, unread = tf.reduce_max(model.x), tf.placeholder(tf.float32, [None])
    for rate in largest, tf.cond(largest > 5, lambda: 1.0, lambda: 0.0), tf.reduce_max(unread):
        with pytest.raises(tso.ExamplesMixError, match="learning rate"):
            step(rate)


def test_loss_scaling_around_it_is_refused():
    scaling = getattr(tf, "mixed_precision", tf.train.experimental)
    optimizer = scaling.MixedPrecisionLossScaleOptimizer(private(), 128.0)
    with pytest.raises(tso.InvalidArgumentError, match="scaled gradients"):
        optimizer.minimize(Fed().loss)


@pytest.mark.slow
@pytest.mark.eager
@needs_tf2
def test_a_function_returns_its_step_and_op_determinism_leaves_the_noise_new():
    model = Linear()
    optimizer = private(keras.optimizers.SGD(1.0), noise_multiplier=1, accumulation_steps=2)
    step = tensorflow.function(lambda: optimizer.minimize(model, model.weights, args=(X, Y)))
    found = []
    tensorflow.config.experimental.enable_op_determinism()
    try:
        for _ in range(2):
            for variable, value in zip(model.weights, (W, B)):
                variable.assign(value)
            step(), step()
            found.append(model.weights[0].numpy())
    finally:
        sys.modules["tensorflow.python.framework.config"].disable_op_determinism()
    assert not np.allclose(*found)


def test_copies_stay_private():
    optimizer, weight = private(), tf.Variable(1.0)
    for each in (
        copy.copy(optimizer),
        copy.deepcopy(optimizer),
        pickle.loads(pickle.dumps(optimizer)),
    ):
        with pytest.raises(tso.InvalidArgumentError, match="without clipping"):
            each.apply_gradients([(tf.ones([]), weight)])


@pytest.mark.slow
@pytest.mark.skipif(not TF1, reason="current TensorFlow has no Estimator")
def test_in_an_estimator(tmp_path):
    def model_fn(features, labels, mode):
        losses = Linear()(features, labels)
        loss, optimizer = tf.reduce_mean(losses), private(accumulation_steps=2)
        tf.summary.scalar("mean", tf.metrics.mean(losses)[1])
        step = optimizer.minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    estimator = tf.estimator.Estimator(model_fn, str(tmp_path))
    estimator.train(lambda: tf.data.Dataset.from_tensor_slices((X, Y)).batch(7).repeat(), steps=1)
    assert estimator.get_variable_names() == ["b", "global_step", "w"]
    assert_close([*map(estimator.get_variable_value, "wb")], oracle.after_a_step(1.5, 10))


@pytest.mark.eager
@needs_tf2
def test_eager_steps_and_tapes():
    model, optimizer = Linear(), private(keras.optimizers.SGD(1.0), accumulation_steps=2)
    for rows in (slice(0), slice(None)):
        optimizer.minimize(model, model.weights, args=(X[rows], Y[rows]))
    assert_close(model.weights, oracle.after_a_step(1.5, 10))
    with tf.GradientTape(persistent=True) as tape:
        loss = tf.reduce_mean(model(X, Y))
    gradients = tape.gradient(loss, model.weights)
    for attempt in (
        lambda: optimizer.minimize(loss, model.weights, tape=tape),
        lambda: optimizer.apply_gradients(zip(gradients, model.weights)),
        lambda: optimizer.update_step(gradients[0], model.weights[0]),
    ):
        with pytest.raises(tso.InvalidArgumentError, match="fit_private"):
            attempt()


@pytest.mark.slow
@pytest.mark.eager
@needs_tf2
def test_a_closure_is_read_anew_in_each_step():
    model, optimizer, expected = Linear(), private(keras.optimizers.SGD(1.0)), [W, B]

    def loss():
        return tf.reduce_mean(model(tf.constant(x), tf.constant(y)))

    with pytest.warns(tso.FallbackWarning, match="traced anew"):
        for x, y in [(X[:5], Y[:5]), (X[5:], Y[5:])]:
            optimizer.minimize(loss, model.weights)
            expected = oracle.after_a_step(1.5, 10, x, y, *expected)
    assert_close(model.weights, expected)


@pytest.mark.slow
@pytest.mark.eager
@needs_tf2
def test_a_new_trace_goes_on_with_the_sums_and_the_noise():
    table = tf.Variable(tf.zeros([500, 20]))
    optimizer = private(keras.optimizers.SGD(1.0), noise_multiplier=2, accumulation_steps=2, seed=0)
    mean = keras.metrics.Mean()

    @tf.function
    def step(ids):
        losses = 0 * tf.reduce_sum(tf.gather(table, ids), 1)
        mean.update_state(losses)
        optimizer.minimize(losses, [table])

    seen = []
    for size in (2, 3, 2, 4):
        step(tf.range(size))
        seen.append(table.numpy())
    assert not seen[0].any() and np.array_equal(seen[1], seen[2])
    assert_gaussian(seen[1], 0.3)
    assert_independent(seen[1], seen[3] - seen[1])


@as_keras_runs
@pytest.mark.parametrize("kind", ["keras", "tf.train"] if TF1 else ["keras"])
def test_a_stock_fit_is_refused(kind):
    model = keras.Sequential([keras.layers.Dense(1, input_shape=[3])])
    model.set_weights([W[:, None], B[None]])
    model.compile(private(keras.optimizers.SGD(0.5) if kind == "keras" else None), "mse")
    with pytest.raises(tso.Error, match="fit_private"):
        model.fit(X, Y, verbose=0)
    assert_close(model.get_weights(), [W, B])


@as_keras_runs
def test_its_config_makes_no_plain_optimizer():
    with pytest.warns(tso.SafetyWarning, match="is a plain one"):
        config = private(keras.optimizers.SGD(0.5)).get_config()
    with pytest.raises((TypeError, ValueError), match="private_optimizer"):
        keras.optimizers.SGD.from_config(config)


def test_it_counts_the_examples_that_are_not_finite(capfd):
    model, optimizer = Fed(), private()
    step = optimizer.minimize(model.loss)
    feed = {model.x: X, model.y: np.where(np.arange(12) < 3, np.nan, Y)}
    assert run([step, optimizer.not_finite], model.feed())[1] == 0
    assert "not finite" not in capfd.readouterr().err
    assert run([step, optimizer.not_finite], feed)[1] == 3
    assert "not finite" in capfd.readouterr().err


def test_automatic_clipping():
    model = Fed()
    rows = (X @ W + B - Y)[:, None] * np.c_[X, np.ones(12)]
    total = (rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 0.01)).sum(0) / 10
    found = model.after(private(clip_norm="auto").minimize(model.loss))
    assert_close(found, [W - total[:3], B - total[3]])


@pytest.mark.slow
def test_replicas_pooling_and_processes():
    """A process of its own can have two devices, and oneDNN, which an empty batch would abort."""
    env = environment(TF_ENABLE_ONEDNN_OPTS="1")
    result = python("-m", "tests.privacy.replicas", env=env)
    assert result.returncode == 0, result.stderr
    ids, gradients = embedded()
    ours = run(gradients[0], {ids: []})[0]
    assert not np.isclose(ours, np.array(result.stdout.split(), float)).any()


@needs_tf2
@pytest.mark.eager
@pytest.mark.slow
def test_an_empty_batch_through_a_convolution():
    """With oneDNN, its result then has the channels of its input."""
    window = tf.Variable(tf.ones([3, 3, 4, 32]))
    optimizer = private(tensorflow.keras.optimizers.SGD(1.0), noise_multiplier=0)

    @tf.function(input_signature=[tf.TensorSpec([None, 6, 6, 4])])
    def step(x):
        found = tf.nn.conv2d(x, tf.nn.l2_normalize(window, [0, 1, 2]), 1, "SAME")
        optimizer.minimize(tf.reduce_sum(tf.sin(found), [1, 2, 3]), [window])

    step(tf.zeros([0, 6, 6, 4]))
    np.testing.assert_array_equal(window, np.ones([3, 3, 4, 32]))
