"""A model's own random numbers are secret in a private step, whatever seeds the program sets."""

import functools

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.cli import launch
from tests.privacy.test_optimizer import private
from tests.support import control_flow, needs_tf2, run, session
from tfsafeops._privacy.rekeying import rekeyed

WIDTH = 400


def dropout(x):
    return tf.nn.dropout(x, rate=0.5, seed=1)


def stateless(x):
    return 2 * x * tf.round(tf.random.stateless_uniform(tf.shape(x), [1, 2]))


def in_a_loop(x):
    """Its mean is 0 where two steps draw one mask, and 1 where their masks are independent."""

    def step(count, total):
        return count + 1, dropout(x) * (1.0 - 2 * tf.cast(count, x.dtype)) + total

    return tf.abs(tf.while_loop(lambda count, _: count < 2, step, (0, tf.zeros_like(x)))[1])


def in_a_branch(x):
    return tf.cond(tf.placeholder_with_default(True, []), lambda: dropout(x), lambda: x)


def categorical(x):
    return 2 * x * tf.to_float(tf.random.categorical(tf.zeros([tf.shape(x)[0], 2]), WIDTH, seed=1))


def integers(x):
    return 2 * x * tf.to_float(tf.random.uniform(tf.shape(x), 0, 2, tf.int32, seed=1))


class Masked:
    """With one example of ones, the gradient is the mask."""

    def __init__(self, mask, size=None):
        self.x = tf.placeholder(tf.float32, [size, WIDTH])
        self.w = tf.Variable(tf.ones([WIDTH]), use_resource=True)
        self.loss = tf.reduce_mean(tf.reduce_sum(mask(self.x * self.w), 1))
        self.feed = {self.x: np.ones([1, WIDTH])}

    def gradient(self, **settings):
        optimizer = private(clip_norm=1e3, expected_batch_size=1, **settings)
        return optimizer.compute_gradients(self.loss, [self.w])[0][0]


def assert_secret_masks(first, second):
    for mask in first, second:
        assert set(np.round(mask, 4)) == {0, 2} and 0.7 < mask.mean() < 1.3
    assert 0.35 < np.mean(np.isclose(first, second)) < 0.65


@pytest.mark.parametrize(
    "mask, version",
    [
        *((each, 1) for each in (dropout, stateless, in_a_loop, in_a_branch, integers)),
        *(pytest.param(each, 2, marks=pytest.mark.slow) for each in (in_a_loop, in_a_branch)),
        pytest.param(categorical, 1, marks=pytest.mark.slow),
        pytest.param(lambda x: tf.function(dropout)(x), 2, marks=pytest.mark.slow, id="call"),
    ],
)
@pytest.mark.quick_cases(1)
def test_each_session_has_other_masks_and_the_loss_has_them_too(mask, version):
    with control_flow(version):
        model = Masked(mask)
        if version == 1:
            assert run(model.loss, model.feed) == run(model.loss, model.feed), "as stock has it"
        gradient = model.gradient()
    (first, loss), (second, _) = (run([gradient, model.loss], model.feed) for _ in "ab")
    assert_secret_masks(first, second)
    assert loss == pytest.approx(first.sum())


@pytest.mark.slow
def test_the_private_calls_own_seed_repeats_the_masks():
    def masks(seed):
        with tf.Graph().as_default():
            model = Masked(lambda x: tf.nn.dropout(x, rate=0.5))
            gradient = model.gradient(seed=seed)
            with session() as opened:
                return [opened.run(gradient, model.feed) for _ in "ab"]

    first = masks(3)
    np.testing.assert_array_equal(first, masks(3))
    assert_secret_masks(*first)
    assert_secret_masks(first[0], masks(4)[0])


def test_draws_with_one_seed_stay_equal_and_a_fixed_matrix_stays_fixed():
    def fixed(width=WIDTH):
        return tf.random.stateless_normal([width], [1, 2])

    model = Masked(
        lambda x: stateless(x) - stateless(x) + x * (fixed() + fixed(tf.shape(x)[1])) / 2
    )
    np.testing.assert_allclose(*run([model.gradient(), fixed()], model.feed), atol=1e-5)


