"""Which of a model's cells gets the weights of which layer that cuDNN trained."""

import collections
import os
import re
from typing import Dict, Iterator, List, Mapping, NamedTuple, Optional, Set, Tuple

import numpy as np

from tfsafeops._checkpoints import cell_weights
from tfsafeops._checkpoints.cell_weights import (
    GATES,
    GRU,
    JOINED,
    KERAS,
    KERAS_CUDNN,
    LSTM,
    RNN,
    Cell,
)
from tfsafeops._checkpoints.files import CheckpointFile
from tfsafeops._checkpoints.model_cells import ModelCells, Shapes, keras_cell
from tfsafeops._checkpoints.names import same_or_renamed
from tfsafeops._tf import callers, saving, tf
from tfsafeops.errors import CheckpointError, SafetyWarning

Partitions = Dict[str, List[tf.Variable]]  # by saved name; most variables are one partition

_SAVED_KERNELS = {
    LSTM: re.compile(r"((?:.*/)?cudnn_compatible_lstm_cell(?:_\d+)?)/kernel"),
    GRU: re.compile(r"(.*)/candidate/hidden_projection/kernel"),
    RNN: re.compile(r"((?:.*/)?cudnn_rnn_(?:tanh|relu)(?:_\d+)?/.*/basic_rnn_cell)/kernel"),
}
# The scopes that TensorFlow and Keras name by themselves, from the layer inwards.
_AUTOMATIC_SCOPES = re.compile(
    r"(?<![^/])(cudnn_\w+|(forward_|backward_)?cu_dnn\w+|rnn|multi_rnn_cell|"
    r"(stack_)?bidirectional(_rnn)?(_\d+)?)(/.*)?$"
)
_AVERAGE = "/ExponentialMovingAverage"
_BY_HAND = "To pair them yourself, pass var_list={saved name: variable}."


class Conversion(NamedTuple):
    """What one variable gets."""

    partitions: List[tf.Variable]
    source: str
    value: np.ndarray


class Conversions(NamedTuple):
    by_name: Dict[str, Conversion]  # with the keys of var_list
    used: Set[str]  # the saved names that they are made from
    paired: Set[str]  # those, and the names of layers whose cells var_list leaves out


def conversions(
    graph: tf.Graph, wanted: Partitions, checkpoint: CheckpointFile, claimed: Set[str]
) -> Conversions:
    """Convert what `wanted` needs of the cuDNN layers, but for those that others have `claimed`."""
    result = Conversions({}, set(), set())
    saved = [cell for cell in _saved_cells(checkpoint.shapes) if claimed.isdisjoint(cell.names)]
    if not saved:
        return result
    listed = [part for parts in wanted.values() for part in parts]
    variables = saving.in_creation_order(tf.global_variables() + listed)
    model = ModelCells(graph, variables)
    own_names = {key: saving.saved_name(parts[0]) for key, parts in wanted.items()}

    named = dict(_named_pairs(saved, model.cells, own_names))
    found = same_or_renamed(variables, checkpoint.shapes)
    bare = [c for c in model.cells if c not in named and found.keys().isdisjoint(c.names)]
    taken = {*found.values(), *wanted}
    free = [cell for cell in saved if taken.isdisjoint(cell.names)]
    pairs = {**named, **_ordered_pairs(free, bare, set(own_names.values()))}

    for target, source in pairs.items():
        forget_bias = _forget_bias(model, source, target, checkpoint)
        if forget_bias is None:
            continue
        result.paired.update(source.names)
        asked = _asked_for(target, source, own_names, whole=target in named)
        for suffix, keys in asked.items():
            names = [name + suffix for name in source.names]
            is_weight = suffix in ("", _AVERAGE)  # and not an optimizer's slot
            if set(names) <= checkpoint.shapes.keys() and (is_weight or source.layout == JOINED):
                arrays = [checkpoint.read(name) for name in names]
                values = cell_weights.converted(arrays, source, target, forget_bias * is_weight)
                result.used.update(names)
                for key, at in keys.items():
                    origin = _origin(target.names[at], source) + suffix
                    parts = wanted.get(key) or variables[key]
                    result.by_name[key] = Conversion(parts, origin, values[at])
    return result


