"""Answers for the modules of 0.1.0, whose paths are in the pickles and Keras configs of then."""

import importlib
import types
from importlib.machinery import ModuleSpec
from typing import Any, Optional

_PACKAGES = ("adoption", "backprop", "per_example", "rnn")


class OldPaths:
    """An importer. Each old module holds every name that can be stored, wherever it is today."""

    def find_spec(self, name: str, *_: Any) -> Optional[ModuleSpec]:
        top, _dot, below = name.partition(".")
        if top != "tfsafeops" or below.partition(".")[0] not in _PACKAGES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        for home in ("tfsafeops._api", "tfsafeops._stored"):
            found = vars(importlib.import_module(home))
            vars(module).update({name: found[name] for name in found if not name.startswith("__")})
