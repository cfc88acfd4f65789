"""The recurrence in ordinary ops, for `unroll=True` and for what the fused op cannot express."""

from typing import Callable, List, Optional

from tfsafeops._rnn.lstm_step import (
    Operands,
    Results,
    Settings,
    Step,
    choose_rows,
    columns,
    gate_inputs,
    new_array,
    project,
    scan,
    unpack,
)
from tfsafeops._tf import tf

Fork = Callable[[tf.Tensor, int], List[tf.Tensor]]


class _Cell:
    """One step. `fork(tensor, n)` gives a tensor once for each of its `n` uses."""

    def __init__(self, operands: Operands, settings: Settings, fork: Fork) -> None:
        self._kernels = columns(operands.recurrent_kernel, operands.blocks)
        self._masks = unpack(operands.recurrent_masks)
        self._act, self._gate, self._fork = settings.activation, settings.gate, fork

    def __call__(
        self, shares: List[tf.Tensor], present: Optional[tf.Tensor], h: tf.Tensor, c: tf.Tensor
    ) -> List[tf.Tensor]:
        blocks, skips = len(shares), int(present is not None)
        hs, cs = self._fork(h, blocks + skips), self._fork(c, 1 + skips)
        reads = hs[:blocks]
        if self._masks:
            masks = list(self._masks) * (blocks // len(self._masks))
            reads = [read * mask for read, mask in zip(reads, masks)]
        i, f, g, o = gate_inputs(shares, reads, self._kernels)
        c, shown = self._fork(self._gate(f) * cs[0] + self._gate(i) * self._act(g), 2)
        h = self._gate(o) * self._act(shown)
        if present is None:
            return [h, c]
        return [choose_rows(present, h, hs[-1]), choose_rows(present, c, cs[-1])]


def plain(operands: Operands, settings: Settings, unroll: bool) -> Results:
    def swapped(sequence: tf.Tensor) -> tf.Tensor:
        return sequence if settings.time_major else tf.transpose(sequence, [1, 0, 2])

    recurrence = _unrolled if unroll else _looped
    sequence, h, c = recurrence(operands._replace(inputs=swapped(operands.inputs)), settings)
    return Results(None if sequence is None else swapped(sequence), h, c)


def _unrolled(operands: Operands, settings: Settings) -> Results:
    cell = _Cell(operands, settings, lambda tensor, uses: [tensor] * uses)
    length = int(operands.inputs.shape[0])
    shares = zip(*[tf.unstack(share, length) for share in project(operands, operands.blocks)])
    present = [None] * length if operands.present is None else tf.unstack(operands.present, length)
    h, c, outputs = operands.h, operands.c, []
    for shares_now, present_now in zip(shares, present):
        h, c = cell(list(shares_now), present_now, h, c)
        outputs.append(h)
    return Results(tf.stack(outputs) if settings.sequence else None, h, c)


def _looped(operands: Operands, settings: Settings) -> Results:
    cell = _Cell(operands, settings, _copies)
    length = tf.shape(operands.inputs)[0]
    shares = [
        tf.TensorArray(share.dtype, length, element_shape=share.shape[1:]).unstack(share)
        for share in project(operands, operands.blocks)
    ]

    def step(time: tf.Tensor, state: List[tf.Tensor]) -> Step:
        present = None if operands.present is None else operands.present[time]
        h, c = cell([share.read(time) for share in shares], present, *state)
        h, *outputs = _copies(h, 1 + settings.sequence)
        return [h, c], outputs

    arrays = [new_array(operands.h, length)] if settings.sequence else []
    (h, c), arrays = scan(step, [operands.h, operands.c], arrays, length, maximum_iterations=length)
    return Results(arrays[0].stack()[1:] if settings.sequence else None, h, c)


def _copies(tensor: tf.Tensor, uses: int) -> List[tf.Tensor]:
    """Fork so that stock `tf.gradients` adds the uses' gradients by a `Sum`, not by an `AddN`."""
    return [tensor] if uses == 1 else tf.unstack(tf.tile(tf.expand_dims(tensor, 0), [uses, 1, 1]))
