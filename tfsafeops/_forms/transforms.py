"""Changes that apply to every term of a form and keep its structure."""

import contextlib
from typing import Any, Callable, ContextManager, List, Optional

from tfsafeops._forms.factored import Factored, Outer
from tfsafeops._forms.form import Dense, Derived, Form, Scaled
from tfsafeops._forms.placed import Blocks, Composite, block
from tfsafeops._forms.rows import Rows
from tfsafeops._forms.sums import Sum, merge
from tfsafeops._tf import tf


def map_terms(
    form: Form,
    function: Callable[[Form], Form],
    scope: Callable[[], ContextManager[Any]] = contextlib.ExitStack,
) -> Form:
    """Apply `function` to each term, and put the results together again inside `scope`."""
    if not isinstance(form, Composite):
        return function(form)
    children = [map_terms(child, function, scope) for child in form.children]
    with scope():
        return form.with_children(children)


def terms_of(form: Form) -> List[Form]:
    if not isinstance(form, Composite):
        return [form]
    return [term for child in form.children for term in terms_of(child)]


def cast(form: Form, dtype: tf.DType) -> Form:
    return form if form.dtype == dtype else form.converted(dtype)


def scale(form: Form, factor: tf.Tensor) -> Form:
    """Multiply by a scalar."""

    def of_term(term: Form) -> Form:
        if isinstance(term, Factored):
            return term.mapped(lambda first, second: (first, second * factor))
        if isinstance(term, Scaled):
            return Scaled(term.multiples, term.base * factor)
        return derive(term, term.shape, lambda stack: stack * factor)

    return map_terms(form, of_term)


def sliced(form: Form, axis: int, start: int, stop: int) -> Form:
    """Return the form of the entries from `start` to `stop` along `axis`."""

    def cut(part: tf.Tensor) -> tf.Tensor:
        return part[..., start:stop]

    if (start, stop) == (0, form.shape[axis]):
        return form
    shape = (*form.shape[:axis], stop - start, *form.shape[axis + 1 :])
    if isinstance(form, Blocks):
        pieces = []
        for box, child in zip(form.boxes, form.children):
            first, low, high = box[axis][0], max(box[axis][0], start), min(box[axis][1], stop)
            if low < high:
                moved = (*box[:axis], (low - start, high - start), *box[axis + 1 :])
                pieces.append(block(sliced(child, axis, low - first, high - first), moved, shape))
        if pieces:
            return merge(pieces)
    keeps_factors = (Outer, Rows, Blocks)
    if isinstance(form, Sum) and all(isinstance(each, keeps_factors) for each in form.children):
        return form.with_children([sliced(each, axis, start, stop) for each in form.children])
    if isinstance(form, Rows) and axis == 0:
        return form.moved(lambda ids: ids - start, stop - start)
    if isinstance(form, (Outer, Rows)):
        return form.mapped(lambda left, right: (left, cut(right)) if axis else (cut(left), right))
    return derive(
        form, shape, lambda stack: stack[(*[slice(None)] * (1 + axis), slice(start, stop))]
    )


def derive(
    form: Form,
    shape: tuple,
    pull: Callable[[tf.Tensor], tf.Tensor],
    dtype: Optional[tf.DType] = None,
) -> Form:
    """Apply `pull` to the gradients: now if that takes no more memory than they do, else later."""
    derived = Derived(form, shape, pull, dtype)
    small = isinstance(form, Dense) and derived.width == form.width
    return Dense(derived.dense()) if small else derived


def compacted(form: Form) -> Form:
    """Form the gradients wherever that is cheaper than working on their factors."""
    if isinstance(form, Sum) and any(isinstance(term, Rows) for term in form.children):
        return form  # an embedding, which is never formed for a whole batch
    if isinstance(form, Composite):
        return form.with_children([compacted(child) for child in form.children])
    return form.compacted() if isinstance(form, Factored) else form
