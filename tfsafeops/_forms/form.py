"""What every form can do, and the forms that have no structure to exploit."""

import collections
from typing import Any, Callable, Dict, Hashable, List, NamedTuple, Optional, Sequence, Tuple

from tfsafeops._forms import bilinear
from tfsafeops._forms.chunks import Chunk, Chunks, Select, everything
from tfsafeops._graph.ordering import sources_first
from tfsafeops._graph.shapes import (
    Shape,
    as_matrix,
    scale_or_drop_rows,
    scale_rows,
    sizes_of,
    squared_row_norms,
    times,
)
from tfsafeops._tf import tf

_TYPICAL_SIZE = 128  # stands in for an unknown size when a chunk is chosen
# What underflow takes from a sum of up to 2**26 squares is as small as the rounding error of this.
UNDERFLOW = 2.0**-76


class Norms(NamedTuple):
    """Each example's squared norm. Its rounding error is relative to any `magnitude`."""

    squared: tf.Tensor
    magnitude: Optional[tf.Tensor] = None


def product_of(left: tf.Tensor, right: tf.Tensor) -> Norms:
    """Multiply two factors' squared norms. Each magnifies what the other lost to underflow."""
    return Norms(left * right, (left + right) * UNDERFLOW)


def added(norms: Sequence[Norms]) -> Norms:
    magnitudes = [each.magnitude for each in norms if each.magnitude is not None]
    return Norms(total([each.squared for each in norms]), total(magnitudes) if magnitudes else None)


def joint_norms(forms: Sequence["Form"], dtype: tf.DType) -> Norms:
    """Return the squared norms over the forms of different tensors, or of parts of one."""
    alike = collections.defaultdict(list)
    for form in forms:
        for piece in form.pieces():
            alike[type(piece), piece.dtype].append(piece)
    norms = (kind.norms_of(pieces) for (kind, _), pieces in alike.items())
    return added([Norms(*(t if t is None else tf.cast(t, dtype) for t in each)) for each in norms])


