"""A private step of real architectures, beside a plain step, its noise and Opacus.

This needs TensorFlow 2, and for GPT-2 and BERT also tf-keras and `transformers`.
"""

import contextlib
import functools
import sys
from typing import Iterator

from benchmarks import names, sizes
from benchmarks.comparison import Entry, compare
from benchmarks.graphs import Setting
from benchmarks.peers.client import Frameworks
from benchmarks.sections import Table, table

_OURS = (names.PLAIN_STEP, names.NOISE, names.PRIVATE_STEP)
_TRACED = {"batch": 8, "steps": 16, "layers": 3}  # the ratio does not depend on the depth


def tables(setting: Setting) -> Iterator[Table]:
    keras = Frameworks(sys.executable, setting.device == "gpu", "architectures")
    workers = dict.fromkeys(_OURS, keras)
    if setting.frameworks:
        workers.update(dict.fromkeys(names.OPACUS_STEPS, setting.frameworks))

    def measured(case: str, size: sizes.Size, rows: dict) -> list:
        entries = [
            Entry(name, functools.partial(each.candidate, name, case, size), peer=each is not keras)
            for name, each in rows.items()
        ]
        return compare(entries, setting.seconds)

    with contextlib.closing(keras):
        for case, size in sizes.ARCHITECTURES[setting.sizes].items():
            if case in setting.models:
                yield table(case, size, measured(case, size, workers))
        if "bert" in setting.models:
            rows = measured("bert", _TRACED, dict.fromkeys([names.PLAIN, names.CLIPPED], keras))
            yield table("bert, building", _TRACED, rows)
