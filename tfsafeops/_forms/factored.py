"""Forms that are a sum of terms, each of which is far smaller than the gradient."""

from typing import Any, Callable, List, Sequence, Tuple

from tfsafeops._forms import bilinear
from tfsafeops._forms.chunks import Chunks, Select, everything
from tfsafeops._forms.form import Dense, Form, Norms, added, elements, product_of, total
from tfsafeops._graph.shapes import (
    Shape,
    leading_size,
    row_sums,
    scale_or_drop_rows,
    scale_rows,
    sizes_of,
    squared_row_norms,
    static_shape,
    sum_of_squares,
    times,
)
from tfsafeops._tf import devices, tf, xla

# From two parts to two others. It treats each term alone, whatever axes the terms lie along.
TermMap = Callable[[tf.Tensor, tf.Tensor], Tuple[tf.Tensor, tf.Tensor]]

_WIDE = 4096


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
        by_grams = [
            form
            for form in forms
            if form.terms == 1 or (form.terms and not form.is_compact_when_formed(form.terms))
        ]
        others = [form.squared_norms() for form in forms if form not in by_grams]
        return added([_gram_norms(by_grams), *others] if by_grams else others)

    def squared_norms(self) -> Norms:
        if self.terms is None:
            many = self.is_compact_when_formed(tf.shape(self.parts[1])[1])
            return _chosen_norms(many, super().squared_norms, lambda: _gram_norms([self]))
        many = self.terms > 1 and self.is_compact_when_formed(self.terms)
        return super().squared_norms() if many else _gram_norms([self])

    @property
    def has_cheap_dots(self) -> bool:
        return self.terms == 1

    def dots(self, vector: tf.Tensor) -> tf.Tensor:
        left, right = self.parts
        if elements(self.shape[:1]) < elements(self.shape[1:]):
            image, other = bilinear.matmul(_flat(right), vector, transpose_b=True), left
        else:
            image, other = bilinear.matmul(_flat(left), vector), right
        return row_sums(tf.reshape(image, tf.shape(other)) * other)

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        parts = list(self.parts)
        smaller = int(elements(self.shape[1:]) < elements(self.shape[:1]))
        parts[smaller] = scale_rows(parts[smaller], weights)
        return bilinear.matmul(*map(_flat, parts), transpose_a=True)

    def squared_sum(self) -> tf.Tensor:
        if self.terms != 1:
            return super().squared_sum()
        # With factors of like size, their squares are in range if the gradient's are.
        parts = list(map(_flat, self.parts))
        sizes = (tf.reduce_sum(tf.abs(part), 1, keepdims=True) for part in parts)
        left, right = (tf.stop_gradient(tf.sqrt(size)) for size in sizes)
        ratios = tf.div_no_nan(right, left), tf.div_no_nan(left, right)
        return tf.matmul(*(tf.square(p * r) for p, r in zip(parts, ratios)), transpose_a=True)


def _gram_norms(forms: Sequence[Outer]) -> Norms:
    """A sum of outer products has the squared norm of its two sides' Gram matrices, dotted."""
    single = [form.parts for form in forms if form.terms == 1]
    grams = [list(map(_gram, form.parts)) for form in forms if form.terms != 1]
    found = []
    if single:
        pairs = product_of(
            *(_side_by_side([sum_of_squares(p, [2]) for p in s]) for s in zip(*single))
        )
        found.append(Norms(*map(row_sums, pairs)))
    if grams:
        pairs = product_of(*(_side_by_side(list(map(tf.matrix_diag_part, s))) for s in zip(*grams)))
        squared = total([row_sums(left * right) for left, right in grams])
        found.append(Norms(squared, row_sums(pairs.squared + pairs.magnitude)))
    return added(found)


def _side_by_side(tensors: List[tf.Tensor]) -> tf.Tensor:
    return tensors[0] if len(tensors) == 1 else tf.concat(tensors, 1)


def _gram(part: tf.Tensor) -> tf.Tensor:
    def of(select: Select) -> tf.Tensor:
        rows = select(part)
        return bilinear.matmul(rows, rows, transpose_b=True)

    # On a CPU, TensorFlow 2 multiplies one wide matrix twice as fast as each of a batch of them.
    if elements(part.shape.as_list()[2:]) < _WIDE or xla.is_compiling() or devices.has_gpu():
        return of(everything)
    return Chunks(part, None).concatenate(of, part.dtype)


class _ByGram(Outer):
    def with_parts(self, first: tf.Tensor, second: tf.Tensor) -> Outer:
        return _ByGram(first, second)

    def squared_norms(self) -> Norms:
        return _gram_norms([self])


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


def _flat(part: tf.Tensor) -> tf.Tensor:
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


