"""The kinds of training data, without a model."""

import threading

import numpy as np
import pytest
import tensorflow
from hypothesis import given, settings
from hypothesis import strategies as st

import tfsafeops as tso
from tests.privacy.oracle import as_keras_runs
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
