import json
import pathlib
import shutil

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.cells.zoo import UNITS, contrib, rnn_cell, sequences, unroll
from tests.checkpoints.make_golden import GOLDEN, mixed_stack, train
from tests.support import TF1, needs_contrib, session, weight

EXPECTED = json.loads((GOLDEN / "outputs.json").read_text())
LAYER = "rnn/multi_rnn_cell/cell_{}/lstm_cell/"


@pytest.fixture
def save(tmp_path):
    def build_and_save(build, **options):
        with tf.Graph().as_default():
            tf.set_random_seed(7)
            fetches = build()
            with session() as opened:
                saver = tf.train.Saver(**options)
                return saver.save(opened, str(tmp_path / "model")), opened.run(fetches)

    return build_and_save


def restored(path, fetches, **options):
    with tf.Session() as opened:
        report = tso.restore_checkpoint(opened, path, **options)
        return opened.run(fetches), report


def assert_stock_cannot_find(path):
    with tf.Session() as opened, pytest.raises(tf.errors.NotFoundError):
        tf.train.Saver().restore(opened, str(path))


def distinct(layers=3):
    return tso.multi_rnn_cell(rnn_cell.LSTMCell(UNITS), layers)


def one_step(cell):
    return cell(sequences()[:, 0], cell.zero_state(2, tf.float32))[0]


def rnn():
    return rnn_cell.BasicRNNCell(UNITS)


@pytest.mark.regression
def test_a_tied_stack_into_distinct_cells():
    outputs, step = train(distinct())
    assert_stock_cannot_find(GOLDEN / "tied")
    tf.get_default_graph().finalize()
    with tf.Session() as opened:
        with pytest.raises(tso.CheckpointError, match="cell_1.*untie=True"):
            tso.restore_checkpoint(opened, GOLDEN / "tied")
        report = tso.restore_checkpoint(opened, GOLDEN / "tied", untie=True)
        np.testing.assert_allclose(opened.run(outputs), EXPECTED["tied"], atol=1e-6)
        by_name = {variable.op.name: variable for variable in tf.global_variables()}
        before = opened.run(by_name)
        opened.run(step)
        after = opened.run(by_name)
    slot = LAYER + "kernel/Adam_1"
    assert report.mapped[slot.format(2)] == slot.format(0)
    assert (len(report.mapped), report.unused) == (12, [])
    assert before[slot.format(0)].any()
    np.testing.assert_array_equal(before[slot.format(2)], before[slot.format(0)])
    assert not np.array_equal(*(after[LAYER.format(layer) + "kernel"] for layer in (1, 2)))


@pytest.mark.regression
@pytest.mark.parametrize("name", ["names_1_1", "names_0_12"])
@pytest.mark.slow
def test_old_names(name):
    outputs, _ = train(mixed_stack())
    assert_stock_cannot_find(GOLDEN / name)
    got, report = restored(GOLDEN / name, outputs)
    np.testing.assert_allclose(got, EXPECTED[name], atol=1e-6)
    assert LAYER.format(0) + "kernel/Adam" in report.mapped and not report.unused


@pytest.mark.regression
def test_distinct_cells_into_a_tied_stack(save):
    path, expected = save(lambda: one_step(distinct()))
    outputs = one_step(rnn_cell.MultiRNNCell([rnn_cell.LSTMCell(UNITS)] * 3))
    with tf.Session() as opened:
        for var_list in (None, tf.trainable_variables()):
            with pytest.raises(tso.CheckpointError, match="cell_1, multi_rnn_cell/cell_2.*unused"):
                tso.restore_checkpoint(opened, path, var_list=var_list)
        tf.train.Saver().restore(opened, path)
        assert not np.allclose(opened.run(outputs), expected)


