"""Each variant has all that the plain cell has, on every way of running it."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.hazards import wide_sums_in_loops
from tests.layers.reference import assert_all_close, quick_session, weighted_sum
from tests.recurrence.variants import PARTS, drawn, oracle, ours, sources_of, weights_of
from tests.support import needs_tf2, peak_bytes
from tfsafeops._kernel import library

slow = pytest.mark.slow
FUSED_WAYS = ["portable", "gpu", *["compiled"] * bool(library.load().functions)]


def with_gradients(outputs, operands):
    return [*outputs, *tf.gradients(weighted_sum(outputs), sources_of(operands))]


def assert_ways_match_the_oracle(kind, operands, ways):
    expected = with_gradients(oracle(kind, operands), operands)
    found = {way: with_gradients(ours(kind, operands, way), operands) for way in ways}
    with quick_session() as opened:
        expected, found = opened.run([expected, found])
    for way in ways:
        assert_all_close(found[way], expected, 1e-9)


def losses_of(outputs):
    return sum(tf.reduce_sum(tf.sin(each), list(range(1, each.shape.rank))) for each in outputs)


@slow
@pytest.mark.parametrize("kind", PARTS)
def test_all_variants_at_once(kind):
    assert_ways_match_the_oracle(kind, drawn(kind, PARTS[kind]), [*FUSED_WAYS, "export"])


@slow
@pytest.mark.parametrize("seed", range(2))
def test_some_of_the_variants_at_other_sizes(seed):
    random = np.random.RandomState(seed)
    parts, (units, outputs) = random.choice(PARTS["lstm"], 6, False), random.randint(9, 40, 2)
    operands = drawn("lstm", parts, batch=7, units=int(units), outputs=int(outputs))
    assert_ways_match_the_oracle("lstm", operands, FUSED_WAYS[::2])


@slow
@pytest.mark.parametrize("way", FUSED_WAYS[::2])
def test_an_empty_batch_and_no_steps(way):
    fetches = []
    for sizes in ({"batch": 0}, {"steps": 0}):
        operands = drawn("lstm", PARTS["lstm"], **sizes)
        fetches.append(with_gradients(ours("lstm", operands, way), operands)[-7:])
    with quick_session() as opened:
        assert not any(np.any(each) for each in tf.nest.flatten(opened.run(fetches)))


@pytest.mark.slow
@pytest.mark.parametrize("way", FUSED_WAYS[::2][-1:])
def test_per_example_gradients_of_the_new_weights_take_one_pass(way):
    operands = drawn("lstm", PARTS["lstm"])
    ys, xs = losses_of(ours("lstm", operands, way)), weights_of(operands)
    example = tf.placeholder(tf.int32, [])
    expected = tf.gradients(ys[example], xs)
    rows = [each[example] for each in tso.per_example_gradients(ys, xs, method="one_pass")]
    norm = tso.per_example_gradient_norms(ys, xs, method="one_pass")[example]
    with quick_session() as opened:
        for index in range(3):
            assert_all_close(
                *opened.run(
                    [[rows, norm], [expected, tf.linalg.global_norm(expected)]], {example: index}
                )
            )


@slow
@pytest.mark.parametrize("kind, way", list(zip(["lstm", "gru_reset_after"], FUSED_WAYS[::-2] * 2)))
def test_second_derivatives(kind, way):
    operands = drawn(kind, PARTS[kind], steps=2)
    sources, found = sources_of(operands), []
    for outputs in (ours(kind, operands, way), oracle(kind, operands, 2)):
        first = tf.gradients(weighted_sum(outputs), sources)
        found.append(tf.gradients(weighted_sum([tf.sin(each) for each in first]), sources))
    with quick_session() as opened:
        assert_all_close(*opened.run(found), 1e-8)


@pytest.mark.parametrize("way", [pytest.param("portable", marks=slow), "export"])
def test_no_loop_adds_by_an_op_that_could_become_a_temporary_variable(way):
    operands = drawn("lstm", PARTS["lstm"])
    assert wide_sums_in_loops(with_gradients(ours("lstm", operands, way), operands)) == []


@slow
@pytest.mark.parametrize("way", FUSED_WAYS[::2])
def test_memory_is_linear_in_the_length(way):
    def variable(array):  # with constants alone, Grappler would leave nothing to run
        return tf.identity(tf.Variable(array))

    def bytes_a_step(steps):
        with tf.Graph().as_default():
            parts = ["projection", "peepholes", "layer_norm"]
            operands = drawn("lstm", parts, variable, steps=steps, batch=8, units=32)
            return peak_bytes(with_gradients(ours("lstm", operands, way), operands)) / steps

    assert bytes_a_step(300) < 1.1 * bytes_a_step(30)


@pytest.mark.parametrize("way", [*FUSED_WAYS, "export", "unrolled"])
def test_a_state_of_the_wrong_shape_fails_in_the_run(way):
    c = tf.placeholder(tf.float64)
    operands = drawn("lstm", [], steps=1, units=4)
    outputs = ours("lstm", operands._replace(state=[operands.state[0], c]), way)
    with quick_session() as opened:
        opened.run(outputs, {c: np.ones([3, 4])})
        for shape in ([4, 3], [1, 4], [3, 1], [12], [3, 1, 4], []):
            with pytest.raises(tf.errors.InvalidArgumentError):
                opened.run(outputs, {c: np.ones(shape)})


@pytest.mark.slow
@pytest.mark.parametrize("way", FUSED_WAYS[::2])
def test_steps_that_no_sequence_takes_are_left_out(way):
    present = tf.placeholder(tf.bool, [3, 5])
    operands = drawn("gru", ["h_zoneout"], steps=5)._replace(present=present)
    found = with_gradients(ours("gru", operands, way, stop_early=True), operands)
    (record,) = (op for op in present.graph.get_operations() if op.name == "record")
    expected = with_gradients(oracle("gru", operands, 5), operands)
    with quick_session() as opened:
        for flags, steps in (("01000 00010 00000", 3), ("11111 10000 11000", 5), ("00000 " * 3, 0)):
            feed = {present: [[flag == "1" for flag in row] for row in flags.split()]}
            assert_all_close(*opened.run([found, expected], feed))
            assert opened.run(record.inputs[2], feed).size == steps * 3 * 2


def test_a_mask_does_not_spread_over_the_inputs_nor_they_over_it():
    x, present = tf.placeholder(tf.float64, [3, None, 2]), tf.placeholder(tf.bool, [None, None])
    outputs = ours("gru", drawn("gru", [])._replace(inputs=x, present=present), stop_early=True)
    with quick_session() as opened:
        for steps, flags in ((1, [3, 4]), (4, [3, 1]), (4, [1, 4])):
            with pytest.raises(tf.errors.InvalidArgumentError):
                opened.run(outputs, {x: np.ones([3, steps, 2]), present: np.ones(flags, bool)})


@slow
@needs_tf2
@pytest.mark.eager
def test_eagerly_and_under_xla():
    operands = drawn("lstm", PARTS["lstm"])

    def under_a_tape(run):
        with tf.GradientTape() as tape:
            tape.watch(sources_of(operands))
            outputs = run("lstm", operands)
            loss = weighted_sum(outputs)
        return [*outputs, *tape.gradient(loss, sources_of(operands))]

    expected = under_a_tape(oracle)
    assert_all_close(under_a_tape(ours), expected, 1e-9)
    compiled = tf.function(lambda: under_a_tape(ours), jit_compile=True, autograph=False)
    assert_all_close(compiled(), expected, 1e-9)
