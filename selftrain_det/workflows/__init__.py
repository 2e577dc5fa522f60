"""Whole jobs: stages that read and write files in a run folder."""

from typing import Any

RUN_RECORD, RESULTS, REPORT = "run.json", "results.json", "report.html"

Results = dict[str, Any]
"""The content of a results.json."""
