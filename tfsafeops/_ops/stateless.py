"""For each random op, the stateless op that draws the same distribution from a key."""

import re
from typing import Any, Callable, Dict, List, Mapping, Optional, Sequence

from tfsafeops._graph.copying import copy_op
from tfsafeops._graph.solver import leaves
from tfsafeops._ops.effects import is_random
from tfsafeops._tf import randomness, registry, tensors, tf

Inputs = Dict[str, tf.Tensor]
Draw = Callable[[tf.Operation, Inputs, tf.Tensor], tf.Tensor]

# All the examples get the same draws of these, and no stateless op makes them.
_FOR_THE_WHOLE_BATCH = re.compile(".*CandidateSampler$|Fractional(Avg|Max)Pool$")
_OF_A_KEY = ("key", "counter", "seed")
_CONSTANTS = ("Const", "StatelessRandomGetAlg")


def draws(op: tf.Operation) -> bool:
    is_cudnn = op.type.startswith("CudnnRNN") and "is_training" in op.node_def.attr
    return is_random(op.type) or (is_cudnn and op.get_attr("dropout") > 0)


def is_for_the_whole_batch(op: tf.Operation) -> bool:
    return bool(_FOR_THE_WHOLE_BATCH.match(op.type))


def is_fixed(inputs: Sequence[tf.Tensor]) -> bool:
    """Say whether these inputs of a stateless op are made of constants and widths alone."""

    def parts(op: tf.Operation) -> List[tf.Operation]:
        return [] if _reads_a_width(op) else [each.op for each in op.inputs]

    sources = leaves([each.op for each in inputs], parts)
    return all(op.type in _CONSTANTS or _reads_a_width(op) for op in sources)


def draws_from_a_known_seed(node: tf.NodeDef, function: Mapping[str, tf.NodeDef]) -> bool:
    """Say whether a node of a function that runs once for each example may repeat a sequence.

    A stateless op does not if its seed is the same in each run, or is drawn by a stateful op.
    """

    def is_stateful_draw(each: tf.NodeDef) -> bool:
        return "seed2" in each.attr and is_random(each.op)

    def parts(name: str) -> List[str]:
        is_last = name not in function or is_stateful_draw(function[name])
        return [] if is_last else _names(function[name].input)

    if not is_random(node.op) or "Dataset" in node.op:
        return False
    if is_stateful_draw(node):
        return bool(node.attr["seed"].i or node.attr["seed2"].i)
    arguments = zip(registry.op_definition(node.op).input_arg, node.input)
    seeds = _names([given for argument, given in arguments if argument.name in _OF_A_KEY])
    sources = [function.get(name) for name in leaves(seeds, parts)]
    return not seeds or not all(
        each and (each.op in _CONSTANTS or is_stateful_draw(each)) for each in sources
    )


def _names(inputs: Sequence[str]) -> List[str]:
    return [each.partition(":")[0] for each in inputs if not each.startswith("^")]


def reads_a_moving_seed(op: tf.Operation) -> bool:
    """Keras 3 keeps a seed as two integers in a variable, which it advances after each read."""
    if op.type != "ReadVariableOp" or not _dtype(op).is_integer or op.outputs[0].shape != [2]:
        return False
    return any(each.type == "AssignVariableOp" for each in op.inputs[0].consumers())


