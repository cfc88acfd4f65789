"""Whether a model's cell can compute what a saved one did."""

import math
from typing import Iterator, Optional

from tfsafeops._checkpoints.cell_weights import GRU, JOINED, KERAS, LSTM, RNN, CellWeights
from tfsafeops._layers.notes import Behaviour
from tfsafeops._tf import callers
from tfsafeops.errors import CheckpointError, SafetyWarning

_RESETS = {
    True: "it applies the reset gate before the recurrent product, and the saved cell after it. No "
    "weights make the two equal. Use a Keras GRU or GRUCell with reset_after=True and "
    'recurrent_activation="sigmoid", or tf.contrib.cudnn_rnn.CudnnCompatibleGRUCell',
    False: "it applies the reset gate after the recurrent product, and the saved cell before it. "
    "No weights make the two equal. Use a Keras GRU with reset_after=False, or a GRUCell",
}


def check_agreement(
    source: CellWeights, theirs: Optional[Behaviour], target: CellWeights, ours: Optional[Behaviour]
) -> float:
    """Return what the source adds to its forget gate by itself, less what the target does.

    A behaviour is None if no graph shows it.
    """
    saved = "cuDNN's" if source.is_of_cudnn else "the saved"
    is_assumed = theirs is None
    if theirs is None:
        forget_bias = float(source.kind == LSTM and source.layout == JOINED)
        theirs = (ours or Behaviour())._replace(gate="sigmoid", forget_bias=forget_bias)
    obstacle = None
    if target.kind == source.kind:
        obstacle = next(_obstacles(source, theirs, target, ours), None)
    if target.kind != source.kind or (target.sizes != source.sizes and not obstacle):
        raise CheckpointError(
            f"The {target.kind} {target} does not fit {saved} {source.kind} {source}. Build the "
            "model with the cells and the sizes that it was saved with."
        )
    if obstacle or ours is None:
        obstacle = obstacle or "it is never called, so its settings are unknown. Call it first"
        raise CheckpointError(
            f"{target.scope} cannot compute what {saved} {source.scope} did: {obstacle}."
        )
    if is_assumed:
        assumed = "forget_bias=1.0" if theirs.forget_bias else 'the gates\' activation "sigmoid"'
        callers.warn(
            f"The checkpoint has no graph of {source.scope} in a .meta file, so its settings could "
            f"not be checked. It is taken to have had {assumed}, and otherwise those of "
            f"{target.scope}.",
            SafetyWarning,
        )
    elif ours.activation is None:
        callers.warn(
            f"The activations of {source.scope} and {target.scope} are none of the usual ones, so "
            "they could not be compared. Make sure that they are the same function.",
            SafetyWarning,
        )
    return theirs.forget_bias - ours.forget_bias


def _obstacles(
    source: CellWeights, theirs: Behaviour, target: CellWeights, ours: Optional[Behaviour]
) -> Iterator[str]:
    """Yield each difference, with what to build instead."""
    is_layer = target.layout == KERAS
    if target.has_layer_norm != source.has_layer_norm:
        yield _differs("layer norm", "layer_norm", source.has_layer_norm)
    if is_layer and not {"bias", "beta"} & set(target.parts):
        yield "it has no bias. Pass use_bias=True"
    if target.kind == GRU and target.resets_after != source.resets_after:
        if source.layout == KERAS and "bias" not in source.parts:
            yield "the saved layer has no bias, which would show its reset_after"
        yield _RESETS[source.resets_after]
    if target.projection != source.projection:
        yield _differs("projection", "projection" if is_layer else "num_proj", source.projection)
    if target.has_peepholes != source.has_peepholes:
        argument = "peepholes" if is_layer else "use_peepholes"
        yield _differs("peepholes", argument, source.has_peepholes)
    if ours is None:
        return
    if theirs.gate != "sigmoid" or math.isnan(theirs.forget_bias):
        yield "the saved one's gates are no stock cell's: sigmoids, with a number as forget_bias"
    if (ours.activation, ours.gate) != (theirs.activation, "sigmoid"):
        arguments = f'activation="{theirs.activation}"' if theirs.activation else "its activation"
        if is_layer and target.kind != RNN:
            yield f'it has other activations. Pass {arguments} and recurrent_activation="sigmoid"'
        yield f"it has another activation, or the gates of no stock cell. Pass {arguments}"
    if math.isnan(ours.forget_bias):
        yield "its forget_bias is a tensor. Pass a number"
    if not _same(ours.cell_clip, theirs.cell_clip):
        yield _differs("clipping", "cell_clip", _rounded(theirs.cell_clip))
    if not _same(ours.projection_clip, theirs.projection_clip):
        argument = "projection_clip" if is_layer else "proj_clip"
        yield _differs("clipping", argument, _rounded(theirs.projection_clip))


def _differs(feature: str, argument: str, saved_value: object) -> str:
    return f"the two differ in their {feature}. Build it with {argument}={saved_value}"


def _same(first: Optional[float], second: Optional[float]) -> bool:
    """A graph holds the number in the cell's precision."""
    if first is None or second is None:
        return first is second
    return math.isclose(first, second, rel_tol=1e-6)


def _rounded(bound: Optional[float]) -> Optional[float]:
    return None if bound is None else float(f"{bound:.7g}")
