"""Finding the ops whose gradient can turn a dead entry into NaN.

That takes a selection after the op, and a value or a slope that can be infinite at it.
"""

import enum
from typing import Any, Dict, Iterable, Iterator, List, Optional, Set, Tuple

import numpy as np

from tfsafeops._backprop.dead import ranges, rules
from tfsafeops._backprop.dead.flow import Flow, FlowOp, FlowValue
from tfsafeops._backprop.dead.rules import Family, Selects, Singularity
from tfsafeops._graph.ordering import sources_first
from tfsafeops._graph.solver import leaves, reachable, solve
from tfsafeops._tf import bodies, contexts, tf


class Reach(enum.IntEnum):
    """How far back a selection is taken to leave entries dead.

    Nearly every network has a ReLU, a slice or a mask, so following each to the inputs would guard
    all of them for entries that hardly ever exist.
    """

    NONE = 0
    LAYER = 1  # up to the nearest matrix product: few ReLUs are off for a whole row
    POSITION = 2  # as long as positions stay apart, so not through attention or a loop's state
    ALL = 3


class Cause(enum.Flag):
    """Why a value may not be finite."""

    NONE = 0
    DATA = enum.auto()  # it is made of what was fed
    OPS = enum.auto()  # an op before it is singular, or a constant is infinite


Reaches = Dict[FlowValue, Reach]
_CAUSES = (Cause.DATA, Cause.OPS)
_MIXING = (Family.PRODUCT, Family.ROWS, Family.OPAQUE)


