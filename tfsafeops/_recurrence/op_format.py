"""How the fused op lies in a graph. Users' exports hold this, so a change needs a new name.

- An `IdentityN` whose gradient is `OpFormat.name`. Its inputs are the `Results` and then the
  `Operands`, with an empty vector for each that is absent. The `Extras` are among them only if
  there are any. Its note names the activations.
- Beside it, a plain `IdentityN` of the last h, the `sizes` and the `ForwardRecord`, if there is one
  yet. Nothing reads it, so a run that takes no gradient computes no record.
"""

from typing import Any, List, NamedTuple, Optional, Sequence, Tuple

from tfsafeops._recurrence.activations import label, labelled
from tfsafeops._recurrence.equations import Equations
from tfsafeops._recurrence.extras import Extras
from tfsafeops._recurrence.operands import (
    AXES,
    Engine,
    ForwardRecord,
    Operands,
    RecurrenceSpec,
    Results,
)
from tfsafeops._recurrence.window import Window
from tfsafeops._tf import tf
from tfsafeops.errors import UnsupportedGraphError


class OpFormat(NamedTuple):
    engine: Engine
    cell: Equations
    time_major: bool
    has_extras: bool

    @property
    def name(self) -> str:
        cell = self.cell.name + "WithExtras" * self.has_extras
        return f"Tfsafeops{self.engine.name}{'TimeMajor' * self.time_major}{cell}V1"

    @property
    def results(self) -> int:
        return 1 + len(self.cell.state_names)

    @property
    def axes(self) -> List[str]:
        """Return the letters of each of the op's inputs, as in `AXES`."""
        state, first = AXES.state[: self.results - 1], "tb" if self.time_major else "bt"
        return self.flat(
            Results(f"{first}h", state), AXES._replace(inputs=f"{first}f", state=state)
        )

    def flat(self, results: Results, operands: Operands) -> List[Any]:
        """Return whatever stands for each of the op's inputs, in their order."""
        inputs, state, kernel, recurrent_kernel, bias, recurrent_bias, *rest, extras = operands
        weights = [kernel, recurrent_kernel, bias, *[recurrent_bias] * self.cell.has_recurrent_bias]
        rest += extras if self.has_extras else ()
        return [results.sequence, *results.state, inputs, *state, *weights, *rest]

    def nested(self, flat: Sequence[Any]) -> Tuple[Results, Operands]:
        count = self.results
        own = [flat[count], list(flat[count + 1 : 2 * count]), *flat[2 * count :]]
        if not self.cell.has_recurrent_bias:
            own.insert(Operands._fields.index("recurrent_bias"), None)
        end = Operands._fields.index("extras")
        operands = Operands._make([*own[:end], Extras(*own[end:])])
        return Results(flat[0], list(flat[1:count])), operands

    def swapped(self, sequence: Optional[tf.Tensor]) -> Any:
        """Turn a sequence of the layer into one of the engine, or back."""
        agree = self.time_major == (self.engine.time_axis == 0)
        return sequence if agree or sequence is None else self.engine.swap(sequence)

    def window(self, operands: Operands) -> Window:
        return Window(operands.present if self.engine.is_windowed else None, 1 - self.time_major)

    def spec(self, note: str, sequence: bool) -> RecurrenceSpec:
        activations = [labelled(name) for name in note.split()]
        if len(activations) != 2 or not all(activations):
            raise UnsupportedGraphError(
                f"This derivative of a tso {self.cell.name} layer needs its activations, which the "
                "graph does not hold: it was imported, or rewritten by vectorized_map or jacobian. "
                "Call the layer in this program, or build it with unroll=True."
            )
        activation, gate = activations
        assert activation is not None and gate is not None
        return RecurrenceSpec(self.cell, activation, gate, sequence, self.time_major)

    def restore_shapes(self, results: Results, operands: Operands, sizes: tf.Tensor) -> None:
        _, features, units, input_gates, recurrent_gates, *outputs = sizes.shape.as_list()
        known = {
            "f": features,
            "u": units,
            "h": outputs[0] if outputs else units,
            "w": self.cell.gates * units,
            "i": input_gates,
            "r": recurrent_gates,
            "p": 3 * units,
            "n": self.cell.norms[-1].stop * units,
        }
        for tensor, axes in zip(self.flat(results, operands), self.axes):
            if tensor is not None:
                tensor.set_shape([known.get(letter) for letter in axes])

    def beside(self, op: tf.Operation) -> Tuple[tf.Tensor, Optional[ForwardRecord]]:
        """Return the sizes and the record that `keep_beside` left for the fused `op`."""
        kept = ops_beside(op)
        if not kept:
            raise UnsupportedGraphError(
                f"The layer '{op.name}' cannot be differentiated: this graph was pruned for "
                "inference, which removed what the backward pass reads. Use the graph from before "
                "the pruning."
            )
        _, sizes, *record = kept[0].inputs
        end = 1 + len(self.nested(with_gaps(op.inputs))[1].like_values(self.cell))
        return sizes, ForwardRecord(record[0], record[1:end], record[end:]) if record else None


def keep_beside(results: Results, sizes: tf.Tensor, record: Optional[ForwardRecord]) -> None:
    kept = [] if record is None else tf.nest.flatten(record)
    tf.identity_n([results.state[0], sizes, *kept], name="record")


def ops_beside(op: tf.Operation) -> List[tf.Operation]:
    """Return the ops that `keep_beside` built for the fused `op`. No edge leads from it to them."""
    kept = [(each, h) for h in op.inputs[1:2] for each in h.consumers() if each is not op]
    return [each for each, h in kept if each.type == "IdentityN" and each.inputs[0] is h]


def note_of(spec: RecurrenceSpec) -> str:
    return f"{label(spec.activation)} {label(spec.gate)}"


def sizes_of(operands: Operands) -> tf.Tensor:
    """Hold the static sizes in an empty constant's shape. Imports and v2 loops lose others."""
    masks = (operands.input_masks, operands.recurrent_masks)
    gates = [1 if each is None else int(each.shape[1]) for each in masks]
    shape = [0, int(operands.kernel.shape[0]), operands.units, *gates]
    shape += [operands.outputs] * bool(operands.extras.given)
    return tf.constant([], operands.kernel.dtype, shape)


def with_gaps_filled(tensors: Sequence[Optional[tf.Tensor]], dtype: tf.DType) -> List[tf.Tensor]:
    absent = tf.zeros([0], dtype)
    return [absent if each is None else each for each in tensors]


def with_gaps(tensors: Sequence[tf.Tensor]) -> List[Any]:
    return [None if each.shape.rank == 1 and each.shape[0] == 0 else each for each in tensors]
