"""The values that `ys` are made of, as one graph that reaches into loops, conds and functions."""

from typing import Any, Dict, Iterable, List, Optional, Sequence, Set, Tuple

from tfsafeops._backprop.dead import rules
from tfsafeops._backprop.dead.rules import DeadRule, Family
from tfsafeops._graph.walk import is_back_edge, pushed_value
from tfsafeops._tf import bodies, contexts, op_gradients, tensors, tf

_LINK = rules.rule_of("Merge")
_STACK_LINK = "TsoStackLink"  # it hands the gradient of a popped value to the pushed one


class FlowValue:
    """A tensor. One in a function is a different value for each op that runs the function."""

    def __init__(self, tensor: tf.Tensor, source: "FlowOp") -> None:
        self.tensor, self.source, self.scope = tensor, source, source.scope
        self.readers: List[Tuple[FlowOp, int]] = []
        self.moves = False  # with `xs`
        self.is_target = False
        self.array: Any = None  # that of a constant, once it has been read


class FlowOp:
    """An op, or the link from a tensor at the edge of a function to those that it comes from."""

    def __init__(self, op: tf.Operation, rule: DeadRule, scope: "FlowScope") -> None:
        self.op, self.rule, self.scope = op, rule, scope
        self.first_op = op  # `op` may give way to a copy, which does not know the user's line
        self.inputs: Dict[int, FlowValue] = {}
        self.arguments: Dict[int, FlowValue] = {}  # the inputs, once its functions are laid open
        self.outputs: List[FlowValue] = []
        self.closes_loop: Set[int] = set()  # the inputs that come from the step before

    def read(self, index: int, value: FlowValue) -> None:
        self.inputs[index] = value
        value.readers.append((self, index))


class FlowScope:
    """The top level, or a function as one op runs it."""

    def __init__(self, graph: Optional[tf.Graph], call: Optional[FlowOp]) -> None:
        self.graph, self.call = graph, call
        self.sources: Dict[tf.Operation, FlowOp] = {}
        self.bodies: Dict[FlowOp, List[FlowScope]] = {}

    def find(self, op: tf.Operation) -> Optional[FlowOp]:
        graph = self.graph
        is_other = graph is not None and op.graph is not graph
        if is_other and getattr(op.graph, "name", None) == getattr(graph, "name", ""):
            # TensorFlow 1 differentiates a fresh copy of the function.
            named = {each.name: each for each in op.graph.get_operations()}
            self.move_to({own: named[own.name] for own in self.sources if own.name in named})
            self.graph = op.graph
        return self.sources.get(op)

    def repeats(self, op: tf.Operation) -> bool:
        """Whether `op`, which is one of this scope's, runs in a loop."""
        if contexts.loop_of(op) is not None:
            return True
        call = self.call
        return call is not None and (call.op.type in bodies.LOOPS or call.scope.repeats(call.op))

    def move_to(self, copies: Dict[tf.Operation, tf.Operation]) -> None:
        self.sources = {copies.get(op, op): source for op, source in self.sources.items()}
        for op, source in self.sources.items():
            source.op = op
            for value, tensor in zip(source.outputs, op.outputs):
                if tensor.shape.is_compatible_with(value.tensor.shape):
                    # A copy loses the shapes of variables, and of all that is made of them.
                    tensor.set_shape(value.tensor.shape)
                value.tensor = tensor


