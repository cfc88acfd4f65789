import os

import pytest
import tensorflow.compat.v1 as tf

from tests.cli.launch import ROOT, environment, tfsafeops
from tfsafeops._cli import installation
from tfsafeops._cli.doctor import diagnose
from tfsafeops._cli.installation import Card, Installation
from tfsafeops._kernel import library

V100, A100 = Card("Tesla V100", (7, 0)), Card("A100", (8, 0))
CPU_WHEEL = Installation([("tensorflow", "1.15.5"), ("protobuf", "3.20.3")], "1.15.5")
GPU_WHEEL = Installation([("tensorflow-gpu", "1.15.5")], "1.15.5", cuda_build=True, cuda="10.0")
CURRENT = Installation(
    [("tensorflow", "2.22.0"), ("tf-keras", "2.22.0"), ("protobuf", "7.0")],
    "2.22.0",
    cuda_build=True,
    cuda="12.5.1",
)


def problems(found):
    return [f"{each.text} {each.fix}" for each in diagnose(found) if each.serious]


@pytest.mark.parametrize(
    "found",
    [
        CPU_WHEEL,
        GPU_WHEEL._replace(cards=[V100], gpus=1),
        GPU_WHEEL._replace(cards=[Card("Unknown", ())], gpus=1),
        GPU_WHEEL._replace(cards=[A100], gpus=1, cuda="11.0"),
        CURRENT._replace(missing_libraries=["libcuda.so.1"]),
        CURRENT._replace(cards=[Card("H100", (9, 0))], gpus=1),
    ],
)
def test_a_sound_installation_has_no_problem(found):
    assert problems(found) == []


@pytest.mark.parametrize(
    "found, cause, fix",
    [
        (CPU_WHEEL._replace(cards=[V100]), "without CUDA", "tensorflow-gpu==1.15.5"),
        (CPU_WHEEL._replace(cards=[A100]), "without CUDA", "tensorflow[and-cuda]"),
        (GPU_WHEEL._replace(cards=[A100], gpus=1), "too new", "nvidia-tensorflow"),
        (CURRENT._replace(cards=[Card("RTX 5090", (12, 0))], gpus=1), "too new", "CUDA 12.8 or"),
        (GPU_WHEEL._replace(missing_libraries=["libcuda.so.1"]), "libcuda.so.1", "driver"),
        (GPU_WHEEL._replace(missing_libraries=["libcudnn.so.7"]), "libcudnn.so.7", "CUDA 10.0"),
        (GPU_WHEEL._replace(cards=[V100]), "no usable card", "nvidia-smi"),
        (
            CURRENT._replace(cards=[A100], missing_libraries=["libcublas.so.12"]),
            "libcublas.so.12",
            "tensorflow[and-cuda]==2.22.0",
        ),
        (
            CPU_WHEEL._replace(packages=[*CPU_WHEEL.packages, *GPU_WHEEL.packages]),
            "over each other",
            "pip install 'tensorflow-gpu==1.15.5'",
        ),
        (
            CPU_WHEEL._replace(packages=[("tensorflow", "1.15.5"), ("protobuf", "4.24.4")]),
            "protobuf 4.24.4 is too new",
            "protobuf<3.21",
        ),
        (Installation(failure="ModuleNotFoundError: x"), "cannot be imported", "install"),
    ],
)
def test_each_fault_comes_with_its_fix(found, cause, fix, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (problem,) = problems(found)
    assert cause in problem and fix in problem


def test_a_missing_kernel_is_a_note_with_its_fix():
    (note,) = diagnose(CPU_WHEEL._replace(kernel_failure="was not built"))
    assert "was not built" in note.text and "compiler" in note.fix and not note.serious


def test_tf_keras_is_needed_only_where_it_is_selected(monkeypatch):
    alone = CURRENT._replace(packages=[("tensorflow", "2.22.0")])
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
    (problem,) = problems(alone)
    assert "pip install 'tf-keras==2.22.*'" in problem
    monkeypatch.delenv("TF_USE_LEGACY_KERAS")
    assert diagnose(alone) == []


@pytest.mark.slow
@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="needs a build with CUDA")
def test_the_real_build_is_too_old_for_a_new_card(tmp_path):
    driver = tmp_path / "nvidia-smi"
    driver.write_text("#!/bin/sh\necho 'RTX 5090, 12.0'\n")
    driver.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.environ["PATH"]])
    result = tfsafeops("doctor", env=environment(PATH=path))
    assert "RTX 5090 (compute capability 12.0) is too new" in result.stdout


def test_hidden_cards_are_reported(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (problem,) = problems(GPU_WHEEL._replace(cards=[V100]))
    assert "hides every card" in problem


@pytest.mark.parametrize(
    "driver, log",
    [
        ("echo 'A100, 8.0'", ""),
        ("exit 2", "name: A100 major: 8 minor: 0 memoryClockRate(GHz): 1.41\n" * 2),
        ("exit 2", "pciBusID: 0000:00:04.0 name: A100 computeCapability: 8.0\n"),
    ],
)
def test_cards_come_from_the_driver_or_from_tensorflows_log(tmp_path, monkeypatch, driver, log):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\n{driver}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert installation._cards(log) == [A100]


@pytest.mark.slow
def test_doctor_describes_the_real_installation():
    result = tfsafeops("doctor")
    report = " ".join(result.stdout.split())
    assert f"TensorFlow: {tf.__version__}" in report
    assert f"Built with CUDA: {'yes' if tf.test.is_built_with_cuda() else 'no'}" in report
    assert f"Compiled kernel: {'in use' if library.load().functions else 'not in use'}" in report
    assert result.returncode == ("Problem:" in report)
    assert not result.stderr


@pytest.mark.parametrize(
    "source, expected",
    [
        ("import os, signal; os.kill(os.getpid(), signal.SIGILL)", "AVX"),
        ("raise TypeError('Descriptors cannot be created directly.')", "TypeError: Descriptors"),
        ("import os; os._exit(0)", "exited with status 0"),
    ],
)
def test_doctor_survives_a_tensorflow_that_does_not_import(tmp_path, source, expected):
    (tmp_path / "tensorflow.py").write_text(source)
    wheels = {"tensorflow": "1.15.5", "tensorflow_gpu": "1.15.5", "protobuf": "4.21.0"}
    for name, version in wheels.items():
        record = tmp_path / f"{name}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    result = tfsafeops("doctor", cwd=tmp_path, env=environment(tmp_path, ROOT))
    assert result.returncode == 1 and not result.stderr
    for part in ("cannot be imported", expected, "over each other", "protobuf 4.21.0 is too new"):
        assert part in result.stdout


def test_other_commands_point_to_doctor(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise TypeError('broken\\nbadly')")
    result = tfsafeops("audit", "model.pb", env=environment(tmp_path, ROOT))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "doctor" in line
