"""One checker for all that the records claim, run on the example that each of them carries."""

import contextlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.ops.claims import can_run_alone, check_claims
from tests.ops.samples import KINDS, NOT_RUN, AmongWeights, Batched, losses_of, results_of
from tests.per_example.checker import Data, check, definition, per_example, quick_only, unoptimised
from tests.support import needs_contrib, session
from tfsafeops._analysis.gradient_paths import GradientPaths
from tfsafeops._analysis.inference import analyse
from tfsafeops._forms import transforms
from tfsafeops._graph.layout import Layout
from tfsafeops._graph.signature import Signature, unchanged
from tfsafeops._graph.size import symbols
from tfsafeops._ops.record import ANY, RECORDS, OpRecord, Placing, Rule, Trait, always, first
from tfsafeops._ops.sources import VARIABLE, same_form
from tfsafeops._tf import op_gradients, tensors

RUN = [kind for kind in KINDS if kind not in NOT_RUN]


@pytest.fixture
def scopes():
    with contextlib.ExitStack() as stack:
        yield stack


def check_record(kind, scopes):
    record, data = RECORDS[kind], Data(batch=2, dtype=tf.float32)
    assert record.example is not None, f"the record of {kind} has no example"
    sample = Batched(data, scopes)
    ys = losses_of([*results_of(kind, sample), sample.floats(1)])
    if record.one_pass.pull not in (OpRecord((), None).one_pass.pull, same_form):
        shared = [tf.reshape(each, [-1]) for each in results_of(kind, AmongWeights(sample))]
        ys += losses_of([data.floats(1) * tf.concat(shared, 0)])
    graph = analyse(ys, {})
    nodes = [node for node in graph.nodes if kind in (node.kind, node.op.type)]
    assert nodes or kind == "<capture>", f"the example builds no {kind}"
    assert {node.strange_attribute for node in nodes} <= {None}
    check(ys, data, sample.weights, reductions=False)
    _check_nodes(list(filter(graph.is_top_level, nodes)), graph.root.dims[0], data.feed)
    has_gradient = kind.startswith("<") or op_gradients.has_gradient(nodes[0].op)
    if record.one_pass.rules and has_gradient and not record.traits & Trait.ELEMENTWISE:
        weights = [graph.find(tensors.differentiated_as(each)) for each in sample.weights]
        paths = GradientPaths(graph, list(filter(None, weights)))
        meetings = [node for node in nodes if isinstance(paths.states.get(node), Layout)]
        assert any(map(paths.shared_operands, meetings)), "the example puts no rule to use"


def _check_nodes(nodes, batch, feed):
    with session(unoptimised()) as opened:
        for table in tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS):
            opened.run(table)
        for node in nodes:
            if node.tensor.dtype not in (tf.resource, tf.variant) and node.signature:
                _check_sizes(node, lambda fetches: opened.run(fetches, feed))
                _check_axes(node, opened, feed)
                _check_counter(node, batch, lambda fetches: opened.run(fetches, feed))
                _check_reading(node, lambda fetches: opened.run(fetches, feed))
                if can_run_alone(node):
                    check_claims(node, opened.run(list(node.op.inputs), feed))


def _check_sizes(node, run):
    claimed = [*(node.dims or ()), *([] if node.value is None else node.value.flat)]
    used = list({symbol for size in claimed if size is not None for symbol in symbols(size)})
    actual, sources = run([node.tensor, [symbol.tensor for symbol in used]])
    known = {symbol: np.shape(source)[symbol.axis] for symbol, source in zip(used, sources)}

    def evaluated(size):
        powers = [known[symbol] ** power for symbol, power in symbols(size).items()]
        return getattr(size, "coefficient", size) * np.prod(powers)

    if node.dims is not None and "Array" not in node.kind:  # a flow stands for the elements
        assert tuple(map(evaluated, node.dims)) == np.shape(actual), f"the shape of {node}"
    if node.value is not None:
        assert node.value.shape == np.shape(actual)
        for size, entry in zip(node.value.flat, np.ravel(actual)):
            assert size is None or evaluated(size) == entry, f"the value of {node}"


def _check_counter(node, batch, run):
    """The term of the indices that is said to count the examples moves on by the stride."""
    tracing = RECORDS[node.kind].tracing
    find = tracing.own_rows or tracing.own_places
    found = find and find(node, batch)
    if found and isinstance(found.stride, int):
        steps = np.diff(np.unique(run(found.counter.tensor)))
        assert set(steps) == {found.stride}, f"the counter of {node}"


def _check_reading(node, run):
    if RECORDS[node.kind].traits & Trait.READS_VARIABLE and node.op.op_def.is_stateful:
        before = run(tf.global_variables())
        run(node.tensor)
        np.testing.assert_equal(run(tf.global_variables()), before, f"{node} writes")


