"""Private training, and drop-in replacements for TensorFlow operations that crash or mislead."""

import sys
import types
from typing import TYPE_CHECKING, Any

from tfsafeops._old_paths import OldPaths as _OldPaths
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

__version__ = "0.3.0"

__all__ = [
    "GRU",
    "LSTM",
    "CheckpointError",
    "Error",
    "ExamplesMixError",
    "FallbackWarning",
    "InvalidArgumentError",
    "Ledger",
    "RecurrentDropoutWrapper",
    "PrivateTrainer",
    "SafetyWarning",
    "UnsupportedGraphError",
    "UnsupportedTensorFlowError",
    "audit",
    "bidirectional_dynamic_rnn",
    "clipped_gradient_sum",
    "clone_cell",
    "compute_epsilon",
    "compute_noise_multiplier",
    "custom_objects",
    "declare_separable",
    "dynamic_rnn",
    "explain",
    "fit_private",
    "gradients",
    "gru_layer",
    "lstm_layer",
    "map_fn",
    "multi_rnn_cell",
    "patch",
    "per_example_gradient_dots",
    "per_example_gradient_norms",
    "per_example_gradients",
    "per_example_losses",
    "poisson_batches",
    "private_optimizer",
    "recompute_grad",
    "restore_checkpoint",
    "safe_optimizer",
    "scan",
    "session_config",
    "squared_gradient_sum",
]

sys.meta_path.append(_OldPaths())

if TYPE_CHECKING or "tensorflow" in sys.modules or not started_as_command():
    from tfsafeops._api import *  # noqa: F403
else:
    # The command line puts that import off until a name is used: `doctor` must work without
    # TensorFlow, `demo` silences it first, and under `run` the program configures it.
    class _Deferring(types.ModuleType):
        def __getattr__(self, name: str) -> Any:
            if name not in __all__:
                raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
            from tfsafeops import _api

            return getattr(_api, name)

    sys.modules[__name__].__class__ = _Deferring  # Python 3.6 ignores a module's own __getattr__
