"""Ops that cannot run on the device that they ask for."""

import functools
import re
from typing import Any, Iterator, List, NamedTuple, Optional, Tuple

from tfsafeops._tf import autodiff, devices, registry, tf
from tfsafeops._tf.nodes import InlinedOp

FIX = (
    'Build the op under tf.device("/cpu:0"), cast its inputs to a supported dtype, or set '
    "allow_soft_placement=True. For a backward op, tso.gradients picks a device that has a kernel. "
    "For a cuDNN op, build an ordinary cell or layer, and load it with tso.restore_checkpoint."
)

_GPU_ONLY = ("Cudnn", "Nccl")  # a build without CUDA has these ops, but lists no kernel for them
_DEVICE_TYPE = re.compile(r"device:([A-Za-z_]+)|(?<![^/])(cpu|gpu):", re.IGNORECASE)


class _KernelKey(NamedTuple):
    """The part of an op that decides its kernel."""

    type: str
    dtypes: Tuple[Tuple[str, int], ...]

    def get_attr(self, name: str) -> Any:
        return [dtype for attribute, dtype in self.dtypes if attribute == name]


def find(nodes: List[InlinedOp]) -> Iterator[Tuple[InlinedOp, str]]:
    problem = functools.lru_cache(maxsize=None)(_problem)
    for node in nodes:
        if node.definition.op:
            attributes = node.definition.attr
            dtypes = [(name, attributes[name].type) for name in attributes]
            signature = _KernelKey(node.op, tuple(sorted(each for each in dtypes if each[1])))
            message = problem(signature, node.definition.device)
            if message:
                yield node, message


def _problem(op: Any, device: str) -> Optional[str]:
    match = _DEVICE_TYPE.search(device)
    wanted = match and (match.group(1) or match.group(2)).upper()
    untyped: Any = _KernelKey(op.type, ())
    is_known = any(autodiff.has_kernel(untyped, kind) for kind in ("CPU", "GPU"))
    if not (is_known or op.type.startswith(_GPU_ONLY)):
        return None  # a function, an op that is rewritten, or one from a library that is not loaded
    if wanted == "GPU" and op.type.startswith("Cudnn") and not devices.has_gpu():
        return (
            f"This {op.type} is pinned to {device}, and TensorFlow finds no GPU on this machine. "
            "It has no kernel for a CPU, so a session fails even with allow_soft_placement=True."
        )
    if not wanted:
        on_a_cpu = autodiff.has_kernel(op, "CPU")
        runs = on_a_cpu or (autodiff.has_kernel(op, "GPU") and devices.has_gpu())
    elif registry.lists_kernels(wanted):
        runs = autodiff.has_kernel(op, wanted)
    else:
        runs = not registry.needs_the_host(op.type)
    if runs:
        return None
    dtypes = ", ".join(f"{name}={tf.as_dtype(dtype).name}" for name, dtype in op.dtypes)
    described = f"{op.type}({dtypes})" if dtypes else op.type
    return (
        f"TensorFlow {tf.__version__} has no kernel for {described} on "
        f"{device if wanted else 'any device here'}, so a session fails with 'Cannot assign a "
        "device' or 'No OpKernel was registered'."
    )
