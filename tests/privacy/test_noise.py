"""The noise: its tails, its keys and its rounding."""

import multiprocessing

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf
from scipy import stats

import tfsafeops as tso
from tests.cli.launch import python
from tests.privacy.oracle import assert_gaussian
from tests.privacy.test_optimizer import assert_independent, embedded, private
from tests.support import needs_kernel, needs_tf2, run
from tfsafeops._privacy import gaussian, keys


def drawn(size, key, dtype=tf.float32):
    one = tf.constant(1, tf.float64)
    return gaussian.with_noise([tf.zeros([size], dtype)], tf.constant(key), one, one)[0]


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64], ids=["float32", "float64"])
def test_drawing_the_rare_radii_again_keeps_the_distribution(monkeypatch, dtype):
    monkeypatch.setattr(gaussian, "_RARE_BITS", 1)  # so that half are drawn again, up to 17 times
    noise = run(drawn(200_001, keys.host_key(0), dtype))
    assert_gaussian(noise, 1)
    assert np.sum(np.abs(noise) > 3) == pytest.approx(200_001 * 2 * stats.norm.sf(3), rel=0.15)


@pytest.mark.eager
@needs_tf2
@needs_kernel
@pytest.mark.parametrize("rare_bits", [1, 26])
def test_the_kernels_noise(monkeypatch, rare_bits):
    monkeypatch.setattr(gaussian, "_RARE_BITS", rare_bits)

    @tf.function(autograph=False)
    def draw(key):
        sums = [tf.ones([1_000_003]), tf.ones([100, 100]), tf.ones([])]
        return gaussian.with_compiled_noise(
            sums, key, *tf.unstack(tf.constant([2, 0.5], tf.float64))
        )

    key = tf.constant(keys.host_key(0))
    assert "TfsafeopsNoiseV1" in {
        op.type for op in draw.get_concrete_function(key).graph.get_operations()
    }
    long, table, _ = (each.numpy() - 0.5 for each in draw(key))
    assert_gaussian(long, 1)
    assert np.sum(np.abs(long) > 3.5) == pytest.approx(long.size * 2 * stats.norm.sf(3.5), rel=0.2)
    others = [draw(key + np.eye(3, dtype=np.int64)[word])[1] for word in range(3)]
    shifted = [long[shift:][:10_000] for shift in (0, 1, 8, 16, 128, 2**16)]
    assert_independent(table, *others, *shifted)
    assert_independent(*map(np.square, shifted))


def test_the_tail_has_no_end(monkeypatch):
    """The generator gives the rarest word 30 times. TensorFlow's own sampler stops at 5.678."""

    def words(count, key, dtype):
        return tf.fill([count], tf.cast(key[1] > 30, dtype) * dtype.max)

    monkeypatch.setattr(gaussian, "random_words", words)
    noise = run(drawn(2, np.zeros(3, np.int64)))
    assert np.hypot(*noise) == pytest.approx(np.sqrt(2 * 30 * 26 * np.log(2)), rel=1e-4)


def test_every_bit_of_the_first_128_changes_the_noise():
    key = tf.placeholder(tf.int64, [3])
    one = tf.constant(1, tf.float64)
    (noise,) = gaussian.with_noise([tf.zeros([2])], key, one, one)
    flips = [np.packbits(np.arange(192) == bit).view(np.int64) for bit in range(128)]
    with tf.Session() as opened:
        found = {opened.run(noise, {key: each}).tobytes() for each in [*flips, np.zeros(3)]}
    assert len(found) == 129


def test_an_exported_graph_holds_no_key():
    ids, gradients = embedded()
    exported, draws = tf.train.export_meta_graph(), []
    for _ in "ab":
        with tf.Graph().as_default():
            tf.train.import_meta_graph(exported)
            draws.append(run(gradients[0].name, {ids.name: [0]}))
    assert_independent(*draws)


def test_a_forked_process_draws_other_batches():
    batches = tso.poisson_batches(np.arange(200), 100, steps=1)
    forks = multiprocessing.get_context("fork")
    results = forks.SimpleQueue()
    child = forks.Process(target=lambda: results.put([*map(list, batches)]))
    child.start()
    assert results.get() != [*map(list, batches)]
    child.join()


def test_noise_is_added_before_rounding_to_half_precision():
    """2,049 is no float16, so a sum that is rounded first is centred on 2,048."""
    x, w = tf.placeholder(tf.float32, [None]), tf.Variable(tf.zeros([400], tf.float16))
    optimizer = private(clip_norm=20, noise_multiplier=0.1, expected_batch_size=1, seed=0)
    ((gradient, _),) = optimizer.compute_gradients(x * tf.reduce_sum(tf.cast(w, tf.float32)))
    found = run(gradient, {x: np.ones(2049)})
    assert found.dtype == np.float16 and abs(found.astype(float).mean() - 2049) < 0.4


COMPILED = """
import tensorflow as tf, tfsafeops as tso
tf.random.set_seed(0)
w = tf.Variable(tf.zeros([3]))
optimizer = tso.private_optimizer(
    tf.keras.optimizers.SGD(), clip_norm=1.0, noise_multiplier=1.0, expected_batch_size=1)
noise = tf.function(lambda x: optimizer.compute_gradients(tf.linalg.matvec(x, w), [w])[0][0][0])
twice = tf.function(lambda x: tf.stack([noise(x), noise(x)]), jit_compile=True)
print(*twice(tf.zeros([2, 3])).numpy(), *twice(tf.zeros([2, 3])).numpy())
"""


@pytest.mark.slow
@needs_tf2
def test_under_xla_no_call_and_no_process_repeats_the_noise():
    results = [python("-c", COMPILED) for _ in "ab"]
    assert len({word for each in results for word in each.stdout.split()}) == 8, results[0].stderr


@pytest.mark.slow
@pytest.mark.eager
@needs_tf2
def test_a_compiled_step_is_not_saved_with_a_key(tmp_path):
    module, optimizer = tf.Module(), private(tensorflow.keras.optimizers.SGD(), noise_multiplier=1)
    module.w = tf.Variable(1.0)
    module.noise = tf.function(
        lambda x: optimizer.compute_gradients(x * module.w, [module.w])[0][0],
        input_signature=[tf.TensorSpec([2])],
        jit_compile=True,
    )
    module.noise(tf.ones([2]))
    with pytest.raises(tso.UnsupportedGraphError, match="cannot be saved"):
        tensorflow.saved_model.save(module, str(tmp_path))
