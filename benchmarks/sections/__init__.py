"""Each section yields tables: a case, its size, and a row for each candidate."""

from typing import Any, Dict, List

from benchmarks import sizes
from benchmarks.comparison import Row

Table = Dict[str, Any]


def table(case: str, size: sizes.Size, rows: List[Row]) -> Table:
    return {"case": case, "size": size, "rows": rows}
