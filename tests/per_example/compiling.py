"""Comparing the per-example functions under XLA with their definition outside it."""

import warnings

import numpy as np
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.per_example.checker import Data, assert_close, definition
from tests.support import TF1, session


def compiled(function):
    """Return the tensors that `function` lists, computed by XLA."""
    if TF1:
        return tf.xla.experimental.compile(function)
    return tf.function(function, jit_compile=True, autograph=False)()


class Replayed(Data):
    """Gives a model that is built again the inputs and the weights that it had."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.weights, self._made, self._again = [], [], iter(())

    def again(self):
        self._again = iter(self._made[:])
        return self

    def _once(self, make):
        found = next(self._again, None)
        if found is None:
            found = make()
            self._made.append(found)
            self.weights += [found] * hasattr(found, "handle")
        return found

    def fed(self, value, shape):
        return tf.identity(self._once(lambda: Data.fed(self, value, shape)))

    def weight(self, *shape, **options):
        return self._once(lambda: Data.weight(self, *shape, **{**options, "use_resource": True}))


def check_compiled(model, data, method, clip_norm=0.7):
    """`model` makes the losses from `data`, which is `Replayed`."""
    ys, xs = model(data), data.weights
    example = tf.placeholder(tf.int32, [])
    row = definition(ys, xs, example)

    def five():
        ys, options = model(data.again()), {"method": method, "unconnected_gradients": "zero"}
        return [
            tso.per_example_gradient_norms(ys, xs, **options),
            tso.per_example_gradient_dots(ys, xs, xs, **options),
            *tso.per_example_gradients(ys, xs, **options),
            *tso.clipped_gradient_sum(
                ys, xs, clip_norm, allow_mixing=method != "one_pass", **options
            ),
            *tso.squared_gradient_sum(ys, xs, **options),
        ]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a fallback, or of a loss that reads the batch size
        fetches = compiled(five)
    with session() as opened:
        found, values = opened.run([fetches, xs], data.feed)
        rows = [opened.run(row, {**data.feed, example: i}) for i in range(data.batch)]

    stacks = [np.reshape([row[j] for row in rows], [-1, *x.shape]) for j, x in enumerate(values)]
    flat = np.concatenate([s.reshape(data.batch, x.size) for s, x in zip(stacks, values)], 1)
    norms = np.sqrt(np.square(flat).sum(1))
    expected = [
        norms,
        flat @ np.concatenate([x.ravel() for x in values]),
        *stacks,
        *(np.tensordot(clip_norm / np.maximum(norms, clip_norm), stack, 1) for stack in stacks),
        *(np.square(stack).sum(0) for stack in stacks),
    ]
    assert len(found) == len(expected)
    for position, pair in enumerate(zip(found, expected)):
        assert_close(*pair, 1e-4, f"result {position}")
