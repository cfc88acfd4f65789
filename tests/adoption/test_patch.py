import copy
import threading
import warnings

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf
from tensorflow.python.ops import gradients_impl

import tfsafeops as tso
from tests.backprop import loops, placements
from tests.hazards import (
    assert_iterations_share_an_array,
    has_wide_sum,
    schedules_sums,
    temporaries_in_loops,
)
from tests.support import (
    KERAS_3,
    control_flow,
    needs_contrib,
    needs_keras_2,
    needs_tf2,
    run,
    weight,
)
from tfsafeops._tf.tensors import ancestors

cells = tf.nn.rnn_cell


def is_safe(differentiate=lambda loss, xs: tf.gradients(loss, xs)):
    with tf.Graph().as_default() as graph, tf.variable_scope("model", use_resource=True):
        differentiate(*loops.simple_loop())
    return not has_wide_sum(graph)


def is_colocated(**options):
    with tf.Graph().as_default():
        x = placements.data(3)
        with tf.device(placements.SECOND):
            y = tf.sin(x)
        return tf.gradients(y, x, **options)[0].device == placements.SECOND


def rewrites_sums(session):
    return schedules_sums(session._config)


def patched_names():
    return [
        tensorflow.map_fn,
        tensorflow.scan,
        tf.map_fn,
        tf.scan,
        tf.nn.bidirectional_dynamic_rnn,
        tf.nn.static_bidirectional_rnn,
        tf.Session.__mro__[1].__init__,
        None if KERAS_3 else cells.MultiRNNCell.__init__,
        tf.keras.layers.StackedRNNCells.__init__,
        gradients_impl.gradients_util._GradientsHelper,
    ]


@pytest.mark.parametrize(
    "differentiate",
    [
        tf.gradients,  # a reference taken before the patch
        tensorflow.compat.v2.gradients,
        lambda loss, xs: tf.keras.backend.gradients(loss, xs),
        lambda loss, xs: tf.train.AdamOptimizer().minimize(loss),
        pytest.param(
            lambda *both: tf.keras.optimizers.SGD().get_updates(*both), marks=needs_keras_2
        ),
    ],
    ids=["v1", "v2", "backend", "minimize", "get_updates"],
)
def test_every_route_to_a_gradient_is_safe(differentiate):
    assert not is_safe(differentiate)
    with tso.patch():
        assert is_safe(differentiate)


@needs_contrib
def test_optimize_loss_is_safe():
    def train(loss, _):
        return tensorflow.contrib.layers.optimize_loss(loss, None, 0.1, "SGD", summaries=[])

    assert not is_safe(train)
    with tso.patch():
        assert is_safe(train)


def test_values_are_those_of_stock_without_its_temporaries():
    loss, xs = loops.simple_loop()
    with tso.patch():
        patched = tf.gradients(loss, xs, tf.constant(2.0), "backward")
    stock = tf.gradients(2 * loss, xs)
    assert temporaries_in_loops(stock) and not temporaries_in_loops(patched)
    got, expected = run([patched, stock])
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-7)


@pytest.mark.regression
@pytest.mark.parametrize(
    "each",
    [
        lambda fn, rows: tf.map_fn(fn, rows),
        lambda fn, rows: tensorflow.map_fn(fn=fn, elems=rows),
        lambda fn, rows: tensorflow.compat.v2.map_fn(fn, rows),
        lambda fn, rows: tf.keras.backend.map_fn(fn, rows),
        lambda fn, rows: tf.scan(lambda _, row: fn(row), rows, tf.zeros([5, 3])),
    ],
    ids=["v1", "top level", "v2", "backend", "scan"],
)
def test_gradients_work_inside_map_fn_and_scan(each):
    def build():
        with control_flow(1), tf.variable_scope(None, "model"):
            w, x = weight("w", 5, 3), placements.data(4, 5)
            return each(lambda row: tf.gradients(row, w)[0], x @ w), x

    assert_iterations_share_an_array(build())
    with tso.patch():
        rows, x = run(build())
    np.testing.assert_allclose(rows, np.repeat(x[..., None], 3, 2), rtol=1e-6)


def test_a_reference_that_outlives_the_patch_is_stock():
    def body_ops(map_fn):
        with tf.Graph().as_default() as graph:
            map_fn(tf.sin, tf.ones([2]))
        return [op.type for op in graph.get_operations()]

    with tso.patch():
        kept = tf.map_fn
    assert body_ops(kept) == body_ops(tf.map_fn)


def test_the_innermost_patch_decides_on_colocation():
    with tso.patch():
        assert is_colocated(colocate_gradients_with_ops=False)
        with tso.patch(colocate=False):
            assert not is_colocated()
            assert is_colocated(colocate_gradients_with_ops=True)
            assert is_safe()
        assert is_colocated()
    assert not is_colocated()


