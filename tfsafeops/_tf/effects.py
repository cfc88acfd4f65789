"""Whether some ops change a state that outlives them, such as a variable, a table or a queue."""

import re
from typing import Iterable, Optional

from tfsafeops._tf import bodies, tf

_HARMLESS = re.compile(
    "(Ref)?(Identity|IdentityN|Enter|Switch|Merge|Exit|NextIteration)$"
    "|ReadVariableOp|ResourceGather|VariableShape|VarIsInitializedOp|LookupTable(Find|Size)"
    "|TensorArray|Stack|Rng|Stateful(Uniform|Standard|Truncated|Random)"
)


def first_writer(ops: Iterable[tf.Operation]) -> Optional[tf.Operation]:
    """Return one of `ops`, or of their functions', that may write, unless to a random seed."""
    for op in ops:
        if op.type in bodies.TYPES:
            graphs = bodies.functions_of(op).graphs
            writer = first_writer(each for graph in graphs for each in graph.get_operations())
            if writer is not None:
                return writer
        elif _holds_state(op) and not _HARMLESS.match(op.type) and not _advances_a_seed(op):
            return op
    return None


def _holds_state(op: tf.Operation) -> bool:
    takes_reference = any(argument.is_ref for argument in op.op_def.input_arg)
    return takes_reference or any(tensor.dtype == tf.resource for tensor in op.inputs)


def _advances_a_seed(op: tf.Operation) -> bool:
    """Keras 3 keeps a seed as two integers, which it sets from their old values and constants."""
    if op.type != "AssignVariableOp" or not op.inputs[1].dtype.is_integer:
        return False
    pending = [op.inputs[1].op]
    while pending:
        source = pending.pop()
        if source.type not in ("Const", "ReadVariableOp"):
            if not source.inputs:
                return False
            pending += [tensor.op for tensor in source.inputs]
    return op.inputs[1].shape == [2]
