"""The names of the files in a run directory, and the reader of its metrics log."""

import json
from pathlib import Path
from typing import Any

RUN_RECORD_FILE = "run.json"
PLAN_FILE = "plan.yaml"
CONFIG_FILE = "config.yaml"
MODEL_FILE = "model_final.pth"
CHECKPOINT_FILE = "checkpoint.pth"
METRICS_FILE = "metrics.json"
RESULTS_FILE = "results.json"
REPORT_FILE = "report.html"
SCHEDULE_FILE = "schedule.json"
LATENCY_FILE = "latency.json"
BASE_DIRECTORY = "base"
CANDIDATES_DIRECTORY = "candidates"
SUGGESTIONS_FILE = "label_next.txt"
SUGGESTIONS_DIRECTORY = "label_next"
DELIVERED_LABELS_DIRECTORY = "labels_delivered"


def read_metrics_log(directory: Path) -> list[dict[str, Any]]:
    """The records of METRICS_FILE, if it exists, except a last line that a kill has truncated."""
    path = directory / METRICS_FILE
    lines = path.read_text().splitlines(keepends=True) if path.is_file() else []
    return [json.loads(line) for line in lines if line.endswith("}\n")]
