"""Which of a model's cells gets the weights of which saved cell, where their names differ."""

import collections
import os
import re
from typing import Any, Dict, Iterator, List, Mapping, NamedTuple, Optional, Set, Tuple

from tfsafeops._checkpoints.cell_weights import LSTM, CellWeights
from tfsafeops._tf import callers
from tfsafeops.errors import CheckpointError, SafetyWarning

AVERAGE = "/ExponentialMovingAverage"

# The scopes that TensorFlow and Keras name by themselves, from the layer inwards.
_AUTOMATIC_SCOPES = re.compile(
    r"(?<![^/])((cudnn_\w+|cu_dnn\w+|(forward|backward)_\w+|fw|bw|rnn(_\d+)?|multi_rnn_cell|"
    r"(stack_)?bidirectional(_rnn)?(_\d+)?)(/.*)?|((lstm|gru|simple_rnn)(_\d+)?/)?\w+_cell(_\d+)?|"
    r"(lstm|gru|simple_rnn)(_\d+)?)$"
)
_LAYERS_NUMBER = re.compile(r"(?:cudnn_(?!compatible)|cu_dnn)[a-z_]*?(?:_(\d+))?(?![^/])")
_BY_HAND = "To pair them yourself, pass var_list={saved name: variable}."


class _Group(NamedTuple):
    """Saved cells that differ only in their positions."""

    scope: str
    kind: str
    layout: Optional[str]  # None for cuDNN's


def converts(source: CellWeights, target: CellWeights) -> bool:
    """Between two cells, or two layers, the names decide as they do for any variable."""
    return source.is_of_cudnn or source.layout != target.layout


def named_pairs(
    saved: List[CellWeights], cells: List[CellWeights], own_names: Mapping[str, str]
) -> Iterator[Tuple[CellWeights, CellWeights]]:
    """Yield each cell that has a saved cell's names, or that var_list gives one of them."""
    sources = {name: cell for cell in saved for name in cell.names}
    targets = {name: cell for cell in cells for name in cell.names}
    for key, name in own_names.items():
        source = sources.get(key[: -len(AVERAGE)] if key.endswith(AVERAGE) else key)
        if source is None:
            continue
        if name in targets:
            if converts(source, targets[name]):
                yield targets[name], source
        elif key != name and key == source.names[-1] and source.kind == LSTM and source.is_of_cudnn:
            callers.warn(
                f"{name} gets the bias of a cuDNN LSTM, but belongs to no stock cell. It is copied "
                "as it is, so its cell must add no forget bias.",
                SafetyWarning,
            )


def in_order_of_creation(saved: List[CellWeights], order: Mapping[str, int]) -> List[CellWeights]:
    """`order` is that of the saved graph's ops. Without it, the numbers in the names tell."""

    def numbers(cell: CellWeights) -> Any:
        layer = _LAYERS_NUMBER.search(cell.scope)
        # Keras numbers its cells through, so those of two directions differ.
        scopes = re.sub(r"(?<![^/])[a-z_]+_cell_\d+$", "", cell.scope).split("/")
        found = [int(number) for scope in scopes for number in re.findall(r"_(\d+)$", scope) or [0]]
        within = [int(n) for n in re.findall(r"_(\d+)(?![^/])", cell.names[0])]
        return int(layer and layer.group(1) or 0), found, cell.direction == "backward", within

    if all(cell.names[0] in order and not cell.is_of_cudnn for cell in saved):
        return sorted(saved, key=lambda cell: order[cell.names[0]])
    return sorted(saved, key=numbers)


def ordered_pairs(
    saved: List[CellWeights], cells: List[CellWeights], listed: Set[str], untie: bool
) -> Dict[CellWeights, CellWeights]:
    """Pair the saved cells and the model's of each kind and scope, in the order of the lists."""
    groups: Dict[_Group, List[CellWeights]] = collections.defaultdict(list)
    for cell in saved:
        layout = None if cell.is_of_cudnn else cell.layout
        groups[_Group(_users_scope(cell, cells), cell.kind, layout)].append(cell)
    members: Dict[Optional[_Group], List[CellWeights]] = collections.defaultdict(list)
    for cell in cells:
        members[_group_of(cell, groups, must_know=not listed.isdisjoint(cell.names))].append(cell)
    pairs = {}
    for group, sources in groups.items():
        asked = [cell for cell in members[group] if not listed.isdisjoint(cell.names)]
        targets = asked if len(asked) in (0, len(sources)) else members[group]
        if untie and len(sources) == 1 and group.layout is not None:
            pairs.update(dict.fromkeys(targets, sources[0]))
            continue
        if targets and len(targets) != len(sources):
            raise CheckpointError(
                f"{'The checkpoint has' if group.layout else 'cuDNN trained'} {len(sources)} "
                f"{group.kind} cell(s), {', '.join(map(str, sources))}, but the model has "
                f"{len(targets)} for them: {', '.join(map(str, targets))}. Build one cell for each "
                f"layer and direction. {_BY_HAND}"
            )
        for target, source in zip(targets, sources):
            if target.direction != source.direction:
                raise CheckpointError(
                    f"By their order, {target} would get the weights of {source}, but their "
                    "directions differ. Each layer of a bidirectional stack of cuDNN's or Keras' "
                    "reads both directions of the last: build it with "
                    "stack_bidirectional_dynamic_rnn, or with a Bidirectional for each layer. "
                    f"{_BY_HAND}"
                )
            pairs[target] = source
    return pairs


def _users_scope(saved: CellWeights, cells: List[CellWeights]) -> str:
    """Scopes such as layer_0 and layer_1 count as one, unless the model has them too."""
    scopes = _AUTOMATIC_SCOPES.sub("", saved.scope).rstrip("/").split("/")
    in_model = {scope for cell in cells for scope in cell.scope.split("/")}
    return "/".join(each if each in in_model else re.sub(r"_?\d+$", "", each) for each in scopes)


def _group_of(
    cell: CellWeights, groups: Mapping[_Group, List[CellWeights]], must_know: bool
) -> Optional[_Group]:
    def likeness(group: _Group) -> Tuple[int, bool, bool]:
        scopes = group.scope.split("/") if group.scope else []
        shared = len(os.path.commonprefix([scopes, cell.scope.split("/")]))
        fits = any(source.sizes == cell.sizes for source in groups[group])
        return shared, fits, shared == len(scopes)

    possible = (g for g in groups if g.kind == cell.kind and converts(groups[g][0], cell))
    ranked = sorted(possible, key=likeness)[::-1]
    if len(ranked) < 2 or likeness(ranked[0]) != likeness(ranked[1]):
        return next(iter(ranked), None)
    if must_know:
        raise CheckpointError(
            f"{cell} could take the weights under {ranked[0].scope!r} or those under "
            f"{ranked[1].scope!r}. Give it a name or a variable scope like theirs. {_BY_HAND}"
        )
    return None
