"""Real architectures with random weights, for a worker in which TensorFlow 2 is eager."""

import importlib.util
import time
from typing import Any, Dict, Tuple

import numpy as np
import tensorflow as tf

import tfsafeops as tso
from benchmarks import names, problems

_APPLICATIONS = {"mobilenet_v2": "MobileNetV2", "resnet50": "ResNet50", "convnext": "ConvNeXtTiny"}


def compiled_model(case: str, size: Dict[str, int]) -> Tuple[Any, Any, Any]:
    """Return the model, and the `x` and `y` of one batch."""
    inputs, labels = problems.architecture_batch(**size)
    optimizer = tf.keras.optimizers.SGD(problems.LEARNING_RATE)
    if case in _APPLICATIONS:
        make = getattr(tf.keras.applications, _APPLICATIONS[case])
        options = {"classes": problems.CLASSES, "classifier_activation": None}
        model = make(weights=None, input_shape=inputs.shape[1:], **options)
        for layer in model.layers:
            layer.trainable = not isinstance(layer, tf.keras.layers.BatchNormalization)
        model.compile(optimizer, tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model, inputs, labels

    import transformers

    if case == "gpt2":
        config = transformers.GPT2Config(n_layer=size["layers"], use_cache=False)
        model, labels = transformers.TFGPT2LMHeadModel(config), inputs
    else:
        config = transformers.BertConfig(
            num_hidden_layers=size["layers"], num_labels=problems.CLASSES
        )
        model = transformers.TFBertForSequenceClassification(config)
    model.build_in_name_scope()
    model.compile(optimizer)
    arrays = {"input_ids": inputs, "attention_mask": np.ones_like(inputs), "labels": labels}
    return model, {name: np.int32(array) for name, array in arrays.items()}, None


class _Clock(tf.keras.callbacks.Callback):
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.seconds = time.perf_counter() - self._start


class _Step:
    """An epoch of one step. The time of a later one leaves out what a call costs around it."""

    def __init__(self, case: str, size: Dict[str, int], device: str) -> None:
        self._model, *self._data = compiled_model(case, size)
        self._batch = size["batch"]
        start = time.perf_counter()
        self.run()
        self.first_seconds = time.perf_counter() - start

    def run(self) -> float:
        clock = _Clock()
        self.fit(self._model, *self._data, batch_size=self._batch, callbacks=[clock])
        return clock.seconds

    @staticmethod
    def fit(model: Any, *data: Any, **options: Any) -> None:
        model.fit(*data, epochs=1, verbose=0, **options)


class _PrivateStep(_Step):
    @staticmethod
    def fit(model: Any, *data: Any, **options: Any) -> None:
        privacy = {"clip_norm": problems.CLIP_NORM, "noise_multiplier": problems.NOISE_MULTIPLIER}
        tso.fit_private(model, *data, epochs=1, verbose=0, delta=1e-5, **privacy, **options)


class _Noise:
    """TensorFlow's own sampler, for each trainable weight."""

    def __init__(self, case: str, size: Dict[str, int], device: str) -> None:
        shapes = [each.shape for each in compiled_model(case, size)[0].trainable_weights]
        self._draw = tf.function(lambda: [tf.random.normal(shape) for shape in shapes])
        self.first_seconds = self.run()

    def run(self) -> float:
        start = time.perf_counter()
        self._draw()[-1].numpy()  # which waits for the device
        return time.perf_counter() - start


def warm_up() -> None:
    """Keep what TensorFlow does once in a process out of the first model's first step."""
    if importlib.util.find_spec("transformers"):
        importlib.import_module("transformers.models.gpt2.modeling_tf_gpt2")
    for step in (_Step, _PrivateStep):
        model = tf.keras.Sequential([tf.keras.layers.InputLayer((1,)), tf.keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        step.fit(model, *[np.ones([2, 1], np.float32)] * 2, batch_size=2)


class _Tracing:
    """The Python that adds a backward pass to a model's own loss, inside a `tf.function`."""

    def __init__(self, case: str, size: Dict[str, int], device: str) -> None:
        self._model, self._x, _ = compiled_model(case, size)
        self.first_seconds = 0.0

    def run(self) -> float:
        seconds = []

        def step(x: Dict[str, tf.Tensor]) -> None:
            labels = x.pop("labels")
            logits = self._model(x, training=True).logits
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            start = time.perf_counter()
            self._backward(losses, self._model.trainable_weights)
            seconds.append(time.perf_counter() - start)

        specs = {k: tf.TensorSpec([None, *v.shape[1:]], v.dtype) for k, v in self._x.items()}
        tf.function(lambda x: step(dict(x)), autograph=False).get_concrete_function(specs)
        return seconds[0]

    def _backward(self, losses: tf.Tensor, weights: Any) -> None:
        tf.gradients(losses, weights)


class _TracingClipped(_Tracing):
    def _backward(self, losses: tf.Tensor, weights: Any) -> None:
        tso.clipped_gradient_sum(losses, weights, problems.CLIP_NORM)


PEERS = {
    names.PLAIN_STEP: _Step,
    names.NOISE: _Noise,
    names.PRIVATE_STEP: _PrivateStep,
    names.PLAIN: _Tracing,
    names.CLIPPED: _TracingClipped,
}
