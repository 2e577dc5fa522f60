"""The semi-supervised baselines at equal FLOPs, with a small RetinaNet that a CPU can train.

python benchmarks/quality/baselines.py DATASETS OUTPUT voc --seed 1 [KEY VALUE ...]
"""

import argparse
from pathlib import Path

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.config import Config, get_default_config, read_config
from selftrain_det.config.loading import parse_overrides, read_own_settings
from selftrain_det.config.scaling import with_max_iter
from selftrain_det.data.pools import scan_images
from selftrain_det.data.validation import ValidatedData
from selftrain_det.engine.stage import SUPERVISED, Recipe, train_stage
from selftrain_det.evaluation.detector import evaluate_model
from selftrain_det.modeling.derived_config import complete_config
from selftrain_det.selftraining import recipe
from selftrain_det.selftraining.filters import apply_filters, build_filters
from selftrain_det.selftraining.labeling import LabelingSettings, label_images
from selftrain_det.selftraining.store import LabelStore
from selftrain_det.utils.global_settings import apply_global_settings
from selftrain_det.utils.shard import Shard
from selftrain_det.workflows.inputs import load_labeled_data

BASELINES = (
    "labels_alone", "offline", "mean_teacher", "unbiased_teacher", "mixpl", "mixture_thresholds",
    "count_matching",
)  # fmt: skip
DATASETS = {
    "deeppcb": {"DATASETS.LABEL_FRACTION": 1 / 3, "SOLVER.MAX_ITER": 2250},
    "voc": {
        "MODEL.FPN.IN_FEATURES": ["stage4", "stage5"],
        "MODEL.RETINANET.IN_FEATURES": ["p4", "p5"],
        "MODEL.ANCHOR_GENERATOR.SIZES": [[24, 36, 54], [76, 108, 154]],
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[0.5, 1.0, 2.0]],
        "INPUT": {"SIZE": 192, "WORK_SIZE": 192, "OBJECT_CROPS": 0, "MIN_VISIBILITY": 0.3},
        "SOLVER": {"MAX_ITER": 400, "BASE_LR": 0.002, "PRETRAINED_LR_FACTOR": 0.05},
    },
}
# Each baseline has the FLOPs of this many steps on the labels alone.
STEP_COUNTS = {"deeppcb": 1350, "voc": 600}
POOLS = {"deeppcb": "unlabeled", "voc": "pool"}
# The offline teacher labels as many images as this fraction of its student's FLOPs allows.
MAX_LABELING_FRACTION = 0.25


def build_stage(
    cfg: Config, data: ValidatedData, teacher: SavedModel, directory: Path, flops: float
) -> tuple[Recipe, float]:
    """The recipe, and the steps that cost `flops` together with its labeling."""
    if not cfg.DATASETS.UNLABELED:
        return SUPERVISED, flops / (3 * cfg.SOLVER.IMS_PER_BATCH * cfg.INPUT.SIZE**2)
    step_cost, image_cost = recipe.compute_step_cost(cfg), recipe.compute_labeling_cost(cfg)
    if cfg.SELFTRAIN.ONLINE:
        step_cost += recipe.get_pseudo_batch_size(cfg) * image_cost
        return recipe.build_online_recipe(cfg, data.labeled, data.unlabeled), flops / step_cost
    files = data.unlabeled.sample(int(MAX_LABELING_FRACTION * flops / image_cost), cfg.SEED)
    store = LabelStore(directory / "labels")
    label_images(teacher, files, store, LabelingSettings(0.05), Shard())
    labels = apply_filters(build_filters(cfg, data.labeled), store.read())
    return recipe.build_offline_recipe(cfg, labels), (flops - len(files) * image_cost) / step_cost


@apply_global_settings()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("name", choices=DATASETS)
    parser.add_argument("overrides", nargs="*", help="KEY VALUE pairs for the students")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--baselines", nargs="+", default=BASELINES, choices=BASELINES)
    parser.add_argument("--length", type=float, default=1, help="multiplies the FLOPs")
    parser.add_argument("--validation", type=Path, help="in place of val.json")
    parser.add_argument("--suffix", default="", help="of the students' directories")
    options = parser.parse_intermixed_args()
    root, output = options.data / options.name, options.output / f"{options.name}-{options.seed}"
    settings = {
        "DATASETS.TRAIN": root / "labeled.json",
        "DATASETS.TEST": options.validation or root / "val.json",
        "DATASETS.UNLABELED": root / POOLS[options.name],
        "SELFTRAIN": get_default_config().SELFTRAIN,
        "MODEL.BACKBONE": {"ARCH": "mobilenetv3_small_100", "INIT": "imagenet"},
        "INPUT.MIXUP": 0,
        "SEED": options.seed,
    }
    base = read_config("selftrain_small_objects_cpu", settings | DATASETS[options.name])
    data = load_labeled_data(base, None)
    data.add_unlabeled_images(scan_images(base.DATASETS.UNLABELED))
    base = complete_config(base, data.labeled)
    teacher = train_stage(output / "teacher", "Teacher", base, data.labeled)
    print(f"{output}/teacher: AP {evaluate_model(teacher, data.validation, 'Teacher').ap:.1f}")
    flops = options.length * STEP_COUNTS[options.name] * 3 * base.SOLVER.IMS_PER_BATCH
    for name in options.baselines:
        overrides = read_own_settings(f"semi_coco/baselines/{name}")
        # The papers' decays are for 180,000 steps, and their thresholds for a softmax.
        overrides["SOLVER.EMA_DECAY"] = 0.99
        overrides["SELFTRAIN.THRESHOLD"] = min(overrides.get("SELFTRAIN.THRESHOLD", 1), 0.4)
        cfg = read_config(base, overrides | parse_overrides(options.overrides))
        directory = output / f"{name}{options.suffix}"
        stage, steps = build_stage(cfg, data, teacher, directory, flops * cfg.INPUT.SIZE**2)
        cfg = with_max_iter(cfg, round(steps))
        cfg.MODEL.WEIGHTS = str(teacher.path)
        model = train_stage(directory, name, cfg, data.labeled, stage)
        evaluation = evaluate_model(model, data.validation, name)
        print(f"{directory}: {round(steps)} steps, AP {evaluation.ap:.1f}", flush=True)


if __name__ == "__main__":
    main()
