"""Sums that last from one run to the next."""

from typing import List, Sequence

from tfsafeops._graph.shapes import working_dtype
from tfsafeops._tf import tf, variables


class Totals:
    """They have no noise yet, so no checkpoint holds them, and they start from zero unasked."""

    def __init__(self, like: Sequence[tf.Tensor]) -> None:
        self._dtypes = [each.dtype for each in like]
        self._held = [
            variables.unlisted_zeros(
                each.shape,
                working_dtype(each.dtype) if each.dtype.is_floating else each.dtype,
                each.device,
            )
            for each in like
        ]

    def add(self, terms: Sequence[tf.Tensor]) -> List[tf.Tensor]:
        """Return the new totals."""
        with tf.control_dependencies(self._initialised()):
            pairs = zip(self._held, terms)
            return [held.assign_add(tf.cast(term, held.dtype)) for held, term in pairs]

    def drain(self) -> List[tf.Tensor]:
        """Return the totals, and set them to zero."""
        with tf.control_dependencies(self._initialised()):
            values = [held.read_value() for held in self._held]
        with tf.control_dependencies(values):
            cleared = self._clear()
        with tf.control_dependencies([cleared]):
            return [tf.cast(tf.identity(each), dtype) for each, dtype in zip(values, self._dtypes)]

    def _clear(self) -> tf.Operation:
        return tf.group(
            [held.assign(tf.zeros(held.shape, held.dtype), read_value=False) for held in self._held]
        )

    def _initialised(self) -> List[tf.Operation]:
        if variables.is_eager_outside():
            return []
        return [tf.cond(self._held[0].is_initialized(), tf.no_op, self._clear)]
