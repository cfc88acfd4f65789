"""Weights for the cells and layers that a checkpoint holds in another form."""

import collections
import re
from typing import Dict, List, Mapping, NamedTuple, Optional, Set

import numpy as np

from tfsafeops._checkpoints import layouts, pairing
from tfsafeops._checkpoints.agreement import check_agreement
from tfsafeops._checkpoints.behaviours import GraphReader
from tfsafeops._checkpoints.cell_weights import JOINED, KERAS_CUDNN, CellWeights, find_cells
from tfsafeops._checkpoints.files import CheckpointFile
from tfsafeops._checkpoints.names import same_or_renamed, tied_sources
from tfsafeops._checkpoints.pairing import AVERAGE
from tfsafeops._layers import notes
from tfsafeops._tf import callers, saving, tf
from tfsafeops.errors import SafetyWarning

Partitions = Dict[str, List[tf.Variable]]  # by saved name; most variables are one partition

_STOCK_LSTM = re.compile(
    r"(.*/)?((cudnn_compatible_|(layer_norm_)?(basic_)?)lstm|lstm_fused)_cell(_\d+)?"
)


class Conversion(NamedTuple):
    """What one variable gets."""

    partitions: List[tf.Variable]
    source: str
    value: np.ndarray


class Conversions(NamedTuple):
    by_name: Dict[str, Conversion]  # with the keys of var_list
    used: Set[str]  # the saved names that they are made from
    paired: Set[str]  # those, and the names of layers whose cells var_list leaves out


def has_a_stock_name(lstm: CellWeights) -> bool:
    return bool(_STOCK_LSTM.fullmatch(lstm.scope))


def conversions(
    graph: tf.Graph, wanted: Partitions, checkpoint: CheckpointFile, claimed: Set[str], untie: bool
) -> Conversions:
    """Convert what `wanted` needs of the saved cells, but for those that others have `claimed`."""
    result = Conversions({}, set(), set())
    own_names = {key: saving.saved_name(parts[0]) for key, parts in wanted.items()}
    saved = find_cells(checkpoint.shapes, lambda _: True)
    have_own_names = all(key == own and key in checkpoint.shapes for key, own in own_names.items())
    if not saved or (have_own_names and not any(cell.is_of_cudnn for cell in saved)):
        return result
    listed = [part for parts in wanted.values() for part in parts]
    variables = saving.in_creation_order(tf.global_variables() + listed)
    model = GraphReader(graph.as_graph_def(), graph.get_collection(notes.COLLECTION))
    meta_graph = checkpoint.meta_graph()
    saved_notes = meta_graph.collection_def[notes.COLLECTION].bytes_list.value
    before = GraphReader(meta_graph.graph_def, saved_notes)

    saved = [
        cell
        for cell in find_cells(checkpoint.shapes, lambda cell: _is_lstm(cell, before))
        if claimed.isdisjoint(cell.names)
    ]
    pairs = _pairs(
        saved, before, _model_cells(variables, model), variables, own_names, checkpoint, untie
    )
    for target, source in pairs.items():
        forget_bias = _forget_bias(source, before, target, model, checkpoint)
        if forget_bias is None:
            continue
        result.paired.update(source.names)
        is_named = any(own in target.names and key != own for key, own in own_names.items())
        for suffix, keys in _asked_for(target, source, own_names, is_named).items():
            names = [name + suffix for name in source.names]
            is_slot = suffix not in ("", AVERAGE)
            if set(names) - checkpoint.shapes.keys() or (is_slot and source.layout == KERAS_CUDNN):
                continue
            arrays = [checkpoint.read(name) for name in names]
            values = layouts.converted(arrays, source, target, forget_bias, is_slot)
            result.used.update(names)
            for key, at in keys.items():
                origin = _origin(target.parts[at], source) + suffix
                parts = wanted.get(key) or variables[key]
                result.by_name[key] = Conversion(parts, origin, values[at])
    return result


def _is_lstm(cell: CellWeights, graph: GraphReader) -> bool:
    """A dense layer has a kernel and a bias too."""
    return has_a_stock_name(cell) or graph.behaviour(cell) is not None


