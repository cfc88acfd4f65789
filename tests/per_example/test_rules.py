import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, check, per_example
from tests.per_example.rule_cases import CASES
from tests.support import TF1
from tfsafeops.per_example._forms import chunks
from tfsafeops.per_example._rules import meetings, parameters

# One of each form, and each way to move one.
SAMPLE = [
    "wide_dense",
    "long_and_wide",
    "unknown_long_length",
    "matrix_for_each_head",
    "conv2d_wide_same",
    "depthwise",
    "tied_embedding",
    "weight_decay",
    "position_table",
    "softmax",
    "flattened_time_major",
    "last_step_by_flat_index",
]


@pytest.mark.parametrize("name", CASES)
def test_one_pass_equals_the_definition(name):
    data = Data()
    check(per_example(CASES[name](data)), data)


@pytest.mark.parametrize("name", SAMPLE)
@pytest.mark.parametrize("batch", [0, 1])
def test_a_batch_of_none_or_one(name, batch):
    data = Data(batch)
    check(per_example(CASES[name](data)), data)


@pytest.mark.parametrize("name", SAMPLE)
def test_a_static_batch_in_chunks(name, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 100)
    data = Data(batch=4, static=True)
    check(per_example(CASES[name](data)), data)


@pytest.mark.parametrize("name", ["wide_sequence", "conv2d", "tied_embedding", "normalised"])
@pytest.mark.parametrize("dtype", [tf.float16, tf.float32], ids=lambda dtype: dtype.name)
def test_narrower_floats(name, dtype):
    data = Data(dtype=dtype)
    check(per_example(CASES[name](data)), data, optimised=True)


def test_every_rule_has_a_case(monkeypatch):
    """Each rule is used, and so is each kind of op that shares a rule, unless it is elementwise."""
    used = set()
    for module in (meetings, parameters):
        for kind, rule in module.RULES.items():

            def spy(*arguments, key=(module, kind), rule=rule):
                used.add(key)
                return rule(*arguments)

            monkeypatch.setattr(module, "RULES", {**module.RULES, kind: spy})
    monkeypatch.setattr(meetings, "_fits", lambda node, index: True)
    for build in CASES.values():
        with tf.Graph().as_default():
            tso.per_example_gradients(build(Data()), tf.trainable_variables(), method="one_pass")
    monkeypatch.undo()

    for module in (meetings, parameters):
        elementwise = module.RULES["Add"]
        wanted = {kind for kind, rule in module.RULES.items() if rule is not elementwise}
        wanted -= {"Einsum"} if TF1 else set()  # TensorFlow 1 makes matmuls of it
        assert not (wanted | {"Add"}) - {kind for owner, kind in used if owner is module}
