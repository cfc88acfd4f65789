"""The memory that `recompute_grad` saves, and what a second derivative of a v1 loop costs."""

import functools
from typing import Any, Callable, Iterator, List

import numpy as np
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from benchmarks import names, problems, sizes
from benchmarks.comparison import Entry, compare
from benchmarks.graphs import GraphCandidate, Setting, dense
from benchmarks.models import Model, Stage
from benchmarks.sections import Table, table


def _blocks(wrap: Callable[..., Any], size: sizes.Size, stage: Stage) -> List[tf.Tensor]:
    """Residual feed-forward blocks with dropout, as in a transformer."""
    blocks, batch, width = size.values()
    draw = np.random.RandomState(0).uniform

    def weight(*shape: int) -> tf.Variable:
        values = draw(-1, 1, shape).astype(np.float32) / shape[0] ** 0.5
        return stage.adopt(tf.Variable(tf.zeros(shape), use_resource=True), values)

    def block(up: tf.Variable, down: tf.Variable, h: tf.Tensor) -> tf.Tensor:
        wide = tf.matmul(h, up)
        return h + tf.nn.dropout(tf.matmul(wide * tf.sigmoid(wide), down), rate=0.1)

    h = tf.convert_to_tensor(weight(batch, width))
    pairs = [(weight(width, 4 * width), weight(4 * width, width)) for _ in range(blocks)]
    for pair in pairs:
        h = wrap(lambda h, pair=pair: block(*pair, h))(h)
    return tf.gradients(tf.square(h), [each for pair in pairs for each in pair])


def _derivative(order: int, size: sizes.Size, stage: Stage) -> List[tf.Tensor]:
    model = Model("lstm", problems.PROBLEMS["lstm"](**size), stage)
    found = tso.gradients(model.losses(), model.weights)
    if order == 2:
        vectors = [stage.hold(np.ones(each.shape.as_list(), np.float32)) for each in model.weights]
        found = tso.gradients(found, model.weights, vectors)
    return dense(found)


def tables(setting: Setting) -> Iterator[Table]:
    def entry(name: str, build: Callable[..., Any], *arguments: Any) -> Entry:
        bound = functools.partial(build, *arguments)
        return Entry(name, lambda: GraphCandidate(bound, setting.device, stays=False), peer=False)

    size = sizes.BLOCKS[setting.sizes]
    wrappers = {
        names.KEPT: lambda function: function,
        names.STOCK: tf.recompute_grad,
        names.SAFE: tso.recompute_grad,
    }
    entries = [entry(name, _blocks, wrap, size) for name, wrap in wrappers.items()]
    yield table("blocks with dropout", size, compare(entries, setting.seconds))

    if "lstm" in setting.models:
        size = sizes.MODELS[setting.sizes]["lstm"]
        orders = {names.GRADIENTS: 1, names.HESSIAN_PRODUCT: 2}
        entries = [entry(name, _derivative, order, size) for name, order in orders.items()]
        yield table("dynamic_rnn", size, compare(entries, setting.seconds))
