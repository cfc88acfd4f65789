"""What a loop gives the equations at one step, forward and backward."""

import abc
from typing import Any, Callable, Dict, List, Optional, Sequence

from tfsafeops._recurrence.activations import Activated, Activation
from tfsafeops._recurrence.extras import EXTRA_AXES, WEIGHTS, Extras
from tfsafeops._tf import tf

Tensors = Sequence[tf.Tensor]
Reader = Callable[[Any], Any]


class _AnyStep:
    """Takes the weights apart once, before the loop, and the masks at each step."""

    def __init__(self, extras: Extras, norms: Sequence[range]) -> None:
        given = extras.given.items()
        constants = {name: tf.stop_gradient(each) for name, each in given if name not in WEIGHTS}
        self.extras = self._of_all_steps = extras._replace(**constants)
        self.peepholes = [] if extras.peepholes is None else tf.split(extras.peepholes, 3)
        # For each norm, [its gates, 1, units].
        self.gains, self.shifts = (
            []
            if each is None
            else tf.split(tf.reshape(each, [norms[-1].stop, 1, -1]), list(map(len, norms)))
            for each in (extras.gains, extras.shifts)
        )

    def _read_masks(self, time: Any) -> None:
        self.extras = Extras._make(
            slicer(each)(time) if axes.startswith("t") else each
            for each, axes in zip(self._of_all_steps, EXTRA_AXES)
        )


class ForwardStep(_AnyStep, abc.ABC):
    activation: Activation
    gate: Activation
    activate: Callable[[Activation, tf.Tensor], Activated]
    candidate_share: Optional[tf.Tensor] = None  # see `Equations.has_recurrent_bias`
    shows_output = True

    # What the step leaves for the backward pass, beside its slopes.
    values: List[tf.Tensor]  # what each product read, and then the projection
    notes: List[tf.Tensor]  # for `BackwardStep.recall`

    def _begin(self, time: Any) -> None:
        self._read_masks(time)
        self.values, self.notes = [], []

    @abc.abstractmethod
    def sums(self, product: int, value: tf.Tensor) -> Tensors:
        """Return a product's sums: `value`, masked, times each gate's kernel, plus its share."""

    def gates(
        self, product: int, value: tf.Tensor, activations: Sequence[Activation]
    ) -> List[Activated]:
        return list(map(self.activate, activations, self.sums(product, value)))

    def fork(self, tensor: tf.Tensor, uses: int) -> Tensors:
        """Return `tensor` once for each use, for loops that autodiff will add gradients in."""
        return [tensor] * uses


class BackwardStep(_AnyStep, abc.ABC):
    carried: List[tf.Tensor]  # the engine's own loop variables
    gate_slopes: Tensors
    other_slopes: Tensors

    # What the step finds, beside the gradients of the sums.
    of_others: List[tf.Tensor]  # of `candidate_share`, or of the projection's result
    of_vectors: Dict[str, Dict[int, tf.Tensor]]  # by name and part: [gates, batch, units]

    def __init__(self, extras: Extras, norms: Sequence[range]) -> None:
        super().__init__(extras, norms)
        # A matmul that transposes its weight at every step takes two to five times as long.
        self.back_projection = (
            None if extras.projection is None else tf.transpose(extras.projection)
        )

    def start(self, time: tf.Tensor) -> None:
        self._read_masks(time)
        self.of_others, self.of_vectors = [], {name: {} for name in self.extras.vectors}

    @abc.abstractmethod
    def recall(self) -> tf.Tensor:
        """Return the last of the forward step's notes that has not been recalled."""

    @abc.abstractmethod
    def through_sums(self, gates: range, of_sums: Tensors) -> tf.Tensor:
        """Return the gradient of a product's value, given those of its gates' sums."""

    def through_gates(self, gates: range, factors: Tensors) -> tf.Tensor:
        """The same, where each sum's gradient is its slope times its factor."""
        return self.through_sums(gates, self.scaled(gates, factors))

    def scaled(self, gates: Sequence[int], factors: Tensors) -> List[tf.Tensor]:
        return [self.gate_slopes[gate] * factor for gate, factor in zip(gates, factors)]

    @abc.abstractmethod
    def of_sums(self) -> Tensors:
        """Return the gradients of all sums, in the form in which the engine stacks them."""


def choose_rows(present: tf.Tensor, new: Tensors, old: Tensors) -> List[tf.Tensor]:
    # This kernel copies whole rows, which a broadcasting SelectV2 does not.
    return [tf.raw_ops.Select(condition=present, x=x, y=y) for x, y in zip(new, old)]


def slicer(sequence: Optional[tf.Tensor]) -> Reader:
    """Return a reader of `sequence[time]` that copies nothing."""

    def read(time: Any) -> tf.Tensor:
        begin = tf.expand_dims(time, 0)  # the kernel ignores the end, so no op works it out
        return tf.strided_slice(sequence, begin, begin, [1], shrink_axis_mask=1)

    return (lambda _: None) if sequence is None else read


def unstacker(sequence: Optional[tf.Tensor]) -> Reader:
    """Return a reader of `sequence[time]` whose gradient is linear in the length."""
    if sequence is None:
        return slicer(None)
    array = tf.TensorArray(sequence.dtype, tf.shape(sequence)[0], element_shape=sequence.shape[1:])
    return array.unstack(sequence).read
