"""The one comparison of the per-example functions with their definition."""

import warnings

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.support import session
from tfsafeops._per_example import privacy
from tfsafeops._per_example.arguments import checked_targets
from tfsafeops._per_example.clipped_sums import clipped_sums
from tfsafeops._per_example.clipping import clipping_rule
from tfsafeops._per_example.plan import Plan

TOLERANCES = {"float16": 2e-2, "float32": 1e-4, "float64": 1e-9}


class Data:
    """Makes a model's inputs: placeholders with a batch size that is unknown, or `static`."""

    def __init__(self, batch=3, static=False, dtype=tf.float64):
        self.batch, self.static, self.dtype = batch, static, dtype
        self.feed = {}
        self.random = np.random.RandomState(0)

    def fed(self, value, shape):
        placeholder = tf.placeholder(tf.as_dtype(np.asarray(value).dtype), shape)
        self.feed[placeholder] = value
        return placeholder

    def _batched(self, value, unknown=()):
        shape = [None if axis in unknown else size for axis, size in enumerate(value.shape)]
        return self.fed(value, [self.batch if self.static else None, *shape[1:]])

    def floats(self, *shape, unknown=()):
        value = self.random.randn(self.batch, *shape).astype(self.dtype.as_numpy_dtype)
        return self._batched(value, unknown)

    def ids(self, limit, *shape, low=0, unknown=()):
        value = self.random.randint(low, limit, (self.batch, *shape)).astype(np.int32)
        return self._batched(value, unknown)

    def weight(self, *shape, **options):
        value = self.random.uniform(-0.8, 0.8, shape).astype(self.dtype.as_numpy_dtype)
        return tf.Variable(value, **options)


def quick_only(quick, names):
    """Return `names` as parameters, of which all but the `quick` ones are slow."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


def per_example(tensor):
    """A loss whose cotangent differs from entry to entry."""
    return tf.sin(tensor + 0.3)


def definition(ys, xs, example):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of IndexedSlices made dense
        pairs = zip(tf.gradients(ys[example], xs, colocate_gradients_with_ops=bool(ys.device)), xs)
        return [tf.zeros_like(x) if g is None else tf.convert_to_tensor(g) for g, x in pairs]


def draws_masks(graph):
    graph_def = graph.as_graph_def()
    nodes = [*graph_def.node, *(n for f in graph_def.library.function for n in f.node_def)]
    return any(
        node.op.endswith(("Uniform", "UniformInt", "Normal", "Sampler", "RngReadAndSkip"))
        and "Initializer" not in node.name
        for node in nodes
    )


def assert_close(actual, expected, tolerance, what):
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape, what
    scale = max(np.abs(expected).max(initial=0), 1e-3)
    np.testing.assert_allclose(actual, expected, 0, tolerance * scale, err_msg=what)


def check(ys, data, xs=None, method="one_pass", reductions=True, mixes=False, optimised=False):
    """Compare the five functions with the definition. Unless it `mixes`, clipping is allowed.

    Without `reductions`, only the rows and one pass's norms and clipped sums are compared.
    Return what clipping warns of.
    """
    xs = tf.trainable_variables() if xs is None else xs
    options = {"method": method, "unconnected_gradients": "zero"}
    # One backward graph serves all examples, unless each run draws other masks.
    example = None if draws_masks(ys.graph) else tf.placeholder(tf.int32, [])
    examples = range(data.batch) if example is None else [example][: data.batch]
    fetches = {"rows": [definition(ys, xs, each) for each in examples], "xs": xs}
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", tso.SafetyWarning)
        warnings.simplefilter("ignore", tso.FallbackWarning)
        fetches["gradients"] = tso.per_example_gradients(ys, xs, **options)
        if not mixes:
            plan = Plan(ys, checked_targets(ys, xs), method)
            proof = privacy.separation(plan, 1.0)
            fetches.update({} if reductions else _clipped_as_in_training(plan, proof))
        doubts = [str(each.message) for each in warned if "allow_mixing" in str(each.message)]
        if reductions:
            fetches["norms"] = norms = tso.per_example_gradient_norms(ys, xs, **options)
            # Some examples are above this bound, and some below.
            fetches["bound"] = bound = tf.reduce_sum(norms) / max(data.batch, 1) + 1e-3
            fetches["clipped"] = tso.clipped_gradient_sum(
                ys, xs, bound, allow_mixing=mixes, **options
            )
            fetches["squares"] = tso.squared_gradient_sum(ys, xs, **options)
            fetches["dots"] = tso.per_example_gradient_dots(
                ys, xs, list(map(tf.cos, xs)), **options
            )
    with session(None if optimised else unoptimised()) as opened:
        for table in tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS):
            opened.run(table)
        if example is None or not data.batch:
            found = opened.run(fetches, data.feed)
        else:
            rows = fetches.pop("rows")[0]
            found = opened.run(fetches, data.feed)
            found["rows"] = [opened.run(rows, {**data.feed, example: i}) for i in range(data.batch)]

    tolerance = max(TOLERANCES[t.dtype.real_dtype.base_dtype.name] for t in [ys, *xs])
    wide = [np.result_type(x, np.float64) for x in found["xs"]]
    stacks = [
        np.array([row[j] for row in found["rows"]], wide[j]).reshape(data.batch, *x.shape)
        for j, x in enumerate(found["xs"])
    ]
    for x, actual, stack in zip(xs, found["gradients"], stacks):
        assert actual.dtype == x.dtype.as_numpy_dtype
        assert_close(actual, stack, tolerance, f"gradients of {x.name}")
    if "norms" in found:
        _check_reductions(found, stacks, tolerance)
    return " ".join(doubts)


def _clipped_as_in_training(plan, proof):
    """This gives norms and sums at once, and builds no second try, which would take longer."""
    bound = 0.25
    clipped = clipped_sums(
        plan, clipping_rule(bound), proof, caller_reruns=plan.method == "one_pass"
    )
    return {"bound": tf.constant(bound), "norms": clipped.norms, "clipped": clipped.sums}


def _check_reductions(found, stacks, tolerance):
    def row_sums(stack):
        return stack.sum(tuple(range(1, stack.ndim)))

    norms = np.sqrt(sum(row_sums(np.abs(stack) ** 2) for stack in stacks))
    assert_close(found["norms"], norms, tolerance, "norms")
    weights = found["bound"] / np.maximum(norms, found["bound"])
    for clipped, stack in zip(found["clipped"], stacks):
        assert_close(clipped, np.tensordot(weights, stack, 1), tolerance, "clipped sum")
    if "dots" in found:
        terms = (row_sums(stack * np.cos(x).conj()).real for stack, x in zip(stacks, found["xs"]))
        assert_close(found["dots"], sum(terms), 4 * tolerance, "dots")
        for squares, stack in zip(found["squares"], stacks):
            assert_close(squares, (np.abs(stack) ** 2).sum(0), tolerance, "squared sum")


def unoptimised():
    """Grappler takes longer than these runs do, so only some tests leave it on."""
    config = tf.ConfigProto(device_count={"CPU": 2}, inter_op_parallelism_threads=8)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config
