"""Checks candidates against a reference, then times them in turns."""

import contextlib
import textwrap
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

import numpy as np

TOLERANCE = 2e-3
_FEWEST_RUNS = 3
_MOST_RUNS = 60

Row = Dict[str, Any]


class Candidate:
    """One way to do the work, built and ready to run."""

    def first_run(self) -> Row:
        """Run once. Gives "seconds", the "values" to check, and any other figures."""
        return {"seconds": self.run()}

    def run(self) -> float:
        """Run once, wait for the device, and return the seconds taken."""
        raise NotImplementedError

    def close(self) -> None:
        pass


class Entry(NamedTuple):
    name: str
    build: Callable[[], Candidate]
    expected: Optional[Sequence[np.ndarray]] = None
    share: float = 1.0  # of the time that a candidate gets
    peer: bool = True  # a peer may fail; anything else that fails makes the suite fail


def compare(entries: Sequence[Entry], seconds: float) -> List[Row]:
    """Give each entry a row: its figures over about `seconds` of runs, or why it has none."""
    rows: List[Row] = [{"name": entry.name, "peer": entry.peer} for entry in entries]
    with contextlib.ExitStack() as built:
        timed = []
        for entry, row in zip(entries, rows):
            with _failure_recorded(row):
                candidate = entry.build()
                built.callback(candidate.close)
                runs = _try_out(candidate, entry, row, seconds)
                timed.append((candidate, row, runs))

        rounds = max((runs for _, _, runs in timed), default=0)
        for done in range(rounds):
            # Reversed every other round, so that none always inherits the same one's caches.
            for candidate, row, runs in timed[:: -1 if done % 2 else 1]:
                is_due = (done + 1) * runs // rounds > done * runs // rounds
                if is_due and "failure" not in row:
                    with _failure_recorded(row):
                        row["seconds"].append(candidate.run())
    return rows


def _try_out(candidate: Candidate, entry: Entry, row: Row, seconds: float) -> int:
    """Check and warm up the candidate, and return how many timed runs it is due."""
    first = candidate.first_run()
    if entry.expected is not None:
        error = largest_error(first["values"], entry.expected)
        if not error <= TOLERANCE:
            row["failure"] = f"disagrees with the reference by {error:.1e}"
            return 0
    first.pop("values", None)
    row.update(first, seconds=[])
    if not seconds:
        return 0
    if first["seconds"] > 2 * seconds and entry.peer:
        row["seconds"].append(first["seconds"])
        return 0
    # A first run is cold, and may be traced.
    usual = candidate.run() if first["seconds"] < seconds else first["seconds"]
    return int(np.clip(round(seconds * entry.share / usual), _FEWEST_RUNS, _MOST_RUNS))


def largest_error(values: Sequence[Any], expected: Sequence[np.ndarray]) -> float:
    if [np.size(each) for each in values] != [np.size(each) for each in expected]:
        return np.inf
    errors = [
        np.linalg.norm(np.ravel(value) - np.ravel(wanted)) / (np.linalg.norm(wanted) or 1)
        for value, wanted in zip(values, expected)
    ]
    return float(np.max(errors))


class Failure(Exception):
    """A candidate cannot be timed, for the reason given in full."""


@contextlib.contextmanager
def _failure_recorded(row: Row) -> Any:
    try:
        yield
    except Exception as error:  # peers raise almost anything
        row.pop("seconds", None)
        row["failure"] = str(error) if isinstance(error, Failure) else describe(error)


def describe(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    # AutoGraph puts a traceback before the message.
    line = lines[-1].strip() if lines[0] == "in user code:" else lines[0]
    return f"raises {type(error).__name__}: {textwrap.shorten(line, 160, placeholder='...')}"
