"""`fit_private` on each kind of model, against stock Keras' steps on one example at a time."""

import zipfile

import numpy as np
import pytest
import tensorflow

import tfsafeops as tso
from tests.privacy import test_fit
from tests.privacy.oracle import assert_close
from tests.privacy.test_fit import fit
from tests.support import KERAS_3, TF1, needs_kernel
from tfsafeops._privacy import step_ops

pytestmark = [*test_fit.pytestmark, pytest.mark.filterwarnings("error::tfsafeops.FallbackWarning")]
keras = tensorflow.keras
layers = keras.layers
_RANDOM = np.random.RandomState(0)
VECTORS, IMAGES = _RANDOM.normal(size=[5, 3]), _RANDOM.normal(size=[5, 6, 6, 1])
CLASSES = np.array([0, 2, 1, 1, 0])
WORDS = np.array([[1, 2, 3, 4], [4, 1, 0, 0], [2, 0, 0, 0], [3, 3, 1, 0], [1, 4, 4, 2]])
BOUND = 0.5
SPARSE = "sparse_categorical_crossentropy"


def convolutional():
    frozen = layers.Conv2D(2, 1, trainable=False)  # with no input shape, so the call builds it
    decayed = layers.Dense(3, "softmax", kernel_regularizer=keras.regularizers.l2(0.1))
    middle = [layers.Conv2D(2, 3, activation="relu"), layers.MaxPool2D(), layers.Flatten()]
    return keras.Sequential([frozen, *middle, decayed]), {"loss": SPARSE}, IMAGES, CLASSES


def several_inputs_and_outputs():
    left, right = keras.Input([3], name="z"), keras.Input([4], dtype="int32", name="a")
    words = layers.GlobalAveragePooling1D()(layers.Embedding(5, 3)(right))
    shared = layers.Dense(2, "tanh", activity_regularizer=keras.regularizers.l1(0.1))
    both = layers.Concatenate()([shared(left), shared(words)])
    heads = [layers.Dense(3, "softmax", name="kind")(both), layers.Dense(1, name="size")(both)]
    options = {"loss": [SPARSE, "mse"], "loss_weights": [1.0, 0.3]}
    return keras.Model([left, right], heads), options, [VECTORS, WORDS], [CLASSES, VECTORS[:, 0]]


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks = [layers.Dense(4), layers.LayerNormalization()]
        self.head = layers.Dense(1, "sigmoid")

    def call(self, inputs):
        hidden = self.blocks[1](self.blocks[0](inputs["first"] * inputs["second"]))
        self.add_loss(0.1 * tensorflow.reduce_mean(hidden**3))
        return self.head(hidden)


def subclassed():
    x = {"second": VECTORS[:, :1], "first": VECTORS}
    return Subclassed(), {"loss": "binary_crossentropy"}, x, CLASSES % 2


def with_an_added_loss():
    inputs = keras.Input([3])
    hidden = layers.Dense(2)(inputs)
    model = keras.Model(inputs, layers.Dense(3)(hidden))
    model.add_loss(tensorflow.reduce_mean(tensorflow.square(hidden)))
    return model, {"loss": "mse"}, VECTORS, VECTORS


class Logging(layers.Layer):
    def __init__(self):
        super().__init__()
        self.mean = keras.metrics.Mean(name="activity")

    def call(self, hidden):
        mean = self.mean(hidden)
        if TF1:
            self.add_metric(mean)
        return hidden


@pytest.mark.slow
def test_a_layer_may_hold_a_metric():
    model = keras.Sequential([layers.Dense(2, input_shape=[3]), Logging(), layers.Dense(1)])
    model.compile("sgd", "mse")
    expected = np.mean(VECTORS @ model.get_weights()[0])
    assert_close(fit(model, VECTORS, CLASSES, batch_size=5).history["activity"], [expected])


@pytest.mark.slow
@pytest.mark.skipif(not TF1, reason="later Keras refuses such a loss itself")
def test_a_loss_that_captures_a_tensor_is_refused():
    inputs = keras.Input([3])
    hidden = layers.Dense(2)(inputs)
    model = keras.Model(inputs, layers.Dense(1)(hidden))
    model.compile("sgd", lambda y, found: (y - found) ** 2 + hidden[:, :1])
    with pytest.raises(tso.UnsupportedGraphError, match="model.add_loss"):
        fit(model, VECTORS, CLASSES, batch_size=5)