@needs_contrib
def test_wrappers_of_0_12_whose_cell_lay_outside_their_scope(save):
    def build():
        cell = contrib().EmbeddingWrapper(tso.multi_rnn_cell(rnn, 2), 7, UNITS)
        cell = contrib().OutputProjectionWrapper(cell, 2)
        return tf.nn.static_rnn(cell, [tf.constant([[1], [6]])] * 2, dtype=tf.float32)[0]

    layers = [f"RNN/MultiRNNCell/Cell{at}/BasicRNNCell" for at in (0, 1)]
    names = ["RNN/EmbeddingWrapper/embedding"] + [
        f"{scope}/Linear/{part}"
        for scope in [*layers, "RNN/OutputProjectionWrapper"]
        for part in ("Matrix", "Bias")
    ]

    def build_with_old_names():
        outputs = build()
        old_names.update(zip(names, tf.global_variables()))
        return outputs

    old_names = {}
    path, expected = save(build_with_old_names, var_list=old_names)
    got, report = restored(path, build())
    np.testing.assert_array_equal(got, expected)
    assert sorted(report.mapped.values()) == sorted(names)


def test_a_missing_name_comes_with_the_closest_keys(save):
    names = ["encoder/kernel", "encoder/bias", "a", "b", "c", "found/kernel"]
    path, _ = save(lambda: [weight(name, 2, len(name)) for name in names])
    weight("encoder_1/kernel", 2, 5), weight("found/kernel", 2, 12)
    with pytest.raises(tso.CheckpointError) as raised:
        restored(path, [])
    assert str(raised.value).splitlines()[1:4] == [
        "Closest to encoder_1/kernel (2, 5):",
        "  encoder/kernel (2, 14)",
        "  encoder/bias (2, 12)",
    ]


def test_the_closest_keys_start_with_a_weight_that_fits(save):
    shapes = {"dense/kernel_1": [4, 4], "softmax_w": [2, 5], "softmax_w/dense_slot": [2, 5]}
    path, _ = save(lambda: [weight(name, *shape) for name, shape in shapes.items()])
    weight("dense/kernel", 2, 5)
    with pytest.raises(tso.CheckpointError) as raised:
        restored(path, [])
    assert [line.split()[0] for line in str(raised.value).splitlines()[2:]] == [
        "softmax_w",
        "dense/kernel_1",
        "softmax_w/dense_slot",
    ]


def test_a_keras_file_is_not_called_damaged(tmp_path):
    (tmp_path / "weights.h5").write_bytes(b"\x89HDF")
    with pytest.raises(tso.CheckpointError, match="load_weights"):
        restored(tmp_path / "weights.h5", [])


def test_some_layers_on_purpose(save):
    path, _ = save(lambda: one_step(distinct()))
    one_step(distinct())
    assert len(restored(path, [], var_list=tf.global_variables()[:2])[1].unused) == 4
    with tf.Graph().as_default():
        one_step(distinct(2))
        named = {variable.op.name: variable for variable in tf.global_variables()}
        assert len(restored(path, [], var_list=named)[1].unused) == 2


def both_ways(forward, backward):
    inputs = tf.unstack(sequences(), axis=1)
    return tf.nn.static_bidirectional_rnn(forward, backward, inputs, dtype=tf.float32)[0]


def keras_stack(**options):
    return unroll(tso.multi_rnn_cell(lambda: tf.keras.layers.GRUCell(UNITS), 2, **options))[0]


@pytest.mark.parametrize(
    "tied, untied",
    [
        (
            lambda: both_ways(*[rnn_cell.MultiRNNCell([rnn()] * 2)] * 2),
            lambda: both_ways(*(tso.multi_rnn_cell(rnn, 2) for _ in range(2))),
        ),
        (
            lambda: both_ways(*[rnn_cell.MultiRNNCell([rnn(), rnn()])] * 2),
            lambda: both_ways(*(tso.multi_rnn_cell(rnn, 2) for _ in range(2))),
        ),
        (
            lambda: unroll(rnn_cell.MultiRNNCell([rnn()] + [rnn()] * 2), sequences(depth=7))[0],
            lambda: unroll(tso.multi_rnn_cell(rnn, 3), sequences(depth=7))[0],
        ),
        (lambda: keras_stack(share_weights=True), keras_stack),
    ],
    ids=["layers_and_directions", "directions", "all_but_the_first", "keras"],
)
def test_other_ties(save, tied, untied):
    path, expected = save(tied)
    np.testing.assert_allclose(restored(path, untied(), untie=True)[0], expected, atol=1e-6)


