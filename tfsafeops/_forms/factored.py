"""Forms that are a sum of terms, each of which is far smaller than the gradient."""

from typing import Any, Callable, List, Sequence, Tuple

from tfsafeops._forms import bilinear
from tfsafeops._forms.chunks import Select
from tfsafeops._forms.form import Dense, Form, Norms, added, elements
from tfsafeops._forms.grams import gram_norms
from tfsafeops._graph.shapes import (
    Shape,
    leading_size,
    row_sums,
    scale_or_drop_rows,
    scale_rows,
    sizes_of,
    times,
)
from tfsafeops._tf import tf

# From two parts to two others. It treats each term alone, whatever axes the terms lie along.
TermMap = Callable[[tf.Tensor, tf.Tensor], Tuple[tf.Tensor, tf.Tensor]]


class Factored(Form):
    """Two parts of shape `[examples, terms, ...]`. The gradient is linear in the second."""

    room = 2  # gradients are formed if they take at most so many times the memory of their terms

    def __init__(self, shape: Shape, first: tf.Tensor, second: tf.Tensor) -> None:
        super().__init__(shape, second)
        self.parts = (first, second)
        self.term_shapes = tuple(tuple(part.shape.as_list()[2:]) for part in self.parts)
        self.terms = second.shape.as_list()[1]
        self.key = self.term_shapes

    def with_parts(self, first: tf.Tensor, second: tf.Tensor) -> "Factored":
        raise NotImplementedError

    def mapped(self, function: TermMap) -> "Factored":
        return self.with_parts(*function(*self.parts))

    def converted(self, dtype: tf.DType) -> Form:
        return self.mapped(
            lambda first, second: (
                tf.cast(first, dtype) if first.dtype.is_floating else first,
                tf.cast(second, dtype),
            )
        )

    def scaled(self, weights: tf.Tensor) -> Form:
        first, second = self.parts
        if first.dtype.is_floating:
            first = scale_or_drop_rows(first, tf.sign(weights))
        return self.with_parts(first, scale_or_drop_rows(second, weights))

    @property
    def is_stackable(self) -> bool:
        return all(None not in shape for shape in self.term_shapes)

    def is_compact_when_formed(self, terms: Any) -> Any:
        """Say whether the gradients are hardly larger than that many terms, and so cheaper."""
        return terms >= -(
            -elements(self.shape) // max(self.room * sum(map(elements, self.term_shapes)), 1)
        )

    def compacted(self) -> Form:
        """Return the cheaper of this form and its formed gradients."""
        return Dense(self.dense()) if self.is_compact_when_formed(self.terms or 1) else self


class Outer(Factored):
    """A matrix' gradients as sums of outer products of `left` and `right`."""

    def __init__(self, left: tf.Tensor, right: tf.Tensor) -> None:
        super().__init__([part.shape.as_list()[2] for part in (left, right)], left, right)

    def with_parts(self, first: tf.Tensor, second: tf.Tensor) -> "Outer":
        return Outer(first, second)

    def compacted(self) -> Form:
        if self.terms is not None or self.is_compact_when_formed(1):
            return super().compacted()
        small = self.is_compact_when_formed(tf.shape(self.parts[1])[1])
        # No cond, since XLA wants one shape from both branches.
        count = leading_size(self.sample) * tf.cast(small, tf.int32)
        gradients = self.dense(lambda part: part[:count])
        return FormedOrFactored(small, Dense(gradients), _ByGram(*self.parts))

    def formed(self, children: List[tf.Tensor], select: Select) -> tf.Tensor:
        left, right = map(select, self.parts)
        if self.terms == 1:  # this transpose is free, and gives the fastest kernel
            return bilinear.matmul(tf.transpose(left, [0, 2, 1]), right)
        return bilinear.matmul(left, right, transpose_a=True)

    @classmethod
    def norms_of(cls, forms: Sequence[Any]) -> Norms:
        factors = [form.parts for form in forms if form._takes_grams()]
        others = [form.squared_norms() for form in forms if not form._takes_grams()]
        return added([gram_norms(factors), *others] if factors else others)

    def squared_norms(self) -> Norms:
        if self.terms is None:
            many = self.is_compact_when_formed(tf.shape(self.parts[1])[1])
            return _chosen_norms(many, super().squared_norms, lambda: gram_norms([self.parts]))
        return gram_norms([self.parts]) if self._takes_grams() else super().squared_norms()

    def _takes_grams(self) -> bool:
        return self.terms == 1 or (bool(self.terms) and not self.is_compact_when_formed(self.terms))

    @property
    def has_cheap_dots(self) -> bool:
        return self.terms == 1

    def dots(self, vector: tf.Tensor) -> tf.Tensor:
        left, right = self.parts
        if elements(self.shape[:1]) < elements(self.shape[1:]):
            image, other = bilinear.matmul(all_terms(right), vector, transpose_b=True), left
        else:
            image, other = bilinear.matmul(all_terms(left), vector), right
        return row_sums(tf.reshape(image, tf.shape(other)) * other)

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        parts = list(self.parts)
        smaller = int(elements(self.shape[1:]) < elements(self.shape[:1]))
        parts[smaller] = scale_rows(parts[smaller], weights)
        return bilinear.matmul(*map(all_terms, parts), transpose_a=True)

    def squared_sum(self) -> tf.Tensor:
        if self.terms != 1:
            return super().squared_sum()
        # With factors of like size, their squares are in range if the gradient's are.
        parts = list(map(all_terms, self.parts))
        sizes = (tf.reduce_sum(tf.abs(part), 1, keepdims=True) for part in parts)
        left, right = (tf.stop_gradient(tf.sqrt(size)) for size in sizes)
        ratios = tf.div_no_nan(right, left), tf.div_no_nan(left, right)
        return tf.matmul(*(tf.square(p * r) for p, r in zip(parts, ratios)), transpose_a=True)