def test_constant_masks_for_a_static_batch_are_refused():
    with pytest.raises(tso.ExamplesMixError):
        Masked(stateless, size=3).gradient()


@pytest.mark.slow
def test_a_session_that_has_run_already_gets_secret_masks_or_a_refusal():
    found = []
    for _ in "ab":
        with tf.Graph().as_default(), control_flow(1):
            plain, looped = Masked(dropout), Masked(in_a_loop)
            with session() as opened:
                found.append(opened.run(plain.gradient(), plain.feed))
                with pytest.raises(tso.UnsupportedGraphError, match="session's first run"):
                    looped.gradient()
                later = Masked(in_a_loop)
                gradient = later.gradient()
                opened.run(later.w.initializer)
                found.append(opened.run(gradient, later.feed))
    assert_secret_masks(*found[::2])
    assert_secret_masks(*found[1::2])


def test_a_session_that_is_open_but_has_not_run_refuses_nothing():
    found = []
    for _ in "ab":
        with tf.Graph().as_default(), control_flow(1), tf.Session() as opened:
            looped = Masked(in_a_loop)
            gradient = looped.gradient()
            opened.run(looped.w.initializer)
            found.append(opened.run(gradient, looped.feed))
    assert_secret_masks(*found)


@pytest.mark.slow
def test_a_session_tells_which_ops_it_has_and_logs_nothing():
    program = """
import tensorflow.compat.v1 as tf
from tfsafeops._tf.living import has_any_been_run

tf.disable_eager_execution()
old = tf.nn.dropout(tf.ones([3]), rate=0.5)
ops = [old.op, tf.group(old)]
with tf.Session() as session:
    assert not has_any_been_run(ops)
    session.run(old)
    new = tf.nn.dropout(old, rate=0.5)
    assert not has_any_been_run([new.op])
    assert all(has_any_been_run([op]) for op in ops)
"""
    ended = launch.python("-c", program)
    assert ended.returncode == 0, ended.stderr
    assert "meta_optimizer" not in ended.stderr


CLASSES = 12
SAMPLERS = {
    "log": tf.random.log_uniform_candidate_sampler,
    "uniform": tf.random.uniform_candidate_sampler,
    "fixed": functools.partial(
        tf.random.fixed_unigram_candidate_sampler, unigrams=[*range(1, 13)], distortion=0.7
    ),
}


@pytest.mark.parametrize(
    "name, unique",
    [
        ("log", True),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("log", False), ("uniform", True), ("fixed", True)]
        ),
    ],
)
def test_negatives_come_from_the_key_with_the_stock_chances_and_counts(name, unique):
    key, labels = tf.placeholder(tf.int64, [3]), np.arange(CLASSES)[:, None]
    stock, own = (list(SAMPLERS[name](labels, 1, 5, unique, CLASSES, seed=1)) for _ in "ab")
    own = rekeyed(own, key)
    with session() as opened:
        runs = [opened.run([stock, own], {key: [at % 599, 7, 0]}) for at in range(600)]
    np.testing.assert_array_equal(runs[0][1][0], runs[599][1][0])
    for _, (classes, of_labels, of_classes) in runs:
        assert len(set(classes)) == 5 or not unique
        np.testing.assert_allclose(of_classes, of_labels[classes, 0])
    shares = [[np.bincount(each[0], None, CLASSES) for each in pair] for pair in runs]
    np.testing.assert_allclose(*np.mean(shares, 0), atol=0.16)
    counts = [[each[1] for each in pair] for pair in runs]
    np.testing.assert_allclose(*np.mean(counts, 0), rtol=0.05)


