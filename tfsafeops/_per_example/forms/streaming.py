"""Clipping gradients as they are formed, a few examples at a time.

A normalised weight's gradients have to be formed to get their norms. This forms them only once.
"""

from typing import Callable, List, Sequence, Tuple

from tfsafeops._per_example.forms.chunks import Chunks, Select
from tfsafeops._per_example.forms.factored import Heads, Rows
from tfsafeops._per_example.forms.form import Dense, Derived, Form, total
from tfsafeops._per_example.forms.placed import Structure
from tfsafeops._tf import tf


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
    return any(isinstance(term, (Derived, Heads)) for term in terms)


def weighted_sums(
    forms: Sequence[Form], other_squares: tf.Tensor, weigh: Callable[[tf.Tensor], tf.Tensor]
) -> Tuple[List[tf.Tensor], tf.Tensor]:
    """Return the weighted sum of each form, and the weights.

    An example's weight is `weigh` of its squared norm over `forms`, plus `other_squares`.
    """
    dtype = other_squares.dtype
    chunks = Chunks(other_squares, sum(form.width for form in forms))

    def step(select: Select, sums: List[tf.Tensor]) -> Tuple[List[tf.Tensor], tf.Tensor]:
        formed = [Dense(form.dense(select)) for form in forms]
        squares = [tf.cast(each.squared_norms().squared, dtype) for each in formed]
        weights = weigh(total([select(other_squares), *squares]))
        terms = [each.weighted_sum(tf.cast(weights, each.dtype)) for each in formed]
        return [before + term for before, term in zip(sums, terms)], weights

    return chunks.scan(step, [tf.zeros(form.shape, form.dtype) for form in forms], dtype)
