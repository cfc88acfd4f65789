"""The gradients of one call, by whichever methods its plan chose, and the reductions of them."""

import contextlib
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Tuple

from tfsafeops._analysis.separation import Separation
from tfsafeops._backprop.gradients import gradients
from tfsafeops._backprop.placement import beside
from tfsafeops._backprop.sums import safe_sums
from tfsafeops._forms import precision, streaming, transforms
from tfsafeops._forms.form import Dense, Form, total
from tfsafeops._forms.sums import merge
from tfsafeops._graph.node import Node, shaped_like
from tfsafeops._graph.shapes import as_dense, leading_size, row_sums, sum_of_squares, working_dtype
from tfsafeops._per_example import arguments
from tfsafeops._per_example.assertions import assertion, collecting, guarded
from tfsafeops._per_example.loop import fold_examples
from tfsafeops._per_example.loop.isolation import Isolation
from tfsafeops._per_example.loop.template import Backward
from tfsafeops._per_example.one_pass.collect import forms_of
from tfsafeops._per_example.plan import Method, Plan
from tfsafeops._tf import contexts, tensors, tf

ByTarget = Dict[int, tf.Tensor]  # by position in xs; an x without a gradient has no entry
_Clip = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # from a squared norm and a bound to a weight
# From one pass' squared norm and the loop's gradients, to their weights and one for that pass.
_Weigh = Callable[[tf.Tensor, ByTarget, _Clip], Tuple[ByTarget, tf.Tensor]]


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