def _model_cells(variables: Partitions, model: GraphReader) -> List[CellWeights]:
    shapes = {name: saving.whole_shape(parts[0]) for name, parts in variables.items()}
    known = {name: shape.as_list() for name, shape in shapes.items() if shape.is_fully_defined()}
    cells = find_cells(known, lambda cell: _is_lstm(cell, model))
    return [cell for cell in cells if cell.layout != KERAS_CUDNN]


def _pairs(
    saved: List[CellWeights],
    before: GraphReader,
    cells: List[CellWeights],
    variables: Partitions,
    own_names: Mapping[str, str],
    checkpoint: CheckpointFile,
    untie: bool,
) -> Dict[CellWeights, CellWeights]:
    """Return the source of each of the model's `cells` that has one."""

    def fits(name: str, source: str) -> bool:
        return saving.whole_shape(variables[name][0]).is_compatible_with(checkpoint.shapes[source])

    named = dict(pairing.named_pairs(saved, cells, own_names))
    found = same_or_renamed(variables, checkpoint.shapes)
    given = {own: key for key, own in own_names.items() if key in checkpoint.shapes}
    found.update({own: key for own, key in given.items() if not key.endswith(AVERAGE)})
    if untie:
        missing = set(own_names.values()) - found.keys()
        found.update(tied_sources(missing, checkpoint.shapes, fits))
    bare = [cell for cell in cells if cell not in named and found.keys().isdisjoint(cell.names)]
    taken = {*found.values(), *own_names}
    free = [cell for cell in saved if taken.isdisjoint(cell.names) and cell not in named.values()]
    free = pairing.in_order_of_creation(free, before.order)
    return {**named, **pairing.ordered_pairs(free, bare, set(own_names.values()), untie)}


def _forget_bias(
    source: CellWeights,
    before: GraphReader,
    target: CellWeights,
    model: GraphReader,
    checkpoint: CheckpointFile,
) -> Optional[float]:
    """Return what to add to the forget gate's bias, or None to restore `target` as it is."""
    ours = model.behaviour(target)
    if source.names == target.names and source.layout == target.layout:
        # An ordinary cell of that name may have saved it. Only a cuDNN layer saves its buffer too.
        around = re.sub(
            r"(?<![^/])(rnn/multi_rnn_cell|stack_bidirectional_rnn)/.*", "", source.scope
        )
        if ours is None or not ours.forget_bias:
            return None
        if f"{around}opaque_kernel" not in checkpoint.shapes:
            callers.warn(
                f"{target.scope} has the name of cuDNN's weights, but forget_bias="
                f"{ours.forget_bias:g}. If cuDNN trained them, pass forget_bias=0.",
                SafetyWarning,
            )
            return None
    theirs = before.behaviour(source)
    if theirs is None and source.is_of_cudnn:
        theirs = notes.Behaviour("relu" if "cudnn_rnn_relu" in source.scope else "tanh")
    return check_agreement(source, theirs, target, ours)


def _asked_for(
    target: CellWeights, source: CellWeights, own_names: Mapping[str, str], whole: bool
) -> Dict[str, Dict[str, int]]:
    """Return, for the weights ("") and each kind of slot, which part each key of var_list is."""
    asked: Dict[str, Dict[str, int]] = collections.defaultdict(dict)
    for key, own in own_names.items():
        for at, name in enumerate(target.names):
            if own == name:
                asked[AVERAGE if key.endswith(AVERAGE) else ""][key] = at
            elif own.startswith(f"{name}/"):
                asked[own[len(name) :]][key] = at
    # The two have other parts, so a dict cannot name them all.
    if whole and (target.layout == JOINED) != (source.layout == JOINED):
        keys = asked[""] if "" in asked else asked[AVERAGE]
        keys.update({name: at for at, name in enumerate(target.names) if at not in keys.values()})
    return asked


def _origin(part: str, source: CellWeights) -> str:
    """Return the saved name that most of a cell's `part` comes from."""
    if part in source.parts:
        return source.name_of(part)

    def role(part: str) -> str:
        pattern = r"^projection|peephole|diag|gamma|beta|bias"
        return next(iter(re.findall(pattern, part)), "kernel").replace("diag", "peephole")

    alike = (name for other, name in zip(source.parts, source.names) if role(other) == role(part))
    return next(alike, source.names[0])
