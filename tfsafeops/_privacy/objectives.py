"""What a trainer minimises: a tensor of a graph, or a function."""

import collections.abc
import contextlib
from typing import Any, ContextManager, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from tfsafeops._per_example.clipping import ClippingRule
from tfsafeops._privacy.calls import listed
from tfsafeops._privacy.data import TrainingData, training_data
from tfsafeops._privacy.examples import OneArray, as_tuple, leaves
from tfsafeops._privacy.snapshots import Same, snapshot
from tfsafeops._recurrence.compiled import compiled_in_graphs
from tfsafeops._tf import tensors, tf, tracing
from tfsafeops._tf.variables import is_eager_outside
from tfsafeops.errors import InvalidArgumentError


class ForwardPass(NamedTuple):
    loss: tf.Tensor
    logs: Dict[str, Any] = {}
    updates: Sequence[Any] = ()  # ops that a session runs with it


class Objective:
    """`graph` is None in an eager program. What is built is kept for as long as `owner` lives."""

    owner: Any
    graph: Optional[tf.Graph] = None
    placeholders: Optional[List[tf.Tensor]] = None  # if the loss is built already
    advice_on_writes = ""
    makes_variables = False  # whether the next forward pass does

    def forward(self, inputs: tuple, with_metrics: bool) -> ForwardPass:
        raise NotImplementedError

    def build(self, specs: tuple) -> None:
        """Make what variables can be made without a forward pass."""

    def make_variables(self, inputs: tuple) -> None:
        """Make the others, in a function that never runs."""
        self.forward(inputs, with_metrics=True)

    def variables(self) -> List[Any]:
        """Return those to train. They may not exist before the first forward pass."""
        raise NotImplementedError

    def holders(self) -> List[Any]:
        """Return what may have been made under a distribution strategy."""
        return [] if self.makes_variables or self.graph else self.variables()

    def metric_variables(self) -> List[Any]:
        return []

    def purpose(self) -> Any:
        """Return something that stays equal as long as a step that was built is right."""
        return [Same(each) for each in self.variables()]

    def specs(self, part: tuple) -> List[tf.TensorSpec]:
        """Return what the loss demands of each array. A known axis 0 fixes the batch size."""
        return [tf.TensorSpec(None, dtype_of(each)) for each in leaves(part)]

    def building(self) -> ContextManager[Any]:
        return contextlib.ExitStack() if self.graph is None else self.graph.as_default()


class Context(NamedTuple):
    """What a step needs of the trainer that runs it."""

    objective: Objective
    optimizer: Any
    rule: ClippingRule
    usual_rows: int  # the batch size to try, for a loss that needs to know it
    seed: Optional[int]
    session: Any = None
    feed: Any = None


def objective_and_data(loss: Any, data: Any, var_list: Any) -> Tuple[Objective, TrainingData]:
    if isinstance(loss, Objective):
        return loss, data
    if tensors.is_eager(loss):
        raise InvalidArgumentError(
            "loss is an eager tensor, from which no example's own gradient can be had. Pass the "
            "function that computes it from a batch, and its arguments as data."
        )
    if isinstance(loss, tf.Tensor):
        objective = _TensorLoss(loss, var_list)
        with objective.building():
            return objective, training_data(data, "data", objective.in_order)
    if not callable(loss):
        raise InvalidArgumentError(
            f"loss is a {type(loss).__name__}. Pass a tensor of a graph, or a function of a batch."
        )

    return _FunctionLoss(loss, var_list), training_data(data, "data", as_tuple, np.float32)


def dtype_of(array: np.ndarray) -> tf.DType:
    return tf.string if array.dtype.kind in "USO" else tf.as_dtype(array.dtype)


def graph_to_build_in() -> Optional[tf.Graph]:
    if tf.executing_eagerly():
        return None
    if is_eager_outside():
        raise InvalidArgumentError(
            "Private training is a Python loop, and makes its own tf.function. Start it outside "
            "of any."
        )
    return tf.get_default_graph()


