"""The parts of `fit` for a Keras model that `compile` builds on placeholders."""

import contextlib
import copy
import sys
from typing import Any, Iterator, List, Optional, Tuple

from tfsafeops._tf import tensors, tf
from tfsafeops._tf.keras import keras
from tfsafeops._tf.training import Logs, Trainee, definers
from tfsafeops.errors import UnsupportedGraphError

_NODES = [f"_{way}bound_nodes{suffix}" for way in ("in", "out") for suffix in ("", "_value")]
_LEFT_BY_A_CALL = [*_NODES, "_losses", "_updates", "_call_result"]


def trainee_of(model: Any) -> Trainee:
    return _FedModel(model) if hasattr(model, "_training_endpoints") else Trainee(model)


class _FedModel(Trainee):
    """One that `compile` builds on placeholders: TensorFlow 1's, and tf-keras' in a graph.

    It is called once more, on inputs of known sizes and in the training phase for certain.
    """

    @property
    def compilation(self) -> Any:
        return self.model._training_endpoints[0]

    finds_own_targets = False

    def passed_over(self) -> Optional[str]:
        """Its `fit` calls neither `train_step` nor `compute_loss`."""
        return self._first_overridden(["fit"], ["get_gradients", "get_updates"])

    def metrics(self) -> List[Any]:
        return self.model._get_training_eval_metrics()

    def standardized(self, part: tuple) -> tuple:
        return tuple(self.model._standardize_user_data(*part))

    def dtypes(self, part: tuple) -> List[tf.DType]:
        x, y, weights = part
        dtypes = [each.dtype for each in self.model._feed_inputs] or super().dtypes((x, None, None))
        if isinstance(x, dict):
            by_name = dict(zip(self.model._feed_input_names, dtypes))
            dtypes = [by_name[name] for name in sorted(x)]
        return [*dtypes, *super().dtypes((None, y, weights))]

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

    def forward(self, x: Any, y: Any, weights: Any, with_metrics: bool) -> Tuple[Any, Logs, List]:
        model, layers = self.model, self.layers
        for layer in layers:
            is_repeated = type(layer).__name__ == "AddLoss"  # it stands for `model.add_loss`
            kept = [each for each in layer._losses if not (is_repeated or _is_of_a_call(each))]
            vars(layer).update(_losses=kept, _updates=[])
        phase = {"training": True} if model._expects_training_arg else {}
        # The `fit` of a network runs the layers as they were joined, whatever its `call` does.
        is_passed_over = model._is_graph_network and definers(model, "call")
        call = model._run_internal_graph if is_passed_over else model
        outputs = tf.nest.flatten(call(x[0] if isinstance(x, list) and len(x) == 1 else x, **phase))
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
        values = [each._call_result for each in self.metrics()]
        updates = [each for layer in layers if layer.trainable for each in layer._updates]
        return loss, dict(zip(model.metrics_names[1:], values)), updates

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

    def divides_by_weights(self, x: Any, y: Any, weights: Any) -> bool:
        return False

    def metric_state(self) -> List[Tuple[Any, Any]]:
        variables = self.metric_variables()
        return list(zip(variables, keras.backend.batch_get_value(variables)))

    def set_state(self, state: List[Tuple[Any, Any]]) -> None:
        keras.backend.batch_set_value(state)

    def _value_of(self, variable: Any) -> Any:
        return keras.backend.get_value(variable)

    def session(self) -> Any:
        """Asking for it initialises the variables that are new."""
        return tf.keras.backend.get_session()

    def evaluate(self, data: tuple, batch_size: Optional[int], calls: Any) -> Logs:
        values = self._evaluate(data, batch_size, calls)
        return dict(zip(self.model.metrics_names, values if isinstance(values, list) else [values]))


def _summed(loss: Any) -> Any:
    return tf.reduce_sum(loss) if loss.shape.ndims else loss


def _like(target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    return target if target.dtype == tf.string else tf.cast(target, output.dtype)


def _copied(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list) else value


def _is_of_a_call(loss: tf.Tensor) -> bool:
    """A layer lists the losses of all its earlier calls together with those from its `build`.

    This keeps a term from counting twice. One that reads a fed input is refused in any case.
    """
    stages = [
        frame[2]
        for frame in loss.op.traceback
        if frame[2] == "build" or (frame[2] == "__call__" and "base_layer" in frame[0])
    ]
    return stages[-1:] == ["__call__"]
