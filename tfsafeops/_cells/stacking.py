"""Stacks of cells whose layers have weights of their own."""

import collections.abc
import inspect
import numbers
import weakref
from typing import Any, Callable, List, MutableMapping, Optional

from tfsafeops._cells.cloning import unbuilt_copy
from tfsafeops._cells.deep_copies import copyable
from tfsafeops._cells.holdings import holdings, is_cell, repeated_cells
from tfsafeops._cells.masks import plain
from tfsafeops._tf import callers
from tfsafeops._tf import cells as internals
from tfsafeops._tf.keras import require_keras
from tfsafeops._tf.wrappers import stock_stack
from tfsafeops.errors import InvalidArgumentError, SafetyWarning

_NAME_GIVEN_AWAY: MutableMapping[int, Any] = weakref.WeakValueDictionary()


def multi_rnn_cell(
    cells: Any,
    num_layers: Optional[int] = None,
    *,
    state_is_tuple: bool = True,
    share_weights: bool = False,
) -> Any:
    """Return a stock `MultiRNNCell` whose layers have distinct weights.

    Its variables have the names of `MultiRNNCell([make() for _ in range(num_layers)])`.

    Args:
        cells: A factory that takes no arguments, one cell to copy for each layer, or a list.
            A cell that a list or a factory gives only once is used as it is. One that it repeats,
            also inside wrappers, is replaced by copies.
        num_layers: The number of layers. A list needs none.
        state_is_tuple: As in `MultiRNNCell`.
        share_weights: Tie the layers on purpose: one cell serves all, and a list keeps its repeats.
    """
    require_keras("tso.multi_rnn_cell")
    num_layers = plain(num_layers)
    _check_num_layers(num_layers)
    layers = _listed(cells, num_layers, share_weights)
    tied = {position for group in repeated_cells(layers) for position in group}
    if not share_weights:
        # The original never becomes a layer, or two stacks made from it would share that layer.
        layers = [
            _stand_in(cell) if position in tied or cell is cells else cell
            for position, cell in enumerate(layers)
        ]
    elif len(layers) > 1 and not tied:
        callers.warn(
            "share_weights=True ties nothing, because the list repeats no cell. Pass one cell "
            "and num_layers.",
            SafetyWarning,
        )
    return copyable(stock_stack(layers, state_is_tuple, tied_on_purpose=share_weights))


def _check_num_layers(num_layers: Any) -> None:
    if isinstance(num_layers, bool):
        raise InvalidArgumentError(
            f"num_layers={num_layers} is a bool. The second argument is the number of layers; "
            f"write state_is_tuple={num_layers} to choose the form of the state."
        )
    is_count = isinstance(num_layers, numbers.Integral) and int(num_layers) > 0
    if num_layers is not None and not is_count:
        raise InvalidArgumentError(
            f"num_layers={num_layers!r} is not a number of layers. Pass an integer of at least 1."
        )


def _listed(cells: Any, num_layers: Optional[int], share_weights: bool) -> List[Any]:
    if callable(cells):
        if num_layers is None:
            raise InvalidArgumentError(
                "num_layers is missing, and cells is one cell or a factory. Pass the number of "
                "layers, as in tso.multi_rnn_cell(cell, 2), or a list of cells."
            )
        if is_cell(cells):
            return [cells] * num_layers
        if share_weights:
            return [_made_by(cells)] * num_layers
        return [_made_by(cells) for _ in range(num_layers)]
    layers = list(cells) if isinstance(cells, collections.abc.Iterable) else [cells]
    if not layers:
        raise InvalidArgumentError("cells is empty. Pass at least one cell.")
    for position, layer in enumerate(layers):
        if not is_cell(layer):
            raise InvalidArgumentError(
                f"cells holds {layer!r} at position {position}, which is not an RNN cell. Pass a "
                "list of cells, one cell, or a function that returns a new cell."
            )
    if num_layers not in (None, len(layers)):
        raise InvalidArgumentError(
            f"num_layers={num_layers}, but the list cells has {len(layers)}. Leave num_layers "
            "out, or pass one cell instead of a list."
        )
    return layers


def _made_by(factory: Callable[[], Any]) -> Any:
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise InvalidArgumentError(
            f"cells={factory!r} is taken for a factory, but needs arguments ({error}). Bind them, "
            "as in `lambda: LSTMCell(128)`."
        ) from None
    cell = factory()
    if not is_cell(cell):
        raise InvalidArgumentError(
            f"The factory cells returned {cell!r}, which is not an RNN cell. Make it return one."
        )
    return cell


def _stand_in(cell: Any) -> Any:
    """Copy `cell` so that Keras numbers the copies as if the original had never been made."""
    unclaimed = [
        part
        for part in holdings(cell)
        if internals.is_layer(part) and not part.built and id(part) not in _NAME_GIVEN_AWAY
    ]
    clone = unbuilt_copy(cell, names_to_keep=unclaimed)
    _NAME_GIVEN_AWAY.update((id(layer), layer) for layer in unclaimed)
    return clone