class Hazards:
    """The ops of `flow` that need a guard. `beyond` holds what selects among its results."""

    def __init__(self, flow: Flow, beyond: Dict[FlowValue, Dict[Cause, Reach]]) -> None:
        self.flow, self.ranges = flow, ranges.Ranges()
        self.moving = [each for each in flow.sources if _moves(each)]
        self.used = reachable(flow.results, _moving_inputs)
        self._results = set(flow.results)
        self.singular: Dict[FlowOp, Singularity] = {}
        for source in flow.sources:
            found = None if self.ranges.is_norm(source) else self.ranges.singularity(source)
            if found is not None:
                self.singular[source] = found
        self._selections: Dict[tuple, Reach] = {}
        self._reach = {cause: self._reaches(cause, beyond) for cause in _CAUSES}
        self.causes = self._causes()
        self.guarded = {each for each in self.moving if self._needs_guard(each)}
        self.flooded = self._flooded()
        self._is_direct: Dict[FlowValue, bool] = {}

    def reach(self, value: FlowValue, cause: Cause = Cause.OPS) -> Reach:
        return self._reach[cause].get(value, Reach.NONE)

    def reaches_after(self, source: FlowOp) -> Dict[Cause, Reach]:
        used = [each for each in source.outputs if each in self.used]
        return {c: max((self.reach(v, c) for v in used), default=Reach.NONE) for c in _CAUSES}

    def readers(self, value: FlowValue) -> List[Tuple[FlowOp, int]]:
        """Return the ops, with the index of their input, through which a gradient comes back."""
        return [
            (reader, index)
            for reader, index in value.readers
            if any(each in self.used and each.moves for each in reader.outputs)
        ]

    def poles(self, source: FlowOp) -> Tuple[float, ...]:
        """Return the points at which a zero that comes back to the op may be one by chance."""
        found = self.singular.get(source)
        return found.poles if found and source.inputs[found.operand].moves else ()

    def selection(self, source: FlowOp, index: int, cause: Cause = Cause.OPS) -> Reach:
        """Return the reach with which the op itself selects among the entries of an input."""
        key = source, index, cause
        if key not in self._selections:
            self._selections[key] = self._selection(*key)
        return self._selections[key]

    def _selection(self, source: FlowOp, index: int, cause: Cause) -> Reach:
        selects, for_data = source.rule.selects, cause is Cause.DATA
        if selects is Selects.BY_VALUE:
            return Reach.NONE if for_data else Reach.LAYER
        if selects is Selects.BY_INDEX:
            others = [each for each in source.inputs.values() if not each.tensor.dtype.is_floating]
            if any(_is_computed(each) for each in others):
                return Reach.ALL
            # Several slices usually take a tensor apart, such as into the gates of a cell.
            is_one_of_many = len(self.readers(source.inputs[index])) > 1
            return Reach.NONE if for_data and is_one_of_many else Reach.POSITION
        if source.rule.family is Family.CARRIER:
            return Reach.ALL if self._is_for_one_branch(source.inputs[index]) else Reach.NONE
        if selects is None or len(source.inputs) not in (2, 3):
            return Reach.NONE
        chooser = source.inputs[0 if selects is Selects.BY_CONDITION else 1 - index]
        if chooser.moves or (selects is Selects.BY_FACTOR and not self.ranges.may_be_zero(chooser)):
            return Reach.NONE
        makers = ranges.nearby_sources(chooser)
        if any(each.op.type in rules.UNIFORM_DRAWS for each in makers):  # dropout
            return Reach.NONE if for_data else Reach.LAYER
        if selects is Selects.BY_CONDITION or source.op.type == "MulNoNan":
            return Reach.ALL
        is_mask = any(each.outputs[0].tensor.dtype == tf.bool for each in makers)
        if source.rule.family is Family.PRODUCT:  # or every first layer would count
            is_mask = is_mask or ranges.constant(chooser) is not None
            return Reach.LAYER if is_mask and not for_data else Reach.NONE
        return Reach.LAYER if for_data and not is_mask else Reach.POSITION

    def _is_for_one_branch(self, value: FlowValue) -> bool:
        """Whether only one branch of a cond reads `value`, so that it is dead in the others."""
        branches: Set[Any] = set()
        for reader, _ in self.readers(value):
            if not _enters_branch(reader):
                return False
            is_switch, used = reader.op.type == "Switch", self.used.keys() & reader.outputs
            branches.update(each.tensor.value_index if is_switch else each.scope for each in used)
        return len(branches) == 1

    def _reaches(self, cause: Cause, beyond: Dict[FlowValue, Dict[Cause, Reach]]) -> Reaches:
        """An entry is dead only if it is so for every reader, so reaches fall from the top."""
        reaches = {each: Reach.ALL for source in self.flow.sources for each in source.outputs}
        for value in self.flow.results:
            reaches[value] = beyond.get(value, {}).get(cause, Reach.NONE)

        def visit(source: FlowOp) -> Iterator[FlowOp]:
            after = self._after(source, reaches)
            for index, value in source.inputs.items():
                if not value.moves:
                    continue
                reach = max(self.selection(source, index, cause), _passed(source, index, after))
                if _enters_branch(source):  # what one branch reads in full, another may not
                    others = (each for each, _ in self.readers(value) if _enters_branch(each))
                    reach = max([reach, *(self._after(each, reaches) for each in others)])
                if reach < reaches[value]:
                    reaches[value] = reach
                    yield value.source

        solve((each.source for each in self.used if each.moves), visit)
        return {value: reach for value, reach in reaches.items() if value.moves}

    def _after(self, source: FlowOp, reaches: Reaches) -> Reach:
        moving = [each for each in source.outputs if each.moves]
        used = [reaches[each] for each in moving if each in self.used]
        if source.rule.family is Family.LINEAR and len(used) < len(moving):  # a part is left out
            return max([Reach.POSITION, *used])
        choose = max if source.rule.family is Family.LINEAR else min
        return choose(used, default=Reach.ALL)

    def _causes(self) -> Dict[FlowValue, Cause]:
        causes: Dict[FlowValue, Cause] = {}

        def visit(source: FlowOp) -> List[FlowOp]:
            cause, changed = self._own_cause(source), []
            for value in source.inputs.values():
                if _shows_through(source, value):
                    cause |= causes.get(value, Cause.NONE)
            for value in source.outputs if cause else ():
                new = cause
                if value.moves and source.rule.family in _MIXING:
                    # With no selection to come, it could not be infinite beside a finite result.
                    new &= _causes_among({each: self.reach(value, each) for each in _CAUSES})
                is_own = value.source is source and _holds_floats(value.tensor)
                if is_own and new != causes.get(value, Cause.NONE):
                    causes[value] = new
                    changed += [reader for reader, _ in value.readers]
            return changed

        solve(filter(self._own_cause, self.flow.sources), visit)
        return causes

    def _own_cause(self, source: FlowOp) -> Cause:
        if not source.outputs or source.arguments or source.outputs[0].source is not source:
            return Cause.NONE
        found = self.singular.get(source)
        if found is not None:
            operand = source.inputs[found.operand]
            # A scalar, such as dropout's rate, spoils all entries or none.
            is_setting = not operand.moves and operand.tensor.shape.ndims == 0
            return Cause.NONE if is_setting and source.outputs[0].tensor.shape.ndims else Cause.OPS
        if source.op.type == "Const":
            value = source.outputs[0]
            if not value.tensor.dtype.is_floating or value.is_target:
                return Cause.DATA
            return Cause.NONE if np.isfinite(ranges.constant(value)).all() else Cause.OPS
        is_input = source.rule.family is Family.OPAQUE and not ranges.operands_of(source)
        is_made = source.op.type in rules.VARIABLES or rules.is_draw(source.op.type)
        is_input = is_input or source.op.type in rules.PLACEHOLDERS
        is_handle = all(each.tensor.dtype == tf.resource for each in source.outputs)
        return Cause.DATA if is_input and not (is_made or is_handle) else Cause.NONE

    def _needs_guard(self, source: FlowOp) -> bool:
        if not (source.rule.has_slope and source.rule.back and source.outputs[0].moves):
            return False
        output = source.outputs[0]
        if source.rule.family is Family.ROWS and any(
            each in self.used for each in source.outputs[1:]
        ):
            return False
        for index, value in source.inputs.items():
            cause = self.causes.get(value, Cause.NONE)
            if source in self.singular:
                cause |= Cause.OPS
            if not cause or not self.is_read(source, index):
                continue
            passed = {each: _passed(source, index, self.reach(output, each)) for each in _CAUSES}
            if cause & _causes_among(passed):
                return True
        return False

    @staticmethod
    def is_read(source: FlowOp, index: int) -> bool:
        """Whether a gradient reads this input. That of a factor reads only the other one."""
        is_factor = source.rule.family is Family.PRODUCT or source.rule.selects is Selects.BY_FACTOR
        return not is_factor or any(v.moves for at, v in source.inputs.items() if at != index)

    def _flooded(self) -> Dict[FlowOp, bool]:
        """Return the ops that a true infinite slope may come back to, and meet a constant zero.

        Each has whether that slope may be a root's.
        """
        starts: Dict[bool, List[FlowValue]] = {True: [], False: []}
        for source, singularity in self.singular.items():
            if self.poles(source):
                starts[singularity.is_root].append(source.inputs[singularity.operand])

        def nearby_inputs(value: FlowValue) -> Iterable[FlowValue]:
            return () if value.source.rule.family in _MIXING else _moving_inputs(value)

        # At any other pole the value is infinite too, and only the same layer can hide that.
        found = {value.source: False for value in reachable(starts[False], nearby_inputs)}
        found.update((value.source, True) for value in reachable(starts[True], _moving_inputs))
        return {source: is_root for source, is_root in found.items() if self._stops_floods(source)}

    def _stops_floods(self, source: FlowOp) -> bool:
        """Whether the op's gradient multiplies by what can be a zero that does not move."""
        rule = source.rule
        is_product = len(rule.zero_if) > 1 or source.op.type in rules.SLOPE_FROM_A_FACTOR
        is_relu = rule.selects is Selects.BY_VALUE and bool(rule.zero_if)
        vanishes = rule.vanishes and source.inputs[0] in self.causes
        return _moves(source) and (is_product or is_relu or vanishes)

    def is_direct(self, value: FlowValue) -> bool:
        """Whether only entrywise ops lie between `value` and all the selections that reach it."""

        def following(each: FlowValue) -> Iterable:
            if each in self._is_direct:
                return ()
            return [(out, False) for out in self._onward(each) if out is not None]

        for each in sources_first([value], following):
            if each not in self._is_direct:
                self._is_direct[each] = each not in self._results and all(
                    out is not None and self._is_direct[out] for out in self._onward(each)
                )
        return self._is_direct[value]

    def _onward(self, value: FlowValue) -> List[Optional[FlowValue]]:
        """Return the readers' results that may have dead entries, or None if not entrywise."""
        return [
            output if reader.rule.family is Family.ENTRYWISE else None
            for reader, index in self.readers(value)
            for output in reader.outputs
            if output in self.used
            and not self.holds_state(reader, index)
            and (
                _passed(reader, index, self.reach(output))
                or (reader.rule.family is not Family.ENTRYWISE and self.reach(value))
            )
        ]

    def holds_state(self, source: FlowOp, index: int) -> bool:
        """Whether the op keeps a loop's state, or gives zeros, past the end of a sequence.

        That drops the padding. To look for more of it would cost a recurrent model half its speed.
        """
        if source.rule.selects is not Selects.BY_CONDITION or not source.scope.repeats(source.op):
            return False
        other = ranges.origin(source.inputs[3 - index])
        is_state = other.source.rule.family is Family.CARRIER or not other.moves
        return is_state and self.causes.get(source.inputs[index]) == Cause.DATA


