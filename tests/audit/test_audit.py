import inspect

import hypothesis
import pytest
import tensorflow.compat.v1 as tf
from hypothesis import strategies as st

import tfsafeops as tso
from tests.cells import zoo
from tests.cells.zoo import UNITS, contrib, rnn_cell, sequences, unroll
from tests.hazards import assert_iterations_share_an_array, temporaries_in_loops
from tests.support import TF1, control_flow, needs_tf2, run, under_memory_pressure, weight

both_control_flows = pytest.mark.parametrize("version", [1, 2])


def audit():
    return tso.audit(tf.get_default_graph(), any_size=True)


def kinds(findings=None):
    return [finding.kind for finding in (audit() if findings is None else findings)]


def loop(step, shape=(4, 4), **options):
    start = tf.tanh(weight("start", *shape))
    return tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, step(h)), [0, start], **options)[
        1
    ]


def three_terms(h):
    return tf.sin(h) + tf.cos(h) + tf.tanh(h)


def differentiate(outputs, gradients=tso.gradients):
    return gradients(tf.reduce_sum(tf.square(outputs)), tf.trainable_variables())


@pytest.mark.slow
@both_control_flows
def test_keras_recurrent_dropout(version):
    with control_flow(version):
        layer = tf.keras.layers.LSTM(8, recurrent_dropout=0.3, implementation=1)
        outputs = layer(tf.placeholder(tf.float32, [None, None, 4]), training=True)
        differentiate(outputs)
        assert audit() == []
        differentiate(outputs, tf.gradients)
    assert set(kinds()) == {"temporary_variable"}


@pytest.mark.parametrize(
    "shape, pressure, verdict",
    [
        ((4, 4), False, "would not trigger"),
        ((2048, 2048), False, "may trigger"),
        ((4096, 4096), False, "would trigger"),
        ((4, 4), True, "would trigger"),
    ],
)
def test_says_whether_the_size_triggers_it(shape, pressure, verdict):
    result = loop(three_terms, shape)
    if pressure:
        under_memory_pressure([result])
    [finding] = audit()
    assert verdict in finding.message and "session_config" in finding.fix


def test_says_that_a_dynamic_shape_protects_a_sum():
    result = tf.map_fn(three_terms, tf.placeholder(tf.float32, [3, None]))
    [finding] = audit()
    assert "safe for as long as" in finding.message and not temporaries_in_loops(result)


@pytest.mark.parametrize("batch", [2, None])
def test_a_small_gru_is_safe_and_gets_no_finding(batch, graph):
    outputs, _ = unroll(rnn_cell.GRUCell(UNITS), tf.placeholder(tf.float32, [batch, 3, UNITS]))
    differentiate(outputs, tf.gradients)
    assert tso.audit(graph) == [] and kinds() == ["temporary_variable"]
    under_memory_pressure([outputs])
    assert kinds(tso.audit(graph)) == ["temporary_variable"]


def test_a_default_can_tell_grappler_the_size(graph):
    start = tf.placeholder_with_default(tf.ones([4, 4]), [None, 4])
    tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, three_terms(h)), [0, start])
    assert kinds(tso.audit(graph)) == ["temporary_variable"]


def test_a_finding_names_the_op_and_the_line():
    with control_flow(1):
        loop(three_terms)
    [finding] = audit()
    assert finding.op == "while/add_2"
    assert finding.source == f"{__file__}:{inspect.getsourcelines(three_terms)[1] + 1}"
    assert all(part in str(finding) for part in finding)


def test_harmless_sums():
    three_terms(weight("outside", 4, 4))
    for scope, build in enumerate(
        [
            lambda: loop(three_terms, parallel_iterations=1),
            lambda: loop(lambda h: tf.sin(h) + h + tf.cos(h[0]) + 1.0),
        ]
    ):
        with tf.variable_scope(f"case_{scope}"):
            build()
    assert audit() == []
    assert tso.audit(tf.get_default_graph().as_graph_def(), any_size=True) == [] or not TF1


_TREES = st.recursive(
    st.none(),
    lambda trees: st.tuples(st.sampled_from(["add", "add_n", "sub"]), trees, trees),
    max_leaves=5,
)


