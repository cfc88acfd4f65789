"""Random models, drawn from the examples in the ops' records, and three properties of each.

    python -m tests.per_example.random_graphs COUNT [--first SEED] [--xla-every N]

1. The rows equal `tf.gradients(ys[i], xs)`.
2. Where clipping is accepted without a warning, the other examples add the same to the clipped sum
   whether the first is there, is removed or is changed.
3. XLA gives the same rows and the same sum, wherever it compiles the plain gradient.
"""

import argparse
import collections
import contextlib
import sys
import traceback
import warnings

import tests.conftest  # noqa: F401 (it sets TensorFlow up)

# isort: split
import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.util import deprecation

import tfsafeops as tso
from tests.ops.samples import KINDS, NOT_RUN, Batched, results_of
from tests.per_example.checker import assert_close, draws_masks, unoptimised
from tests.per_example.compiling import Replayed, compiled
from tests.support import control_flow
from tfsafeops._ops.record import RECORDS

WIDTH, STEPS, CLIP_NORM, TOLERANCE = 6, 3, 0.05, 2e-3
FAMILIES = collections.defaultdict(list)
for _kind in sorted(set(KINDS) - NOT_RUN):
    FAMILIES[RECORDS[_kind].types].append(_kind)


class Chained(Batched):
    """Each example's floats are cut from the last one's results, which have `WIDTH` columns.

    Its rows are the examples, or with `padded` their steps. Many of the other sizes are 2 or 3, as
    the batch's is.
    """

    def __init__(self, data, scopes, random, padded):
        self.data, self.scopes, self.weights, self.random = data, scopes, [], random
        self.steps, self.is_shared, self.version = [STEPS] * padded, False, None
        self.x = self._fed(data.floats, WIDTH)
        self.size = tf.shape(self.x)[0] if not data.static or padded else tf.constant(data.batch)
        self.state = self.x

    def _fed(self, make, *shape):
        self.last_fed = make(*self.steps, *shape, unknown=[1] * len(self.steps))
        return tf.reshape(self.last_fed, [-1, *shape]) if self.steps else self.last_fed

    def _mapped(self, matrix, columns):
        """A product with a constant joins any two sizes in the fewest ops."""
        rows = int(matrix.shape[1])
        return tf.matmul(matrix, np.float32(self.random.randn(rows, columns) / rows**0.5))

    def floats(self, *shape):
        if self.is_shared:
            return self.weight(2, *shape)
        values = self._mapped(self.state, int(np.prod(shape)))
        values = tf.reshape(values, [-1, *shape]) if len(shape) != 1 else values
        if shape[:1] == (self.data.batch,) and not self.steps and self.random.rand() < 0.15:
            values = tf.transpose(values, [1, 0, *range(2, len(shape) + 1)])
        return values

    def ids(self, limit, *shape):
        if self.is_shared:
            return tf.constant(self.random.randint(limit, size=(2, *shape)), tf.int32)
        return self._fed(lambda *sizes, **more: self.data.ids(limit, *sizes, **more), *shape)

    def weight(self, *shape):
        """Reuse one where the shape allows, so that uses have to be merged."""
        same = [each for each in self.weights if tuple(each.shape.as_list()) == shape]
        if same and self.random.rand() < 0.5:
            return tf.convert_to_tensor(same[-1])
        self.weights.append(tf.constant(self.random.uniform(-0.8, 0.8, shape), tf.float32))
        return self.weights[-1]

    outer_weight = weight

    def use_control_flow(self, version):
        if self.version is None:  # a graph's gradient is built under one version
            self.version = version or self.random.randint(1, 3)
            self.scopes.enter_context(control_flow(self.version))

    def advance(self, kind):
        size, self.is_shared = self.size, self.random.rand() < 0.2
        self.size = tf.constant(2) if self.is_shared else size
        results = results_of(kind, self)
        result = results[self.random.randint(len(results))]
        rest = result.shape[1:]
        if self.is_shared:
            self.state = tf.nn.bias_add(
                self.state, tf.fill([WIDTH], tf.reduce_mean(tf.sin(result)))
            )
        elif rest.is_fully_defined():
            flat = result if rest.ndims == 1 else tf.reshape(result, [-1, rest.num_elements()])
            self.state = tf.tanh(self._mapped(tf.sin(flat), WIDTH))
        else:
            self.state += tf.reduce_sum(tf.sin(result), list(range(1, 1 + rest.ndims)))[:, None]
        self.size, self.is_shared = size, False


