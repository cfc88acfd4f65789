"""`PrivateTrainer`: a step against the examples' own gradients, and the run around it."""

import math
import warnings

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import tfsafeops as tso
from tests.privacy import oracle
from tests.privacy.oracle import B, W, X, Y, assert_close, assert_gaussian
from tests.support import needs_tf2, session
from tfsafeops._privacy.sampling import Sampler

pytestmark = pytest.mark.filterwarnings("error::tfsafeops.FallbackWarning")
EAGER = pytest.mark.eager
SGD = tf.train.GradientDescentOptimizer


def trainer(loss, data, optimizer=None, **options):
    noise = {} if "epsilon" in options else {"noise_multiplier": 0}
    usual = {"clip_norm": 1.5, "batch_size": 12, "epochs": 1, "delta": 1e-5}
    return tso.PrivateTrainer(loss, optimizer or SGD(1.0), data, **{**usual, **noise, **options})


class Linear:
    """Its loss is the oracle's."""

    def __init__(self):
        self.weights = [tf.Variable(W), tf.Variable(B)]

    def losses(self, x, y):
        return (tf.reduce_sum(x * self.weights[0], 1) + self.weights[1] - y) ** 2 / 2

    def mean(self, x, y):
        return tf.reduce_mean(self.losses(x, y))

    def fed(self, rows=None, features=lambda x: x, reduce=tf.reduce_mean):
        x, y = tf.placeholder(tf.float32, [rows, 3]), tf.placeholder(tf.float32, [rows])
        return reduce(self.losses(features(x), y)), {x: X, y: Y}

    def after(self, made):
        """Return the weights and the reports."""
        if tf.executing_eagerly():
            reports = list(made.run())
            return [each.numpy() for each in self.weights], reports
        with session() as opened:
            reports = list(made.run(opened))
            return opened.run(self.weights), reports


def unknown(x):
    return tf.reshape(tf.numpy_function(np.copy, [x], tf.float32), [-1, 3])


@pytest.mark.parametrize(
    "rows, reduce",
    [(None, tf.reduce_mean), (5, tf.reduce_sum), (5, tf.identity), (1, tf.reduce_mean)],
)
def test_a_step_and_its_report(rows, reduce, graph):
    model = Linear()
    made = trainer(*model.fed(rows, reduce=reduce), examples_at_once=7)
    with session() as opened:
        graph.finalize()
        (report,) = made.run(opened)
        assert_close(opened.run(model.weights), oracle.after_a_step(1.5, 12))
    errors = X @ W + B - Y
    norms = np.abs(errors) * np.sqrt((X**2).sum(1) + 1)
    assert (report.step, report.epoch, report.examples, report.not_finite) == (1, 0, 12, 0)
    assert report.clipped == np.sum(norms > 1.5) and report.epsilon == math.inf
    assert_close([report.loss, report.median_norm], [np.mean(errors**2) / 2, np.median(norms)])


@pytest.mark.parametrize("rows", [None, 5])
def test_what_is_not_proved_runs_alone(rows):
    model = Linear()
    with pytest.warns(tso.FallbackWarning, match="(?s)plain step for every example.*PyFunc"):
        made = trainer(*model.fed(rows, unknown))
    assert_close(model.after(made)[0], oracle.after_a_step(1.5, 12))


