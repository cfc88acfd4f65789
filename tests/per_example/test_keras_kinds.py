"""What people write on TensorFlow 2: Keras' layers and losses, tapes and data sets."""

import numpy as np
import pytest
import tensorflow as tf

import tfsafeops as tso
from tests.per_example.checker import assert_close, quick_only
from tests.support import KERAS_3, needs_tf2

pytestmark = [
    needs_tf2,
    pytest.mark.eager,
    pytest.mark.filterwarnings("error::tfsafeops.FallbackWarning"),
    pytest.mark.filterwarnings("error::tfsafeops.SafetyWarning"),
]
BATCH, CLIP_NORM = 3, 0.05
MODELS = {}


def normal(*shape):
    return np.float32(np.random.RandomState(len(shape)).randn(BATCH, *shape))


def stack(*layers):
    return tf.keras.Sequential(list(layers))


def _augmented(name, *args, **options):
    def model():
        layers = tf.keras.layers
        if not hasattr(layers, name):
            pytest.skip(f"this Keras has no {name}")
        network = stack(getattr(layers, name)(*args, **options), layers.Conv2D(2, 2))
        return network, lambda x: tf.tanh(network(x, training=True)), [normal(6, 6, 3)]

    MODELS[name] = model


_augmented("RandomRotation", 0.2)
_augmented("RandomFlip")
_augmented("RandomZoom", 0.2)
_augmented("RandomTranslation", 0.2, 0.2)
_augmented("RandomCrop", 4, 4)
_augmented("RandomContrast", 0.2)
_augmented("RandomBrightness", 0.2, (-3, 3))
for _name in ("Shear", "Hue", "Saturation", "Sharpness", "ColorDegeneration"):
    _augmented(f"Random{_name}", 0.2)
for _name in ("Grayscale", "Erasing", "Invert", "GaussianBlur", "Perspective"):
    _augmented(f"Random{_name}")


def listed(function):
    MODELS[function.__name__] = function
    return function


@listed
def ignore_class():
    network = stack(tf.keras.layers.Dense(3))

    def losses(x, labels):
        loss = tf.keras.losses.sparse_categorical_crossentropy
        return loss(labels, network(x), from_logits=True, ignore_class=-1)

    return network, losses, [normal(2, 2, 2), np.int32([0, -1, 2, 1, -1, -1] * 2).reshape(3, 2, 2)]


@listed
def ignore_class_with_a_last_axis():
    network, losses, (x, labels) = ignore_class()
    return network, losses, [x, labels[..., None]]


@listed
def critic_with_a_gradient_penalty():
    layers = tf.keras.layers
    network = stack(
        layers.Conv2D(2, 3, 2, "same"),
        layers.LayerNormalization(),
        layers.LeakyReLU(),
        layers.Dropout(0.2),
        layers.ZeroPadding2D(),
        layers.AveragePooling2D(2),
        layers.Flatten(),
        layers.Dense(1),
    )

    def losses(real, fake):
        x = real + tf.random.uniform([tf.shape(real)[0], 1, 1, 1]) * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(x)
            score = network(x, training=True)
        norms = tf.sqrt(tf.reduce_sum(tf.square(tape.gradient(score, x)), [1, 2, 3]))
        return (network(fake) - network(real))[:, 0] + 10 * (norms - 1) ** 2

    return network, losses, [normal(4, 4, 2), np.sin(normal(4, 4, 2))]


@listed
def hessian_by_the_inputs():
    network = stack(tf.keras.layers.Dense(3, "tanh"), tf.keras.layers.Dense(1, use_bias=False))

    def losses(x):
        x = tf.convert_to_tensor(x)
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                u = network(x) * x[:, :1]
            slopes = inner.gradient(u, x)
        return tf.linalg.trace(outer.batch_jacobian(slopes, x)) ** 2

    return network, losses, [normal(2)]


@listed
def penalty_through_an_ellipsis():
    network = stack(tf.keras.layers.EinsumDense("...d,de->...e", 3, "tanh", "e"))

    def losses(x):
        x = tf.convert_to_tensor(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            scores = network(x)
        return tape.gradient(scores, x) ** 2

    return network, losses, [normal(2)]


@listed
def ragged_words():
    network = stack(tf.keras.layers.Embedding(7, 3), tf.keras.layers.Dense(2))
    table, head = network.layers
    network(np.int32([[0]]))

    def losses(words):
        return tf.tanh(head(tf.reduce_mean(tf.ragged.map_flat_values(table, words), 1)))

    return network, losses, [tf.ragged.constant([[1, 2, 2], [5], [0, 6]])]


@listed
def sparse_input():
    network = stack(tf.keras.layers.Dense(2, "tanh"))
    return network, network, [tf.sparse.from_dense(np.maximum(normal(5), 0))]


@listed
def raw_text():
    layers = tf.keras.layers
    words = layers.TextVectorization(vocabulary=["a", "rose", "is"], output_sequence_length=4)
    network = stack(layers.Embedding(5, 3), layers.GlobalAveragePooling1D(), layers.Dense(2))
    return network, lambda x: network(words(x)), [np.array(["A rose!", "is", "a rose is a rose"])]


@listed
def categories():
    layers = tf.keras.layers
    network = stack(layers.Dense(2, "tanh"))
    steps = layers.IntegerLookup(vocabulary=[3, 5], output_mode="multi_hot"), layers.Hashing(4)
    counts = layers.CategoryEncoding(4, output_mode="count")

    def losses(x):
        parts = [steps[0](x), counts(steps[1](x))]
        return network(tf.concat([tf.cast(each, tf.float32) for each in parts], 1))

    return network, losses, [np.int64([[3, 5], [9, 9], [5, 1]])]


@listed
def ctc():
    network = stack(tf.keras.layers.Dense(4))

    def losses(x, labels, lengths):
        return tf.nn.ctc_loss(labels, network(x), lengths - 3, lengths, False, blank_index=-1)

    return network, losses, [normal(5, 2), np.int32([[0, 1], [2, 0], [1, 2]]), np.int32([5, 4, 5])]


def _spec(value):
    spec = tf.type_spec_from_value(value)
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec([None, None], spec.dtype)
    return type(spec)([None, *spec.shape[1:]], spec.dtype)


@pytest.mark.parametrize("name", quick_only(["RandomRotation", "ignore_class"], MODELS))
def test_clipping_in_one_pass(name):
    network, losses, batch = MODELS[name]()
    losses(*batch)
    weights = [each.value if KERAS_3 else each for each in network.trainable_weights]

    @tf.function(input_signature=list(map(_spec, batch)), autograph=False)
    def step(*batch):
        ys = losses(*batch)
        rows = [tf.gradients(ys[i], weights, unconnected_gradients="zero") for i in range(BATCH)]
        rows = [tf.concat([tf.reshape(each, [-1]) for each in row], 0) for row in rows]
        sums = tso.clipped_gradient_sum(ys, weights, CLIP_NORM, method="one_pass")
        return tf.concat([tf.reshape(each, [-1]) for each in sums], 0), tf.stack(rows)

    found, rows = step(*batch)
    scales = CLIP_NORM / np.maximum(np.linalg.norm(rows, axis=1), CLIP_NORM)
    assert_close(found, scales @ rows.numpy(), 1e-4, name)
