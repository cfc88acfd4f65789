"""`explain`, and the user's lines in errors and warnings."""

import inspect
import pickle
import re

import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data
from tests.support import control_flow, needs_tf2


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


def weights(data, count):
    return [data.weight(4, 4, use_resource=True, name=f"w{index}") for index in range(count)]


def test_every_blocker_has_its_line_and_the_weights_behind_it():
    data = Data(batch=5, static=True)
    xs = weights(data, 4)
    hidden = data.floats(4) @ xs[0]
    hidden, centring = hidden - tf.reduce_mean(hidden, 0), here()
    hidden, summing = tf.cumsum(hidden @ xs[1]), here()
    hidden, calling = tf.custom_gradient(lambda h: (-h, tf.abs))(hidden @ xs[2]), here()
    scale, scaling = data.floats(1)[::-1], here()
    report = tso.explain(hidden @ xs[3] * scale, xs)

    assert [entry.method for entry in report] == ["loop", "loop", "loop", "one_pass"]
    assert (report.clipping, report.loop_passes) == ("refused", 5)
    assert {each.locations: each.positions for each in report.blockers} == {
        (centring,): (0,),
        (summing,): (0, 1),
        (calling,): (0, 1, 2),
        (scaling,): (),
    }
    text = str(report)
    assert len(text.splitlines()) == 4
    assert [text.count(f"{line})") for line in (centring, summing, calling, scaling)] == [1] * 4
    assert "declare_separable" in text and "Clipping is refused" in text and "5 times" in text
    entries = type(report)(entry._replace(x=None) for entry in report)
    vars(entries).update(vars(report))
    assert str(pickle.loads(pickle.dumps(entries))) == text


@pytest.mark.parametrize("static", [False, True])
def test_each_batch_norm_is_one_blocker_with_its_way_out(static):
    data = Data(static=static, dtype=tf.float32)
    xs = weights(data, 2)
    hidden = data.floats(4) @ xs[0]
    hidden = tf.nn.batch_normalization(hidden, *tf.nn.moments(hidden, 0), None, None, 1e-3)
    images = tf.reshape(hidden @ xs[1], [-1, 2, 1, 2])
    report = tso.explain(tf.nn.fused_batch_norm(images, [1.0] * 2, [0.0] * 2)[0], xs)
    assert [each.positions for each in report.blockers] == [(0,), (0, 1)]
    assert all("layer or group norm" in each.way_out for each in report.blockers)
    assert report.loop_passes == (3 if static else None)


@pytest.mark.parametrize(
    "change, clipping, count",
    [
        (lambda ys: ys, "accepted", 0),
        (lambda ys: ys / tf.cast(tf.shape(ys)[0], ys.dtype), "warned", 1),
        (lambda ys: ys * tf.stop_gradient(tf.reduce_max(ys)), "refused", 1),
    ],
)
def test_the_verdict_on_clipping_needs_no_loop(change, clipping, count):
    data = Data()
    xs = weights(data, 1)
    report = tso.explain(change(data.floats(4) @ xs[0]), xs)
    assert (report[0].method, report.loop_passes) == ("one_pass", 0)
    assert (report.clipping, len(report.blockers)) == (clipping, count)
    assert all(each.clipping == clipping and each.way_out for each in report.blockers)


def _in_a_loop(function, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, function(h)), (0, x))[1]


@pytest.mark.parametrize(
    "run",
    [lambda function, x: function(x), _in_a_loop, lambda function, x: tf.function(function)(x)],
    ids=["plain", "in a loop", "in a call"],
)
def test_errors_and_warnings_name_the_line(run):
    data = Data()
    xs = weights(data, 1)

    def summed(hidden):
        return tf.cumsum(hidden)

    with control_flow(2):
        ys = run(summed, data.floats(4) @ xs[0])
        line = re.escape(f"{__file__}:{summed.__code__.co_firstlineno + 1})")
        with pytest.raises(tso.ExamplesMixError, match=line):
            tso.clipped_gradient_sum(ys, xs, 1.0)
        with pytest.warns(tso.FallbackWarning, match=line):
            tso.per_example_gradient_norms(ys, xs)


@needs_tf2
@pytest.mark.eager
def test_a_keras_model_in_a_called_function():
    layers = tensorflow.keras.layers

    class Model(tensorflow.keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = [layers.Dense(4) for _ in range(3)]
            self.norms = [layers.BatchNormalization() for _ in range(2)]

        def call(self, x):
            x = self.norms[0](self.dense[0](x), training=True)
            x = self.norms[1](self.dense[1](x), training=True)
            return self.dense[2](x)

    model, x = Model(), tf.ones([5, 3])
    model(x)
    report = tso.explain(tf.function(model), model.trainable_weights, args=(x,))
    first = inspect.getsourcelines(Model)[1] + 7
    assert [each.locations for each in report.blockers] == [
        (f"{__file__}:{line}",) for line in (first, first + 1)
    ]
    assert "layer or group norm" in str(report)
