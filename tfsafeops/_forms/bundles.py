"""Joining small forms of different tensors, so that a few ops reduce them all."""

import collections
from typing import Any, Dict, Iterator, List, Sequence, Tuple

from tfsafeops._forms.factored import Outer, StackedOuter
from tfsafeops._forms.form import Dense, Form, elements
from tfsafeops._forms.placed import Placed
from tfsafeops._graph.shapes import as_matrix, times
from tfsafeops._tf import tf

SMALL = 1 << 10  # elements for each example, which take less time to copy than an op takes to start
_MOST = 1 << 21  # elements for each example in one bundle


class Bundles:
    """Holds the entries of `forms` in `joined`. Only forms of one of the `groups` are joined."""

    def __init__(self, forms: Sequence[Form], groups: Sequence[int], largest: int = SMALL) -> None:
        self._forms = forms
        pieces = [(piece, group) for form, group in zip(forms, groups) for piece in form.pieces()]
        alike: Dict[Any, List[int]] = collections.defaultdict(list)
        held: Dict[Any, int] = collections.defaultdict(int)
        for position, (piece, group) in enumerate(pieces):
            kind, size = _kind(piece, largest)
            key = (group, piece.dtype, kind or position)
            held[key] += size
            alike[key, held[key] // _MOST].append(position)
        self._members = [{at: pieces[at][0] for at in positions} for positions in alike.values()]
        self.groups = [pieces[positions[0]][1] for positions in alike.values()]
        self.joined = [_joined(list(members.values())) for members in self._members]

    def taken_apart(self, sums: Sequence[tf.Tensor]) -> List[tf.Tensor]:
        """Return a sum for each of `forms`, given one for each of `joined`."""
        found: Dict[int, tf.Tensor] = {}
        for members, whole in zip(self._members, sums):
            found.update(zip(members, _split(list(members.values()), whole)))
        pieces = (found[position] for position in sorted(found))
        return [_assembled(form, pieces) for form in self._forms]


def _assembled(form: Form, pieces: Iterator[tf.Tensor]) -> tf.Tensor:
    if not isinstance(form, Placed):
        return next(pieces)
    return form.place([_assembled(child, pieces) for child in form.children], stacked=False)


def _kind(form: Form, largest: int) -> Tuple[Any, int]:
    """Return what a form must share with those that it joins, or None, and its size."""
    if None not in form.shape and type(form) is Dense and elements(form.shape) <= 4 * largest:
        return Dense, elements(form.shape)
    if None not in form.shape and type(form) is Outer and form.terms is not None:
        size = form.terms * sum(form.shape)
        if size <= largest:
            return (form.terms, form.shape), size
    return None, 0


def _joined(forms: List[Any]) -> Form:
    if len(forms) == 1:
        return forms[0]
    if isinstance(forms[0], Dense):
        return Dense(tf.concat([as_matrix(form.gradients) for form in forms], 1))
    return StackedOuter(
        *(tf.stack(list(parts), 2) for parts in zip(*(form.parts for form in forms)))
    )


def _split(forms: List[Form], whole: tf.Tensor) -> List[tf.Tensor]:
    if len(forms) == 1:
        return [whole]
    if not isinstance(forms[0], Dense):
        return tf.unstack(whole, len(forms))
    pieces = tf.split(whole, [times(form.shape) for form in forms])
    return [p if len(f.shape) == 1 else tf.reshape(p, f.shape) for p, f in zip(pieces, forms)]
