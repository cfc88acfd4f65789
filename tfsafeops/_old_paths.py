"""Answers for the paths of 0.1.0 that are in the pickles and Keras configs of then."""

import importlib
import types
from importlib.machinery import ModuleSpec
from typing import Any, Optional

_STORED_NAMES = {
    "adoption._audit": "audit Finding",
    "adoption._optimizer": "safe_optimizer",
    "adoption._patch": "patch",
    "adoption._session_config": "session_config",
    "backprop._gradients": "gradients",
    "per_example._api": "clipped_gradient_sum explain per_example_gradient_dots "
    "per_example_gradient_norms per_example_gradients squared_gradient_sum",
    "per_example._declarations": "declare_separable",
    "per_example._functional": "map_fn scan",
    "per_example._plan": "Entry Explanation",
    "rnn._checkpoints": "restore_checkpoint Restored",
    "rnn._cloning": "clone_cell",
    "rnn._dropout_wrapper": "RecurrentDropoutWrapper _Settings",
    "rnn._layer": "LSTM custom_objects lstm_layer",
    "rnn._masked_cells": "Dropout",
    "rnn._stacking": "multi_rnn_cell",
}
_MODULES = {f"tfsafeops.{path}": names.split() for path, names in _STORED_NAMES.items()}
_PACKAGES = {name.rpartition(".")[0] for name in _MODULES}


class OldPaths:
    """An importer, whose modules hold those names and nothing else."""

    def find_spec(self, name: str, *_: Any) -> Optional[ModuleSpec]:
        if name not in _MODULES and name not in _PACKAGES:
            return None
        return ModuleSpec(name, self, is_package=name in _PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        homes = map(importlib.import_module, ("tfsafeops._api", "tfsafeops._stored"))
        found = {name: value for home in homes for name, value in vars(home).items()}
        vars(module).update({name: found[name] for name in _MODULES.get(module.__name__, ())})