def _check_axes(node, opened, feed):
    """Changing an input at one position of a label may change the output at that position only."""
    operands = {i: node.inputs[i].tensor for i in node.signature.inputs if node.signature.inputs[i]}
    operands = {i: tensor for i, tensor in operands.items() if _can_be_fed(node, tensor)}
    if not operands or node.kind in ("<declared>", "<fused>"):
        return  # these hand on results that they do not compute, which `check` has covered
    values = dict(zip(operands, opened.run(list(operands.values()), feed)))

    def output(values):
        given = {operands[index].name: value for index, value in values.items()}
        return opened.run(node.tensor, {**{t.name: v for t, v in feed.items()}, **given})

    before = output(values)
    _check_zeros(node, values, output)
    for axis, label in enumerate(node.signature.output[: np.ndim(before)]):
        for index, value in values.items():
            labels = node.signature.inputs[index][: np.ndim(value)]
            if label is None or label in node.signature.across or label not in labels:
                continue
            own = labels.index(label)
            assert value.shape[own] == before.shape[axis], f"the labels of {node}"
            if value.shape[own] > 1:
                same = [i for i in values if operands[i] is operands[index]]
                after = output({**values, **dict.fromkeys(same, _changed(value, own))})
                kept = (np.delete(each, 0, axis) for each in (after, before))
                np.testing.assert_array_equal(*kept, f"{node} mixes along axis {axis}")


def _check_zeros(node, values, output):
    keeps_zero, indices = RECORDS[node.kind].lengths.keeps_zero, list(node.signature.inputs)
    for zeroed in [[index] for index in values] + [list(values)] if keeps_zero else ():
        if keeps_zero([index in zeroed for index in indices]) and not (
            len(zeroed) > 1 and keeps_zero is first
        ):
            zeros = {index: np.zeros_like(values[index]) for index in zeroed}
            assert not output(
                {
                    **{
                        i: v
                        for i, v in values.items()
                        if node.inputs[i] not in [node.inputs[z] for z in zeroed]
                    },
                    **zeros,
                }
            ).any(), f"the zeros of {node}"


def _can_be_fed(node, tensor):
    is_plain = tensor.dtype == tensor.dtype.base_dtype and tensor.dtype not in (
        tf.resource,
        tf.variant,
    )
    is_own = any(tensor is each for each in node.op.inputs) and "Array" not in node.kind
    return is_plain and is_own and node.op.graph.is_feedable(tensor) and node.op.type[-4:] != "Exit"


def _changed(value, axis):
    """Give position 0 other entries that the op can take."""
    moved = np.moveaxis(value.copy(), axis, 0)
    moved[0] = moved[1] * 0.9 if value.dtype.kind in "fc" else moved[1]
    return np.moveaxis(moved, 0, axis)


@pytest.mark.parametrize("kind", quick_only(["Conv2D", "GatherV2", "MatMul", "Mul"], RUN))
def test_a_record(kind, scopes):
    check_record(kind, scopes)


def test_a_captured_weight():
    data = Data(dtype=tf.float32)
    x, weight = data.floats(3), tf.convert_to_tensor(data.weight(3))
    step = tf.function(
        lambda: tso.per_example_gradients(per_example(x * weight), weight, method="one_pass")
    )
    with session() as opened:
        (rows,), (row,) = opened.run(
            [step(), definition(per_example(x * weight), [weight], 1)], data.feed
        )
    np.testing.assert_allclose(rows[1], row, 1e-5)


def _doubled(rule):
    return Rule(lambda shared_input: transforms.scale(rule.form(shared_input), 2.0), rule.applies)


def _one_output_only(rule):
    return Rule(lambda m: rule.form(m._replace(outputs={6: m.outputs[6]}, node=m.outputs[6].node)))


def _misread(own_rows, **wrong):
    def find(node, batch):
        found = own_rows(node, batch)
        return found and found._replace(**wrong)

    return find


def _with(trait):
    return lambda record: {"traits": record.traits | trait}


