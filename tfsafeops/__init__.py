"""Drop-in replacements for the TensorFlow graph operations that crash or silently mislead."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from tfsafeops._startup import started_as_command
from tfsafeops.errors import (
    CheckpointError,
    Error,
    ExamplesMixError,
    FallbackWarning,
    InvalidArgumentError,
    SafetyWarning,
    UnsupportedGraphError,
    UnsupportedTensorFlowError,
)

__version__ = "0.2.0"

__all__ = [
    "LSTM",
    "CheckpointError",
    "Error",
    "ExamplesMixError",
    "FallbackWarning",
    "InvalidArgumentError",
    "RecurrentDropoutWrapper",
    "SafetyWarning",
    "UnsupportedGraphError",
    "UnsupportedTensorFlowError",
    "audit",
    "clipped_gradient_sum",
    "clone_cell",
    "custom_objects",
    "declare_separable",
    "explain",
    "gradients",
    "lstm_layer",
    "map_fn",
    "multi_rnn_cell",
    "patch",
    "per_example_gradient_dots",
    "per_example_gradient_norms",
    "per_example_gradients",
    "restore_checkpoint",
    "safe_optimizer",
    "scan",
    "session_config",
    "squared_gradient_sum",
]

if TYPE_CHECKING or "tensorflow" in sys.modules or not started_as_command():
    from tfsafeops._adoption.optimizer import safe_optimizer
    from tfsafeops._adoption.patch import patch
    from tfsafeops._adoption.session_config import session_config
    from tfsafeops._audit.api import audit
    from tfsafeops._backprop.functional import map_fn, scan
    from tfsafeops._backprop.gradients import gradients
    from tfsafeops._per_example.api import (
        clipped_gradient_sum,
        explain,
        per_example_gradient_dots,
        per_example_gradient_norms,
        per_example_gradients,
        squared_gradient_sum,
    )
    from tfsafeops._per_example.declarations import declare_separable
    from tfsafeops._rnn.checkpoints import restore_checkpoint
    from tfsafeops._rnn.cloning import clone_cell
    from tfsafeops._rnn.dropout_wrapper import RecurrentDropoutWrapper
    from tfsafeops._rnn.layer import LSTM, custom_objects, lstm_layer
    from tfsafeops._rnn.stacking import multi_rnn_cell
else:
    # The command line puts those imports off until a name is used: `doctor` must work without
    # TensorFlow, `demo` silences it first, and under `run` the program configures it.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        importlib.import_module("tensorflow")
        return vars(importlib.reload(sys.modules[__name__]))[name]
