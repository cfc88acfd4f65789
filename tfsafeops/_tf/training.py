"""The parts of Keras' `fit` that a loop of our own needs, for tf-keras and Keras 3."""

import contextlib
import sys
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

import numpy as np

from tfsafeops._tf import tensors, tf, tracing
from tfsafeops._tf.autograph import without_autograph
from tfsafeops._tf.keras import KERAS_3, keras
from tfsafeops._tf.scopes import all_of, shadowed

Logs = Dict[str, Any]
_KERAS = ("keras", "tf_keras", "tensorflow", "tensorflow_core", "builtins")
_TRANSFORMERS = "transformers.modeling_tf_utils.TFPreTrainedModel"
_PIPELINE = "keras_hub.src.utils.pipeline_model.PipelineModel"
_UNDERSTOOD = {"fit": (_TRANSFORMERS, _PIPELINE), "train_step": (_TRANSFORMERS,)}
_SCALING = "scale_loss_for_distribution"


def definers(instance: Any, method: str) -> List[str]:
    """Return the full names of the classes, other than Keras' own, that define the method."""
    names = [
        f"{kind.__module__}.{kind.__name__}"
        for kind in type(instance).__mro__
        if method in vars(kind) and not is_keras_own(kind)
    ]
    return ["the instance"] * (method in getattr(instance, "__dict__", ())) + names