def _of_steps(hidden, lengths, random):
    mask = tf.sequence_mask(lengths, tf.shape(hidden)[1], tf.float32)
    ways = [
        lambda: hidden * mask,
        lambda: tf.reduce_sum(tf.square(hidden * mask), 1),
        lambda: tf.gather_nd(hidden, tf.stack([tf.range(tf.size(lengths)), lengths - 1], 1)),
        lambda: tf.cos(hidden * mask),
        lambda: hidden[:, 0],
        lambda: hidden,
        lambda: tf.reduce_mean(hidden * mask, 1),
        lambda: tf.reduce_sum(tf.cumsum(hidden, 1, reverse=True) * mask, 1),
        lambda: hidden[:, -1],
    ]
    return ways[random.randint(len(ways))]()


def _leak(hidden, random):
    size = tf.cast(tf.shape(hidden)[0], tf.float32)
    ways = [
        lambda: hidden / size,
        lambda: hidden - tf.reduce_mean(hidden, 0),
        lambda: hidden * tf.range(size)[:, None],
        lambda: hidden * tf.stop_gradient(tf.cumsum(hidden)),
    ]
    return ways[random.randint(len(ways))]()


def _in_control_flow(chain, random):
    """Use a weight in a loop or a cond. The last two ways mix the examples."""
    x, kernel, flag = chain.state, chain.weight(WIDTH, WIDTH), chain.flag()
    size = tf.shape(x)[0]

    def of_row(row):
        return tf.sin(tf.tensordot(row - tf.reduce_mean(row), kernel, 1))

    def by_hand(pick):
        def step(i, rows):
            return i + 1, rows.write(i, of_row(x[pick(i)]))

        start = 0, tf.TensorArray(x.dtype, size, element_shape=[WIDTH])
        return tf.while_loop(lambda i, _: i < size, step, start, maximum_iterations=size)[1].stack()

    def repeated(layer, h):
        def step(i, h):
            return i + 1, layer(h)

        return tf.while_loop(lambda i, _: i < 2, step, (0, h), maximum_iterations=2)[1]

    def perhaps(h):
        return tf.cond(flag, lambda: tf.sin(h @ kernel), lambda: h)

    call = tf.function(lambda h: repeated(lambda g: tf.sin(g @ kernel), h), autograph=False)
    ways = [
        lambda: tf.map_fn(of_row, x),
        lambda: by_hand(lambda i: i),
        lambda: repeated(perhaps, x),
        lambda: repeated(lambda h: tf.map_fn(of_row, h), x),
        lambda: call(call(x)),
        lambda: by_hand(lambda i: i - 1),
        lambda: tf.scan(lambda h, row: of_row(h + row), x, tf.zeros([WIDTH])),
    ]
    chain.use_control_flow(None)
    return ways[random.randint(len(ways))]()


def model(seed, data, scopes, padded):
    """Return the losses and the weights."""
    random, families = np.random.RandomState(seed), list(FAMILIES.values())
    chain = Chained(data, scopes, random, padded)
    x = chain.last_fed
    chain.state = tf.nn.bias_add(chain.state, chain.weight(WIDTH))
    kinds = [random.choice(families[random.randint(len(families))]) for _ in range(2)]
    for kind in kinds:
        chain.advance(str(kind))
    if random.rand() < 0.2:
        chain.state = _in_control_flow(chain, random)
    hidden = _leak(chain.state, random) if random.rand() < 0.1 else chain.state
    if not padded:
        return hidden, chain.weights
    # The first example is the longest, so the padding shrinks without it.
    values = np.int32([STEPS, *random.randint(1, STEPS, 2)][: data.batch])
    lengths = data.fed(values, [None])
    hidden = tf.reshape(tf.reduce_sum(hidden, 1), tf.shape(x)[:2])
    return _of_steps(hidden, lengths, random), chain.weights


