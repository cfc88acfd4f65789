"""The low helpers that the whole library shares, as a user meets them."""

import inspect

import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tfsafeops._tf import callers, internal
from tfsafeops._tf.autograph import without_autograph


def test_a_missing_internal_names_the_version():
    with pytest.raises(tso.UnsupportedTensorFlowError, match=f"{tf.__version__} has no .*ops.gone"):
        internal("ops.gone:thing", "framework.ops:gone")


def test_a_warning_and_an_op_point_past_tensorflow_at_the_users_line():
    with pytest.warns(tso.SafetyWarning) as caught:
        line = inspect.currentframe().f_lineno + 1
        tf.nest.map_structure(callers.warn, "text", tso.SafetyWarning)
    assert (caught[0].filename, caught[0].lineno) == (__file__, line)
    line, total = inspect.currentframe().f_lineno, tf.reduce_sum(tf.ones([2]))
    assert callers.users_line(total.op) == f"{__file__}:{line}"


def test_autograph_leaves_a_marked_function_alone():
    def branch(x):
        if x > 0:
            x = -x
        return x

    def through(function):
        return tf.function(lambda x: function(x))(tf.constant(1))

    assert through(branch).dtype == tf.int32
    with pytest.raises(TypeError, match="Python `bool`"):
        through(without_autograph(branch))