@pytest.mark.parametrize("before", [lambda x: x, unknown])
@pytest.mark.slow
def test_a_batch_size_that_is_fixed_inside_the_graph(before):
    model = Linear()
    loss, data = model.fed(None, lambda x: tf.reshape(before(x), [5, 3]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tso.FallbackWarning)
        made = trainer(loss, data, examples_at_once=5)
    assert_close(model.after(made)[0], oracle.after_a_step(1.5, 12))


@pytest.mark.slow
@pytest.mark.parametrize("reduce", [tf.reduce_sum, tf.reduce_mean, tf.identity])
def test_a_fixed_size_to_which_one_example_would_be_broadcast(reduce):
    model = Linear()
    with pytest.warns(tso.FallbackWarning, match="batches of 5 examples only"):
        made = trainer(*model.fed(None, lambda x: unknown(x) + x * 0 + tf.zeros([5, 3]), reduce))
    assert_close(model.after(made)[0], oracle.after_a_step(1.5, 12))


@pytest.mark.slow
def test_a_fed_size_is_found_even_if_the_first_batch_has_it():
    model, size = Linear(), tf.placeholder(tf.int32, [])
    loss, data = model.fed(None, lambda x: tf.concat([x, tf.zeros([size, 1])], 1)[:, :3])
    samplers = {seed: Sampler(12, 1 / 3, seed) for seed in range(999)}
    seed = next(s for s, each in samplers.items() if [len(each.draw(n)) for n in (0, 1)] == [4, 5])
    fitting, other = (trainer(loss, data, batch_size=n, seed=seed) for n in (4, 6))
    with session() as opened:
        with pytest.raises(tf.errors.InvalidArgumentError, match="pass it as examples_at_once"):
            next(other.run(opened, {size: 3}))
        sizes = [each.examples for each in fitting.run(opened, {size: 4})]
    assert len(sizes) == 3 and sizes[:2] == [4, 5]


@pytest.mark.slow
@pytest.mark.parametrize("features", [lambda x: x, lambda x: tf.reshape(unknown(x), [5, 3])])
@pytest.mark.parametrize("scale", [lambda total: total / 10, lambda total: 0.5 / 5 * total])
def test_a_number_that_may_hold_the_fixed_size_is_warned_of(features, scale):
    with pytest.warns(tso.SafetyWarning, match="number 10.*5 times smaller"):
        warnings.simplefilter("ignore", tso.FallbackWarning)
        trainer(*Linear().fed(5, features, lambda losses: scale(tf.reduce_sum(losses))))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["graph", pytest.param("eager", marks=[needs_tf2, EAGER])])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_batch_size_that_the_trainer_chose_stays_out_of_the_loss(mode, is_inside):
    model = Linear()

    def loss(x, y):
        return 3 * tf.reduce_sum(model.losses(x, y)) / (int(x.shape[0]) * int(x.shape[1]))

    with pytest.warns(tso.FallbackWarning, match="one example only"):
        given = tf.function(loss) if is_inside else loss
        made = trainer(given, (X, Y), var_list=model.weights, examples_at_once=5)
    assert_close(model.after(made)[0], oracle.after_a_step(1.5, 12))


@pytest.mark.parametrize("rows", [None, 5])
def test_an_example_that_is_not_finite_counts_as_zero(rows):
    model, spoilt = Linear(), np.where(np.arange(12)[:, None] == 3, np.nan, X)
    loss, data = model.fed(rows, reduce=tf.reduce_sum)
    data[next(iter(data))] = spoilt
    with pytest.warns(tso.SafetyWarning, match="1 of 12 examples"):
        found, (report,) = model.after(trainer(loss, data))
    assert_close(found, oracle.after_a_step(1.5, 12, np.delete(X, 3, 0), np.delete(Y, 3)))
    assert (report.examples, report.not_finite) == (12, 1) and math.isfinite(report.loss)


@pytest.mark.slow
def test_other_bounds_build_nothing_again(graph):
    model, optimizer = Linear(), SGD(1.0)
    loss, data = model.fed()
    trainer(loss, data, optimizer)
    count = len(graph.get_operations())
    made = trainer(loss, data, optimizer, clip_norm=0.3)
    assert len(graph.get_operations()) == count
    assert_close(model.after(made)[0], oracle.after_a_step(0.3, 12))
    made = trainer(loss, data, optimizer, clip_norm=[0.3, 0.1])
    assert_close(model.after(made)[0], oracle.after_a_step([0.3, 0.1], 12))


def test_automatic_clipping():
    model = Linear()
    rows = (X @ W + B - Y)[:, None] * np.c_[X, np.ones(12)]
    step = (rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 0.01)).mean(0)
    found, _ = model.after(trainer(*model.fed(), clip_norm="auto"))
    assert_close(found, [W - step[:3], B - step[3]])


