"""The results as Markdown tables, padded so that they read in a terminal too."""

from typing import Any, Dict, List, Optional, Sequence

import numpy as np

from benchmarks import sizes
from benchmarks.comparison import Row
from benchmarks.targets import TARGETS, Results, Target, ratios, verdict

SECTIONS = {
    "per-example": "Per-example work",
    "lstm": "The LSTM and GRU layers",
    "growth": "Growth",
    "drop-in": "Ordinary use",
    "building": "Building the graph",
}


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


def _bound(target: Target, bound: Optional[float]) -> str:
    return "" if bound is None else f"{'>=' if target.at_least else '<='} {bound:g}"


def targets_table(results: Results) -> str:
    sections = {table["section"] for table in results["tables"]}
    rows = []
    for target in (target for target in TARGETS if target.section in sections):
        measured = ratios(target, results)
        figures = ", ".join(
            f"{case} {'failed' if np.isnan(ratio) else format(ratio, '.2f')}"
            for case, ratio in measured.items()
        )
        bounds = _bound(target, target.limit), _bound(target, target.aim)
        rows.append([target.label, *bounds, verdict(target, measured), figures])
    return _markdown(["Ratio", "Target", "Aim", "Result", "Measured"], rows) if rows else ""
