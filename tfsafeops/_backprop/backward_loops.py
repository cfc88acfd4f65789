"""The gradient of a backward v1 loop, which is what a second derivative passes through.

A backward loop is an ordinary loop, except that it pops the forward loop's values from stacks,
which autodiff cannot follow. So a token is passed from each push to its pop, for autodiff to follow
in its place. On the way back, the pop's gradient is put on a stack of its own, which the push
takes it from. All this is added when a second derivative is first asked for, and changes no value.
"""

import collections
import contextlib
from typing import Any, Dict, Iterator, List, Optional, Set

from tfsafeops._backprop import cross_entropy
from tfsafeops._backprop.backward_conds import Branches
from tfsafeops._graph.solver import reachable
from tfsafeops._graph.walk import origin, pushed_value
from tfsafeops._tf import contexts, loops, op_gradients, rewiring, tensors, tf
from tfsafeops._tf.contexts import Context
from tfsafeops._tf.gradient_hooks import replaced_gradients
from tfsafeops._tf.tensors import differentiated_in, is_symbolic
from tfsafeops.errors import UnsupportedGraphError

_LINK = "TsoStackLink"


@contextlib.contextmanager
def differentiable_backward_loops(ys: Any, xs: Any) -> Iterator[None]:
    """Let the default graph be differentiated through any backward loops between `xs` and `ys`."""
    ends, starts = (list(filter(is_symbolic, differentiated_in(each))) for each in (ys, xs))
    between = _between(ends, starts)
    losses = cross_entropy.replacements(between)
    with _linked(ends, between), replaced_gradients(losses):
        yield


@contextlib.contextmanager
def _linked(ends: List[tf.Tensor], between: Set[tf.Operation]) -> Iterator[None]:
    graph = tf.get_default_graph()
    around = contexts.lineage(contexts.current_context(graph))
    exits = (contexts.context_of(op) for op in between if op.type == "Exit")
    backward = set(filter(rewiring.is_backward_loop, exits))
    pops = [op for op in between if op.type == "StackPopV2" and contexts.loop_of(op) not in around]
    if not backward and not pops:
        yield
        return
    links = tensors.private_store(graph, "stack_links")  # the pop that each link is for
    unlinked = sorted(set(pops) - set(links.values()), key=lambda pop: pop.name)
    for pop in unlinked:
        if contexts.loop_of(pop) is None:
            raise UnsupportedGraphError(
                f"'{pop.name}' is part of the gradient of a v1 loop that was imported, and an "
                "exported graph does not describe such a loop. Import the forward graph, and take "
                "both derivatives with tso.gradients."
            )
    enclosing = {each for loop in backward for each in contexts.lineage(loop)} - set(around)
    with rewiring.as_forward_loops(backward):
        with tf.name_scope("stack_links"), loops.only_on(""):
            _link(unlinked, Branches(ends, set(filter(contexts.is_loop, enclosing))), links)
        stacks = tensors.private_store(graph, "gradient_stacks")
        stacks.update(dict.fromkeys(pops))
        try:
            yield
        finally:
            stacks.clear()


def _between(ys: List[tf.Tensor], xs: List[tf.Tensor]) -> Set[tf.Operation]:
    """Return the ops through which a gradient of `ys` may reach `xs`, by edges or by stacks."""
    readers = collections.defaultdict(list)

    def sources(op: tf.Operation) -> List[tf.Operation]:
        inputs = op.inputs
        if op.type == "StackPopV2":
            inputs = [each for each in [pushed_value(op)] if each is not None]
            if inputs and inputs[0].dtype == tf.resource:  # the handle of an array
                return []
        elif op_gradients.stops_gradients(op) or (
            op.type == "PreventGradient" and cross_entropy.loss_behind(op) is None
        ):
            return []
        found = [tensor.op for tensor in inputs if op_gradients.can_carry(tensor)]
        for source in found:
            readers[source].append(op)
        return found

    reachable([y.op for y in ys], sources)
    return set(reachable([x.op for x in xs], readers.__getitem__))


