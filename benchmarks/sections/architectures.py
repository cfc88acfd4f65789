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

_TRACED = {"batch": 8, "steps": 16, "layers": 2}  # the ratio hardly depends on the depth


def tables(setting: Setting) -> Iterator[Table]:
    # Two processes, so that neither first step gains from what the other has loaded or converted.
    plain, private = (
        Frameworks(sys.executable, setting.device == "gpu", "architectures") for _ in "ab"
    )
    workers = {names.PLAIN_STEP: plain, names.NOISE: plain, names.PRIVATE_STEP: private}
    if setting.frameworks:
        workers.update(dict.fromkeys(names.OPACUS_STEPS, setting.frameworks))

    def measured(case: str, size: sizes.Size, rows: dict) -> list:
        entries = [
            Entry(
                name,
                functools.partial(each.candidate, name, case, size),
                peer=each is setting.frameworks,
            )
            for name, each in rows.items()
        ]
        return compare(entries, setting.seconds)

    with contextlib.closing(plain), contextlib.closing(private):
        for case, size in sizes.ARCHITECTURES[setting.sizes].items():
            if case in setting.models:
                yield table(case, size, measured(case, size, workers))
        if "bert" in setting.models:
            rows = measured("bert", _TRACED, dict.fromkeys([names.PLAIN, names.CLIPPED], plain))
            yield table("bert, building", _TRACED, rows)
