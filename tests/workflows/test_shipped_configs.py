import json
import math

import pytest

import selftrain_det
from selftrain_det.config import read_config
from selftrain_det.config.loading import get_shipped_config_directory
from support import TINY_OVERRIDES, TINY_PRETRAINING_OVERRIDES, TINY_VIT_OVERRIDES

CONFIG_NAMES = sorted(
    str(path.relative_to(get_shipped_config_directory()))
    for path in get_shipped_config_directory().rglob("*.yaml")
)


# modeling/test_hub_detector.py trains the last two.
EXCLUDED = "base/pretrain.yaml", "base/hub_detector.yaml", "base/hub_detector_gpu.yaml"


@pytest.mark.parametrize("name", [name for name in CONFIG_NAMES if name not in EXCLUDED])
def test_shipped_config_trains_one_step(
    name, shapes_directory, mask_directory, classification_directory, tmp_path
):
    cfg = read_config(name)
    short_run_overrides = {"SOLVER.MAX_ITER": 1, "DATASETS.TEST": (), "OUTPUT_DIR": tmp_path}
    if cfg.PRETRAIN.METHOD:
        data_overrides = {"DATASETS.TRAIN": classification_directory}
        data_overrides["MODEL.BACKBONE.ARCH"] = (
            "resnet10t" if not cfg.PRETRAIN.CIFAR_STEM else "resnet18"
        )
        overrides = TINY_PRETRAINING_OVERRIDES | short_run_overrides | data_overrides
        if cfg.PRETRAIN.DISTILL.TEACHER:
            selftrain_det.pretrain("pretrain/cds", overrides | {"OUTPUT_DIR": tmp_path / "cds"})
            overrides |= {
                "PRETRAIN.DISTILL.TEACHER": tmp_path / "cds",
                "OUTPUT_DIR": tmp_path / "a",
            }
        selftrain_det.pretrain(name, overrides)
    else:
        data_overrides = {
            "DATASETS.TRAIN": mask_directory / "labeled.json",
            "DATASETS.UNLABELED": [shapes_directory / "pool"] * bool(cfg.DATASETS.UNLABELED),
            "DATASETS.UNLABELED_LIMIT": 2,
            "JOINT": {"DATA": [classification_directory] * bool(cfg.JOINT.DATA), "SIZE": 32},
            "INPUT": {"WORK_SIZE": 64, "MIN_SIZE_TEST": 0, "MAX_SIZE_TEST": 0},
            "MODEL.RPN.POST_NMS_TOPK_TRAIN": 50,
            "SELFTRAIN": {"THRESHOLD": 0, "MAX_ITER": 1},
        }
        if cfg.MODEL.BACKBONE.ARCH.startswith("vit"):
            data_overrides |= TINY_VIT_OVERRIDES
        selftrain_det.train(name, TINY_OVERRIDES | short_run_overrides | data_overrides)
    logs = [json.loads(log.read_text().splitlines()[0]) for log in tmp_path.rglob("metrics.json")]
    assert logs
    assert all(("loss_mask" in log) == cfg.MODEL.MASK_ON for log in logs)
    assert all(0 < log["total_loss"] < math.inf for log in logs)
