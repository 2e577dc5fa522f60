"""A study's CSV, and its tables and plots in the form of Zoph et al."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from selftrain_det.report.pages import Chart, Series, write_page
from selftrain_det.utils.file_io import write_text

_COLUMNS = ("init", "augment", "label_fraction", "seed", "method", "AP", "AP50", "AP75")
_AXIS_NAMES = {"augment": "Augmentation", "label_fraction": "Label fraction"}

Row = dict[str, Any]


def write_study(directory: Path, rows: Sequence[Row], planned: int) -> None:
    table = csv.writer(text := io.StringIO(), lineterminator="\n")
    table.writerow(_COLUMNS)
    table.writerows([_escape_formula(row[column]) for column in _COLUMNS] for row in rows)
    write_text(directory / "results.csv", text.getvalue())
    seed_count = len({row["seed"] for row in rows})
    counts = {"done": len(rows), "planned": planned, "seed_count": seed_count}
    write_page(directory / "report.html", "study.html", charts=list(build_charts(rows)), **counts)


def _escape_formula(cell: object) -> object:
    """Prefix a cell that a spreadsheet would evaluate as a formula with an apostrophe."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def build_charts(rows: Sequence[Row]) -> Iterator[Chart]:
    """Yield a chart of AP along each varying axis, for each value of the other axis."""
    varying = [axis for axis in _AXIS_NAMES if len({row[axis] for row in rows}) > 1]
    for axis in varying or ["augment"]:
        (other_axis,) = _AXIS_NAMES.keys() - {axis}
        for value in sorted({row[other_axis] for row in rows}):
            title = f"{_AXIS_NAMES[other_axis]} {value}"
            yield _build_chart(title, axis, [row for row in rows if row[other_axis] == value])


def _build_chart(title: str, axis: str, rows: Sequence[Row]) -> Chart:
    values = sorted({row[axis] for row in rows})
    lines: dict[tuple[str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in sorted(rows, key=lambda row: row[axis]):
        lines[row["init"], row["method"]][values.index(row[axis])].append(row["AP"])
    families = list(dict.fromkeys(_get_family(*key) for key in lines))
    series = [
        Series(
            f"{init}, {method}",
            xs=list(points),
            ys=[mean(aps) for aps in points.values()],
            error_bars=[stdev(aps) if len(aps) > 1 else 0 for aps in points.values()],
            color=families.index(_get_family(init, method)),
            dashed=method in ("supervised", "joint"),
        )
        for (init, method), points in lines.items()
    ]
    return Chart(title, _AXIS_NAMES[axis], "AP", series, dict(enumerate(map(str, values))))


def _get_family(init: str, method: str) -> tuple[str, str]:
    """A self-trained line has the color of its supervised baseline, and a recipe has its own."""
    return init, {"selftrain": "supervised", "joint+selftrain": "joint"}.get(method, method)
