"""Candidates that are TensorFlow graphs, and what a traced run tells about them."""

import gc
import itertools
import re
import time
from typing import Any, Callable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import config_pb2

from benchmarks import problems
from benchmarks.comparison import Candidate, Failure, Row
from benchmarks.models import Stage
from benchmarks.startup import compiles_with_xla

DEVICES = {"cpu": "/device:CPU:0", "gpu": "/device:GPU:0", "second-cpu": "/device:CPU:1"}
# Shapes and counters are smaller, and belong on the host.
LARGE_ELEMENTS = 64
# These launch no kernel.
_BOOKKEEPING = {
    *("Const", "Identity", "IdentityN", "NoOp", "Reshape", "Shape", "ShapeN", "VariableV2"),
    *("Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch", "ControlTrigger"),
}

Build = Callable[[Stage], Sequence[tf.Tensor]]


class Setting(NamedTuple):
    device: str = "cpu"
    sizes: str = "cpu"
    seconds: float = 1.5
    models: Sequence[str] = ()
    frameworks: Any = None  # the process that runs PyTorch and JAX, if there is one


def config_for(device: str) -> tf.ConfigProto:
    counts = {"cpu": {"GPU": 0}, "gpu": {}, "second-cpu": {"CPU": 2, "GPU": 0}}[device]
    # Error messages are strings, which no GPU holds. `stays` catches anything that matters.
    config = tf.ConfigProto(device_count=counts, allow_soft_placement=device == "gpu")
    config.gpu_options.allow_growth = True
    return config


def dense(gradients: Sequence[Any]) -> List[tf.Tensor]:
    return [tf.convert_to_tensor(gradient) for gradient in gradients]


def _under_xla(build: Build, stage: Stage) -> Sequence[tf.Tensor]:
    return tf.function(lambda: list(build(stage)), jit_compile=True, autograph=False)()


class GraphCandidate(Candidate):
    """A graph with a session of its own. With `stays`, it fails if work leaves the device."""

    def __init__(
        self, build: Build, device: str, config: Optional[tf.ConfigProto] = None, stays: bool = True
    ) -> None:
        self._device, self._stays = DEVICES[device], stays
        stage = Stage()
        with tf.Graph().as_default() as graph, tf.device(self._device):
            start = time.perf_counter()
            outputs = _under_xla(build, stage) if compiles_with_xla() else build(stage)
            self._build_seconds = time.perf_counter() - start
            self._fetches = [_sampled(output).name for output in outputs]
        self._session = tf.Session(graph=graph, config=config or config_for(device))
        stage.load(self._session)
        self._call: Optional[Callable[[], Any]] = None

    def _prepare(self, **run_options: Any) -> Any:
        """Optimise the graph now. `Session.run` would do that inside the first timed run."""
        options = config_pb2.CallableOptions(
            fetch=self._fetches, run_options=tf.RunOptions(**run_options)
        )
        return self._session._make_callable_from_options(options)

    def traced_run(self) -> Tuple[Row, tf.RunMetadata]:
        start = time.perf_counter()
        call = self._prepare(trace_level=tf.RunOptions.SOFTWARE_TRACE, output_partition_graphs=True)
        prepared, trace = time.perf_counter(), tf.RunMetadata()
        values = call(run_metadata=trace)
        seconds = time.perf_counter() - prepared
        build_seconds = self._build_seconds + prepared - start
        return {"seconds": seconds, "values": values, "build_seconds": build_seconds}, trace

    def first_run(self) -> Row:
        row, trace = self.traced_run()
        if compiles_with_xla():  # that run compiled it, and its trace shows a single op
            row["build_seconds"] += row["seconds"]
            return {**row, "seconds": min(self.run(), self.run())}
        for device, node in executed(trace) if self._stays else ():
            if not device.endswith(self._device) and max(output_sizes(node)) > LARGE_ELEMENTS:
                raise Failure(f"runs {node.node_name} on {device}")
        kernels = sum(op_type(node) not in _BOOKKEEPING for _, node in executed(trace))
        return {**row, "peak_bytes": peak_bytes(trace), "kernels": kernels}

    def run(self) -> float:
        self._call = self._call or self._prepare()
        start = time.perf_counter()
        self._call()
        return time.perf_counter() - start

    def close(self) -> None:
        self._call = None
        self._session.close()


class BuildCandidate(Candidate):
    """Times the Python that adds `backward` to a fresh graph of `forward`."""

    def __init__(self, forward: Callable[[Stage], Any], backward: Callable[..., Any]) -> None:
        self._forward, self._backward = forward, backward

    def run(self) -> float:
        with tf.Graph().as_default():
            arguments = self._forward(Stage())
            gc.collect()
            start = time.perf_counter()
            self._backward(*arguments)
            return time.perf_counter() - start


def _sampled(output: tf.Tensor) -> tf.Tensor:
    """A few of the values. Fetching them waits for the device, and Grappler can prune nothing."""
    flat = tf.reshape(output, [-1])
    return tf.gather(flat, problems.SAMPLED % tf.size(flat, out_type=tf.int64), name="fetched")


def executed(trace: tf.RunMetadata) -> Iterator[Tuple[str, Any]]:
    for device in trace.step_stats.dev_stats:
        for node in device.node_stats:
            if op_type(node) and not op_type(node).startswith("_"):
                yield device.device, node


def op_type(node: Any) -> str:
    found = re.search(r" = (\w+)\(", node.timeline_label)
    return found[1] if found else ""


def output_sizes(node: Any) -> List[int]:
    shapes = (output.tensor_description.shape for output in node.output)
    return [int(np.prod([axis.size for axis in shape.dim])) for shape in shapes] or [0]


def peak_bytes(trace: tf.RunMetadata) -> int:
    """The most that the run held at one time. The weights and inputs were there before it."""
    changes = sorted(
        (record.alloc_micros, record.alloc_bytes)
        for device in trace.step_stats.dev_stats
        for node in device.node_stats
        for memory in node.memory
        for record in memory.allocation_records
    )
    return max(itertools.accumulate(size for _, size in changes), default=0)
