"""Holds each fact of a record against the op itself, run on inputs that are changed or grown."""

import contextlib
import re

import numpy as np
import tensorflow.compat.v1 as tf

from tests.per_example.checker import unoptimised
from tfsafeops._graph.copying import copy_op
from tfsafeops._ops.record import Trait, first, has, record_of
from tfsafeops._tf import op_gradients

# oneDNN aborts an op whose sizes do not fit together.
_REFUSALS = (tf.errors.InvalidArgumentError, tf.errors.InternalError, tf.errors.AbortedError)


def can_run_alone(node):
    dtypes = {each.dtype for each in (*node.op.inputs, *node.op.outputs)}
    is_plain = all(each == each.base_dtype and each.is_numpy_compatible for each in dtypes)
    is_control = has(node, Trait.ARRAY) or re.search("Enter|Exit|Merge|Next", node.kind)
    is_own = node.kind == node.op.type and node.is_its_op and bool(node.inputs)
    return is_plain and is_own and not (is_control or node.kind.endswith(("Switch", "LoopCond")))


def check_claims(node, given):
    """`given` has the values of the op's inputs in its example."""
    with tf.Graph().as_default(), tf.Session(config=unoptimised()) as opened:
        has_shapes = "Space" in node.kind  # these do not build without
        inputs = [tf.placeholder(t.dtype, t.shape if has_shapes else None) for t in node.op.inputs]
        result = copy_op(node.op, inputs).outputs[node.tensor.value_index]

        def run(changes):
            values = {**dict(enumerate(given)), **changes}
            return np.asarray(opened.run(result, {inputs[at]: v for at, v in values.items()}))

        claims = _Claims(node, [np.asarray(each) for each in given], run)
        is_drawn = "Random" in node.kind or "Sampler" in node.kind or "Normal" in node.kind
        for name in [] if is_drawn else [each for each in dir(claims) if each.startswith("of_")]:
            # An op that refuses such inputs shows nothing of them.
            with contextlib.suppress(*_REFUSALS):
                getattr(claims, name)()


