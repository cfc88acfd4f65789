"""Builds and times the candidates that the client asks for."""

import contextlib
import ctypes
import gc
import json
import os
import re
import sys
import time
import warnings
from pathlib import Path
from typing import Any, Callable, Dict, Optional, Tuple

import numpy as np

from benchmarks import problems, sizes
from benchmarks.comparison import Row, describe
from benchmarks.startup import start_tensorflow


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _reset_peak() -> Optional[int]:
    """Hand free memory back, restart the process's peak, and return it. Only Linux can."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return _resident_bytes("VmRSS")
    return None


def _wait_until_idle() -> None:
    """PyTorch's threads spin after their work, and would take a core from the next candidate."""
    for _ in range(50):
        start = time.process_time()
        time.sleep(0.005)  # longer than the tick at which other threads' time is counted
        if time.process_time() - start < 0.001:
            return


class Worker:
    """A peer has `run`, which waits for its result, and `values`, which samples that result.

    A real architecture has `first_seconds` in place of `values`, and its `run` times itself. Its
    peak memory includes all that it holds between runs, such as its weights.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._makers: Dict[str, Callable[..., Any]] = {}
        self._peers: Dict[str, Any] = {}
        self._held_bytes: Dict[str, int] = {}

    def start_keras(self) -> Dict[str, str]:
        if self._device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        start_tensorflow(graphs=False)
        from benchmarks import fits

        self._makers = fits.PEERS
        return {}

    def start_architectures(self) -> Dict[str, str]:
        self.start_keras()
        from benchmarks import architectures

        architectures.warm_up()
        self._makers = architectures.PEERS
        return {}

    def start_peers(self) -> Dict[str, str]:
        os.environ["JAX_PLATFORMS"] = "cuda" if self._device == "gpu" else "cpu"
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        from benchmarks.peers import with_jax, with_torch

        self._makers = {**with_jax.PEERS, **with_torch.PEERS}
        return {**with_torch.VERSIONS, **with_jax.VERSIONS}

    def build(self, name: str, case: str, size: Dict[str, int]) -> float:
        if case in sizes.ARCHITECTURES["cpu"]:
            return self._build_architecture(name, case, size)
        problem = problems.PROBLEMS[case](**size)
        start = time.perf_counter()
        peer = self._peers[name] = self._makers[name](case, problem, self._device)
        seconds = time.perf_counter() - start
        peer.run()  # loads the kernels' code, which would count as memory
        return seconds

    def _build_architecture(self, name: str, case: str, size: Dict[str, int]) -> float:
        if name not in self._makers:  # only now, since `transformers` takes seconds to import
            from benchmarks.peers import torch_architectures

            self._makers.update(torch_architectures.PEERS)
        before = _reset_peak() or 0
        peer = self._peers[name] = self._makers[name](case, size, self._device)
        self._held_bytes[name] = max((_reset_peak() or 0) - before, 0)
        return peer.first_seconds

    def first_run(self, name: str) -> Row:
        before = _reset_peak() if self._device == "cpu" else None
        seconds, result = self._timed(name)
        row: Row = {"seconds": seconds}
        if before is not None:
            row["peak_bytes"] = _resident_bytes("VmHWM") - before + self._held_bytes.get(name, 0)
        values = [] if name in self._held_bytes else self._peers[name].values(result)
        return {**row, "values": [np.asarray(each).tolist() for each in values]}

    def run(self, name: str) -> float:
        seconds, _ = self._timed(name)
        _wait_until_idle()
        return seconds

    def _timed(self, name: str) -> Tuple[float, Any]:
        start = time.perf_counter()
        result = self._peers[name].run()
        return result if name in self._held_bytes else time.perf_counter() - start, result

    def close(self, name: str) -> None:
        del self._peers[name]
        self._held_bytes.pop(name, None)


def main() -> None:
    warnings.simplefilter("ignore")
    answers, sys.stdout = sys.stdout, sys.stderr
    worker = Worker(sys.argv[1])

    def serve(method: str, *arguments: Any) -> None:
        try:
            answer = {"result": getattr(worker, method)(*arguments)}
        except Exception as error:  # peers raise almost anything
            answer = {"failure": describe(error)}
        print(json.dumps(answer), file=answers, flush=True)

    serve(f"start_{sys.argv[2]}")
    for line in sys.stdin:
        serve(*json.loads(line))


if __name__ == "__main__":
    main()