def test_other_threads_are_patched():
    found = []
    with tso.patch():
        thread = threading.Thread(target=lambda: found.append(is_safe()))
        thread.start()
        thread.join()
    assert found == [True]


def test_it_is_undone_on_exit_and_on_error():
    before = patched_names()
    with pytest.raises(KeyError), tso.patch():
        with tso.patch():
            pass
        assert is_safe()
        raise KeyError
    assert all(now is then for now, then in zip(patched_names(), before))
    assert not is_safe()
    assert rewrites_sums(tf.Session())


def test_patches_may_end_in_any_order():
    first, second = tso.patch(), tso.patch(colocate=False)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert is_safe() and not is_colocated()
    second.__exit__(None, None, None)
    assert not is_safe()


@pytest.mark.parametrize(
    "start",
    [
        lambda: tf.Session(),
        lambda: tf.Session("", None, tf.ConfigProto()),
        lambda: tf.InteractiveSession(),
        lambda: tf.train.MonitoredTrainingSession()._tf_sess(),
    ],
    ids=["default", "positional", "interactive", "monitored"],
)
def test_new_sessions_get_the_safe_config(start):
    with tso.patch():
        session = start()
    session.close()
    assert not rewrites_sums(session)


def test_the_programs_config_is_kept_and_left_unchanged():
    config = tf.ConfigProto(device_count={"CPU": 3})
    with tso.patch(), tf.Session(config=config) as session:
        assert sum(device.device_type == "CPU" for device in session.list_devices()) == 3
        with pytest.raises(TypeError, match="ConfigProto"):
            tf.Session(config={})
    assert config == tf.ConfigProto(device_count={"CPU": 3})


def unroll(cell):
    tf.nn.dynamic_rnn(cell, tf.zeros([2, 3, 4]), dtype=tf.float32)


TIED = {
    "repeated": lambda cell: unroll(cells.MultiRNNCell([cell] * 3)),
    "copied": lambda cell: unroll(cells.MultiRNNCell(cells=[cell, copy.copy(cell)])),
    "wrapped": lambda cell: unroll(cells.MultiRNNCell([cells.DropoutWrapper(cell) for _ in "ab"])),
    "keras": lambda _: tf.keras.layers.RNN([tf.keras.layers.GRUCell(4)] * 2)(tf.zeros([2, 3, 4])),
    "directions": lambda cell: tf.nn.bidirectional_dynamic_rnn(
        cell, cell, tf.zeros([2, 3, 4]), dtype=tf.float32
    ),
    "static directions": lambda cell: tf.nn.static_bidirectional_rnn(
        cell, cell_bw=cell, inputs=[tf.zeros([2, 4])], dtype=tf.float32
    ),
}


@pytest.mark.parametrize("build", TIED.values(), ids=TIED)
@needs_keras_2
def test_tied_cells_get_a_warning_and_stay_tied(build):
    def variable_names():
        with tf.Graph().as_default():
            build(cells.GRUCell(4))
            return [variable.name for variable in tf.global_variables()]

    expected = variable_names()
    with tso.patch(), pytest.warns(tso.SafetyWarning, match="share their weights") as caught:
        assert variable_names() == expected
    assert [w.filename for w in caught if w.category is tso.SafetyWarning] == [__file__]


@needs_keras_2
def test_distinct_cells_and_deliberate_ties_get_no_warning():
    with tso.patch(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cells.MultiRNNCell([cells.GRUCell(4), cells.GRUCell(4)])
        tso.multi_rnn_cell(cells.GRUCell(4), 2, share_weights=True)
    assert not [w for w in caught if w.category is tso.SafetyWarning]


@needs_tf2
@pytest.mark.eager
def test_eager_code_behaves_as_before():
    x = tf.constant([1.0, 2.0])
    with tso.patch():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.scan(lambda a, b: a + b, tf.map_fn(tf.square, x))
        np.testing.assert_allclose(tape.gradient(y, x), [4, 4])
        with pytest.raises(RuntimeError, match="eager"):
            tf.gradients(y, x)


def test_colocate_must_be_a_bool():
    with pytest.raises(tso.InvalidArgumentError, match="colocate is 'no'"), tso.patch(
        colocate="no"
    ):
        pass


@needs_keras_2
def test_fast_rnn_takes_the_fused_recurrence_with_the_cells_own_variables():
    cell, x = tf.nn.rnn_cell.GRUCell(3), tf.random_normal([2, 4, 5])

    def outputs():
        return tf.nn.dynamic_rnn(cell, x, dtype=tf.float32)[0]

    def is_fused(tensor):
        return any(op.type == "IdentityN" for op in ancestors(tensor))

    with tso.patch(fast_rnn=True):
        fused = outputs()
    with tso.patch():
        stock = outputs()
    assert is_fused(fused) and not is_fused(stock) and len(tf.trainable_variables()) == 4
    np.testing.assert_allclose(*run([fused, stock]), atol=1e-6)
