"""The public names that need TensorFlow. `x as x` tells type checkers that each is exported."""

from tfsafeops import _stored  # noqa: F401
from tfsafeops._adoption.optimizer import safe_optimizer as safe_optimizer
from tfsafeops._adoption.patch import patch as patch
from tfsafeops._adoption.session_config import session_config as session_config
from tfsafeops._audit.api import audit as audit
from tfsafeops._backprop.functional import map_fn as map_fn
from tfsafeops._backprop.functional import scan as scan
from tfsafeops._backprop.gradients import gradients as gradients
from tfsafeops._backprop.recompute_grad import recompute_grad as recompute_grad
from tfsafeops._cells.cloning import clone_cell as clone_cell
from tfsafeops._cells.dropout_wrapper import RecurrentDropoutWrapper as RecurrentDropoutWrapper
from tfsafeops._cells.stacking import multi_rnn_cell as multi_rnn_cell
from tfsafeops._checkpoints.restore import restore_checkpoint as restore_checkpoint
from tfsafeops._layers.dynamic import bidirectional_dynamic_rnn as bidirectional_dynamic_rnn
from tfsafeops._layers.dynamic import dynamic_rnn as dynamic_rnn
from tfsafeops._layers.layer import GRU as GRU
from tfsafeops._layers.layer import LSTM as LSTM
from tfsafeops._layers.layer import custom_objects as custom_objects
from tfsafeops._layers.layer import gru_layer as gru_layer
from tfsafeops._layers.layer import lstm_layer as lstm_layer
from tfsafeops._ops.declarations import declare_separable as declare_separable
from tfsafeops._per_example.api import clipped_gradient_sum as clipped_gradient_sum
from tfsafeops._per_example.api import explain as explain
from tfsafeops._per_example.api import per_example_gradient_dots as per_example_gradient_dots
from tfsafeops._per_example.api import per_example_gradient_norms as per_example_gradient_norms
from tfsafeops._per_example.api import per_example_gradients as per_example_gradients
from tfsafeops._per_example.api import squared_gradient_sum as squared_gradient_sum
from tfsafeops._per_example.losses.api import per_example_losses as per_example_losses
from tfsafeops._privacy.accounting import compute_epsilon as compute_epsilon
from tfsafeops._privacy.accounting import compute_noise_multiplier as compute_noise_multiplier
from tfsafeops._privacy.fit import fit_private as fit_private
from tfsafeops._privacy.ledger import Ledger as Ledger
from tfsafeops._privacy.optimizer import private_optimizer as private_optimizer
from tfsafeops._privacy.sampling import poisson_batches as poisson_batches
from tfsafeops._privacy.trainer import PrivateTrainer as PrivateTrainer

# Pickles and Keras configs then hold the public path, and not one that may move.
for _name, _value in list(globals().items()):
    if not _name.startswith("_"):
        _value.__module__ = "tfsafeops"
