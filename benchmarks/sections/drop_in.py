"""What `gradients`, `map_fn` and `scan` cost where TensorFlow's own work too."""

import functools
from typing import Any, Callable, Iterator, List, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from benchmarks import names, problems, sizes
from benchmarks.comparison import Entry, Row, compare
from benchmarks.graphs import GraphCandidate, Setting, dense
from benchmarks.models import Model, Stage
from benchmarks.sections import Table, table


def gradients(library: Any, stage: Stage, case: str, size: sizes.Size) -> List[tf.Tensor]:
    model = Model(case, problems.PROBLEMS[case](**size), stage)
    return dense(library.gradients(model.losses(), model.weights))


def _loop(library: Any, stage: Stage, case: str, size: sizes.Size) -> List[tf.Tensor]:
    steps, batch, width = size.values()
    draw = functools.partial(np.random.RandomState(0).uniform, -1, 1)
    x = tf.convert_to_tensor(stage.hold(draw([steps, batch, width]).astype(np.float32)))
    kernel = stage.hold(draw([width, width]).astype(np.float32) / width**0.5)
    if case == "map_fn":
        y = library.map_fn(lambda element: tf.tanh(tf.matmul(element, kernel)), x)
    else:
        y = library.scan(lambda state, element: tf.tanh(tf.matmul(state, kernel) + element), x)
    return [y, *tf.gradients(tf.square(y), [x, kernel])]


def _draw(stage: Stage, *shape: int, scale: float = 1) -> tf.Variable:
    values = np.random.RandomState(len(shape)).uniform(-scale, scale, shape)
    return stage.hold(values.astype(np.float32))


def _branches(library: Any, stage: Stage, size: sizes.Size) -> List[tf.Tensor]:
    """Entrywise ops alone, so that nothing hides the guards. At these inputs stock is finite."""
    x = tf.convert_to_tensor(_draw(stage, *size.values(), scale=0.9))
    u = x + 1
    y = tf.where(x > 0, tf.log(u), 1 / (1 - x))
    y += tf.where(x > 0.5, u**0.7, tf.exp(x))
    y += tf.where(x < -0.5, tf.sqrt(u), tf.acos(x))
    return library.gradients(tf.reduce_sum(y), [x])


def _recurrent_loss(stage: Stage, size: sizes.Size, is_padded: bool) -> Tuple[tf.Tensor, List[Any]]:
    """An LSTM on `dynamic_rnn`. Padded inputs count as fed, so they might hold NaN."""
    steps, batch, width = size.values()
    x = tf.convert_to_tensor(_draw(stage, steps, batch, width))
    kernel, bias = _draw(stage, 2 * width, 4 * width, scale=width**-0.5), _draw(stage, 4 * width)

    class Cell:
        output_size, state_size = width, (width, width)
        zero_state = get_initial_state = None

        def __call__(self, x: tf.Tensor, state: Sequence[tf.Tensor]) -> Any:
            gates = tf.nn.bias_add(tf.matmul(tf.concat([x, state[1]], 1), kernel), bias)
            i, j, f, o = tf.split(gates, 4, 1)
            c = tf.sigmoid(f) * state[0] + tf.sigmoid(i) * tf.tanh(j)
            h = tf.sigmoid(o) * tf.tanh(c)
            return h, (c, h)

    outputs, _ = tf.nn.dynamic_rnn(
        Cell(),
        tf.placeholder_with_default(x, x.shape) if is_padded else x,
        steps - np.arange(batch) % steps if is_padded else None,
        (tf.zeros([batch, width]),) * 2,
        time_major=True,
    )
    return tf.reduce_mean(tf.square(outputs)), [kernel, bias]


def _padded(library: Any, stage: Stage, size: sizes.Size) -> List[tf.Tensor]:
    return library.gradients(*_recurrent_loss(stage, size, is_padded=True))


def _derivative(stage: Stage, size: sizes.Size, order: int) -> List[tf.Tensor]:
    loss, weights = _recurrent_loss(stage, size, is_padded=False)
    found = tso.gradients(loss, weights)
    if order == 1:
        return found
    vectors = [_draw(stage, *each.shape.as_list()) for each in weights]
    return tso.gradients([tf.reduce_sum(g * v) for g, v in zip(found, vectors)], weights)


def _curvature(size: sizes.Size, setting: Setting) -> List[Row]:
    def entry(name: str, order: int) -> Entry:
        build = functools.partial(_derivative, size=size, order=order)
        candidate = functools.partial(GraphCandidate, build, setting.device, stays=False)
        return Entry(name, candidate, peer=False)

    return compare([entry(names.GRADIENTS, 1), entry(names.CURVATURE, 2)], setting.seconds)


def _both(build: Callable[..., Sequence[tf.Tensor]], setting: Setting) -> List[Row]:
    stock, safe = (
        functools.partial(GraphCandidate, functools.partial(build, library), setting.device)
        for library in (tf, tso)
    )
    reference = stock(stays=False)
    expected = reference.first_run()["values"]
    reference.close()
    entries = [
        Entry(names.STOCK, functools.partial(stock, stays=False), peer=False),
        Entry(names.SAFE, safe, expected, peer=False),
    ]
    return compare(entries, 2 * setting.seconds)  # the targets here are close to the noise


def tables(setting: Setting) -> Iterator[Table]:
    for case in ("lstm", "cnn", "transformer"):
        if case in setting.models:
            size = sizes.MODELS[setting.sizes][case]
            rows = _both(functools.partial(gradients, case=case, size=size), setting)
            yield table(case, size, rows)
    size = sizes.LOOPS[setting.sizes]
    yield table("branches", size, _both(functools.partial(_branches, size=size), setting))
    yield table("padded_lstm", size, _both(functools.partial(_padded, size=size), setting))
    yield table("dynamic_rnn", size, _curvature(size, setting))
    for case in ("map_fn", "scan"):
        yield table(case, size, _both(functools.partial(_loop, case=case, size=size), setting))
