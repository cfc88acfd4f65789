"""The cost at ten times the batch, and at ten times the length."""

import functools
from typing import Iterator

import tfsafeops as tso
from benchmarks import names, problems, sizes
from benchmarks.comparison import Entry, compare
from benchmarks.graphs import GraphCandidate, Setting
from benchmarks.sections import Table, lstm, per_example, table


def _entry(case: str, name: str, size: sizes.Size, device: str) -> Entry:
    if case == names.LAYER:
        layer = lstm.with_dropout(functools.partial(tso.LSTM, compiled=True), 2, lstm.RATE)
        problem = problems.lstm_layer(inputs=size["units"], **size)
        both_ways = functools.partial(lstm.forward_and_backward, layer, problem)
        return Entry(name, functools.partial(GraphCandidate, both_ways, device), peer=False)
    problem = problems.lstm(**size)
    build = per_example.candidate(per_example.OURS[case], "lstm", problem, device)
    return Entry(name, build, peer=False)


def tables(setting: Setting) -> Iterator[Table]:
    base = sizes.GROWTH[setting.sizes]
    grown = {
        names.BASE: base,
        names.MORE_EXAMPLES: {**base, "batch": 10 * base["batch"]},
        names.MORE_STEPS: {**base, "steps": 10 * base["steps"]},
    }
    for case in (names.PER_EXAMPLE, names.CLIPPED, names.LAYER):
        entries = [_entry(case, name, size, setting.device) for name, size in grown.items()]
        yield table(case, base, compare(entries, setting.seconds / 2))
