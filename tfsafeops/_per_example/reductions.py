"""The gradients of one call, by whichever methods its plan chose, and the reductions of them."""

import contextlib
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Tuple

from tfsafeops._backprop.dead.guards import harmless_operands
from tfsafeops._backprop.gradients import gradients
from tfsafeops._backprop.placement import beside
from tfsafeops._backprop.sums import safe_sums
from tfsafeops._forms import precision, transforms
from tfsafeops._forms.form import Dense, Form, total
from tfsafeops._forms.sums import merge
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.node import Node, shaped_like
from tfsafeops._graph.shapes import (
    as_dense,
    leading_size,
    row_sums,
    static_shape,
    sum_of_squares,
    working_dtype,
)
from tfsafeops._per_example import arguments
from tfsafeops._per_example.assertions import assertion, collecting, guarded
from tfsafeops._per_example.fallback import unless_disproved
from tfsafeops._per_example.loop import fold_examples
from tfsafeops._per_example.loop.template import Backward
from tfsafeops._per_example.one_pass.collect import forms_of
from tfsafeops._per_example.plan import Method, Plan
from tfsafeops._tf import contexts, tensors, tf

ByTarget = Dict[int, tf.Tensor]  # by position in xs; an x without a gradient has no entry


@contextlib.contextmanager
def building(ys: tf.Tensor, name: str) -> Iterator[None]:
    """Build ops beside the loss: in its graph, and on its device, wherever the variables are."""
    current = tf.get_default_graph()
    graph = current if ys.graph in tensors.enclosing_graphs(current) else ys.graph
    with contextlib.ExitStack() as scopes:
        scopes.enter_context(graph.as_default())
        scopes.enter_context(tf.name_scope(name))
        scopes.enter_context(safe_sums(graph))
        scopes.enter_context(beside(graph, ys.device))
        scopes.enter_context(collecting())
        yield


