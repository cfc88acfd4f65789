import contextlib
import gc
import importlib.util
import os
import random
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
if importlib.util.find_spec("tf_keras"):
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")

import hypothesis
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.util import deprecation

tf.logging.set_verbosity(tf.logging.ERROR)
# Graphs are many small objects, which the collector would otherwise scan again and again.
if sys.version_info >= (3, 7):
    gc.freeze()
gc.set_threshold(50_000)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "eager: runs outside the default graph")
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by `make test-all`")
    config.addinivalue_line("markers", "regression: stock fails, tso passes")


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Dead graphs would pile up, and slow the collector and a private call's search for models."""
    yield
    gc.collect()
    if sys.version_info >= (3, 7):
        gc.freeze()


@pytest.fixture(autouse=True)
def skip_deprecation_checks(request):
    """They take an eighth of the time to build a graph. Tests that read the log keep them."""
    with contextlib.ExitStack() if "caplog" in request.fixturenames else deprecation.silence():
        yield


@pytest.fixture(autouse=True)
def graph(request):
    """A fresh, seeded default graph."""
    random.seed(0)  # Keras draws its own seeds from these two
    np.random.seed(0)
    if request.node.get_closest_marker("eager"):
        yield None
        return
    with tf.Graph().as_default() as fresh:
        tf.set_random_seed(0)
        yield fresh
