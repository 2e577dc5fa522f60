"""How often the verdict calls one of two supervised runs better, if they differ only in SEED.

python benchmarks/quality/seed_noise.py DATASETS OUTPUT [SETTING ...]

The last two columns count the pairs with a claim. Finished runs in OUTPUT are reused.
"""

import argparse
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

import selftrain_det
from selftrain_det.config import read_config
from selftrain_det.data.formats.coco import convert_to_coco
from selftrain_det.data.formats.results import read_detections
from selftrain_det.data.labeled import load_labeled
from selftrain_det.data.synthetic import generate_shapes
from selftrain_det.evaluation.bootstrap import compare_evaluations
from selftrain_det.evaluation.coco import CocoEvaluation
from selftrain_det.evaluation.training_noise import estimate_training_noise
from selftrain_det.planning.geometry import plan_geometry
from selftrain_det.selftraining.verdict import decide_verdict
from selftrain_det.structures.dataset import sample_indices
from selftrain_det.utils.file_io import write_json


class Setting(NamedTuple):
    labeled: str
    validation: str
    image_count: int
    steps: int
    seed_count: int


BCCD = "bccd/ImageSets/Main"
# `shapes` uses the demo's model from random weights, and the others use that of `fit`.
# The first three settings calibrated `training_noise.py`, and the others are held out.
SETTINGS = {
    "shapes-4": Setting("", "", 4, 400, 6),
    "deeppcb-10": Setting("deeppcb/labeled.json", "deeppcb/val.json", 10, 500, 5),
    "bccd-10": Setting(f"{BCCD}/train.txt", f"{BCCD}/val.txt", 10, 250, 5),
    "shapes-30": Setting("", "", 30, 800, 5),
    "deeppcb-30": Setting("deeppcb/labeled.json", "deeppcb/val.json", 30, 1000, 5),
    "aquarium-30": Setting("aquarium/labeled.json", "aquarium/val.json", 30, 200, 3),
}
MAX_VALIDATION_IMAGES = 125


def write_subset(dataset, image_count: int, path: Path) -> Path:
    subset = dataset.take(sample_indices(len(dataset), min(image_count / len(dataset), 1), 0))
    document = convert_to_coco(subset)
    for index, image in enumerate(document["images"]):
        image["file_name"] = str(subset.get_path(index))
    write_json(path, document)
    return path


def evaluate_seeds(setting: Setting, datasets: Path, output: Path) -> list[CocoEvaluation]:
    if setting.labeled:
        labeled, validation = (load_labeled(datasets / spec)[0] for spec in setting[:2])
    else:
        labeled, validation = (generate_shapes(output, f"{n}", n, n) for n in (30, 100))
    labeled_path = write_subset(labeled, setting.image_count, output / "labeled.json")
    validation_path = write_subset(validation, MAX_VALIDATION_IMAGES, output / "val.json")
    config, overrides = "demo", {"DATASETS.TRAIN": labeled_path, "SOLVER.MAX_ITER": setting.steps}
    if setting.labeled:
        config = "base/fit"
        overrides |= plan_geometry(load_labeled(labeled_path)[0], read_config(config), "cpu", 1)
        overrides |= {"DATASETS.HOLD_OUT": 0, "SOLVER": {"BASE_LR": 0.001, "WARMUP_ITERS": 25}}
    ground_truth, evaluations = load_labeled(validation_path)[0], []
    for seed in range(setting.seed_count):
        run = output / f"seed{seed}"
        if not (predictions := run / "evaluation/predictions.json").exists():
            selftrain_det.train(config, overrides | {"SEED": seed, "OUTPUT_DIR": run})
            selftrain_det.evaluate(validation_path, run, model=run)
        evaluations.append(CocoEvaluation(ground_truth, read_detections(predictions, ground_truth)))
    return evaluations


def format_row(name: str, evaluations: list[CocoEvaluation], batch_size: int) -> str:
    setting, pairs = SETTINGS[name], list(combinations(evaluations, 2))
    sample_count, is_pretrained = setting.steps * batch_size, bool(setting.labeled)
    noise = estimate_training_noise(sample_count, setting.image_count, is_pretrained)
    comparisons = [compare_evaluations(*pair) for pair in pairs]
    excess_variance = np.mean([x.gain**2 - x.standard_error**2 for x in comparisons])
    verdicts = [decide_verdict({"student": a, "control": b}, noise) for a, b in pairs]
    aps = [evaluation.ap for evaluation in evaluations]
    cells = [
        name,
        f"{len(aps)} x {setting.steps}",
        f"{min(aps):.1f} to {max(aps):.1f}",
        f"{max(excess_variance, 0) ** 0.5:.1f} / {noise:.1f}",
        f"{sum(x.interval[0] > 0 or x.interval[1] < 0 for x in comparisons)} of {len(pairs)}",
        f"{sum(x['outcome'] != 'cannot tell' for x in verdicts)} of {len(pairs)}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("settings", nargs="*", default=list(SETTINGS), help=", ".join(SETTINGS))
    options = parser.parse_args()
    print("| Setting | Seeds x steps | AP | Noise, measured / allowed | Bootstrap | Verdict |")
    print("|---|---|---|---|---|---|")
    for name in options.settings:
        output = options.output.absolute() / name
        evaluations = evaluate_seeds(SETTINGS[name], options.datasets.absolute(), output)
        batch_size = selftrain_det.load_config(output / "seed0").SOLVER.IMS_PER_BATCH
        print(format_row(name, evaluations, batch_size), flush=True)


if __name__ == "__main__":
    main()
