"""`tfsafeops doctor`: says where training will run, and what is wrong with the installation."""

import os
import platform
import sys
from typing import Iterator, List, NamedTuple, Optional, Tuple

import tfsafeops
from tfsafeops._cli.installation import Card, Installation, examine, numbers

_GPU_WHEELS = ("tensorflow-gpu", "nvidia-tensorflow", "tf-nightly-gpu")
# Each of these writes the same `tensorflow` directory.
_WHEELS = (
    *_GPU_WHEELS,
    *("tensorflow", "tensorflow-cpu", "tensorflow-rocm", "tensorflow-directml"),
    *("intel-tensorflow", "tf-nightly", "tf-nightly-cpu"),
)
_TESTED = ((1, 15), (2, 15), (2, 16), (2, 22))
# The first CUDA release that compiles for each generation of cards, by major compute capability.
_FIRST_CUDA = {7: (9, 0), 8: (11, 0), 9: (11, 8), 10: (12, 8), 11: (12, 8), 12: (12, 8)}
_CURRENT_GPU_BUILD = "on Python 3.11, pip install 'tensorflow[and-cuda]==2.22.*'"
_CURRENT_CUDA = (12, 5)


class Diagnosis(NamedTuple):
    text: str
    fix: str
    serious: bool = True


def main() -> int:
    found = examine()
    for label, value in _summary(found):
        print(f"{label + ':':<18}{value}")
    findings = diagnose(found)
    for finding in findings:
        print(f"\n{'Problem' if finding.serious else 'Note'}: {finding.text}\n  Fix: {finding.fix}")
    problems = sum(finding.serious for finding in findings)
    print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    return 1 if problems else 0


def diagnose(found: Installation) -> List[Diagnosis]:
    return [*_packages(found), *_import(found), *_gpu(found), *_kernel(found)]


def _summary(found: Installation) -> Iterator[Tuple[str, str]]:
    yield "tfsafeops", tfsafeops.__version__
    yield "Python", f"{platform.python_version()} ({sys.executable})"
    wheels = ", ".join(f"{name} {version}" for name, version in _wheels(found))
    yield "TensorFlow", (found.version or "cannot be imported") + (f" ({wheels})" if wheels else "")
    for package in ("protobuf", "numpy", "h5py", "keras", "tf-keras"):
        version = found.version_of(package)
        if version:
            yield package, version
    yield "NVIDIA cards", ", ".join(card.name for card in found.cards) or "none found"
    if found.version:
        yield "Built with CUDA", f"yes {found.cuda or ''}".strip() if found.cuda_build else "no"
    if not found.failure:
        yield "Training runs on", f"the GPU ({found.gpus} visible)" if found.gpus else "the CPU"
    yield "Compiled kernel", "not in use" if found.kernel_failure else f"in use ({found.kernel})"


def _wheels(found: Installation) -> List[Tuple[str, str]]:
    return [package for package in found.packages if package[0] in _WHEELS]


def _version(found: Installation) -> Optional[str]:
    return found.version or next((version for _, version in _wheels(found)), None)


def _protobuf_too_new(found: Installation) -> bool:
    protobuf = numbers(found.version_of("protobuf"))
    return protobuf >= (3, 21) and (1,) <= numbers(_version(found)) < (2, 12)


def _packages(found: Installation) -> Iterator[Diagnosis]:
    wheels, version = _wheels(found), _version(found)
    if len(wheels) > 1:
        keep = max(wheels, key=lambda wheel: wheel[0] in _GPU_WHEELS)
        yield Diagnosis(
            f"{' and '.join(' '.join(wheel) for wheel in wheels)} are installed over each other. "
            "They share their files, so only one is in use, and it may lack GPU support.",
            f"pip uninstall -y {' '.join(name for name, _ in wheels)}, then install one alone: "
            f"pip install '{'=='.join(keep)}'",
        )
    if _protobuf_too_new(found):
        yield Diagnosis(
            f"protobuf {found.version_of('protobuf')} is too new for TensorFlow {version}.",
            "pip install 'protobuf<3.21'",
        )
    if version and numbers(version) not in _TESTED:
        text = f"tfsafeops is not tested on TensorFlow {version}."
        yield Diagnosis(text, "install TensorFlow 1.15.5 or 2.22", serious=False)
    selected = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    if numbers(version) >= (2, 15) and selected and not found.version_of("tf-keras"):
        yield Diagnosis(
            "TF_USE_LEGACY_KERAS selects tf-keras, which is not installed.",
            f"pip install 'tf-keras=={'.'.join(map(str, numbers(version)))}.*', or unset the "
            "variable to use the Keras that came with TensorFlow",
        )