def total(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tensors[0] if len(tensors) == 1 else tf.add_n(list(tensors))


def elements(shape: Shape) -> int:
    return times(_TYPICAL_SIZE if size is None else size for size in shape)


class Form:
    """The gradients of one tensor of `shape`, one for each example.

    A subclass says how they are formed. The reductions then work a chunk of examples at a time,
    unless it knows a shortcut.
    """

    key: Hashable = None  # forms of one class and key merge into one

    def __init__(self, shape: Shape, sample: tf.Tensor, children: Sequence["Form"] = ()) -> None:
        self.shape: Tuple[Any, ...] = tuple(shape)
        self.sample = sample  # any tensor that has the examples on axis 0
        self.dtype: tf.DType = children[0].dtype if children else sample.dtype
        self.children = list(children)
        # The most elements that forming one example holds at once.
        self.width: int = max([elements(shape), *(child.width for child in children)])

    def formed(self, children: List[tf.Tensor], select: Select) -> tf.Tensor:
        """Return the selected examples' gradients, given those of `self.children`."""
        raise NotImplementedError

    def dense(self, select: Select = everything) -> tf.Tensor:
        done: Dict[Form, tf.Tensor] = {}
        for form in sources_first([self], lambda each: [(one, False) for one in each.children]):
            done[form] = form.formed([done[child] for child in form.children], select)
            done[form].set_shape([None, *form.shape])
        return done[self]

    def pieces(self) -> List["Form"]:
        """Return forms among which the entries are shared out."""
        return [self]

    @classmethod
    def norms_of(cls, forms: Sequence[Any]) -> Norms:
        return added([form.squared_norms() for form in forms])

    def squared_norms(self) -> Norms:
        return Norms(self._per_example(lambda chunk: chunk.squared_norms().squared))

    def dots(self, vector: tf.Tensor) -> tf.Tensor:
        return self._per_example(lambda chunk: chunk.dots(vector))

    @property
    def has_cheap_dots(self) -> bool:
        """Whether `dots` costs no more than it would with the gradients already formed."""
        return False

    def stacked_dots(self, vectors: tf.Tensor) -> tf.Tensor:
        """Return `[examples, vectors]`."""
        if self.has_cheap_dots:
            each = Chunks(vectors, None, [self.sample])
            dots = each.concatenate(lambda one: self.dots(one(vectors)[0])[None], self.dtype)
            return tf.transpose(dots)
        matrix = as_matrix(vectors)
        return self._per_example(
            lambda chunk: tf.matmul(as_matrix(chunk.gradients), matrix, transpose_b=True)
        )

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        def of_chunk(chunk: Chunk) -> tf.Tensor:
            return Dense(self.dense(chunk)).weighted_sum(chunk(weights) * chunk.new(self.dtype))

        return Chunks(self.sample, self.width).add(of_chunk, self.shape, self.dtype)

    def squared_sum(self) -> tf.Tensor:
        def of_chunk(chunk: Chunk) -> tf.Tensor:
            return Dense(tf.square(self.dense(chunk))).weighted_sum(chunk.new(self.dtype))

        return Chunks(self.sample, self.width).add(of_chunk, self.shape, self.dtype)

    def converted(self, dtype: tf.DType) -> "Form":
        return Derived(self, self.shape, lambda stack: tf.cast(stack, dtype), dtype)

    def scaled(self, weights: tf.Tensor) -> "Form":
        """Multiply each example's gradient. A weight of 0 gives zeros, even from a NaN."""
        return _Weighted(self, weights)

    def _per_example(self, reduce: Callable[["Dense"], tf.Tensor]) -> tf.Tensor:
        return Chunks(self.sample, self.width).concatenate(
            lambda select: reduce(Dense(self.dense(select))), self.dtype
        )


class Dense(Form):
    """The gradients themselves, stacked."""

    def __init__(self, gradients: tf.Tensor) -> None:
        super().__init__(gradients.shape.as_list()[1:], gradients)
        self.gradients = gradients

    def formed(self, children: List[tf.Tensor], select: Select) -> tf.Tensor:
        return select(self.gradients)

    def squared_norms(self) -> Norms:
        return Norms(squared_row_norms(self.gradients))

    def dots(self, vector: tf.Tensor) -> tf.Tensor:
        return bilinear.matmul(as_matrix(self.gradients), tf.reshape(vector, [-1, 1]))[:, 0]

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        if self.gradients.shape.as_list()[0] == 1:
            return tf.squeeze(self.gradients, 0) * tf.reshape(weights, [])
        if bilinear.rounds_operands(self.dtype):
            return tf.reduce_sum(scale_rows(self.gradients, weights), 0)
        flat = tf.matmul(tf.expand_dims(weights, 0), as_matrix(self.gradients))
        shape = self.shape if None not in self.shape else sizes_of(self.gradients)[1:]
        return tf.reshape(flat, list(shape))

    def squared_sum(self) -> tf.Tensor:
        return tf.reduce_sum(tf.square(self.gradients), 0)

    def converted(self, dtype: tf.DType) -> Form:
        return Dense(tf.cast(self.gradients, dtype))

    def scaled(self, weights: tf.Tensor) -> Form:
        return Dense(scale_or_drop_rows(self.gradients, weights))


class Scaled(Form):
    """A multiple of one tensor for each example, as weight decay gives."""

    def __init__(self, multiples: tf.Tensor, base: tf.Tensor) -> None:
        super().__init__(base.shape.as_list(), multiples)
        self.multiples, self.base, self.key = multiples, base, id(multiples)

    def formed(self, children: List[tf.Tensor], select: Select) -> tf.Tensor:
        return scale_rows(tf.expand_dims(self.base, 0), select(self.multiples))

    def squared_norms(self) -> Norms:
        return product_of(tf.square(self.multiples), tf.reduce_sum(tf.square(self.base)))

    @property
    def has_cheap_dots(self) -> bool:
        return True

    def dots(self, vector: tf.Tensor) -> tf.Tensor:
        return self.multiples * tf.reduce_sum(self.base * vector)

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        return self.base * tf.reduce_sum(self.multiples * weights)

    def squared_sum(self) -> tf.Tensor:
        norm = tf.norm(tf.cast(self.multiples, tf.float64))
        return tf.square(self.base * tf.cast(norm, self.dtype))

    def converted(self, dtype: tf.DType) -> Form:
        return Scaled(tf.cast(self.multiples, dtype), tf.cast(self.base, dtype))

    def scaled(self, weights: tf.Tensor) -> Form:
        multiples = scale_or_drop_rows(self.multiples, weights)
        needed = tf.cast(tf.reduce_any(tf.not_equal(weights, 0)), self.dtype)
        return Scaled(multiples, tf.math.multiply_no_nan(self.base, needed))


class _Weighted(Form):
    def __init__(self, source: Form, weights: tf.Tensor) -> None:
        super().__init__(source.shape, source.sample, [source])
        self._weights = weights

    def formed(self, children: List[tf.Tensor], select: Select) -> tf.Tensor:
        return scale_or_drop_rows(children[0], select(self._weights))


class Derived(Form):
    """What `pull` makes of any stack of `source`'s gradients."""

    def __init__(
        self,
        source: Form,
        shape: Shape,
        pull: Callable[[tf.Tensor], tf.Tensor],
        dtype: Optional[tf.DType] = None,
    ) -> None:
        super().__init__(shape, source.sample, [source])
        self._pull, self.dtype = pull, dtype or source.dtype

    def formed(self, children: List[tf.Tensor], select: Select) -> tf.Tensor:
        return self._pull(children[0])


def opaque(form: Form) -> Form:
    """Return the same gradients as one term, which is reduced by forming it."""
    return Derived(form, form.shape, lambda stack: stack)