class BatchGradients:
    """With `caller_reruns`, a run that disproves a guess is left to whoever reads `conditions`."""

    def __init__(self, plan: Plan, caller_reruns: bool = False) -> None:
        self.plan = plan
        self.looped = plan.chosen(Method.LOOP)
        graph = tf.get_default_graph()
        # A pass is shared by later calls only if it runs under the same conditions.
        place = (graph, contexts.current_context(graph), tensors.pending_control_inputs(graph))
        store = tensors.private_store(plan.ys.graph, "passes")
        can_fall_back = caller_reruns or plan.can_fall_back
        self._shared: Dict[Any, Any] = store.setdefault((id(plan.ys), can_fall_back, *place), {})
        if "count" not in self._shared:
            self._shared["count"] = _count(plan.ys)
        self.count = self._shared["count"]
        dtypes = [working_dtype(choice.target.dtype.real_dtype) for choice in plan.choices]
        self.dtype = tf.float64 if tf.float64 in dtypes else tf.float32
        # Unless these hold, the results are void.
        self.conditions = self._shared.setdefault("conditions", [] if can_fall_back else None)
        self.assumptions = self._shared.setdefault("assumptions", [])
        with collecting() as assumed:
            self.forms = self._one_pass()
        self.assumptions += assumed

    def gradients(self) -> ByTarget:
        found = {index: form.dense() for index, form in self.forms.items()}

        def write(example: tf.Tensor, row: ByTarget, arrays: Dict[int, Any]) -> Dict[int, Any]:
            return {
                index: array.write(example, tf.reshape(row[index], self._sizes(index)))
                if index in row
                else array
                for index, array in arrays.items()
            }

        arrays = {i: self.array(self._dtype_of(i), self._sizes(i)) for i in self.looped}
        arrays, present = self.fold(arrays, write)
        for index in present:
            found[index] = arrays[index].stack()[: self.count]
        return guarded(found, self.assumptions)

    def squared_norms(self) -> tf.Tensor:
        """Return float64, since the square of a float32 norm may not be one."""
        fast = self.grouped(dict.fromkeys(self.forms, 0), 1).norms().values[:, 0]

        def of_row(row: ByTarget) -> tf.Tensor:
            return total(list(map(squared_norm, row.values())) or [tf.zeros([], tf.float64)])

        return guarded(fast + self._per_example(of_row, tf.float64), self.assumptions)

    def dots(self, vectors: List[tf.Tensor], leading: List[Any]) -> tf.Tensor:
        """Each of `vectors` has the `leading` sizes, of which there is one at most."""

        def of_row(row: ByTarget) -> tf.Tensor:
            products = [row[i] * tf.conj(tf.cast(vectors[i], row[i].dtype)) for i in row]
            add = row_sums if leading else tf.reduce_sum
            return self._total([tf.real(add(each)) for each in products], leading)

        fast = [
            (form.stacked_dots if leading else form.dots)(tf.cast(vectors[i], form.dtype))
            for i, form in self.forms.items()
        ]
        dots = self._total(fast, [self.count, *leading])
        dots += self._per_example(of_row, self.dtype, leading)
        return guarded(dots, self.assumptions)

    def squared_sum(self) -> ByTarget:
        def add(example: tf.Tensor, row: ByTarget, sums: ByTarget) -> ByTarget:
            return with_added(sums, {i: tf.cast(_square(g), g.dtype) for i, g in row.items()})

        sums, present = self.fold(self.zeros(), add)
        fast = {index: form.squared_sum() for index, form in self.forms.items()}
        return guarded({**fast, **{index: sums[index] for index in present}}, self.assumptions)

    def _one_pass(self) -> Dict[int, Form]:
        chosen = self.plan.chosen(Method.ONE_PASS)
        nodes = {id(node.tensor): node for choice in chosen.values() for node in choice.nodes}
        missing = [node for key, node in nodes.items() if key not in self._shared]
        if missing:
            for node, form in self._differentiate(missing).items():
                self._shared[id(node.tensor)] = form
        forms = {}
        for index, choice in chosen.items():
            terms = [self._shared[id(node.tensor)] for node in choice.nodes]
            if any(terms):
                forms[index] = merge([term for term in terms if term])
        return forms

    def _differentiate(self, nodes: List[Node]) -> Dict[Node, Optional[Form]]:
        if not self.plan.has_one_example:
            return forms_of(self.plan.paths, nodes, self.count, self.conditions)
        found = gradients(self.plan.ys, [node.tensor for node in nodes])
        return {
            node: None if each is None else Dense(shaped_like(node, as_dense(each))[None])
            for node, each in zip(nodes, found)
        }

    def grouped(self, groups: Dict[int, int], columns: int) -> precision.Grouped:
        """Return the forms of some targets, given the group of each, ready for their norms."""
        key = (columns, *((self.forms[index], group) for index, group in groups.items()))
        if key not in self._shared:
            forms = [transforms.compacted(self.forms[index]) for index in groups]
            self._shared[key] = precision.Grouped(forms, [*groups.values()], columns, self.count)
        return self._shared[key]

    def fold(
        self, initial: Any, step: Callable[..., Any], backward: Optional[Backward] = None
    ) -> Tuple[Any, List[int]]:
        """Run `step(example, row, state)` over the examples. Also return who has a gradient."""
        if not self.looped:
            return initial, []
        nodes = [(i, node) for i, choice in self.looped.items() for node in choice.nodes]
        row: ByTarget = {}

        def with_row(example: tf.Tensor, found: List[Any], state: Any) -> Any:
            row.clear()
            for (index, _), gradient in zip(nodes, found):
                if gradient is not None:
                    gradient = as_dense(gradient)
                    row[index] = row[index] + gradient if index in row else gradient
            return step(example, dict(row), state)

        ys = self._one_loss_each()
        return fold_examples(
            ys, [node.tensor for _, node in nodes], initial, with_row, backward or gradients
        ), list(row)

    def _one_loss_each(self) -> tf.Tensor:
        ys, graph = self.plan.ys, tf.get_default_graph()
        if ys.shape.ndims == 1:
            return ys
        # In the caller's v1 loop, it would count as a loss that is computed there.
        is_beside = ys.graph is graph and contexts.current_context(graph) is not None
        with contextlib.ExitStack() as scopes:
            if is_beside:
                scopes.enter_context(contexts.inside(graph, contexts.context_of(ys)))
            summed = tf.reduce_sum(ys, tf.range(1, tf.rank(ys)))
            return tf.reshape(summed, [self.count if isinstance(self.count, int) else -1])

    def _per_example(
        self, reduce: Callable[[ByTarget], tf.Tensor], dtype: tf.DType, sizes: Sequence[Any] = ()
    ) -> tf.Tensor:
        if not self.looped:
            return tf.zeros([], dtype)
        array, _ = self.fold(
            self.array(dtype, sizes), lambda example, row, array: array.write(example, reduce(row))
        )
        return self.stacked(array, sizes)

    def array(self, dtype: tf.DType, sizes: Any = ()) -> tf.TensorArray:
        """Return room for a tensor per example, and a spare that gives an empty batch a shape."""
        array = tf.TensorArray(dtype, self.count + 1, infer_shape=False)
        return array.write(self.count, tf.zeros(sizes, dtype))

    def stacked(self, array: tf.TensorArray, sizes: Sequence[Any] = ()) -> tf.Tensor:
        return tf.reshape(array.stack()[: self.count], [self.count, *sizes])

    def _total(self, terms: List[tf.Tensor], shape: List[Any]) -> tf.Tensor:
        return total([tf.cast(term, self.dtype) for term in terms] or [tf.zeros(shape, self.dtype)])

    def zeros(self) -> ByTarget:
        return {i: tf.zeros(self._sizes(i), self._dtype_of(i)) for i in self.looped}

    def _sizes(self, index: int) -> tf.Tensor:
        return tf.convert_to_tensor(self.looped[index].target.sizes(), tf.int32)

    def _dtype_of(self, index: int) -> tf.DType:
        return working_dtype(self.looped[index].target.dtype)


