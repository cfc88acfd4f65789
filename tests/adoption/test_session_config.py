import pytest
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig

import tfsafeops as tso
from tests.backprop import loops
from tests.backprop.placements import data
from tests.hazards import assert_collides, temporaries_at_run_time
from tests.support import under_memory_pressure


def forward_sum():
    return [loops.repeat(lambda h: tf.sin(h) + tf.cos(h) + tf.tanh(h), data(4, 8))]


def stock_gradient():
    return tf.gradients(*loops.simple_loop())


@pytest.mark.parametrize("build", [forward_sum, stock_gradient])
def test_it_covers_loops_that_others_built(build):
    fetch = under_memory_pressure(build())
    assert_collides(fetch)
    config = tso.session_config(tf.ConfigProto(inter_op_parallelism_threads=8))
    assert not temporaries_at_run_time(fetch, config=config)


@pytest.mark.parametrize("setting", RewriterConfig.MemOptType.keys())
def test_no_memory_setting_survives_that_makes_temporaries(setting):
    base = tf.ConfigProto()
    base.graph_options.rewrite_options.memory_optimization = getattr(RewriterConfig, setting)
    fetch = under_memory_pressure(forward_sum())
    assert not temporaries_at_run_time(fetch, config=tso.session_config(base))


@pytest.mark.parametrize(
    "given, kept",
    [
        ("DEFAULT_MEM_OPT", "SWAPPING_HEURISTICS"),
        ("HEURISTICS", "RECOMPUTATION_HEURISTICS"),
        ("MANUAL", "MANUAL"),
        ("NO_MEM_OPT", "NO_MEM_OPT"),
    ],
)
def test_the_harmless_passes_stay_on(given, kept):
    base = tf.ConfigProto()
    base.graph_options.rewrite_options.memory_optimization = getattr(RewriterConfig, given)
    rewrites = tso.session_config(base).graph_options.rewrite_options
    assert rewrites.memory_optimization == getattr(RewriterConfig, kept)


def test_the_rest_of_the_config_is_kept_and_the_original_is_unchanged():
    base = tf.ConfigProto(allow_soft_placement=True, device_count={"CPU": 3})
    base.graph_options.rewrite_options.constant_folding = RewriterConfig.OFF
    before = base.SerializeToString()
    config = tso.session_config(base)
    assert base.SerializeToString() == before
    config.graph_options.rewrite_options.ClearField("memory_optimization")
    assert config == base


def test_only_a_config_is_accepted():
    with pytest.raises(tso.InvalidArgumentError, match="base is a dict"):
        tso.session_config({"allow_soft_placement": True})
