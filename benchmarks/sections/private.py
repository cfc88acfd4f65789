"""An epoch of private training, beside Keras' own `fit` and Opacus, and its memory."""

import contextlib
import functools
import sys
from typing import Iterator

from benchmarks import names, sizes
from benchmarks.comparison import Entry, compare
from benchmarks.graphs import Setting
from benchmarks.peers.client import Frameworks
from benchmarks.sections import Table, table

_ROWS = {
    "cnn": [names.FIT, names.PRIVATE_FIT, names.LARGE_BATCH, names.LARGE_BATCH_IN_PARTS],
    "lstm": [names.FIT, names.PRIVATE_FIT, names.PRIVATE_FIT_LAYER],
}
_MORE_TIME = 5  # than other candidates get, since a run here is a whole epoch


def tables(setting: Setting) -> Iterator[Table]:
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
