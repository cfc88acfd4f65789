"""How long Python takes to add the backward pass to a finished graph."""

import functools
from typing import Any, Iterator

import tensorflow.compat.v1 as tf

import tfsafeops as tso
from benchmarks import names, problems, sizes
from benchmarks.comparison import Entry, compare
from benchmarks.graphs import BuildCandidate, Setting
from benchmarks.models import Model, Stage
from benchmarks.sections import Table, table


def _forward(case: str, size: sizes.Size, stage: Stage) -> Any:
    model = Model(case, problems.PROBLEMS[case](**size), stage)
    return model.losses(), model.weights


def tables(setting: Setting) -> Iterator[Table]:
    shallow = {case: sizes.MODELS["tiny"][case] for case in ("lstm", "cnn")}
    for case, size in {**shallow, **sizes.DEEP[setting.sizes]}.items():
        backwards = {names.PLAIN: tf.gradients}
        if case in ("deep_mlp", "transformer"):
            backwards[names.CLIPPED] = functools.partial(tso.clipped_gradient_sum, clip_norm=1.0)
        if case not in ("deep_mlp", "unrolled_lstm"):
            backwards[names.GRADIENTS] = tso.gradients
        if case in ("transformer", "unrolled_lstm"):
            one_pass = functools.partial(tso.per_example_gradients, method="one_pass")
            backwards[names.PER_EXAMPLE] = one_pass
        forward = functools.partial(_forward, case, size)
        entries = [
            Entry(name, functools.partial(BuildCandidate, forward, backward), peer=False)
            for name, backward in backwards.items()
        ]
        yield table(case, size, compare(entries, setting.seconds / 2))
