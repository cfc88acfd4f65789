"""Each cell's step with all its variants, forward and backward, whichever loop runs it.

A step forward also gives its *slopes*: how its results depend on the gates' sums, element by
element. So a step backward is a few products and the matmuls, whatever the activations. What else
a variant needs, it leaves in *notes*, which the step backward recalls in the opposite order.
`_kernel/equations.h` is the same in C++.
"""

import abc
from typing import Callable, List, Optional, Sequence, Tuple

from tfsafeops._recurrence.activations import Activated, Activation
from tfsafeops._recurrence.steps import BackwardStep, ForwardStep, Tensors, choose_rows
from tfsafeops._tf import tf

Slopes = Callable[[], Tensors]  # one for each gate's sum, and then the cell's others


class Equations(abc.ABC):
    name: str  # part of the stored names of gradients
    state_names: Tuple[str, ...]  # the first is the output
    products: Tuple[range, ...]  # the gates that can be computed together, in turn
    wide_blocks: Tuple[range, ...]  # the gates whose weights have the same factors
    norms: Tuple[range, ...]  # the parts of the gains that are used together, in turn
    slope_order: Tuple[int, ...]  # as stored
    # If set, the last gate's product gets that bias, and the step gets the inputs' share apart.
    has_recurrent_bias = False

    @property
    def gates(self) -> int:
        return self.products[-1].stop

    def product_of(self, block: range) -> int:
        return next(k for k, gates in enumerate(self.products) if block.start in gates)

    def forward(
        self, now: ForwardStep, state: Tensors, present: Optional[tf.Tensor]
    ) -> Tuple[tf.Tensor, Tensors, Slopes]:
        """Return the output and the next state. Sequences that are not `present` keep theirs."""
        zoneouts, skips = (now.extras.h_zoneout, now.extras.c_zoneout), present is not None
        old = [now.fork(s, 1 + (z is not None) + skips) for s, z in zip(state, zoneouts)]
        new, slopes = self.step(now, [each[0] for each in old])
        new = [n if z is None else z * o[1] + (1 - z) * n for n, o, z in zip(new, old, zoneouts)]
        if skips:
            new = choose_rows(present, new, [each[-1] for each in old])
        h = now.fork(new[0], 1 + now.shows_output)
        return h[-1], _scaled([h[0], *new[1:]], (now.extras.h_masks, now.extras.c_masks)), slopes

    def backward(
        self,
        then: BackwardStep,
        later: Tensors,
        of_output: Optional[tf.Tensor],
        present: Optional[tf.Tensor],
        zeros: Tensors,
    ) -> Tensors:
        """Undo `forward`, given the gradients from `later` steps and of this step's output."""
        later = _scaled(later, (then.extras.h_masks, then.extras.c_masks))
        if of_output is not None:
            later = [later[0] + of_output, *later[1:]]
        given = later if present is None else choose_rows(present, later, zeros)
        zoneouts = (then.extras.h_zoneout, then.extras.c_zoneout)
        found = self.step_back(then, _scaled(given, [z if z is None else 1 - z for z in zoneouts]))
        found = [f if z is None else f + z * g for f, g, z in zip(found, given, zoneouts)]
        return found if present is None else choose_rows(present, found, later)

    @abc.abstractmethod
    def step(self, now: ForwardStep, state: Tensors) -> Tuple[Tensors, Slopes]:
        """Return the new state, before zoneout."""

    @abc.abstractmethod
    def step_back(self, then: BackwardStep, gradients: Tensors) -> Tensors:
        """Return the gradients of the state before."""

    def _open(
        self, now: ForwardStep, product: int, value: tf.Tensor, activations: Sequence[Activation]
    ) -> List[Activated]:
        """Return a product's gates."""
        now.values.append(value)
        if not now.gains:
            return now.gates(product, value, activations)
        sums = _normalized(now, self.norms, product, now.sums(product, value))
        return list(map(now.activate, activations, sums))

    def _through(self, then: BackwardStep, product: int, factors: Tensors) -> tf.Tensor:
        """Return the gradient of a product's value. Each gate's is its slope times its factor."""
        gates = self.products[product]
        if not then.gains:
            return then.through_gates(gates, factors)
        of_sums = _unnormalized(then, self.norms, product, then.scaled(gates, factors))
        return then.through_sums(gates, of_sums)