def _link(
    pops: List[tf.Operation], branches: Branches, links: Dict[tf.Operation, tf.Operation]
) -> None:
    graph = tf.get_default_graph()
    pushed: Dict[Context, List[tf.Operation]] = collections.defaultdict(list)  # by value's place
    nested: Dict[Context, Dict[Context, None]] = collections.defaultdict(dict)
    outermost: Dict[Context, List[tf.Operation]] = collections.defaultdict(list)
    for pop in pops:
        forward = _own_contexts(contexts.context_of(pushed_value(pop)), contexts.context_of(pop))
        pushed[forward[0]].append(pop)
        outermost[forward[-1]].append(pop)
        for inner, outer in zip(forward, forward[1:]):
            nested[outer][inner] = None

    def tied(pop: tf.Operation, value: tf.Tensor, token: tf.Tensor) -> List[tf.Tensor]:
        with graph.gradient_override_map({"IdentityN": _LINK}), tf.device(value.device):
            results = tf.identity_n([value, token])
        links[results[0].op] = pop
        return results

    def within(context: Context, token: Optional[tf.Tensor] = None) -> tf.Tensor:
        with contexts.inside(graph, context):
            token = tf.zeros([]) if token is None else token
            for pop in pushed[context]:
                token = tied(pop, pushed_value(pop), token)[1]
            # Each starts afresh. A loop cannot wait for what is made of its own results.
            return sum(map(after, nested[context]), token)

    def after(context: Context) -> tf.Tensor:
        """Return a token that has met every value in `context`, as it is outside of that."""
        around = contexts.outer(context)
        with contexts.inside(graph, around):
            if contexts.is_loop(context):
                first = [tf.zeros([], name="token")]
                last = contexts.add_loop_variables(context, first, lambda t: [within(context, *t)])
                return last[0]
            predicate, outcome = contexts.cond_branch(context)
            with contexts.inside(graph, branches.branch(around, predicate, 1 - outcome)):
                ends = [tf.zeros([]), within(context)]
            return tf.raw_ops.Merge(inputs=ends if outcome else ends[::-1])[0]

    for loop, its_pops in outermost.items():
        token = after(loop)
        for pop in its_pops:
            (popped,) = pop.outputs
            readers = popped.consumers()
            with contexts.inside(graph, contexts.context_of(pop)):
                rewiring.redirect(readers, popped, tied(pop, popped, token)[0])


@tf.RegisterGradient(_LINK)
def _link_gradient(link: tf.Operation, of_value: Any, of_token: tf.Tensor) -> List[Any]:
    pop = tensors.private_store(link.graph, "stack_links")[link]
    # For each pop whose value the pass has to follow: None, until its gradients have a stack.
    stacks = tensors.private_store(link.graph, "gradient_stacks")
    if link.inputs[0].op is not pop:
        return [_popped(stacks.get(pop), link.inputs[0], of_token), of_token]
    if pop not in stacks:
        return [None, None]
    return [None, _push(pop, tf.convert_to_tensor(of_value), stacks)]


def _push(pop: tf.Operation, gradient: tf.Tensor, stacks: Dict[tf.Operation, Any]) -> tf.Tensor:
    """Keep the gradient of `pop` in each iteration. Return the token's, dead where that is."""
    graph = pop.graph
    own = _own_contexts(contexts.context_of(pop), contexts.context_of(pushed_value(pop)))
    lineage = contexts.lineage(contexts.current_context(graph))
    loop, outermost = lineage[0], lineage[sum(map(contexts.is_loop, own)) - 1]
    with loops.only_on(pop.device):
        with contexts.inside(graph, contexts.outer(outermost)):
            stack = tf.raw_ops.StackV2(
                max_size=origin(pop.inputs[0]).op.inputs[0], elem_type=gradient.dtype
            )
            with tf.control_dependencies([rewiring.counter_exit(outermost)]):
                stacks[pop] = tf.identity(stack, name="filled")
        push = tf.raw_ops.StackPushV2(handle=stack, elem=gradient, swap_memory=loop.swap_memory).op
    rewiring.keep_in_step(loop, push)
    with tf.control_dependencies([push]):
        return tf.zeros([])


def _popped(stack: Optional[tf.Tensor], value: tf.Tensor, token: tf.Tensor) -> Optional[tf.Tensor]:
    if stack is None:
        return None
    with loops.only_on(stack.device), tf.control_dependencies([tf.identity(token)]):
        gradient = tf.raw_ops.StackPopV2(handle=stack, elem_type=value.dtype.base_dtype)
    rewiring.keep_in_step(contexts.current_context(value.graph), gradient.op)
    return gradient


def _own_contexts(context: Context, other: Context) -> List[Context]:
    """Return `context` and those around it that `other` is not in, innermost first."""
    shared = contexts.lineage(other)
    return [each for each in contexts.lineage(context) if each not in shared]