def test_noise_public_values_the_global_step_and_unused_variables():
    ids, rate = tf.placeholder(tf.int32, [None]), tf.placeholder(tf.float32, [])
    table, unused = tf.Variable(tf.zeros([500, 20])), tf.Variable(1.0)
    counter = tf.train.get_or_create_global_step()
    loss = tf.reduce_mean(tf.gather(table, ids))
    options = {"noise_multiplier": 2, "clip_norm": 0.25, "batch_size": 0.5, "epochs": 2}
    made = trainer(loss, {ids: [0]}, SGD(rate), **options)
    with session() as opened:
        seen = [opened.run(table)] + [opened.run(table) for _ in made.run(opened, {rate: 3})]
        assert opened.run([unused, counter]) == [1, 4]
    steps = np.diff(seen, axis=0)[:, 1:].reshape([4, -1])
    for each in steps:
        assert_gaussian(each, 3 * 2 * 0.25 / 0.5)
    assert np.abs(np.triu(np.corrcoef(steps), 1)).max() < 0.07


def test_a_run_resumes_within_its_budget_and_a_spent_one_is_refused(tmp_path):
    model, path, optimizer = Linear(), tmp_path / "ledger.json", SGD(0.1)
    loss, data = model.fed()

    def made(**options):
        plan = {"epsilon": 2, "batch_size": 5, "epochs": 3, "ledger": tso.Ledger(path)}
        return trainer(loss, data, optimizer, **{**plan, **options})

    first = made()
    with session() as opened:
        for report in first.run(opened):
            assert tso.Ledger(path).steps == report.step
            with pytest.raises(tso.InvalidArgumentError, match="Another run"):
                next(made().run(opened))
            if report.step == 3:
                break
        with pytest.raises(tso.InvalidArgumentError, match="ledger is empty"):
            made(initial_epoch=1, ledger=None)
        with pytest.raises(tso.InvalidArgumentError, match="holds only 3 steps"):
            made(initial_epoch=3)
        second = made(initial_epoch=1)  # the third step is lost, and stays spent
        assert (len(first), len(second)) == (7, 5)
        assert second.noise_multiplier > first.noise_multiplier
        reports = list(second.run(opened))
        places = [(each.step, each.epoch, each.ends_epoch) for each in reports]
        assert places == [(3, 1, 0), (4, 1, 1), (5, 2, 0), (6, 2, 0), (7, 2, 1)]
        assert second.ledger.steps == 8 and reports[0].epsilon < 1.98 < reports[-1].epsilon <= 2
        for again in (made, lambda: next(first.run(opened)), lambda: next(second.run(opened))):
            with pytest.raises(tso.InvalidArgumentError, match="spent"):
                again()


@pytest.mark.slow
def test_a_source_in_a_graph_and_a_function_in_a_graph():
    model = Linear()
    loss, data = model.fed()
    source = type("Rows", (), {"__len__": lambda _: 12})
    source.__getitem__ = lambda _, at: {key: values[at] for key, values in data.items()}
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(12)
    for made in trainer(loss, source()), trainer(model.mean, dataset):
        assert_close(model.after(made)[0], oracle.after_a_step(1.5, 12))


def test_what_would_train_another_model_is_refused():
    model = Linear()
    with pytest.raises(tso.ExamplesMixError):
        trainer(*model.fed(features=lambda x: x - tf.reduce_mean(x, 0)))
    centre = tf.Variable(tf.zeros([3]), trainable=False, name="centre")

    def remembering(x):
        with tf.control_dependencies([centre.assign(x[0])]):
            return tf.identity(x)

    with pytest.raises(tso.UnsupportedGraphError, match="is assigned from the batch"):
        trainer(*model.fed(features=remembering))
    loss, data = model.fed()
    with pytest.raises(tso.InvalidArgumentError, match="setting of the optimizer"):
        trainer(loss, data, SGD(1 / loss))


@pytest.mark.parametrize(
    "reduce", [tf.reduce_mean, pytest.param(tf.identity, marks=pytest.mark.slow)]
)
def test_a_time_major_loss_is_refused_and_its_way_out_trains(reduce):
    model, steps = Linear(), np.stack([X, 0 * X])
    x = tf.placeholder(tf.float32, [None, None, 3])

    def loss(steps):
        return reduce(model.losses(tf.scan(tf.add, steps)[-1], 0.0))

    with pytest.raises(tso.InvalidArgumentError, match="time-major"):
        trainer(loss(x), {x: steps}, batch_size=2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tso.FallbackWarning)
        made = trainer(loss(tf.transpose(x, [1, 0, 2])), {x: steps.swapaxes(0, 1)})
    assert_close(model.after(made)[0], oracle.after_a_step(1.5, 12, X, 0 * Y))


