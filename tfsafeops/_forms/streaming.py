"""Clipping gradients as they are formed, a few examples at a time.

A normalised weight's gradients have to be formed to get their norms. This forms them only once.
"""

from typing import List, Sequence, Tuple

from tfsafeops._forms import precision
from tfsafeops._forms.chunks import Chunk, Chunks
from tfsafeops._forms.factored import Heads, Rows
from tfsafeops._forms.form import Dense, Derived, Form
from tfsafeops._forms.transforms import terms_of
from tfsafeops._tf import tf


def is_best_streamed(form: Form) -> bool:
    terms = terms_of(form)
    if None in form.shape or any(isinstance(term, Rows) for term in terms):
        return False
    return any(isinstance(term, (Derived, Heads)) for term in terms)


def clipped_sums(
    forms: Sequence[Form], other_squares: tf.Tensor, clip_norm: tf.Tensor, dtype: tf.DType
) -> Tuple[List[tf.Tensor], tf.Tensor]:
    """Return the clipped sum of each form, and the weights.

    An example's squared norm is that over `forms`, plus `other_squares`.
    """
    chunks = Chunks(other_squares, sum(form.width for form in forms))

    def step(chunk: Chunk, sums: List[tf.Tensor]) -> Tuple[List[tf.Tensor], tf.Tensor]:
        formed = [Dense(form.dense(chunk)) for form in forms]
        squares, trusted = precision.squared_norms(formed, precision.estimate(formed), clip_norm)
        weights = precision.clipping_weights(squares + chunk(other_squares), clip_norm, dtype)
        terms = precision.weighted_sums(formed, weights, trusted, chunk.new(tf.float64))
        return [before + term for before, term in zip(sums, terms)], weights

    return chunks.scan(step, [tf.zeros(form.shape, form.dtype) for form in forms], tf.float64)
