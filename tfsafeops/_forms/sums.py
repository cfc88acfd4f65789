"""Adding the forms that the uses of one tensor give. Norms are only right after that."""

import collections
from typing import Any, Dict, List, Optional, Sequence, Tuple

import numpy as np

from tfsafeops._forms import itemised
from tfsafeops._forms.chunks import Select
from tfsafeops._forms.factored import Factored, Outer
from tfsafeops._forms.form import Dense, Derived, Form, Norms, Scaled, added, opaque, total
from tfsafeops._forms.placed import Blocks, Box, Composite, Placed, TransposedForm, transpose
from tfsafeops._forms.rows import Rows
from tfsafeops._forms.scattered import Scattered
from tfsafeops._forms.trust import is_accurate, quick_or_careful
from tfsafeops._tf import devices, tf


class Sum(Composite):
    """Forms of different kinds. Multiples of one tensor come last."""

    def with_children(self, children: Sequence[Form]) -> Form:
        return merge(children)

    def formed(self, children: List[tf.Tensor], select: Select) -> tf.Tensor:
        return total(children)

    def dots(self, vector: tf.Tensor) -> tf.Tensor:
        return total([child.dots(vector) for child in self.children])

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        parts = [child for child in self.children if isinstance(child, (Rows, Scattered))]
        if not parts or None in self.shape:
            return total([child.weighted_sum(weights) for child in self.children])
        # Filling a table takes longer than adding a few rows to it, so they share one.
        pieces = zip(*(part.weighted_rows(weights) for part in parts))
        shapes = [-1, self.shape[1]], [-1]
        rows, ids = (tf.concat([tf.reshape(t, s) for t in p], 0) for p, s in zip(pieces, shapes))
        others = [child.weighted_sum(weights) for child in self.children if child not in parts]
        if not others or devices.has_gpu():  # whose scatter is not deterministic
            return total([tf.unsorted_segment_sum(rows, ids, self.shape[0]), *others])
        rows = tf.where_v2(ids[:, None] >= 0, rows, tf.zeros([], rows.dtype))
        return tf.tensor_scatter_add(total(others), tf.maximum(ids, 0)[:, None], rows)

    def squared_norms(self) -> Norms:
        first, last = self._split()
        if isinstance(last, Scaled):
            cross = last.multiples * first.dots(last.base)
        elif isinstance(last, Rows) and isinstance(first, Outer):
            cross = last.inner_products(first)
        elif isinstance(last, Rows) and isinstance(first, Scattered):
            cross = first.inner_products(last)
        else:
            return super().squared_norms()
        squared, magnitude = added([first.squared_norms(), last.squared_norms()])
        return Norms(squared + 2 * cross, squared if magnitude is None else squared + magnitude)

    def squared_sum(self) -> tf.Tensor:
        first, last = self._split()
        if not isinstance(last, Scaled) or not _squares_without_forming(first):
            return super().squared_sum()
        squares, magnitude = _expanded_squares(first, last)

        def careful() -> tf.Tensor:
            doubled: Any = (form.converted(tf.float64) for form in (first, last))
            return tf.cast(_expanded_squares(*doubled)[0], self.dtype)

        return quick_or_careful(is_accurate(squares, magnitude), lambda: squares, careful)

    def _split(self) -> Sequence[Form]:
        *others, last = self.children
        if len(others) > _MAX_PEELED:
            return self, self
        return others[0] if len(others) == 1 else Sum(self.shape, others), last


_MAX_PEELED = 8  # each term that is split off costs a pass over all the others


def _squares_without_forming(form: Form) -> bool:
    if isinstance(form, Placed):
        return all(map(_squares_without_forming, form.children))
    if isinstance(form, Sum):
        first, last = form._split()
        return isinstance(last, Scaled) and _squares_without_forming(first)
    return isinstance(form, (Rows, Scaled)) or (isinstance(form, Outer) and form.terms == 1)


def _expanded_squares(first: Form, last: Scaled) -> Tuple[tf.Tensor, tf.Tensor]:
    """Return the squared sum of two forms together, and the magnitude that may cancel in it."""
    magnitude = first.squared_sum() + last.squared_sum()
    return tf.abs(magnitude + 2 * last.base * first.weighted_sum(last.multiples)), magnitude