class _Unchecked(Exception):
    """TensorFlow itself has no answer for a graph. The text says why."""


def check_graph(seed, with_xla):
    """Return what was checked, or why nothing was. Raise if a property does not hold."""
    random = np.random.RandomState([seed, 1])
    batch, static = random.choice([0, 1, 2, 3], p=[0.05, 0.1, 0.4, 0.45]), random.rand() < 0.5
    padded = not static and random.rand() < 0.3
    data = Replayed(int(batch), static, tf.float32)
    with contextlib.ExitStack() as scopes:
        for scope in (tf.Graph().as_default(), deprecation.silence(), warnings.catch_warnings()):
            scopes.enter_context(scope)
        warnings.simplefilter("ignore")
        try:
            return _check(lambda: model(seed, data.again(), scopes, padded), data, padded, with_xla)
        except _Unchecked as reason:
            return [str(reason)]


def _check(build, data, padded, with_xla):
    try:
        ys, xs = build()
        # Random values differ from run to run, so then all rows have to come from one.
        is_random = draws_masks(ys.graph)
        picks = [
            tf.placeholder(tf.float32, ys.shape) for _ in range(max(is_random * data.batch, 1))
        ]
        stock = [_dense(tf.gradients(ys, xs, each), xs) for each in picks]
    except (ValueError, TypeError, LookupError):
        raise _Unchecked("TensorFlow cannot build it") from None
    if not data.batch and any(op.type == "MaxPool3D" for op in ys.graph.get_operations()):
        raise _Unchecked("TensorFlow cannot run it")  # oneDNN aborts the process
    ours = {"rows": _rows(ys, xs), **_clipped(ys, xs)}
    with tf.Session(config=unoptimised()) as opened:
        if tf.global_variables() or tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS):
            opened.run([tf.global_variables_initializer(), tf.tables_initializer()])
        cotangents, rows = _by_definition(opened, ys, picks[0], stock[0], data)
        feed = {**data.feed, **dict(zip(picks, cotangents))}
        same_run = stock[: is_random * data.batch]
        try:
            found, same_run = opened.run([ours, same_run], feed)
        except tf.errors.InvalidArgumentError as error:
            if "allow_mixing" not in error.message:
                raise
            del ours["sum"]  # clipping was refused in the run
            found, same_run = opened.run([ours, same_run], feed)
        shapes = [[-1, *x.shape.as_list()] for x in xs]
        stacks = [np.reshape([row[j] for row in same_run or rows], s) for j, s in enumerate(shapes)]
        if not all(np.isfinite(stack).all() for stack in stacks):
            raise _Unchecked("its gradient is not finite")
        _compare(found, stacks)
        checked = ["rows"]
        if "sum" in found and data.batch > 1 and not is_random:
            checked += _check_bound(opened, ours, found, data, padded)
        return checked + (
            _check_xla(opened, build, found, data) if with_xla and not is_random else []
        )


def _by_definition(opened, ys, pick, gradients, data):
    """Return for each example the cotangent that picks its loss, and the gradients for that."""
    try:
        shape = opened.run(ys, data.feed).shape
        cotangents = np.zeros([data.batch, *shape])
        cotangents[range(data.batch), range(data.batch)] = 1
        given = list(cotangents) or [np.zeros(shape)]  # an empty batch too must have a gradient
        rows = [opened.run(gradients, {**data.feed, pick: each}) for each in given]
    except (tf.errors.OpError, IndexError):
        raise _Unchecked("TensorFlow cannot run it") from None
    if shape[0] != data.batch:
        raise _Unchecked("TensorFlow cannot run it")
    return cotangents, rows[: data.batch]


def _dense(gradients, xs):
    return [
        tf.zeros_like(x) if g is None else tf.convert_to_tensor(g) for g, x in zip(gradients, xs)
    ]


def _rows(ys, xs):
    """One loss is refused if a default of any size may be fed several examples in its place."""
    defaults = (op for op in ys.graph.get_operations() if op.type == "PlaceholderWithDefault")
    is_open = any(op.outputs[0].shape.as_list()[:1] == [None] for op in defaults)
    method = "loop" if is_open and ys.shape[:1].num_elements() == 1 else "auto"
    return tso.per_example_gradients(ys, xs, method=method, unconnected_gradients="zero")


