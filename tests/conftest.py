import collections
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


def pytest_addoption(parser):
    parser.addoption(
        "--share",
        default="0/1",
        metavar="K/N",
        help="run the Kth of N parts of each test's cases, and one case at least",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "quick_cases(n): all but n of the cases are slow")
    config.addinivalue_line("markers", "eager: runs outside the default graph")
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by `make test-all`")
    config.addinivalue_line("markers", "regression: stock fails, tso passes")


@pytest.hookimpl(hookwrapper=True)
def pytest_collection_modifyitems(config, items):
    """The marks are set before `-m` chooses by them, and the share is taken of what it leaves."""
    for cases in _by_test([each for each in items if not each.get_closest_marker("slow")]):
        mark = cases[0].get_closest_marker("quick_cases")
        count = mark.args[0] if mark else len(cases)
        for case in set(cases) - {cases[at * len(cases) // count] for at in range(count)}:
            case.add_marker("slow")
    yield
    turn, parts = map(int, config.getoption("share").split("/"))
    left_out = set()
    for cases in _by_test(items):
        # Shuffled, or a share would hold just one value of a parameter that has N of them.
        random.Random(0).shuffle(cases)
        left_out |= set(cases) - set(cases[turn % min(parts, len(cases)) :: parts])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [each for each in items if each not in left_out]


def _by_test(items):
    found = collections.defaultdict(list)
    for item in items:
        found[item.nodeid.partition("[")[0]].append(item)
    return found.values()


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