def _saved_cells(shapes: Shapes) -> List[Cell]:
    cells = []
    for name in shapes:
        keras = keras_cell(name, shapes)
        cells += [keras] if keras is not None and keras.layout == KERAS_CUDNN else []
        for kind, pattern in _SAVED_KERNELS.items():
            match = pattern.fullmatch(name)
            parts = cell_weights.GRU_PARTS if kind == GRU else cell_weights.PLAIN_PARTS
            names = tuple(f"{match.group(1)}/{part}" for part in parts) if match else ()
            if match and all(each in shapes for each in names) and len(shapes[names[0]]) == 2:
                rows, columns = shapes[names[0]]
                units = columns // (2 if kind == GRU else GATES[kind])
                cells.append(Cell(match.group(1), kind, JOINED, names, (rows - units, units)))
    return sorted(cells, key=_order_of_creation)


def _order_of_creation(cell: Cell) -> Tuple[int, List[int], bool]:
    """The layer's own number, the numbers of the scopes around and within it, the direction."""
    layer = re.search(r"(?:cudnn_(?!compatible)|cu_dnn)[a-z_]*?(?:_(\d+))?(?![^/])", cell.scope)
    numbers = [int(number) for number in re.findall(r"_(\d+)(?![^/])", cell.scope)]
    return int(layer and layer.group(1) or 0), numbers, cell.direction == "backward"


def _named_pairs(
    saved: List[Cell], cells: List[Cell], own_names: Mapping[str, str]
) -> Iterator[Tuple[Cell, Cell]]:
    """Yield each cell that has a saved layer's names, or that var_list gives one of them."""
    sources = {name: cell for cell in saved for name in cell.names}
    # An ordinary GRU is known by its first kernel alone, but must be refused for any weight.
    targets = {cell.scope: cell for cell in cells if cell.layout == JOINED}
    targets.update({name: cell for cell in cells for name in cell.names})
    for key, name in own_names.items():
        source = sources.get(key[: -len(_AVERAGE)] if key.endswith(_AVERAGE) else key)
        target = targets.get(name) or targets.get(name.rsplit("/", 2)[0])
        if source is not None and target is not None:
            yield target, source
        elif source is not None and key != name and key == source.names[-1] and source.kind == LSTM:
            callers.warn(
                f"{name} gets the bias of a cuDNN LSTM, but belongs to no stock cell. It is copied "
                "as it is, so its cell must add no forget bias.",
                SafetyWarning,
            )


def _ordered_pairs(saved: List[Cell], cells: List[Cell], listed: Set[str]) -> Dict[Cell, Cell]:
    """Pair the layers and the cells of each kind and scope, in the order of their creation."""
    groups: Dict[Tuple[str, str], List[Cell]] = collections.defaultdict(list)
    for cell in saved:
        groups[cell.kind, _AUTOMATIC_SCOPES.sub("", cell.scope).rstrip("/")].append(cell)
    members: Dict[Optional[Tuple[str, str]], List[Cell]] = collections.defaultdict(list)
    for cell in cells:
        members[_group_of(cell, groups, must_know=not listed.isdisjoint(cell.names))].append(cell)
    pairs = {}
    for group, sources in groups.items():
        asked = [cell for cell in members[group] if not listed.isdisjoint(cell.names)]
        targets = asked if len(asked) in (0, len(sources)) else members[group]
        if targets and len(targets) != len(sources):
            raise CheckpointError(
                f"cuDNN trained {len(sources)} {group[0]} cell(s), {', '.join(map(str, sources))}, "
                f"but the model has {len(targets)} for them: {', '.join(map(str, targets))}. Build "
                f"one cell for each layer and direction. {_BY_HAND}"
            )
        for target, source in zip(targets, sources):
            if target.direction != source.direction:
                raise CheckpointError(
                    f"By their order, {target} would get the weights of {source}, but their "
                    "directions differ. Each layer of a bidirectional cuDNN stack reads both "
                    "directions of the last: build it with stack_bidirectional_dynamic_rnn, or "
                    f"with a Bidirectional for each layer. {_BY_HAND}"
                )
            pairs[target] = source
    return pairs