def is_branch_switch(op: tf.Operation) -> bool:
    return op.type == "Switch" and contexts.is_cond(contexts.context_of(op))


def _enters_branch(source: FlowOp) -> bool:
    is_link = source.op.type in bodies.BRANCHES and source.outputs[0].scope is not source.scope
    return is_link or is_branch_switch(source.op)


def _passed(source: FlowOp, index: int, reach: Reach) -> Reach:
    """Return how much of its result's reach an op hands on to an input."""
    if reach is Reach.ALL:
        return reach
    value = source.inputs[index]
    if source.rule.family is Family.PRODUCT:
        is_attention = index == 1 and (value.tensor.shape.ndims or 0) > 2 and source.rule.zero_if
        return Reach.NONE if reach is Reach.LAYER or is_attention else reach
    is_state = value.tensor.dtype.is_floating and value.tensor.shape.ndims != 0  # not an array
    return Reach.NONE if index in source.closes_loop and is_state else reach


def _moves(source: FlowOp) -> bool:
    return any(each.moves for each in source.inputs.values()) and any(
        each.moves and each.source is source for each in source.outputs
    )


def _moving_inputs(value: FlowValue) -> Iterable[FlowValue]:
    return [each for each in value.source.inputs.values() if each.moves and value.moves]


def _is_computed(indices: FlowValue) -> bool:
    """Whether indices depend on the data, and not on constants and sizes alone."""

    def parts(value: FlowValue) -> List[FlowValue]:
        is_plain = value.source.op.type in rules.INDEX_ARITHMETIC
        return list(value.source.inputs.values()) if is_plain else []

    origins = leaves([indices], parts)
    return any(each.source.op.type not in ("Const", *rules.SIZES) for each in origins)


def _holds_floats(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating or tensor.dtype.is_complex or tensor.dtype == tf.variant


def _causes_among(reaches: Dict[Cause, Reach]) -> Cause:
    return Cause(sum(cause.value for cause, reach in reaches.items() if reach))


def _shows_through(source: FlowOp, value: FlowValue) -> bool:
    """Whether an input that is not finite can make the op's result so. A clip's limit does not."""
    is_limit = source.rule.selects is Selects.BY_VALUE and ranges.constant(value) is not None
    return not is_limit and source.op.type not in rules.READ_ONLY_A_SHAPE