def reduced(batch: BatchGradients, reduction: Callable[[BatchGradients], Any]) -> Any:
    """Return `reduction(batch)`, which a run that disproves a guess takes from the loop."""
    fast, conditions = reduction(batch), list(batch.conditions or [])
    if batch.conditions is not None and shares_a_guard(batch.plan):
        conditions += [tf.reduce_all(tf.is_finite(each)) for each in tf.nest.flatten(fast)]
    return unless_disproved(
        conditions, fast, lambda: reduction(BatchGradients(batch.plan.by_loop()))
    )


def shares_a_guard(plan: Plan) -> bool:
    """Say whether one example that reads a weight at a pole makes the others NaN, in one pass."""
    states = plan.paths.states
    return bool(plan.chosen(Method.ONE_PASS)) and any(
        (node.op, index) in harmless_operands(node.op.graph)
        for node, state in states.items()
        for index, operand in enumerate(node.inputs if isinstance(state, Layout) else ())
        if not (operand.holds_batch_data or isinstance(states.get(operand), Layout))
    )


def in_order(plan: Plan, found: ByTarget, leading: List[Any], zeros: bool) -> List[Any]:
    """Return a result for each target, whose own axes come after those of the sizes `leading`."""
    results, waits = [], tensors.pending_control_inputs(tf.get_default_graph())
    for index, choice in enumerate(plan.choices):
        target, result = choice.target, found.get(index)
        if result is not None and (waits or not result.shape.is_fully_defined()):
            result = tf.identity(result)
        elif result is None and zeros:
            sizes = tf.convert_to_tensor(target.sizes(), tf.int32)
            sizes = tf.concat([leading, sizes], 0) if leading else sizes
            result = tf.zeros(sizes, working_dtype(target.dtype))
        if result is not None and target.shape is not None:
            result.set_shape([*static_shape(leading), *target.shape])
        results.append(result)
    return results


def _count(ys: tf.Tensor) -> Any:
    if ys.shape.ndims is not None:
        return leading_size(ys)
    ranked = assertion(tf.rank(ys) > 0, f"ys is the scalar '{ys.name}', {arguments.UNREDUCED}")
    with tf.control_dependencies([ranked]):
        return tf.shape(ys)[0]


def squared_norm(gradient: tf.Tensor) -> tf.Tensor:
    entries = tf.abs(gradient) if gradient.dtype.is_complex else gradient
    return sum_of_squares(tf.cast(entries, tf.float64))


def _square(tensor: tf.Tensor) -> tf.Tensor:
    return tf.square(tf.abs(tensor) if tensor.dtype.is_complex else tensor)


def with_added(sums: ByTarget, terms: ByTarget) -> ByTarget:
    added = {i: each + terms[i] if i in terms else each for i, each in sums.items()}
    for index, each in added.items():
        each.set_shape(sums[index].shape)
    return added
