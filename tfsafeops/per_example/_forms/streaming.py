"""Clipping gradients as they are formed, a few examples at a time.

Where the gradients have to be formed to get their norms, this forms them once, and while they
are still in the cache.
"""

from typing import Callable, List, Sequence, Tuple

from tfsafeops._tf import tf
from tfsafeops.per_example._forms.chunks import NARROWING, Chunks, Select
from tfsafeops.per_example._forms.factored import Heads, Outer, Rows
from tfsafeops.per_example._forms.form import Dense, Derived, Form, total
from tfsafeops.per_example._forms.placed import Structure


def is_best_streamed(form: Form) -> bool:
    terms, pending = [], [form]
    while pending:
        term = pending.pop()
        if isinstance(term, Structure):
            pending += term.children
        else:
            terms.append(term)
    if None in form.shape or any(isinstance(term, Rows) for term in terms):
        return False
    return any(
        term.is_best_streamed if isinstance(term, Outer) else isinstance(term, (Derived, Heads))
        for term in terms
    )


def weighted_sums(
    forms: Sequence[Form], other_squares: tf.Tensor, weigh: Callable[[tf.Tensor], tf.Tensor]
) -> Tuple[List[tf.Tensor], tf.Tensor]:
    """Return the weighted sum of each form, and the weights.

    An example's weight is `weigh` of its squared norm over `forms`, plus `other_squares`.
    """
    dtype = other_squares.dtype
    chunks = Chunks(other_squares, NARROWING * sum(form.width for form in forms))

    def weighted(chunk: Dense, weights: tf.Tensor) -> tf.Tensor:
        if chunks.size > 1:
            return chunk.weighted_sum(weights)
        return tf.reduce_sum(chunk.gradients, 0) * tf.reduce_sum(weights)  # faster than a matmul

    def step(select: Select, sums: List[tf.Tensor]) -> Tuple[List[tf.Tensor], tf.Tensor]:
        formed = [Dense(form.dense(select)) for form in forms]
        squares = [tf.cast(each.squared_norms().squared, dtype) for each in formed]
        weights = weigh(total([select(other_squares), *squares]))
        terms = [weighted(each, tf.cast(weights, each.dtype)) for each in formed]
        return [before + term for before, term in zip(sums, terms)], weights

    return chunks.scan(step, [tf.zeros(form.shape, form.dtype) for form in forms], dtype)
