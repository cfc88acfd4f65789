"""Gradients that stay in a small form: tied tables, grouped filters and ragged items."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, check, per_example, quick_only
from tests.per_example.test_reductions import largest_tensor
from tests.support import TF_VERSION, needs_tf2, run
from tfsafeops._forms import bilinear
from tfsafeops._tf import tensors


def _without_row_zero(table):
    table = tf.concat([tf.zeros_like(table[:1]), table[1:]], 0)
    return table, lambda h: tf.tensordot(h, table, [[2], [1]])


# From a variable to the table that is looked up, and to what makes logits of hidden states.
TIES = {
    "list_of_one": lambda w: (w, lambda h: tf.matmul(h, [w], transpose_b=True)),
    "new_axis": lambda w: (w, lambda h: h @ tf.transpose(tf.expand_dims(w, 0), [0, 2, 1])),
    "einsum": lambda w: (w, lambda h: tf.einsum("btd,vd->btv", h, w)),
    "convolution": lambda w: (w, lambda h: tf.nn.conv1d(h, [tf.transpose(w)], 1, "SAME")),
    "fewer_logits": lambda w: (w, lambda h: tf.tensordot(h, w[2:], [[2], [1]])),
    "fewer_ids": lambda w: (w[1:], lambda h: tf.tensordot(h, w, [[2], [1]])),
    "zero_row": _without_row_zero,
    "stored_transposed": lambda w: (tf.transpose(w), lambda h: tf.tensordot(h, w, 1)),
}


def _tied(name, data, words, width):
    shape = [width, words] if name == "stored_transposed" else [words, width]
    table, logits = TIES[name](data.weight(*shape))
    return per_example(logits(tf.tanh(tf.gather(table, data.ids(words - 1, 2)))))


@pytest.mark.parametrize("name", quick_only(["list_of_one", "fewer_ids"], TIES))
def test_a_tied_table_is_exact(name):
    data = Data()
    check(_tied(name, data, 14, 12), data)


@pytest.mark.parametrize("name", TIES)
def test_the_norms_of_a_tied_table_need_no_gradient_of_its_size(name):
    ys = _tied(name, Data(dtype=tf.float32), 300, 40)
    norms = tso.per_example_gradient_norms(ys, tf.trainable_variables(), method="one_pass")
    shapes = [tensor.shape for op in tensors.ancestors(norms) for tensor in op.outputs]
    stacks = [each[1:] for each in shapes if each.ndims and each.as_list()[0] is None]
    assert max(each.num_elements() or 0 for each in stacks) < 290 * 40


LAYERS = {
    "dense": lambda d, x: tf.tensordot(x, d.weight(12, 12), 1) + d.weight(12),
    "scale": lambda d, x: x * d.weight(12),
    "stack": lambda d, x: tf.matmul(x, d.weight(1, 12, 12)),
    "convolution": lambda d, x: tf.nn.conv1d(x, d.weight(1, 12, 12), 1, "SAME"),
}


@pytest.mark.parametrize("name", quick_only(["dense", "scale"], LAYERS))
def test_a_factor_that_is_not_finite_at_a_step_that_is_not_selected(name):
    data = Data()
    x = data.floats(2, 12)
    outputs = LAYERS[name](data, tf.log(tf.abs(x)))
    is_present = np.array([True, False])[:, None]
    ys = tf.reduce_sum(tf.where_v2(is_present, tf.sin(outputs), np.float64(0)), [1, 2])
    xs = tf.trainable_variables()
    fetches = [
        tso.per_example_gradient_norms(ys, xs, method="one_pass"),
        *tso.clipped_gradient_sum(ys, xs, 1.0, method="one_pass"),
    ]
    padded = run(fetches, {x: data.feed[x] * is_present})
    for found, expected in zip(padded, run(fetches, data.feed)):
        np.testing.assert_allclose(found, expected)


def _ragged(data, lengths, words=9, width=4):
    ids = data.fed(data.random.randint(words, size=sum(lengths)), [None])
    rows = tf.RaggedTensor.from_row_splits(
        ids, data.fed(np.cumsum([0, *lengths]), [None]), validate=False
    )
    table = data.weight(words, width)
    hidden = tf.tanh(tf.gather(table, ids) @ data.weight(width, width) + data.weight(width))
    hidden *= tf.gather(table, words - 1 - ids)
    return per_example(tf.reduce_sum(rows.with_flat_values(hidden), 1))


@pytest.mark.parametrize(
    "lengths", [[3, 0, 40, 1, 2], pytest.param([0, 0], marks=pytest.mark.slow)]
)
def test_examples_with_very_different_numbers_of_items(lengths):
    data = Data(len(lengths))
    check(_ragged(data, lengths, width=12), data)


def test_one_long_example_does_not_pad_the_others():
    data = Data(64, dtype=tf.float32)
    ys = _ragged(data, [2] * 63 + [1000], width=64)
    sums = tso.clipped_gradient_sum(ys, tf.trainable_variables(), 1.0, method="one_pass")
    assert largest_tensor(sums, data.feed) <= 2 * 1126 * 64


@pytest.mark.skipif(TF_VERSION < (2, 5), reason="a CPU has no grouped convolution yet")
@pytest.mark.eager
@pytest.mark.parametrize(
    "groups, channels_first, steps",
    [
        (4, False, 2),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(2, False, 1), (1, True, 2)]),
    ],
)
def test_a_convolution_that_only_xla_differentiates(groups, channels_first, steps):
    random = np.random.RandomState(0)
    scale, window = (
        tf.Variable(np.float32(random.randn(*shape))) for shape in ([4], [3, 2, 4 // groups, 8])
    )

    def losses(x):
        x = tf.transpose(x * scale, [0, 3, 1, 2]) if channels_first else x * scale
        layout = "NCHW" if channels_first else "NHWC"

        @tf.function(jit_compile=True)
        def convolved():
            return tf.nn.conv2d(x, window, steps, "SAME", data_format=layout)

        return per_example(convolved())

    @tf.function(input_signature=[tf.TensorSpec([None, 4, 4, 4])])
    def step(x):
        ys, xs = losses(x), [scale, window]
        ours = tso.per_example_gradients(ys, xs, method="one_pass")
        return ours, tso.clipped_gradient_sum(ys, xs, np.inf, method="one_pass")

    x = np.float32(random.randn(3, 4, 4, 4))
    stock = tf.function(lambda x: tf.gradients(losses(x), [scale, window]))
    expected = map(np.stack, zip(*(stock(row[None]) for row in x)))
    for rows, total, wanted in zip(*step(x), expected):
        np.testing.assert_allclose(rows, wanted, atol=2e-3)
        np.testing.assert_allclose(total, wanted.sum(0), atol=2e-3)


@pytest.mark.parametrize("batch", [0, 3])
def test_depthwise_filters_with_a_dilation(batch):
    data = Data(batch, dtype=tf.float32)
    images = tf.nn.depthwise_conv2d(
        data.floats(5, 4, 2), data.weight(2, 3, 2, 2), [1] * 4, "SAME", [2, 2]
    )
    check(per_example(images), data, method="one_pass")


@pytest.mark.skipif(TF_VERSION < (2, 4), reason="TensorFlow has no TensorFloat-32 yet")
def test_the_bound_holds_where_a_gpu_rounds_the_operands_of_products(monkeypatch):
    def rounded(x):
        bits = tf.bitcast(x, tf.int32)
        return tf.bitcast(tf.bitwise.bitwise_and(bits + 4096, -8192), tf.float32)

    def matmul(a, b, stock=tf.matmul, **options):
        return stock(*(map(rounded, (a, b)) if a.dtype == tf.float32 else (a, b)), **options)

    # Two steps nearly cancel, and rounding takes them to different neighbours.
    x = np.float32([[1 + 2**-11 + 2**-17], [1 + 2**-11 - 2**-17]]) * np.ones([1, 2, 64], np.float32)
    kernel = tf.Variable(tf.zeros([64, 64]))
    ys = tf.tensordot(tf.placeholder_with_default(x, [None, 2, 64]), kernel, 1) * [[1.0], [-1.0]]
    monkeypatch.setattr(tf, "matmul", matmul)
    monkeypatch.setattr(bilinear.devices, "has_gpu", lambda: True)
    found = {}
    for override in "01":
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
        found[override] = np.linalg.norm(run(tso.clipped_gradient_sum(ys, kernel, 2.0**-10)))
    assert found["0"] > 10 * 2**-10 and found["1"] == pytest.approx(2**-10, rel=1e-3)


@pytest.mark.skipif(not hasattr(tf.keras, "ops"), reason="needs Keras 3")
@pytest.mark.eager
@pytest.mark.slow
def test_a_loaded_export_can_still_be_differentiated_by_tensorflow(tmp_path):
    import keras

    model, x = keras.Sequential([keras.Input([4, 2]), keras.layers.LSTM(5)]), tf.ones([3, 4, 2])
    model(x)
    model.export(str(tmp_path))
    loaded = tf.saved_model.load_v2(str(tmp_path))
    weight = loaded.variables[0]
    (rows,) = tso.per_example_gradients(lambda x: loaded.serve(x), [weight], args=(x,))
    (stock,) = tf.function(lambda x: tf.gradients(loaded.serve(x), weight))(x)
    np.testing.assert_allclose(np.sum(rows, 0), stock, atol=1e-5)


@needs_tf2
@pytest.mark.eager
@pytest.mark.slow
@pytest.mark.parametrize(
    "declared, fed",
    [([5, 0, 4], [2, 5, 0, 4]), ([2, 2, None], [2, 2, 2, 8])],
    ids=["no columns", "groups that only a run shows"],
)
def test_a_convolution_of_odd_sizes(declared, fed):
    random = np.random.RandomState(0)
    shapes = [[3, 3, 4, 32], []][: 1 + all(fed)]
    xs = [tf.Variable(np.float32(random.randn(*shape))) for shape in shapes]

    @tf.function(input_signature=[tf.TensorSpec([None, *declared])], autograph=False)
    def step(x):
        ys = tf.nn.conv2d(x * xs[1] if all(fed) else x, xs[0], 1, "SAME")
        ys = tf.reduce_sum(tf.sin(ys), [1, 2, 3])
        return tso.clipped_gradient_sum(ys, xs, np.inf, allow_mixing=True), tf.gradients(ys, xs)

    for total, wanted in zip(*step(np.float32(random.randn(*fed)))):
        np.testing.assert_allclose(total, wanted, atol=1e-3)
