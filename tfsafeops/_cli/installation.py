"""Facts about the installed TensorFlow and the machine's cards, found without importing it here."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

from tfsafeops._kernel import library

if sys.version_info >= (3, 8):
    from importlib import metadata
else:
    import importlib_metadata as metadata

_PROBE = Path(__file__).parents[1] / "_tf" / "probe.py"
_PROBE_SECONDS = 180
_MISSED_LIBRARY = re.compile(r"Could not load dynamic library '([^']+)'")
_CARD_IN_LOG = re.compile(r"name: (.+?) (?:major:|computeCapability:) (\d+)(?: minor: |\.)(\d+)")
_OPTIONAL_LIBRARIES = ("libnvinfer", "libcupti")


class Card(NamedTuple):
    name: str
    capability: Tuple[int, ...]  # empty if the driver does not tell


class Installation(NamedTuple):
    packages: Sequence[Tuple[str, str]] = ()  # names and versions, in the order of the import path
    version: Optional[str] = None  # of the TensorFlow that was imported
    failure: Optional[str] = None  # how importing it, or listing its devices, ended
    cuda_build: bool = False
    cuda: Optional[str] = None
    missing_libraries: Sequence[str] = ()
    gpus: int = 0
    cards: Sequence[Card] = ()
    kernel: str = ""  # the instruction set that the compiled kernel uses
    kernel_failure: str = ""
    kernel_remedy: str = library.Library().remedy
    distrusted: Sequence[str] = ()  # instruction sets that failed the kernel's check

    def version_of(self, package: str) -> Optional[str]:
        return next((version for name, version in self.packages if name == package), None)


def numbers(version: Optional[str]) -> Tuple[int, ...]:
    """The first two numbers of a version; none for None."""
    return tuple(int(part) for part in re.findall(r"\d+", version or "")[:2])


def examine() -> Installation:
    facts, log = _probe()
    missed = [*_MISSED_LIBRARY.findall(log), *facts.pop("missing_libraries", [])]
    missed = [name for name in dict.fromkeys(missed) if not name.startswith(_OPTIONAL_LIBRARIES)]
    kernel = library.load()
    facts = {"kernel": kernel.instruction_set, "kernel_failure": kernel.failure, **facts}
    facts.update(kernel_remedy=kernel.remedy, distrusted=kernel.distrusted)
    return Installation(_packages(), missing_libraries=missed, cards=_cards(log), **facts)


def _packages() -> List[Tuple[str, str]]:
    found = ((each.metadata["Name"], each.version) for each in metadata.distributions())
    named = [(name.lower().replace("_", "-"), version) for name, version in found if name]
    return list(dict.fromkeys(named))


def _probe() -> Tuple[Dict[str, Any], str]:
    # Not as a script, which would put the probe's neighbours first on the import path.
    start = (
        f"import runpy; probe = runpy.run_path({str(_PROBE)!r}, run_name='__main__')\n"
        "from tfsafeops._tf import native\n"
        "probe['report'](kernel_failure=native.failure())"
    )
    verbose = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=1"}
    try:
        result = _capture([sys.executable, "-c", start], _PROBE_SECONDS, verbose)
    except subprocess.TimeoutExpired:
        return {"failure": f"no answer in {_PROBE_SECONDS} seconds"}, ""
    facts: Dict[str, Any] = {}
    for report in re.findall(r"^probe: (.*)", result.stdout, re.MULTILINE):
        facts.update(json.loads(report))
    if "gpus" not in facts:
        facts["failure"] = _ending(result.returncode, result.stderr)
    return facts, result.stderr


def _ending(status: int, log: str) -> str:
    if status < 0:
        return f"the process was killed by {signal.Signals(-status).name}"
    # The first is the cause: TensorFlow wraps it in errors that hold only general advice.
    raised = re.search(r"^[\w.]*(Error|Exception): .+", log, re.MULTILINE)
    return raised.group() if raised else f"the process exited with status {status}"


def _cards(log: str) -> List[Card]:
    # nvidia-smi knows compute capabilities only from driver 510 on.
    return (
        _ask_driver("name,compute_cap")
        or [Card(name, (int(major), int(minor))) for name, major, minor in _cards_in(log)]
        or _ask_driver("name")
    )


def _cards_in(log: str) -> List[Tuple[str, str, str]]:
    return list(dict.fromkeys(_CARD_IN_LOG.findall(log)))


def _ask_driver(fields: str) -> List[Card]:
    try:
        result = _capture(["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"], 30, {})
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = result.stdout.strip().splitlines() if result.returncode == 0 else []
    return [Card(name, numbers(rest)) for name, _, rest in (row.partition(",") for row in rows)]


def _capture(
    command: List[str], seconds: int, variables: Dict[str, str]
) -> "subprocess.CompletedProcess[str]":
    environment = {**os.environ, **variables}
    pipe = subprocess.PIPE
    return subprocess.run(
        command, stdout=pipe, stderr=pipe, errors="replace", timeout=seconds, env=environment
    )
