"""Carrying forms and conditions out of the gradient of a call, a v2 loop or a v2 cond."""

from typing import Any, Callable, List, Optional

from tfsafeops._forms import transforms
from tfsafeops._forms.factored import Factored
from tfsafeops._forms.form import Dense, Form
from tfsafeops._graph.node import Body, Node, sizes_for
from tfsafeops._graph.shapes import static_shape, transposed
from tfsafeops._per_example.one_pass.exits import is_worth_stacking
from tfsafeops._tf import opened, tf, xla
from tfsafeops._tf.opened import ExtraResult


class Handover:
    """Collects `extras` in the backward function of `body`, which may run any number of times.

    Each method is called there. What it returns gives the outcome once the caller has its op.
    """

    def __init__(self, body: Body, batch: Any, most_steps: Any = None) -> None:
        self._body, self._batch = body, batch
        self._room = _limit_for_xla(body) if most_steps is None else most_steps
        self.extras: List[ExtraResult] = []
        self._places: Optional[tf.Tensor] = None

    def always(self, holds: tf.Tensor) -> Callable[[], tf.Tensor]:
        return self._extra(holds, lambda: tf.constant(True), lambda so_far: so_far & holds)

    def form(self, operand: Node, form: Form) -> Callable[[], Form]:
        """Hand over the `form` of the argument that stands for `operand`."""
        if None in (*operand.static_shape, *form.shape):
            return self._formed(form, lambda: sizes_for(operand))
        terms = {term: self._term(term) for term in transforms.terms_of(form)}
        return lambda: transforms.map_terms(form, lambda term: terms[term]())

    def steps(self, part: tf.Tensor) -> Callable[[], tf.Tensor]:
        """Join a loop's parts of shape `[examples, terms, ...]`, in the order of its steps."""
        return self._scattered(part) if xla.is_compiling() else self._listed(part)

    def _term(self, term: Form) -> Callable[[], Form]:
        if not (isinstance(term, Factored) and self._keeps_factors(term)):
            return self._formed(term, lambda: list(term.shape))
        parts = list(map(self.steps if self._body.is_loop else self._or_no_terms, term.parts))
        with_parts = term.with_parts
        return lambda: with_parts(*(part() for part in parts))

    def _keeps_factors(self, term: Factored) -> bool:
        if self._body.is_call:
            return term.is_stackable
        if self._body.is_loop and xla.is_compiling() and self._room is None:
            return False
        return is_worth_stacking(term)

    def _formed(self, form: Form, sizes: Callable[[], List[Any]]) -> Callable[[], Form]:
        stack = form.dense()
        total = self._rows(
            stack, lambda: self._zeros(sizes(), stack.dtype), lambda so_far: so_far + stack
        )
        return lambda: Dense(total())

    def _or_no_terms(self, part: tf.Tensor) -> Callable[[], tf.Tensor]:
        terms, *rest = part.shape.as_list()[1:]
        # XLA wants one shape from all branches.
        sizes = [terms if xla.is_compiling() else 0, *rest]
        return self._rows(part, lambda: self._zeros(sizes, part.dtype))

    def _scattered(self, part: tf.Tensor) -> Callable[[], tf.Tensor]:
        """Put each step's terms beside the example's others. Only XLA does this in place."""
        (terms, *rest), steps = part.shape.as_list()[1:], self._room
        if self._places is None:
            self._places = (tf.range(self._batch) * steps + opened.steps_done())[:, None]
        places = self._places

        def empty() -> tf.Tensor:
            zeros = tf.zeros([self._batch * steps, terms, *rest], part.dtype)
            zeros.set_shape([None, terms, *rest])
            return zeros

        whole = self._extra(
            part, empty, lambda so_far: tf.tensor_scatter_update(so_far, places, part)
        )
        return lambda: tf.reshape(whole(), [self._batch, steps * terms, *rest])

    def _listed(self, part: tf.Tensor) -> Callable[[], tf.Tensor]:
        """Concatenate the steps' terms, whose number may differ from step to step."""
        rest, limit = part.shape.as_list()[2:], self._body.op.inputs[1]
        swap = [1, 0, *range(2, 2 + len(rest))]
        piece = transposed(part, swap)
        listed = self._extra(
            piece,
            lambda: tf.raw_ops.EmptyTensorList(
                element_shape=[size or -1 for size in piece.shape.as_list()],
                max_num_elements=limit,
                element_dtype=part.dtype,
            ),
            lambda so_far: tf.raw_ops.TensorListPushBack(input_handle=so_far, tensor=piece),
        )

        def joined() -> tf.Tensor:
            whole, _ = tf.raw_ops.TensorListConcatV2(
                input_handle=listed(),
                element_shape=[-1, self._batch, *rest],
                leading_dims=tf.zeros([0], tf.int64),
                element_dtype=part.dtype,
            )
            whole.set_shape([None, *static_shape([self._batch]), *rest])
            return transposed(whole, swap)

        return joined

    def _zeros(self, sizes: List[Any], dtype: tf.DType) -> tf.Tensor:
        zeros = tf.zeros([self._batch, *sizes], dtype)
        zeros.set_shape(static_shape([self._batch, *sizes]))
        return zeros

    def _rows(self, *fields: Any) -> Callable[[], tf.Tensor]:
        """XLA takes an unknown size that has passed a cond for one that changes from run to run."""
        result, body = self._extra(*fields), self._body
        if body.is_call or body.is_loop or not xla.is_compiling() or isinstance(self._batch, int):
            return result
        return lambda: tf.gather(result(), tf.range(self._batch))

    def _extra(self, *fields: Any) -> Callable[[], tf.Tensor]:
        extra = ExtraResult(*fields)
        self.extras.append(extra)
        return lambda: extra.result


def _limit_for_xla(body: Body) -> Any:
    """Return a loop's limit of steps, unless XLA will not know it in the backward pass."""
    if not (body.is_loop and xla.is_compiling()):
        return None
    limit = body.op.inputs[1]
    known = tf.get_static_value(limit)
    if known is not None:
        return int(known) if known >= 0 else None
    return limit if all(each.is_call for each in body.lineage[1:]) else None
