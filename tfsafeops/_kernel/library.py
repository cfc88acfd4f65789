"""Loads the binary. It is a plain shared library, which needs neither Python nor TensorFlow."""

import ctypes
import functools
import itertools
import os
import sys
from importlib.machinery import PathFinder
from typing import Any, List, NamedTuple, Optional

# The kernel hands TensorFlow's threads a std::function, which each library lays out in its own way.
_TENSORFLOWS_LIBRARY = "libc++" if sys.platform == "darwin" else "libstdc++"
_EXPORTS = ("standard_library", "register", "op", "choose", "distrusted")


class Library(NamedTuple):
    functions: Optional[ctypes.CDLL] = None
    failure: str = ""  # completes "The compiled kernel ..."
    remedy: str = "install a C++ compiler (g++ or clang++), and then install tfsafeops again"

    @property
    def instruction_set(self) -> str:
        """The fastest that passed the kernel's check against its baseline."""
        return self.functions.tfsafeops_choose(0).decode() if self.functions else ""

    @property
    def distrusted(self) -> List[str]:
        """This CPU's instruction sets that failed that check, and are not used."""
        return _names(self.functions.tfsafeops_distrusted) if self.functions else []

    @property
    def op_types(self) -> List[str]:
        return _names(self.functions.tfsafeops_op) if self.functions else []


@functools.lru_cache(maxsize=None)
def load() -> Library:
    # Only here: an editable install's finder would offer the binary of another copy.
    found = PathFinder.find_spec("native", [os.path.dirname(__file__)])
    return Library(failure="was not built") if found is None else opened(str(found.origin))


def opened(path: str) -> Library:
    try:
        functions = ctypes.CDLL(path)
        for name in _EXPORTS:
            getattr(functions, f"tfsafeops_{name}").restype = ctypes.c_char_p
    except OSError as error:
        return Library(failure=f"cannot be loaded ({error})")
    except AttributeError:
        return Library(failure="was built for another version of tfsafeops")
    built_with = functions.tfsafeops_standard_library().decode()
    if built_with != _TENSORFLOWS_LIBRARY:
        return Library(
            failure=f"was built against {built_with}, but TensorFlow uses {_TENSORFLOWS_LIBRARY}",
            remedy=f"install tfsafeops again with a compiler that uses {_TENSORFLOWS_LIBRARY}, "
            "and without -stdlib in CFLAGS or CXXFLAGS",
        )
    return Library(functions)


def _names(function: Any) -> List[str]:
    return [name.decode() for name in itertools.takewhile(bool, map(function, itertools.count()))]
