"""Results as text for the terminal."""

from collections.abc import Mapping
from typing import Any

from selftrain_det.evaluation.bootstrap import MIN_IMAGE_COUNT, Comparison
from selftrain_det.structures.results import EvaluationResults

_COLUMNS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR100")


def format_metrics_table(models: Mapping[str, EvaluationResults]) -> str:
    rows: dict[str, Mapping[str, Any]] = dict(models)
    rows |= {f"{name}, masks": x["segm"] for name, x in models.items() if "segm" in x}
    width = max(10, *map(len, rows))
    lines = [" " * width + "".join(f"{key:>7}" for key in _COLUMNS)]
    for name, metrics in rows.items():
        cells = ("-" if value is None else f"{value:.1f}" for value in map(metrics.get, _COLUMNS))
        lines.append(f"{name:{width}}" + "".join(f"{cell:>7}" for cell in cells))
    return "\n".join(lines)


def format_comparison(comparison: Comparison) -> str:
    text = f"The model is {comparison.gain:+.1f} AP from the baseline"
    if comparison.interval is None:
        return f"{text}. An interval needs at least {MIN_IMAGE_COUNT} images."
    low, high = comparison.interval
    return (
        f"{text} (95% interval {low:+.1f} to {high:+.1f}). The interval covers the choice of "
        "images, for these two models. Training again with other seeds varies more."
    )