class _UsersLoss(Objective):
    advice_on_writes = "That metric must belong to no model, which would save it."

    def __init__(self, var_list: Any) -> None:
        self._var_list = var_list

    def variables(self) -> List[Any]:
        if self._var_list is None and self.graph is None:
            raise InvalidArgumentError(
                "In eager mode, pass the variables to train as var_list, such as "
                "model.trainable_variables."
            )
        with self.building():
            return [part for each in listed(self._var_list) for part in _partitions(each)]


class _TensorLoss(_UsersLoss):
    def __init__(self, loss: tf.Tensor, var_list: Any) -> None:
        super().__init__(var_list)
        if loss.graph.building_function:
            raise InvalidArgumentError(
                f"loss ('{loss.name}') is a tensor of a function or a Keras model, which no "
                "session can feed. Pass a function of a batch, or use tso.fit_private."
            )
        self._loss, self.graph, self.owner = loss, loss.graph, loss

    def in_order(self, feed: Any) -> tuple:
        """Return the values of a dict from placeholders. The first dict sets their order."""
        if not isinstance(feed, collections.abc.Mapping) or not feed:
            raise InvalidArgumentError(
                f"loss is a tensor, but data holds a {type(feed).__name__}. Pass a dict from "
                "placeholders to arrays, or a source whose examples are such dicts."
            )
        values = {self._placeholder(key): value for key, value in feed.items()}
        self.placeholders = self.placeholders or list(values)
        if set(values) != set(self.placeholders) or any(each is None for each in values.values()):
            raise InvalidArgumentError(
                "Each example in data needs a value for each of "
                f"{[each.name for each in self.placeholders]}, and for nothing else."
            )
        return tuple(OneArray(values[each]) for each in self.placeholders)

    def _placeholder(self, key: Any) -> tf.Tensor:
        if isinstance(key, tf.SparseTensor):
            raise InvalidArgumentError(
                "data has a sparse placeholder as a key. Feed padded arrays, and make them sparse "
                "in the graph, as with tf.sparse.from_dense or ctc_label_dense_to_sparse."
            )
        try:
            found = self._loss.graph.as_graph_element(key, allow_operation=False)
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"data has the key {key!r}, which is no dense tensor of the loss's graph: {error}"
            ) from None
        if found.shape.ndims == 0:
            raise InvalidArgumentError(
                f"data has the scalar '{found.name}', which cannot hold examples. Pass public "
                "values, such as a dropout rate, as run(session, feed_dict)."
            )
        return found

    def forward(self, inputs: tuple, with_metrics: bool) -> ForwardPass:
        return ForwardPass(self._loss)

    def purpose(self) -> Any:
        return [self._loss.name, [each.name for each in self.placeholders or ()], super().purpose()]

    def specs(self, part: tuple) -> List[tf.TensorSpec]:
        return [
            tf.TensorSpec(each.shape, each.dtype, each.op.name) for each in self.placeholders or ()
        ]


class _FunctionLoss(_UsersLoss):
    def __init__(self, function: Any, var_list: Any) -> None:
        super().__init__(var_list)
        self._function, self.graph = function, graph_to_build_in()
        self.owner = getattr(function, "__self__", function)
        self.makes_variables = self.graph is None and callable(var_list)

    def forward(self, inputs: tuple, with_metrics: bool) -> ForwardPass:
        function = self._function if self.graph else tracing.with_autograph(self._function)
        with compiled_in_graphs():
            return ForwardPass(function(*inputs))

    def purpose(self) -> Any:
        return [snapshot(self._function), super().purpose()]

    def specs(self, part: tuple) -> List[tf.TensorSpec]:
        declared = tf.nest.flatten(getattr(self._function, "input_signature", None) or [])
        return declared if len(declared) == len(leaves(part)) else super().specs(part)


def _partitions(variable: Any) -> List[Any]:
    return list(variable) if type(variable).__name__ == "PartitionedVariable" else [variable]
