"""The kernel's loops alone, under the compiler's sanitizers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.launch import CAPTURED, ROOT
from tests.support import TF1, needs_kernel
from tfsafeops._cli import doctor
from tfsafeops._cli.installation import Installation
from tfsafeops._kernel import library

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


@pytest.mark.skipif(not shutil.which(COMPILER), reason="needs a C++ compiler")
@pytest.mark.skipif(sys.platform != "linux", reason="libc++ is the right one on macOS")
@pytest.mark.parametrize(
    "exports, reason",
    [
        ("standard_library register op choose distrusted", "against libc++, but TensorFlow uses"),
        ("register choose", "for another version"),
    ],
)
def test_a_binary_that_does_not_fit_is_refused(exports, reason, tmp_path):
    source, binary = tmp_path / "native.cc", tmp_path / "native.so"
    function = 'extern "C" const char* tfsafeops_{}() {{ return "libc++"; }}\n'
    source.write_text("".join(map(function.format, exports.split())))
    subprocess.run([COMPILER, "-shared", "-fPIC", str(source), "-o", str(binary)], check=True)
    found = library.opened(str(binary))
    assert found.functions is None and not found.instruction_set
    installation = Installation(kernel_failure=found.failure, kernel_remedy=found.remedy)
    (note,) = doctor.diagnose(installation)
    assert reason in note.text and note.fix == found.remedy


@needs_kernel
def test_this_cpus_instruction_sets_pass_the_check_and_doctor_names_one_that_fails():
    assert library.load().distrusted == []
    (note,) = doctor.diagnose(Installation(kernel="AVX2", distrusted=["AVX-512"]))
    assert "AVX-512 code gave wrong results" in note.text and "uses AVX2" in note.text
