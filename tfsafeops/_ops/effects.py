"""Which ops with state leave nothing behind, and which draw random numbers."""

import re

from tfsafeops._graph.solver import leaves
from tfsafeops._ops.record import Trait, type_has
from tfsafeops._tf import tf

_RANDOM = re.compile(
    "(Stateless|Stateful)?(Random(?!Shuffle(Queue|Dataset)|Dataset|Get)|Multinomial|Shuffle$"
    "|(Parameterized)?TruncatedNormal|SampleDistortedBoundingBox)"
    "|Stateful(Uniform|StandardNormal)|.*CandidateSampler$|Fractional(Avg|Max)Pool$"
)
# Any other op that has state, or that takes a handle or a reference, counts as a write.
_HARMLESS = re.compile(
    "((Ref)?(Identity|IdentityN|Enter|Switch|Merge|Exit|NextIteration)|StopGradient"
    "|Variable|VarHandleOp|ReadVariableOp|ResourceGather(Nd)?|VariableShape|VarIsInitializedOp"
    "|IsVariableInitialized|DisableCopyOnRead|ZerosLike|Shape|ShapeN"
    "|(Mutable(Dense)?)?HashTable(OfTensors)?|LookupTable(Find|Size|Export)"
    "|TensorArray[A-Za-z]*|Stack(Push|Pop|Close)?|Rng(ReadAnd)?Skip"
    "|Assert|CheckNumerics|Print|Timestamp|Empty|StatelessRandomGet[A-Za-z]*"
    "|CudnnRNN(Backprop)?)(V[0-9])?$"
)
_RUNS_PYTHON = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})


def is_random(op_type: str) -> bool:
    return bool(_RANDOM.match(op_type)) or type_has(op_type, Trait.KEYED)


def is_log(op: tf.Operation) -> bool:
    """Say whether `op` only shows a figure to the user, who knows that it has no noise."""
    return bool(re.match("PrintV2$|Write[A-Za-z]*Summary$", op.type))


def runs_python(op: tf.Operation) -> bool:
    return op.type in _RUNS_PYTHON


def is_state(tensor: tf.Tensor) -> bool:
    """Say whether `tensor` is a handle or a reference."""
    return tensor.dtype == tf.resource or tensor.dtype != tensor.dtype.base_dtype


def may_write(op: tf.Operation) -> bool:
    """Say whether `op`, which runs no function of the graph, may leave anything behind."""
    definition = op.op_def
    has_state = definition.is_stateful or any(each.is_ref for each in definition.input_arg)
    if not (has_state or any(each.dtype == tf.resource for each in op.inputs)):
        return False
    return not (
        _HARMLESS.match(op.type)
        or is_random(op.type)
        or type_has(op.type, Trait.FED)
        or _advances_a_seed(op)
    )


def _advances_a_seed(op: tf.Operation) -> bool:
    """Keras 3 keeps a seed as two integers, which it sets from their old values and constants."""
    if op.type != "AssignVariableOp" or not op.inputs[1].dtype.is_integer:
        return False
    sources = leaves(
        [op.inputs[1].op],
        lambda each: [] if each.type == "ReadVariableOp" else [t.op for t in each.inputs],
    )
    return op.inputs[1].shape == [2] and all(
        each.type == "Const" or (each.type == "ReadVariableOp" and each.inputs[0] is op.inputs[0])
        for each in sources
    )