class Rows(Factored):
    """A table's gradients as `values` for the rows `ids`, which may repeat."""

    def __init__(self, ids: tf.Tensor, values: tf.Tensor, row_count: Any) -> None:
        super().__init__([*static_shape([row_count]), values.shape.as_list()[2]], ids, values)
        self.row_count = row_count

    @classmethod
    def within(cls, ids: tf.Tensor, values: tf.Tensor, row_count: Any) -> "Rows":
        """Drop the ids that are outside the table, which a GPU's gather lets pass."""
        return cls(*_inside(ids, values, row_count), row_count)

    def with_parts(self, first: tf.Tensor, second: tf.Tensor) -> "Rows":
        return Rows(first, second, self.row_count)

    def resized(self, function: TermMap, row_count: Any) -> "Rows":
        return Rows(*function(*self.parts), row_count)

    def moved(self, move: Callable[[tf.Tensor], tf.Tensor], row_count: int) -> "Rows":
        """Return the form of another table, given where ids `move`. Those outside are dropped."""
        return self.resized(lambda ids, values: _inside(move(ids), values, row_count), row_count)

    def renumbered(self, ids: tf.Tensor, row_count: int) -> "Rows":
        """Return the form of a table, of which this one's rows are the rows `ids`."""
        # Padding names place 0, even if there is none.
        return self.moved(lambda places: tf.gather(tf.pad(ids, [[0, 1]]), places), row_count)

    def is_compact_when_formed(self, terms: Any) -> Any:
        return False

    def formed(self, children: List[tf.Tensor], select: Select) -> tf.Tensor:
        ids, values = map(select, self.parts)
        batch, _, width = sizes_of(values)
        slots = tf.cast(batch, tf.int64) * tf.cast(self.row_count, tf.int64)
        rows = tf.unsorted_segment_sum(values, self._slots(ids), slots)
        return tf.reshape(rows, [batch, self.row_count, width])

    def squared_norms(self) -> Norms:
        slots, values = self._distinct()
        batch = leading_size(self.sample)
        squares = squared_row_norms(values)
        return Norms(tf.unsorted_segment_sum(squares, slots // self.row_count, batch))

    @property
    def has_cheap_dots(self) -> bool:
        return True

    def dots(self, vector: tf.Tensor) -> tf.Tensor:
        ids, values = self.parts
        return row_sums(tf.gather(vector, ids) * values)

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        return tf.unsorted_segment_sum(*self.weighted_rows(weights), self.row_count)

    def weighted_rows(self, weights: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
        """Return the terms of the weighted sum, and the row that each goes to."""
        ids, values = self.parts
        return scale_rows(values, weights), ids

    def squared_sum(self) -> tf.Tensor:
        slots, values = self._distinct()
        rows = slots - slots // self.row_count * self.row_count
        return tf.unsorted_segment_sum(tf.square(values), rows, self.row_count)

    def inner_products(self, other: Outer) -> tf.Tensor:
        """Return each example's gradient dotted with its gradient in `other`."""
        (ids, values), (left, right) = self.parts, other.parts
        batch, terms, _ = sizes_of(left)
        starts = tf.range(tf.cast(batch * terms, tf.int64)) * self.row_count
        entries = tf.reshape(starts, [batch, terms, 1]) + tf.expand_dims(ids, 1)
        picked = tf.gather(tf.reshape(left, [-1]), entries)
        return row_sums(picked * bilinear.matmul(right, values, transpose_b=True))

    def _slots(self, ids: tf.Tensor) -> tf.Tensor:
        """Number the rows of all examples' gradients through."""
        examples = tf.range(tf.cast(leading_size(ids), tf.int64))
        return ids + tf.expand_dims(examples * tf.cast(self.row_count, tf.int64), 1)

    def _distinct(self) -> Sequence[tf.Tensor]:
        ids, values = self.parts
        slots = tf.reshape(self._slots(ids), [-1])
        if xla.is_compiling():  # no size may depend on values, so repeats stay as rows of zeros
            batch, terms = sizes_of(ids)
            places = tf.reshape(tf.range(batch * terms), [batch, 1, terms])
            same = tf.equal(tf.expand_dims(ids, 2), tf.expand_dims(ids, 1))
            positions = tf.reshape(tf.reduce_max(tf.cast(same, tf.int32) * places, 2), [-1])
        else:
            slots, positions = tf.unique(slots)
        return slots, tf.unsorted_segment_sum(_flat(values), positions, tf.size(slots))


def _inside(ids: tf.Tensor, values: tf.Tensor, row_count: Any) -> Tuple[tf.Tensor, tf.Tensor]:
    ids = tf.cast(ids, tf.int64)
    clipped = tf.maximum(tf.minimum(ids, tf.cast(row_count - 1, tf.int64)), 0)
    return clipped, values * tf.expand_dims(tf.cast(tf.equal(ids, clipped), values.dtype), -1)
