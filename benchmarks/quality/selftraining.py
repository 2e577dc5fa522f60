"""Compares `fit --teacher resnet18` with the paper's recipe and with training on all labels.

python benchmarks/quality/selftraining.py DATASETS OUTPUT deeppcb-10 --seed 0
"""

import argparse
from pathlib import Path

import selftrain_det
from selftrain_det.config import get_default_config

BCCD = "bccd/ImageSets/Main"
# Training labels, label fraction, validation labels, and ground truth of the unlabeled images.
DATASETS = {
    "deeppcb-10": ("deeppcb/labeled.json", 10 / 30, "deeppcb/val.json", "deeppcb/all_labels.json"),
    "deeppcb-30": ("deeppcb/labeled.json", 1, "deeppcb/val.json", "deeppcb/all_labels.json"),
    "bccd-10": (f"{BCCD}/train.txt", 10 / 205, f"{BCCD}/test.txt", f"{BCCD}/train.txt"),
}


def prepare_unlabeled_images(name: str, data_directory: Path, output_directory: Path) -> Path:
    if name.startswith("deeppcb"):
        return data_directory / "deeppcb/unlabeled"
    output_directory.mkdir(parents=True, exist_ok=True)
    stems = (data_directory / BCCD / "train.txt").read_text().split()
    (output_directory / "pool.txt").write_text(
        "".join(f"{data_directory}/bccd/JPEGImages/{x}.jpg\n" for x in stems)
    )
    return output_directory / "pool.txt"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("name", choices=DATASETS)
    parser.add_argument("--seed", type=int, default=0, help="also selects the labeled images")
    parser.add_argument("--runs", nargs="+", default=["fit", "paper", "all-labels"])
    parser.add_argument("--budget", help="time budget of the fit run (default: none)")
    options = parser.parse_args()
    data_directory, run_directory = (
        options.data.absolute(),
        options.output / f"{options.name}-seed{options.seed}",
    )
    labels, label_fraction, validation, all_labels = DATASETS[options.name]
    plan = run_directory / "fit/plan.yaml"
    if "fit" in options.runs:
        overrides = {"DATASETS.LABEL_FRACTION": label_fraction, "SEED": options.seed}
        unlabeled_images = prepare_unlabeled_images(options.name, data_directory, run_directory)
        settings = {
            "val": data_directory / validation,
            "budget": options.budget,
            "teacher": "resnet18",
            "overrides": overrides,
        }
        selftrain_det.fit(data_directory / labels, unlabeled_images, plan.parent, **settings)
    if "paper" in options.runs:
        # The paper's threshold and loss, with the fit run's teacher, initialization and crop count.
        fit_recipe = selftrain_det.load_config(plan).SELFTRAIN
        steps = round(fit_recipe.MAX_ITER * (1 + fit_recipe.PSEUDO_RATIO) / 2)
        common_settings = {
            "TEACHER": run_directory / "fit/teacher",
            "START": "teacher",
            "MAX_ITER": steps,
        }
        recipe = get_default_config().SELFTRAIN | common_settings
        selftrain_det.train(plan, {"SELFTRAIN": recipe, "OUTPUT_DIR": run_directory / "paper"})
    if "all-labels" in options.runs:
        # Repeats the control run from the same teacher, with all labels.
        datasets = {"TRAIN": data_directory / all_labels, "LABEL_FRACTION": 1, "UNLABELED": ()}
        overrides = {"DATASETS": datasets, "OUTPUT_DIR": run_directory / "all-labels"}
        selftrain_det.train(run_directory / "fit/control/config.yaml", overrides)


if __name__ == "__main__":
    main()