@pytest.mark.slow
def test_losses_of_tokens_are_refused_only_if_time_major():
    model, x = Linear(), tf.placeholder(tf.float32, [None, None, 3])

    def made(steps):
        losses = model.losses(tf.reshape(steps, [-1, 3]), 0.0)
        return trainer(losses, {x: X[:, None]})

    with pytest.raises(tso.InvalidArgumentError, match="time-major"):
        made(tf.scan(tf.add, x))
    with pytest.warns(tso.FallbackWarning):
        found, _ = model.after(made(x))
    assert_close(found, oracle.after_a_step(1.5, 12, X, 0 * Y))


@pytest.mark.slow
def test_inputs_without_shapes_in_a_monitored_session():
    model, (x, y) = Linear(), (tf.placeholder(tf.float32) for _ in "xy")
    losses = tf.map_fn(lambda each: model.mean(each[0][None], each[1]), (x, y), tf.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tso.FallbackWarning)
        made = trainer(tf.reduce_mean(losses), {x: X, y: Y})
    with tf.train.MonitoredTrainingSession() as opened:
        list(made.run(opened))
        assert_close(opened.run(model.weights), oracle.after_a_step(1.5, 12))


def test_bad_arguments():
    model = Linear()
    loss, data = model.fed()
    x, y = data
    for arguments, options, text in [
        ((loss, (X, Y)), {}, "dict from placeholders"),
        ((loss, {x: X.T[:, :3], y: Y[:3], "z:0": Y[:3]}), {}, "no dense tensor"),
        ((loss, {x: X[:, :2], y: Y}), {}, r"has the shape \(2,\)"),
        ((loss, {**data, tf.placeholder(tf.float32, []): 1}), {}, "feed_dict"),
        (
            (
                loss + tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(1.0)).get_next(),
                data,
            ),
            {},
            "neither samples",
        ),
        ((loss, {x: X}), {}, "is not in data"),
        ((loss, {**data, tf.sparse_placeholder(tf.int32): Y}), {}, "Feed padded arrays"),
        ((3.0, data), {}, "loss is a float"),
        ((loss, data, "sgd"), {}, "plain optimizer"),
        ((loss, data), {"ledger": "ledger.json"}, "tso.Ledger"),
        ((loss, data), {"initial_epoch": 2}, "epochs is 1"),
        ((loss, data), {"var_list": [tf.Variable(1.0)]}, "no gradient"),
        ((loss, data), {"clip_norm": tf.constant(1.0)}, "clip_norm is a tensor"),
    ]:
        with pytest.raises(tso.InvalidArgumentError, match=text):
            trainer(*arguments, **options)
    with pytest.warns(tso.SafetyWarning, match="delta is 0.1"):
        made = trainer(loss, data, delta=0.1)
    with pytest.raises(tso.InvalidArgumentError, match="run.session."):
        made.run()
    with session() as opened:
        with pytest.raises(tso.InvalidArgumentError, match="feeds from data"):
            made.run(opened, {x: X})
        with pytest.warns(tso.SafetyWarning, match="took no step"):
            made.run(opened)


@pytest.mark.slow
def test_a_seed_repeats_a_run_and_the_graphs_seed_does_not():
    model, optimizer = Linear(), SGD(1.0)
    loss, data = model.fed(features=lambda x: tf.nn.dropout(x, rate=0.5, seed=1))
    found = [model.after(trainer(loss, data, optimizer, seed=s))[0][0] for s in (None, None, 1, 1)]
    assert not np.allclose(*found[:2]) and np.array_equal(*found[2:])


def assert_counts_the_steps():
    model, counter = Linear(), tf.Variable(0.0, trainable=False)

    def loss(x, y):
        with tf.control_dependencies([counter.assign_add(1.0)]):
            return model.mean(x, y)

    options = {"batch_size": 1.5, "examples_at_once": 1, "seed": 3, "var_list": model.weights}
    made = trainer(loss, (X, Y), **options)
    model.weights = [counter]
    (count,), reports = model.after(made)
    assert {0, 2} <= {each.examples for each in reports} and count == 8


def test_a_counter_in_the_loss_does_not_tell_how_often_the_batch_ran_it():
    assert_counts_the_steps()


