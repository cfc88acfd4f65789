"""Checking what the per-example functions are given."""

import decimal
import numbers
from typing import Any, List, NamedTuple, Optional, Tuple, Union

import numpy as np

from tfsafeops._backprop.gradients import called_eagerly
from tfsafeops._graph.shapes import leading_size, sizes_of, static_shape
from tfsafeops._tf import tensors, tf
from tfsafeops._tf.tensors import backing_variable
from tfsafeops.errors import InvalidArgumentError

METHODS = ("auto", "loop", "one_pass")
UNREDUCED = (
    "so it has no example axis. Pass tso.per_example_losses(loss), or the loss before it is "
    "averaged, for instance with reduction=tf.losses.Reduction.NONE."
)


class Target(NamedTuple):
    """One of `xs`."""

    given: Any
    value: Any  # the same, or the TensorFlow variable behind one of Keras 3
    tensor: tf.Tensor  # what TensorFlow differentiates: a reference, a handle or a value
    name: str

    @property
    def dtype(self) -> tf.DType:
        return getattr(self.value, "true_dtype", self.value.dtype).base_dtype

    @property
    def shape(self) -> Optional[Tuple[Optional[int], ...]]:
        return None if self.value.shape.ndims is None else tuple(self.value.shape.as_list())

    def sizes(self) -> Any:
        """Return the shape as a list, or as a tensor if even the rank is unknown."""
        if self.shape is not None:
            return sizes_of(self.tensor, self.shape)
        return tf.shape(self.value)


def checked_loss(function: str, ys: Any) -> tf.Tensor:
    eager = tensors.is_eager(ys)
    if eager or (
        tf.executing_eagerly() and getattr(getattr(ys, "graph", None), "building_function", True)
    ):
        raise InvalidArgumentError(
            f"{called_eagerly(function, 'losses(batch), variables, ...')}\n\n"
            "Or pass the function that computes ys, which is then traced:\n\n"
            f"    tso.{function}(losses, variables, ..., args=(batch,))"
        )
    if isinstance(backing_variable(ys), tf.Variable):
        ys = tf.convert_to_tensor(ys)
    if not isinstance(ys, tf.Tensor):
        raise InvalidArgumentError(
            f"ys is a {type(ys).__name__}, not a tensor. Pass one tensor whose axis 0 is the "
            "example; join several losses with tf.add_n, or a list of examples with tf.stack."
        )
    if ys.shape.ndims == 0:
        raise InvalidArgumentError(f"ys is the scalar '{ys.name}', {UNREDUCED}")
    if not ys.dtype.is_floating:
        raise InvalidArgumentError(
            f"ys is '{ys.name}', of dtype {ys.dtype.name}, which is not a real floating-point "
            "loss and so has no gradient. Pass the float losses of the examples."
        )
    return ys


def checked_targets(ys: tf.Tensor, xs: Any) -> List[Target]:
    items = list(xs) if isinstance(xs, (list, tuple)) else [xs]
    if not items:
        raise InvalidArgumentError(
            "xs is empty, so there is nothing to differentiate by. Pass variables or tensors, "
            "such as tf.trainable_variables() once the model is built."
        )
    return [_target(ys, f"xs[{position}]", item) for position, item in enumerate(items)]


def _target(ys: tf.Tensor, argument: str, given: Any) -> Target:
    item = backing_variable(given)
    if not isinstance(item, (tf.Tensor, tf.Variable)) and not hasattr(item, "handle"):
        parts = " For a partitioned variable, pass list(variable)." * hasattr(item, "as_tensor")
        raise InvalidArgumentError(
            f"{argument} is a {type(item).__name__}. Pass a variable or a tensor, or a flat list "
            f"of them.{parts}"
        )
    tensor = tensors.differentiated_as(item)
    # Only the path of a variable of Keras 3 holds its layer's name.
    name = argument if tensors.is_eager(item) else f"'{getattr(given, 'path', item.name)}'"
    if not tensors.is_eager(tensor) and tensor.graph not in tensors.enclosing_graphs(ys.graph):
        raise InvalidArgumentError(
            f"ys ('{ys.name}') and {argument} ({name}) belong to different graphs. Build the model "
            "and take its gradients under one graph.as_default()."
        )
    return Target(given, item, tensor, name)


def checked_method(method: Any) -> str:
    if not isinstance(method, str) or method not in METHODS:
        raise InvalidArgumentError(f'method is {method!r}. Pass "auto", "loop" or "one_pass".')
    return method


def plain_number(value: Any) -> Union[int, float, None]:
    """Return Python's number for a real scalar of Python, NumPy or eager TensorFlow, or None."""
    if tensors.is_eager(value) and isinstance(value, tf.Tensor):
        value = value.numpy()
    if isinstance(value, (np.ndarray, np.generic)) and value.shape == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (numbers.Real, decimal.Decimal)):
        return None
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def checked_vectors(
    vectors: Any, xs: Any, targets: List[Target]
) -> Tuple[List[tf.Tensor], List[Any]]:
    """Return a tensor for each target, and `[K]` if each stacks `K` vectors, or else `[]`."""
    lone = not isinstance(xs, (list, tuple)) and not (
        isinstance(vectors, (list, tuple)) and len(vectors) == 1 and hasattr(vectors[0], "shape")
    )
    items = [vectors] if lone or not isinstance(vectors, (list, tuple)) else list(vectors)
    if len(items) != len(targets):
        raise InvalidArgumentError(
            f"vectors has {len(items)} entries, but xs has {len(targets)}. Pass a list with one "
            "array or tensor for each of xs."
        )
    given = {
        index: _vector(f"vectors[{index}]", item, targets[index])
        for index, item in enumerate(items)
        if item is not None
    }
    stacks = [each for index, each in given.items() if _is_stack(each, targets[index])]
    leading = [leading_size(each) for each in stacks[:1]]
    found = []
    for index, target in enumerate(targets):
        if index not in given:  # as tf.gradients gives for an unconnected x
            sizes = tf.convert_to_tensor(target.sizes(), tf.int32)
            found.append(
                tf.zeros(tf.concat([leading, sizes], 0) if stacks else sizes, target.dtype)
            )
            continue
        tensor = given[index]
        shape = tf.TensorShape(static_shape(leading)).concatenate(target.shape)
        if not tensor.shape.is_compatible_with(shape) or 0 in static_shape(leading):
            raise InvalidArgumentError(
                f"vectors[{index}] has the shape {tensor.shape}, but {target.name} has "
                f"{target.value.shape}. Pass one vector of the same shape for each of xs, in "
                "order, or for each a stack of the same positive number of them."
            )
        found.append(tensor if tensor.shape.is_fully_defined() else tf.ensure_shape(tensor, shape))
    return found, leading


def _is_stack(tensor: tf.Tensor, target: Target) -> bool:
    return target.shape is not None and tensor.shape.ndims == len(target.shape) + 1


def _vector(argument: str, vector: Any, target: Target) -> tf.Tensor:
    try:
        return tf.convert_to_tensor(backing_variable(vector), preferred_dtype=target.dtype)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"{argument} cannot be made a tensor: {error}. Pass an array or a tensor."
        ) from None
