"""Drop-in replacements for the TensorFlow graph operations that crash or silently mislead."""

import importlib
import os
import sys
from typing import Any

from tfsafeops._startup import started_as_command
from tfsafeops.errors import *  # noqa: F403

__version__ = "0.1.0"

_EXPORTS = {
    "backprop._gradients": ["gradients"],
    "rnn._stacking": ["multi_rnn_cell"],
    "rnn._cloning": ["clone_cell"],
    "rnn._dropout_wrapper": ["RecurrentDropoutWrapper"],
    "rnn._checkpoints": ["restore_checkpoint"],
    "rnn._layer": ["LSTM", "lstm_layer", "custom_objects"],
    "per_example._api": [
        "per_example_gradients",
        "per_example_gradient_norms",
        "clipped_gradient_sum",
        "squared_gradient_sum",
        "per_example_gradient_dots",
        "explain",
    ],
    "per_example._declarations": ["declare_separable"],
    "per_example._functional": ["map_fn", "scan"],
    "adoption._session_config": ["session_config"],
    "adoption._optimizer": ["safe_optimizer"],
    "adoption._patch": ["patch"],
    "adoption._audit": ["audit"],
}

__all__ = [
    name
    for module, names in _EXPORTS.items()
    if os.path.exists(os.path.join(os.path.dirname(__file__), *module.split(".")) + ".py")
    for name in names
]

if "tensorflow" in sys.modules or not started_as_command():
    for _module, _names in _EXPORTS.items():
        if os.path.exists(os.path.join(os.path.dirname(__file__), *_module.split(".")) + ".py"):
            _loaded = importlib.import_module(f"tfsafeops.{_module}")
            globals().update({_name: getattr(_loaded, _name) for _name in _names})
else:

    def __getattr__(name: str) -> Any:
        if any(name in names for names in _EXPORTS.values()):
            importlib.import_module("tensorflow")
            __spec__.loader.exec_module(sys.modules[__name__])  # type: ignore
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]
