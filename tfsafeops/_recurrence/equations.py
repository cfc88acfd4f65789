"""Each cell's step, forward and backward, whichever loop runs it.

A step forward also gives its *slopes*: how its results depend on the gates' sums, element by
element. So a step backward is a few products and the matmuls, whatever the activations.
"""

import abc
from typing import Callable, List, Optional, Sequence, Tuple

from tfsafeops._recurrence.activations import Activated, Activation
from tfsafeops._tf import tf

Tensors = Sequence[tf.Tensor]
Slopes = Callable[[], Tensors]  # one for each gate's sum, and then the cell's others


class Step(abc.ABC):
    """What a loop gives the equations at one step forward."""

    activation: Activation
    gate: Activation
    activate: Callable[[Activation, tf.Tensor], Activated]
    candidate_share: Optional[tf.Tensor] = None  # see `Cell.has_recurrent_bias`

    @abc.abstractmethod
    def gates(
        self, product: int, value: tf.Tensor, activations: Sequence[Activation]
    ) -> List[Activated]:
        """Return the gates of a product: `value`, masked, times their kernel, plus their shares."""

    def fork(self, tensor: tf.Tensor, uses: int) -> Tensors:
        """Return `tensor` once for each use, for loops that autodiff will add gradients in."""
        return [tensor] * uses


class StepBack(abc.ABC):
    """What a loop gives the equations at one step backward."""

    other_slopes: Tensors

    @abc.abstractmethod
    def through(self, product: int, factors: Tensors) -> tf.Tensor:
        """Return the gradient of a product's value. Each gate's is its slope times its factor."""


class Cell(abc.ABC):
    name: str  # part of the stored names of gradients
    state_names: Tuple[str, ...]  # the first is the output
    products: Tuple[range, ...]  # the gates that can be computed together, in turn
    wide_blocks: Tuple[range, ...]  # the gates whose weights have the same factors
    slope_order: Tuple[int, ...]  # as stored
    # If set, the last gate's product gets that bias, and the step gets the inputs' share apart.
    has_recurrent_bias = False

    @property
    def gates(self) -> int:
        return self.products[-1].stop

    def product_of(self, block: range) -> int:
        return next(k for k, gates in enumerate(self.products) if block.start in gates)

    @abc.abstractmethod
    def step(self, now: Step, state: Tensors) -> Tuple[Tensors, Slopes]:
        """Return the next state."""

    @abc.abstractmethod
    def step_back(self, then: StepBack, gradients: Tensors) -> Tuple[Tensors, Tensors]:
        """Return the gradients of the state before, and of `candidate_share` if there is one."""


class _Lstm(Cell):
    name = "LSTM"
    state_names = ("h", "c")
    products = wide_blocks = (range(4),)
    slope_order = (0, 1, 2, 4, 3, 5)

    def step(self, now: Step, state: Tensors) -> Tuple[Tensors, Slopes]:
        h, c = state
        activations = [now.gate, now.gate, now.activation, now.gate]
        (i, by_i), (f, by_f), (g, by_g), (o, by_o) = now.gates(0, h, activations)
        new_c, to_show = now.fork(f * c + i * g, 2)
        shown, by_c = now.activate(now.activation, to_show)
        return [o * shown, new_c], lambda: [by_i(g), by_f(c), by_g(i), by_o(shown), f, by_c(o)]

    def step_back(self, then: StepBack, gradients: Tensors) -> Tuple[Tensors, Tensors]:
        (dh, dc), (c_by_c, h_by_c) = gradients, then.other_slopes
        dc = dc + dh * h_by_c
        return [then.through(0, [dc, dc, dc, dh]), c_by_c * dc], []


class _Gru(Cell):
    """The reset gate scales the state that the candidate's product reads."""

    name = "GRU"
    state_names = ("h",)
    products: Tuple[range, ...] = (range(2), range(2, 3))
    wide_blocks = (range(2), range(2, 3))
    slope_order = (0, 1, 2, 3, 4)

    def step(self, now: Step, state: Tensors) -> Tuple[Tensors, Slopes]:
        h, to_reset, to_keep = now.fork(state[0], 3)
        (z, by_z), (r, by_r) = now.gates(0, h, [now.gate, now.gate])
        ((candidate, by_candidate),) = now.gates(1, r * to_reset, [now.activation])
        new_h, gap = _mixed(now, to_keep, candidate, z)
        return [new_h], lambda: [by_z(gap), by_r(h), by_candidate(1 - z), z, r]

    def step_back(self, then: StepBack, gradients: Tensors) -> Tuple[Tensors, Tensors]:
        (dh,), (z, r) = gradients, then.other_slopes
        of_reset = then.through(1, [dh])
        return [z * dh + r * of_reset + then.through(0, [dh, of_reset])], []


class _ResetAfterGru(_Gru):
    """The reset gate scales the candidate's product."""

    name = "ResetAfterGRU"
    products = (range(3),)
    has_recurrent_bias = True

    def step(self, now: Step, state: Tensors) -> Tuple[Tensors, Slopes]:
        h, to_keep = now.fork(state[0], 2)
        (z, by_z), (r, by_r), (product, _) = now.gates(0, h, [now.gate, now.gate, _unchanged])
        candidate, by_candidate = now.activate(now.activation, now.candidate_share + r * product)
        new_h, gap = _mixed(now, to_keep, candidate, z)

        def slopes() -> Tensors:
            by_share = by_candidate(1 - z)
            return [by_z(gap), by_r(by_share * product), by_share * r, z, by_share]

        return [new_h], slopes

    def step_back(self, then: StepBack, gradients: Tensors) -> Tuple[Tensors, Tensors]:
        (dh,), (z, by_share) = gradients, then.other_slopes
        return [z * dh + then.through(0, [dh, dh, dh])], [by_share * dh]


def _mixed(
    now: Step, h: tf.Tensor, candidate: tf.Tensor, z: tf.Tensor
) -> Tuple[tf.Tensor, tf.Tensor]:
    """Return `z * h + (1 - z) * candidate`, and its slope in `z`."""
    start, to_subtract = now.fork(candidate, 2)
    gap = h - to_subtract
    return start + z * gap, gap


def _unchanged(z: tf.Tensor) -> tf.Tensor:
    return z


LSTM_CELL, GRU_CELL, RESET_AFTER_GRU_CELL = CELLS = (_Lstm(), _Gru(), _ResetAfterGru())
