"""Talks to the worker: a line of JSON for each request, and one for each answer."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.comparison import Candidate, Failure, Row
from benchmarks.sizes import Size


class Frameworks:
    def __init__(self, python: str, on_gpu: bool, kind: str = "peers") -> None:
        """`kind` is "peers" for PyTorch and JAX, "keras" or "architectures"."""
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.peers.worker", "gpu" if on_gpu else "cpu", kind],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
            encoding="utf-8",
        )
        self.versions = self._answer()

    def ask(self, *request: Any) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        line = self._process.stdout.readline()
        answer = json.loads(line) if line else {"failure": "the peers' process has ended"}
        if "failure" in answer:
            raise Failure(answer["failure"])
        return answer["result"]

    def candidate(self, name: str, case: str, size: Size) -> Candidate:
        return _Remote(self, name, self.ask("build", name, case, size))

    def is_running(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


class _Remote(Candidate):
    def __init__(self, frameworks: Frameworks, name: str, build_seconds: float) -> None:
        self._frameworks, self._name, self._build_seconds = frameworks, name, build_seconds

    def first_run(self) -> Row:
        first = self._frameworks.ask("first_run", self._name)
        return {**first, "build_seconds": self._build_seconds}

    def run(self) -> float:
        return self._frameworks.ask("run", self._name)

    def close(self) -> None:
        if self._frameworks.is_running():
            self._frameworks.ask("close", self._name)