class Flow:
    """The ancestors of `ys`. Only the functions that `xs` reach are laid open."""

    def __init__(
        self, ys: Sequence[tf.Tensor], xs: Sequence[tf.Tensor], stops: Iterable[tf.Tensor] = ()
    ) -> None:
        self.top = FlowScope(None, None)
        self.sources: List[FlowOp] = []
        self.owners: Dict[FlowOp, Any] = {}  # what traces the backward pass of a call
        self._unread: List[FlowOp] = []
        self._stops = {each.op for each in stops}
        self._targets = set(map(id, xs))
        self._outer: Dict[tf.Graph, Dict[int, tf.Tensor]] = {}
        self._moving: List[FlowValue] = []
        self.results = [self._value(self.top, y) for y in ys]
        self._read_inputs()
        while self._moving:
            self._spread(self._moving.pop())

    def _value(self, scope: FlowScope, tensor: tf.Tensor) -> FlowValue:
        is_target = False
        while scope is self.top:  # as for `tf.gradients`, a captured tensor is the outer one
            is_target = id(tensor) in self._targets
            outer = self._captured(tensor)
            if is_target or outer is None or tensors.is_eager(outer):
                is_target = is_target or id(outer) in self._targets
                break
            tensor = outer
        source = scope.sources.get(tensor.op) or self._add(scope, tensor.op)
        value = source.outputs[tensor.value_index]
        if is_target:
            value.is_target = True
            self._move(value)
        return value

    def _captured(self, tensor: tf.Tensor) -> Optional[tf.Tensor]:
        graph = tensor.graph
        if not graph.building_function:
            return None
        if graph not in self._outer:
            self._outer[graph] = {id(inner): outer for outer, inner in tensors.captures(graph)}
        return self._outer[graph].get(id(tensor))

    def _add(self, scope: FlowScope, op: tf.Operation) -> FlowOp:
        source = scope.sources[op] = FlowOp(op, _rule_of(op), scope)
        source.outputs = [FlowValue(tensor, source) for tensor in op.outputs]
        self.sources.append(source)
        self._unread.append(source)
        return source

    def _read_inputs(self) -> None:
        while self._unread:
            source = self._unread.pop()
            inputs = [self._value(source.scope, tensor) for tensor in source.op.inputs]
            if source.rule is rules.ACTIVATION:
                source.read(1, inputs[1])  # the first is the result, which takes no gradient
            elif source.op.type == "IdentityN" and source.rule.family is Family.CARRIER:
                for output, value in zip(source.outputs, inputs):
                    self._link(source, output, [value])
            elif source.op.type == "StackPopV2" and pushed_value(source.op) is not None:
                inputs = [self._value(source.scope, pushed_value(source.op))]
                self._link(source, source.outputs[0], inputs)
            else:
                for index, value in enumerate(inputs):
                    source.read(index, value)
                if is_back_edge(source.op):
                    source.closes_loop.add(0)
                elif source.op.type == "Switch":  # an unused Exit is given zeros, which are dead
                    for op in source.op.outputs[0].consumers():
                        if op.type == "Exit":
                            self._value(source.scope, op.outputs[0])
            self._moving += [value for value in inputs if value.moves]

    def _move(self, value: FlowValue) -> None:
        if not value.moves and op_gradients.can_carry(value.tensor):
            value.moves = True
            self._moving.append(value)

    def _spread(self, value: FlowValue) -> None:
        for reader, _ in list(value.readers):
            if reader.rule.family is Family.FLAT or reader.op in self._stops:
                continue
            if reader.rule.family is Family.OPAQUE and self._open(reader):
                continue
            for output in reader.outputs:
                self._move(output)

    def _link(self, owner: FlowOp, value: FlowValue, origins: List[FlowValue]) -> FlowOp:
        link = value.source = FlowOp(owner.op, _LINK, owner.scope)
        link.outputs = [value]
        for index, origin in enumerate(origins):
            link.read(index, origin)
        self.sources.append(link)
        self._moving += [origin for origin in origins if origin.moves]
        return link

    def _open(self, call: FlowOp) -> bool:
        """Put the functions of a call, a v2 loop or a v2 cond in the place of its op."""
        if call in call.scope.bodies:
            return True
        op = call.op
        functions = _functions_of(op)
        if functions is None:
            return False
        self.owners[call] = functions.owner
        is_loop = op.type in bodies.LOOPS
        scopes = [FlowScope(graph, call) for graph in functions.graphs[: 1 if is_loop else None]]
        call.scope.bodies[call] = scopes
        arguments = list(call.inputs.values())[op.type in bodies.BRANCHES :]
        for index, value in call.inputs.items():
            value.readers.remove((call, index))
        call.arguments, call.inputs = call.inputs, {}
        ends = []
        for scope, graph in zip(scopes, functions.graphs):
            ends.append([self._value(scope, tensor) for tensor in graph.outputs])
            for index, (tensor, argument) in enumerate(zip(graph.inputs, arguments)):
                inner = self._value(scope, tensor)
                if is_loop and tensors.behind_identities(graph.outputs[index]) is not tensor:
                    self._link(call, inner, [argument, ends[0][index]]).closes_loop.add(1)
                else:
                    self._link(call, inner, [argument])
        for output, origins in zip(call.outputs, zip(*ends)):
            initial = [arguments[output.tensor.value_index]] if is_loop else []
            self._link(call, output, [*origins, *initial])
        self._read_inputs()
        return True


def _functions_of(op: tf.Operation) -> Optional[bodies.Functions]:
    body = op_gradients.body_left_to_the_runtime(op)
    if body is not None:
        families = (rules.rule_of(each.type).family for each in body.get_operations())
        return None if Family.CARRIER in families else bodies.Functions([body], True)
    if op.type not in bodies.TYPES or not op_gradients.has_gradient(op):
        return None
    functions = bodies.functions_of(op)
    return functions if functions.can_open or functions.owner is not None else None


def _rule_of(op: tf.Operation) -> DeadRule:
    rule = rules.rule_of(op.type)
    if rule.family is Family.OPAQUE and not rule.has_slope:
        return rule
    if op_gradients.gradient_override(op) not in (None, _STACK_LINK):
        return rules.ACTIVATION if op_gradients.has_stock_elementwise_gradient(op) else DeadRule()
    is_complex = any(tensor.dtype.is_complex for tensor in (*op.inputs, *op.outputs))
    return DeadRule() if is_complex and rule.family not in (Family.CARRIER, Family.FLAT) else rule