SPOILED = [
    ("Tanh", lambda record: {"example": None}),
    ("Softmax", lambda record: {"axes": unchanged(0)}),
    ("Cumsum", lambda record: {"axes": unchanged(0)}),
    ("ReverseSequence", lambda record: {"axes": unchanged(0)}),
    ("Transpose", lambda record: {"axes": unchanged(0)}),
    ("MaxPool", lambda record: {"axes": unchanged(0)}),
    ("Cholesky", lambda record: {"axes": Signature((0, 1, 2, None), {0: (0, 1, 2, None)})}),
    ("Conv2D", lambda record: {"rules": {1: _doubled(record.rule(1))}}),
    ("Conv2D", lambda record: {"attributes": "strides"}),
    ("Mul", lambda record: {"rules": {ANY: _doubled(record.rule(0))}}),
    pytest.param(
        "LSTMBlockCell",
        lambda record: {"rules": {ANY: _one_output_only(record.rule(3))}},
        marks=needs_contrib,
    ),
    ("Sub", lambda record: {"pull": RECORDS["Add"].one_pass.pull}),
    ("Sub", lambda record: {"value": RECORDS["Add"].inference.value}),
    ("Cos", lambda record: {"keeps_zero": all}),
    ("Fill", lambda record: {"shape": lambda node: [1, 3]}),
    ("Softmax", lambda record: {"stands_for": lambda tensor: ("Tanh", list(tensor.op.inputs))}),
    ("Mean", lambda record: {"of_sums": RECORDS["Sum"].of_sums}),
    ("Reshape", lambda record: {"regroup": lambda node, layout, batch: Layout(0, None, 1)}),
    ("SegmentSum", lambda record: {"places": lambda *_: Placing({0: Layout(0), 1: Layout(0)})}),
    (
        "GatherV2",
        lambda record: {"own_rows": _misread(record.tracing.own_rows, layout=Layout(0, None, 1))},
    ),
    (
        "UnsortedSegmentSum",
        lambda record: {"own_places": _misread(record.tracing.own_places, stride=1)},
    ),
    ("Less", lambda record: {"axes": unchanged(0)._replace(ignored=frozenset({1})), "masks": None}),
    ("Roll", lambda record: {"extents": (1,)}),
    ("SparseToDense", lambda record: {"background": lambda node: 0}),
    ("Softmax", lambda record: {"from_start": always}),
    ("ResizeBilinear", lambda record: {"sizing": (1,), "extents": ()}),
    ("SparseConcat", lambda record: {"shows": lambda node: []}),
    ("CTCLoss", lambda record: {"stops_at": {(0, 2): 3}}),
    ("SparseFillEmptyRows", lambda record: {"rows_from": lambda node: node.inputs[1]}),
    ("StridedSlice", lambda record: {"shortens": lambda node: 0}),
    ("Less", lambda record: {"masks": (1, False)}),
    ("Greater", lambda record: {"masks": (1, True)}),
    ("Tanh", _with(Trait.IDENTITY)),
    ("Tanh", _with(Trait.FILLS)),
    ("Tanh", _with(Trait.PICKS)),
    ("Tanh", _with(Trait.LINEAR)),
    ("Tanh", _with(Trait.SELECTS)),
    ("Tanh", _with(Trait.READS_SHAPE)),
    ("Tanh", _with(Trait.REDUCES)),
    ("Tanh", _with(Trait.SCATTERS)),
    ("Tanh", _with(Trait.LISTS)),
    ("Tanh", _with(Trait.JOIN)),
    ("Less", _with(Trait.LOGICAL)),
    ("Softmax", _with(Trait.ELEMENTWISE)),
    ("StopGradient", _with(Trait.COPIES)),
    ("Roll", _with(Trait.KEEPS_ORDER)),
    ("Mean", _with(Trait.SUMS)),
    ("Where", lambda record: {"traits": record.traits & ~Trait.SIZED_BY_VALUES}),
]


@pytest.mark.parametrize("kind, spoil", SPOILED)
@pytest.mark.quick_cases(5)
def test_the_checker_notices_a_spoiled_record(kind, spoil, monkeypatch, scopes):
    monkeypatch.setitem(RECORDS, kind, RECORDS[kind].with_facts(**spoil(RECORDS[kind])))
    with pytest.raises((AssertionError, ValueError, tf.errors.InvalidArgumentError)):
        check_record(kind, scopes)


def test_a_record_tells_where_data_and_keyed_values_come_from():
    """No run can show that these traits are missing, so the ops' types do."""
    for kind in set(KINDS) - {"Const", "HashTableV2", *VARIABLE.types}:
        record = RECORDS[kind]
        assert bool(record.traits & Trait.KEYED) == kind.startswith("Stateless"), kind
        if record.axes is None and not (record.stands_for or record.inference.value):
            assert record.traits & (Trait.FED | Trait.SIZED_BY_VALUES), kind


def test_an_attribute_that_the_record_does_not_know_proves_nothing(monkeypatch):
    monkeypatch.setitem(RECORDS, "Cumsum", RECORDS["Cumsum"]._replace(attributes="exclusive"))
    data = Data()
    weight = data.weight(3)
    plain, reverse = (tf.cumsum(data.floats(3) * weight, 1, reverse=flag) for flag in (False, True))
    assert tso.explain(plain, weight)[0].method == "one_pass"
    assert "sets 'reverse'" in tso.explain(reverse, weight)[0].reason
