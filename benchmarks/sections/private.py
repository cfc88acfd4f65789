"""An epoch of private training, beside Keras' own `fit` and Opacus, and its memory.

Also a batch whose examples each run alone, beside as many plain steps.
"""

import contextlib
import functools
import sys
import time
import warnings
from typing import Any, Callable, Dict, Iterator

import tensorflow.compat.v1 as tf

import tfsafeops as tso
from benchmarks import names, problems, sizes
from benchmarks.comparison import Candidate, Entry, Failure, compare
from benchmarks.graphs import DEVICES, Setting, config_for
from benchmarks.models import Model, Stage
from benchmarks.peers.client import Frameworks
from benchmarks.sections import Table, table

_ROWS = {
    "cnn": [names.FIT, names.PRIVATE_FIT, names.LARGE_BATCH, names.LARGE_BATCH_IN_PARTS],
    "lstm": [names.FIT, names.PRIVATE_FIT, names.PRIVATE_FIT_LAYER],
}
_ALONE = ("mlp", "cnn", "lstm")
_MORE_TIME = 5  # than other candidates get, since a run here is a whole epoch


def _plain_steps(loss: tf.Tensor, optimizer: Any, data: Dict[Any, Any]) -> Callable[[Any], Any]:
    step, count = optimizer.minimize(loss), len(next(iter(data.values())))
    return lambda session: [
        session.run(step, {fed: array[at : at + 1] for fed, array in data.items()})
        for at in range(count)
    ]


def _each_alone(loss: tf.Tensor, optimizer: Any, data: Dict[Any, Any]) -> Callable[[Any], Any]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tso.FallbackWarning)
        trainer = tso.PrivateTrainer(
            loss,
            optimizer,
            data,
            clip_norm=problems.CLIP_NORM,
            batch_size=len(next(iter(data.values()))),
            epochs=1,
            noise_multiplier=problems.NOISE_MULTIPLIER,
            delta=1e-5,
        )
    if not any(each.category is tso.FallbackWarning for each in caught):
        raise Failure("takes one pass")
    return lambda session: list(trainer.run(session))


class _OneBatch(Candidate):
    """Trains on a batch in a session. A gradient of the model's own keeps it from one pass."""

    def __init__(self, train: Callable[..., Any], case: str, size: sizes.Size, device: str) -> None:
        problem, stage = problems.PROBLEMS[case](**size), Stage()
        with tf.Graph().as_default() as graph, tf.device(DEVICES[device]):
            model = Model(case, problem, stage)
            data = {tf.placeholder(a.dtype, [None, *a.shape[1:]]): a for a in problem[1:]}
            unproved = tf.custom_gradient(lambda x: (x, lambda gradient: gradient))
            loss = tf.reduce_mean(unproved(model.losses(*data)))
            tf.get_collection_ref(tf.GraphKeys.TRAINABLE_VARIABLES)[:] = model.weights
            optimizer = tf.train.GradientDescentOptimizer(problems.LEARNING_RATE)
            self._train = train(loss, optimizer, data)
        self._session = tf.Session(graph=graph, config=config_for(device))
        stage.load(self._session)

    def run(self) -> float:
        start = time.perf_counter()
        self._train(self._session)
        return time.perf_counter() - start

    def close(self) -> None:
        self._session.close()


def tables(setting: Setting) -> Iterator[Table]:
    yield from _epochs(setting)
    yield from _batches_of_examples_alone(setting)


def _batches_of_examples_alone(setting: Setting) -> Iterator[Table]:
    ways = {names.PLAIN_STEPS: _plain_steps, names.EACH_ALONE: _each_alone}
    for case in (case for case in _ALONE if case in setting.models):
        size = sizes.MODELS[setting.sizes][case]
        entries = [
            Entry(name, functools.partial(_OneBatch, way, case, size, setting.device), peer=False)
            for name, way in ways.items()
        ]
        yield table(f"{case}_alone", size, compare(entries, setting.seconds))


def _epochs(setting: Setting) -> Iterator[Table]:
    keras = Frameworks(sys.executable, setting.device == "gpu", "keras")
    with contextlib.closing(keras):
        for case in [case for case in _ROWS if case in setting.models] or ["cnn"]:
            size = sizes.MODELS[setting.sizes][case]
            workers = dict.fromkeys(_ROWS[case], keras)
            if setting.frameworks:
                workers[names.OPACUS_EPOCH] = setting.frameworks
            entries = [
                Entry(
                    name,
                    functools.partial(each.candidate, name, case, size),
                    peer=each is not keras,
                )
                for name, each in workers.items()
            ]
            yield table(case, size, compare(entries, setting.seconds * _MORE_TIME))
