"""The loop over time, and how a step is skipped."""

from typing import Any, Callable, List, Optional, Tuple

from tfsafeops._backprop.sums import safe_sums
from tfsafeops._recurrence.equations import Cell, Slopes, Step, StepBack, Tensors
from tfsafeops._tf import tf

Advance = Tuple[Tensors, Tensors]  # the next state, and one value for each array
Reader = Callable[[tf.Tensor], Any]


def step_forward(
    cell: Cell, now: Step, state: Tensors, present: Optional[tf.Tensor]
) -> Tuple[Tensors, Slopes]:
    """Step the sequences that are `present`, and keep the others' state."""
    if present is None:
        return cell.step(now, state)
    used, kept = zip(*(now.fork(each, 2) for each in state))
    new, slopes = cell.step(now, used)
    return choose_rows(present, new, kept), slopes


def step_backward(
    cell: Cell,
    then: StepBack,
    later: Tensors,
    of_output: Optional[tf.Tensor],
    present: Optional[tf.Tensor],
    zeros: tf.Tensor,
) -> Tuple[Tensors, Tensors]:
    """Undo `step_forward`, given the gradients from `later` steps and of this step's output."""
    if of_output is not None:
        later = [later[0] + of_output, *later[1:]]
    if present is None:
        return cell.step_back(then, later)
    earlier, of_share = cell.step_back(then, choose_rows(present, later, [zeros] * len(later)))
    return choose_rows(present, earlier, later), of_share


def choose_rows(present: tf.Tensor, new: Tensors, old: Tensors) -> List[tf.Tensor]:
    # This kernel copies whole rows, which a broadcasting SelectV2 does not.
    return [tf.raw_ops.Select(condition=present, x=x, y=y) for x, y in zip(new, old)]


def slicer(sequence: Optional[tf.Tensor]) -> Reader:
    """Return a reader of `sequence[time]` that copies nothing."""

    def read(time: tf.Tensor) -> tf.Tensor:
        begin = tf.expand_dims(time, 0)  # the kernel ignores the end, so no op works it out
        return tf.strided_slice(sequence, begin, begin, [1], shrink_axis_mask=1)

    return (lambda _: None) if sequence is None else read


def unstacker(sequence: Optional[tf.Tensor]) -> Reader:
    """Return a reader of `sequence[time]` whose gradient is linear in the length."""
    if sequence is None:
        return slicer(None)
    array = tf.TensorArray(sequence.dtype, tf.shape(sequence)[0], element_shape=sequence.shape[1:])
    return array.unstack(sequence).read


def scan(
    step: Callable[[tf.Tensor, Tensors], Advance],
    state: Tensors,
    firsts: Tensors,
    length: tf.Tensor,
    *,
    reverse: bool = False,
    differentiable: bool = False,
) -> Tuple[List[tf.Tensor], List[tf.Tensor]]:
    """Loop `step(time, state)`. Return the last state, and a stack for each of `firsts`.

    The values of step `time` go to entry `time + 1`. The first entry can hold the state before all
    steps, and lets an array be stacked even if there were none.
    """

    def body(count: tf.Tensor, old: List[tf.Tensor], filled: List[tf.TensorArray]) -> Any:
        following = count - 1 if reverse else count + 1
        time, entry = (following, count) if reverse else (count, following)
        new, values = step(time, list(old))
        for before, after in zip(old, new):
            after.set_shape(before.shape)
        return following, list(new), [a.write(entry, value) for a, value in zip(filled, values)]

    arrays = [_new_array(first, length) for first in firsts]
    start, end = (length, tf.constant(0)) if reverse else (tf.constant(0), length)
    is_before = tf.greater if reverse else tf.less
    with safe_sums(tf.get_default_graph()):
        _, state, arrays = tf.while_loop(
            lambda count, *_: is_before(count, end),
            body,
            (start, list(state), arrays),
            back_prop=differentiable,
            maximum_iterations=length if differentiable else None,  # XLA sizes its stacks by this
        )
    stacks = [array.stack() for array in arrays]
    for stack, first in zip(stacks, firsts):
        stack.set_shape([None, *first.shape.as_list()])
    return list(state), stacks


def _new_array(first: tf.Tensor, length: tf.Tensor) -> tf.TensorArray:
    # Placed like the loop's other ops. Safe colocation would drop its tie to the first write.
    array = tf.TensorArray(
        first.dtype, length + 1, element_shape=first.shape, colocate_with_first_write_call=False
    )
    return array.write(0, first)
