"""How an op with a hand-written gradient describes itself to the one-pass method.

The op's owner registers a description under the gradient's fixed name, so that imported graphs are
understood too.
"""

import enum
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple, Union

from tfsafeops._tf import tf
from tfsafeops._tf.fixed_gradients import Gradients


class Role(enum.Enum):
    """What a tensor is, if it has no example axis."""

    SHARED = enum.auto()  # a weight or a setting that all examples read
    INTERNAL = enum.auto()  # computed from the op's other inputs; it takes no gradient


class WeightFactors(NamedTuple):
    """A block of columns of a weight's gradient, not yet summed over steps and examples.

    The block is `einsum("tbm,tbn->mn", left, right)` and starts at `column`. A bias has no
    `left`, and its block is `einsum("tbn->n", right)`. The last axes have static sizes.
    With a `time_axis` of 1, each "tb" is "bt".
    """

    left: Optional[tf.Tensor]
    right: tf.Tensor
    column: int = 0
    time_axis: int = 0


Axes = Sequence[Union[int, Role]]


class FusedOp(NamedTuple):
    """An op that keeps examples apart.

    `input_axes` and `output_axes` give each tensor's example axis, whose size is exactly the
    op's batch size. `backward(op, output_gradients)` builds what the registered gradient does,
    and also returns, by input index, the factors of each shared input that takes a gradient.
    A step of one of the `causal_outputs` reads no later step of any input.
    """

    input_axes: Callable[[tf.Operation], Axes]
    output_axes: Callable[[tf.Operation], Axes]
    backward: Callable[[tf.Operation, Gradients], Tuple[Gradients, Dict[int, List[WeightFactors]]]]
    causal_outputs: Tuple[int, ...] = ()


FUSED_OPS: Dict[str, FusedOp] = {}
