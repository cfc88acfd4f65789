"""`RecurrentDropoutWrapper` in Keras' layers and in eager mode, on whichever Keras is in use."""

import copy
import json

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.support import KERAS_3, TF1, TF_VERSION, needs_contrib, needs_keras_2, needs_tf2

keras = tensorflow.keras
layers = keras.layers
pytestmark = [] if TF1 else [pytest.mark.eager]

Wrapper = tso.RecurrentDropoutWrapper
WIDTH, BATCH, STEPS = 48, 4, 4
ONES = np.ones([BATCH, STEPS, WIDTH], "float32")
X = np.random.RandomState(0).randn(2, 3, 4).astype("float32")


@pytest.fixture(autouse=True)
def own_keras_session():
    yield
    if TF1:
        keras.backend.set_session(None)


def value(tensor):
    return keras.backend.get_session().run(tensor) if TF1 else np.asarray(tensor)


def probe(**options):
    """A cell whose output is `input + state`, as they are after dropout."""
    return layers.SimpleRNNCell(
        WIDTH, None, kernel_initializer="identity", recurrent_initializer="identity", **options
    )


def masks_of(outputs):
    """Return the probe's mask, given its outputs for inputs of one, and check that it is fixed."""
    masks = (outputs[:, 1:] - 1) / outputs[:, :-1]
    np.testing.assert_allclose(masks, masks[:, :1].repeat(masks.shape[1], 1), atol=1e-5)
    assert set(np.unique(masks)) == {0, 2}
    return masks[:, 0]


def all_differ(*masks):
    rows = np.vstack(masks)
    return len(np.unique(rows, axis=0)) == len(rows)


def rnn(cell, **options):
    return layers.RNN(cell, return_sequences=True, **options)


def model_of(layer, shape=(None, 4)):
    inputs = keras.Input(shape)
    return keras.Model(inputs, layer(inputs))


@pytest.mark.parametrize("stacked", [False, True])
def test_keras_says_when_to_drop(stacked):
    cell = Wrapper(probe(), 0.5)
    model = model_of(rnn([cell] if stacked else cell), (None, WIDTH))
    np.testing.assert_array_equal(model.predict_on_batch(ONES), ONES.cumsum(1))
    assert all_differ(*(masks_of(value(model(tf.constant(ONES), training=True))) for _ in "12"))


@pytest.mark.slow
def test_fit_drops_and_trains_and_evaluate_does_not_drop():
    model = model_of(rnn(Wrapper(probe(), 0.5)), (None, WIDTH))
    model.compile("sgd", "mse")
    assert model.test_on_batch(ONES, ONES.cumsum(1)) == 0
    assert model.train_on_batch(ONES, ONES.cumsum(1)) > 1
    assert not np.array_equal(model.get_weights()[1], np.eye(WIDTH))


@pytest.mark.parametrize("unroll", [False, True])
def test_both_directions_with_padding(unroll):
    """The middle step is masked in every row, and the outer two in the first row."""
    layer = layers.Bidirectional(rnn(Wrapper(probe(), 0.5, training=True), unroll=unroll))
    mask = np.ones([BATCH, STEPS + 1], bool)
    mask[:, 2] = mask[0, 0] = mask[0, -1] = False
    outputs = value(layer(tf.ones([BATCH, STEPS + 1, WIDTH]), mask=tf.constant(mask)))
    forward, backward = np.split(np.delete(outputs[1:], 2, 1), 2, 2)
    assert all_differ(masks_of(forward), masks_of(backward[:, ::-1]))


def contrib(name, **options):
    def make():
        return getattr(tensorflow.contrib.rnn, name)(3, **options)

    return pytest.param(make, id=name, marks=[needs_contrib, pytest.mark.slow])


CELLS = [
    pytest.param(lambda: layers.GRUCell(3), id="keras_gru"),
    pytest.param(lambda: layers.LSTMCell(3), id="keras_lstm", marks=pytest.mark.slow),
    pytest.param(
        lambda: layers.StackedRNNCells([layers.GRUCell(2), layers.SimpleRNNCell(3)]),
        id="keras_stack",
        marks=pytest.mark.slow,
    ),
    pytest.param(
        lambda: tf.nn.rnn_cell.GRUCell(3), id="gru", marks=[needs_keras_2, pytest.mark.slow]
    ),
    pytest.param(
        lambda: tf.nn.rnn_cell.LSTMCell(3, forget_bias=0.2),
        id="lstm",
        marks=[needs_keras_2, pytest.mark.slow],
    ),
    contrib("LSTMBlockCell", forget_bias=0.2),
    contrib("GRUBlockCell"),
]


