"""The results as Markdown tables, padded so that they read in a terminal too."""

from typing import Any, Dict, List, Optional, Sequence

import numpy as np

from benchmarks import sizes
from benchmarks.comparison import Row
from benchmarks.targets import HEADLINES, MEAN, TARGETS, Results, Target, ratios

SECTIONS = {
    "per-example": "Per-example work",
    "architectures": "A private step of real architectures",
    "research": "Sparse, sampled and structured models",
    "lstm": "The LSTM and GRU layers",
    "keras": "Keras' own loops",
    "eager": "Eager calls",
    "private": "An epoch of private training",
    "drop-in": "Ordinary use",
    "recomputation": "Recomputation and second derivatives",
    "building": "Building the graph",
}
USUAL_SECTIONS = [name for name in SECTIONS if name != "architectures"]  # that one takes minutes


def heading(results: Results) -> str:
    about = dict(results["machine"])
    hardware = about.pop("hardware")
    return f"{hardware}. {', '.join(f'{name} {version}' for name, version in about.items())}."


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    columns = [index for index in range(len(header)) if any(row[index] for row in rows)]
    lines = [[line[index] for index in columns] for line in (header, *rows)]
    widths = [min(max(map(len, column)), 44) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _number(value: Optional[float], scale: float = 1) -> str:
    if value is None:
        return ""
    return f"{value * scale:,.{0 if value * scale >= 100 else 1}f}"


def _cells(row: Row, steps: Optional[int]) -> List[str]:
    low, median, high = np.percentile(row["seconds"], [25, 50, 75])
    return [
        row["name"],
        _number(median, 1e3),
        f"{(high - low) / median:.0%}" if len(row["seconds"]) > 1 else "",
        str(len(row["seconds"])),
        _number(row.get("peak_bytes"), 2**-20),
        _number(row.get("build_seconds")),
        _number(row["kernels"] / steps) if steps and "kernels" in row else "",
    ]


def case_table(table: Dict[str, Any]) -> str:
    steps = table["size"]["steps"] if table["section"] == "lstm" else None
    header = ["", "Median, ms", "Spread", "Runs", "Peak, MiB", "Build, s", "Ops a step"]
    timed = [_cells(row, steps) for row in table["rows"] if "failure" not in row]
    failures = [
        f"- {row['name']} {row['failure'].replace('`', '').replace('<', '&lt;')}"
        for row in table["rows"]
        if "failure" in row
    ]
    parts = [f"**{table['case']}** ({sizes.describe(table['size'])})"]
    parts += [_markdown(header, timed)] if timed else []
    return "\n\n".join(parts + (["\n".join(failures)] if failures else []))


def _ratio(target: Target, case: str, ratio: Optional[float]) -> str:
    if ratio is None:
        return ""
    text = "failed" if np.isnan(ratio) else f"{ratio:.2f}"
    return f"**{text}**" if target.is_missed(case, ratio) else text


def targets_table(section: str, runs: Sequence[Results]) -> str:
    """A column for each case, and a row for each target and run. What misses is in bold."""
    measured = [
        (target, run["machine"]["TensorFlow"], ratios(target, run))
        for target in TARGETS
        for run in runs
        if target.section == section and ratios(target, run)
    ]
    cases = list(dict.fromkeys(case for *_, found in measured for case in found))
    rows, previous = [], None
    for target, version, found in measured:
        bound = f"{'>=' if target.at_least else '<='} {target.limit:g}"
        heads = ["", ""] if target is previous else [target.label, bound]
        rows.append([*heads, version, *(_ratio(target, case, found.get(case)) for case in cases)])
        previous = target
    return _markdown(["Ratio", "Target", "TensorFlow", *cases], rows) if rows else ""


def summary(runs: Sequence[Results]) -> str:
    """For each headline that was measured, the range of its ratio over all cases and runs."""
    rows = []
    for call, baseline, targets in HEADLINES:
        found = [ratios(target, run) for target in targets for run in runs]
        values = [ratio for each in found for case, ratio in each.items() if case != MEAN]
        if values:
            ends = dict.fromkeys(f"{end:.2f}" for end in (np.min(values), np.max(values)))
            takes = f"{' to '.join(ends)} times {baseline}"
            rows.append([call, "failed" if np.isnan(values).any() else takes])
    return _markdown(["Call", "Takes"], rows) if rows else ""
