"""Starts the command line in a process of its own, as a user's shell would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
CAPTURED = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}


def environment(*import_path, **variables):
    """The environment without the TensorFlow settings that the test run has made."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    return {**plain, "PYTHONPATH": os.pathsep.join(map(str, import_path or [ROOT])), **variables}


def python(*arguments, cwd=None, env=None):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=env or environment(),
        **CAPTURED,
        timeout=300,
    )


def tfsafeops(*arguments, **options):
    return python("-m", "tfsafeops", *arguments, **options)