@needs_tf2
@pytest.mark.eager
class TestEagerly:
    @staticmethod
    def step(model, loss, data=(X, Y), **options):
        optimizer = tensorflow.keras.optimizers.SGD(1.0)
        return model.after(trainer(loss, data, optimizer, var_list=model.weights, **options))

    def test_a_counter(self):
        assert_counts_the_steps()

    def test_a_division_by_the_static_size_a_metric_and_types_that_differ(self):
        model, mean = Linear(), tensorflow.keras.metrics.Mean()
        source = type("Rows", (), {"__len__": lambda _: 12})
        source.__getitem__ = lambda _, at: (X[at], 0.5 if at else 1)

        def loss(x, y):
            mean.update_state(y)
            return tf.reduce_sum(model.losses(x, tf.cast(y, tf.float32))) / float(x.shape[0])

        with pytest.warns(tso.FallbackWarning, match="one example only"):
            found, _ = self.step(model, loss, source())
        assert_close(found, oracle.after_a_step(1.5, 12, X, np.r_[1, [0.5] * 11]))
        assert_close([mean.result()], [6.5 / 12])

    def test_python_control_flow_and_a_static_size_in_the_function(self):
        model = Linear()

        def loss(x, y):
            if model.weights[1] > 9:
                y = -y
            return model.mean(tf.reshape(x, [x.shape[0], -1]), y)

        found, _ = self.step(model, loss, examples_at_once=5)
        assert_close(found, oracle.after_a_step(1.5, 12))

    def test_the_function_for_an_example_alone_is_traced_when_it_is_needed(self):
        model, calls = Linear(), []
        data = np.vstack([X, X[:1] * np.inf]), np.append(Y, Y[0])

        def loss(x, y):
            calls.append(x)
            return model.mean(x, y)

        made = trainer(loss, data, var_list=model.weights, batch_size=13)
        assert len(calls) == 1
        with pytest.warns(tso.SafetyWarning, match="not finite"):
            assert_close(model.after(made)[0], oracle.after_a_step(1.5, 13))
        assert len(calls) == 2

    def test_a_trace_is_kept_until_a_setting_changes(self):
        model, calls = Linear(), []
        model.scale = 1.0

        def loss(x, y):
            calls.append(None)
            return model.scale * model.mean(x, y)

        self.step(model, loss, clip_norm=1e-9)
        self.step(model, loss, clip_norm=2e-9)
        assert len(calls) == 1
        model.scale = 0.0
        assert_close(self.step(model, loss)[0], [W, B])

    @pytest.mark.slow
    def test_a_function_that_xla_compiles_sees_few_batch_sizes(self):
        model, sizes = Linear(), []
        compiled = tf.function(model.losses, jit_compile=True)

        def loss(x, y):
            tf.numpy_function(sizes.append, [tf.size(y)], [])
            return compiled(x, y)

        for count in 11, 9:
            start = [each.numpy() for each in model.weights]
            found, _ = self.step(model, loss, (X[:count], Y[:count]), batch_size=count)
            assert_close(found, oracle.after_a_step(1.5, count, X[:count], Y[:count], *start))
        assert sizes == [8, 3, 8, 1]

    def test_no_example_is_padded_for_another(self):
        model = Linear()
        rows = [np.tile(x, [1 + (at == 4) + 2 * (at % 2), 1]).tolist() for at, x in enumerate(X)]

        def loss(x, y):
            return model.mean(tf.cast(tf.reduce_mean(x, 1), tf.float32), y)

        assert_close(self.step(model, loss, (rows, Y))[0], oracle.after_a_step(1.5, 12))

    def test_a_table_alone_and_a_missing_var_list(self):
        table = tf.Variable(tf.zeros([4, 1]))

        def loss(ids):
            return tf.reduce_sum(tf.gather(table, tf.numpy_function(np.copy, [ids], tf.int64)))

        with pytest.raises(tso.InvalidArgumentError, match="var_list"):
            trainer(loss, np.array([[0, 0], [0, 2]]), batch_size=2)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tso.FallbackWarning)
            made = trainer(loss, np.array([[0, 0], [0, 2]]), batch_size=2, var_list=[table])
        list(made.run())
        assert_close([table.numpy()], [[-1.25, 0, -0.5, 0]])
