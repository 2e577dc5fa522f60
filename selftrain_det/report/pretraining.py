"""The results and the report of a pre-training run."""

from pathlib import Path

from selftrain_det.config import Config
from selftrain_det.report.pages import Chart, Series, write_page
from selftrain_det.utils.file_io import write_json
from selftrain_det.utils.run_files import REPORT_FILE, RESULTS_FILE, read_metrics_log


def write_pretraining_report(directory: Path, cfg: Config, metrics: dict[str, float]) -> None:
    rows = read_metrics_log(directory)
    steps = [row["iteration"] + 1 for row in rows]
    names = [name for name in rows[0] if name.startswith("loss")]
    losses = [Series(name, steps, [row[name] for row in rows]) for name in names]
    curve = Chart("Training losses", "Step", "Loss", losses, {0: "0", steps[-1]: str(steps[-1])})
    write_page(directory / REPORT_FILE, "pretraining.html", cfg=cfg, metrics=metrics, curve=curve)
    write_json(directory / RESULTS_FILE, metrics)