def test_an_ambiguous_tie_is_not_guessed(save):
    path, _ = save(lambda: one_step(rnn_cell.MultiRNNCell([rnn()] + [rnn()] * 2)))
    one_step(tso.multi_rnn_cell(rnn, 3))
    with pytest.raises(tso.CheckpointError, match="tied to .*cell_0 or .*cell_1"):
        restored(path, [], untie=True)


def unusual_variables():
    shared = tf.random.normal([2])
    fixed = tf.random.normal([2])
    tf.get_default_graph().prevent_feeding(fixed)
    return [
        tf.convert_to_tensor(weight("split", 5, 2, partitioner=tf.fixed_size_partitioner(2))),
        weight("resource", 2, use_resource=True),
        tf.Variable(shared, name="first"),
        tf.Variable(shared, name="second"),
        tf.Variable(fixed, name="unfeedable"),
        tf.Variable("text", name="text"),
        tf.train.get_or_create_global_step(),
    ]


def test_every_kind_of_variable(tmp_path):
    fetches = unusual_variables()
    with session() as opened:
        opened.run(fetches[3].assign_add([1.0, 1.0]))
        expected = opened.run(fetches)
        path = tf.train.Saver().save(opened, str(tmp_path / "model"))
    got, report = restored(path, fetches)
    np.testing.assert_equal(got, expected)
    assert report == ({}, [])


@pytest.mark.skipif(not TF1, reason="later Keras gives each cell of a stack its own scope")
def test_distinct_keras_cells_into_a_tied_keras_stack(save):
    def cell():
        return tf.keras.layers.SimpleRNNCell(UNITS)

    path, _ = save(lambda: tf.keras.layers.RNN([cell(), cell()])(sequences()))
    tied = tf.keras.layers.RNN([cell()] * 2)(sequences())
    with pytest.raises(tso.CheckpointError, match="recurrent_kernel_1.*unused"):
        restored(path, tied)


@pytest.mark.skipif(not TF1, reason="later Keras gives each cell of a stack its own scope")
def test_a_tied_keras_stack_into_distinct_keras_cells(save):
    def cell():
        return tf.keras.layers.SimpleRNNCell(UNITS)

    path, expected = save(lambda: tf.keras.layers.RNN([cell()] * 2)(sequences()))
    distinct = tf.keras.layers.RNN([cell(), cell()])(sequences())
    with session() as opened:
        report = tso.restore_checkpoint(opened, path, untie=True)
        np.testing.assert_allclose(opened.run(distinct), expected, rtol=1e-6)
    assert report.mapped["rnn/recurrent_kernel_1"] == "rnn/recurrent_kernel"


def test_slots_of_partitions_that_are_saved_under_separate_names(save):
    def build():
        with tf.variable_scope("model"):  # inside a scope, TensorFlow garbles the slots' names
            split = weight("split", 4, 2, partitioner=tf.fixed_size_partitioner(2))
            tf.train.AdagradOptimizer(0.1).minimize(tf.reduce_sum(tf.square(split)))
        return tf.global_variables()

    path, expected = save(build)
    np.testing.assert_equal(restored(path, build())[0], expected)