def _group_of(
    cell: Cell, groups: Mapping[Tuple[str, str], List[Cell]], must_know: bool
) -> Optional[Tuple[str, str]]:
    def likeness(group: Tuple[str, str]) -> Tuple[int, bool, bool]:
        scopes = group[1].split("/") if group[1] else []
        shared = len(os.path.commonprefix([scopes, cell.scope.split("/")]))
        fits = any(source.sizes == cell.sizes for source in groups[group])
        return shared, fits, shared == len(scopes)

    ranked = sorted((group for group in groups if group[0] == cell.kind), key=likeness)[::-1]
    if len(ranked) < 2 or likeness(ranked[0]) != likeness(ranked[1]):
        return next(iter(ranked), None)
    if must_know:
        raise CheckpointError(
            f"{cell} could take the cuDNN weights under {ranked[0][1]!r} or those under "
            f"{ranked[1][1]!r}. Build it in a variable scope of that name. {_BY_HAND}"
        )
    return None


def _forget_bias(
    model: ModelCells, source: Cell, target: Cell, checkpoint: CheckpointFile
) -> Optional[float]:
    """Return what `target` adds to its forget gate, or None if it is to be restored as it is."""
    maths = model.maths(target, "Relu" if "cudnn_rnn_relu" in source.scope else "Tanh")
    if source.names == target.names and source.layout == target.layout:
        # An ordinary cell of that name may have saved it. Only a cuDNN layer saves its buffer too.
        around = re.sub(
            r"(?<![^/])(rnn/multi_rnn_cell|stack_bidirectional_rnn)/.*", "", source.scope
        )
        if f"{around}opaque_kernel" not in checkpoint.shapes:
            if maths.forget_bias:
                callers.warn(
                    f"{target.scope} has the name of cuDNN's weights, but forget_bias="
                    f"{maths.forget_bias:g}. If cuDNN trained them, pass forget_bias=0.",
                    SafetyWarning,
                )
            return None
        if not maths.forget_bias:
            return None
    if target.kind != source.kind or (target.sizes != source.sizes and not maths.obstacle):
        raise CheckpointError(
            f"The {target.kind} {target} does not fit cuDNN's {source.kind} {source}. Build the "
            "model with the cells and the sizes that it was saved with."
        )
    if maths.obstacle:
        raise CheckpointError(
            f"{target.scope} cannot compute what cuDNN's {source.scope} did: {maths.obstacle}."
        )
    return maths.forget_bias


def _asked_for(
    target: Cell, source: Cell, own_names: Mapping[str, str], whole: bool
) -> Dict[str, Dict[str, int]]:
    """Return, for the weights ("") and each kind of slot, which part each key of var_list is."""
    asked: Dict[str, Dict[str, int]] = collections.defaultdict(dict)
    for key, own in own_names.items():
        for at, name in enumerate(target.names):
            if own == name:
                asked[_AVERAGE if key.endswith(_AVERAGE) else ""][key] = at
            elif own.startswith(f"{name}/"):
                asked[own[len(name) :]][key] = at
    # A dict has no saved name to give to Keras' recurrent kernel.
    if whole and target.layout == KERAS and source.layout == JOINED:
        keys = asked[""] if "" in asked else asked[_AVERAGE]
        keys.update({name: at for at, name in enumerate(target.names) if at not in keys.values()})
    return asked


def _origin(name: str, source: Cell) -> str:
    """Return the saved name that most of the variable `name` comes from."""
    name = re.sub(r"_\d+$", "", name)
    same = [each for each in source.names if name.endswith(each[len(source.scope) :])]
    return same[0] if same else source.names[name.endswith("bias")]
