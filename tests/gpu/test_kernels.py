"""Checks the ops that really ran against the kernels that a CUDA build has for a GPU."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.framework import kernels

from tests.gpu import hot_paths
from tests.support import TF1
from tfsafeops._tf.registry import op_definition

pytestmark = pytest.mark.skipif(
    not (TF1 and tf.test.is_built_with_cuda()),
    reason="needs the kernel registry of tensorflow-gpu 1.15.5: make test-gpu-kernels",
)

# Their bodies would run unseen.
CALLS = {
    "PartitionedCall",
    "StatefulPartitionedCall",
    "If",
    "StatelessIf",
    "While",
    "StatelessWhile",
}


def gpu_kernel(node):
    def allows(constraint):
        value = node.attr[constraint.name]
        if constraint.allowed_values.list.s:
            return value.s in constraint.allowed_values.list.s
        return set(value.list.type or [value.type]) <= set(constraint.allowed_values.list.type)

    registered = kernels.get_registered_kernels_for_op(node.op).kernel
    fitting = {
        kernel.device_type: kernel
        for kernel in registered
        if not kernel.label and all(map(allows, kernel.constraint))
    }
    return fitting.get("GPU", fitting.get("DEFAULT"))  # the latter serves every kind of device


def arguments(node, definitions):
    """The name of the op's argument for each of the node's inputs or outputs."""
    for argument in definitions:
        count = node.attr[argument.number_attr].i if argument.number_attr else 1
        if argument.type_list_attr:
            count = len(node.attr[argument.type_list_attr].list.type)
        yield from [argument.name] * count


def in_host_memory(node, kernel):
    signature = op_definition(node.op)
    outputs = [
        (name, f"{node.name}:{slot}")
        for slot, name in enumerate(arguments(node, signature.output_arg))
    ]
    inputs = zip(arguments(node, signature.input_arg), node.input)
    return [tensor for name, tensor in [*inputs, *outputs] if name in kernel.host_memory_arg]


def is_message(node):
    """A failed assertion's text, which is a string and so stays on the host."""
    return tf.string.as_datatype_enum in (node.attr["dtype"].type, node.attr["T"].type)


def obstacles(run):
    for node in (node for partition in run.partitions for node in partition.node):
        if node.op.startswith("_") or is_message(node):
            continue
        kernel = gpu_kernel(node)
        if node.op in CALLS or kernel is None:
            yield f"{node.op} {node.name} has no GPU kernel"
            continue
        for tensor in in_host_memory(node, kernel):
            # One index for each token is allowed: `Unique` and int32 arithmetic are host work.
            if hot_paths.is_large(run, tensor, limit=hot_paths.BATCH * hot_paths.STEPS):
                yield f"{node.op} holds {tensor} in host memory"


@pytest.mark.parametrize("name", hot_paths.HOT_PATHS)
def test_every_op_runs_on_a_gpu_with_its_large_tensors_there(name):
    assert list(obstacles(hot_paths.observed(name))) == []


@pytest.mark.parametrize(
    "operation, dtype, obstacle",
    [
        (tf.square, np.int32, "host memory"),
        (lambda x: tf.segment_max(x, np.arange(13)), np.float32, "no GPU kernel"),
    ],
)
def test_the_check_notices_an_obstacle(operation, dtype, obstacle):
    run = hot_paths.observe(lambda stage: [operation(stage.hold(np.ones([13, 8], dtype)))])
    assert obstacle in " ".join(obstacles(run))
