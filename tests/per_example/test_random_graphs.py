import collections

import pytest

from tests.per_example.random_graphs import check_graph
from tests.support import TF1


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 21), marks=pytest.mark.slow)])
def test_seeded_random_graphs(seeds):
    checked = collections.Counter()
    for seed in seeds:
        # Many ops do not compile, so it goes on trying until one graph has.
        checked.update(check_graph(seed, not TF1 and (seed % 3 == 0 or not checked["XLA"])))
    assert checked["rows"] >= len(seeds) * 2 / 3
    assert checked["the bound"] > 0
    assert TF1 or checked["XLA"] > 0
