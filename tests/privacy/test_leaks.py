"""Nothing lasting is made from a private optimizer's batch, other than through the noise."""

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.privacy import oracle
from tests.privacy.oracle import X, Y, assert_close
from tests.privacy.test_optimizer import Fed, Linear, private
from tests.support import control_flow, needs_tf2

keras = tensorflow.keras
SIGNATURE = [tf.TensorSpec([None, 3]), tf.TensorSpec([None])]


def state(value=0.0, **options):
    return tf.Variable(value, trainable=False, use_resource=True, **options)


def summed():
    return state(
        aggregation=tf.VariableAggregation.SUM, synchronization=tf.VariableSynchronization.ON_READ
    )


def after_a_loop(model):
    _, total = tf.while_loop(
        lambda i, _: i < 2, lambda i, total: (i + 1, total + model.loss), (0, 0.0)
    )
    state().assign(total)


def in_a_branch(model):
    seen = state()
    tf.cond(model.loss > 1, lambda: tf.group(seen.assign_add(1)), tf.no_op)


WRITES = {
    "average": lambda m: tf.train.ExponentialMovingAverage(0.9).apply([m.loss]),
    "size": lambda m: tf.assign_add(tf.Variable(0, trainable=False), tf.shape(m.x)[0]),
    "weight": lambda m: m.weights[1].assign(tf.reduce_mean(m.y)),
    "summed": lambda m: summed().assign_add(m.loss),
    "queue": lambda m: tf.FIFOQueue(9, tf.float32).enqueue(m.x),
    "file": lambda m: tf.io.write_file("never written", tf.as_string(m.loss)),
    "python": lambda m: tf.py_func(print, [m.x], []),
    "loop": after_a_loop,
    "branch": in_a_branch,
}


@pytest.mark.parametrize("is_late", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_refused_whenever_it_is_built(name, is_late):
    model = Fed()
    first, second = [
        lambda: WRITES[name](model),
        lambda: private().minimize(model.loss, var_list=model.weights),
    ][:: -1 if is_late else 1]
    first()
    with pytest.raises(tso.UnsupportedGraphError, match="from the batch, without noise"):
        second()


def test_metrics_and_other_private_steps_are_no_leak_and_a_plain_step_is_warned_of():
    model = Fed()
    tf.metrics.mean(model.losses)
    with pytest.raises(tso.ExamplesMixError, match="clip_norm"):
        private(clip_norm=model.loss).minimize(model.loss)
    for accumulated in (2, 1):
        private(accumulation_steps=accumulated).minimize(model.loss)
    tf.metrics.mean(model.x)
    tf.train.ExponentialMovingAverage(0.9).apply(model.weights)
    tf.train.Saver()
    with pytest.warns(tso.SafetyWarning, match="Another optimizer"):
        tf.train.AdamOptimizer().minimize(model.loss)


@pytest.mark.parametrize("version", [1, 2])
def test_the_batch_decides_no_step_in_a_graph(version):
    def step(model):
        with tf.control_dependencies(
            [private().minimize(model(model.x, model.y), var_list=model.weights)]
        ):
            return tf.identity(model.loss)

    with control_flow(version):
        model = Fed()
        tf.cond(tf.placeholder(tf.bool, []), lambda: step(model), lambda: 0.0)
        for decided in (
            lambda m: tf.cond(m.loss < 9, lambda: step(m), lambda: 0.0),
            lambda m: tf.while_loop(lambda loss: loss > 1, lambda _: step(m), [2.0]),
        ):
            with tf.Graph().as_default(), pytest.raises(tso.Error, match="batch decides"):
                decided(Fed())


class Stepper(Linear):
    def __init__(self):
        super().__init__()
        self.optimizer = private(keras.optimizers.SGD(1.0))

    def step(self, x, y):
        self.optimizer.minimize(self, self.weights, args=(x, y))


def if_not_empty(model, x, y):
    if tf.size(y) > 0:
        model.step(x, y)


def if_finite_in_a_call(model, x, y):
    inner = tf.function(model.step)
    if tf.reduce_max(x) < 9:
        inner(x, y)


def until_it_fits(model, x, y):
    loss = tf.constant(9.0)
    while loss > 1:
        model.step(x, y)
        loss = tf.reduce_mean(model(x, y))


def into_a_table(model, x, y):
    with tf.init_scope():
        table = tensorflow.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    model.step(x, y)
    table.insert(tf.cast(y, tf.int64), y)


def into_a_saved_metric(model, x, y):
    model.step(x, y)
    model.saved.mean.update_state(y)


@pytest.mark.eager
@needs_tf2
@pytest.mark.parametrize(
    "body", [if_not_empty, if_finite_in_a_call, until_it_fits, into_a_table, into_a_saved_metric]
)
def test_a_function_that_leaks_is_refused(body):
    model = Stepper()
    model.saved = keras.layers.Layer()
    model.saved.mean = keras.metrics.Mean()
    with pytest.raises(tso.UnsupportedGraphError, match="without noise"):
        tf.function(lambda x, y: body(model, x, y), input_signature=SIGNATURE)(X, Y)
    assert_close(model.weights, [oracle.W, oracle.B], 0)


@pytest.mark.slow
@pytest.mark.eager
@needs_tf2
def test_a_loop_over_a_dataset_with_logs_is_accepted():
    model, mean = Stepper(), keras.metrics.Mean()
    batches = tf.data.Dataset.from_generator(lambda: [(X, Y)], output_signature=tuple(SIGNATURE))

    @tf.function
    def epoch(is_training):
        for x, y in batches:
            if is_training:
                model.step(x, y)
            mean.update_state(y)
            tf.print(tf.reduce_mean(y), model.optimizer.iterations)

    epoch(tf.constant(True))
    assert_close(model.weights, oracle.after_a_step(1.5, 10))
    assert float(mean.result()) == pytest.approx(Y.mean(), abs=1e-6)


@pytest.mark.eager
@needs_tf2
@pytest.mark.parametrize(
    "loss, shape, text",
    [
        (lambda x: tf.reduce_mean(x, 1), [3, 7], "size of 2"),
        (lambda x: tf.reduce_sum(x, 1) / x.shape[0], [5, 2], "Python number"),
        (lambda x: tf.reduce_sum(x) / tf.cast(tf.shape(x)[0], tf.float32), [5, 2], None),
    ],
)
@pytest.mark.filterwarnings("ignore::tfsafeops.SafetyWarning")
def test_a_new_trace_hides_no_size(loss, shape, text):
    weight, optimizer = tf.Variable(0.0), private(keras.optimizers.SGD(1.0))
    step = tf.function(lambda x: optimizer.minimize(loss(x * weight), [weight]))
    step(tf.ones([3, 2]))
    if text is None:
        step(tf.ones(shape))
        np.testing.assert_allclose(weight, -8 * 1.5 / 10, 1e-6)
    else:
        with pytest.raises(tso.ExamplesMixError, match=text):
            step(tf.ones(shape))
