"""The kernel's loops alone, under the compiler's sanitizers."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cli.launch import CAPTURED, ROOT
from tests.support import TF1

KERNEL = ROOT / "tfsafeops" / "_kernel"
COMPILER = os.environ.get("CXX", "g++")


@pytest.mark.slow
@pytest.mark.skipif(not TF1, reason="it reads no TensorFlow, so once is enough")
@pytest.mark.skipif(not shutil.which(COMPILER), reason="needs a C++ compiler")
def test_all_widths_of_vectors_agree_and_stay_within_their_arrays(tmp_path):
    sources = [KERNEL / f"{name}.cc" for name in ("baseline", "avx2", "avx512", "self_check")]
    sources.append(Path(__file__).with_name("kernel_check.cc"))
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    options = ["-std=c++14", "-Og", "-pthread", "-fno-strict-aliasing", "-Wno-psabi", *sanitizers]
    program = tmp_path / "check"
    for command in ([COMPILER, *options, "-I", KERNEL, *sources, "-o", program], [program]):
        result = subprocess.run(list(map(str, command)), **CAPTURED)
        assert result.returncode == 0, result.stdout + result.stderr
    verdicts = result.stdout.splitlines()
    assert verdicts.count("like AVX-512 agrees") == 2
    assert [each for each in verdicts if "disagrees" in each] == ["wrong disagrees"] * 2
