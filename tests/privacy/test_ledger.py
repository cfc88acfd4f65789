"""The ledger, and its file."""

import json
import math
import pickle
import shutil
from pathlib import Path

import pytest

import tfsafeops as tso
from tfsafeops._privacy.accounting import least_noise

GOLDEN = Path(__file__).parent / "golden" / "ledger.json"


def spend(ledger, steps, noise=2.0, rate=0.25):
    with ledger.exclusive():
        for _ in range(steps):
            ledger.record(noise, rate)
    return ledger


def test_steps_of_different_noise_add_up_as_gaussians_do():
    ledger = spend(spend(tso.Ledger(), 3, 2.0, 1), 8, 4.0, 1)
    alike = {"noise_multiplier": math.sqrt(1 / (3 / 4 + 8 / 16)), "sampling_rate": 1, "steps": 1}
    assert ledger.steps == 11
    assert ledger.epsilon(1e-6) == pytest.approx(tso.compute_epsilon(**alike, delta=1e-6), 1e-3)
    assert (tso.Ledger().steps, tso.Ledger().epsilon(1e-5)) == (0, 0)


def test_the_file_has_each_step_at_once_and_copies_follow_it(tmp_path):
    path = tmp_path / "run[1]" / "ledger.json"
    ledger, reader = tso.Ledger(path), tso.Ledger(str(path))
    assert not path.parent.exists()
    with ledger.exclusive():
        ledger.record(2.0, 0.25)
        assert reader.steps == 1
    assert spend(reader, 2).steps == ledger.steps == pickle.loads(pickle.dumps(ledger)).steps == 3
    assert pickle.loads(pickle.dumps(spend(tso.Ledger(), 2))).steps == 2


def test_two_runs_cannot_write_at_once(tmp_path):
    for first, second in [[tso.Ledger(tmp_path / "l.json") for _ in "ab"], [tso.Ledger()] * 2]:
        with first.exclusive(), pytest.raises(tso.InvalidArgumentError, match="Another run"):
            spend(second, 1)
        assert spend(second, 1).steps == 1


def test_a_budget_that_is_spent_is_refused():
    ledger = spend(tso.Ledger(), 8, least_noise(3, 1e-5, 0.25, 8))
    with pytest.raises(tso.InvalidArgumentError, match="leaves nothing"):
        least_noise(3, 1e-5, 0.25, 8, ledger.history)
    assert 3.98 < spend(ledger, 8, least_noise(4, 1e-5, 0.25, 8, ledger.history)).epsilon(1e-5) <= 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_golden_file_opens_however_an_editor_saved_it(tmp_path, encoding):
    text = json.dumps(json.loads(GOLDEN.read_text()), indent=4, sort_keys=True)
    (tmp_path / "l.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert tso.Ledger(tmp_path / "l.json").history == ((1.1, 0.01, 100), (2.0, 0.25, 3))


def test_the_format_is_the_golden_files(tmp_path):
    spend(spend(tso.Ledger(tmp_path / "l.json"), 100, 1.1, 0.01), 3)
    assert (tmp_path / "l.json").read_text() == GOLDEN.read_text()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-20],
        lambda text: "[1]",
        lambda text: '{"learning_rate": 0.1}',
        lambda text: text.replace("100", "10", 1),
        lambda text: text.replace('"version": 1', '"version": 2'),
    ],
)
def test_a_damaged_file_is_an_error_and_stays(tmp_path, damage):
    path = Path(shutil.copy(GOLDEN, tmp_path))
    earlier, text = tso.Ledger(path), damage(GOLDEN.read_text())
    path.write_text(text)
    for use in (lambda: tso.Ledger(path), lambda: spend(earlier, 1)):
        with pytest.raises(tso.InvalidArgumentError, match="cannot be read as a ledger"):
            use()
    assert path.read_text() == text


def test_an_older_copy_or_a_lost_file_forgets_nothing(tmp_path):
    path = Path(shutil.copy(GOLDEN, tmp_path))
    ledger = spend(tso.Ledger(path), 1)
    path.unlink()
    assert spend(ledger, 1).steps == tso.Ledger(path).steps == 105
    shutil.copy(GOLDEN, tmp_path)
    with pytest.raises(tso.InvalidArgumentError, match="older copy"):
        ledger.epsilon(1e-5)
