"""The operands that make a variant of a cell. One that is None leaves its part of the step out."""

from typing import Any, Dict, NamedTuple

from tfsafeops._tf import tf


class Extras(NamedTuple):
    """`EXTRA_AXES` has the shapes. Users' graphs hold this order, and `ops.cc` follows it."""

    # Weights
    projection: Any = None
    peepholes: Any = None  # of the input, forget and output gate
    gains: Any = None  # of the layer norm of each gate, and then of an LSTM's c
    shifts: Any = None
    # Constants, which take no gradient
    cell_clip: Any = None
    projection_clip: Any = None
    candidate_masks: Any = None  # on the candidate, after its activation
    h_zoneout: Any = None  # the share of the old state that is kept
    c_zoneout: Any = None
    h_masks: Any = None  # on the state that is carried on, but not on the output
    c_masks: Any = None

    @property
    def given(self) -> Dict[str, tf.Tensor]:
        return {name: each for name, each in zip(self._fields, self) if each is not None}

    @property
    def vectors(self) -> Dict[str, tf.Tensor]:
        """The weights that act entry by entry."""
        return {name: each for name, each in self.given.items() if name in WEIGHTS[1:]}


WEIGHTS = Extras._fields[:4]

# The letters are explained at `operands.AXES`.
EXTRA_AXES = Extras("uh", "p", "n", "n", "", "", "tbu", "tbh", "tbu", "tbh", "tbu")