class _Claims:
    def __init__(self, node, given, run):
        self.node, self.given, self.run, self.before = node, given, run, run({})
        self.record, self.signature = record_of(node), node.signature
        self.lengths, self.has_coordinates = self.record.lengths, self.record.tracing.places
        self.operands = {at: own for at, own in self.signature.inputs.items() if own}

    def _same(self, after, fact):
        """The entries that both results have are equal."""
        box = tuple(slice(min(pair)) for pair in zip(after.shape, self.before.shape))
        message = f"the {fact} of {self.node}"
        if after.dtype.kind in "fc":
            np.testing.assert_allclose(after[box], self.before[box], 1e-5, 1e-6, err_msg=message)
        else:
            np.testing.assert_array_equal(after[box], self.before[box], message)

    def _grown(self, index, axis, fill):
        """Add an entry to an axis, in all inputs that have its label."""
        label = (*(self.signature.inputs[index] or ()), *[None] * (axis + 1))[axis]
        axes = {at: own.index(label) for at, own in self.operands.items() if label in own}
        return {
            at: np.concatenate([self.given[at], fill(np.take(self.given[at], [0], own))], own)
            for at, own in ({index: axis} if label is None else axes).items()
            if own < self.given[at].ndim
        }

    def of_from_start(self):
        for index in self.signature.inputs:
            for axis, size in enumerate(self.given[index].shape):
                is_last = 0 < axis == self.given[index].ndim - 1
                is_rank = is_last and self.given[index].dtype.kind == "i" and self.has_coordinates
                if size and not is_rank and self.lengths.from_start(self.node, index, axis):
                    self._same(self.run(self._grown(index, axis, _other)), "from_start")

    def of_sizing(self):
        if self.signature.inputs.get(0, ()) is None:
            return  # a reshape keeps the order, and the analysis sees to its axes
        for index in [each for each in self.lengths.sizing if each < len(self.given)]:
            entries = list(np.ndindex(*self.given[index].shape))
            for at in entries[1:-1] if "Pool" in self.node.kind else entries:  # or it reads wildly
                larger = self.given[index].copy()
                larger[at] += larger[at] > 0
                with contextlib.suppress(*_REFUSALS):
                    self._same(self.run({index: larger}), "sizing")

    def of_extents(self):
        """A setting that only stretches the contents stretches the shape too."""
        for index in self.lengths.extents if "LSTM" not in self.node.kind else ():  # it adds zeros
            larger = self.given[index] + (self.given[index] > 0)
            if larger.any():
                after = self.run({index: larger})
                assert after.shape != self.before.shape, f"the extents of {self.node}"

    def of_ignored_inputs(self):
        ignored = self.signature.ignored & set(range(len(self.given)))
        if has(self.node, Trait.READS_SHAPE):
            assert len(ignored) == len(self.given), f"{self.node} reads more than shapes"
        for index in ignored if "Sparse" not in self.node.kind else ():  # see `of_shows`
            self._same(self.run({index: self.given[index] + 1}), "ignored inputs")

    def of_shows(self):
        fixed = [each for each in self.node.inputs if not each.inputs]
        shown = [*self.lengths.shows(self.node), *fixed]
        for index in self.signature.ignored if self.has_coordinates else ():
            shape = self.given[index].copy()
            is_shape = shape.dtype.kind == "i" and shape.ndim == 1
            if (
                is_shape
                and self.node.inputs[index] not in shown
                and self.node.tensor.value_index < 2
            ):
                shape[-1] += 1
                self._same(self.run({index: shape}), "shows")

    def of_stops_at(self):
        for (index, axis), lengths in self.lengths.stops_at.items():
            shortest = np.full_like(self.given[lengths], self.given[lengths].min())
            longer = self._grown(index, axis, _other)
            found = (self.run({lengths: shortest, **more}) for more in ({}, longer))
            np.testing.assert_allclose(*found, 1e-5, err_msg=f"the stops_at of {self.node}")

    def of_rows_from(self):
        shape = self.lengths.rows_from(self.node)
        if shape in self.node.inputs:
            rows = self.given[self.node.inputs.index(shape)][0]
            assert len(self.before) == rows, f"the rows_from of {self.node}"

    def of_shortens(self):
        cut = self.lengths.shortens(self.node)
        if cut is not None and self.before.ndim >= self.given[0].ndim:
            sizes = zip(self.signature.inputs[0], self.given[0].shape)
            sources = [size for label, size in sizes if label not in self.signature.output]
            bounds = [size for at in self.lengths.sizing for size in self.given[at] if size > 0]
            parts = [n for at, n in enumerate(self.before.shape) if self.node.label_of(at) is None]
            least = min([*sources, *bounds], default=0)
            assert max(parts, default=least) + cut >= least, f"the shortens of {self.node}"

    def of_masks(self):
        if self.lengths.masks is not None:
            position, result = self.lengths.masks
            for excess in (0, 1):
                found = self.run({position: self.given[1 - position] + excess})
                assert (found == result).all(), f"the masks of {self.node}"

    def of_background(self):
        background = self.record.tracing.background(self.node)
        items = [at for at in self.operands if self.given[at].dtype.kind == "f"]
        if background is not None and items:
            is_empty = self.run({at: self.given[at] + 1 for at in items}) == self.before
            assert (self.before[is_empty] == background).all(), f"the background of {self.node}"

    def of_sums(self):
        if self.record.of_sums is not None:
            x = self.given[0]
            whole = self.run({1: np.arange(x.ndim)} if len(self.given) > 1 else {})
            terms = self.record.of_sums(tf.constant(x), tf.reduce_sum)
            np.testing.assert_allclose(
                terms.eval(), whole.ravel()[0], 1e-4, 1e-6, err_msg="of_sums"
            )

    def of_traits_that_move_entries(self):
        node, entries = self.node, set(self.before.flat)
        if has(node, Trait.IDENTITY):
            np.testing.assert_array_equal(self.before, self.given[0], f"{node} is no identity")
        if has(node, Trait.FILLS):
            assert len(entries) < 2, f"{node} does not fill"
        if has(node, Trait.PICKS | Trait.KEEPS_ORDER):
            own = [self.given[at].astype(self.before.dtype) for at in self.signature.inputs]
            assert entries <= {each for x in own for each in x.flat}, f"{node} makes new entries"
        if has(node, Trait.KEEPS_ORDER) and self.before.size == self.given[0].size:
            order = self.given[0].astype(self.before.dtype).ravel()
            np.testing.assert_array_equal(self.before.ravel(), order, f"{node} changes the order")

    def of_traits_that_work_by_entry(self):
        node, given = self.node, self.given
        if has(node, Trait.ELEMENTWISE):
            shape = np.broadcast(0, *given).shape
            assert shape == self.before.shape and not self.signature.across, f"{node} mixes entries"
        if has(node, Trait.SELECTS):
            assert len(given) == 3 and given[0].dtype == bool, f"{node} does not select"
            for flag, chosen in ((True, given[1]), (False, given[2])):
                found = self.run({0: np.full_like(given[0], flag)})
                assert (found == chosen).all(), f"{node} does not select"
        if has(node, Trait.COMPARES | Trait.LOGICAL):
            are_flags = [each.dtype == bool for each in (self.before, given[0])]
            assert are_flags == [True, has(node, Trait.LOGICAL)], f"the flags of {node}"
        if has(node, Trait.COPIES):
            assert not op_gradients.stops_gradients(node.op), f"{node} stops the gradient"

    def of_traits_that_change_the_rows(self):
        node, given = self.node, self.given
        if has(node, Trait.REDUCES):
            is_kept = [label in self.signature.output for label in self.signature.inputs[0]]
            assert not all(is_kept) and self.before.size <= given[0].size, f"{node} reduces nothing"
        if has(node, Trait.SCATTERS):
            assert any(each.dtype.kind == "i" for each in given), f"{node} has no places to send to"
        if has(node, Trait.LISTS):
            places, items = node.op.outputs[:2] if len(node.op.outputs) > 1 else [node.tensor] * 2
            assert places.dtype.is_integer and places is not items, f"{node} lists no items"
        assert not has(node, Trait.JOIN), f"{node} runs without control flow"

    def of_linear(self):
        keeps_zero, indices = self.lengths.keeps_zero, list(self.signature.inputs)
        if (
            has(self.node, Trait.LINEAR)
            and self.given[0].dtype.kind == self.before.dtype.kind == "f"
        ):
            scaled = indices if keeps_zero is all else indices[: 1 if keeps_zero is first else None]
            for group in [scaled] if keeps_zero is all else [[each] for each in scaled]:
                self._same(self.run({at: 2 * self.given[at] for at in group}) / 2, "linearity")

    def of_summing(self):
        for index, own in self.operands.items() if has(self.node, Trait.SUMS) else ():
            for axis, label in enumerate(own[: self.given[index].ndim]):
                if label is not None and label not in self.signature.output:
                    found = self.run(self._grown(index, axis, np.zeros_like))
                    assert found.shape == self.before.shape, f"the sum of {self.node}"
                    self._same(found, "sum")

    def of_sizes_by_values(self):
        if (
            not has(self.node, Trait.SIZED_BY_VALUES | Trait.SCATTERS)
            and "Stitch" not in self.node.kind
        ):
            zeros = {at: np.zeros_like(self.given[at]) for at in self.operands}
            zeros = {at: each for at, each in zeros.items() if each.dtype.kind in "bi"}
            assert self.run(zeros).shape == self.before.shape, (
                f"values decide the size of {self.node}"
            )


def _other(entries):
    return entries + 1 if entries.dtype.kind == "f" else entries
