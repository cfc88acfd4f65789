"""The parts of Keras' `fit` that a loop of our own needs, for its three designs of a model."""

import contextlib
import copy
import sys
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Tuple

import numpy as np

from tfsafeops._tf import tensors, tf
from tfsafeops._tf.autograph import without_autograph
from tfsafeops._tf.keras import KERAS_3, keras
from tfsafeops._tf.variables import is_eager_outside
from tfsafeops.errors import UnsupportedGraphError

Logs = Dict[str, Any]
_NODES = [f"_{way}bound_nodes{suffix}" for way in ("in", "out") for suffix in ("", "_value")]
_LEFT_BY_A_CALL = [*_NODES, "_losses", "_updates", "_call_result"]


def trainee_of(model: Any) -> "Trainee":
    return _FedModel(model) if hasattr(model, "_training_endpoints") else Trainee(model)


def traced(function: Callable[..., Any], specs: Sequence[tf.TensorSpec]) -> Callable[..., Any]:
    """Return a function of arrays. `function` takes tensors, and returns a dict and some ops."""
    if is_eager_outside():
        results_of = without_autograph(lambda *given: function(*given)[0])
        concrete = tf.function(results_of, specs).get_concrete_function()
        return lambda *arrays: {
            name: tf.nest.map_structure(lambda each: each.numpy(), value)
            for name, value in concrete(*map(tf.convert_to_tensor, arrays)).items()
        }
    inputs = [tf.placeholder(spec.dtype, spec.shape) for spec in specs]
    results, updates = function(*inputs)
    run = keras.backend.function(inputs, [tf.constant(0), results], updates)
    return lambda *arrays: run(list(arrays))[1]


class Trainee:
    """A compiled model that has `compute_loss`: tf-keras', or Keras 3's."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def compilation(self) -> Any:
        """An object that each `compile` replaces."""
        return self.model._loss_tracker if KERAS_3 else self.model.compiled_loss

    @property
    def makes_variables(self) -> bool:
        """Whether the next `forward` does."""
        parts = [getattr(self.model, name, None) for name in ("_compile_loss", "_compile_metrics")]
        return not all(getattr(each, "built", True) for each in (self.model, *parts))

    def overrides(self, method: str) -> bool:
        return getattr(self.model, method).__module__.partition(".")[0] not in ("keras", "tf_keras")

    @property
    def is_distributed(self) -> bool:
        names = ("_distribution_strategy", "_distribute_strategy")
        strategies = [getattr(self.model, name, None) for name in names]
        default = None if tf.distribute.has_strategy() else tf.distribute.get_strategy()
        return default is None or any(each not in (None, default) for each in strategies)

    @property
    def layers(self) -> List[Any]:
        return list(self.model._flatten_layers() if KERAS_3 else self.model._get_trainable_state())

    def weights(self) -> List[Any]:
        return list({id(each): each for each in self.model.trainable_weights}.values())

    def metric_variables(self) -> List[Any]:
        metrics = self.model.metrics
        return [tensors.backing_variable(each) for metric in metrics for each in metric.variables]

    def standardized(self, data: Tuple[Any, Any, Any]) -> Tuple[Any, List[tf.DType]]:
        """Return inputs, targets and weights as the model takes them, and each array's dtype."""
        arrays = [each for each in tf.nest.flatten(data) if each is not None]
        return data, [_dtype_for(each) for each in arrays]

    @contextlib.contextmanager
    def as_compiled(self) -> Iterator[None]:
        """Keras 2 trains the layers that were trainable at `compile`."""
        if KERAS_3:
            yield
            return
        current = self.model._get_trainable_state()
        self.model._set_trainable_state(self.model._compiled_trainable_state)
        try:
            yield
        finally:
            self.model._set_trainable_state(current)

    def forward(self, x: Any, y: Any, weights: Any) -> Tuple[Logs, List[Any], Any]:
        """Build the running metrics, the layers' own updates, and the training loss."""
        model = self.model
        if KERAS_3:
            takes_phase = getattr(model, "_call_has_training_arg", True)
            outputs = model(x, training=True) if takes_phase else model(x)
            loss = model.compute_loss(x, y, outputs, weights)
            model._loss_tracker.update_state(loss, sample_weight=tf.shape(tf.nest.flatten(x)[0])[0])
        else:
            outputs = model(x, training=True)
            loss = model.compute_loss(x, y, outputs, weights)
        return dict(model.compute_metrics(x, y, outputs, weights)), [], loss

    def reset_metrics(self) -> None:
        self.model.reset_metrics()

    def callbacks(self, given: List[Any], names: Sequence[str], **params: Any) -> Any:
        """Return Keras' list of `given` and a `History`, which is then `model.history`."""
        self.model.history = keras.callbacks.History()
        module = keras.callbacks if KERAS_3 else sys.modules[keras.callbacks.Callback.__module__]
        found = module.CallbackList([*given, self.model.history])
        found.set_model(self.model)
        found.set_params({**params, "metrics": list(names)})
        return found

    def evaluate(self, data: Tuple[Any, Any, Any], batch_size: Optional[int], calls: Any) -> Logs:
        return self._evaluate(data, batch_size, calls, return_dict=True)

    def _evaluate(self, data: Any, batch_size: Optional[int], calls: Any, **options: Any) -> Any:
        x, y, weights = data
        return self.model.evaluate(
            x, y, batch_size, verbose=0, sample_weight=weights, callbacks=calls, **options
        )

    def finish(self) -> None:
        """Put the optimizer's moving averages in place, and forget the batches' metrics."""
        finalize = getattr(self.model.optimizer, "finalize_variable_values", None)
        if finalize is not None:
            with self.as_compiled():
                finalize(self.weights())
        self.reset_metrics()


