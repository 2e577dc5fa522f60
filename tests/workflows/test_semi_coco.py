import csv
import signal

import numpy as np
import pytest

import selftrain_det
from selftrain_det import UserError
from selftrain_det.config import read_config
from selftrain_det.utils.errors import Interrupted
from selftrain_det.workflows.inputs import load_labeled_data
from support import (
    TINY_MASK_OVERRIDES,
    assert_same_tensors,
    inject_step_callback,
    load_model_weights,
    read_json,
    write_json,
)

SMALL_IMAGES = {
    "INPUT": {"WORK_SIZE": 64, "MIN_SIZE_TEST": 0, "MAX_SIZE_TEST": 0},
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 50,
}


@pytest.fixture
def coco_directory(shapes_directory, tmp_path, monkeypatch):
    """The 12 labeled shapes in descending id order, of which the image with id 2 has no object."""
    document = read_json(shapes_directory / "labeled.json")
    document["images"].reverse()
    document["annotations"] = [x for x in document["annotations"] if x["image_id"] != 2]
    (directory := tmp_path / "coco").mkdir()
    (directory / "labeled").symlink_to(shapes_directory / "labeled")
    write_json(directory / "train.json", document)
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    return directory


def list_labeled_ids(fold):
    datasets = {"TRAIN": "coco/train.json", "TEST": (), "LABEL_FRACTION": 0.25}
    cfg = read_config("semi_coco/10_percent", {"DATASETS": datasets, "SEED": fold})
    return sorted(load_labeled_data(cfg, None).labeled.image_ids)


def test_published_splits_replace_the_seeded_draw(coco_directory):
    assert list_labeled_ids(1) == list_labeled_ids(1) != list_labeled_ids(2)
    write_json(coco_directory / "COCO_supervision.txt", {"25.0": {"1": [4, 1], "3": [0]}})
    assert list_labeled_ids(1) == [3, 6]
    for fold, message in ((2, "no fold 2 of 25%"), (3, "another dataset")):
        with pytest.raises(UserError, match=message):
            list_labeled_ids(fold)
    (coco_directory / "semi_anns").mkdir()
    path = coco_directory / "semi_anns/instances_train2017.1@25.json"
    write_json(path, {"images": [{"id": 9}, {"id": 2}, {"id": 5}]})
    assert list_labeled_ids(1) == [2, 5, 9]
    write_json(path, {"images": [{"id": 99}]})
    with pytest.raises(UserError, match="lacks: 99"):
        list_labeled_ids(1)


def test_study_gives_mean_and_deviation_over_folds(training_overrides, shapes_directory, tmp_path):
    recipe = tmp_path / "mine.yaml"
    recipe.write_text("_BASE_: base/fit\nSELFTRAIN: {ALPHA: 7}\n")
    training_overrides |= SMALL_IMAGES | {
        "STUDY": {"LABEL_FRACTIONS": [0.25], "SEEDS": [1, 2], "RECIPES": [recipe]},
        "DATASETS.UNLABELED": shapes_directory / "labeled",
        "SOLVER.MAX_ITER": 1,
        "SELFTRAIN.MAX_ITER": 1,
    }
    selftrain_det.study("study/semi_coco", training_overrides)
    rows = csv.DictReader((tmp_path / "run/results.csv").read_text().splitlines())
    assert [(x["seed"], x["method"]) for x in rows] == [
        (seed, method) for seed in "12" for method in ("supervised", "mine")
    ]
    student = selftrain_det.load_config(tmp_path / "run/random_S1_0.25_seed2/mine/student")
    assert (student.SELFTRAIN.ALPHA, student.SOLVER.OPTIMIZER) == (7, "sgd")
    assert "standard deviation of 2 seeds" in (tmp_path / "run/report.html").read_text()


def test_shipped_study_plans_every_baseline(capsys):
    selftrain_det.study("study/semi_coco", {"STUDY.SEEDS": [1]}, dry_run=True)
    assert "21 of 21 runs to do" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", ["mean_teacher", "unbiased_teacher", "mixpl", "mixture_thresholds", "count_matching"]
)
def test_ema_recipes_resume_exactly(
    training_overrides, mask_directory, tmp_path, monkeypatch, name
):
    config = f"semi_coco/baselines/{name}"
    training_overrides |= SMALL_IMAGES | (TINY_MASK_OVERRIDES if name == "mixpl" else {})
    training_overrides |= {
        "DATASETS": {"TRAIN": mask_directory / "labeled.json", "TEST": (), "LABEL_FRACTION": 1},
        "DATASETS.UNLABELED_LIMIT": 4,
        "SOLVER": {"MAX_ITER": 1, "EMA_DECAY": 0.5},
        "SELFTRAIN.MAX_ITER": 3,
    }
    selftrain_det.train(config, training_overrides | {"OUTPUT_DIR": tmp_path / "expected"})
    inject_step_callback(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted, match="after step 2.*student"):
        selftrain_det.train(config, training_overrides)
    selftrain_det.train(config, training_overrides)
    actual, expected = (load_model_weights(tmp_path / x / "student") for x in ("run", "expected"))
    assert_same_tensors(actual, expected)
    teacher = load_model_weights(tmp_path / "run/teacher")
    assert not all(np.array_equal(teacher[key], actual[key]) for key in teacher)
