"""Applying the records' rules, and what serves any op that has none."""

from typing import Callable, Optional

from tfsafeops._backprop.dead import single_ops
from tfsafeops._forms import transforms
from tfsafeops._forms.chunks import Chunks
from tfsafeops._forms.examples import Examples, Unfolding
from tfsafeops._forms.form import Form, Scaled
from tfsafeops._forms.rows import Rows
from tfsafeops._graph.copying import copy_op
from tfsafeops._graph.node import Node, shaped_like, sizes_for
from tfsafeops._graph.shapes import widened, working_dtype
from tfsafeops._ops.products import arranged
from tfsafeops._ops.record import record_of
from tfsafeops._ops.sources import same_form
from tfsafeops._tf import contexts, tf


def pull(node: Node, index: int, form: Form) -> Form:
    """Return the form of a shared `node`'s input, given that of `node`."""
    rule = record_of(node).one_pass.pull
    if rule is same_form:
        return form
    if node.dims == () and node.is_its_op and not isinstance(form, Scaled):
        form = Scaled(form.dense(), tf.ones([], form.dtype))
    if isinstance(form, Scaled) and node.override is None and node.is_its_op:
        base = _input_gradient(node, node.op, index, form.base)
        return Scaled(tf.cast(form.multiples, base.dtype), base)
    return (node.signature and rule(node, index, form)) or _one_by_one(node, index, form)


def cleaned(form: Form, clean: Optional[Callable[[tf.Tensor], tf.Tensor]]) -> Form:
    if clean is None:
        return form
    if isinstance(form, Scaled):
        return Scaled(form.multiples, clean(form.base))
    return transforms.derive(form, form.shape, clean)


def of_own_entries(
    node: Node, cotangent: tf.Tensor, unfolding: Unfolding, examples: Examples
) -> Form:
    """Return the form of a tensor of which each example reads only its own entries."""
    sizes, axis = sizes_for(node), unfolding.axis
    others = [other for other in range(len(sizes)) if other != axis]
    ids = examples.stacked(tf.range(sizes[axis]), unfolding._replace(axis=0), [])
    values = examples.stacked(widened(cotangent), unfolding, [others])
    return arranged(Rows(tf.cast(ids, tf.int64), values, sizes[axis]), node, [axis, *others])


def _input_gradient(node: Node, op: tf.Operation, index: int, cotangent: tf.Tensor) -> tf.Tensor:
    """Return what the op's own gradient function makes of one cotangent of `node`."""
    operand = node.inputs[index]
    gradient = single_ops.input_gradient(op, index, {node.tensor.value_index: cotangent})
    if gradient is None:
        gradient = tf.zeros(sizes_for(operand), cotangent.dtype)
    return shaped_like(operand, widened(tf.convert_to_tensor(gradient)))


def _one_by_one(node: Node, index: int, form: Form) -> Form:
    """The rule for any op: its own gradient function, for one example after another."""
    op, operand = node.op, node.inputs[index]
    if _in_loop(node):
        # A loop of our own cannot read the forward loop's history.
        op = copy_op(op, [tf.identity(tensor) for tensor in op.inputs])
    dtype = (
        form.dtype if operand.tensor.dtype == tf.resource else working_dtype(operand.tensor.dtype)
    )

    def of_stack(stack: tf.Tensor) -> tf.Tensor:
        def of_one(select: Callable) -> tf.Tensor:
            one = select(stack)  # or none, in an empty batch
            gradient = _input_gradient(node, op, index, shaped_like(node, tf.reduce_sum(one, 0)))
            return tf.expand_dims(gradient, 0)[: tf.shape(one)[0]]

        return Chunks(stack, None, list(op.inputs)).concatenate(of_one, dtype)

    return transforms.derive(form, operand.static_shape, of_stack, dtype)


def _in_loop(node: Node) -> bool:
    return any(map(contexts.is_loop, contexts.lineage(contexts.context_of(node.op))))
