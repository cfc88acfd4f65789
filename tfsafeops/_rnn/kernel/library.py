"""Loads the binary. It is a plain shared library, which needs neither Python nor TensorFlow."""

import ctypes
import functools
import importlib.util
from typing import NamedTuple, Optional

REMEDY = "install a C++ compiler (g++ or clang++), and then install tfsafeops again"


class Library(NamedTuple):
    functions: Optional[ctypes.CDLL] = None
    instruction_set: str = ""
    failure: str = ""  # completes "The compiled kernel ..."


@functools.lru_cache(maxsize=None)
def load() -> Library:
    found = importlib.util.find_spec(f"{__package__}.native")
    if found is None:
        return Library(failure="was not built")
    try:
        functions = ctypes.CDLL(found.origin)
    except OSError as error:
        return Library(failure=f"cannot be loaded ({error})")
    functions.tfsafeops_register.restype = functions.tfsafeops_choose.restype = ctypes.c_char_p
    return Library(functions, functions.tfsafeops_choose(0).decode())
