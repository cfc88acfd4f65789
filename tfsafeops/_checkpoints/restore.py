"""Restoring checkpoints whose cells were tied, had other names, or had another form."""

import contextlib
from typing import Any, Dict, Iterable, List, Mapping, NamedTuple, Set, Tuple

import numpy as np

from tfsafeops._checkpoints.cell_weights import find_cells
from tfsafeops._checkpoints.conversion import Conversion, Partitions, conversions, has_a_stock_name
from tfsafeops._checkpoints.files import CheckpointFile
from tfsafeops._checkpoints.names import closest, same_or_renamed, tied_sources, unused_layers
from tfsafeops._tf import saving, tf
from tfsafeops._tf.cells import is_variable
from tfsafeops._tf.tensors import backing_variable
from tfsafeops.errors import CheckpointError, InvalidArgumentError

_MOST_LISTED = 6


class Restored(NamedTuple):
    """What `restore_checkpoint` did beyond matching equal names."""

    mapped: Dict[str, str]  # for each name that the checkpoint lacks, the one read in its place
    unused: List[str]  # the checkpoint's names that nothing was restored from


def restore_checkpoint(
    session: tf.Session, path: Any, *, var_list: Any = None, untie: bool = False
) -> Restored:
    """Restore variables as `Saver.restore` does, and also where the model has changed its form.

    It maps the names of older TensorFlows, converts the weights that cuDNN trained, and moves
    weights between RNN cells and Keras' recurrent layers in both directions.
    Every variable's value is read and checked before any is assigned.

    Args:
        session: The session whose variables to set. They need not be initialised.
        path: A checkpoint's prefix, one of its files, its directory, or a SavedModel's.
        var_list: As for `Saver`: a list, or a dict by saved name. By default, all that it saves.
        untie: Copy a tied layer or direction, with its optimizer slots, into those that the
            checkpoint lacks.

    Raises:
        CheckpointError: The checkpoint cannot be read, or does not fit the variables.
    """
    graph = getattr(session, "graph", None)
    if not (isinstance(graph, tf.Graph) and hasattr(session, "run")):
        raise InvalidArgumentError(
            f"session={session!r} is not a session. Call restore_checkpoint(session, path). For an "
            "eager model, build a copy in a tf.Graph, restore that in a tf.compat.v1.Session, and "
            "pass the values of its weights to set_weights."
        )
    with contextlib.ExitStack() as cleanup, graph.as_default():
        checkpoint = CheckpointFile(path, cleanup)
        variables, others = _targets(graph, var_list)
        cells = conversions(graph, variables, checkpoint, set(_spec_names(others)), untie)
        variables = {name: parts for name, parts in variables.items() if name not in cells.by_name}
        sources = _sources(variables, checkpoint, untie, cells.used)
        used = {*sources.values(), *cells.used, *_spec_names(others)}
        missing = [name for name in _spec_names(others) if name not in checkpoint.shapes]
        _check_present(dict.fromkeys(missing), checkpoint, used)
        if not isinstance(var_list, dict):
            _check_layers_are_used(checkpoint, {*sources.values(), *cells.paired})
        values = _read(variables, sources, checkpoint) + _converted(cells.by_name, checkpoint)
        if others:
            tf.train.Saver(others).restore(session, checkpoint.literal_prefix)
        _assign(session, values)
    sources.update({name: conversion.source for name, conversion in cells.by_name.items()})
    return Restored(
        mapped={name: source for name, source in sorted(sources.items()) if name != source},
        unused=sorted(checkpoint.shapes.keys() - used),
    )


def _targets(graph: tf.Graph, var_list: Any) -> Tuple[Partitions, List[Any]]:
    """Split `var_list` into variables and other saveable objects, such as lookup tables."""
    if var_list is None:
        var_list = tf.global_variables() + tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS)
    if isinstance(var_list, dict):
        var_list = {name: backing_variable(target) for name, target in var_list.items()}
    elif isinstance(var_list, (list, tuple)):
        var_list = list(map(backing_variable, var_list))
    advice = "Pass a list of the session's variables, or a dict of them by saved name."
    try:
        named = var_list if isinstance(var_list, dict) else saving.by_saved_name(var_list)
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"var_list cannot be restored: {error}. {advice}") from None
    if not named:
        raise InvalidArgumentError(f"There are no variables to restore. Build the model. {advice}")
    variables, others = {}, []
    for name, target in named.items():
        whole = isinstance(target, tf.Variable) or not isinstance(target, Iterable)
        parts = [target] if whole or tf.is_tensor(target) else list(target)
        if all(is_variable(part) and part.graph is graph for part in parts):
            variables[name] = parts
        elif hasattr(target, "specs"):
            others.append(target)
        else:
            raise InvalidArgumentError(
                f"var_list holds {target!r}, which is no variable of the session's graph. {advice}"
            )
    return variables, others


def _spec_names(saveables: List[Any]) -> List[str]:
    return [spec.name for saveable in saveables for spec in saveable.specs]


