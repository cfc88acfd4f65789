import pytest
import tensorflow.compat.v1 as tf

from tests.ops.rule_cases import CASES
from tests.per_example.checker import Data, check, per_example, quick_only
from tests.support import TF1
from tfsafeops._forms import chunks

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


@pytest.mark.parametrize("name", quick_only(SAMPLE, CASES))
@pytest.mark.quick_cases(3)
def test_one_pass_equals_the_definition(name):
    data = Data()
    check(per_example(CASES[name](data)), data, reductions=name in REDUCED)


@pytest.mark.slow
@pytest.mark.parametrize("name, batch", [*((name, 0) for name in SAMPLE), ("weight_decay", 1)])
def test_a_batch_of_none_or_one(name, batch):
    data = Data(batch)
    check(per_example(CASES[name](data)), data)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLE)
def test_a_static_batch_in_chunks(name, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 100)
    data = Data(batch=4, static=True)
    check(per_example(CASES[name](data)), data)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wide_sequence", "conv2d", "tied_embedding", "normalised"])
@pytest.mark.parametrize("dtype", [tf.float16, tf.float32], ids=lambda dtype: dtype.name)
def test_narrower_floats(name, dtype):
    data = Data(dtype=dtype)
    check(per_example(CASES[name](data)), data, optimised=True)


@pytest.mark.slow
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
