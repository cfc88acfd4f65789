"""`copy.deepcopy` of cells, which TensorFlow fails with "can't pickle" once a cell is used."""

import types
from typing import Any, Callable, Dict

from tfsafeops._cells.cloning import unbuilt_copy
from tfsafeops._cells.holdings import holdings
from tfsafeops._tf import cells as internals
from tfsafeops._tf import tf
from tfsafeops._tf.variables import is_eager_outside
from tfsafeops.errors import InvalidArgumentError

Memo = Dict[int, Any]


def deep_copy(stock: Callable[[Memo], Any], cell: Any, memo: Memo) -> Any:
    """Return the `stock` copy where there is one, and otherwise an unbuilt copy.

    That finds its variables by name under `reuse=True`, as the cells did that such code was
    written for. Weights that have values, in eager mode, are never left out.
    """
    layers = [part for part in holdings(cell) if internals.is_layer(part)]
    is_used = any(layer.built for layer in layers)
    if not is_used or is_eager_outside():
        trial = dict(memo)
        try:
            copied = stock(trial)
        except (TypeError, NotImplementedError):  # a lock, a graph or a variable in one
            if is_used:
                raise
        else:
            memo.update(trial)
            memo.setdefault(id(memo), []).append(trial)  # alive, so that its id is not used again
            return copied
    if tf.get_variable_scope().reuse is True:
        for layer in filter(internals.ignores_variable_scopes, layers):
            raise InvalidArgumentError(
                f"{type(cell).__name__} is being copied under reuse=True, but holds Keras' "
                f"{type(layer).__name__}, which would make new weights and not find those of the "
                "earlier copy. Build it from the cells of tf.nn.rnn_cell."
            )
    return unbuilt_copy(cell, memo=memo)


def copyable(cell: Any) -> Any:
    """Give one stock `cell` the `deep_copy` above, and return it."""
    vars(cell)["__deepcopy__"] = types.MethodType(__deepcopy__, cell)
    return cell


def __deepcopy__(cell: Any, memo: Memo) -> Any:  # pickle finds a method by its name
    return deep_copy(types.MethodType(type(cell).__deepcopy__, cell), cell, memo)
