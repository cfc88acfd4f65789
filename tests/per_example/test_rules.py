import contextlib

import pytest
import tensorflow.compat.v1 as tf

from tests.per_example.checker import Data, check, per_example
from tests.per_example.rule_cases import CASES
from tests.support import TF1
from tfsafeops._per_example.arguments import checked_targets
from tfsafeops._per_example.forms import chunks
from tfsafeops._per_example.plan import Plan
from tfsafeops._per_example.proof.arithmetic import ELEMENTWISE
from tfsafeops._per_example.proof.layout import Layout
from tfsafeops._per_example.rules import meetings, parameters

# One of each form, and each way to move one.
SAMPLE = [
    "wide_dense",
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
# The reductions see only the form, so they are checked on the cases whose forms differ.
REDUCED = {
    *SAMPLE,
    *("wide_sequence", "unknown_length", "transposed_kernel", "tensordot", "gather_columns"),
    *("conv2d", "conv2d_wide", "atrous", "conv3d", "transposed_convolution", "cast"),
    *("permuted", "sliced", "gates_from_one_kernel", "overlapping_slices", "used_both_ways"),
    *("tied_to_part_of_an_embedding", "embedding_with_a_zero_row", "images_of_unknown_size"),
}


@pytest.mark.parametrize("name", CASES)
def test_one_pass_equals_the_definition(name):
    data = Data()
    check(per_example(CASES[name](data)), data, reductions=name in REDUCED)


@pytest.mark.parametrize("name, batch", [*((name, 0) for name in SAMPLE), ("weight_decay", 1)])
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


def test_every_rule_has_a_case():
    """So does each kind of op that shares a rule, unless it is elementwise."""
    used = {meetings: set(), parameters: set()}
    for build in CASES.values():
        with tf.Graph().as_default():
            ys = build(Data())
            paths = Plan(ys, checked_targets(ys, tf.trainable_variables()), "one_pass").paths
        for node, state in paths.states.items():
            if paths.shared_operands(node):
                used[meetings if isinstance(state, Layout) else parameters].add(node.kind)

    for module, kinds in used.items():
        wanted = {kind for kind, rule in module.RULES.items() if rule is not module.RULES["Add"]}
        wanted -= {"Einsum"} if TF1 else set()  # TensorFlow 1 makes matmuls of it
        assert (wanted | {"Add"}) - kinds == set()


@pytest.mark.skipif(not TF1, reason="only TensorFlow 1's XLA_CPU device has these CPU kernels")
def test_dilated_channels_first_on_a_device_that_lacks_other_kernels():
    data = Data(static=True, dtype=tf.float32)
    x, options = data.floats(2, 5, 4), {"padding": "SAME", "data_format": "NCHW"}
    filters = data.weight(3, 2, 2, 3), data.weight(2, 2, 3, 2), data.weight(2, 2, 2, 6)
    with tf.device("/device:XLA_CPU:0"):
        x = tf.nn.conv2d(x, filters[0], 1, dilations=[1, 1, 2, 1], **options)
        x = tf.nn.depthwise_conv2d_native(x, filters[1], [1] * 4, **options)
        x = tf.nn.conv2d_transpose(x, filters[2], [3, 2, 10, 8], [1, 1, 2, 2], **options)
        ys = per_example(x)
    check(ys, data)


def _gradient_of(kind):
    """Return the raw op as a function of its float inputs, if it is one that has a gradient."""
    op = getattr(tf.raw_ops, kind, None)
    for names in (["x"], ["features"], ["x", "y"]):
        with tf.Graph().as_default(), contextlib.suppress(TypeError, ValueError, LookupError):
            value = tf.constant(0.5, tf.float64)
            if tf.gradients(op(**dict.fromkeys(names, value)), value)[0] is not None:
                return len(names), lambda *inputs, names=names: op(**dict(zip(names, inputs)))
    return 0, None


@pytest.mark.parametrize("arity", [1, 2])
def test_every_elementwise_op_on_either_side_of_a_scalar_a_weight_and_the_examples(arity):
    data, terms = Data(batch=2), []
    x = tf.sigmoid(data.floats(3))
    # Acosh is not defined here, and TensorFlow 1's gradient of Atan2 cannot broadcast.
    for count, op in map(_gradient_of, sorted(ELEMENTWISE - {"Acosh", "Atan2"})):
        if count == arity:
            w = tf.Variable(data.random.uniform(0.2, 0.8, [2, 3]))
            first, second = tf.unstack(w)
            if arity == 1:
                terms.append(op(first) * x)
            else:
                half = tf.constant(0.5, tf.float64)
                terms += [
                    (op(first, half) + 2 * op(half, second)) * x,
                    op(first, x) * op(x, second),
                ]
    assert len(terms) > 20
    check(per_example(tf.stack(terms, 1)), data, reductions=False)
