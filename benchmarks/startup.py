"""What the benchmark programs do before they measure. Importing this loads no TensorFlow."""

import argparse
import importlib.util
import math
import os
import platform
import re
import warnings
from pathlib import Path
from typing import Dict

_xla = False


def start_tensorflow(xla: bool = False, graphs: bool = True) -> None:
    """Load TensorFlow quietly. With `graphs`, every version builds those of TensorFlow 1."""
    global _xla
    # Recent cards would round to 10 bits in some kernels, and the candidates would disagree.
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if importlib.util.find_spec("tf_keras"):
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
    warnings.filterwarnings("ignore", ".*deprecated")
    import tensorflow.compat.v1 as tf

    tf.logging.set_verbosity(tf.logging.ERROR)
    if graphs:
        tf.disable_v2_behavior()
    _xla = xla
    if xla:  # each candidate is then a tf.function
        tf.enable_resource_variables()
        tf.enable_control_flow_v2()
    # Unless it is told, pfor reads our command line. This lets it loop where it has no converter.
    tf.flags.FLAGS(["benchmarks", "--op_conversion_fallback_to_while_loop"], known_only=True)


def compiles_with_xla() -> bool:
    return _xla


def machine() -> Dict[str, str]:
    import numpy
    import tensorflow

    import tfsafeops
    from tfsafeops._kernel import library

    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "hardware": f"{named[1] if named else platform.machine()}, {cores} cores",
        "Python": platform.python_version(),
        "TensorFlow": tensorflow.__version__ + " with XLA" * _xla,
        "NumPy": numpy.__version__,
        "tfsafeops": f"{tfsafeops.__version__} ({library.load().instruction_set or 'no kernel'})",
    }


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"needs a positive number, not {text!r}")
    return float(text)
