"""Loads the binary. It is a plain shared library, which needs neither Python nor TensorFlow."""

import ctypes
import functools
import os
from importlib.machinery import PathFinder
from typing import NamedTuple, Optional

REMEDY = "install a C++ compiler (g++ or clang++), and then install tfsafeops again"


class Library(NamedTuple):
    functions: Optional[ctypes.CDLL] = None
    instruction_set: str = ""
    failure: str = ""  # completes "The compiled kernel ..."


@functools.lru_cache(maxsize=None)
def load() -> Library:
    # Only here: an editable install's finder would offer the binary of another copy.
    found = PathFinder.find_spec("native", [os.path.dirname(__file__)])
    if found is None:
        return Library(failure="was not built")
    try:
        functions = ctypes.CDLL(found.origin)
    except OSError as error:
        return Library(failure=f"cannot be loaded ({error})")
    functions.tfsafeops_register.restype = functions.tfsafeops_choose.restype = ctypes.c_char_p
    return Library(functions, functions.tfsafeops_choose(0).decode())
