"""Writes the results in docs/performance.md and the README from the benchmarks' JSON files.

Files of one TensorFlow and device are merged, and a later table replaces an earlier one. The
chart shows the first such group.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, Dict, Iterator, List, Sequence, Tuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.targets import Results

BEGIN, END = "<!-- begin results -->", "<!-- end results -->"
_ROOT = Path(__file__).parents[1]
_CHARTED = ("per-example", "lstm")


def merge(files: Sequence[Results]) -> List[Results]:
    groups: Dict[Tuple[str, ...], Results] = {}
    for results in files:
        key = results["machine"]["TensorFlow"], results["device"], results["sizes"]
        earlier = groups.get(key, {"tables": [], "machine": {}})
        both = earlier["tables"] + results["tables"]
        latest = {(table["section"], table["case"]): table for table in both}
        about = {**earlier["machine"], **results["machine"]}
        groups[key] = {**results, "machine": about, "tables": list(latest.values())}
    return list(groups.values())


def _draw(axes: Any, table: Dict[str, Any]) -> None:
    times = [np.median(row["seconds"]) * 1e3 if "seconds" in row else 0 for row in table["rows"]]
    labels = [row["name"] for row in table["rows"]]
    colours = ["#d9600f" if label.startswith("tso.") else "#8796a5" for label in labels]
    axes.barh(labels, times, color=colours)
    # One slow peer would flatten the rest, so its bar runs off the edge.
    edge = min(1.25 * max(times), 4 * np.median([time for time in times if time] or [0])) or 1
    for place, (row, time) in enumerate(zip(table["rows"], times)):
        text = f" {time:,.0f} " if time else " " + row["failure"].partition(":")[0][:30]
        inside = time > 0.85 * edge
        style = {"ha": "right", "color": "white"} if inside else {}
        axes.text(min(time, edge), place, text, va="center", size=8, **style)
    axes.set(xlim=(0, edge), ylim=(len(labels) - 0.4, -0.6), xticks=[])
    prefix = "Layers, " if table["section"] == "lstm" else ""
    axes.set_title(prefix + table["case"].replace("_", " "), loc="left", size=10, weight="bold")
    axes.tick_params(labelsize=8, length=0)
    for side in ("top", "right", "bottom"):
        axes.spines[side].set_visible(False)


def draw_chart(results: Results, path: Path) -> bool:
    charted = [table for table in results["tables"] if table["section"] in _CHARTED]
    if not charted:
        return False
    rows = -(-len(charted) // 2)
    figure = Figure(figsize=(10, 2.7 * rows + 0.3), constrained_layout=True)
    version = results["machine"]["TensorFlow"]
    title = f"Milliseconds, forward and backward, on TensorFlow {version}. Long bars are cut off."
    figure.suptitle(title, size=11)
    for index, table in enumerate(charted, 1):
        _draw(figure.add_subplot(rows, 2, index), table)
    figure.savefig(path, dpi=100)
    return True


def _parts(runs: Sequence[Results], files: Sequence[Results], chart: Path) -> Iterator[str]:
    if runs:
        yield "\n".join(f"- {tables.heading(run)}" for run in runs)
        if draw_chart(runs[0], chart):
            yield f"![The median time of each candidate]({chart.name})"
    for section, title in tables.SECTIONS.items():
        found = tables.targets_table(section, runs)
        yield from [f"## {title}", found] if found else []
    for results in (each for each in files if "dp_sgd" in each):
        run = results["dp_sgd"]
        yield from ("## DP-SGD on Fashion-MNIST", tables.heading(results))
        yield (
            f"Test accuracy {run['accuracy']:.2%} at epsilon {run['epsilon']:.2f} and delta "
            f"{run['delta']:g}, after {run['epochs']:g} epochs: one run, with seed "
            f"{run['seed']}. [The method](#method) has the settings."
        )


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", metavar="JSON", nargs="+", type=Path)
    parser.add_argument("--page", type=Path, default=_ROOT / "docs" / "performance.md")
    parser.add_argument("--readme", type=Path, default=_ROOT / "README.md")
    options = parser.parse_args(arguments)
    try:
        files = [json.loads(path.read_bytes()) for path in options.files]
        texts = {path: path.read_text("utf-8") for path in (options.page, options.readme)}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not all(isinstance(each, dict) and {"tables", "dp_sgd"} & set(each) for each in files):
        parser.error("each file must come from a benchmark's --json")
    for path, text in texts.items():
        if BEGIN not in text or END not in text:
            parser.error(f"{path} must mark the place of the results with {BEGIN} and {END}")
    runs = merge([each for each in files if "tables" in each])
    parts = {
        options.page: _parts(runs, files, options.page.with_suffix(".png")),
        options.readme: [tables.summary(runs)],
    }
    for path, text in texts.items():
        before, after = text.partition(BEGIN)[0], text.rpartition(END)[2]
        path.write_text("\n\n".join([before + BEGIN, *parts[path], END + after]), "utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
