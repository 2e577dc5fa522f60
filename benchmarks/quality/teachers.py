"""Runs default `fit` on four datasets, one core for each run, and prints the table of the docs.

python benchmarks/quality/teachers.py DATASETS OUTPUT --seeds 0 1 --jobs 2
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import selftrain_det


class Dataset(NamedTuple):
    labeled: str
    label_fraction: float
    validation: str
    all_labels: str
    """Only its file names are read."""
    development: slice
    """The images that chose the defaults, in a fixed shuffle of the pool. They are left out."""


BCCD = "bccd/ImageSets/Main"
DATASETS = {
    name: Dataset(
        f"{name}/labeled.json",
        fraction,
        f"{name}/val.json",
        f"{name}/all_labels.json",
        slice(count),
    )
    for name, fraction, count in (("aquarium", 1, 80), ("voc", 1, 120), ("deeppcb", 1 / 3, 50))
} | {
    "bccd": Dataset(
        f"{BCCD}/train.txt", 10 / 205, f"{BCCD}/test.txt", f"{BCCD}/train.txt", slice(10, 60)
    )
}
COLUMNS = "Dataset | Seed | Teacher | Student | Control | Delivered | Student's gain | Pool's gain"


def list_images(path: Path) -> list[Path]:
    dataset = selftrain_det.check(path).labeled
    return [dataset.get_path(index) for index in range(len(dataset))]


def list_unlabeled_images(root: Path, dataset: Dataset) -> list[Path]:
    paths = list_images(root / dataset.all_labels)
    if dataset.labeled != dataset.all_labels:
        labeled = set(list_images(root / dataset.labeled))
        paths = [path for path in paths if path not in labeled]
    order = np.random.default_rng(0).permutation(len(paths))
    return [paths[index] for index in np.setdiff1d(order, order[dataset.development])]


def run_fit(options: argparse.Namespace, name: str, seed: int) -> str:
    """A row of the table. A finished run is not repeated."""
    root, dataset = options.data.absolute(), DATASETS[name]
    directory = options.output / f"{name}-{seed}"
    if not (duration_path := directory / "seconds.txt").exists():
        directory.mkdir(parents=True, exist_ok=True)
        pool = options.pool or directory / "pool.txt"
        if not options.pool:
            pool.write_text("".join(f"{x}\n" for x in list_unlabeled_images(root, dataset)))
        command = [
            *(sys.executable, "-m", "selftrain_det", "fit", "--budget", options.budget),
            *("--labeled", root / dataset.labeled, "--val", root / dataset.validation),
            *("--unlabeled", pool, "--output", directory / "run"),
            *("SEED", seed, "DATASETS.LABEL_FRACTION", dataset.label_fraction),
        ]
        start_time, environment = time.monotonic(), os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(list(map(str, command)), check=True, env=environment)
        duration_path.write_text(str(time.monotonic() - start_time))
    results = json.loads((directory / "run/results.json").read_text())
    models, verdict = results["models"], results["verdict"]
    cells = [
        *(
            f"{models[x]['AP']:.1f}" if x in models else ""
            for x in ("teacher", "student", "control")
        ),
        f"{results['AP']:.1f} ({results['delivered']})",
        *("" if verdict[x] is None else f"{verdict[x]:+.1f}" for x in ("student_gain", "gain")),
        verdict["outcome"],
        f"{float(duration_path.read_text()) / 60:.1f}",
    ]
    return f"| {name} | {seed} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--names", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--budget", default="30m")
    parser.add_argument("--pool", type=Path, help="unrelated images, instead of each dataset's")
    parser.add_argument("--jobs", type=int, default=1, help="simultaneous runs")
    options = parser.parse_args()
    runs = [(name, seed) for seed in options.seeds for name in options.names]
    with ThreadPoolExecutor(options.jobs) as executor:
        rows = sorted(executor.map(lambda run: run_fit(options, *run), runs))
    print(f"| {COLUMNS} | Verdict | Minutes |", "|---" * 10 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
