"""Autodiff within a hand-written gradient, whatever is differentiating that."""

from typing import Callable

import tensorflow

from tfsafeops._backprop.gradients import gradients
from tfsafeops._tf import tapes, tf
from tfsafeops._tf.fixed_gradients import Gradients, Tensors


def pull_back(
    function: Callable[[Tensors], Tensors], arguments: Tensors, of_results: Gradients
) -> Gradients:
    """Return the gradients of `function`'s arguments, given those of its results."""
    wanted = [index for index, each in enumerate(of_results) if each is not None]
    floats = [index for index, each in enumerate(arguments) if each.dtype.is_floating]

    def differentiate(arguments: Tensors, given: Tensors) -> Gradients:
        # New tensors, so that each gets only what reaches it directly, even if two are the same.
        arguments = [tf.identity(each) for each in arguments]
        sources = [arguments[index] for index in floats]
        if not tf.executing_eagerly():
            results = function(arguments)
            return gradients([results[index] for index in wanted], sources, list(given))
        with tf.GradientTape() as tape:
            tape.watch(sources)
            results = function(arguments)
        return tape.gradient([results[index] for index in wanted], sources, list(given))

    tensors = (list(arguments), [tf.convert_to_tensor(of_results[index]) for index in wanted])
    if tapes.is_taping():
        # A tape cannot follow tf.gradients through a loop, and forward mode stops newer tapes
        # from recording. Both can follow a call.
        signature = tf.nest.map_structure(lambda t: tf.TensorSpec(t.shape, t.dtype), tensors)
        traced = tensorflow.function(differentiate, autograph=False)
        found = traced.get_concrete_function(*signature)(*tf.nest.flatten(tensors))
    else:
        found = differentiate(*tensors)
    by_index = dict(zip(floats, found))
    return [by_index.get(index) for index in range(len(arguments))]
