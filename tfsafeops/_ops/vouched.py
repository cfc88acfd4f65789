"""Ops whose owner says how they treat examples: a fused layer, or a user's declaration."""

import re
from typing import Any, Dict, Optional

from tfsafeops._backprop.fused import FUSED_OPS, Role
from tfsafeops._forms import placed
from tfsafeops._forms.factored import Outer
from tfsafeops._forms.form import Dense, Form
from tfsafeops._forms.sums import merge
from tfsafeops._graph.node import Node, sizes_for
from tfsafeops._graph.shapes import widened
from tfsafeops._graph.signature import LEADING, Labels, Signature, aligned
from tfsafeops._ops.declarations import declaration_of, declare_separable
from tfsafeops._ops.record import ANY, Rule, SharedInput, Trait, behind, define, is_a
from tfsafeops._ops.sample import Sample
from tfsafeops._ops.sources import VARIABLE
from tfsafeops._tf import tf

_INDICES = re.compile("ind(ex|ices)|ids$|splits|partition")


def _fused_axes(node: Node) -> Signature:
    fused = FUSED_OPS[str(node.override)]
    roles = dict(enumerate(fused.input_axes(node.op)))

    def batch_at(axis: object) -> Labels:
        return (*[None] * axis, "batch") if isinstance(axis, int) else ()

    ignored = frozenset(index for index, role in roles.items() if role is Role.INTERNAL)
    return Signature(
        batch_at(fused.output_axes(node.op)[node.tensor.value_index]),
        {index: batch_at(role) for index, role in roles.items() if index not in ignored},
        ignored=ignored,
        any_rank=True,
    )


def _is_causal(node: Node) -> bool:
    return node.tensor.value_index in FUSED_OPS[str(node.override)].causal_outputs


def _fused_weight(shared_input: SharedInput) -> Form:
    assert shared_input.factors is not None
    examples, shape, blocks = shared_input.examples, sizes_for(shared_input.operand), []
    for left, right, column, time_axis in shared_input.factors[shared_input.position]:
        unfolding = shared_input.unfolding._replace(axis=1 - time_axis)
        if left is None:
            form: Form = Dense(examples.summed(widened(right), unfolding, [time_axis]))
        else:
            form = Outer(*(examples.stacked(widened(t), unfolding, [[2]]) for t in (left, right)))
        box = (*((0, size) for size in shape[:-1]), (column, column + right.shape.as_list()[-1]))
        blocks.append(placed.block(form, box, shape))
    return merge(blocks)


def _declared_axes(node: Node) -> Signature:
    declaration = declaration_of(node.op, node.override)
    assert declaration is not None
    output = LEADING if declaration.elementwise else LEADING[:1]
    # tf.custom_gradient lists its function's results first, then the arguments.
    is_custom = node.op.type == "IdentityN" and str(node.override).startswith("CustomGradient")
    results = node.tensor.value_index + 1 if is_custom else 0
    inputs: Dict[int, Optional[Labels]] = {}
    arguments = node.inputs[results:]
    is_fed = any(operand.reads_feeds for operand in arguments)
    for index, operand in enumerate(arguments, results):
        is_weight = is_a(behind(operand), VARIABLE) or (is_fed and not operand.reads_feeds)
        shared = index - results in declaration.shared_inputs or is_weight
        inputs[index] = () if shared or operand.rank == 0 else output
        if declaration.elementwise and inputs[index] and operand.dims and node.tensor.shape.ndims:
            inputs[index] = aligned(operand.dims, output[: node.tensor.shape.ndims])
    return Signature(output, inputs, ignored=frozenset(range(results)), any_rank=True)


def finds_rows_by_index(node: Node) -> bool:
    """Say whether a declared op is of the sparse kind, whose inputs' rows are not its output's."""
    if not is_a(node, DECLARED):
        return False
    names = (argument.name for argument in node.op.op_def.input_arg)
    return any(map(_INDICES.search, names))


def _declaring(s: Sample, op: Any) -> Any:
    halved = tf.custom_gradient(lambda x: (tf.identity(x), lambda gradient: gradient / 2))
    return declare_separable(halved(s.floats(2, 3))), tf.nn.swish(s.floats(3))


FUSED = define(
    "<fused>",
    _fused_axes,
    lambda s, op: s.fused_layer(s.floats(2, 3)),
    rules={ANY: Rule(_fused_weight)},
    from_start=lambda node, index, axis: _is_causal(node),
    shortens=lambda node: 0 if _is_causal(node) else None,
)
DECLARED = define("<declared>", _declared_axes, _declaring, traits=Trait.BROADCASTS)
