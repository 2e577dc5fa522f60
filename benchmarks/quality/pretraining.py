"""Compares pre-training methods with their baselines at equal FLOPs, on coarse/fine directories.

python benchmarks/quality/pretraining.py CIFAR_DIRECTORY OUTPUT [RUN ...]
"""

import argparse
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

import selftrain_det
from selftrain_det.config import read_config
from selftrain_det.data.classification import load_classification_dataset
from selftrain_det.data.loader import iterate_batches
from selftrain_det.engine.trainer import Trainer
from selftrain_det.pretraining import METHODS

COMMON_OVERRIDES = {
    "MODEL.BACKBONE.ARCH": "resnet18",
    "INPUT.SIZE": 32,
    "SOLVER": {"IMS_PER_BATCH": 128, "BASE_LR": 0.1, "WEIGHT_DECAY": 5e-4, "OPTIMIZER": "sgd"},
    "PRETRAIN": {"EVALUATE": ["knn", "recall"], "QUEUE": 2048},
}
ONE_VIEW = {"PRETRAIN.VIEWS": ["shift"]}
FEW_LABELS = {"DATASETS.LABEL_FRACTION": 0.1, "SOLVER.BASE_LR": 0.03, "SOLVER.EMA_DECAY": 0.99}
SEMI_SUPERVISED = FEW_LABELS | {
    "SOLVER.IMS_PER_BATCH": 64,
    "PRETRAIN.UNLABELED_RATIO": 1,
    "PRETRAIN.VIEWS": ["shift", "randaugment", "colour"],
}
# CoMatch's thresholds for many classes, and more unlabeled images than labeled ones in a step.
MANY_CLASSES = {
    "SOLVER.IMS_PER_BATCH": 16,
    "PRETRAIN.UNLABELED_RATIO": 4,
    "PRETRAIN.COMATCH": {"THRESHOLD": 0.6, "GRAPH_THRESHOLD": 0.3},
}
MOMENTUM_CONTRAST = {"PRETRAIN.VIEWS": ["colour", "weak"], "SOLVER.BASE_LR": 0.06}
TWO_VIEWS = {"PRETRAIN.VIEWS": ["colour", "colour"]}
RUNS = {
    "untrained": ("supervised", {"SOLVER.MAX_ITER": 50, "SOLVER.BASE_LR": 1e-12}),
    "supervised": ("supervised", ONE_VIEW),
    "deep_supervision": ("baselines/deep_supervision", ONE_VIEW),
    "cds": ("cds", {"PRETRAIN.VIEWS": ["shift", "shift_colour"]}),
    "simclr": ("simclr", TWO_VIEWS | {"PRETRAIN.TEMPERATURE": 0.5}),
    "byol": ("byol", TWO_VIEWS | {"PRETRAIN.HIDDEN": 1024, "PRETRAIN.MOMENTUM": 0.9}),
    "moco": ("baselines/moco", MOMENTUM_CONTRAST),
    "few_labels": ("supervised", ONE_VIEW | FEW_LABELS),
    "fixmatch": ("baselines/fixmatch", SEMI_SUPERVISED),
    "comatch": ("comatch", SEMI_SUPERVISED),
    "fixmatch_paper": ("baselines/fixmatch", SEMI_SUPERVISED | MANY_CLASSES),
    "comatch_paper": ("comatch", SEMI_SUPERVISED | MANY_CLASSES),
    "coarse_supcon": ("baselines/coarse_supcon", MOMENTUM_CONTRAST),
    "grafit": ("baselines/grafit", MOMENTUM_CONTRAST),
    "coins": ("baselines/coins", MOMENTUM_CONTRAST),
    "maskcon": ("maskcon", MOMENTUM_CONTRAST),
    "fine_labels": ("baselines/fine_labels", MOMENTUM_CONTRAST),
}


def count_flops_per_step(config: str, overrides: dict) -> int:
    cfg = read_config(config, overrides | {"SOLVER.MAX_ITER": 1})
    images = load_classification_dataset(cfg.DATASETS.TRAIN).with_label_fraction(
        cfg.DATASETS.LABEL_FRACTION, 0
    )
    method = METHODS[cfg.PRETRAIN.METHOD](cfg, images)
    with torch.no_grad():
        method.initialize_state(iterate_batches(method.streams(), 0, range(2**31)))
    with FlopCounterMode(display=False) as counter:
        Trainer(method, method.streams(), cfg).run()
    return counter.get_total_flops()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="contains train/ and test/")
    parser.add_argument("output", type=Path)
    parser.add_argument("runs", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    parser.add_argument("--teraflops", type=float, default=66, help="training TFLOPs per run")
    parser.add_argument("--steps", type=int, help="equal steps instead of equal FLOPs")
    options = parser.parse_args()
    dataset_overrides = {
        "DATASETS.TRAIN": options.data / "train",
        "DATASETS.TEST": options.data / "test",
    }
    for name in options.runs:
        config, overrides = (
            f"pretrain/{RUNS[name][0]}",
            COMMON_OVERRIDES | dataset_overrides | RUNS[name][1],
        )
        step_flops = count_flops_per_step(config, overrides)
        steps = options.steps or round(options.teraflops * 1e12 / step_flops)
        print(f"{name}: {steps} steps, {steps * step_flops / 1e12:.0f} TFLOP", flush=True)
        run_overrides = {"SOLVER.MAX_ITER": steps, "OUTPUT_DIR": options.output / name}
        print(name, selftrain_det.pretrain(config, run_overrides | overrides))


if __name__ == "__main__":
    main()
