"""The `demo` command: the whole pipeline on generated data."""

import logging
from pathlib import Path

from selftrain_det.config import Overrides, read_config
from selftrain_det.config.loading import parse_overrides
from selftrain_det.data.formats.coco import convert_to_coco
from selftrain_det.data.synthetic import generate_shapes
from selftrain_det.structures.results import TrainingResults
from selftrain_det.utils.file_io import write_json
from selftrain_det.workflows.train import train

logger = logging.getLogger(__name__)
_IMAGE_COUNTS = {"unlabeled": 400, "val": 100, "labeled": 4}


def run_demo(output: Path, overrides: Overrides) -> TrainingResults:
    root = output.absolute() / "demo_data"
    inputs = {
        "DATASETS.TRAIN": root / "labeled.json",
        "DATASETS.TEST": root / "val.json",
        "DATASETS.UNLABELED": root / "unlabeled",
        "OUTPUT_DIR": output,
    }
    cfg = read_config("demo", inputs | parse_overrides(overrides))
    if not (root / "labeled.json").exists():
        logger.info(f"Generating images of shapes in {root}")
        for seed, (split, count) in enumerate(_IMAGE_COUNTS.items()):
            dataset = generate_shapes(root, split, count, seed)
            if split != "unlabeled":
                write_json(root / f"{split}.json", convert_to_coco(dataset))
    return train(cfg)
