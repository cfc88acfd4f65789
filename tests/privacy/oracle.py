"""DP-SGD's gradient for a linear model with half the squared error, in NumPy."""

import numpy as np
import pytest

from tests.support import TF1

# In a graph on TensorFlow 1, and eagerly on TensorFlow 2.
as_keras_runs = pytest.mark.usefixtures("graph") if TF1 else pytest.mark.eager

_RANDOM = np.random.RandomState(0)
X = _RANDOM.normal(size=[12, 3]).astype("float32")
Y = _RANDOM.normal(size=[12]).astype("float32")
W, B = np.float32([0.5, -1, 2]), np.float32(0.25)


def clipped_sums(clip_norm, x=X, y=Y, w=W, b=B):
    error = x @ w + b - y
    rows = [error[:, None] * x, error[:, None]]
    norms = [np.linalg.norm(each, axis=1, keepdims=True) for each in rows]
    if not isinstance(clip_norm, list):
        norms, clip_norm = [np.hypot(*norms)] * 2, [clip_norm] * 2
    sums = [(r * np.minimum(1, c / n)).sum(0) for r, n, c in zip(rows, norms, clip_norm)]
    return [sums[0], sums[1][0]]


def after_a_step(clip_norm, expected_size, x=X, y=Y, w=W, b=B):
    """With a learning rate of 1."""
    sums = clipped_sums(clip_norm, x, y, w, b)
    return [w - sums[0] / expected_size, b - sums[1] / expected_size]


def assert_close(found, expected, tolerance=1e-5):
    assert len(found) == len(expected)
    for one, other in zip(found, expected):
        np.testing.assert_allclose(np.ravel(one), np.ravel(other), atol=tolerance)


def assert_gaussian(values, deviation):
    from scipy import stats

    values = np.ravel(values)
    assert abs(values.std() / deviation - 1) < 4 / np.sqrt(values.size)
    assert stats.kstest(values / deviation, "norm").pvalue > 1e-8
