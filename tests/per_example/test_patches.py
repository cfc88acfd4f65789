"""Convolutions as products of patches, against TensorFlow's own ops."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.per_example.checker import Data, check, per_example
from tests.support import run
from tfsafeops._forms.patches import FilterWindow, added_into_images, patches_of


def test_random_windows():
    random, pairs = np.random.RandomState(0), []
    for channels in [1, 2, 3, 16] * 6:
        sizes, strides, rates = (random.randint(1, end, 2) for end in (5, 4, 3))
        plane = ((sizes - 1) * rates + random.randint(1, 6, 2)).tolist()
        settings = [[1, *each.tolist(), 1] for each in (sizes, strides, rates)]
        padding = str(random.choice(["SAME", "VALID"]))
        window = FilterWindow((*sizes.tolist(), channels, 1), *settings[1:], padding, 1)
        images = tf.constant(random.randn(2, *plane, channels))
        stock = tf.extract_image_patches(images, *settings, padding)
        pairs.append((patches_of(images, window), stock))
        # The two are adjoint.
        other = tf.constant(random.randn(*stock.shape))
        added = added_into_images(tf.reshape(other, [2, -1, channels]), plane, window)
        pairs.append((tf.reduce_sum(added * images), tf.reduce_sum(other * stock)))
    for found, expected in run(pairs):
        np.testing.assert_allclose(found, expected, rtol=1e-9)


@pytest.mark.parametrize("size, stride, padding", [(3, 1, "SAME"), (1, 1, "VALID"), (2, 2, "SAME")])
def test_a_large_filter_on_few_positions(size, stride, padding):
    data = Data()
    images = tf.sin(data.floats(2, 3, 16) * data.weight(16))
    found = tf.nn.conv2d(images, 0.1 * data.weight(size, size, 16, 24), stride, padding)
    check(per_example(tf.sin(found)), data, reductions=False)


@pytest.mark.parametrize("size, stride, multiplier", [(3, 1, 1), (5, 2, 2)])
def test_a_depthwise_filter_that_is_larger_than_the_image(size, stride, multiplier):
    data = Data()
    images, filters = data.floats(2, 3, 3), data.weight(size, size, 3, multiplier)
    found = tf.nn.depthwise_conv2d_native(images, filters, [1, stride, stride, 1], "SAME")
    check(per_example(tf.sin(found)), data, reductions=False)
