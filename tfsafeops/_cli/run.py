"""`tfsafeops run`: starts a program as Python would, with the patch on."""

import atexit
import builtins
import contextlib
import importlib.machinery
import importlib.util
import itertools
import os
import pkgutil
import runpy
import sys
import types
from typing import Any, Callable, Dict, List, Optional

import wrapt

# The program's threads and exit handlers outlive its main module.
_for_the_process = contextlib.ExitStack()


# Each switches on the argument of `patch` with the same name.
FLAGS = {
    "--check-numerics": "fail at a gradient that is not finite, and name the op and line at fault",
    "--fast-rnn": "run tf.nn.dynamic_rnn on the fused recurrence",
}


def main(arguments: List[str]) -> int:
    flags = list(itertools.takewhile(FLAGS.__contains__, arguments))
    options = {flag[2:].replace("-", "_"): True for flag in flags}
    arguments = arguments[len(flags) :]
    if arguments[:1] == ["--"]:
        arguments = arguments[1:]
    elif arguments and arguments[0].startswith("--"):
        return _refuse(f"{arguments[0]} is no option of run, which has {' and '.join(FLAGS)}")
    if not arguments or arguments == ["-m"]:
        return _refuse("name a program: run SCRIPT [ARGS ...], or run -m MODULE [ARGS ...]")
    if arguments[0] == "-m":
        _prepare(["-m", *arguments[2:]], os.getcwd() if sys.version_info >= (3, 7) else "", options)
        _run_module(arguments[1], alter_argv=True)
        return 0

    script = arguments[0]
    path = os.path.abspath(script) if sys.version_info >= (3, 9) else script  # as Python does
    if pkgutil.get_importer(script) is not None:  # a directory or a zip file
        _prepare(arguments, path, options)
        _run_module("__main__", alter_argv=False)
        return 0

    loader = importlib.machinery.SourceFileLoader("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        return _refuse(f"cannot open {script}: {error.strerror}")
    module = _prepare(arguments, os.path.dirname(os.path.realpath(script)), options)
    vars(module).update(__file__=path, __loader__=loader, __cached__=None)
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return 0


def _refuse(reason: str) -> int:
    print(f"tfsafeops run: {reason}", file=sys.stderr)
    return 2


def _run_module(name: str, alter_argv: bool) -> None:
    # The interpreter's own entry point. The public ones take `__main__` away when they return.
    runpy._run_module_as_main(name, alter_argv)  # type: ignore[attr-defined]


def _prepare(argv: List[str], directory: str, options: Dict[str, bool]) -> types.ModuleType:
    """Give the program its arguments, its import path, the patch and an empty `__main__`."""
    atexit.register(_for_the_process.close)  # registered first, so it runs last
    sys.argv = argv
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = directory
    if "tensorflow" in sys.modules:
        _patch(options)
    else:
        sys.meta_path.insert(0, _AfterTensorFlowLoads(lambda: _patch(options)))
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    return module


def _patch(options: Dict[str, bool]) -> None:
    # Not tfsafeops.patch, whose import would choose the Keras before the program has.
    from tfsafeops._adoption.patch import patch

    _for_the_process.enter_context(patch(**options))


class _AfterTensorFlowLoads:
    """An import hook that calls back once, as soon as the program has imported TensorFlow.

    Importing it any earlier would ignore the environment variables that programs set first.
    Keras, TensorFlow and this library import each other, so the hook waits for the end of
    whichever came first. wrapt's own hooks would miss an import that fails halfway.
    """

    _WATCHED = ("tensorflow", "keras", "tf_keras", "tfsafeops")

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._busy = False

    def find_spec(self, name: str, *_: Any) -> Optional[importlib.machinery.ModuleSpec]:
        if self._busy or name.partition(".")[0] not in self._WATCHED:
            return None
        self._busy = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._busy = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._execute)
        return spec

    def _execute(self, loader: Any, module: types.ModuleType) -> None:
        self._busy = True
        try:
            loader.exec_module(module)
        finally:
            self._busy = False
            if hasattr(sys.modules.get("tensorflow"), "__version__") and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._callback()


class _Loader(wrapt.ObjectProxy):
    def __init__(self, loader: Any, execute: Callable[[Any, types.ModuleType], None]) -> None:
        super().__init__(loader)
        self._self_execute = execute

    def exec_module(self, module: types.ModuleType) -> None:
        self._self_execute(self.__wrapped__, module)