class _Lstm(Equations):
    """The variants come in the order of `tf.contrib.rnn.LayerNormLSTMCell`."""

    name = "LSTM"
    state_names = ("h", "c")
    products = wide_blocks = (range(4),)
    norms = (range(4), range(4, 5))
    slope_order = (0, 1, 2, 4, 3, 5)

    def step(self, now: ForwardStep, state: Tensors) -> Tuple[Tensors, Slopes]:
        (h, c), peepholes = state, now.peepholes
        gate = _unchanged if peepholes else now.gate
        opened = self._open(now, 0, h, [gate, gate, now.activation, gate])
        (i, by_i), (f, by_f), _, (o, by_o) = opened
        g, by_g = _dropped(now, opened[2])
        if peepholes:
            c, for_i, for_f = now.fork(c, 3)
            i, by_i = now.activate(now.gate, i + peepholes[0] * for_i)
            f, by_f = now.activate(now.gate, f + peepholes[1] * for_f)
            now.notes.append(c)
        (new_c,) = _normalized(now, self.norms, 1, [f * c + i * g])
        new_c = _clipped(now, new_c, now.extras.cell_clip)
        new_c, to_show, *for_o = now.fork(new_c, 2 + bool(peepholes))
        if peepholes:
            o, by_o = now.activate(now.gate, o + peepholes[2] * for_o[0])
            now.notes.append(new_c)
        shown, by_c = now.activate(now.activation, to_show)
        new_h = o * shown
        if now.extras.projection is not None:
            now.values.append(new_h)
            new_h = tf.matmul(new_h, now.extras.projection)
            new_h = _clipped(now, new_h, now.extras.projection_clip)

        def slopes() -> Tensors:
            of_gates, c_by_c, h_by_c = [by_i(g), by_f(c), by_g(i), by_o(shown)], f, by_c(o)
            if peepholes:
                c_by_c = c_by_c + of_gates[0] * peepholes[0] + of_gates[1] * peepholes[1]
                h_by_c = h_by_c + of_gates[3] * peepholes[2]
            return [*of_gates, c_by_c, h_by_c]

        return [new_h, new_c], slopes

    def step_back(self, then: BackwardStep, gradients: Tensors) -> Tensors:
        (dh, dc), (c_by_c, h_by_c) = gradients, then.other_slopes
        if then.back_projection is not None:
            dh = _unclipped(then, dh, then.extras.projection_clip)
            then.of_others.append(dh)
            dh = tf.matmul(dh, then.back_projection)
        if then.peepholes:
            then.of_vectors["peepholes"][1] = tf.stack(then.scaled([3], [dh * then.recall()]))
        dc = _unclipped(then, dc + dh * h_by_c, then.extras.cell_clip)
        (dc,) = _unnormalized(then, self.norms, 1, [dc])
        if then.peepholes:
            then.of_vectors["peepholes"][0] = tf.stack(
                then.scaled([0, 1], [dc * then.recall()] * 2)
            )
        return [self._through(then, 0, [dc, dc, dc, dh]), c_by_c * dc]


class _Gru(Equations):
    """The reset gate scales the state that the candidate's product reads."""

    name = "GRU"
    state_names = ("h",)
    products: Tuple[range, ...] = (range(2), range(2, 3))
    wide_blocks = norms = (range(2), range(2, 3))
    slope_order = (0, 1, 2, 3, 4)

    def step(self, now: ForwardStep, state: Tensors) -> Tuple[Tensors, Slopes]:
        h, to_reset, to_keep = now.fork(state[0], 3)
        (z, by_z), (r, by_r) = self._open(now, 0, h, [now.gate, now.gate])
        (opened,) = self._open(now, 1, r * to_reset, [now.activation])
        candidate, by_candidate = _dropped(now, opened)
        new_h, gap = _mixed(now, to_keep, candidate, z)
        return [new_h], lambda: [by_z(gap), by_r(h), by_candidate(1 - z), z, r]

    def step_back(self, then: BackwardStep, gradients: Tensors) -> Tensors:
        (dh,), (z, r) = gradients, then.other_slopes
        of_reset = self._through(then, 1, [dh])
        return [z * dh + r * of_reset + self._through(then, 0, [dh, of_reset])]


