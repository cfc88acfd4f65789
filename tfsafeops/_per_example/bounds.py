"""The two promises that are checked before any work is done: memory, and separate examples."""

from typing import Any, List, Optional, Sequence

from tfsafeops._per_example.arguments import Target, is_positive_number
from tfsafeops._per_example.assertions import assertion
from tfsafeops._per_example.forms.examples import Examples
from tfsafeops._per_example.forms.shapes import times
from tfsafeops._per_example.graph.layout import Layout
from tfsafeops._per_example.one_pass.checks import Checks
from tfsafeops._per_example.ops.record import (
    record_of,
)
from tfsafeops._per_example.plan import Plan
from tfsafeops._per_example.proof.separation import Separation
from tfsafeops._per_example.proof.sources import is_source, own_rows
from tfsafeops._tf import tf
from tfsafeops.errors import ExamplesMixError, InvalidArgumentError

_REDUCE = (
    "Use per_example_gradient_norms, clipped_gradient_sum, squared_gradient_sum or "
    "per_example_gradient_dots, which never form them all; or pass fewer examples or xs, or a "
    "larger max_bytes."
)
_ALLOW = "Pass allow_mixing=True to clip anyway, with no bound on what one example can change."


def check_max_bytes(max_bytes: Any) -> None:
    if max_bytes is not None and not is_positive_number(max_bytes):
        raise InvalidArgumentError(
            f"max_bytes is {max_bytes!r}. Pass a positive number of bytes, or None for no limit."
        )


def within_bytes(count: Any, targets: Sequence[Target], max_bytes: Any) -> List[tf.Operation]:
    """Raise if the results are too large, or return assertions if only a run can tell."""
    if max_bytes is None:
        return []
    row: Any = 0
    for target in targets:
        if target.shape is not None and None not in target.shape:
            row += times(target.shape) * target.dtype.size
        else:
            row += tf.reduce_prod(tf.cast(target.sizes(), tf.float64)) * target.dtype.size
    if isinstance(count, int) and isinstance(row, int):
        if count * row > max_bytes:
            raise InvalidArgumentError(
                f"The gradients of {count} examples take {count * row:,} bytes, more than "
                f"max_bytes={max_bytes:,}. {_REDUCE}"
            )
        return []
    needed = tf.cast(count, tf.float64) * row
    message = f"The per-example gradients exceed max_bytes={max_bytes:,}. {_REDUCE} They take:"
    return [assertion(needed <= float(max_bytes), message, tf.cast(needed, tf.int64))]


def separation(plan: Plan) -> Optional[Separation]:
    """Raise unless no example's loss reads another. Return the proof, if one was needed."""
    if plan.has_one_example:
        return None
    proof = Separation(plan.graph)
    if proof.mixing is not None:
        raise ExamplesMixError(
            "clipped_gradient_sum bounds an example's effect only if no other example's loss "
            f"depends on it, and that is not proved: {proof.mixing}. {_ALLOW}"
        )
    return proof


def confirm_separation(proof: Separation, count: Any) -> List[tf.Operation]:
    checks, found = Checks(Examples(proof.batch, count), _ALLOW), []
    for node, state in proof.states.items():
        if isinstance(state, Layout) and proof.graph.is_top_level(node):
            regrouped = record_of(node).regroup or (is_source(node) and state[1:] != (1, 1))
            if regrouped or node.assumed_rank or own_rows(node, proof.batch):
                # What is broadcast from one row holds no example's data.
                found.append(checks.confirm(node, state, node.tensor, may_be_one=True))
    return [check for check in found if check is not None]