@pytest.mark.slow
def test_a_sampled_softmax_is_proved_and_a_sampler_that_learns_is_refused():
    x, labels = tf.placeholder(tf.float32, [None, 2]), tf.placeholder(tf.int64, [None, 1])
    weights = tf.Variable(tf.ones([50, 2])), tf.Variable(tf.zeros([50]))

    def gradient(**options):
        losses = tf.nn.sampled_softmax_loss(*weights, labels, x, 9, 50, seed=1, **options)
        return private().compute_gradients(losses, weights)[1][0]

    biases = gradient(remove_accidental_hits=False)
    first, second = (run(biases, {x: [[1, 2]], labels: [[49]]}) > 0 for _ in "ab")
    assert first.sum() in (8, 9) and (first != second).any()
    gradient()
    with pytest.raises(tso.UnsupportedGraphError, match="learns what to draw"):
        gradient(sampled_values=tf.random.learned_unigram_candidate_sampler(labels, 1, 9, True, 50))


def test_an_op_that_takes_no_key_is_refused():
    def truncated(x):
        bounds = {"means": 0.0, "stdevs": 1.0, "minvals": -1.0, "maxvals": 1.0}
        return x * tf.raw_ops.ParameterizedTruncatedNormal(shape=tf.shape(x), **bounds)

    with pytest.raises(tso.UnsupportedGraphError, match="test_rekeying.py.*takes a key"):
        Masked(truncated).gradient()


@pytest.mark.eager
@needs_tf2
@pytest.mark.parametrize("mask", [dropout, in_a_loop])
def test_a_stateful_op_may_read_the_masks(mask):
    w = tf.Variable(tf.ones([WIDTH]))
    optimizer = private(tensorflow.keras.optimizers.SGD(), clip_norm=1e3, expected_batch_size=1)

    def losses(x):
        masked = mask(x * w)
        tf.print(tf.reduce_max(masked))
        return tf.reduce_sum(masked, 1)

    batch = (tf.ones([1, WIDTH]),)
    pairs = [optimizer.compute_gradients(losses, [w], args=batch)[0] for _ in "ab"]
    assert_secret_masks(*(gradient.numpy() for gradient, _ in pairs))


@pytest.mark.eager
@needs_tf2
def test_one_layer_draws_two_masks_in_a_function():
    w, layer = tf.Variable(tf.ones([WIDTH])), tensorflow.keras.layers.Dropout(0.5, seed=1)
    optimizer = private(tensorflow.keras.optimizers.SGD(), clip_norm=1e3, expected_batch_size=1)
    twice = tf.function(lambda x: tf.abs(layer(x, training=True) - layer(x, training=True)))

    def losses(x):
        return tf.reduce_sum(twice(x) * w, 1)

    batch = (tf.ones([1, WIDTH]),)
    pairs = [optimizer.compute_gradients(losses, [w], args=batch)[0] for _ in "ab"]
    assert_secret_masks(*(gradient.numpy() for gradient, _ in pairs))


@pytest.mark.slow
@pytest.mark.eager
@needs_tf2
@pytest.mark.parametrize("kind", ["eager", "xla", "traced before", "generator"])
def test_keras_dropout_after_set_random_seed(kind):
    def mask():
        tensorflow.keras.utils.set_random_seed(1)
        w, layer = tf.Variable(tf.ones([WIDTH])), tensorflow.keras.layers.Dropout(0.5, seed=1)
        generator = tensorflow.random.Generator.from_seed(1)
        optimizer = private(tensorflow.keras.optimizers.SGD(), clip_norm=1e3, expected_batch_size=1)

        def model(x):
            if kind == "generator":
                return 2 * x * w * tf.round(generator.uniform(tf.shape(x)))
            return layer(x * w, training=True)

        spec = [tf.TensorSpec([None, WIDTH])]
        called = tf.function(model, input_signature=spec) if kind == "traced before" else model
        called(tf.ones([1, WIDTH]))

        def gradient(x):
            return optimizer.compute_gradients(
                lambda x: tf.reduce_sum(called(x), 1), [w], args=(x,)
            )[0][0]

        if kind == "xla":
            gradient = tf.function(gradient, input_signature=spec, jit_compile=True)
        return gradient(tf.ones([1, WIDTH])).numpy()

    assert_secret_masks(mask(), mask())