@pytest.mark.slow
@pytest.mark.skipif(not TF1, reason="later Keras forgets the losses of earlier calls itself")
def test_an_earlier_calls_loss_is_refused_where_its_traceback_does_not_show_it():
    class Helper:
        def build(self, layer, hidden):
            layer.add_loss(tensorflow.reduce_mean(hidden**2))

    class Penalised(layers.Layer):
        def call(self, hidden):
            Helper().build(self, hidden)
            return hidden

    model = keras.Sequential([layers.Dense(1, input_shape=[3]), Penalised()])
    model.compile("sgd", "mse")
    with pytest.raises(tso.UnsupportedGraphError, match="reads the model's input"):
        fit(model, VECTORS, CLASSES, batch_size=5)


def recurrent(kind, sequences):
    def make():
        embedding = layers.Embedding(5, 3, mask_zero=True, input_shape=[None])
        stack = [embedding, kind(2, return_sequences=sequences), layers.Dense(3, "softmax")]
        return keras.Sequential(stack), {"loss": SPARSE}, WORDS, WORDS % 3 if sequences else CLASSES

    return pytest.param(make, id=f"{kind.__module__.split('.')[0]}.{kind.__name__}-{sequences}")


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        convolutional,
        several_inputs_and_outputs,
        subclassed,
        pytest.param(
            with_an_added_loss, marks=pytest.mark.skipif(KERAS_3, reason="not in Keras 3")
        ),
        recurrent(layers.LSTM, True),
        recurrent(tso.GRU, False),
    ],
)
def test_a_step_is_the_mean_of_the_examples_clipped_steps(make):
    model, options, x, y = make()

    def part(rows):
        return tensorflow.nest.map_structure(lambda each: each[rows], (x, y))

    model.compile(keras.optimizers.SGD(1.0), **options)
    before, steps = [], []
    note = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: before.extend(model.get_weights())
    )
    fit(model, x, y, batch_size=5, clip_norm=BOUND, examples_at_once=3, callbacks=[note])
    found = model.get_weights()
    for example in range(5):
        model.set_weights(before)
        model.train_on_batch(*part([example]))
        steps.append([after - start for after, start in zip(model.get_weights(), before)])
    norms = np.array([np.linalg.norm(np.hstack([*map(np.ravel, one)])) for one in steps])
    assert norms.max() > BOUND
    moves = [np.tensordot(np.minimum(1, BOUND / norms) / 5, each, 1) for each in zip(*steps)]
    assert_close(found, [start + move for start, move in zip(before, moves)])


@pytest.mark.slow
@needs_kernel
def test_the_compiled_kernel_is_used_in_the_step_alone(monkeypatch):
    built, stock = [], step_ops.prove

    def noting(loss, *others, **options):
        built.extend(op.type for op in loss.graph.get_operations()[before:])
        return stock(loss, *others, **options)

    monkeypatch.setattr(step_ops, "prove", noting)
    model = keras.Sequential([tso.LSTM(1, input_shape=[3, 1])])
    model.compile("sgd", "mse")
    before = len(model.output.graph.get_operations()) if TF1 else 0
    config = model.to_json()
    fit(model, VECTORS[..., None], CLASSES, batch_size=5)
    assert any(each.startswith("Tfsafeops") for each in built)
    assert model.to_json() == config


@pytest.mark.slow
def test_dropout_is_on_and_the_saved_model_has_no_trace(tmp_path):
    model = keras.Sequential(
        [layers.Dropout(0.5, input_shape=[400]), layers.Dense(1, kernel_initializer="zeros")]
    )
    model.compile(keras.optimizers.SGD(1.0, momentum=0.9), "mse", metrics=["mae"])
    config, x = model.to_json(), np.ones([1, 400])
    fit(model, x, np.ones(1), batch_size=1)
    assert 0.4 < np.mean(model.get_weights()[0] == 0) < 0.6
    assert model.to_json() == config
    path = tmp_path / ("model.keras" if KERAS_3 else "model.h5")
    model.save(str(path))
    content = zipfile.ZipFile(path).read("config.json") if KERAS_3 else path.read_bytes()
    assert b"tfsafeops" not in content
    loaded = keras.models.load_model(str(path))
    assert_close(loaded.predict(x, verbose=0), model.predict(x, verbose=0))
    assert_close(*(each.evaluate(x, np.ones(1), verbose=0) for each in (loaded, model)))
