"""Which saved name belongs to which variable, across renamed cells and untied layers."""

import collections
import difflib
import re
from typing import Any, Callable, Dict, Iterable, List, Mapping, NamedTuple, Optional, Set, Tuple

from tfsafeops.errors import CheckpointError

# What cells were called before TensorFlow 1.0, and their weights before 1.2.
_RENAMINGS = [
    (re.compile(f"(?<![^/])(?:{old})(?![^/])"), new)
    for old, new in [
        ("BiRNN[_/]FW", "bidirectional_rnn/fw"),
        ("BiRNN[_/]BW", "bidirectional_rnn/bw"),
        ("RNN", "rnn"),
        ("MultiRNNCell", "multi_rnn_cell"),
        (r"Cell(\d+)", r"cell_\1"),
        ("BasicRNNCell", "basic_rnn_cell"),
        ("BasicLSTMCell", "basic_lstm_cell"),
        ("LayerNormBasicLSTMCell", "layer_norm_basic_lstm_cell"),
        ("GRUCell/Gates", "gru_cell/gates"),
        ("GRUCell/Candidate", "gru_cell/candidate"),
        ("LSTMCell/W_0", "lstm_cell/kernel"),
        ("LSTMCell/B", "lstm_cell/bias"),
        ("LSTMCell/W_P_0", "lstm_cell/projection/kernel"),
        ("LSTMCell/W_F_diag", "lstm_cell/w_f_diag"),
        ("LSTMCell/W_I_diag", "lstm_cell/w_i_diag"),
        ("LSTMCell/W_O_diag", "lstm_cell/w_o_diag"),
        ("EmbeddingWrapper", "embedding_wrapper"),
        ("InputProjectionWrapper", "input_projection_wrapper"),
        ("OutputProjectionWrapper", "output_projection_wrapper"),
        ("Linear/Matrix|weights", "kernel"),
        ("Linear/Bias|biases", "bias"),
        ("recurrent_weights", "recurrent_kernel"),
    ]
]
# These wrappers used to call their cell outside their own scope.
_SCOPE_AROUND_A_CELL = re.compile(
    r"(?<![^/])(embedding|input_projection|output_projection)_wrapper/"
    r"(?!(embedding|kernel|bias)(?![^/]))"
)
_POSITION = re.compile(r"(?<![^/])(?:cell_(\d+)|fw|bw)(?=/)")
_KERAS_NUMBER = re.compile(r"(?<=_cell)_\d+(?=/)")  # a copied Keras cell is lstm_cell_1
_LATER_KERAS_LAYER = re.compile(r"(.*/recurrent_kernel)_\d+")  # Keras 1.15's stack has one scope


class _Layer(NamedTuple):
    """A scope within stacks and directions."""

    scope: str
    family: str  # the scope without its positions
    positions: Tuple[int, ...]


def modern(name: str) -> str:
    for old, new in _RENAMINGS:
        name = old.sub(new, name)
    return name


def _unwrapped(name: str) -> str:
    return _SCOPE_AROUND_A_CELL.sub("", modern(name))


def _by_layer(names: Iterable[str]) -> Dict[_Layer, Dict[str, str]]:
    """Return each layer's names, by what follows its scope."""
    layers: Dict[_Layer, Dict[str, str]] = collections.defaultdict(dict)
    for name in names:
        modern = _unwrapped(name)
        found = list(_POSITION.finditer(modern))
        if found:
            scope, rest = modern[: found[-1].end()], modern[found[-1].end() :]
            positions = tuple(int(each.group(1) or each.group() == "bw") for each in found)
            layer = _Layer(scope, _POSITION.sub("*", f"{scope}/"), positions)
            short = _KERAS_NUMBER.sub("", rest)
            layers[layer][rest if short in layers[layer] else short] = name
    return layers


def same_or_renamed(wanted: Iterable[str], saved: Iterable[str]) -> Dict[str, str]:
    """Return the saved name of each of `wanted` that has one."""
    wanted, saved = set(wanted), set(saved)
    sources = {name: name for name in wanted & saved}
    for spelling in (modern, _unwrapped):
        unclaimed = _grouped(saved - set(sources.values()), spelling)
        for spelled, names in _grouped(wanted - sources.keys(), spelling).items():
            # A model may hold one cell in several wrappers, where the checkpoint has only one.
            if len(unclaimed[spelled]) == 1 and (len(names) == 1 or spelling is modern):
                sources.update(dict.fromkeys(names, unclaimed[spelled][0]))
    return sources


