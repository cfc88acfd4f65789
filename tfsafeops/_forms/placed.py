"""Forms whose entries are those of other forms, moved. That changes no norm."""

from typing import List, Optional, Sequence, Tuple

import numpy as np

from tfsafeops._forms.chunks import Select
from tfsafeops._forms.factored import Outer
from tfsafeops._forms.form import Dense, Derived, Form, Norms, Scaled, joint_norms, total
from tfsafeops._tf import tf

Box = Tuple[Tuple[int, int], ...]  # where a block starts and stops along each axis

_MAX_DEPTH = 16  # structure is walked by recursion


class Composite(Form):
    """A form that passes reductions on to its children."""

    def __init__(self, shape: Sequence[Optional[int]], children: Sequence[Form]) -> None:
        super().__init__(shape, children[0].sample, children)
        self.depth: int = 1 + max(getattr(child, "depth", 0) for child in children)

    def with_children(self, children: Sequence[Form]) -> Form:
        raise NotImplementedError

    @property
    def has_cheap_dots(self) -> bool:
        return all(child.has_cheap_dots for child in self.children)

    def converted(self, dtype: tf.DType) -> Form:
        return self.with_children([child.converted(dtype) for child in self.children])

    def scaled(self, weights: tf.Tensor) -> Form:
        return self.with_children([child.scaled(weights) for child in self.children])


class Placed(Composite):
    """All shapes are static."""

    def place(self, children: List[tf.Tensor], stacked: bool) -> tf.Tensor:
        """Assemble one gradient, or with `stacked` one for each example."""
        raise NotImplementedError

    def take(self, whole: tf.Tensor) -> List[tf.Tensor]:
        """Undo `place`."""
        raise NotImplementedError

    def formed(self, children: List[tf.Tensor], select: Select) -> tf.Tensor:
        return self.place(children, stacked=True)

    def pieces(self) -> List[Form]:
        return [piece for child in self.children for piece in child.pieces()]

    def squared_norms(self) -> Norms:
        return joint_norms([self], self.dtype)

    def dots(self, vector: tf.Tensor) -> tf.Tensor:
        return total([child.dots(part) for child, part in zip(self.children, self.take(vector))])

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        return self.place([child.weighted_sum(weights) for child in self.children], stacked=False)

    def squared_sum(self) -> tf.Tensor:
        return self.place([child.squared_sum() for child in self.children], stacked=False)


class ReshapedForm(Placed):
    def __init__(self, shape: Sequence[Optional[int]], child: Form) -> None:
        super().__init__(shape, [child])
        self.key = child.shape

    def with_children(self, children: Sequence[Form]) -> Form:
        return reshape(children[0], self.shape)

    def place(self, children: List[tf.Tensor], stacked: bool) -> tf.Tensor:
        return tf.reshape(children[0], [-1] * stacked + list(self.shape))

    def take(self, whole: tf.Tensor) -> List[tf.Tensor]:
        return [tf.reshape(whole, list(self.children[0].shape))]


class TransposedForm(Placed):
    def __init__(self, order: Sequence[int], child: Form) -> None:
        super().__init__([child.shape[axis] for axis in order], [child])
        self.order = self.key = tuple(order)

    def with_children(self, children: Sequence[Form]) -> Form:
        return transpose(children[0], self.order)

    def place(self, children: List[tf.Tensor], stacked: bool) -> tf.Tensor:
        return tf.transpose(children[0], [0] * stacked + [axis + stacked for axis in self.order])

    def take(self, whole: tf.Tensor) -> List[tf.Tensor]:
        return [tf.transpose(whole, np.argsort(self.order).tolist())]


class Blocks(Placed):
    """Children in boxes that do not overlap, and zeros elsewhere."""

    def __init__(self, shape: Sequence, boxes: Sequence[Box], children: Sequence[Form]) -> None:
        super().__init__(shape, children)
        self.boxes = list(boxes)

    def with_children(self, children: Sequence[Form]) -> Form:
        return Blocks(self.shape, self.boxes, children)

    def place(self, children: List[tf.Tensor], stacked: bool) -> tf.Tensor:
        cut = [axis for axis, spans in enumerate(zip(*self.boxes)) if len(set(spans)) > 1]
        pieces = sorted(zip(self.boxes, children), key=lambda piece: piece[0])
        if len(cut) == 1:
            (axis,) = cut
            spans = [box[axis] for box, _ in pieces]
            if all(before[1] == after[0] for before, after in zip(spans, spans[1:])):
                box = list(pieces[0][0])
                box[axis] = (spans[0][0], spans[-1][1])
                pieces = [(tuple(box), tf.concat([piece for _, piece in pieces], axis + stacked))]
        return total([self._padded(box, piece, stacked) for box, piece in pieces])

    def take(self, whole: tf.Tensor) -> List[tf.Tensor]:
        return [whole[tuple(slice(*span) for span in box)] for box in self.boxes]

    def _padded(self, box: Box, piece: tf.Tensor, stacked: bool) -> tf.Tensor:
        margins = [(start, size - stop) for (start, stop), size in zip(box, self.shape)]
        return tf.pad(piece, [(0, 0)] * stacked + margins) if np.any(margins) else piece


def reshape(form: Form, shape: Sequence[Optional[int]]) -> Form:
    """Give a form of a static shape another."""
    if isinstance(form, ReshapedForm):
        form = form.children[0]
    return form if form.shape == tuple(shape) else _simplest(ReshapedForm(shape, form))


def transpose(form: Form, order: Sequence[int]) -> Form:
    if isinstance(form, TransposedForm):
        order = [form.order[axis] for axis in order]
        form = form.children[0]
    if list(order) == sorted(order):
        return form
    if isinstance(form, Outer):
        return form.mapped(lambda left, right: (right, left))
    if isinstance(form, Scaled):
        return Scaled(form.multiples, tf.transpose(form.base, list(order)))
    if None not in form.shape and 1 in form.shape:  # axes of size 1 would hide a matrix' factors
        kept = [axis for axis, size in enumerate(form.shape) if size != 1]
        squeezed = reshape(form, [form.shape[axis] for axis in kept])
        moved = transpose(squeezed, [kept.index(axis) for axis in order if axis in kept])
        return reshape(moved, [form.shape[axis] for axis in order])
    return _simplest(TransposedForm(order, form))


def block(form: Form, box: Box, shape: Sequence[int]) -> Form:
    """Put a form into a box of a larger tensor."""
    form = reshape(form, [stop - start for start, stop in box])
    if form.shape == tuple(shape):
        return form
    blocks = Blocks(shape, [box], [form])
    return blocks if isinstance(form, Dense) else _simplest(blocks)


def _simplest(form: Placed) -> Form:
    (child,) = form.children
    if isinstance(child, Dense):
        return Dense(form.dense())
    if form.depth > _MAX_DEPTH or None in form.shape:
        return Derived(child, form.shape, lambda stack: form.place([stack], stacked=True))
    return form
