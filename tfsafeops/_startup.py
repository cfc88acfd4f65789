"""Tells the command line's import of the package from a program's."""

import os
import sys
import traceback

_SCRIPT_NAMES = {"tfsafeops", "tfsafeops.exe", "tfsafeops-script.py"}


def started_as_command() -> bool:
    """Whether the package is being imported to start `python -m tfsafeops` or `tfsafeops`."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    running = {(frame.f_globals.get("__name__"), frame.f_code.co_name): frame for frame in frames}
    if ("tfsafeops", "<module>") not in running:
        return False
    # While -m looks for its module, sys.argv does not say which one.
    launcher = running.get(("runpy", "_run_module_as_main"))
    if launcher is not None and launcher.f_locals.get("mod_name") == "tfsafeops":
        return True
    return bool(sys.argv) and os.path.basename(sys.argv[0]) in _SCRIPT_NAMES
