"""Readers and writers of label formats."""

from pathlib import Path

from selftrain_det.data.formats.layout import detect_layout
from selftrain_det.structures.dataset import DetectionDataset


def read_labels(
    spec: str | Path, images: Path | None = None, split: str = "train"
) -> DetectionDataset:
    """Read `DATA` without validating it. `split` applies if it has splits and names none."""
    return detect_layout(spec).read(split, images, [])