def _grouped(names: Set[str], spelling: Callable[[str], str]) -> Dict[str, List[str]]:
    groups: Dict[str, List[str]] = collections.defaultdict(list)
    for name in names:
        groups[spelling(name)].append(name)
    return groups


def closest(name: str, shape: Any, saved: Mapping[str, List[int]], count: int = 3) -> List[str]:
    """Return the likeliest of the `saved` names for a variable, whichever version spelled them."""

    def distance(key: str) -> Tuple[bool, bool, float]:
        is_slot = key.rpartition("/")[0] in saved  # an optimizer's, which has its variable's shape
        fits = shape is not None and shape.is_compatible_with(saved[key])
        return is_slot, not fits, -difflib.SequenceMatcher(None, modern(key), modern(name)).ratio()

    return sorted(sorted(saved), key=distance)[:count]


def tied_sources(
    missing: Iterable[str], saved: Iterable[str], fits: Callable[[str, str], bool]
) -> Dict[str, str]:
    """Return, for the names in layers that were not saved, those of the layer they were tied to.

    A tied cell has the names of its first use, so that is an earlier layer or direction.
    """
    missing, saved = set(missing), set(saved)
    saved_layers = _by_layer(saved)
    sources = _tied_keras_sources(missing, saved)
    for layer, names in _by_layer(missing).items():
        if layer in saved_layers:
            continue
        candidates = {
            other: {name: theirs[rest] for rest, name in names.items()}
            for other, theirs in saved_layers.items()
            if other.family == layer.family
            and all(a <= b for a, b in zip(other.positions, layer.positions))
            and names.keys() <= theirs.keys()
        }
        fitting = [
            other for other, found in candidates.items() if all(map(fits, found, found.values()))
        ]
        origin = _nearest(layer, fitting) if fitting else next(iter(candidates), None)
        if origin is not None:
            sources.update(candidates[origin])
    return sources


def _tied_keras_sources(missing: Set[str], saved: Set[str]) -> Dict[str, str]:
    """Map the numbered weights of a Keras 1.15 stack that was saved with a single cell."""

    def stacks(names: Set[str]) -> Set[str]:
        later = filter(None, map(_LATER_KERAS_LAYER.fullmatch, names))
        return {match.group(1) for match in later}

    sources = {}
    for first in (stacks(missing) & saved) - stacks(saved):
        scope = re.escape(first.rpartition("/")[0])
        number = re.compile(rf"((?<![^/]){scope}/(?:kernel|recurrent_kernel|bias))_\d+(?![^/])")
        sources.update({name: number.sub(r"\1", name) for name in missing if number.search(name)})
    return {name: source for name, source in sources.items() if source in saved}


def _nearest(layer: _Layer, candidates: List[_Layer]) -> Optional[_Layer]:
    def distance(other: _Layer) -> int:
        return sum(a != b for a, b in zip(other.positions, layer.positions))

    least = min(map(distance, candidates))
    nearest = [other for other in candidates if distance(other) == least]
    if len(nearest) > 1:
        raise CheckpointError(
            f"The checkpoint has no layer {layer.scope}, and does not show whether it was tied to "
            f"{' or '.join(sorted(other.scope for other in nearest))}. Restore that layer in a "
            "call of its own, with var_list={saved name: variable}."
        )
    return nearest[0]


def unused_layers(saved: Iterable[str], used: Set[str]) -> List[str]:
    """Return the saved layers of which nothing is used, in stacks of which something is."""
    saved = set(saved)
    later = filter(None, map(_LATER_KERAS_LAYER.fullmatch, saved - used))
    unused = [match.group() for match in later if match.group(1) in used]
    in_use = {
        layer: not used.isdisjoint(names.values()) for layer, names in _by_layer(saved).items()
    }
    families = {layer.family for layer in in_use if in_use[layer]}
    unused += [layer.scope for layer in in_use if layer.family in families and not in_use[layer]]
    return sorted(unused)
