"""What `gradients`, `map_fn` and `scan` cost where TensorFlow's own work too."""

import functools
from typing import Any, Callable, Iterator, List, Sequence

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
    for case in ("map_fn", "scan"):
        size = sizes.LOOPS[setting.sizes]
        yield table(case, size, _both(functools.partial(_loop, case=case, size=size), setting))
