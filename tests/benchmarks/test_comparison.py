import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from benchmarks.comparison import Candidate, Entry, compare
from benchmarks.graphs import GraphCandidate


class Scripted(Candidate):
    def __init__(self, name, log, seconds=0.1, value=1.0, lasts=np.inf):
        self.name, self.log, self.seconds, self.value, self.lasts = name, log, seconds, value, lasts

    def first_run(self):
        return {"seconds": self.seconds, "values": [np.array([self.value])]}

    def run(self):
        if self.log.count(self.name) >= self.lasts:
            raise RuntimeError("worn out\nand more")
        self.log.append(self.name)
        return self.seconds


def entry(name, log, peer=True, **script):
    return Entry(name, lambda: Scripted(name, log, **script), [np.array([1.0])], peer=peer)


def test_candidates_take_turns_and_share_the_time():
    log = []
    quick, slow = compare([entry("q", log, seconds=0.125), entry("s", log, seconds=0.25)], 1)
    assert (quick["seconds"], slow["seconds"]) == ([0.125] * 8, [0.25] * 4)
    assert log[:2] == ["q", "s"], "they warm up"
    assert log[2:8].count("s") == log[8:].count("s") == 2


def test_only_a_very_slow_peer_is_timed_by_its_first_run():
    log = []
    peer, ours = compare([entry("p", log, seconds=9), entry("o", log, False, seconds=9)], 1)
    assert (peer["seconds"], ours["seconds"], log) == ([9], [9] * 3, ["o"] * 3)


@pytest.mark.parametrize("value", [1.01, np.nan])
def test_a_candidate_that_disagrees_is_not_timed(value):
    log = []
    (row,) = compare([entry("wrong", log, value=value)], 1)
    assert "disagrees" in row["failure"] and "seconds" not in row and not log


def test_a_candidate_that_raises_is_shown_so_and_the_others_go_on():
    log = []
    entries = [Entry("at once", lambda: 1 / 0), entry("later", log, lasts=2), entry("sound", log)]
    at_once, later, sound = compare(entries, 1)
    assert at_once["failure"].startswith("raises ZeroDivisionError")
    assert later["failure"] == "raises RuntimeError: worn out" and "seconds" not in later
    assert len(sound["seconds"]) == 10


def test_peak_memory_counts_what_is_held_at_one_time():
    def chain(stage):
        x = stage.hold(np.eye(512, dtype=np.float32))
        for _ in range(8):
            x = tf.matmul(x, x)
        return [x]

    first = GraphCandidate(chain, "cpu").first_run()
    assert 2 * 2**20 <= first["peak_bytes"] < 6 * 2**20