class Batch:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._looped = plan.chosen(Method.LOOP)
        graph = tf.get_default_graph()
        # A pass is shared by later calls only if it runs under the same conditions.
        place = (graph, contexts.current_context(graph), tensors.pending_control_inputs(graph))
        store = tensors.private_store(plan.ys.graph, "passes")
        self._shared: Dict[Any, Any] = store.setdefault(
            (id(plan.ys), plan.can_fall_back, *place), {}
        )
        if "count" not in self._shared:
            self._shared["count"] = _count(plan.ys)
        self.count = self._shared["count"]
        dtypes = [working_dtype(choice.target.dtype.real_dtype) for choice in plan.choices]
        self.dtype = tf.float64 if tf.float64 in dtypes else tf.float32
        # Unless these hold, the results are void.
        self.conditions = self._shared.setdefault("conditions", [] if plan.can_fall_back else None)
        self._assumptions = self._shared.setdefault("assumptions", [])
        with collecting() as assumed:
            self._forms = self._one_pass()
        self._assumptions += assumed

    def gradients(self) -> ByTarget:
        found = {index: form.dense() for index, form in self._forms.items()}

        def write(example: tf.Tensor, row: ByTarget, arrays: Dict[int, Any]) -> Dict[int, Any]:
            return {
                index: array.write(example, tf.reshape(row[index], self._sizes(index)))
                if index in row
                else array
                for index, array in arrays.items()
            }

        arrays = {i: self._array(self._dtype_of(i), self._sizes(i)) for i in self._looped}
        arrays, present = self._fold(arrays, write)
        for index in present:
            found[index] = arrays[index].stack()[: self.count]
        return guarded(found, self._assumptions)

    def squared_norms(self) -> tf.Tensor:
        """Return float64, since the square of a float32 norm may not be one."""
        fast = self._fast_squared_norms(list(self._forms)).values
        return guarded(fast + self._per_example(_squared_norm, tf.float64), self._assumptions)

    def dots(self, vectors: List[tf.Tensor], leading: List[Any]) -> tf.Tensor:
        """Each of `vectors` has the `leading` sizes, of which there is one at most."""

        def of_row(row: ByTarget) -> tf.Tensor:
            products = [row[i] * tf.conj(tf.cast(vectors[i], row[i].dtype)) for i in row]
            add = row_sums if leading else tf.reduce_sum
            return self._total([tf.real(add(each)) for each in products], leading)

        fast = [
            (form.stacked_dots if leading else form.dots)(tf.cast(vectors[i], form.dtype))
            for i, form in self._forms.items()
        ]
        dots = self._total(fast, [self.count, *leading])
        dots += self._per_example(of_row, self.dtype, leading)
        return guarded(dots, self._assumptions)

    def squared_sum(self) -> ByTarget:
        def add(example: tf.Tensor, row: ByTarget, sums: ByTarget) -> ByTarget:
            return _added(sums, {i: tf.cast(_square(g), g.dtype) for i, g in row.items()})

        sums, present = self._fold(self._zeros(), add)
        fast = {index: form.squared_sum() for index, form in self._forms.items()}
        return guarded({**fast, **{index: sums[index] for index in present}}, self._assumptions)

    def clipped_sum(self, clip_norm: Any, proof: Optional[Separation] = None) -> ByTarget:
        """A list has a bound for each target, which is then clipped alone.

        With a `proof`, the loop too can tell which example it is that is not finite.
        """
        clip = self._clipped_apart if isinstance(clip_norm, list) else self._clipped_together
        found = clip(tf.nest.map_structure(self._finite, clip_norm), proof)
        return guarded(found, self._assumptions)

    def _finite(self, clip_norm: tf.Tensor) -> tf.Tensor:
        """An infinite bound clips nothing, but would give infinity over infinity."""
        bound = tf.cast(clip_norm, tf.float64)
        return tf.where_v2(tf.is_inf(bound), tf.constant(self.dtype.max, tf.float64), bound)

    def _clipped_together(self, bound: tf.Tensor, proof: Optional[Separation]) -> ByTarget:
        streamed = {
            index: form
            for index, form in self._forms.items()
            if not self._looped and streaming.is_best_streamed(form)
        }
        kept = [index for index in self._forms if index not in streamed]
        squares, trusted = self._fast_squared_norms(kept, bound)
        if streamed:
            forms = list(streamed.values())
            sums, weights = streaming.clipped_sums(forms, squares, bound, self.dtype)
            found = dict(zip(streamed, sums))
        elif self._looped:

            def weigh(other: tf.Tensor, row: ByTarget, clip: _Clip) -> Tuple[ByTarget, tf.Tensor]:
                weight = clip(other + _squared_norm(row), bound)
                return dict.fromkeys(row, weight), weight

            found, weights = self._clipped_in_loop(squares, weigh, proof)
        else:
            found, weights = {}, precision.clipping_weights(squares, bound, self.dtype)
        if kept:
            sums = precision.weighted_sums(list(map(self._compacted, kept)), weights, trusted)
            found.update(zip(kept, sums))
        return found

    def _clipped_apart(self, bounds: List[tf.Tensor], proof: Optional[Separation]) -> ByTarget:
        norms = {index: self._fast_squared_norms([index], bounds[index]) for index in self._forms}
        # An example that is not finite in one target counts as zero in all of them.
        squares = total([tf.zeros([self.count], tf.float64), *(n.values for n in norms.values())])
        unclipped = tf.constant(self.dtype.max, tf.float64)

        def weigh(other: tf.Tensor, row: ByTarget, clip: _Clip) -> Tuple[ByTarget, tf.Tensor]:
            own = {index: _squared_norm({index: each}) for index, each in row.items()}
            counted = clip(total([other, *own.values()]), unclipped)
            return {index: counted * clip(own[index], bounds[index]) for index in row}, counted

        if self._looped:
            found, counted = self._clipped_in_loop(squares, weigh, proof)
        else:
            found, counted = {}, precision.clipping_weights(squares, unclipped, self.dtype)
        for index, (own, trusted) in norms.items():
            weights = counted * precision.clipping_weights(own, bounds[index], self.dtype)
            (found[index],) = precision.weighted_sums([self._compacted(index)], weights, trusted)
        return found

    def _clipped_in_loop(
        self, others: tf.Tensor, weigh: _Weigh, proof: Optional[Separation]
    ) -> Tuple[ByTarget, tf.Tensor]:
        """Return the sums, and the weights for one pass, whose squared norms are `others`."""
        xs = [choice.target.tensor for choice in self._looped.values()]
        isolation = proof and Isolation(proof, xs)
        backward = isolation.gradients if isolation and isolation.is_complete else None
        others = tf.pad(others, [[0, 1]])  # XLA compiles the gather even for an empty batch

        def clip(squared: tf.Tensor, bound: tf.Tensor) -> tf.Tensor:
            weight = precision.clipping_weights(squared, bound, self.dtype)
            if backward is None and not self._plan.has_one_example:
                # One example may have spoilt every row, and a sum of zeros would hide that.
                return tf.where_v2(tf.is_finite(squared), weight, squared)
            return weight

        def add(example: tf.Tensor, row: ByTarget, state: Any) -> Any:
            own, weight = weigh(tf.gather(others, example), row, clip)
            # A weight itself may be too small for float32.
            roots = {index: tf.cast(tf.sqrt(own[index]), each.dtype) for index, each in row.items()}
            clipped = {i: tf.math.multiply_no_nan(row[i], roots[i]) * roots[i] for i in row}
            return _added(state[0], clipped), state[1].write(example, weight)

        weights = self._array(tf.float64)
        (sums, weights), present = self._fold((self._zeros(), weights), add, backward)
        return {index: sums[index] for index in present}, self._stacked(weights)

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
            return forms_of(self._plan.paths, nodes, self.count, self.conditions)
        found = gradients(self._plan.ys, [node.tensor for node in nodes])
        return {
            node: None if each is None else Dense(shaped_like(node, as_dense(each))[None])
            for node, each in zip(nodes, found)
        }

    def _compacted(self, index: int) -> Form:
        key = ("compacted", self._forms[index])
        if key not in self._shared:
            self._shared[key] = transforms.compacted(self._forms[index])
        return self._shared[key]

    def _fast_squared_norms(
        self, indices: List[int], floor: Optional[tf.Tensor] = None
    ) -> precision.SquaredNorms:
        if not indices:
            return precision.SquaredNorms(tf.zeros([self.count], tf.float64), None)
        forms = list(map(self._compacted, indices))
        key = ("norms", *forms)
        if key not in self._shared:
            self._shared[key] = precision.estimate(forms)
        return precision.squared_norms(forms, self._shared[key], floor)

    def _fold(
        self, initial: Any, step: Callable[..., Any], backward: Optional[Backward] = None
    ) -> Tuple[Any, List[int]]:
        """Run `step(example, row, state)` over the examples. Also return who has a gradient."""
        if not self._looped:
            return initial, []
        nodes = [(i, node) for i, choice in self._looped.items() for node in choice.nodes]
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
        ys, graph = self._plan.ys, tf.get_default_graph()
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
        if not self._looped:
            return tf.zeros([], dtype)
        array, _ = self._fold(
            self._array(dtype, sizes), lambda example, row, array: array.write(example, reduce(row))
        )
        return self._stacked(array, sizes)

    def _array(self, dtype: tf.DType, sizes: Any = ()) -> tf.TensorArray:
        """Return room for a tensor per example, and a spare that gives an empty batch a shape."""
        array = tf.TensorArray(dtype, self.count + 1, infer_shape=False)
        return array.write(self.count, tf.zeros(sizes, dtype))

    def _stacked(self, array: tf.TensorArray, sizes: Sequence[Any] = ()) -> tf.Tensor:
        return tf.reshape(array.stack()[: self.count], [self.count, *sizes])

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


def _squared_norm(row: ByTarget) -> tf.Tensor:
    entries = [tf.abs(each) if each.dtype.is_complex else each for each in row.values()]
    squares = [sum_of_squares(tf.cast(each, tf.float64)) for each in entries]
    return total(squares or [tf.zeros([], tf.float64)])


def _square(tensor: tf.Tensor) -> tf.Tensor:
    return tf.square(tf.abs(tensor) if tensor.dtype.is_complex else tensor)


def _added(sums: ByTarget, terms: ByTarget) -> ByTarget:
    added = {i: each + terms[i] if i in terms else each for i, each in sums.items()}
    for index, each in added.items():
        each.set_shape(sums[index].shape)
    return added
