"""Charts of the loss and the validation AP during training."""

from collections.abc import Mapping
from pathlib import Path

from selftrain_det.report.pages import Chart, Series, list_round_ticks
from selftrain_det.utils.run_files import read_metrics_log

_MAX_POINT_COUNT = 200


def build_training_charts(directories: Mapping[str, Path], aps: Mapping[str, float]) -> list[Chart]:
    """A line for each model that has a log in its directory. `aps` are the final values."""
    losses, validation = [], []
    for name, directory in directories.items():
        records = read_metrics_log(directory)
        points = {x["iteration"] + 1: x["total_loss"] for x in records if "total_loss" in x}
        if not points:
            continue
        steps = list(points)[:: -(-len(points) // _MAX_POINT_COUNT)]
        losses.append(
            Series(name, steps, [points[step] for step in steps], has_dots=len(steps) < 3)
        )
        scores = {x["iteration"] + 1: x["bbox/AP"] for x in records if "bbox/AP" in x}
        scores |= {max(points): aps[name]} if name in aps else {}
        if scores:
            validation.append(Series(name, list(scores), list(scores.values()), has_dots=True))
    ticks = list_round_ticks(max((max(x.xs) for x in losses + validation), default=1))
    labels = {tick: f"{tick:g}" for tick in ticks}
    charts = [
        Chart("Training loss", "Step", "Loss", losses, labels),
        Chart("Validation AP", "Step", "AP", validation, labels),
    ]
    return [chart for chart in charts if chart.series]
