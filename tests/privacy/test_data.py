"""The kinds of training data, without a model."""

import threading

import numpy as np
import pytest
import tensorflow
from hypothesis import given, settings
from hypothesis import strategies as st

import tfsafeops as tso
from tests.privacy.oracle import as_keras_runs
from tests.support import needs_tf2
from tfsafeops._privacy import datasets
from tfsafeops._privacy.data import read_ahead, training_data
from tfsafeops._privacy.examples import as_tuple

pytestmark = as_keras_runs
Dataset = tensorflow.data.Dataset


def data_of(given):
    return training_data(given, "data", as_tuple)


class Source:
    def __init__(self, examples):
        self.examples = examples

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, at):
        return self.examples[at]


@settings(max_examples=40)
@given(st.lists(st.integers(0, 20), min_size=1, max_size=40), st.integers(1, 5), st.booleans())
def test_each_example_comes_once_and_whole_in_parts_of_bounded_size(lengths, at_once, is_source):
    rows, names = [[at] * n for at, n in enumerate(lengths)], list(map(str, range(len(lengths))))
    pairs = [(row, {"name": name}) for row, name in zip(rows, names)]
    data = data_of(Source(pairs) if is_source else (rows, {"name": names}))
    parts = [part for some in data.parts(np.arange(len(rows)), at_once) for part in some]
    assert max(len(x) for x, _ in parts) <= at_once
    found = [(int(name), row.tolist()) for x, y in parts for row, name in zip(x, y["name"])]
    assert sorted(found) == list(enumerate(rows))


def test_the_next_item_is_read_while_this_one_is_used_and_errors_arrive():
    is_read = threading.Event()

    def items():
        yield 1
        is_read.set()
        raise OSError("no such image")

    ahead = read_ahead(items())
    assert next(ahead) == 1 and is_read.wait(60)
    with pytest.raises(OSError, match="no such image"):
        next(ahead)


def test_a_data_set_is_read_again_for_each_epoch():
    epochs = []

    def rows():
        epochs.append(len(epochs))
        yield from (([epochs[-1]] * n, "word") for n in (1, 2, 1))

    data = data_of(Dataset.from_generator(rows, ("int32", "string"), ([None], [])))
    for epoch in range(2):
        data.begin_epoch()
        x, word = data.example(1)
        assert x.tolist() == [[epoch] * 2] and word.tolist() == [b"word"] and len(data) == 3


def seeded_stage(name):
    """Each gives an example other values if one more comes before it."""
    numbers, stateless = Dataset.range(8), tensorflow.random.stateless_uniform
    if name == "its position":
        return numbers.map(lambda n: stateless([], tensorflow.stack([n, n])))
    if name == "a generator":
        generator = tensorflow.random.Generator.from_seed(1)
        return numbers.map(lambda _: generator.normal([]))
    if name == "an inner data set":
        return numbers.flat_map(lambda _: seeded_stage("its position"))
    layer = tensorflow.keras.layers.RandomFlip(seed=1)
    return numbers.map(lambda _: layer(np.eye(2, dtype="float32")[..., None], training=True))


@pytest.mark.parametrize(
    "name",
    [
        "its position",
        "an inner data set",
        *(pytest.param(each, marks=needs_tf2) for each in ["a generator", "a Keras layer"]),
    ],
)
def test_stateless_draws_that_follow_the_position_are_refused(name):
    with pytest.raises(tso.InvalidArgumentError, match="known seed"):
        data_of(seeded_stage(name))


def test_stateless_draws_from_a_constant_or_an_unseeded_op_are_taken():
    random, numbers = tensorflow.random, Dataset.range(8)
    tensorflow.compat.v1.set_random_seed(None)
    for seed, kinds in (lambda: [1, 2], 1), (lambda: random.uniform([2], 0, 2**30, "int32"), 8):
        data = data_of(numbers.map(lambda _, seed=seed: random.stateless_normal([], seed())))
        assert len({data.example(at)[0].item() for at in range(8)}) == kinds


def test_stages_inside_a_stage():
    def interleaved(inner):
        return Dataset.range(2).interleave(lambda _: inner(Dataset.range(6)), 2)

    unbatch = tensorflow.data.experimental.unbatch()
    assert len(data_of(interleaved(lambda rows: rows.batch(2)).apply(unbatch))) == 12
    sequences = Dataset.range(6).window(3).flat_map(lambda window: window.batch(3))
    assert data_of(sequences).example(1)[0].tolist() == [[3, 4, 5]]
    for inner, text in (lambda rows: rows.batch(2), "batch"), (lambda r: r.repeat(2), "repeat"):
        with pytest.raises(tso.InvalidArgumentError, match=f"Leave out {text}"):
            data_of(interleaved(inner))


def test_in_an_example_a_tuple_is_several_inputs_and_a_list_is_one():
    (user, item), vector = data_of(Source([((1, 2), [3, 4])])).example(0)
    assert [each.tolist() for each in (user, item, vector)] == [[1], [2], [[3, 4]]]


def test_data_that_cannot_be_sampled(monkeypatch):
    numbers = Dataset.range(1000)
    assert len(data_of(numbers.batch(4).apply(tensorflow.data.experimental.unbatch()))) == 1000
    monkeypatch.setattr(datasets, "MOST_BYTES", 5000)
    monkeypatch.setattr(datasets, "MOST_SECONDS", -1)
    endless = Dataset.from_generator(lambda: iter(int, 1), "int32", [])
    assert len(data_of(endless.take(5))) == 5
    batches = type("Batches", (Source, tensorflow.keras.utils.Sequence), {})
    for data, text in [
        (numbers.repeat().map(lambda n: n + 1), "Leave out repeat"),
        (numbers.repeat(2), "Leave out repeat"),
        (numbers.batch(4).prefetch(1), "Leave out batch"),
        (numbers, "np.memmap"),
        (numbers.map(lambda n: tensorflow.random.normal([], seed=1)).take(5), "known seed"),
        (endless, r"take\(n\)"),
        (numbers.take(0), "0 examples"),
        (batches([np.ones([4, 2])]), "items are batches"),
        (Source([]), "no examples"),
        (Source([(1, 2), (1,)]), "same form"),
        (Source([object()]), "no array of numbers"),
        (np.array([1, "a", None], object), "neither all numbers"),
    ]:
        with pytest.raises(tso.InvalidArgumentError, match=text):
            data_of(data).samples()
