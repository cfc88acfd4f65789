"""A `GraphDef` as one list of nodes in dependency order, with every function inlined.

A v2 loop gets the `Enter` nodes and the frame of a v1 loop, so that the checks see one form.
"""

import collections
import re
from typing import Any, Container, Dict, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

from tfsafeops._tf import tf
from tfsafeops.errors import InvalidArgumentError

MAX_NODES = 5_000_000  # nested calls multiply
ENTERS = frozenset(["Enter", "RefEnter"])
FORWARDERS = ENTERS | {"Identity", "RefIdentity", "Switch", "RefSwitch"}
VARIABLES = frozenset(["Variable", "VariableV2", "VarHandleOp"])
BACKWARD_NAME = re.compile(r"(?<![^/])gradient(s|_tape)(_\d+)?/")

_EXITS = ("Exit", "RefExit")
_BACK_EDGES = ("NextIteration", "RefNextIteration")
_NO_DEFINITION = tf.NodeDef()

Shape = Tuple[int, ...]  # -1 is an unknown size


class Frame(NamedTuple):
    """A loop."""

    name: str
    parallel_iterations: int


class Edge(NamedTuple):
    node: "InlinedOp"
    port: int

    @property
    def shape(self) -> Optional[Shape]:
        shapes = self.node.shapes
        if shapes is None and self.node.op == "Enter" and self.node.inputs:
            return self.node.inputs[0].shape
        if shapes is None or self.port >= len(shapes) or shapes[self.port].unknown_rank:
            return None
        return tuple(max(dim.size, -1) for dim in shapes[self.port].dim)


class InlinedOp:
    def __init__(
        self, name: str, op: str, inputs: List[Edge], frames: Tuple[Frame, ...], anchor: str
    ) -> None:
        self.name = name
        self.op = op
        self.inputs = inputs
        self.frames = frames  # the loops around its outputs, outermost first
        self.anchor = anchor  # the op of the main graph that it is, or is called by
        self.definition = _NO_DEFINITION
        self.consumers = 0
        self.has_control_edges = False
        for source in inputs:
            source.node.consumers += 1

    def attr(self, name: str) -> Optional[tf.AttrValue]:
        return self.definition.attr[name] if name in self.definition.attr else None  # noqa: SIM401

    @property
    def shapes(self) -> Optional[Sequence[Any]]:
        recorded = self.attr("_output_shapes")
        return None if recorded is None else recorded.list.shape


def source_of(edge: Edge, through: Container[str]) -> Edge:
    """Follow first inputs for as long as the op's type is in `through`."""
    while edge.node.op in through and edge.node.inputs:
        edge = edge.node.inputs[0]
    return edge


def flattened(graph_def: tf.GraphDef, entry_points: Sequence[str]) -> List[InlinedOp]:
    """Return the nodes of the main graph, and of the functions that Python calls directly."""
    inliner = _Inliner(graph_def)
    inliner.add_scope(graph_def.node, _Scope("", (), None))
    for name in entry_points:
        inliner.add_entry_point(name)
    return inliner.nodes


class _Scope:
    """The main graph, or one call of a function."""

    def __init__(self, prefix: str, frames: Tuple[Frame, ...], anchor: Optional[str]) -> None:
        self.prefix = prefix
        self.frames = frames
        self.anchor = anchor
        self.nodes: Dict[str, InlinedOp] = {}
        self.results: Dict[str, Edge] = {}  # of calls, and the function's own arguments

    def edge(self, reference: str) -> Edge:
        """Resolve "node", "node:1", or a function's "node:output:1"."""
        name, *rest = reference.split(":")
        port = int(rest[-1]) if rest and rest[-1].isdecimal() else 0
        for key in (reference, f"{name}:{port}"):
            if key in self.results:
                return self.results[key]
        if name not in self.nodes:
            raise InvalidArgumentError(f"The graph is incomplete: it has no op {name!r}.")
        return Edge(self.nodes[name], port)