@needs_contrib
def test_lookup_tables(tmp_path):
    import tensorflow

    table = tensorflow.contrib.lookup.MutableHashTable(tf.string, tf.int64, -1)
    with session() as opened:
        opened.run(table.insert(["a"], np.int64([3])))
        path = tf.train.Saver().save(opened, str(tmp_path / "model"))
    assert restored(path, table.lookup(tf.constant("a"))) == (3, ({}, []))


def test_an_object_based_checkpoint(tmp_path):
    w = weight("w", 3)
    with session() as opened:
        path = tf.train.Checkpoint(other_name=w).write(str(tmp_path / "objects"))
        expected = opened.run(w)
    np.testing.assert_array_equal(restored(path, w)[0], expected)


def test_every_way_to_name_a_checkpoint(save, tmp_path_factory):
    path, expected = save(lambda: weight("w", 3))
    moved = tmp_path_factory.mktemp("elsewhere") / "moved"
    shutil.move(str(pathlib.Path(path).parent), str(moved))
    w = weight("w", 3)
    for name in ["", "model", "model.index", "model.meta", "model.data-00000-of-00001"]:
        np.testing.assert_array_equal(restored(moved / name, w)[0], expected)


def test_a_folder_whose_name_looks_like_a_pattern(save, tmp_path_factory):
    def build():
        return tf.convert_to_tensor(weight("w", 4, partitioner=tf.fixed_size_partitioner(2)))

    path, expected = save(build)
    moved = tmp_path_factory.mktemp("elsewhere") / "run[1]"
    shutil.move(str(pathlib.Path(path).parent), str(moved))
    np.testing.assert_array_equal(restored(moved, build())[0], expected)


def test_a_weight_that_the_cell_lacks_is_not_left_out_in_silence(save):
    path, _ = save(lambda: one_step(rnn_cell.LSTMCell(UNITS, use_peepholes=True)))
    with pytest.raises(tso.CheckpointError, match="w_f_diag.*cell lacks"):
        restored(path, one_step(rnn_cell.LSTMCell(UNITS)))


def cut(suffix):
    def damage(path):
        file = pathlib.Path(path + suffix)
        file.write_bytes(file.read_bytes()[:-4])

    return damage


@pytest.mark.parametrize(
    "damage, build, message",
    [
        (cut(".index"), lambda: weight("b", 3), "truncated"),
        (cut(".data-00000-of-00001"), lambda: weight("b", 3), "truncated"),
        (lambda path: pathlib.Path(path + ".index").unlink(), tuple, "no checkpoint at"),
        (lambda path: pathlib.Path(path + ".data-00000-of-00001").unlink(), tuple, "incomplete"),
        (str, lambda: weight("b", 4), r"b is float32 of shape \(4,\).*shape \(3,\)"),
        (str, lambda: weight("b", 3, dtype=tf.float64), "b is float64"),
        (str, lambda: weight("c", 3), "lacks c"),
    ],
)
def test_nothing_is_assigned_or_written_on_error(save, tmp_path, damage, build, message):
    path, _ = save(lambda: [weight("a", 3), weight("b", 3)])
    damage(path)
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    a = tf.Variable(tf.zeros([3]), name="a")
    build()
    with session() as opened:
        with pytest.raises(tso.CheckpointError, match=message):
            tso.restore_checkpoint(opened, path)
        assert not opened.run(a).any()
    assert files == {file: file.read_bytes() for file in tmp_path.iterdir()}


def test_bad_arguments(tmp_path):
    path = GOLDEN / "tied"
    with tf.Graph().as_default():
        foreign = weight("w", 1)
    with tf.Session() as opened:
        for arguments, var_list, message in [
            ((path, opened), None, "not a session"),
            ((opened, None), None, "path=None"),
            ((opened, tmp_path), None, "no checkpoint at"),
            ((opened, path), None, "no variables"),
            ((opened, path), [foreign], "session's graph"),
            ((opened, path), ["w"], "var_list"),
        ]:
            with pytest.raises(tso.Error, match=message):
                tso.restore_checkpoint(*arguments, var_list=var_list)
