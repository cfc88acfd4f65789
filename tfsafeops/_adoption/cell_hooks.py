"""What the patch does for cells: it warns of ties, lets `copy.deepcopy` work, and fuses loops.

The package's own code for cells is imported when a hook first runs, because importing it chooses
the Keras. Under `tfsafeops run` the program may not have done that yet.
"""

import functools
import inspect
from typing import Any, Callable, ContextManager, Iterator

from tfsafeops._tf import callers, patching
from tfsafeops.errors import SafetyWarning


def checks() -> Iterator[ContextManager[None]]:
    for stack in ("MultiRNNCell", "StackedRNNCells"):
        yield patching.wrapped_in_keras_2(stack, "__init__", _check_stack)
    yield patching.wrapped_in_keras_2("RNNCell", "__deepcopy__", _copy_cell)
    for site in patching.BIDIRECTIONAL:
        yield patching.wrapped(site, _check_directions, exported=True)


def fast_rnn() -> Iterator[ContextManager[None]]:
    yield patching.wrapped(patching.DYNAMIC_RNN, _run_fused, exported=True)


def _run_fused(stock: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    from tfsafeops._layers.dynamic import dynamic_rnn

    return dynamic_rnn(*args, **kwargs)


def _copy_cell(stock: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    from tfsafeops._cells.deep_copies import deep_copy

    return deep_copy(functools.partial(stock, args[0]), *args, **kwargs)


def _check_stack(stock: Callable[..., None], args: tuple, kwargs: dict) -> None:
    from tfsafeops._cells.holdings import repeated_cells

    stock(*args, **kwargs)
    cells = inspect.signature(stock).bind(*args, **kwargs).arguments["cells"]
    for layers in repeated_cells(cells):
        _warn(
            f"Layers {', '.join(map(str, layers))} of this {type(args[0]).__name__} use one "
            f"{type(cells[layers[0]]).__name__}, so they share their weights. tso.patch() leaves "
            "them tied. For distinct weights use tso.multi_rnn_cell(cells); if the tie is meant, "
            "pass it share_weights=True."
        )


def _check_directions(stock: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    from tfsafeops._cells.holdings import repeated_cells

    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    if repeated_cells([given["cell_fw"], given["cell_bw"]]):
        _warn(
            f"cell_fw and cell_bw of this {stock.__name__} use one cell, so both directions share "
            "their weights. tso.patch() leaves them tied. For distinct weights pass "
            "cell_bw=tso.clone_cell(cell_fw)."
        )
    return stock(*args, **kwargs)


def _warn(message: str) -> None:
    """Blame the program's own line, unless it asked this library for the tie."""
    modules = (frame.f_globals.get("__name__", "") for frame in callers.library_frames())
    if not any(module.startswith("tfsafeops._cells.") for module in modules):
        callers.warn(message, SafetyWarning)
