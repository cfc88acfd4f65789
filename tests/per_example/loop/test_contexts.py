import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.support import control_flow, run, session, weight
from tfsafeops._tf import contexts


@pytest.fixture(autouse=True)
def v1_control_flow():
    with control_flow(1):
        yield


def nested_model():
    """Return a weight, a loss from loops in a cond, and the innermost value."""
    w = weight("w")
    seen = []

    def inner(j, h):
        seen.append(h * w)
        return j + 1, seen[0] + 1

    def outer(i, h):
        return i + 1, tf.while_loop(lambda j, _: j <= i, inner, [0, h])[1]

    def loops():
        return tf.while_loop(lambda i, _: i < 3, outer, [0, 1.0])[1]

    flag = tf.placeholder_with_default(True, [], name="flag")
    return w, tf.identity(tf.cond(flag, loops, lambda: w * 2), "loss"), seen[0]


def total_of(value):
    """Sum `value` over the iterations of all the loops around it, and leave the conds."""
    for context in contexts.lineage(contexts.context_of(value)):
        if contexts.is_loop(context):
            with contexts.inside(value.graph, contexts.outer(context)):
                zero = tf.zeros([])
            (value,) = contexts.add_loop_variables(context, [zero], lambda v, t=value: [v[0] + t])
        else:
            pred, branch = contexts.cond_branch(context)
            with contexts.inside(value.graph, contexts.outer(context)):
                value = tf.raw_ops.Merge(
                    inputs=[tf.raw_ops.Switch(data=0.0, pred=pred)[1 - branch], value]
                )[0]
    return value


def test_variables_join_nested_loops_that_have_run():
    w, loss, innermost = nested_model()
    with session() as opened:
        opened.run(loss)
        total = total_of(innermost)
        factor, got = opened.run([w, total])
        assert opened.run(total, {"flag:0": False}) == 0
    h, expected = 1.0, 0.0
    for _ in range(6):
        expected, h = expected + h * factor, h * factor + 1
    np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_gradients_and_export_still_work():
    w, loss, innermost = nested_model()
    before = tf.gradients(loss, w)
    total_of(innermost)
    exported = tf.train.export_meta_graph()
    value, expected, after = run([w, before, tf.gradients(loss, w)])
    assert after == expected
    with tf.Graph().as_default() as graph:
        tf.train.import_meta_graph(exported)
        (w,) = tf.trainable_variables()
        imported = tf.gradients(graph.get_tensor_by_name("loss:0"), w)
        with session() as opened:
            w.load(value, opened)
            assert opened.run(imported) == expected


def test_a_variable_joins_a_backward_loop(graph):
    w, loss, innermost = nested_model()
    (gradient,) = tf.gradients(loss, w)
    (term,) = [
        op.outputs[0]
        for op in graph.get_operations()
        if op.name.endswith(innermost.op.name + "_grad/Mul_1")
    ]
    np.testing.assert_allclose(*run([total_of(term), gradient]), rtol=1e-5)