@hypothesis.settings(max_examples=15, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(_TREES)
def test_agrees_with_grappler(tree):
    leaves = iter([tf.sin, tf.cos, tf.tanh, tf.exp, tf.atan] * 2)
    combine = {"add": tf.add, "sub": tf.subtract, "add_n": lambda *terms: tf.add_n(terms)}

    def build(tree, h):
        if tree is None:
            return next(leaves)(h)
        return combine[tree[0]](build(tree[1], h), build(tree[2], h))

    with tf.Graph().as_default():
        result = loop(lambda h: build(tree, h))
        assert len(audit()) == len(temporaries_in_loops(result))


class TwoProducts(zoo.Sized):
    def call(self, inputs, state):
        new = tf.matmul(state, weight("u", UNITS, UNITS)) + inputs @ weight("w", UNITS, UNITS)
        return tf.tanh(new), tf.tanh(new)


CELLS = zoo.cases(
    {
        "lstm": lambda: rnn_cell.LSTMCell(UNITS, use_peepholes=True),
        "gru_in_wrappers": lambda: rnn_cell.DropoutWrapper(rnn_cell.GRUCell(UNITS), 0.9),
        "masked": lambda: tso.RecurrentDropoutWrapper(rnn_cell.GRUCell(UNITS), 0.5, training=True),
        "keras": lambda: tf.keras.layers.LSTMCell(UNITS),
        "own": TwoProducts,
    },
    {"block": lambda: contrib().LSTMBlockCell(UNITS), "nas": lambda: contrib().NASCell(UNITS)},
)


def zeros(cell):
    return tf.nest.map_structure(lambda size: tf.zeros([2, size]), cell.state_size)


def static(cell):
    return tf.nn.static_rnn(cell, tf.unstack(sequences(), axis=1), zeros(cell))[0]


def ties(findings=None):
    return [each.message for each in findings or audit() if each.kind == "tied_cells"]


@pytest.mark.parametrize("make", CELLS)
def test_tied_layers(make):
    stack = rnn_cell.MultiRNNCell([make()] * 2)
    unroll(stack, initial_state=zeros(stack))
    [message] = ties()
    assert "cell_0" in message and "several layers" in message


@pytest.mark.slow
@pytest.mark.parametrize("make", CELLS)
def test_tied_directions(make):
    cell = make()
    tf.nn.bidirectional_dynamic_rnn(cell, cell, sequences(), [3, 2], dtype=tf.float32)
    [message] = ties()
    assert "both directions" in message


def by_hand(cell):
    x = sequences()
    return unroll(cell, x), unroll(cell, tf.reverse(x, [1]))


@both_control_flows
@pytest.mark.parametrize(
    "build, what",
    [
        (lambda cell: unroll(rnn_cell.MultiRNNCell([cell] * 2)), "layers"),
        (lambda cell: static(rnn_cell.MultiRNNCell([cell] * 2)), "layers"),
        (lambda cell: unroll(cell, unroll(cell)[0]), "layers"),
        (by_hand, "directions"),
        (
            lambda cell: tf.nn.static_bidirectional_rnn(
                cell, cell, tf.unstack(sequences(), axis=1), dtype=tf.float32
            ),
            "directions",
        ),
    ],
)
def test_other_ways_to_tie(build, what, version):
    with control_flow(version):
        build(rnn_cell.BasicRNNCell(UNITS))
    [message] = ties()
    assert what in message


@pytest.mark.slow
@pytest.mark.parametrize("make", CELLS)
def test_reuse_over_time_and_for_evaluation_is_fine(make):
    stack = tso.multi_rnn_cell(make, 2)
    outputs, state = unroll(stack)
    static(stack)
    fed_back = outputs[:, -1]
    for _ in range(2):
        fed_back, state = stack(fed_back, state)
    assert audit() == []


def test_a_second_pass_on_samples_or_adversarial_inputs_is_fine():
    cell, x = rnn_cell.LSTMCell(UNITS), sequences()
    outputs, _ = unroll(cell, x)
    unroll(cell, tf.one_hot(tf.argmax(outputs, 2), UNITS))
    unroll(cell, x + tf.stop_gradient(tso.gradients(outputs, x)[0]))
    assert audit() == []


def test_gradients_do_not_repeat_a_finding():
    differentiate(unroll(rnn_cell.MultiRNNCell([rnn_cell.BasicRNNCell(UNITS)] * 2))[0])
    assert kinds() == ["tied_cells"]


def test_a_tie_on_purpose_is_fine():
    unroll(tso.multi_rnn_cell(rnn_cell.GRUCell(UNITS), 2, share_weights=True))
    assert audit() == []


@pytest.mark.parametrize(
    "mapper", [tf.map_fn, lambda fn, h: tf.scan(lambda _, row: fn(row), h, tf.zeros([5, 3]))]
)
def test_gradient_in_map_fn(mapper):
    w = weight("w", 5, 3)
    h = tf.matmul(tf.ones([4, 5]), w)
    with control_flow(1):
        tso.map_fn(lambda row: tf.gradients(row, w)[0], h)
        tf.map_fn(lambda row: tf.gradients(row**2, row)[0], h)
        tf.gradients(tf.map_fn(lambda row: tf.map_fn(tf.sin, row), h), w)
        assert audit() == []
        failing = mapper(lambda row: tf.gradients(row, w)[0], h)
    assert kinds() == ["gradient_in_map_fn"]
    assert_iterations_share_an_array(failing)


@pytest.mark.skipif(not TF1, reason="TensorFlow 2 has no XLA_CPU device by default")
def test_a_colocated_gradient_without_a_kernel():
    doubled = weight("w", 2, 4) * 2
    with tf.device("/device:XLA_CPU:0"):
        padded = tf.pad(doubled, [[0, 0], [1, 1]], "REFLECT")
    differentiate(padded)
    assert audit() == []
    failing = tf.gradients(padded, doubled, colocate_gradients_with_ops=True)
    [finding] = audit()
    assert (finding.kind, finding.op) == ("no_device_kernel", failing[0].op.name)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Cannot assign a device"):
        run(failing)


def test_ops_without_a_kernel():
    with tf.device("/gpu:0"):
        product = tf.matmul(weight("w", 2, 2), tf.ones([2, 2]))
        tf.as_string(product, name="text")
    tf.raw_ops.TruncateMod(x=tf.ones([2], tf.half), y=tf.ones([2], tf.half), name="half")
    found = {finding.op: finding.kind for finding in audit()}
    assert found == dict.fromkeys(["text", "half"], "no_device_kernel")


@pytest.mark.parametrize("device", ["/cpu:0", None, "/gpu:0"])
def test_a_cudnn_op(device):
    state, x, weights = tf.zeros([1, 2, 3]), tf.ones([4, 2, 3]), tf.zeros([96])
    with tf.device(device):
        outputs = tf.raw_ops.CudnnRNN(input=x, input_h=state, input_c=state, params=weights)[0]
    has_gpu = tf.config.experimental.list_physical_devices("GPU")
    if device != "/cpu:0" and has_gpu:
        assert audit() == []
        return
    [finding] = audit()
    assert finding.kind == "no_device_kernel" and "CudnnRNN" in finding.message
    with pytest.raises(tf.errors.InvalidArgumentError, match="OpKernel|Cannot assign a device"):
        run(outputs)


def test_a_feed_forward_model_is_clean():
    images = tf.placeholder(tf.float32, [None, 8, 8, 1])
    layers = tf.keras.layers
    shared = layers.Dense(6)
    h = layers.BatchNormalization()(layers.Conv2D(2, 3)(images), training=True)
    h = shared(shared(layers.Dense(6)(layers.Flatten()(h))))
    tf.train.AdamOptimizer().minimize(tf.reduce_sum(h))
    tf.summary.scalar("loss", tf.reduce_sum(h))
    tf.train.Saver()
    before = tf.get_default_graph().as_graph_def()
    assert audit() == []
    assert tf.get_default_graph().as_graph_def() == before


@pytest.mark.slow
@both_control_flows
def test_recurrent_models_built_with_tso_are_clean(version):
    with control_flow(version):
        layer = tso.lstm_layer(UNITS, recurrent_dropout=0.3, dropout=0.1, return_sequences=True)
        cell = tso.RecurrentDropoutWrapper(rnn_cell.GRUCell(UNITS), 0.5, training=True)
        stack = tso.multi_rnn_cell(rnn_cell.ResidualWrapper(cell), 1)
        x = layer(sequences(), training=True)
        both, _ = tf.nn.bidirectional_dynamic_rnn(stack, cell, x, dtype=x.dtype)
        differentiate(both)
    assert audit() == []
    assert tso.audit(tf.get_default_graph().as_graph_def(), any_size=True) == []


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "loop"])
def test_per_example_gradients_are_clean(method):
    x = tf.placeholder(tf.float32, [None, 3, UNITS])
    x = tso.lstm_layer(UNITS, recurrent_dropout=0.3, return_sequences=True)(x, training=True)
    outputs, _ = unroll(rnn_cell.GRUCell(UNITS), x)
    losses = tf.reduce_sum(outputs, [1, 2])
    tso.clipped_gradient_sum(losses, tf.trainable_variables(), 1.0, method=method)
    assert audit() == []


