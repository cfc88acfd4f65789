"""The limit on memory, which is checked before any work is done."""

from typing import Any, List, Optional, Sequence

from tfsafeops._graph.shapes import times
from tfsafeops._per_example.arguments import Target, plain_number
from tfsafeops._per_example.assertions import assertion
from tfsafeops._tf import tf
from tfsafeops.errors import InvalidArgumentError

_REDUCE = (
    "Use per_example_gradient_norms, clipped_gradient_sum, squared_gradient_sum or "
    "per_example_gradient_dots, which never form them all; or pass fewer examples or xs, or a "
    "larger max_bytes."
)


def checked_max_bytes(max_bytes: Any) -> Optional[float]:
    number = plain_number(max_bytes)
    if max_bytes is not None and not (number or 0) > 0:
        raise InvalidArgumentError(
            f"max_bytes is {max_bytes if number is None else number!r}. Pass a positive number "
            "of bytes, or None for no limit."
        )
    return number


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
