"""What clipping costs on models that find rows by index, or hold a backward pass or a loop."""

import functools
from typing import Any, Callable, Dict, Iterator, List, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from benchmarks import names, problems, sizes
from benchmarks.comparison import Entry, compare
from benchmarks.graphs import GraphCandidate, Setting, dense
from benchmarks.models import Stage
from benchmarks.sections import Table, table
from tfsafeops._tf.tensors import backing_variable

TAGS, FIELDS = 20, 8


class _Parts:
    """Makes a model's seeded weights and data."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._random = stage, np.random.RandomState(0)
        self.weights: List[tf.Variable] = []

    def _floats(self, shape: Any, bound: float) -> np.ndarray:
        return self._random.uniform(-bound, bound, shape).astype(np.float32)

    def weight(self, *shape: int) -> tf.Variable:
        self.weights.append(self._stage.hold(self._floats(shape, 0.1)))
        return self.weights[-1]

    def adopt_new_variables(self) -> None:
        for variable in tf.trainable_variables()[len(self.weights) :]:
            if "input_layer" in variable.name or "linear_model" in variable.name:
                self.weights.append(self._stage.adopt(variable, self._floats(variable.shape, 0.1)))

    def adopt_layer(self, layer: Any, shape: tf.TensorShape) -> None:
        layer.build(shape)
        for variable in map(backing_variable, layer.weights):
            self.weights.append(self._stage.adopt(variable, self._floats(variable.shape, 0.1)))

    def floats(self, *shape: int) -> tf.Tensor:
        return self.fed(self._floats(shape, 1))

    def ids(self, low: int, limit: int, *shape: int) -> tf.Tensor:
        return self.fed(self._random.randint(low, limit, shape, np.int64))

    def words(self, limit: int, *shape: int) -> tf.Tensor:
        """Half of the places are padding."""
        ids = self._random.randint(0, limit, shape, np.int64)
        return self.fed(np.where(self._random.rand(*shape) < 0.5, ids, -1))

    def fed(self, array: np.ndarray) -> tf.Tensor:
        return tf.convert_to_tensor(self._stage.hold(array))

    def dense(self, x: tf.Tensor, width: int) -> tf.Tensor:
        return tf.tensordot(x, self.weight(x.shape.as_list()[-1], width), 1) + self.weight(width)


def crf(parts: _Parts, batch: int, steps: int, width: int, words: int) -> tf.Tensor:
    """A tagger with a convolution and a linear-chain conditional random field."""
    vectors = tf.gather(parts.weight(words, width), parts.ids(0, words, batch, steps))
    hidden = tf.nn.relu(tf.nn.conv1d(vectors, parts.weight(3, width, width), 1, "SAME"))
    scores, moves = parts.dense(hidden, TAGS), parts.weight(TAGS, TAGS)
    tags = parts.ids(0, TAGS, batch, steps)
    offsets = np.arange(batch)[:, None] * steps * TAGS + np.arange(steps) * TAGS
    path = tf.reduce_sum(tf.gather(tf.reshape(scores, [-1]), tags + offsets), 1)
    path += tf.reduce_sum(tf.gather(tf.reshape(moves, [-1]), tags[:, :-1] * TAGS + tags[:, 1:]), 1)

    def step(totals: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
        return own + tf.reduce_logsumexp(totals[:, :, None] + moves, 1)

    totals = tf.scan(step, tf.transpose(scores[:, 1:], [1, 0, 2]), scores[:, 0])[-1]
    return tf.reduce_logsumexp(totals, 1) - path


def sampled_softmax(parts: _Parts, batch: int, steps: int, width: int, words: int) -> tf.Tensor:
    """A language model that draws one word in fifty as its negatives."""
    vectors = tf.gather(parts.weight(words, width), parts.ids(0, words, batch, steps))
    hidden = tf.reshape(tf.tanh(parts.dense(vectors, width)), [-1, width])
    labels = tf.reshape(parts.ids(0, words, batch, steps), [-1, 1])
    tables = parts.weight(words, width), parts.weight(words)
    losses = tf.nn.sampled_softmax_loss(*tables, labels, hidden, 1 + words // 50, words, seed=1)
    return tf.reshape(losses, [batch, steps])


def feature_columns(parts: _Parts, batch: int, steps: int, width: int, words: int) -> tf.Tensor:
    """A wide and deep model. Each field holds up to `steps` ids."""
    columns = tf.feature_column
    features = {f"field{at}": parts.words(words, batch, steps) for at in range(FIELDS)}
    fields = [columns.categorical_column_with_identity(name, words) for name in features]
    deep = columns.input_layer(features, [columns.embedding_column(each, 32) for each in fields])
    wide = columns.linear_model(features, [*fields, columns.crossed_column(fields[:2], words)])
    parts.adopt_new_variables()
    for _ in range(2):
        deep = tf.nn.relu(parts.dense(deep, width))
    return tf.nn.softplus((wide + parts.dense(deep, 1)) * parts.floats(batch, 1))


def gradient_penalty(parts: _Parts, batch: int, steps: int, width: int, words: int) -> tf.Tensor:
    """The critic of a WGAN-GP, on images of `steps` by `steps` pixels."""
    kernels = [parts.weight(4, 4, *pair) for pair in ((3, width), (width, 2 * width))]
    head = parts.weight(2 * width * (steps // 4) ** 2, 1)

    def critic(x: tf.Tensor) -> tf.Tensor:
        for kernel in kernels:
            x = tf.nn.leaky_relu(tf.nn.conv2d(x, kernel, 2, "SAME"))
        return (tf.reshape(x, [batch, -1]) @ head)[:, 0]

    real, fake = parts.floats(batch, steps, steps, 3), parts.floats(batch, steps, steps, 3)
    between = real + tf.abs(parts.floats(batch, 1, 1, 1)) * (fake - real)
    slopes = tf.norm(tf.reshape(tf.gradients(critic(between), between)[0], [batch, -1]), axis=1)
    return critic(fake) - critic(real) + 10 * tf.square(slopes - 1)


def one_long_example(parts: _Parts, batch: int, steps: int, width: int, words: int) -> tf.Tensor:
    """Documents of up to 20 words and one of `steps`, with a dense layer on each word."""
    lengths = np.append(np.arange(batch - 1) % 20 + 1, steps)
    owners = tf.constant(np.repeat(np.arange(batch), lengths))
    vectors = tf.gather(parts.weight(words, width), parts.ids(0, words, int(lengths.sum())))
    pooled = tf.unsorted_segment_sum(tf.tanh(parts.dense(vectors, width)), owners, batch)
    return tf.nn.softplus(parts.dense(tf.tanh(pooled), 1) * parts.floats(batch, 1))


def _recurrent(
    kind: str, parts: _Parts, batch: int, steps: int, width: int, words: int
) -> tf.Tensor:
    """A classifier around one of Keras' own layers. In a function, its loop is a v2 one."""
    vectors = tf.gather(parts.weight(words, width), parts.ids(0, words, batch, steps))
    layer = getattr(tf.keras.layers, kind)(width)
    parts.adopt_layer(layer, vectors.shape)
    last = tf.function(lambda x: layer(x), autograph=False)(vectors)
    return tf.nn.softplus(parts.dense(last, 1) * parts.floats(batch, 1))