def merge(forms: Sequence[Form]) -> Form:
    """Return the sum of forms of one tensor, with like terms joined."""
    if len(forms) == 1:
        return forms[0]
    groups: Dict[Any, List[Any]] = collections.defaultdict(list)
    for form in forms:
        for term in form.children if isinstance(form, Sum) else [form]:
            joins = isinstance(term, (Dense, Derived, Scaled, Placed)) or (
                isinstance(term, Factored) and term.is_stackable
            )
            kind = next((each for each in (Rows, Outer) if isinstance(term, each)), type(term))
            groups[kind, term.key if joins else id(term), joins].append(term)
    terms: List[Form] = []
    for (_, _, joins), group in groups.items():
        terms += _joined(group) if joins and len(group) > 1 else group
    if len(terms) > 1 and any(isinstance(piece, Rows) for term in terms for piece in term.pieces()):
        plain = _without_placements(terms)
        if plain is not None:
            return plain
    terms.sort(key=lambda term: (isinstance(term, Scaled), isinstance(term, Rows)))
    return terms[0] if len(terms) == 1 else Sum(terms[0].shape, terms)


def _without_placements(terms: List[Form]) -> Optional[Form]:
    """Return the sum of a tied table's terms such that its rows and its factors meet.

    Only then are there shortcuts for its norms. None says that they do so already, or cannot.
    """
    if len(terms[0].shape) != 2 or None in terms[0].shape:
        return None
    is_turned = any(
        isinstance(t, TransposedForm) and isinstance(t.children[0], Rows) for t in terms
    )
    if is_turned and not any(isinstance(term, Rows) for term in terms):
        return transpose(merge([transpose(term, [1, 0]) for term in terms]), [1, 0])
    for at, term in enumerate(terms):
        if isinstance(term, Blocks) and all(isinstance(c, (Outer, Rows)) for c in term.children):
            spread = [_spread(*pair, term.shape) for pair in zip(term.children, term.boxes)]
            return merge([*terms[:at], *spread, *terms[at + 1 :]])
    return None


def _spread(form: Any, box: Box, shape: Sequence[int]) -> Form:
    """Put a matrix' factors, or a table's rows, into a box of a larger one."""

    def pad(part: tf.Tensor, axis: int) -> tf.Tensor:
        margins = [box[axis][0], shape[axis] - box[axis][1]]
        return tf.pad(part, [[0, 0]] * (part.shape.ndims - 1) + [margins]) if any(margins) else part

    if isinstance(form, Rows):
        return form.resized(lambda ids, values: (ids + box[0][0], pad(values, 1)), shape[0])
    return form.mapped(lambda left, right: (pad(left, 0), pad(right, 1)))


def _joined(group: List[Any]) -> List[Form]:
    first = group[0]
    if isinstance(first, Dense):
        return [Dense(total([form.gradients for form in group]))]
    if isinstance(first, Derived):  # together, they form what they share only once
        return [opaque(Sum(first.shape, group))]
    if isinstance(first, Scaled):
        return [Scaled(first.multiples, total([form.base for form in group]))]
    if any(isinstance(form, itemised.Itemised) for form in group):
        return [itemised.joined(group)]
    if isinstance(first, Factored):
        parts = zip(*(form.parts for form in group))
        return [first.with_parts(*(tf.concat(list(pieces), 1) for pieces in parts))]
    if isinstance(first, Blocks):
        return _joined_blocks(group)
    return [first.with_children([merge([form.children[0] for form in group])])]


def _joined_blocks(group: List[Blocks]) -> List[Form]:
    by_box: Dict[Box, List[Form]] = collections.defaultdict(list)
    for form in group:
        for box, child in zip(form.boxes, form.children):
            by_box[box].append(child)
    layers: List[List[Box]] = []
    for box in by_box:
        free = next((layer for layer in layers if not _overlaps(box, layer)), None)
        if free is None:
            layers.append([box])
        else:
            free.append(box)
    return [Blocks(group[0].shape, boxes, [merge(by_box[b]) for b in boxes]) for boxes in layers]


def _overlaps(box: Box, others: List[Box]) -> bool:
    spans, (starts, stops) = np.array(others), np.array(box).T
    return bool(np.any(np.all((spans[..., 0] < stops) & (starts < spans[..., 1]), axis=1)))
