"""Graphs that version 0.2.0 exported run their gradients, and can be differentiated again."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.layers.reference import assert_all_close, quick_session
from tests.support import needs_kernel

GOLDEN = Path(__file__).with_name("golden")
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "way",
    [
        pytest.param("compiled", marks=needs_kernel),
        pytest.param("portable", marks=slow),
        pytest.param("gpu", marks=slow),
    ],
)
def test_old_and_new_gradients_are_those_of_then(way):
    exported = gzip.decompress((GOLDEN / f"{way}.meta.gz").read_bytes())
    tf.train.import_meta_graph(tf.MetaGraphDef.FromString(exported))
    loss, sources, stored = map(tf.get_collection, ("loss", "sources", "gradients"))
    anew = tf.gradients(loss, sources)
    with np.load(GOLDEN / f"{way}.npz") as arrays, quick_session() as opened:
        expected = [arrays[f"arr_{index}"] for index in range(len(sources))]
        assert_all_close(opened.run([stored, anew]), [expected, expected])
