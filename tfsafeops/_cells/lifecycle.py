"""Which attributes a class sets on construction, and which only once it is used.

A used cell mixes its settings with the weights and caches of its first call, and has not kept
its constructor's arguments. Its methods' bytecode tells the two apart, even with no source file.
"""

import dis
import functools
import types
from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional, Set

from tfsafeops._graph.solver import reachable
from tfsafeops._tf.cells import is_base

_VARIABLE_MAKERS = frozenset(
    ["Variable", "add_variable", "add_weight", "get_variable", "model_variable"]
)
_NOISE_MAKERS = frozenset(
    [
        "dropout",
        "normal",
        "random_normal",
        "random_uniform",
        "sample",
        "truncated_normal",
        "uniform",
    ]
)
_GROWERS = frozenset(["append", "extend", "insert", "setdefault", "update"])
_EMPTY_CONTAINERS = {"BUILD_LIST": list, "BUILD_MAP": dict}

Initial = Optional[Callable[[], Any]]


class Phase(NamedTuple):
    """What a group of methods does."""

    stores: Dict[str, List[Initial]]  # for each assignment, a maker of its value if it is literal
    loads: Set[str]  # the attributes of self that it reads
    grown: Set[str]  # the containers of self that it adds to
    mentions: Set[str]  # every attribute and global that it reads, of any object

    @property
    def makes_variables(self) -> bool:
        return bool(self.mentions & _VARIABLE_MAKERS)

    @property
    def makes_noise(self) -> bool:
        return bool(self.mentions & _NOISE_MAKERS)


class Lifecycle(NamedTuple):
    construction: Phase
    use: Phase

    def initial(self, name: str) -> Initial:
        """Return a maker of the value that attribute `name` had before use, if that is certain."""
        makers = self.construction.stores.get(name, [])
        if len(makers) != 1:
            return None
        if makers[0] in _EMPTY_CONTAINERS.values():
            changed = name in self.use.grown or name in self.use.stores
            return makers[0] if changed and name not in self.construction.loads else None
        return makers[0] if name in self.use.stores else None


def lifecycle(value: Any) -> Lifecycle:
    """Return the lifecycle of `value`'s class."""
    return _lifecycle_of_class(value.__class__)


@functools.lru_cache(maxsize=256)
def _lifecycle_of_class(cls: type) -> Lifecycle:
    return Lifecycle(_phase(cls, ["__init__"]), _phase(cls, ["__call__", "build", "call"]))


def closure_of(function: types.FunctionType) -> Dict[int, Any]:
    """Return the values that `function` closes over, by position."""
    values = {}
    for position, slot in enumerate(function.__closure__ or ()):
        try:
            values[position] = slot.cell_contents
        except ValueError:  # a variable that is not assigned yet
            continue
    return values


def _phase(cls: type, entry_points: Iterable[str]) -> Phase:
    phase = Phase({}, set(), set(), set())

    def read_method(name: str) -> Set[str]:
        for owner in (each for each in cls.__mro__ if not is_base(each)):
            for code in _code_of(vars(owner).get(name)):
                _read(code, code.co_varnames[0] if code.co_argcount else "self", phase)
        return phase.loads

    reachable(entry_points, read_method)
    return phase


def _code_of(method: Any) -> List[types.CodeType]:
    """Return a method's code, and that of the functions which its decorators close over."""

    def functions(values: Iterable[Any]) -> List[types.FunctionType]:
        return [each for each in values if isinstance(each, types.FunctionType)]

    first = functions([method.fget if isinstance(method, property) else method])
    return [each.__code__ for each in reachable(first, lambda f: functions(closure_of(f).values()))]


def _read(code: types.CodeType, self_name: str, phase: Phase) -> None:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        on_self = at > 0 and _loads(steps[at - 1], self_name)
        if step.opname == "STORE_ATTR" and on_self:
            phase.stores.setdefault(step.argval, []).append(_literal(steps[at - 2], steps[at - 1]))
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL"):
            phase.mentions.add(step.argval)
            if on_self and step.opname != "LOAD_GLOBAL":
                phase.loads.add(step.argval)
                if _grows(steps[at + 1 : at + 3]):
                    phase.grown.add(step.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            _read(constant, self_name, phase)


def _loads(step: dis.Instruction, name: str) -> bool:
    # Python 3.13 fuses two loads into one instruction.
    loaded = step.argval[-1] if "FAST_LOAD_FAST" in step.opname else step.argval
    return ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") and loaded == name


def _literal(value: dis.Instruction, target: dis.Instruction) -> Initial:
    if target.is_jump_target or isinstance(target.argval, tuple):  # `x or None`, or a fused load
        return None
    if value.opname == "LOAD_CONST":
        return lambda: value.argval
    return _EMPTY_CONTAINERS.get(value.opname) if value.argval == 0 else None


def _grows(following: List[dis.Instruction]) -> bool:
    method = following[0]
    return (method.opname in ("LOAD_ATTR", "LOAD_METHOD") and method.argval in _GROWERS) or any(
        step.opname == "STORE_SUBSCR" for step in following
    )
