"""The loops over time."""

import contextlib
from typing import Any, Callable, List, Tuple

from tfsafeops._backprop.sums import safe_sums
from tfsafeops._recurrence.equations import Equations
from tfsafeops._recurrence.operands import Operands, Results, SumGradients, joined
from tfsafeops._recurrence.steps import BackwardStep, Tensors, slicer, unstacker
from tfsafeops._tf import tf

Advance = Tuple[Tensors, Tensors]  # the next state, and one value for each array


def scan_backward(
    cell: Equations,
    then: BackwardStep,
    operands: Operands,
    gradients: Results,
    like_sums: Callable[[tf.Tensor], Tensors],
    differentiable: bool = False,
) -> SumGradients:
    """Take all steps back. The first `blocks` are the stacks of `then.of_sums()`."""
    of_output = (unstacker if differentiable else slicer)(gradients.sequence)
    present, zeros = slicer(operands.present), [tf.zeros_like(each) for each in operands.state]
    parts = sum(int(each.shape[0]) for each in operands.extras.vectors.values()) // operands.units
    totals = [tf.stack([zeros[-1]] * parts)] if parts else []
    states, own = len(zeros), len(zeros) + len(totals)

    def step(time: tf.Tensor, later: Tensors) -> Advance:
        then.carried = list(later[own:])
        then.start(time)
        earlier = cell.backward(then, later[:states], of_output(time), present(time), zeros)
        terms = [each[part] for each in then.of_vectors.values() for part in sorted(each)]
        totals = [total + tf.concat(terms, 0) for total in later[states:own]]
        return [*earlier, *totals, *then.carried], [*then.of_sums(), *then.of_others]

    first, stacks = scan(
        step,
        [*gradients.state, *totals, *then.carried],
        [*like_sums(zeros[-1]), *zeros[: operands.other_gradients(cell)]],
        tf.shape(operands.inputs)[0],
        reverse=True,
        differentiable=differentiable,
    )
    of_vectors = [joined(tf.unstack(total, parts))[None] for total in first[states:own]]
    return SumGradients(first[:states], [*(stack[1:] for stack in stacks), *of_vectors])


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
    _pass_over_imported_loops(tf.get_default_graph())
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


def _pass_over_imported_loops(graph: tf.Graph) -> None:
    """An import reserves its ops' names but not their scopes, and two v1 loops cannot share one."""
    with contextlib.suppress(KeyError):
        while graph.get_operation_by_name(f"{graph.unique_name('while', False)}/LoopCond"):
            graph.unique_name("while")


def _new_array(first: tf.Tensor, length: tf.Tensor) -> tf.TensorArray:
    # Placed like the loop's other ops. Safe colocation would drop its tie to the first write.
    array = tf.TensorArray(
        first.dtype, length + 1, element_shape=first.shape, colocate_with_first_write_call=False
    )
    return array.write(0, first)