def is_keras_own(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _KERAS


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
        names = ["_compile_loss", "_compile_metrics"]
        if not KERAS_3 and tf.distribute.has_strategy():  # for `forward` to know all the metrics
            names = ["compiled_loss", "compiled_metrics"]
        parts = [getattr(self.model, name, None) for name in names]
        return not all(getattr(each, "built", True) for each in (self.model, *parts))

    def build(self, specs: tuple) -> None:
        """Make the variables of Keras 3's loss and metrics, if that needs no trace of the model."""
        network = getattr(self.model, "_functional", None) or self.model
        if KERAS_3 and tf.distribute.has_strategy():  # a function could not make them
            self.model._symbolic_build(data_batch=specs)
        elif KERAS_3 and isinstance(network, keras.Function) and not self._is_customised:
            outputs = tf.nest.map_structure(
                lambda each: tf.TensorSpec(each.shape, each.dtype), network._outputs_struct
            )
            given = [specs[1], outputs]

            @without_autograph
            def call(*flat: tf.Tensor) -> None:
                y, found = tf.nest.pack_sequence_as(given, flat)
                for part in self.model._compile_loss, self.model._compile_metrics:
                    if part is not None:
                        getattr(part, "update_state", part)(y, found)

            if all(each is not None for each in tf.nest.flatten(given)):
                tracing.traced(call, tf.nest.flatten(given))

    @property
    def _is_customised(self) -> bool:
        return any(
            definers(self.model, each) for each in ("call", "compute_loss", "compute_metrics")
        )

    def passed_over(self) -> Optional[str]:
        """Return a method by which the model or its optimizer changes the steps of `fit`."""
        return self._first_overridden(
            ["fit", "train_step", "make_train_function"],
            ["minimize", "compute_gradients", "_compute_gradients"],
        )

    def _first_overridden(self, of_model: List[str], of_optimizer: List[str]) -> Optional[str]:
        optimizer = getattr(self.model, "optimizer", None)
        for holder, methods in (self.model, of_model), (optimizer, of_optimizer):
            for method in methods:
                if not all(
                    each in _UNDERSTOOD.get(method, ()) for each in definers(holder, method)
                ):
                    return f"{type(holder).__name__} has its own {method}"
        return None

    @property
    def finds_own_targets(self) -> bool:
        return bool(definers(self.model, "compute_loss") or definers(self.model, "train_step"))

    @property
    def preprocess(self) -> Optional[Callable[..., Any]]:
        """What a KerasHub task's `fit` applies to `x`, `y` and `sample_weight`, if anything."""
        if _PIPELINE not in definers(self.model, "fit"):
            return None
        is_stock = all(
            each.startswith("keras_") for each in definers(self.model, "preprocess_samples")
        )
        is_idle = is_stock and getattr(self.model, "preprocessor", None) is None
        return None if is_idle else self.model.preprocess_samples

    @property
    def batch_size(self) -> Optional[int]:
        """That which the model's `Input` fixes."""
        try:
            inputs = tf.nest.flatten(self.model.inputs or [])
        except (AttributeError, ValueError):
            return None
        shapes = [tf.TensorShape(each.shape) for each in inputs if each is not None]
        return next(filter(None, (each.as_list()[0] for each in shapes if each.ndims)), None)

    @property
    def layers(self) -> List[Any]:
        return list(self.model._flatten_layers() if KERAS_3 else self.model._get_trainable_state())

    def weights(self) -> List[Any]:
        return list({id(each): each for each in self.model.trainable_weights}.values())

    def metrics(self) -> List[Any]:
        """Keras 3's own list leaves out those of a model within the model."""
        inner = [each for layer in self.layers for each in layer.metrics] if KERAS_3 else []
        return list({id(each): each for each in [*self.model.metrics, *inner]}.values())

    def metric_variables(self) -> List[Any]:
        return [tensors.backing_variable(each) for one in self.metrics() for each in one.variables]

    def standardized(self, part: tuple) -> tuple:
        """Return inputs, targets and weights as the model takes them."""
        return part

    def dtypes(self, part: tuple) -> List[tf.DType]:
        return [_dtype_for(each) for each in tf.nest.flatten(part) if each is not None]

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

    def forward(self, x: Any, y: Any, weights: Any, with_metrics: bool) -> Tuple[Any, Logs, List]:
        """Build the training loss, the running metrics, and the layers' own updates."""
        # Under a strategy, a result would wait for the other workers.
        silenced = self.metrics() if tf.distribute.has_strategy() else []
        with all_of(shadowed(metric, "result", lambda: 0.0) for metric in silenced):
            loss, logs = self.loss_and_logs(x, y, weights, with_metrics)
        if not tf.distribute.has_strategy():
            return loss, dict(logs), []
        is_scaled = not KERAS_3 or hasattr(_module_of(keras.losses.Loss), _SCALING)
        return (
            loss * (tf.distribute.get_strategy().num_replicas_in_sync if is_scaled else 1),
            {},
            [],
        )

    def loss_and_logs(self, x: Any, y: Any, weights: Any, with_metrics: bool) -> Tuple[Any, Logs]:
        model = self.model
        if definers(
            model, "train_step"
        ):  # that of transformers, which finds the labels and the loss
            losses: List[Any] = []

            def minimize(loss: Any, *_: Any, **__: Any) -> None:
                losses.append(loss)
                stack.close()  # before another replica gets its turn

            with contextlib.ExitStack() as stack:
                stack.enter_context(shadowed(model.optimizer, "minimize", minimize))
                logs = model.train_step((x, y, weights))
            return losses[0], logs
        outputs = self._outputs(x, training=True)
        loss = self._loss(x, y, outputs, weights)
        return loss, model.compute_metrics(x, y, outputs, weights) if with_metrics else {}

    def _outputs(self, x: Any, training: bool) -> Any:
        takes_phase = getattr(self.model, "_call_has_training_arg", True)
        return self.model(x, training=training) if takes_phase else self.model(x)

    def _loss(self, x: Any, y: Any, outputs: Any, weights: Any) -> Any:
        is_told = getattr(self.model, "_compute_loss_has_training_arg", False)
        return self.model.compute_loss(
            x, y, outputs, weights, **{"training": True} if is_told else {}
        )

    def divides_by_weights(self, x: Any, y: Any, weights: Any) -> bool:
        """Say whether the loss is divided by the sum of the sample weights. Takes tensors."""
        losses = tf.nest.flatten(self.model.loss)
        if any(getattr(each, "reduction", None) == "mean_with_sample_weight" for each in losses):
            return True
        is_own = definers(self.model, "compute_loss") or any(
            isinstance(each, keras.losses.Loss) and definers(each, "__call__") for each in losses
        )
        if not is_own or definers(self.model, "train_step") or tf.distribute.has_strategy():
            return False
        outputs = self._outputs(x, training=False)

        def loss_at(weight: int) -> Any:
            alike = tf.nest.map_structure(lambda each: tf.ones_like(each) * weight, weights)
            return np.sum(self._loss(x, y, outputs, alike))

        return bool(loss_at(0) != loss_at(1) == loss_at(2))

    def distributed_logs(self) -> Logs:
        """Return the metrics of all replicas. Every worker must make this call."""
        if not tf.distribute.has_strategy():
            return {}
        return {name: np.asarray(each) for name, each in self.model.get_metrics_result().items()}

    def reset_metrics(self) -> None:
        self.model.reset_metrics()
        for metric in self.metrics() if KERAS_3 else ():
            metric.reset_state()

    def metric_state(self) -> List[Tuple[Any, Any]]:
        """Return what `set_state` takes. It is that of this process, and waits for no other."""
        local = tf.distribute.get_strategy().experimental_local_results
        return [
            (part, part.read_value()) for each in self.metric_variables() for part in local(each)
        ]

    def set_state(self, state: List[Tuple[Any, Any]]) -> None:
        for variable, value in state:
            variable.assign(value)

    def learning_rate(self) -> Any:
        rate = getattr(self.model.optimizer, "learning_rate", None)
        rate = tensors.backing_variable(rate)
        return self._value_of(rate) if tf.is_tensor(rate) else rate

    def _value_of(self, variable: Any) -> Any:
        return variable.numpy()

    def session(self) -> Any:
        return None

    def restored_place(self, initial_epoch: int) -> Tuple[int, int]:
        """Return the epoch, and the step in it, that `BackupAndRestore` has found."""
        if KERAS_3:
            epoch, self.model._initial_epoch = self.model._initial_epoch, None
            return epoch or initial_epoch, 0
        epoch, step = self.model._maybe_load_initial_counters_from_ckpt(-1, initial_epoch)
        return int(epoch), int(step)

    def evaluate(self, data: tuple, batch_size: Optional[int], calls: Any) -> Logs:
        return self._evaluate(data, batch_size, calls, return_dict=True)

    def _evaluate(self, data: Any, batch_size: Optional[int], calls: Any, **options: Any) -> Any:
        x, y, weights = data
        # Given a plain list, `evaluate` would replace the model's history.
        listed = _module_of(
            keras.callbacks.Callback if not KERAS_3 else keras.callbacks.CallbackList
        ).CallbackList(calls)
        listed.set_model(self.model)
        listed.set_params({"metrics": [], "verbose": 0, "epochs": 1, "steps": None, "samples": 0})
        return self.model.evaluate(
            x, y, batch_size, verbose=0, sample_weight=weights, callbacks=listed, **options
        )

    def finish(self) -> None:
        """Put the optimizer's moving averages in place."""
        finalize = getattr(self.model.optimizer, "finalize_variable_values", None)
        if finalize is not None:
            with self.as_compiled():
                finalize(self.weights())


def _module_of(kind: type) -> Any:
    return sys.modules[kind.__module__]


def _dtype_for(array: np.ndarray) -> tf.DType:
    if array.dtype.kind in "USO":
        return tf.string
    return tf.as_dtype(keras.backend.floatx() if array.dtype.kind == "f" else array.dtype)
