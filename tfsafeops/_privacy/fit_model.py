"""A compiled Keras model as what a trainer minimises, and the models that cannot be one."""

from typing import Any, ContextManager, List

from tfsafeops._privacy.examples import leaves, take, with_leaves
from tfsafeops._privacy.objectives import ForwardPass, Objective, graph_to_build_in
from tfsafeops._privacy.optimizer import is_private
from tfsafeops._privacy.snapshots import Same
from tfsafeops._recurrence.compiled import compiled_in_graphs
from tfsafeops._tf import tf, training
from tfsafeops._tf.fed_training import trainee_of
from tfsafeops._tf.keras import KERAS_3, keras, require_tensorflow_backend
from tfsafeops.errors import InvalidArgumentError, UnsupportedGraphError

_BY_HAND = """Write its loss as a function of a batch, and train that:

    def loss(x, y):
        return ...  # as in the model's own step

    trainer = tso.PrivateTrainer(
        loss, model.optimizer, (x, y), var_list=model.trainable_variables,
        clip_norm=1.0, batch_size=256, epochs=3, epsilon=3, delta=1e-5,
    )
    for report in trainer.run():
        print(report.step, report.loss)"""


class ModelLoss(Objective):
    def __init__(self, model: Any) -> None:
        self.trainee = _checked_model(model)
        self.owner, self.graph = model, graph_to_build_in()

    @property
    def makes_variables(self) -> bool:  # type: ignore[override]
        return self.graph is None and self.trainee.makes_variables

    def forward(self, inputs: tuple, with_metrics: bool) -> ForwardPass:
        x, y, weights = inputs
        with compiled_in_graphs():
            return ForwardPass(*self.trainee.forward(x, y, weights, with_metrics))

    def build(self, specs: tuple) -> None:
        self.trainee.build(specs)

    def make_variables(self, inputs: tuple) -> None:
        x, y, weights = inputs
        self.trainee.loss_and_logs(x, y, weights, with_metrics=True)

    def variables(self) -> List[Any]:
        return self.trainee.weights()

    def holders(self) -> List[Any]:
        return [self.owner]

    def metric_variables(self) -> List[Any]:
        return self.trainee.metric_variables()

    def purpose(self) -> Any:
        """A step is kept until the next `compile`, as that of `fit` is."""
        return [Same(self.trainee.compilation), super().purpose()]

    def specs(self, part: tuple) -> List[tf.TensorSpec]:
        rows = self.trainee.batch_size
        shapes = [[rows] + [None] * (each.ndim - 1) for each in leaves(part)]
        return list(map(tf.TensorSpec, shapes, self.trainee.dtypes(part)))

    def building(self) -> ContextManager[Any]:
        return self.trainee.as_compiled()

    def check_weights(self, example: tuple) -> None:
        """Refuse a loss in which an example's weight would be divided by itself."""
        if self.graph is not None or not any(each.size == 1 for each in leaves(example[2])):
            return
        batch = take(example, [0] * (self.trainee.batch_size or 2))
        pairs = zip(leaves(batch), self.trainee.dtypes(batch))
        given = with_leaves(batch, (tf.constant(a.astype(d.as_numpy_dtype)) for a, d in pairs))
        try:
            is_cancelled = self.trainee.divides_by_weights(*given)
        finally:
            self.trainee.reset_metrics()
        if is_cancelled:
            raise UnsupportedGraphError(
                "The loss is divided by the sum of the sample weights. Private training takes each "
                "example alone, so its weight would cancel. Use the default reduction, and scale "
                "the weights so that their mean is about 1."
            )


def _checked_model(model: Any) -> training.Trainee:
    if keras is None or not isinstance(model, keras.layers.Layer) or not hasattr(model, "fit"):
        raise InvalidArgumentError(
            f"model is a {type(model).__module__}.{type(model).__name__}. Pass a model of "
            "tf.keras; for any other, use tso.PrivateTrainer."
        )
    require_tensorflow_backend("tso.fit_private")
    if KERAS_3 and not tf.executing_eagerly():
        raise InvalidArgumentError("Call fit_private where you would call fit: in eager mode.")
    trainee, optimizer = trainee_of(model), getattr(model, "optimizer", None)
    own = None if is_private(optimizer) else trainee.passed_over()
    if own:
        raise UnsupportedGraphError(f"{own}, which fit_private would pass over. {_BY_HAND}")
    if not hasattr(optimizer, "apply_gradients") or is_private(optimizer):
        raise InvalidArgumentError(
            "The model has no plain optimizer of tf.keras. Call model.compile(optimizer, loss) "
            "first; fit_private adds the clipping and the noise."
        )
    layers = [each for each in trainee.layers[::-1] if not isinstance(each, keras.metrics.Metric)]
    stateful = [layer.name for layer in layers if getattr(layer, "stateful", False)]
    if stateful:
        raise UnsupportedGraphError(
            f"The layer '{stateful[0]}' is stateful, so it hands one example's state to the "
            "example in its place in the next batch. Make it with stateful=False."
        )
    return trainee
