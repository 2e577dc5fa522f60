"""Kills a self-training run at random times, and compares its outputs with an uninterrupted run.

python benchmarks/kills.py [KILLS]
"""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from selftrain_det.data.formats.coco import convert_to_coco
from selftrain_det.data.synthetic import generate_shapes
from selftrain_det.selftraining.store import LabelStore
from selftrain_det.utils.file_io import read_json, write_json

# Store parts and checkpoints are written frequently, so that some kills interrupt a write.
SCRIPT = """
from selftrain_det.cli import main
from selftrain_det.selftraining import labeling
labeling._SECONDS_PER_PART = 0.1
main()
"""
OVERRIDES = "MODEL.BACKBONE.ARCH test_resnet SOLVER.MAX_ITER 150 SELFTRAIN.MAX_ITER 100"


def start_training(root: Path, name: str) -> subprocess.Popen:
    """Start run `name`, and return once it has logged the data check, just before training."""
    datasets = {"TRAIN": "labeled.json", "TEST": "val.json", "UNLABELED": "pool"}
    arguments = [
        argument for key, file in datasets.items() for argument in (f"DATASETS.{key}", root / file)
    ]
    arguments += [*OVERRIDES.split(), "SOLVER.CHECKPOINT_PERIOD", "3", "OUTPUT_DIR", root / name]
    command = [sys.executable, "-c", SCRIPT, "train", "--config-file", "demo", *arguments]
    process = subprocess.Popen(command, stderr=subprocess.PIPE)
    process.stderr.readline()
    return process


def main(kill_count: int = 20) -> None:
    with tempfile.TemporaryDirectory() as directory:
        root, rng, kills_by_stage = Path(directory), random.Random(0), Counter()
        for seed, (split, image_count) in enumerate(
            {"labeled": 12, "val": 20, "pool": 1000}.items()
        ):
            write_json(
                root / f"{split}.json",
                convert_to_coco(generate_shapes(root, split, image_count, seed)),
            )
        uninterrupted = start_training(root, "uninterrupted")
        start_time = time.monotonic()
        uninterrupted.communicate()
        seconds = time.monotonic() - start_time
        for _ in range(kill_count):
            process = start_training(root, "killed")
            time.sleep(rng.uniform(0.5, 0.5 + 2 * seconds / kill_count))
            if process.poll() is not None:
                break
            process.kill()
            process.communicate()
            stages = ("control", "student", "labels", "teacher", "")
            kills_by_stage[
                next(stage for stage in stages if (root / "killed" / stage).exists())
            ] += 1
        start_training(root, "killed").communicate()
        runs = [root / "uninterrupted", root / "killed"]
        for stage in ("teacher", "student", "control"):
            weights = (torch.load(run / stage / "model_final.pth")["model"] for run in runs)
            torch.testing.assert_close(*weights, atol=0, rtol=0)
        assert len({LabelStore(run / "labels").read().compute_fingerprint() for run in runs}) == 1
        assert read_json(runs[0] / "results.json") == read_json(runs[1] / "results.json")
        print(
            f"After {kills_by_stage.total()} kills {dict(kills_by_stage)}, "
            "weights, labels and results are identical."
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