def named(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> Inputs:
    return {argument.name: each for argument, each in zip(op.op_def.input_arg, inputs)}


def seeds_among(inputs: Inputs) -> List[tf.Tensor]:
    """A stateless op has some. Equal seeds give equal values, and its users may count on that."""
    return [inputs[name] for name in _OF_A_KEY if name in inputs]


def as_three_words(seeds: Sequence[tf.Tensor]) -> tf.Tensor:
    """Return an op's `seeds` in the layout of a key."""
    words = [(tf.bitcast if s.dtype == tf.uint64 else tf.cast)(s, tf.int64) for s in seeds]
    padded = tf.concat([*words, tf.zeros([1], tf.int64)], 0)
    return tf.gather(padded, [0, 2, 1] if len(seeds) > 1 else [0, 1, 2])


def with_key(op: tf.Operation, inputs: Inputs, key: tf.Tensor) -> Optional[List[tf.Tensor]]:
    """Return the outputs of `op` on `inputs` as `key` draws them, or None if no op can do that."""
    if op.type in _DRAWS:
        return [_DRAWS[op.type](op, inputs, key)]
    if "seed" in inputs:
        retyped = {"Tseed": tf.AttrValue(type=tf.int64.as_datatype_enum)}
        return list(copy_op(op, [*{**inputs, "seed": key[:2]}.values()], attrs=retyped).outputs)
    if "counter" in inputs:
        given = {**inputs, **randomness.as_counters(key)}
        return list(copy_op(op, list(map(tf.convert_to_tensor, given.values()))).outputs)
    return None


def _reads_a_width(op: tf.Operation) -> bool:
    if op.type != "StridedSlice" or op.inputs[0].op.type != "Shape":
        return False
    begin = op.inputs[1].op
    return begin.type == "Const" and not op.get_attr("begin_mask") and tensors.constant(begin).all()


def _plain(stateless: str) -> Draw:
    def draw(op: tf.Operation, inputs: Inputs, key: tf.Tensor) -> tf.Tensor:
        bounds = {name: inputs[name] for name in ("minval", "maxval") if name in inputs}
        given: Dict[str, Any] = {"shape": inputs["shape"], **(bounds or {"dtype": _dtype(op)})}
        if randomness.TAKES_COUNTERS:
            return getattr(tf.raw_ops, f"{stateless}V2")(**given, **randomness.as_counters(key))
        return getattr(tf.raw_ops, stateless)(**given, seed=key[:2])

    return draw


def _multinomial(op: tf.Operation, inputs: Inputs, key: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.StatelessMultinomial(**inputs, seed=key[:2], output_dtype=_dtype(op))


def _shuffle(op: tf.Operation, inputs: Inputs, key: tf.Tensor) -> tf.Tensor:
    ranks = randomness.random_words(tf.shape(inputs["value"])[0], key, tf.int64)
    return tf.gather(inputs["value"], tf.argsort(tf.cast(ranks, tf.float64)))


def _by_parameter(op: tf.Operation, inputs: Inputs, key: tf.Tensor) -> tf.Tensor:
    """The stateful op draws its `shape` for each entry of a parameter."""
    shape, parameter = inputs.values()
    shape = tf.concat([shape, tf.shape(parameter, out_type=shape.dtype)], 0)
    if op.type == "RandomGamma":
        return tf.raw_ops.StatelessRandomGammaV2(shape=shape, seed=key[:2], alpha=parameter)
    return tf.raw_ops.StatelessRandomPoisson(
        shape=shape, seed=key[:2], lam=parameter, dtype=_dtype(op)
    )


def _full_integers(op: tf.Operation, inputs: Inputs, key: tf.Tensor) -> tf.Tensor:
    signed = tf.int64 if _dtype(op).size == 8 else tf.int32
    words = randomness.random_words(tf.reduce_prod(inputs["shape"]), key, signed)
    return tf.bitcast(tf.reshape(words, inputs["shape"]), _dtype(op))


def _dtype(op: tf.Operation) -> tf.DType:
    return op.outputs[0].dtype


_PLAIN = {
    "StatelessRandomUniform": "RandomUniform StatefulUniform",
    "StatelessRandomUniformInt": "RandomUniformInt StatefulUniformInt",
    "StatelessRandomNormal": "RandomStandardNormal StatefulStandardNormalV2",
    "StatelessTruncatedNormal": "TruncatedNormal StatefulTruncatedNormal",
}
_DRAWS: Dict[str, Draw] = {
    **{each: _plain(name) for name, types in _PLAIN.items() for each in [name, *types.split()]},
    "Multinomial": _multinomial,
    "RandomShuffle": _shuffle,
    "StatefulUniformFullInt": _full_integers,
    **dict.fromkeys(["RandomGamma", "RandomPoissonV2"] * randomness.TAKES_COUNTERS, _by_parameter),
}