@needs_tf2
@pytest.mark.eager
def test_a_concrete_function_and_its_saved_model(tmp_path):
    module = tf.Module()
    module.rnn = tf.keras.layers.RNN([tf.keras.layers.LSTMCell(UNITS)] * 2)

    @tf.function(input_signature=[tf.TensorSpec([2, 3, UNITS])])
    def step(x):
        return tf.map_fn(three_terms, module.rnn(x), parallel_iterations=10)

    module.step = step
    expected = {"temporary_variable", "tied_cells"}
    assert set(kinds(tso.audit(step.get_concrete_function(), any_size=True))) == expected
    tf.saved_model.save(module, str(tmp_path))
    assert set(kinds(tso.audit(tmp_path, any_size=True))) == expected


def test_a_very_deep_graph():
    graph_def = tf.GraphDef()
    graph_def.node.add(name="0", op="Placeholder")
    graph_def.node.add(name="1", op="Enter", input=["0"])
    for at in range(2, 5_000):
        graph_def.node.add(name=str(at), op="AddV2", input=[str(at - 1), "1"])
    [finding] = tso.audit(graph_def, any_size=True)
    assert "4999 terms" in finding.message and "unknown" in finding.message


@pytest.mark.parametrize("value", [None, 3, tf.Graph])
def test_refuses_what_is_no_graph(value):
    with pytest.raises(tso.InvalidArgumentError, match="not a graph"):
        tso.audit(value)
