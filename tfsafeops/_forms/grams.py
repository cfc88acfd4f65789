"""A sum of outer products has the squared norm of its two sides' Gram matrices, dotted."""

import functools
from typing import ContextManager, List, Sequence, Tuple

from tfsafeops._forms import bilinear
from tfsafeops._forms.chunks import Chunks, Select, everything
from tfsafeops._forms.form import Norms, added, elements, product_of
from tfsafeops._graph.shapes import row_sums, sum_of_squares
from tfsafeops._tf import devices, native, tf, xla
from tfsafeops._tf.scopes import ThreadStack

_OP = "TfsafeopsGramsV1"
_WIDE = 4096
_MOST_TERMS = 1 << 16  # of one product, since its error grows with them

_compiled: ThreadStack[bool] = ThreadStack()


def compiled_grams() -> ContextManager[None]:
    """Use the kernel where it can run, for norms that are neither exported nor differentiated."""
    return _compiled.pushed(True)


def gram_norms(factors: Sequence[Tuple[tf.Tensor, tf.Tensor]]) -> Norms:
    """Return the norms over several matrices. Each factor is `[examples, terms, width]`."""
    single = [pair for pair in factors if pair[1].shape.as_list()[1] == 1]
    dotted = [_dotted(*pair) for pair in factors if pair[1].shape.as_list()[1] != 1]
    found = []
    if single:
        squares = (_side_by_side([sum_of_squares(f, [2]) for f in side]) for side in zip(*single))
        found.append(Norms(*map(row_sums, product_of(*squares))))
    if dotted:
        products, *diagonals = (_side_by_side(list(each)) for each in zip(*dotted))
        alone = product_of(*diagonals)
        found.append(Norms(row_sums(products), row_sums(alone.squared + alone.magnitude)))
    return added(found)


def _dotted(left: tf.Tensor, right: tf.Tensor) -> List[tf.Tensor]:
    """Return each term's share of the squared norm, and the two Gram matrices' diagonals."""
    if _compiled.top and native.serves(left, right):
        found = native.create(_OP, [left, right], 3, {})
        for each in found:
            each.set_shape(right.shape[:2])
        return found
    grams = _gram(left), _gram(right)
    return [tf.reduce_sum(tf.multiply(*grams), 2), *map(tf.matrix_diag_part, grams)]


def _side_by_side(tensors: List[tf.Tensor]) -> tf.Tensor:
    return tensors[0] if len(tensors) == 1 else tf.concat(tensors, 1)


def _gram(part: tf.Tensor) -> tf.Tensor:
    width = part.shape.as_list()[2] or 0
    starts = range(0, width, _MOST_TERMS)

    def of(select: Select) -> tf.Tensor:
        rows = select(part)
        blocks = [rows[..., at : at + _MOST_TERMS] for at in starts] if len(starts) > 1 else [rows]
        return functools.reduce(tf.add, [bilinear.matmul(b, b, transpose_b=True) for b in blocks])

    # On a CPU, TensorFlow 2 multiplies one wide matrix twice as fast as each of a batch of them.
    if elements(part.shape.as_list()[2:]) < _WIDE or xla.is_compiling() or devices.has_gpu():
        return of(everything)
    return Chunks(part, None).concatenate(of, part.dtype)
