"""Gradients of calls, v2 loops and v2 conds, whose backward functions give out more than that.

For a loop or a cond, TensorFlow's own gradient runs with other helpers. Its module is not changed.
"""

import inspect
import types
from typing import Any, Callable, Container, Dict, List, Optional, Sequence, Tuple

from tfsafeops._tf import bodies, calls, internal, tf
from tfsafeops._tf.autograph import without_autograph

_while_v2, _cond_v2 = internal("ops.while_v2"), internal("ops.cond_v2")
_tensor_id = internal("framework.ops:tensor_id")
_REFUSES_OUTER_TENSORS = (
    "whitelisted" in inspect.signature(_while_v2._WhileBodyGradFuncGraph.capture).parameters
)
_BOOKKEEPING = 3  # a backward loop's first variables: its counter, a limit and the number of steps


class ExtraResult:
    """A `value` of a backward function, which its caller gets as `result`.

    `empty()` stands in for it where a branch is not taken. A loop starts from that, and goes on
    with `add(so_far)`.
    """

    def __init__(
        self,
        value: tf.Tensor,
        empty: Callable[[], tf.Tensor],
        add: Callable[[tf.Tensor], tf.Tensor] = tf.identity,
    ) -> None:
        self.value, self.empty, self.add = value, empty, add
        self.result: Any = None


Gradients = List[Any]
# It runs in the backward function, and gets a forward graph and what gives its inputs' gradients.
Inside = Callable[[tf.Graph, Callable[[], Gradients]], Tuple[Gradients, List[ExtraResult]]]


def gradients(
    op: tf.Operation,
    functions: bodies.Functions,
    cotangents: Sequence[Any],
    inside: Inside,
    unused: Container[int] = (),
    zeros: Container[int] = (),
) -> Gradients:
    """Differentiate `op`, which runs `functions`.

    A loop saves work on two kinds of input: the `unused` get None, and the `zeros` get zeros.
    For these, `inside` sees the gradient of one step alone.
    """
    if op.type in calls.TYPES:
        return _of_call(op, functions, cotangents, inside)
    if op.type in bodies.LOOPS:
        return _of_loop(op, functions.graphs, cotangents, inside, unused, zeros)
    return _of_branches(op, functions.graphs, cotangents, inside)


def steps_done() -> tf.Tensor:
    """Return how often the backward loop whose body is being built has run before."""
    return tf.get_default_graph().inputs[0]


def _of_call(
    op: tf.Operation, functions: bodies.Functions, cotangents: Sequence[Any], inside: Inside
) -> Any:
    (body,) = functions.graphs
    given = [
        (output, tf.convert_to_tensor(each))
        for output, each in zip(body.outputs, cotangents)
        if each is not None
    ]
    extras: List[ExtraResult] = []

    def differentiate() -> Gradients:
        ys, grad_ys = [y for y, _ in given], [tf.identity(each) for _, each in given]
        helper = internal("ops.gradients_util:_GradientsHelper")
        return helper(ys, body.inputs, grad_ys=grad_ys, src_graph=body)

    @without_autograph
    def backward() -> Any:
        found, extras[:] = inside(body, differentiate)
        return found, [extra.value for extra in extras]

    function = tf.function(backward, autograph=False).get_concrete_function()
    captured = function.captured_inputs
    forward = [each for each in captured if getattr(each, "graph", None) is body]
    outside = dict(zip(map(id, forward), bodies.give_out(op, functions, forward)))
    _describe_handles(op, body)
    found, results = function._call_flat([], [outside.get(id(each), each) for each in captured])
    for extra, result in zip(extras, results):
        extra.result = result
    return found


def _describe_handles(call: tf.Operation, body: tf.Graph) -> None:
    """A loaded loop gives out its variables' handles without their shapes and dtypes.

    A later gradient needs those, once the function gives out the handles too.
    """
    loops = (op for op in body.get_operations() if op.type in bodies.LOOPS)
    pairs = [pair for loop in loops for pair in zip(loop.inputs, loop.outputs)]
    for source, handle in [*pairs, *zip(body.outputs, call.outputs)]:
        if handle.dtype == tf.resource:
            _while_v2._copy_handle_data([source], [handle])