def _clipped(ys, xs):
    with warnings.catch_warnings(), contextlib.suppress(tso.ExamplesMixError, tso.SafetyWarning):
        warnings.simplefilter("error", tso.SafetyWarning)
        return {"sum": tso.clipped_gradient_sum(ys, xs, CLIP_NORM, unconnected_gradients="zero")}
    return {}


def _flat(tensors, *leading):
    return np.concatenate(
        [
            np.reshape(each, [*leading, np.prod(np.shape(each)[len(leading) :], dtype=int)])
            for each in tensors
        ],
        -1,
    )


def _clipped_rows(rows):
    flat = _flat(rows, len(rows[0])).astype(np.float64)
    return flat * CLIP_NORM / np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), CLIP_NORM)


def _compare(found, rows):
    assert_close(_flat(found["rows"], len(rows[0])), _flat(rows, len(rows[0])), TOLERANCE, "rows")
    if "sum" in found:
        assert_close(_flat(found["sum"]), _clipped_rows(rows).sum(0), 5 * TOLERANCE, "clipped sum")


def _check_bound(opened, ours, found, data, padded):
    batched = {tensor: value for tensor, value in data.feed.items() if np.ndim(value)}
    changed = {t: np.concatenate([v[1:2], v[1:]]) for t, v in batched.items()}
    others, checked = _flat(found["sum"]) - _clipped_rows(found["rows"])[0], []
    if not padded:
        after = opened.run(ours, {**data.feed, **changed})
        assert_close(
            _flat(after["sum"]) - _clipped_rows(after["rows"])[0], others, 5 * TOLERANCE, "bound"
        )
        checked = ["the bound"]
    if not data.static:
        shorter = {t: v[1:, :-1] if padded and v.ndim > 1 else v[1:] for t, v in batched.items()}
        with contextlib.suppress(tf.errors.InvalidArgumentError):  # it needs this batch size
            after = opened.run(ours, {**data.feed, **shorter})
            # Losses whose number stays are no example's, so the data may not show in them at all.
            is_fewer = len(after["rows"][0]) < data.batch
            expected = others if is_fewer else _flat(found["sum"])
            assert_close(_flat(after["sum"]), expected, 5 * TOLERANCE, "bound")
            checked = ["the bound"]
    return checked


def _check_xla(opened, build, found, data):
    def run(differentiate):
        return opened.run(compiled(lambda: differentiate(*build())), data.feed)

    def both(ys, xs):
        return [*_rows(ys, xs), *(_clipped(ys, xs).get("sum", []) if "sum" in found else [])]

    try:
        results, count = run(both), len(found["rows"])
        _compare(
            {"rows": results[:count], **({"sum": results[count:]} if results[count:] else {})},
            found["rows"],
        )
    except tso.UnsupportedGraphError:
        return ["XLA is refused"]
    except Exception:
        try:
            _, *plain = run(lambda ys, xs: [ys, *_dense(tf.gradients(ys, xs), xs)])
            assert_close(_flat(plain), _flat(found["rows"], data.batch).sum(0), TOLERANCE, "plain")
        except Exception:
            return ["XLA cannot take the plain gradient"]
        raise
    return ["XLA"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--xla-every", type=int, default=10, metavar="N")
    getattr(tf.debugging, "disable_traceback_filtering", lambda: None)()  # it takes time
    options, tally = parser.parse_args(), collections.Counter()
    for seed in range(options.first, options.first + options.count):
        try:
            tally.update(check_graph(seed, seed % options.xla_every == 0))
        except Exception:
            tally["FAILED"] += 1
            print(f"Seed {seed} failed:\n{traceback.format_exc(-4)[:1500]}", flush=True)
        print(f"\r{seed + 1 - options.first}: {dict(tally)}", end=" ", file=sys.stderr, flush=True)
    print(f"\n{options.count} graphs: {dict(tally)}")
    return int("FAILED" in tally)


if __name__ == "__main__":
    sys.exit(main())