def _import(found: Installation) -> Iterator[Diagnosis]:
    if not found.failure:
        return
    if found.version:
        text = f"TensorFlow cannot list its devices: {found.failure}"
        yield Diagnosis(text, "reinstall the NVIDIA driver, or set CUDA_VISIBLE_DEVICES=-1")
        return
    if "SIGILL" in found.failure:
        fix = "the wheels need a CPU with AVX; use one, or a TensorFlow built without AVX"
    elif _protobuf_too_new(found):
        fix = "pip install 'protobuf<3.21'"
    elif _wheels(found):
        fix = f"pip install --force-reinstall '{'=='.join(_wheels(found)[0])}'"
    elif sys.version_info < (3, 8):
        fix = "pip install tensorflow==1.15.5 'protobuf<3.21'"
    elif sys.version_info < (3, 10):
        fix = "install your own build, such as nvidia-tensorflow, or use Python 3.7 or 3.11"
    else:
        fix = "pip install 'tensorflow==2.22.*'"
    yield Diagnosis(f"TensorFlow cannot be imported: {found.failure}", fix)


def _kernel(found: Installation) -> Iterator[Diagnosis]:
    if found.kernel_failure:
        yield Diagnosis(
            f"The compiled kernel {found.kernel_failure}. The LSTM and GRU layers run in "
            "TensorFlow's own ops, which gives the same results more slowly.",
            found.kernel_remedy,
            serious=False,
        )
    for name in found.distrusted:
        yield Diagnosis(
            f"The compiled kernel's {name} code gave wrong results in its check on this CPU, so "
            f"the kernel uses {found.kernel}, which is slower.",
            "install tfsafeops again with another compiler, or without your own CFLAGS",
            serious=False,
        )


def _gpu(found: Installation) -> Iterator[Diagnosis]:
    if not found.version:
        return
    if not found.cuda_build:
        if found.cards:
            yield Diagnosis(
                f"This TensorFlow is built without CUDA, so the {found.cards[0].name} is unused.",
                _gpu_build_for(found),
            )
        return
    for card in dict.fromkeys(found.cards):
        if found.cuda and not _drives(numbers(found.cuda), card.capability):
            yield Diagnosis(
                f"The {card.name} (compute capability {'.'.join(map(str, card.capability))}) is "
                f"too new for this build's CUDA {found.cuda}. Expect a long wait at the start, "
                "and then errors or wrong numbers.",
                _build_for(card, found),
            )
    if not found.gpus and not found.failure:
        yield from _why_no_gpu(found)


def _drives(cuda: Tuple[int, ...], capability: Tuple[int, ...]) -> bool:
    return not capability or cuda >= _first_cuda(capability)


def _first_cuda(capability: Tuple[int, ...]) -> Tuple[int, ...]:
    return _FIRST_CUDA.get(min(capability[0], max(_FIRST_CUDA)), ())


def _build_for(card: Card, found: Installation) -> str:
    if not _drives(_CURRENT_CUDA, card.capability):
        return (
            f"use a TensorFlow built with CUDA {'.'.join(map(str, _first_cuda(card.capability)))} "
            "or later, such as NVIDIA's container or your own build; the 2.22 wheel is not one"
        )
    older = (
        "use nvidia-tensorflow 1.15 on Python 3.8; or, " if numbers(found.version) < (2,) else ""
    )
    return older + _CURRENT_GPU_BUILD


def _gpu_build_for(found: Installation) -> str:
    drivable = all(_drives((10, 0), card.capability) for card in found.cards)
    if numbers(found.version) < (2,) and drivable:
        return "pip uninstall -y tensorflow, then pip install tensorflow-gpu==1.15.5"
    return _CURRENT_GPU_BUILD


def _why_no_gpu(found: Installation) -> Iterator[Diagnosis]:
    # TensorFlow 2's ordinary wheel has CUDA too, and is in order on a machine without a card.
    expected = bool(found.cards) or any(name in _GPU_WHEELS for name, _ in _wheels(found))
    driver = [name for name in found.missing_libraries if name.startswith(("libcuda.", "nvcuda"))]
    toolkit = [name for name in found.missing_libraries if name not in driver]
    if driver:
        yield Diagnosis(
            f"The driver's library {driver[0]} fails to load.",
            "to use a card, install the NVIDIA driver; start a container with --gpus all",
            expected,
        )
    if toolkit:
        fix = f"pip install 'tensorflow[and-cuda]=={found.version}'"
        if numbers(found.version) < (2, 14):
            fix = (
                f"install exactly these versions (CUDA {found.cuda} and its cuDNN), and add their "
                "directory to LD_LIBRARY_PATH"
            )
        yield Diagnosis(f"These CUDA libraries fail to load: {', '.join(toolkit)}.", fix, expected)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if found.cards and visible in ("", "-1"):
        yield Diagnosis(f"CUDA_VISIBLE_DEVICES={visible!r} hides every card.", "unset it")
    elif expected and not found.missing_libraries:
        yield Diagnosis(
            "TensorFlow finds no usable card.",
            "check that nvidia-smi lists one, that CUDA_VISIBLE_DEVICES names it, and that the "
            "driver is as new as the build's CUDA",
        )
