"""A script that reports on TensorFlow from a process of its own, which the import may kill.

It prints a line of JSON after each stage, so the stages that ran survive a crash.
"""

import ctypes
import json
import re
from pathlib import Path
from typing import Any, Dict, List, Optional

# TensorFlow logs the libraries that it misses, but without a driver it tries none of them.
_CUDA_10_LIBRARIES = {
    "10.0": ["cudart.so.10.0"]
    + [f"{name}.so.10.0" for name in ("cublas", "cufft", "curand", "cusolver", "cusparse")],
    "10.1": ["cudart.so.10.1"]
    + [f"{name}.so.10" for name in ("cublas", "cufft", "curand", "cusolver", "cusparse")],
}


def report(**facts: Any) -> None:
    print("\nprobe:", json.dumps(facts), flush=True)


def _unloadable(names: List[str]) -> List[str]:
    missing = []
    for name in names:
        try:
            ctypes.CDLL(f"lib{name}")
        except OSError:
            missing.append(f"lib{name}")
    return missing


def _cuda_in_headers(include: str) -> Optional[str]:
    """TensorFlow 2.22 leaves CUDA out of its build info, but ships a header that has it."""
    for header in Path(include).rglob("cuda_config.h"):
        found = re.search(r'TF_CUDA_VERSION "([\d.]+)"', header.read_text())
        if found:
            return found.group(1)
    return None


def _main() -> None:
    import tensorflow as tf

    report(version=tf.__version__, cuda_build=tf.test.is_built_with_cuda())

    from tensorflow.python.platform import build_info

    info: Dict[str, Any] = getattr(build_info, "build_info", vars(build_info))
    cuda = info.get("cuda_version") or info.get("cuda_version_number")
    if not cuda and tf.test.is_built_with_cuda():
        cuda = _cuda_in_headers(tf.sysconfig.get_include())
    cuda = "10.0" if cuda == "10" else cuda
    libraries = [*_CUDA_10_LIBRARIES[cuda], "cudnn.so.7"] if cuda in _CUDA_10_LIBRARIES else []
    report(cuda=cuda, missing_libraries=_unloadable(libraries))

    report(gpus=len(tf.config.experimental.list_physical_devices("GPU")))


if __name__ == "__main__":
    _main()
