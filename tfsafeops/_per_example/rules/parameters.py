"""Rules for the ops between a variable and the examples, whose results all examples share."""

from typing import Callable, Dict, Optional

from tfsafeops._per_example.declarations import declaration_of
from tfsafeops._per_example.forms import transforms
from tfsafeops._per_example.forms.chunks import Chunks
from tfsafeops._per_example.forms.factored import Rows
from tfsafeops._per_example.forms.form import Form, Scaled
from tfsafeops._per_example.forms.shapes import widened, working_dtype
from tfsafeops._per_example.proof import arithmetic
from tfsafeops._per_example.proof.graph import CAPTURE, JOIN, Node
from tfsafeops._per_example.proof.shards import SHARDED_GATHER
from tfsafeops._per_example.rules import broadcasts, moves
from tfsafeops._per_example.rules.broadcasts import input_labels, output_labels, shaped_like
from tfsafeops._tf import contexts, op_gradients, tf

# Given a node, an input's index and the node's form; None if it has no shortcut for that case.
Rule = Callable[[Node, int, Form], Optional[Form]]

CONTROL_FLOW = frozenset({"Enter", "Switch"})  # the pass itself carries forms through these
_UNCHANGED = frozenset(
    {CAPTURE, JOIN, "Identity", "EnsureShape", "PlaceholderWithDefault", "Merge"}
)


def pull(node: Node, index: int, form: Form) -> Form:
    """Return the form of `node`'s input, given that of `node`."""
    if node.override is None and node.kind in _UNCHANGED:
        return form
    if node.dims == () and not isinstance(form, Scaled):
        form = Scaled(form.dense(), tf.ones([], form.dtype))
    if isinstance(form, Scaled) and node.override is None:
        base = _input_gradient(node, node.op, index, form.base)
        return Scaled(tf.cast(form.multiples, base.dtype), base)
    rule = RULES.get(node.kind) if node.override is None and node.signature else None
    return (rule and rule(node, index, form)) or _one_by_one(node, index, form)


def _input_gradient(node: Node, op: tf.Operation, index: int, cotangent: tf.Tensor) -> tf.Tensor:
    """Return what the op's own gradient function makes of one cotangent of `node`."""
    cotangents = [
        tf.cast(cotangent, output.dtype.base_dtype)
        if output.value_index == node.tensor.value_index
        else tf.zeros_like(output)
        if output.dtype.is_floating
        else None
        for output in op.outputs
    ]
    operand = node.inputs[index]
    gradient = op_gradients.input_gradients(op, *cotangents)[index]
    if gradient is None:
        gradient = tf.zeros(broadcasts.sizes_for(operand), cotangent.dtype)
    return shaped_like(operand, widened(tf.convert_to_tensor(gradient)))


def _one_by_one(node: Node, index: int, form: Form) -> Form:
    """The rule for any op: its own gradient function, for one example after another."""
    op, operand = node.op, node.inputs[index]
    if _in_loop(node):
        # A loop of our own cannot read the forward loop's history.
        op = op_gradients.with_inputs(op, [tf.identity(tensor) for tensor in op.inputs])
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


def _cast(node: Node, index: int, form: Form) -> Form:
    return transforms.cast(form, working_dtype(node.inputs[0].tensor.dtype))


def _elementwise(node: Node, index: int, form: Form) -> Form:
    operand, labels = node.inputs[index], output_labels(node)
    same_shape = operand.dims == node.dims
    if same_shape and (node.kind in broadcasts.PASS_THROUGH or (node.kind, index) == ("Sub", 0)):
        return form
    is_linear = node.kind == "Mul" or (node.kind, index) == ("RealDiv", 0)
    if same_shape and is_linear and node.inputs[1 - index].dims == ():
        factor = widened(node.inputs[1 - index].tensor)
        return transforms.scale(form, factor if node.kind == "Mul" else tf.reciprocal(factor))
    ones = tf.ones(broadcasts.sizes_for(node), node.tensor.dtype.base_dtype)
    slopes = broadcasts.unsummed_gradient(node, index, ones)
    if same_shape and isinstance(form, Rows):
        ids, values = form.parts
        return form.with_parts(ids, tf.math.multiply_no_nan(values, tf.gather(slopes, ids)))
    summed = broadcasts.unbroadcast(node, index, labels)
    # An entry that a `where` or a `maximum` leaves out has no gradient, even beside a NaN.
    return transforms.derive(
        form, operand.static_shape, lambda stack: summed(tf.math.multiply_no_nan(stack, slopes))
    )


def _reduction(node: Node, index: int, form: Form) -> Form:
    operand, kept = node.inputs[0], output_labels(node)
    ones = tf.ones(broadcasts.sizes_for(node), form.dtype)
    slopes = _input_gradient(node, node.op, 0, ones)
    pairs = zip(input_labels(node, 0), broadcasts.sizes_for(operand))
    shape = [size if label in kept else 1 for label, size in pairs]
    return transforms.derive(
        form,
        operand.static_shape,
        lambda stack: tf.reshape(stack, [tf.shape(stack)[0], *shape]) * slopes,
    )


RULES: Dict[str, Rule] = {
    **dict.fromkeys(arithmetic.ELEMENTWISE | broadcasts.PASS_THROUGH | {"Select"}, _elementwise),
    **dict.fromkeys(("Sum", "Mean", "Max", "Min"), _reduction),
    **moves.RULES,
    "Cast": _cast,
}


def obstacle(node: Node, index: int) -> Optional[str]:
    """Say why forms cannot be carried from the shared `node` to its input, if they cannot."""
    if node.kind in ("Exit", "NextIteration") or node.kind.startswith(
        ("TensorArray", "TensorList")
    ):
        return f"{node} carries weights through the state of a loop"
    if (
        node.kind == "Enter"
        and not node.attr("is_constant")
        or (node.kind == "Merge" and not node.choosers)
    ):
        return f"{node} carries weights through the state of a loop"
    if node.kind == SHARDED_GATHER:
        return f"{node} looks up the same ids of a partitioned table for all examples"
    if node.kind == "Merge" and node.inputs[index].dims != node.dims:
        return f"the branches of {node} give weights whose shapes may differ"
    if node.kind in _UNCHANGED | CONTROL_FLOW and node.override is None:
        return None
    if node.override is not None:
        if declaration_of(node.op, node.override) is None or _in_loop(node):
            return f"{node} has a custom gradient"
        if node.has_siblings:
            return f"{node} has a custom gradient of several results"
    elif not op_gradients.has_gradient(node.op):
        return f"{node} is a function or has no registered gradient"
    elif node.op.op_def.is_stateful and node.kind not in RULES and _in_loop(node):
        return f"{node} has state, and is inside a loop"
    return None
