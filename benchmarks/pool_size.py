"""Measures how `check` and `label` scale with the unlabeled image count, on 64 px images.

python benchmarks/pool_size.py MODEL [SIZE ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from selftrain_det.data.formats.coco import convert_to_coco
from selftrain_det.data.synthetic import generate_shapes
from selftrain_det.utils.file_io import write_json


def measure_command(cache_directory: Path, *arguments: object) -> str:
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "selftrain_det", *arguments],
        env=os.environ | {"XDG_CACHE_HOME": str(cache_directory)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return f"{time.perf_counter() - start_time:.1f} s, {usage.ru_maxrss // 1024} MB"


def main(model: str, *image_counts: str) -> None:
    print("| Images | Check | Check again | Label |\n|---|---|---|---|")
    rng = np.random.default_rng(0)
    for image_count in map(int, image_counts or (10_000, 100_000)):
        with tempfile.TemporaryDirectory() as directory:
            root, unlabeled_directory = Path(directory), Path(directory) / "pool"
            write_json(
                root / "labels.json", convert_to_coco(generate_shapes(root, "labeled", 100, 0))
            )
            for index in range(image_count):
                (unlabeled_directory / str(index // 1000)).mkdir(parents=True, exist_ok=True)
                noise_image = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8))
                noise_image.resize((64, 64)).save(
                    unlabeled_directory / f"{index // 1000}/{index}.jpg"
                )
            check_command = "check", root / "labels.json", "--unlabeled", unlabeled_directory
            label_command = (
                "label",
                "--model",
                model,
                "--images",
                unlabeled_directory,
                "--output",
                root / "store",
            )
            size_override = "INPUT.MAX_SIZE_TEST", "64"
            cells = [
                measure_command(root, *command)
                for command in (check_command, check_command, label_command + size_override)
            ]
            print(f"| {image_count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
