"""The gradients of one call, by whichever methods its plan chose, and the reductions of them."""

import contextlib
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

from tfsafeops._backprop.gradients import gradients
from tfsafeops._backprop.placement import beside
from tfsafeops._backprop.sums import safe_sums
from tfsafeops._per_example import arguments
from tfsafeops._per_example.assertions import assertion
from tfsafeops._per_example.forms import transforms
from tfsafeops._per_example.forms.form import Dense, Form, total
from tfsafeops._per_example.forms.norms import squared_norms
from tfsafeops._per_example.forms.shapes import leading_size, widened, working_dtype
from tfsafeops._per_example.forms.streaming import is_best_streamed, weighted_sums
from tfsafeops._per_example.forms.sums import merge
from tfsafeops._per_example.graph.node import (
    Node,
    shaped_like,
)
from tfsafeops._per_example.loop import fold_examples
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
        yield


class Batch:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._looped = plan.chosen(Method.LOOP)
        graph = tf.get_default_graph()
        # A pass is shared by later calls only if it runs under the same conditions.
        place = (graph, contexts.current_context(graph), tensors.pending_control_inputs(graph))
        store = tensors.private_store(plan.ys.graph, "passes")
        self._shared: Dict[Any, Any] = store.setdefault((id(plan.ys), *place), {})
        if "count" not in self._shared:
            self._shared["count"] = _count(plan.ys)
        self.count = self._shared["count"]
        dtypes = [working_dtype(choice.target.dtype.real_dtype) for choice in plan.choices]
        self.dtype = tf.float64 if tf.float64 in dtypes else tf.float32
        self._forms = self._one_pass()

    def gradients(self) -> ByTarget:
        found = {index: form.dense() for index, form in self._forms.items()}

        def append(example: tf.Tensor, row: ByTarget, arrays: Dict[int, Any]) -> Dict[int, Any]:
            return {
                index: array.write(example + 1, tf.reshape(row[index], [-1]))
                if index in row
                else array
                for index, array in arrays.items()
            }

        arrays = {index: self._array(self._dtype_of(index)) for index in self._looped}
        arrays, present = self._fold(arrays, append)
        for index in present:
            shape = tf.concat([[self.count], self._sizes(index)], 0)
            found[index] = tf.reshape(arrays[index].concat(), shape)
        return found

    def squared_norms(self) -> tf.Tensor:
        return self._fast_squared_norms(list(self._forms)) + self._per_example(self._squared_norm)

    def dots(self, vectors: List[tf.Tensor]) -> tf.Tensor:
        def of_row(row: ByTarget) -> tf.Tensor:
            products = [row[i] * tf.conj(tf.cast(vectors[i], row[i].dtype)) for i in row]
            return self._total([tf.real(tf.reduce_sum(each)) for each in products], [])

        fast = [form.dots(tf.cast(vectors[i], form.dtype)) for i, form in self._forms.items()]
        return self._total(fast, [self.count]) + self._per_example(of_row)

    def squared_sum(self) -> ByTarget:
        def add(example: tf.Tensor, row: ByTarget, sums: ByTarget) -> ByTarget:
            return _added(sums, {i: tf.cast(_square(g), g.dtype) for i, g in row.items()})

        sums, present = self._fold(self._zeros(), add)
        fast = {index: form.squared_sum() for index, form in self._forms.items()}
        return {**fast, **{index: sums[index] for index in present}}

    def clipped_sum(self, clip_norm: tf.Tensor) -> ByTarget:
        def weight(squared_norm: tf.Tensor) -> tf.Tensor:
            return clip_norm / tf.maximum(tf.sqrt(squared_norm), clip_norm)

        def add(example: tf.Tensor, row: ByTarget, state: Any) -> Any:
            factor = weight(tf.gather(fast_norms, example) + self._squared_norm(row))
            clipped = {i: each * tf.cast(factor, each.dtype) for i, each in row.items()}
            return _added(state[0], clipped), state[1].write(example + 1, [factor])

        # An infinite bound clips nothing, but would give infinity over infinity.
        clip_norm = tf.minimum(clip_norm, self.dtype.max)
        streamed = (
            [] if self._looped else [i for i in self._forms if is_best_streamed(self._forms[i])]
        )
        kept = [index for index in self._forms if index not in streamed]
        fast_norms, found = self._fast_squared_norms(kept), {}
        if streamed:
            forms = [self._forms[index] for index in streamed]
            sums, weights = weighted_sums(forms, fast_norms, weight)
            found = dict(zip(streamed, sums))
        elif self._looped:
            (sums, array), present = self._fold((self._zeros(), self._array(self.dtype)), add)
            weights, found = array.concat(), {index: sums[index] for index in present}
            weights.set_shape([None])
        else:
            weights = weight(fast_norms)
        for index in kept:
            form = self._compacted(index)
            found[index] = form.weighted_sum(tf.cast(weights, form.dtype))
        return found

    def _one_pass(self) -> Dict[int, Form]:
        chosen = self._plan.chosen(Method.ONE_PASS)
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
        if not self._plan.has_one_example:
            return forms_of(self._plan.paths, nodes, self.count)
        found = gradients(self._plan.ys, [node.tensor for node in nodes])
        return {
            node: None if each is None else Dense(shaped_like(node, _as_dense(each))[None])
            for node, each in zip(nodes, found)
        }

    def _compacted(self, index: int) -> Form:
        key = ("compacted", self._forms[index])
        if key not in self._shared:
            self._shared[key] = transforms.compacted(self._forms[index])
        return self._shared[key]

    def _fast_squared_norms(self, indices: List[int]) -> tf.Tensor:
        if not indices:
            return tf.zeros([self.count], self.dtype)
        key = ("norms", self.dtype, *(self._forms[index] for index in indices))
        if key not in self._shared:
            self._shared[key] = squared_norms(list(map(self._compacted, indices)), self.dtype)
        return self._shared[key]

    def _fold(self, initial: Any, step: Callable[..., Any]) -> Tuple[Any, List[int]]:
        """Run `step(example, row, state)` over the examples. Also return who has a gradient."""
        if not self._looped:
            return initial, []
        nodes = [(i, node) for i, choice in self._looped.items() for node in choice.nodes]
        row: ByTarget = {}

        def with_row(example: tf.Tensor, found: List[Any], state: Any) -> Any:
            row.clear()
            for (index, _), gradient in zip(nodes, found):
                if gradient is not None:
                    gradient = _as_dense(gradient)
                    row[index] = row[index] + gradient if index in row else gradient
            return step(example, dict(row), state)

        ys = self._plan.ys
        if ys.shape.ndims != 1:
            ys = tf.reduce_sum(ys, tf.range(1, tf.rank(ys)))
            ys = tf.reshape(ys, [self.count])
        return fold_examples(ys, [node.tensor for _, node in nodes], initial, with_row), list(row)

    def _per_example(self, reduce: Callable[[ByTarget], tf.Tensor]) -> tf.Tensor:
        if not self._looped:
            return tf.zeros([], self.dtype)
        array, _ = self._fold(
            self._array(self.dtype),
            lambda example, row, array: array.write(example + 1, [reduce(row)]),
        )
        return tf.reshape(array.concat(), [self.count])

    def _array(self, dtype: tf.DType) -> tf.TensorArray:
        """Return room for a vector per example, after an empty one that an empty batch needs."""
        array = tf.TensorArray(dtype, self.count + 1, infer_shape=False, element_shape=[None])
        return array.write(0, tf.zeros([0], dtype))

    def _squared_norm(self, row: ByTarget) -> tf.Tensor:
        return self._total([tf.reduce_sum(_square(each)) for each in row.values()], [])

    def _total(self, terms: List[tf.Tensor], shape: List[Any]) -> tf.Tensor:
        return total([tf.cast(term, self.dtype) for term in terms] or [tf.zeros(shape, self.dtype)])

    def _zeros(self) -> ByTarget:
        return {i: tf.zeros(self._sizes(i), self._dtype_of(i)) for i in self._looped}

    def _sizes(self, index: int) -> tf.Tensor:
        return tf.convert_to_tensor(self._looped[index].target.sizes(), tf.int32)

    def _dtype_of(self, index: int) -> tf.DType:
        return working_dtype(self._looped[index].target.dtype)


def _count(ys: tf.Tensor) -> Any:
    if ys.shape.ndims is not None:
        return leading_size(ys)
    ranked = assertion(tf.rank(ys) > 0, f"ys is the scalar '{ys.name}', {arguments.UNREDUCED}")
    with tf.control_dependencies([ranked]):
        return tf.shape(ys)[0]


def _as_dense(gradient: Any) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        # Unlike convert_to_tensor, this does not warn of the memory that was asked for.
        rows = gradient.dense_shape[0]
        return tf.unsorted_segment_sum(widened(gradient.values), gradient.indices, rows)
    return widened(gradient)


def _square(tensor: tf.Tensor) -> tf.Tensor:
    return tf.square(tf.abs(tensor) if tensor.dtype.is_complex else tensor)


def _added(sums: ByTarget, terms: ByTarget) -> ByTarget:
    added = {i: each + terms[i] if i in terms else each for i, each in sums.items()}
    for index, each in added.items():
        each.set_shape(sums[index].shape)
    return added