class _ResetAfterGru(_Gru):
    """The reset gate scales the candidate's product."""

    name = "ResetAfterGRU"
    products = (range(3),)
    has_recurrent_bias = True

    def step(self, now: ForwardStep, state: Tensors) -> Tuple[Tensors, Slopes]:
        h, to_keep = now.fork(state[0], 2)
        (z, by_z), (r, by_r), (product, _) = self._open(now, 0, h, [now.gate, now.gate, _unchanged])
        (total,) = _normalized(now, self.norms, 1, [now.candidate_share + r * product])
        candidate, by_candidate = _dropped(now, now.activate(now.activation, total))
        new_h, gap = _mixed(now, to_keep, candidate, z)

        def slopes() -> Tensors:
            by_total = by_candidate(1 - z)
            if now.gains:  # no slope reaches across a norm, so these two end at its input
                return [by_z(gap), by_r(product), r, z, by_total]
            return [by_z(gap), by_r(by_total * product), by_total * r, z, by_total]

        return [new_h], slopes

    def step_back(self, then: BackwardStep, gradients: Tensors) -> Tensors:
        (dh,), (z, by_total) = gradients, then.other_slopes
        then.of_others += _unnormalized(then, self.norms, 1, [by_total * dh])
        factor = then.of_others[0] if then.gains else dh
        return [z * dh + self._through(then, 0, [dh, factor, factor])]


def _mixed(
    now: ForwardStep, h: tf.Tensor, candidate: tf.Tensor, z: tf.Tensor
) -> Tuple[tf.Tensor, tf.Tensor]:
    """Return `z * h + (1 - z) * candidate`, and its slope in `z`."""
    start, to_subtract = now.fork(candidate, 2)
    gap = h - to_subtract
    return start + z * gap, gap


def _dropped(now: ForwardStep, candidate: Activated) -> Activated:
    mask, (value, by_sum) = now.extras.candidate_masks, candidate
    return candidate if mask is None else (value * mask, lambda factor: by_sum(factor * mask))


def _clipped(now: ForwardStep, value: tf.Tensor, limit: Optional[tf.Tensor]) -> tf.Tensor:
    if limit is None:
        return value
    clipped = tf.maximum(tf.minimum(value, limit), -limit)
    now.notes.append(tf.cast(tf.equal(value, clipped), value.dtype))
    return clipped


def _unclipped(then: BackwardStep, gradient: tf.Tensor, limit: Optional[tf.Tensor]) -> tf.Tensor:
    return gradient if limit is None else gradient * then.recall()


def _normalized(now: ForwardStep, norms: Sequence[range], norm: int, sums: Tensors) -> Tensors:
    """Layer norm, on as many of `sums` as that norm has gains for."""
    if not now.gains:
        return sums
    count = len(norms[norm])
    whole, for_mean = now.fork(tf.stack(sums[:count], -3), 2)
    centered, for_variance = now.fork(whole - _mean(for_mean), 2)
    epsilon = 1e-3 if whole.dtype == tf.float16 else 1e-12  # as tf.contrib.layers.layer_norm
    scale = tf.rsqrt(_mean(tf.square(for_variance)) + epsilon)
    normal = centered * scale
    now.notes += [normal, scale]
    return [*tf.unstack(normal * now.gains[norm] + now.shifts[norm], count, -3), *sums[count:]]


def _unnormalized(
    then: BackwardStep, norms: Sequence[range], norm: int, gradients: Tensors
) -> Tensors:
    if not then.gains:
        return gradients
    count, scale, normal = len(norms[norm]), then.recall(), then.recall()
    given = then.of_vectors["shifts"][norm] = tf.stack(gradients[:count])
    then.of_vectors["gains"][norm] = given * normal
    of_normal = given * then.gains[norm]
    found = scale * (of_normal - _mean(of_normal) - normal * _mean(of_normal * normal))
    return [*tf.unstack(found, count), *gradients[count:]]


def _mean(value: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(value, -1, keepdims=True)


def _scaled(state: Tensors, factors: Sequence[Optional[tf.Tensor]]) -> List[tf.Tensor]:
    return [each if factor is None else each * factor for each, factor in zip(state, factors)]


def _unchanged(z: tf.Tensor) -> tf.Tensor:
    return z


LSTM_CELL, GRU_CELL, RESET_AFTER_GRU_CELL = CELLS = (_Lstm(), _Gru(), _ResetAfterGru())