def _of_loop(
    op: tf.Operation,
    graphs: List[tf.Graph],
    cotangents: Sequence[Any],
    inside: Inside,
    unused: Container[int],
    zeros: Container[int],
) -> Gradients:
    body = graphs[0]
    extras: List[ExtraResult] = []
    positions = {id(argument): index for index, argument in enumerate(body.inputs)}
    indices = iter(range(len(body.inputs)))

    def preprocess(*given: Any) -> Any:
        return None if next(indices) in unused else _while_v2._preprocess_grad(*given)

    def step(ys: Any, xs: Any, state: Any, graph: tf.Graph) -> Gradients:
        places = [positions[id(x)] for x in xs]
        counters, given = list(state[:_BOOKKEEPING]), state[_BOOKKEEPING:]
        summed = [at for at, place in enumerate(places) if place not in zeros]

        def differentiate() -> Gradients:
            arguments = counters + [given[at] for at in summed]
            found = _while_v2._grad_fn([ys[at] for at in summed], xs, arguments, graph)
            counters[:], by_place = found[:_BOOKKEEPING], dict(zip(places, found[_BOOKKEEPING:]))
            return [by_place.get(place) for place in range(len(positions))]

        found, extras[:] = inside(graph, differentiate)
        return counters + [old if at in zeros else found[at] for at, old in zip(places, given)]

    def create(*given: Any) -> Any:
        graph, variables = _with(_while_v2._create_grad_func, **helpers)(*given)
        for extra in extras:
            initial = extra.empty()
            with graph.as_default():
                so_far = tf.placeholder(initial.dtype, initial.shape)
                _while_v2._copy_handle_data([initial], [so_far])
                following = extra.add(so_far)
            following.set_shape(initial.shape)
            # What the graph captured comes last, and each is one input and one output.
            captured = len(graph.external_captures)
            for ends, end in (
                (graph.inputs, so_far),
                (graph.outputs, following),
                (graph.structured_outputs, following),
            ):
                ends.insert(len(ends) - captured, end)
            variables = [*variables, initial]
        return graph, variables

    def structured(outputs: Any, given: Any, graph: tf.Graph) -> Gradients:
        last = len(outputs) - len(graph.external_captures)
        for extra, result in zip(extras, outputs[last - len(extras) : last]):
            extra.result = result
        return _while_v2._get_structured_grad_output(outputs, given, graph)

    helpers: Dict[str, Any] = {
        "_get_graph": lambda _, name, *__: graphs[name == "cond"],
        "_preprocess_grad": preprocess,
        "_grad_fn": step,
        "_create_grad_func": create,
        "_WhileBodyGradFuncGraph": _BackwardLoopBody,
        "_resolve_grad_captures": _as_the_loop_gives,
        "_get_structured_grad_output": structured,
    }
    return _with(_while_v2._WhileGrad, **helpers)(op, *cotangents)


class _BackwardLoopBody(_while_v2._WhileBodyGradFuncGraph):  # type: ignore
    """The base class loses some shapes, and in old versions refuses the outer graphs' tensors."""

    def capture(self, tensor: tf.Tensor, name: Optional[str] = None, **options: Any) -> tf.Tensor:
        if _REFUSES_OUTER_TENSORS:
            options["whitelisted"] = True
        inner = super().capture(tensor, name, **options)
        graph = getattr(tensor, "graph", None)  # an eager tensor has none
        if graph is self._forward_graph:
            inner.set_shape(tensor.shape)
        elif _REFUSES_OUTER_TENSORS and graph is not self:
            self.popped_tensor_lists.setdefault(_tensor_id(inner), inner)
        return inner


def _as_the_loop_gives(body: tf.Graph, backward: tf.Graph, op: tf.Operation) -> List[tf.Tensor]:
    outside = {id(inner): outer for inner, outer in reversed(list(zip(body.outputs, op.outputs)))}
    return [outside.get(id(each), each) for each in backward.external_captures]


def _of_branches(
    op: tf.Operation, graphs: List[tf.Graph], cotangents: Sequence[Any], inside: Inside
) -> Gradients:
    extras: Dict[tf.Graph, List[ExtraResult]] = {}
    backward: Dict[tf.Graph, tf.Graph] = {}

    def differentiate(graph: tf.Graph, given: Any) -> Gradients:
        found, extras[graph] = inside(graph, lambda: _cond_v2._grad_fn(graph, given))
        return found

    def create(graph: tf.Graph, given: Any, name: str) -> tf.Graph:
        # Each branch gives out the others' extras too, so the first call builds them all.
        if not backward:
            for each in graphs:
                backward[each] = _with(_cond_v2._create_grad_func, **helpers)(
                    each, given, _cond_v2.util.unique_grad_fn_name(each.name)
                )
            for each, function in backward.items():
                with function.as_default():
                    added = [
                        tf.identity(extra.value if owner is each else extra.empty())
                        for owner in graphs
                        for extra in extras[owner]
                    ]
                function.outputs.extend(added)
                function.structured_outputs = [*function.structured_outputs, *added]
        return backward[graph]

    helpers: Dict[str, Any] = {
        "get_func_graphs": lambda _: graphs,
        "_grad_fn": differentiate,
        "_create_grad_func": create,
        "_CondGradFuncGraph": _BackwardBranch,
    }
    stock = _cond_v2._CaseGrad if op.type.endswith("Case") else _cond_v2._IfGrad
    found = _with(stock, **helpers)(op, *cotangents)
    added = [extra for graph in graphs for extra in extras[graph]]
    first = len(found) - len(added)
    for extra, result in zip(added, found[first:]):
        extra.result = result
    return found[:first]


class _BackwardBranch(_cond_v2._CondGradFuncGraph):  # type: ignore
    """The base class cannot capture from further out than the graph that it is in."""

    def _capture_helper(self, tensor: tf.Tensor, name: Optional[str]) -> tf.Tensor:
        if tensor.graph is not self._forward_graph and self.outer_graph.building_function:
            with self.outer_graph.as_default():
                tensor = self.outer_graph.capture(tensor)
        return super()._capture_helper(tensor, name)


def _with(function: Any, **helpers: Any) -> Callable[..., Any]:
    """Return a copy of `function` that finds `helpers` in place of its module's own."""
    return types.FunctionType(
        function.__code__,
        {**function.__globals__, **helpers},
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
