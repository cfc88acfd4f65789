"""The search for what a graph writes or sends."""

import pytest
import tensorflow.compat.v1 as tf

from tests.support import control_flow, weight
from tfsafeops._analysis import effects


def table():
    return tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.float32)


WRITES = {
    "a variable": lambda x, v: v.assign_add(x),
    "a table": lambda x, v: tf.raw_ops.LookupTableInsertV2(
        table_handle=table(), keys=tf.constant(0, tf.int64), values=x
    ),
    "a queue": lambda x, v: tf.FIFOQueue(1, tf.float32).enqueue(x),
    "a staging area": lambda x, v: tf.raw_ops.Stage(values=[x]),
    "a file": lambda x, v: tf.io.write_file("never", tf.as_string(x)),
    "Python": lambda x, v: tf.py_func(print, [x], []),
}
HARMLESS = {
    "a read": lambda x, v: x * v,
    "noise": lambda x, v: tf.random.normal([tf.cast(x, tf.int32)]),
    "an array": lambda x, v: tf.TensorArray(tf.float32, 1).write(0, x).stack(),
    "a check": lambda x, v: tf.raw_ops.Assert(condition=x > 0, data=[x]),
    "a lookup": lambda x, v: tf.raw_ops.LookupTableFindV2(
        table_handle=table(), keys=tf.cast(x, tf.int64), default_value=0.0
    ),
    "a write of something else": lambda x, v: v.assign_add(1.0),
}


def waiting_for(made, result):
    with tf.control_dependencies([getattr(made, "op", made)]):
        return tf.identity(result)


def in_a_call(function, x):
    return tf.function(function, autograph=False)(x)


def in_a_loop(function, x):
    """The value arrives in the second step."""
    state = (0, 0.0, x)
    return tf.while_loop(lambda i, *_: i < 2, lambda i, a, b: (i + 1, b, function(a)), state)[2]


@pytest.mark.parametrize("around", [lambda function, x: function(x), in_a_call, in_a_loop])
def test_whatever_is_not_known_to_be_harmless_is_a_write(around):
    v = weight("v", use_resource=True)
    for name, build in {**WRITES, **HARMLESS}.items():
        x = tf.placeholder(tf.float32, [])
        with control_flow(2):
            around(lambda each, build=build: waiting_for(build(each, v), each), x)
        found = effects.writes_from([x.op])
        assert bool(found) == (name in WRITES), name
        assert (name == "a variable") == any(each.target is v.handle for each in found), name
        assert effects.writes_from([x.op], stops=lambda tensor, x=x: tensor is x) == []


@pytest.mark.parametrize("version, resource", [(1, False), (1, True), (2, True)])
def test_a_write_whose_running_the_data_decides(version, resource):
    v = weight("v", use_resource=resource)
    handle = v.handle if resource else v.op.outputs[0]

    def counted(result):
        return waiting_for(tf.assign_add(v, 1.0), result)

    for build in (
        lambda x: tf.cond(x > 0, lambda: counted(1.0), lambda: 0.0),
        lambda x: tf.while_loop(lambda i: i < x, lambda i: counted(i + 1), [0.0]),
    ):
        x = tf.placeholder(tf.float32, [])
        with control_flow(version):
            build(x)
        assert [each.target is handle for each in effects.writes_from([x.op])] == [True]