class _ByGram(Outer):
    def with_parts(self, first: tf.Tensor, second: tf.Tensor) -> Outer:
        return _ByGram(first, second)

    def squared_norms(self) -> Norms:
        return gram_norms([self.parts])


class FormedOrFactored(Form):
    """Two forms of the same gradients, of which a run computes only one.

    `first` holds no examples unless it is used.
    """

    def __init__(self, use_first: tf.Tensor, first: Form, second: Form) -> None:
        super().__init__(second.shape, second.sample, [second])
        self._use_first, self._first, self._second = use_first, first, second

    def formed(self, children: List[tf.Tensor], select: Select) -> tf.Tensor:
        return children[0]

    def converted(self, dtype: tf.DType) -> Form:
        return FormedOrFactored(
            self._use_first, self._first.converted(dtype), self._second.converted(dtype)
        )

    def scaled(self, weights: tf.Tensor) -> Form:
        first = self._first.scaled(self._for_first(weights))
        return FormedOrFactored(self._use_first, first, self._second.scaled(weights))

    def squared_norms(self) -> Norms:
        def first() -> Norms:
            return Norms(self._for_all(self._first.squared_norms().squared))

        return _chosen_norms(self._use_first, first, self._second.squared_norms)

    def dots(self, vector: tf.Tensor) -> tf.Tensor:
        return tf.cond(
            self._use_first,
            lambda: self._for_all(self._first.dots(vector)),
            lambda: self._second.dots(vector),
        )

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        return tf.cond(
            self._use_first,
            lambda: self._first.weighted_sum(self._for_first(weights)),
            lambda: self._second.weighted_sum(weights),
        )

    # These two change nothing in a branch that runs, but XLA compiles the other branch too.
    def _for_first(self, vector: tf.Tensor) -> tf.Tensor:
        return vector[: leading_size(self._first.sample)]

    def _for_all(self, vector: tf.Tensor) -> tf.Tensor:
        return tf.pad(vector, [[0, leading_size(self.sample) - tf.size(vector)]])


def _chosen_norms(use_first: tf.Tensor, *options: Callable[[], Norms]) -> Norms:
    def complete(option: Callable[[], Norms]) -> Callable[[], Tuple[tf.Tensor, tf.Tensor]]:
        def branch() -> Tuple[tf.Tensor, tf.Tensor]:
            squared, magnitude = option()
            return squared, tf.zeros_like(squared) if magnitude is None else magnitude

        return branch

    return Norms(*tf.cond(use_first, *map(complete, options)))


def all_terms(part: tf.Tensor) -> tf.Tensor:
    """Join the axes of the examples and of the terms."""
    return tf.reshape(part, [-1, *part.shape.as_list()[2:]])


class StackedOuter(Factored):
    """A stack of matrices' gradients. The parts have the stack's axis after the terms'."""

    def __init__(self, left: tf.Tensor, right: tf.Tensor) -> None:
        shape = [*left.shape.as_list()[2:], right.shape.as_list()[3]]
        super().__init__(shape, left, right)

    def with_parts(self, first: tf.Tensor, second: tf.Tensor) -> "StackedOuter":
        return StackedOuter(first, second)

    def formed(self, children: List[tf.Tensor], select: Select) -> tf.Tensor:
        left, right = (tf.transpose(select(part), [0, 2, 1, 3]) for part in self.parts)
        return bilinear.matmul(left, right, transpose_a=True)

    def squared_norms(self) -> Norms:
        batch, terms, heads, _ = sizes_of(self.sample)

        def by_head(part: tf.Tensor) -> tf.Tensor:
            sizes = [batch * heads, terms, sizes_of(part)[3]]
            return tf.reshape(tf.transpose(part, [0, 2, 1, 3]), sizes)

        norms = Outer(*map(by_head, self.parts)).squared_norms()
        return Norms(*(t if t is None else row_sums(tf.reshape(t, [batch, heads])) for t in norms))

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        def by_head(part: tf.Tensor) -> tf.Tensor:
            sizes = sizes_of(part)
            return tf.transpose(tf.reshape(part, [times(sizes[:2]), *sizes[2:]]), [1, 0, 2])

        left, right = self.parts[0], scale_rows(self.parts[1], weights)
        return bilinear.matmul(by_head(left), by_head(right), transpose_a=True)