def _sources(
    variables: Partitions, checkpoint: CheckpointFile, untie: bool, converted: Set[str]
) -> Dict[str, str]:
    def fits(name: str, source: str) -> bool:
        shape = saving.whole_shape(variables[name][0])
        dtype = variables[name][0].dtype.base_dtype
        return (
            shape.is_compatible_with(checkpoint.shapes[source])
            and dtype == checkpoint.dtypes[source]
        )

    sources = same_or_renamed(variables, checkpoint.shapes)
    tied = tied_sources(sorted(variables.keys() - sources.keys()), checkpoint.shapes, fits)
    if tied and not untie:
        raise CheckpointError(
            f"The checkpoint {checkpoint.prefix} lacks {_listing(tied)}, but has an earlier layer "
            "or direction like theirs. If it was saved from one cell used several times, as in "
            "MultiRNNCell([cell] * n), pass untie=True to copy that cell's weights into each."
        )
    sources.update(tied)
    missing = {n: saving.whole_shape(variables[n][0]) for n in variables if n not in sources}
    _check_present(missing, checkpoint, {*sources.values(), *converted})
    misfits = [
        f"{name} is {variables[name][0].dtype.base_dtype.name} of shape "
        f"{saving.whole_shape(variables[name][0])}, but the saved {source} is "
        f"{checkpoint.dtypes[source].name} of shape {tuple(checkpoint.shapes[source])}"
        for name, source in sources.items()
        if not fits(name, source)
    ]
    if misfits:
        raise CheckpointError(
            f"The checkpoint {checkpoint.prefix} does not fit the model: "
            f"{_listing(misfits, '; ')}. Build the model with the sizes that it was saved with."
        )
    return sources


def _check_present(missing: Mapping[str, Any], checkpoint: CheckpointFile, used: Set[str]) -> None:
    """`missing` holds the shape of each name, or None where that is unknown."""
    if not missing:
        return
    candidates = checkpoint.shapes.keys() - used or checkpoint.shapes.keys()
    lines = [
        f"The checkpoint {checkpoint.prefix} lacks {_listing(missing)}. Leave these out of "
        "var_list, or pass var_list={saved name: variable}."
    ]
    if any("/opaque_kernel/" in name for name in candidates):
        lines.append(
            "The optimizer's slots for a cuDNN layer are opaque. To start them anew, initialise "
            "all variables and then restore with var_list=tf.trainable_variables()."
        )
    for name in sorted(missing)[:_MOST_LISTED]:
        lines.append(f"Closest to {name}{'' if missing[name] is None else f' {missing[name]}'}:")
        keys = closest(name, missing[name], {key: checkpoint.shapes[key] for key in candidates})
        lines += [f"  {key} {tuple(checkpoint.shapes[key])}" for key in keys]
    raise CheckpointError("\n".join(lines))


def _check_layers_are_used(checkpoint: CheckpointFile, used: Set[str]) -> None:
    # A layer that var_list merely leaves out still has variables in the graph.
    in_graph = same_or_renamed(saving.by_saved_name(tf.global_variables()), checkpoint.shapes)
    used = {*used, *in_graph.values()}
    for cell in find_cells(checkpoint.shapes, has_a_stock_name):
        if 0 < len(used.intersection(cell.names)) < len(cell.names):
            raise CheckpointError(
                f"The checkpoint {checkpoint.prefix} has {_listing(set(cell.names) - used)}, which "
                "the model's cell lacks, so it would compute something else. Build the cell with "
                "the options that it was saved with. To leave these weights out on purpose, pass "
                "var_list={saved name: variable}."
            )
    layers = unused_layers(checkpoint.shapes, used)
    if layers:
        raise CheckpointError(
            f"The checkpoint {checkpoint.prefix} has weights for {_listing(layers)}, which the "
            "model would leave unused, so it would compute something else. Its cells are tied, or "
            "too few: build them with tso.multi_rnn_cell or tso.clone_cell. To restore only some "
            "layers on purpose, pass var_list={saved name: variable}."
        )


def _read(
    variables: Partitions, sources: Dict[str, str], checkpoint: CheckpointFile
) -> List[Tuple[tf.Variable, np.ndarray]]:
    def value(part: tf.Variable, source: str) -> np.ndarray:
        spec = saving.slice_spec(part)
        # Each gets a copy, because a variable may adopt the buffer that it is fed.
        return np.array(checkpoint.read_slice(source, spec) if spec else checkpoint.read(source))

    return [(part, value(part, sources[name])) for name in variables for part in variables[name]]


def _converted(
    by_name: Dict[str, Conversion], checkpoint: CheckpointFile
) -> List[Tuple[tf.Variable, np.ndarray]]:
    values = []
    for name, (parts, source, value) in by_name.items():
        if parts[0].dtype.base_dtype != checkpoint.dtypes[source]:
            raise CheckpointError(
                f"{name} is {parts[0].dtype.base_dtype.name}, but the saved {source} is "
                f"{checkpoint.dtypes[source].name}. Build the model with that dtype."
            )
        values += [(part, np.array(saving.partition_of(value, part))) for part in parts]
    return values


def _assign(session: tf.Session, values: List[Tuple[tf.Variable, np.ndarray]]) -> None:
    """Feed the initializers, as `Variable.load` does, which works in a finalized graph too."""
    batches: List[Tuple[List[Any], Dict[str, np.ndarray]]] = []
    for variable, value in values:
        assignment = variable.initializer
        fed = assignment.inputs[1] if getattr(assignment, "inputs", None) else None
        if fed is None or not session.graph.is_feedable(fed):
            fed = tf.placeholder(variable.dtype.base_dtype, value.shape)
            assignment = variable.assign(fed)
        # Variables that share an initial value have to be fed in separate runs.
        if not batches or fed.name in batches[-1][1]:
            batches.append(([], {}))
        batches[-1][0].append(assignment)
        batches[-1][1][fed.name] = value
    for assignments, feed in batches:
        session.run(assignments, feed)


def _listing(items: Iterable[str], separator: str = ", ", limit: int = _MOST_LISTED) -> str:
    items = sorted(items)
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return separator.join(items[:limit]) + more
