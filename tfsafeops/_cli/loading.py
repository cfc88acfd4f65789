"""Loads TensorFlow for the commands whose output is their own."""

import contextlib
import importlib
import logging
import os
import sys
import warnings
from typing import Iterator

from tfsafeops.errors import UnsupportedTensorFlowError


def load_tensorflow_quietly() -> None:
    """Import TensorFlow without its notices."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for category in (DeprecationWarning, FutureWarning):
        warnings.simplefilter("ignore", category)
    warnings.filterwarnings("ignore", ".*deprecated")
    try:
        with stderr_discarded():
            importlib.import_module("tensorflow").get_logger().setLevel(logging.ERROR)
    except Exception as error:  # a broken installation raises almost anything
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UnsupportedTensorFlowError(
            f"TensorFlow cannot be imported ({reason}). `python -m tfsafeops doctor` says why."
        ) from error


@contextlib.contextmanager
def stderr_discarded() -> Iterator[None]:
    """TensorFlow 2's C++ code logs before it reads the level that would silence it."""
    sys.stderr.flush()
    original = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, 2)
        os.close(original)