MODELS: Dict[str, Callable[..., tf.Tensor]] = {
    **{
        model.__name__: model for model in (crf, sampled_softmax, feature_columns, gradient_penalty)
    },
    **{f"keras_{kind.lower()}": functools.partial(_recurrent, kind) for kind in ("LSTM", "GRU")},
    names.ONE_LONG_EXAMPLE: one_long_example,
}


def _built(case: str, size: sizes.Size, stage: Stage) -> Tuple[tf.Tensor, List[tf.Variable]]:
    parts = _Parts(stage)
    return MODELS[case](parts, **size), parts.weights


def _entries(case: str, size: sizes.Size, device: str) -> List[Entry]:
    def candidate(method: Callable[..., Any]) -> Callable[[], GraphCandidate]:
        # Sparse ops and samplers run on the host.
        return lambda: GraphCandidate(lambda s: method(*_built(case, size, s)), device, stays=False)

    clipped = functools.partial(tso.clipped_gradient_sum, clip_norm=problems.CLIP_NORM)
    reference = candidate(functools.partial(clipped, method="loop", allow_mixing=True))()
    expected = reference.first_run()["values"]
    reference.close()
    return [
        Entry(names.PLAIN, candidate(lambda *both: dense(tf.gradients(*both))), peer=False),
        Entry(
            names.CLIPPED,
            candidate(functools.partial(clipped, method="one_pass")),
            expected,
            peer=False,
        ),
    ]


def tables(setting: Setting) -> Iterator[Table]:
    for case, size in zip(MODELS, sizes.RESEARCH[setting.sizes]):
        yield table(case, size, compare(_entries(case, size, setting.device), setting.seconds))
