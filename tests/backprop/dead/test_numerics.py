"""`check_numerics` names the op at fault, and `audit` the one that may be."""

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.backprop.dead.oracle import NAN, quick_session
from tests.support import control_flow, needs_tf2, weight


def blames(pattern):
    return pytest.raises(tf.errors.InvalidArgumentError, match=pattern)


def model(x):
    harmless = (x * tf.cast(x > 0.2, x.dtype)) ** 0.5  # infinite on the way, and then dropped
    return tf.sin(tf.acos(x, name="culprit")) + harmless


@pytest.mark.parametrize("version", [None, 1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_op_and_the_line_are_named(version):
    x = tf.placeholder(tf.float32, [2])
    with control_flow(version or 1):
        y = tf.map_fn(model, x) if version else model(x)
        checked, plain = (tso.gradients(y, x, check_numerics=each)[0] for each in (True, False))
    where = r"Acos '[\w/]*culprit' at \S+test_numerics.py:\d+"
    with quick_session() as session:
        with blames(f"slope of {where} is infinite"):
            session.run(checked, {x: [0.1, 1]})
        with blames(f"{where} makes NaN"):
            session.run(checked, {x: [0.1, 2]})
        with blames("already holds NaN"):
            session.run(checked, {x: [0.1, NAN]})
        np.testing.assert_array_equal(*session.run([checked, plain], {x: [0.1, 0.5]}))


def test_sparse_and_missing_gradients_pass_through():
    table, other = weight("table", 3, 2), weight("other", 2)
    rows, none = tso.gradients(tf.gather(table, [1]), [table, other], check_numerics=True)
    assert isinstance(rows, tf.IndexedSlices) and none is None
    with pytest.raises(tso.InvalidArgumentError, match="True or False"):
        tso.gradients(table, table, check_numerics="yes")


@needs_tf2
@pytest.mark.eager
def test_a_tape_is_checked_under_the_patch():
    w = tf.Variable([0.5, 1.0])

    @tensorflow.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            y = model(w + 0)
        return tape.gradient(y, w)

    with tso.patch(check_numerics=True), blames("slope of Acos 'culprit'"):
        step()
    with tso.patch(check_numerics=True), blames("number 0 is not finite.*tf.function"):
        step.python_function()
    with tso.patch(check_numerics=True), pytest.raises(tso.UnsupportedGraphError, match="XLA"):
        tensorflow.function(step.python_function, autograph=False, jit_compile=True)()


def hazards(graph):
    return [(each.kind, each.op) for each in tso.audit(graph)]


@pytest.mark.parametrize("version", [1, 2])
def test_the_audit_reports_a_stock_graph_only(version):
    def graph_of(library):
        with tf.Graph().as_default() as graph, control_flow(version):
            w = weight("w", 2, 3)
            logs = tf.map_fn(lambda w: tf.where(w > 0, tf.log(w, name="log"), w), w)
            spread = tf.sqrt(tf.reduce_sum(tf.square(w)), name="spread")
            safe = tf.where(w > 0, tf.log(tf.abs(w) + 1), w) + tf.sqrt(w)
            library.gradients(tf.reduce_sum(logs + safe) + spread, w)
        return graph

    stock = graph_of(tf)
    names = sorted((kind, op.rpartition("/")[2]) for kind, op in hazards(stock))
    assert names == [("nan_gradient", "log"), ("nan_gradient", "spread")]
    assert all("test_numerics.py" in each.source for each in tso.audit(stock))
    assert sorted(hazards(stock.as_graph_def())) == sorted(hazards(stock))
    assert hazards(graph_of(tso)) == []