@pytest.mark.parametrize("make", CELLS)
def test_saving_and_loading_both_directions(make, tmp_path):
    wrapper = Wrapper(make(), 0.25, input_rate=0.125, seed=3)
    model = model_of(layers.Bidirectional(rnn(wrapper)))
    path = str(tmp_path / ("model.keras" if KERAS_3 else "model.h5"))
    model.save(path)
    loaded = keras.models.load_model(path, custom_objects=tso.custom_objects(), compile=False)
    np.testing.assert_allclose(loaded.predict_on_batch(X), model.predict_on_batch(X), atol=1e-6)
    config = loaded.layers[1].backward_layer.cell.get_config()
    assert [config[name] for name in ("rate", "input_rate", "seed")] == [0.25, 0.125, 3]
    assert len({id(weight) for weight in loaded.trainable_weights}) == len(model.get_weights())


@pytest.mark.slow
@pytest.mark.skipif(TF_VERSION < (2, 15), reason="older versions have no .keras files")
def test_a_keras_file_needs_no_custom_objects(tmp_path):
    model = model_of(rnn([Wrapper(layers.LSTMCell(3), 0.5), Wrapper(layers.GRUCell(2), 0.5)]))
    model.save(str(tmp_path / "model.keras"))
    loaded = keras.models.load_model(str(tmp_path / "model.keras"), compile=False)
    np.testing.assert_allclose(loaded(X), model(X), atol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(TF_VERSION < (2, 15), reason="older versions do not save the training flag")
@needs_keras_2
def test_a_saved_model_keeps_one_mask_for_each_sequence(tmp_path):
    model_of(rnn(Wrapper(probe(), 0.5)), (None, WIDTH)).save(str(tmp_path))
    for load in (tensorflow.saved_model.load, keras.models.load_model):
        loaded = load(str(tmp_path))
        assert all_differ(masks_of(value(loaded(ONES, training=True))))
        np.testing.assert_array_equal(loaded(ONES, training=False), ONES.cumsum(1))


def test_a_flag_that_no_file_can_hold():
    flag = tf.placeholder_with_default(True, []) if TF1 else tf.Variable(True)
    layer = layers.Bidirectional(rnn(Wrapper(probe(), 0.5, training=flag)))
    masks_of(value(layer(tf.constant(ONES)))[:, ::-1, WIDTH:])
    config = json.loads(json.dumps(layer.backward_layer.cell.get_config()))
    config["training"]["in_memory"] = "of another process"
    with pytest.warns(tso.SafetyWarning, match="training was a tensor.*Keras' training phase"):
        assert Wrapper.from_config(config).get_config()["training"] == "keras"
    with pytest.raises(tso.InvalidArgumentError, match="rate was a tensor.*load_weights"):
        Wrapper.from_config({**config, "rate": config["training"]})


@needs_contrib
def test_a_cell_with_no_config():
    wrapper = Wrapper(tensorflow.contrib.rnn.IndyGRUCell(3), 0.5)
    model = model_of(layers.Bidirectional(rnn(wrapper)))
    assert len(model.trainable_weights) == len(tf.trainable_variables()) == 12
    config = {**wrapper.get_config(), "cell": {"in_memory": "gone", "type": "IndyGRUCell"}}
    with pytest.raises(tso.InvalidArgumentError, match="IndyGRUCell.*load_weights"):
        Wrapper.from_config(config)


@needs_keras_2
def test_a_stack_of_tensorflows_cells():
    stack = tso.multi_rnn_cell(tf.nn.rnn_cell.GRUCell(3), 2)
    model = model_of(rnn(Wrapper(stack, 0.5)))
    assert len(model.trainable_weights) == 8 and model.predict_on_batch(X).shape == (2, 3, 3)


@needs_contrib
def test_a_block_cell_is_built_from_a_shape():
    layer = rnn(Wrapper(tensorflow.contrib.rnn.LSTMBlockCell(3), 0.5))
    layer.build(X.shape)
    assert [weight.shape for weight in layer.weights] == [(7, 12), (12,)]


def test_keras_reaches_the_inner_cell():
    cell = layers.GRUCell(3, kernel_regularizer=keras.regularizers.l2(1.0))
    layer = rnn(Wrapper(cell, 0.5))
    layer.build(X.shape)
    assert len(layer.trainable_weights) == 3
    [penalty] = layer.losses
    assert value(penalty) == pytest.approx(np.square(layer.get_weights()[0]).sum(), rel=1e-5)
    layer.trainable = False
    assert not cell.trainable and len(layer.non_trainable_weights) == 3


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_the_cells_own_dropout_is_renewed(rate):
    layer = rnn(Wrapper(probe(dropout=0.5), rate, training=bool(rate)))
    runs = [value(layer(tf.constant(ONES), training=True)) > 0 for _ in range(2)]
    assert all((kept == kept[:, :1]).all() for kept in runs)
    assert all_differ(*(kept[:, 0] for kept in runs))


@needs_keras_2
def test_outside_keras_the_flag_is_needed():
    with pytest.raises(tso.InvalidArgumentError, match="no `training` argument"):
        Wrapper(probe(), 0.5)(tf.ones([1, WIDTH]), [tf.ones([1, WIDTH])])


def by_hand(cell, state, change=lambda state: state):
    outputs = []
    for _ in range(STEPS):
        output, state = cell(tf.ones([BATCH, WIDTH]), [change(tf.nest.flatten(state)[0])])
        outputs.append(output)
    return np.stack(outputs, 1), state


@needs_tf2
@pytest.mark.parametrize("change", [lambda state: state, lambda state: tf.constant(state.numpy())])
def test_an_eager_loop_written_by_hand(change):
    cell, zeros = Wrapper(probe(), 0.5, training=True), tf.zeros([BATCH, WIDTH])
    assert all_differ(*(masks_of(by_hand(cell, zeros, change)[0]) for _ in range(3)))


@needs_tf2
def test_a_new_tape_starts_a_new_sequence():
    cell, state, masks = Wrapper(probe(), 0.5, training=True), tf.zeros([BATCH, WIDTH]), []
    for _ in range(2):
        with tf.GradientTape():
            outputs, state = by_hand(cell, state)
        masks.append(masks_of(outputs))
    assert all_differ(*masks)


@needs_tf2
@pytest.mark.parametrize("sequences", [2, 20])
def test_eager_layers_that_share_a_wrapper_have_masks_of_their_own(sequences):
    cell = Wrapper(probe(), 0.5, training=True)
    states, outputs = [[tf.zeros([BATCH, WIDTH])]] * sequences, []
    for _ in range(STEPS):
        steps = [cell(tf.ones([BATCH, WIDTH]), state) for state in states]
        states = [state for _, state in steps]
        outputs.append([output for output, _ in steps])
    assert all_differ(*map(masks_of, np.stack(outputs, 2)))


@needs_tf2
@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.GRUCell(8, reset_after=True),
        lambda: layers.GRUCell(8, reset_after=False, implementation=1),
        pytest.param(lambda: tf.nn.rnn_cell.GRUCell(8), marks=needs_keras_2),
    ],
)
def test_an_eager_gru_equals_one_with_scaled_recurrent_weights(make, monkeypatch):
    mask = np.float32([2, 0] * 4)
    monkeypatch.setattr(
        "tfsafeops._cells.sequence_keys.keyed_mask", lambda *_: tf.constant(np.stack([mask] * 2))
    )

    def outputs_and_gradient(layer):
        x = tf.constant(X)
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = layer(x)
        return np.concatenate([outputs, tape.gradient(outputs, x)], 2)

    cell = make()
    got = outputs_and_gradient(rnn(Wrapper(cell, 0.5, training=True)))
    for weight in cell.weights:
        if len(weight.shape) == 2 and weight.shape[0] >= 8:
            weight.assign(weight.numpy() * np.r_[np.ones(weight.shape[0] - 8), mask][:, None])
    np.testing.assert_allclose(got, outputs_and_gradient(rnn(cell)), atol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(TF_VERSION < (2, 15), reason="mixed precision is experimental there")
def test_mixed_precision_and_xla():
    cell = Wrapper(layers.GRUCell(8, dtype="mixed_bfloat16"), 0.5)
    layer = rnn(cell, dtype="mixed_bfloat16")
    x = tf.random.normal([2, 40, 4])
    for call in (layer, tf.function(layer.__call__, jit_compile=True)):
        outputs = call(x, training=True)
        assert outputs.dtype == tf.bfloat16 and np.abs(tf.cast(outputs, tf.float32)).max() <= 1


@needs_tf2
def test_an_eager_copy_keeps_the_weights():
    layer = rnn(Wrapper(layers.GRUCell(3), 0.5))
    expected = layer(X)
    np.testing.assert_array_equal(rnn(copy.deepcopy(layer.cell))(X), expected)