class _Inliner:
    def __init__(self, graph_def: tf.GraphDef) -> None:
        self.nodes: List[InlinedOp] = []
        self._functions = {each.signature.name: each for each in graph_def.library.function}
        self._called: Set[str] = set()
        self._calling: List[str] = []

    def add_scope(self, definitions: Sequence[tf.NodeDef], scope: _Scope) -> None:
        for definition, references in _in_order(definitions):
            inputs = [scope.edge(each) for each in references if not each.startswith("^")]
            controls = [
                scope.nodes[each[1:]]
                for each in references
                if each[1:] in scope.nodes and each.startswith("^")
            ]
            sources = [edge.node for edge in inputs] + controls
            frames = max([scope.frames] + [source.frames for source in sources], key=len)
            if definition.op in ENTERS:
                name = definition.attr["frame_name"].s.decode(errors="replace")
                frames += (Frame(scope.prefix + name, definition.attr["parallel_iterations"].i),)
            elif definition.op in _EXITS:
                frames = frames[:-1]
            anchor = definition.name if scope.anchor is None else scope.anchor
            node = self._add(scope.prefix + definition.name, definition.op, inputs, frames, anchor)
            node.definition = definition
            for controlled in controls + [node] * bool(controls):
                controlled.has_control_edges = True
            scope.nodes[definition.name] = node
            self._inline(node, scope)

    def add_entry_point(self, name: str) -> None:
        if name in self._functions and name not in self._called:
            arguments = [
                Edge(self._add(f"{name}/{each.name}", "Placeholder", [], (), ""), 0)
                for each in self._functions[name].signature.input_arg
            ]
            self._call(name, arguments, _Scope(f"{name}/", (), ""))

    def _add(self, *fields: Any) -> InlinedOp:
        if len(self.nodes) >= MAX_NODES:
            raise InvalidArgumentError(
                f"The graph has more than {MAX_NODES:,} ops once its functions are inlined. Audit "
                "its parts one by one."
            )
        self.nodes.append(InlinedOp(*fields))
        return self.nodes[-1]

    def _callees(self, definition: tf.NodeDef) -> List[str]:
        if not self._functions:
            return []
        names = [definition.op]
        for _, value in sorted(definition.attr.items()):
            names += [value.func.name, *(each.name for each in value.list.func)]
        return [name for name in names if name in self._functions]

    def _inline(self, call: InlinedOp, scope: _Scope) -> None:
        callees = self._callees(call.definition)
        if not callees:
            return
        frames, inputs = call.frames, call.inputs
        is_loop = call.op.endswith("While")
        if is_loop:
            frames += (Frame(call.name, call.definition.attr["parallel_iterations"].i),)
        elif call.op.endswith(("If", "Case")):
            inputs = inputs[1:]
        returned: Dict[int, List[Edge]] = collections.defaultdict(list)
        for name in callees:
            signature = self._functions[name].signature
            # Datasets and the like pass their functions other arguments than their own.
            direct = len(signature.input_arg) == len(inputs)
            arguments = [
                self._argument(
                    f"{call.name}/{each.name}", inputs[at] if direct else None, frames, call
                )
                for at, each in enumerate(signature.input_arg)
            ]
            results = self._call(name, arguments, _Scope(f"{call.name}/", frames, call.anchor))
            if direct and not (is_loop and name != call.definition.attr["body"].func.name):
                for port, result in enumerate(results):
                    returned[port].append(result)
        for port, results in returned.items():
            op = "Exit" if is_loop else "Identity" if len(results) == 1 else "Merge"
            result = Edge(
                self._add(f"{call.name}:{port}", op, results, call.frames, call.anchor), 0
            )
            scope.results[f"{call.definition.name}:{port}"] = result
            if call.op in self._functions:
                output = self._functions[call.op].signature.output_arg[port].name
                scope.results[f"{call.definition.name}:{output}:0"] = result

    def _argument(
        self, name: str, value: Optional[Edge], frames: Tuple[Frame, ...], call: InlinedOp
    ) -> Edge:
        if value is None:
            return Edge(self._add(name, "Placeholder", [], frames, call.anchor), 0)
        if frames is call.frames:
            return value
        return Edge(self._add(name, "Enter", [value], frames, call.anchor), 0)

    def _call(self, name: str, arguments: List[Edge], scope: _Scope) -> List[Edge]:
        if name in self._calling:  # recursion
            return []
        function = self._functions[name]
        signature = function.signature
        scope.results.update(zip((each.name for each in signature.input_arg), arguments))
        self._called.add(name)
        self._calling.append(name)
        self.add_scope(function.node_def, scope)
        self._calling.pop()
        return [scope.edge(function.ret[each.name]) for each in signature.output_arg]


def _in_order(definitions: Sequence[tf.NodeDef]) -> Iterator[Tuple[tf.NodeDef, List[str]]]:
    """Yield each node after its inputs. A loop's back edge leads to its Exit, not to its Merge."""
    by_name = {definition.name: definition for definition in definitions}
    references = {name: list(definition.input) for name, definition in by_name.items()}
    back_edges = {name for name, definition in by_name.items() if definition.op in _BACK_EDGES}
    last_values = {}
    for name, definition in by_name.items():
        if definition.op in ("Merge", "RefMerge"):
            last_values[name] = [each for each in references[name] if _name(each) in back_edges]
            references[name] = [each for each in references[name] if _name(each) not in back_edges]
    for name, definition in by_name.items():
        if definition.op in _EXITS and references[name]:
            for merge in references.get(_name(references[name][0]), [])[:1]:
                references[name] += last_values.get(_name(merge), [])

    waiting = dict.fromkeys(by_name, 0)
    dependents = collections.defaultdict(list)
    for name, sources in references.items():
        for source in map(_name, sources):
            if source in by_name:
                waiting[name] += 1
                dependents[source].append(name)
    ready = [name for name, count in waiting.items() if not count]
    for name in ready:  # grows as it goes
        yield by_name[name], references[name]
        for dependent in dependents[name]:
            waiting[dependent] -= 1
            if not waiting[dependent]:
                ready.append(dependent)
    if len(ready) < len(by_name):
        stuck = next(name for name, count in waiting.items() if count)
        raise InvalidArgumentError(f"The graph is invalid: {stuck!r} depends on a cycle.")


def _name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]
