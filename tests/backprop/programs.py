"""Random programs: loops and conds, nested at random, with each part on a random device."""

import contextlib
import random

import tensorflow.compat.v1 as tf

from tests.backprop.placements import FIRST, SECOND, data
from tests.support import weight


class Program:
    def __init__(self, seed, use_resource=None):
        self._random = random.Random(seed)
        self.variables = []
        for name in "ab":
            with self.somewhere():
                self.variables.append(weight(name, 3, 3, use_resource=use_resource))
        with self.somewhere():
            x = data(3, 3) * self.variables[0]
        self.loss = tf.reduce_sum(tf.sin(self._block([x], depth=2)))

    def somewhere(self):
        device = self._random.choice([None, None, FIRST, SECOND])
        return tf.device(device) if device else contextlib.ExitStack()

    def _block(self, known, depth):
        known = list(known)
        # TensorFlow cannot differentiate a lookup in nested v1 loops, wherever it is placed.
        plain = [self._dense, self._mix] + ([self._lookup] if depth else [])
        nested = [self._cond, self._while, self._overwriting_while, self._scan, self._map]
        for _ in range(self._random.randint(1, 2)):
            with self.somewhere():
                step = self._random.choice(plain + nested * depth)
                known.append(tf.ensure_shape(step(known, depth - 1), [3, 3]))
        return known[-1]

    def _dense(self, known, _):
        return tf.tanh(known[-1] @ self._random.choice(self.variables))

    def _lookup(self, known, _):
        return known[-1] + tf.nn.embedding_lookup(self._random.choice(self.variables), [2, 0, 2])

    def _mix(self, known, _):
        return tf.sin(known[-1]) * self._random.choice(known) + known[-1]

    def _cond(self, known, depth):
        def branch():
            return self._block(known, depth)

        return tf.cond(known[-1][0, 0] > 0, branch, branch)

    def _while(self, known, depth):
        def body(i, h):
            return i + 1, self._block(known + [h], depth)

        return tf.while_loop(lambda i, _: i < 2, body, [0, known[-1]])[1]

    def _overwriting_while(self, known, depth):
        """No iteration reads the last variable, and no one reads the middle one's result."""

        def body(i, h, _):
            return i + 1, tf.cos(h), self._block(known + [h], depth)

        return tf.while_loop(lambda i, *_: i < 2, body, [0, known[-1], known[-1]])[2]

    def _scan(self, known, depth):
        rows = tf.stack([known[-1], known[0]])
        return tf.scan(lambda h, x: self._block(known + [h + x], depth), rows, known[-1])[-1]

    def _map(self, known, depth):
        rows = tf.stack([known[-1], known[0]])
        return tf.reduce_mean(tf.map_fn(lambda x: self._block(known + [x], depth), rows), 0)
