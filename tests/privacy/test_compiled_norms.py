"""The kernel's Gram products, on each instruction set that this CPU has."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import tfsafeops as tso
from tests.support import instruction_sets, needs_kernel, needs_tf2
from tfsafeops._forms import grams

pytestmark = [pytest.mark.eager, needs_tf2, needs_kernel]
ANY_FACTOR = tf.TensorSpec([None] * 3)


def op_types(function):
    return {op.type for op in function.graph.get_operations()}


def test_the_norms_are_those_of_the_formed_gradients():
    @tf.function(input_signature=[ANY_FACTOR] * 2, autograph=False)
    def norms(left, right):
        with grams.compiled_grams():
            return grams.gram_norms([(left, right)])

    assert grams._OP in op_types(norms.get_concrete_function())
    random = np.random.RandomState(0)
    shapes = [(0, 2, 3, 3), (2, 0, 3, 3), (2, 3, 0, 3), (9, 70, 130, 90)]
    shapes += random.randint(1, [4, 14, 70, 70], (20, 4)).tolist()
    for _ in instruction_sets():
        for examples, terms, *widths in shapes:
            left, right = (np.float32(random.randn(examples, terms, each)) for each in widths)
            squared, magnitude = norms(left, right)
            formed = np.float64(left).transpose(0, 2, 1) @ right
            np.testing.assert_allclose(squared, np.sum(formed**2, (1, 2)), rtol=1e-4)
            alone = np.sum(np.sum(left**2, 2) * np.sum(right**2, 2), 1)
            np.testing.assert_allclose(magnitude, alone, rtol=1e-4, atol=1e-18)
        spoilt = np.ones([2, 5, 20], np.float32)
        spoilt[0, 4, 19] = np.nan
        np.testing.assert_array_equal(norms(spoilt, spoilt).squared, [np.nan, 25 * 400])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[2, 4, 3\], where it needs"):
        norms(tf.ones([2, 5, 3]), tf.ones([2, 4, 3]))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_error_does_not_grow_with_the_width(is_compiled):
    """Equal entries are rounded all the same way, and the two terms nearly cancel."""
    width, right = 10**6, np.ones([1, 2, 1], np.float32)
    for _ in instruction_sets():
        for entries in (0.1, 0.1), (0.36, -0.29):
            left = np.float32(entries)[None, :, None].repeat(width, 2)
            with grams.compiled_grams() if is_compiled else contextlib.ExitStack():
                norms = tf.function(lambda *pair: grams.gram_norms([pair]), autograph=False)
                found = norms(left, right).squared
            np.testing.assert_allclose(found, [sum(entries) ** 2 * width], rtol=5e-4)


def test_only_the_trainers_own_function_holds_the_op(monkeypatch):
    made, create = [], grams.native.create
    monkeypatch.setattr(grams.native, "create", lambda *a: made.append(a[0]) or create(*a))
    x, kernel = np.float32(np.random.RandomState(0).randn(4, 3, 40)), tf.Variable(tf.eye(40))

    def losses(x):
        return tf.reduce_sum(tf.sin(x @ kernel), [1, 2])

    (expected,) = tso.clipped_gradient_sum(losses, kernel, 2.0, args=(x,))
    assert made == []
    options = {"clip_norm": 2.0, "batch_size": 4, "epochs": 1, "delta": 1e-5, "var_list": [kernel]}
    optimizer = tf.keras.optimizers.SGD(1.0)
    list(tso.PrivateTrainer(losses, optimizer, (x,), noise_multiplier=0.0, **options).run())
    assert grams._OP in made
    np.testing.assert_allclose(np.eye(40) - kernel, expected / 4, atol=1e-6)