class _FedModel(Trainee):
    """One that `compile` builds on placeholders: TensorFlow 1's, and tf-keras' in a graph.

    It is called once more, on inputs of known sizes and in the training phase for certain.
    """

    @property
    def compilation(self) -> Any:
        return self.model._training_endpoints[0]

    def overrides(self, method: str) -> bool:
        return False  # its `fit` calls neither `train_step` nor `compute_loss`

    def metric_variables(self) -> List[Any]:
        metrics = [self._mean_loss(), *self.model._get_training_eval_metrics()]
        return [each for metric in metrics for each in metric.variables]

    def standardized(self, data: Tuple[Any, Any, Any]) -> Tuple[Any, List[tf.DType]]:
        x, y, weights = self.model._standardize_user_data(*data)
        dtypes = [each.dtype for each in self.model._feed_inputs] or map(_dtype_for, x)
        if isinstance(x, dict):
            by_name = dict(zip(self.model._feed_input_names, dtypes))
            dtypes = [by_name[name] for name in sorted(x)]
        _, others = super().standardized((None, y, weights))
        return (x, y, weights), [*dtypes, *others]

    @contextlib.contextmanager
    def as_compiled(self) -> Iterator[None]:
        backend = sys.modules[keras.backend.learning_phase.__module__]
        quiet = getattr(backend, "deprecated_internal_learning_phase_scope", None)
        holders = [*self.layers, *self.model._get_training_eval_metrics()]
        before = [
            {name: _copied(vars(each)[name]) for name in _LEFT_BY_A_CALL if name in vars(each)}
            for each in holders
        ]
        try:
            with super().as_compiled(), (quiet or backend.learning_phase_scope)(1):
                yield
        finally:  # or Keras' own functions would come to need our inputs
            for each, state in zip(holders, before):
                vars(each).update(state)

    def forward(self, x: Any, y: Any, weights: Any) -> Tuple[Logs, List[Any], Any]:
        model, layers = self.model, self.layers
        for layer in layers:
            is_repeated = type(layer).__name__ == "AddLoss"  # it stands for `model.add_loss`
            kept = [each for each in layer._losses if not (is_repeated or _is_of_a_call(each))]
            vars(layer).update(_losses=kept, _updates=[])
        phase = {"training": True} if model._expects_training_arg else {}
        outputs = tf.nest.flatten(
            model(x[0] if isinstance(x, list) and len(x) == 1 else x, **phase)
        )
        masks = [getattr(each, "_keras_mask", None) for each in outputs]
        skipped = model._prepare_skip_target_masks()
        given = iter(zip(y, weights or [None] * len(y)))
        targets, weights = zip(*((None, None) if skip else next(given) for skip in skipped))
        targets = [t if t is None else _like(t, output) for t, output in zip(targets, outputs)]
        terms = [
            self._output_loss(*each)
            for each in zip(model._training_endpoints, outputs, targets, weights, masks)
            if each[2] is not None
        ]
        terms += map(_summed, model.losses)
        loss = tf.add_n([tf.cast(each, terms[0].dtype) for each in terms])
        self._check_inputs_of(loss)
        model._handle_metrics(
            outputs, targets, skipped, weights, masks, return_weighted_and_unweighted_metrics=True
        )
        size = tf.shape(tf.nest.flatten(x)[0])[0]
        values = [self._mean_loss()(loss, sample_weight=tf.cast(size, tf.float32))]
        values += [each._call_result for each in model._get_training_eval_metrics()]
        updates = [each for layer in layers if layer.trainable for each in layer._updates]
        return dict(zip(model.metrics_names, values)), updates, loss

    def _check_inputs_of(self, loss: tf.Tensor) -> None:
        read = tensors.ancestors(loss)
        for each in self.model._feed_inputs:
            if each.op in read:
                raise UnsupportedGraphError(
                    f"The loss reads the model's input '{each.op.name}' through a tensor that it "
                    "has captured, and fit_private calls the model anew. Pass that term to "
                    "model.add_loss instead."
                )

    def _output_loss(self, endpoint: Any, output: Any, target: Any, weights: Any, mask: Any) -> Any:
        """As `_prepare_total_loss` has it, in which a mask is one more weight."""
        if mask is not None:
            mask = tf.cast(mask, output.dtype)
            if weights is not None and weights.shape.ndims < mask.shape.ndims:
                weights = weights[:, None]
            weights = mask if weights is None else weights * mask
        loss = endpoint.loss_fn(target, output, sample_weight=weights)
        if len(self.model.outputs) > 1:
            endpoint.output_loss_metric(loss)
        return endpoint.loss_weight * _summed(loss)

    def _mean_loss(self) -> Any:
        """These models track no loss. It is kept where the next `compile` drops it."""
        endpoint = self.compilation
        if not hasattr(endpoint, "_mean_total_loss"):
            with tf.init_scope():
                endpoint._mean_total_loss = keras.metrics.Mean(name="loss")
        return endpoint._mean_total_loss

    def reset_metrics(self) -> None:
        mean = self._mean_loss()
        keras.backend.batch_set_value([(each, 0) for each in mean.variables])
        super().reset_metrics()

    def evaluate(self, data: Tuple[Any, Any, Any], batch_size: Optional[int], calls: Any) -> Logs:
        values = self._evaluate(data, batch_size, calls)
        return dict(zip(self.model.metrics_names, values if isinstance(values, list) else [values]))


def _summed(loss: Any) -> Any:
    return tf.reduce_sum(loss) if loss.shape.ndims else loss


def _dtype_for(array: np.ndarray) -> tf.DType:
    if array.dtype.kind in "USO":
        return tf.string
    return tf.as_dtype(keras.backend.floatx() if array.dtype.kind == "f" else array.dtype)


def _like(target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    return target if target.dtype == tf.string else tf.cast(target, output.dtype)


def _copied(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list) else value


def _is_of_a_call(loss: tf.Tensor) -> bool:
    """A layer lists the losses of all its earlier calls together with those from its `build`."""
    stages = [
        frame[2]
        for frame in loss.op.traceback
        if frame[2] == "build" or (frame[2] == "__call__" and "base_layer" in frame[0])
    ]
    return stages[-1:] == ["__call__"]
