"""Finds the user's code among the frames of this library, TensorFlow and Keras."""

import itertools
import os
import sys
import traceback
import warnings
from types import FrameType
from typing import Callable, List, Optional, Type

from tfsafeops._tf import tf

_ORIGINAL = "_tfsafeops_original"
_TENSORFLOW = ("tensorflow", "tensorflow_core", "tensorflow_estimator", "tf_keras", "keras")
_PACKAGES = ("tfsafeops", "wrapt", *_TENSORFLOW)


def warn(message: str, category: Type[Warning]) -> None:
    """Warn at the user's own line."""
    warnings.warn(message, category, stacklevel=len(library_frames()) + 1)


def library_frames() -> List[FrameType]:
    """Return the frames between this call and the user's code, innermost first."""
    is_library = _library_test()
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return list(itertools.takewhile(lambda frame: is_library(frame.f_code.co_filename), frames))


def users_line(op: tf.Operation) -> Optional[str]:
    """Return "file:line" of the user's code that built `op`."""
    while hasattr(op, _ORIGINAL):
        op = getattr(op, _ORIGINAL)
    is_library = _library_test()
    frames = reversed(list(op.traceback or ()))
    return next((f"{frame[0]}:{frame[1]}" for frame in frames if not is_library(frame[0])), None)


def note_original(copy: tf.Operation, original: tf.Operation) -> None:
    """Let `copy` count as built where `original` was."""
    setattr(copy, _ORIGINAL, original)


def _library_test() -> Callable[[str], bool]:
    """Return a test of a file's name. It is made anew, since TensorFlow loads packages lazily."""
    files = (getattr(sys.modules.get(name), "__file__", None) or "" for name in _PACKAGES)
    folders = tuple(_folder(file) for file in files if os.path.basename(file) == "__init__.py")
    standard = _folder(os.__file__)  # not what lies below it, such as site-packages
    return lambda file: _folder(file).startswith(folders) or _folder(file) == standard


def _folder(file: str) -> str:
    return os.path.dirname(os.path.abspath(file)) + os.sep
