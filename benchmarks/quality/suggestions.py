"""Compares the images that `label_next.txt` would name with as many random ones.

python benchmarks/quality/suggestions.py DATASETS aquarium voc

The model is `base/hub_detector`, whose frozen features all fits share. For each seed it learns from
a few random images, and then also from the true boxes of the images that are chosen.
"""

import argparse
from pathlib import Path

import numpy as np

import selftrain_det
from selftrain_det.config import read_config
from selftrain_det.engine.predictor import detect_dataset
from selftrain_det.evaluation.detector import evaluate_model
from selftrain_det.layers.feature_cache import cache_features
from selftrain_det.modeling.derived_config import complete_config
from selftrain_det.planning.cross_validation import train_in_memory
from selftrain_det.selftraining.suggestions import suggest_images
from selftrain_det.structures.dataset import sample_indices

IMAGE_COUNT, VALIDATION_COUNT, INITIAL_COUNT, ADDED_COUNT = 100, 60, 15, 15


def compare_selections(directory: Path, seeds: list[int]) -> None:
    data = selftrain_det.check(directory / "all_labels.json", val=directory / "val.json")
    images, validation = (
        x.take(sample_indices(len(x), count / len(x), 0))
        for x, count in ((data.labeled, IMAGE_COUNT), (data.validation, VALIDATION_COUNT))
    )
    validation = validation.remap_classes(images)
    cfg = complete_config(read_config("base/hub_detector"), images)

    def fit_and_score(indices: np.ndarray):
        model = train_in_memory(cfg, images.take(indices), "Fitting")
        return model, evaluate_model(model, validation, "Scoring")

    for seed in seeds:
        order = np.random.default_rng(seed).permutation(len(images))
        initial, pool = order[:INITIAL_COUNT], order[INITIAL_COUNT:]
        model, start = fit_and_score(initial)
        labels = detect_dataset(model, images.take(pool), "Labeling")
        labels = labels.select_boxes(labels.confidences >= 0.05)
        threshold = start.operating_point["threshold"]
        suggested = pool[suggest_images(labels, threshold, images.take(initial), ADDED_COUNT)]
        aps = [fit_and_score(np.append(initial, x))[1].ap for x in (suggested, pool[:ADDED_COUNT])]
        cells = " | ".join(f"{ap:.1f}" for ap in (start.ap, *aps))
        print(f"| {directory.name} | {seed} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    print("| Dataset | Seed | Initial | With suggested | With random |\n" + "|---" * 5 + "|")
    for name in options.names:
        with cache_features(2**32):
            compare_selections(options.data / name, options.seeds)


if __name__ == "__main__":
    main()
