"""Carrying a form or a condition out of a v1 loop or a branch of a v1 cond."""

import contextlib
import functools
from typing import Any, Callable, ContextManager, List, Tuple

from tfsafeops._forms import transforms
from tfsafeops._forms.factored import Factored
from tfsafeops._forms.form import Dense, Form
from tfsafeops._graph.node import Node, sizes_for
from tfsafeops._graph.shapes import transposed
from tfsafeops._tf import contexts, tf, xla

_LazySizes = Callable[[], List[Any]]


def is_worth_stacking(term: Factored) -> bool:
    """Say whether `term` should leave a loop or a branch as its factors."""
    is_sized = term.terms is not None or not xla.is_compiling()
    return term.is_stackable and is_sized and not term.is_compact_when_formed(term.terms or 1)


class Exit:
    """Joins what the loop or branch behind `node` gave each time that it ran, perhaps never."""

    def __init__(self, node: Node, batch: Any) -> None:
        self._node, self._batch = node, batch

    def leave(self, form: Form) -> Form:
        """Call this in the context of `form`."""
        operand = self._node.inputs[0]
        if None in (*operand.static_shape, *form.shape):
            return Dense(self._summed(form.dense(), lambda: sizes_for(operand)))
        return transforms.map_terms(form, self._of_term, self._outside)

    def _of_term(self, term: Form) -> Form:
        if isinstance(term, Factored) and is_worth_stacking(term):
            return term.with_parts(*map(self.stacked, term.parts))
        return Dense(self._summed(term.dense(), lambda: list(term.shape)))

    def _outside(self) -> ContextManager[Any]:
        raise NotImplementedError

    def stacked(self, part: tf.Tensor) -> tf.Tensor:
        """Concatenate along the axis of the terms."""
        raise NotImplementedError

    def _summed(self, stack: tf.Tensor, sizes: _LazySizes) -> tf.Tensor:
        raise NotImplementedError


class BranchExit(Exit):
    def _outside(self) -> ContextManager[Any]:
        return contextlib.ExitStack()  # the backward pass of a cond has no context of its own

    def stacked(self, part: tf.Tensor) -> tf.Tensor:
        terms, *rest = part.shape.as_list()[1:]
        return self._or_zeros(part, [terms if xla.is_compiling() else 0, *rest])

    def _summed(self, stack: tf.Tensor, sizes: _LazySizes) -> tf.Tensor:
        return self._or_zeros(stack, sizes())

    def _or_zeros(self, tensor: tf.Tensor, sizes: List[Any]) -> tf.Tensor:
        predicate, branch = self._node.op.inputs[1], self._node.tensor.value_index
        taken = tf.raw_ops.Switch(data=tensor, pred=predicate)[branch]
        # XLA wants one shape from both branches, and cannot pass a size into one.
        shape = [self._batch, *sizes]
        zeros = tf.zeros(shape if xla.is_compiling() else [], tensor.dtype)
        zeros = tf.raw_ops.Switch(data=zeros, pred=predicate)[1 - branch]
        other = zeros if xla.is_compiling() else tf.fill(shape, zeros)
        return tf.raw_ops.Merge(inputs=[taken, other])[0]


class LoopExit(Exit):
    def __init__(self, node: Node, batch: Any, backward_loop: contexts.Context) -> None:
        super().__init__(node, batch)
        self._loop = backward_loop

    def _outside(self) -> ContextManager[Any]:
        return contexts.inside(tf.get_default_graph(), contexts.outer(self._loop))

    def stacked(self, part: tf.Tensor) -> tf.Tensor:
        rest = part.shape.as_list()[2:]
        order = [1, 0, *range(2, 2 + len(rest))]
        # A GPU has no TensorArray of integers, and float64 holds any row number exactly.
        piece = transposed(part if part.dtype.is_floating else tf.cast(part, tf.float64), order)
        with self._outside():
            array, initial = self._array(rest, piece.dtype)

        def append(state: List[tf.Tensor]) -> List[tf.Tensor]:
            index, flow = state
            flow = tf.raw_ops.TensorArrayWriteV3(
                handle=array, index=index, value=piece, flow_in=flow
            )
            return [index + 1, flow]

        _, flow = contexts.add_loop_variables(self._loop, initial, append)
        with self._outside():
            whole, _ = tf.raw_ops.TensorArrayConcatV3(handle=array, flow_in=flow, dtype=piece.dtype)
            whole.set_shape([None, None, *rest])
            return tf.cast(transposed(whole, order), part.dtype)

    def _array(self, rest: List[int], dtype: tf.DType) -> Tuple[tf.Tensor, List[tf.Tensor]]:
        """Return an array for the pieces, with the first free index and the array's flow."""
        if xla.is_compiling():  # iterations that do not run leave terms of zeros
            array, flow = tf.raw_ops.TensorArrayV3(size=self._loop.maximum_iterations, dtype=dtype)
            return array, [tf.constant(0), flow]
        array, flow = tf.raw_ops.TensorArrayV3(size=1, dtype=dtype, dynamic_size=True)
        empty = tf.zeros([0, self._batch, *rest], dtype)
        flow = tf.raw_ops.TensorArrayWriteV3(handle=array, index=0, value=empty, flow_in=flow)
        return array, [tf.constant(1), flow]

    def _summed(self, stack: tf.Tensor, sizes: _LazySizes) -> tf.Tensor:
        with self._outside():
            zeros = tf.zeros([self._batch, *sizes()], stack.dtype)
        (total,) = contexts.add_loop_variables(self._loop, [zeros], lambda sums: [sums[0] + stack])
        total.set_shape(zeros.shape)
        return total


def never_fails(
    conditions: List[tf.Tensor],
    forward: contexts.Context,
    backward: contexts.Context,
    outermost: contexts.Context,
) -> tf.Tensor:
    """Say whether `conditions` hold each time that the gradient of the `forward` context runs.

    They are tensors of the `backward` context. The answer exists wherever `outermost` does.
    """
    graph, around = tf.get_default_graph(), contexts.lineage(outermost)
    with contexts.inside(graph, backward):
        holds = functools.reduce(tf.logical_and, conditions)
    for context in (each for each in contexts.lineage(forward) if each not in around):
        if contexts.is_loop(context):
            with contexts.inside(graph, contexts.outer(backward)):
                start = tf.constant(True)
            step = functools.partial(lambda now, before: [before[0] & now], holds)
            (holds,) = contexts.add_loop_variables(backward, [start], step)
            backward = contexts.outer(backward)
        else:
            predicate, branch = contexts.cond_branch(context)
            if backward is context:  # TensorFlow puts a backward loop in its forward loop's branch
                backward = contexts.outer(context)
            with contexts.inside(graph, backward):
                taken = tf.raw_ops.Switch(data=holds, pred=predicate)[branch]
                skipped = tf.raw_ops.Switch(data=True, pred=predicate)[1 - branch]
                holds = tf.raw_ops.Merge(inputs=[taken, skipped])[0]
    return holds
