import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import selftrain_det
from support import (
    REPOSITORY_ROOT,
    format_overrides,
    read_json,
    run_cli,
    run_cli_expecting_error,
    save_image,
    write_json,
)


def run_python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )


def build_script_without_module(module):
    """Return a script that runs the CLI as if `module` were not installed."""
    return f"import sys; sys.modules['{module}'] = None; import selftrain_det.__main__"


def test_help_does_not_import_torch():
    assert "pretrain" in run_python("-c", build_script_without_module("torch"), "--help").stdout


def test_missing_detectron2_prints_one_line_error():
    process = run_python(
        "-c", build_script_without_module("detectron2"), "train", "--config-file", "demo"
    )
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert "conda-forge" in process.stderr


def test_missing_coco_error_suggests_demo(tmp_path):
    command = (
        REPOSITORY_ROOT / "tools/train_net.py",
        "--config-file",
        REPOSITORY_ROOT / "configs/selftrain_S4_randinit.yaml",
    )
    process = run_python(
        *command, cwd=tmp_path, env=os.environ | {"DETECTRON2_DATASETS": str(tmp_path)}
    )
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert f"{tmp_path}/coco/annotations" in process.stderr
    assert "demo" in process.stderr


@pytest.mark.parametrize(
    "key, value, hint",
    [
        ("SOLVER.MAX_ITERS", 1, "mean SOLVER.MAX_ITER"),
        ("INPUT.AUGMENT", "S5", "'S4'"),
        ("SOLVER.BASE_LR", "fast", "a number"),
        ("MODEL.BACKBONE.ARCH", "resnet_18", "resnet18"),
        ("MODEL.BACKBONE.INIT", "imagenet++", "tf_efficientnet_b0"),
        ("MODEL.WEIGHTS", "nothing.pth", "no model"),
        ("DATASETS.UNLABELED", "nowhere", "Looked for"),
    ],
)
def test_invalid_override_error_includes_hint(training_overrides, capsys, key, value, hint):
    assert hint in run_cli_expecting_error(
        capsys,
        "train",
        "--config-file",
        "base/paper",
        *format_overrides(training_overrides | {key: value}),
    )


def test_check_counts_images_usable_for_training(shapes_directory, capsys):
    unlabeled_arguments = [
        "--unlabeled",
        shapes_directory / "pool",
        "--unlabeled",
        shapes_directory / "val",
    ]
    run_cli(
        "check",
        shapes_directory / "labeled.json",
        *unlabeled_arguments,
        "--val",
        shapes_directory / "val.json",
        "--json",
    )
    summary = json.loads(capsys.readouterr().out)
    box_count = len(read_json(shapes_directory / "labeled.json")["annotations"])
    assert (summary["images"], summary["boxes"], summary["unlabeled"]) == (12, box_count, 16)
    assert (summary["classes"], len(summary["problems"])) == (["disc", "square", "triangle"], 8)


def test_evaluation_entry_points_agree(teacher_directory, shapes_directory, tmp_path):
    ground_truth_path = shapes_directory / "val.json"
    api_results = selftrain_det.evaluate(
        ground_truth_path, tmp_path / "direct", model=teacher_directory
    )
    run_cli(
        "predict",
        "--model",
        teacher_directory,
        "--images",
        shapes_directory / "val",
        "--output",
        tmp_path,
        "--threshold",
        0.05,
    )
    run_cli(
        "evaluate",
        "--truth",
        ground_truth_path,
        "--predictions",
        tmp_path / "predictions.json",
        "--output",
        tmp_path / "file",
    )
    eval_only_arguments = [
        "--eval-only",
        "DATASETS.TEST",
        ground_truth_path,
        "MODEL.WEIGHTS",
        teacher_directory,
        "OUTPUT_DIR",
        tmp_path / "only",
    ]
    run_cli("train", "--config-file", teacher_directory / "config.yaml", *eval_only_arguments)
    assert api_results["AP"] > 5
    for output_name in ("file", "only"):
        assert read_json(tmp_path / output_name / "results.json")["AP"] == pytest.approx(
            api_results["AP"]
        )
    assert len(list(tmp_path.glob("pictures/*.jpg"))) == 8


def test_predictor_accepts_paths_and_arrays(teacher_directory, shapes_directory):
    predictor, path = selftrain_det.load(teacher_directory), shapes_directory / "val/0000.jpg"
    assert len(predictor(path).boxes)
    assert np.array_equal(predictor(path).boxes, predictor(np.asarray(Image.open(path))).boxes)


def test_predict_writes_only_inside_output_directory(teacher_directory, tmp_path):
    images = [save_image(tmp_path / name / "x.png") for name in ("a/deep/er", "b")]
    selftrain_det.predict(teacher_directory, images, tmp_path / "out")
    assert len(list(tmp_path.rglob("*.jpg"))) == len(list((tmp_path / "out").rglob("*.jpg"))) == 2


def test_contact_sheet_shows_each_augmentation_level(shapes_directory, tmp_path):
    run_cli(
        "augment",
        shapes_directory / "labeled.json",
        "--output",
        tmp_path / "sheet.html",
        "--count",
        3,
        "INPUT.SIZE",
        64,
    )
    assert (tmp_path / "sheet.html").read_text().count("data:image/jpeg") == 12


def test_demo_runs_without_dataset(tmp_path):
    overrides = {"SOLVER.MAX_ITER": 2, "DATASETS.UNLABELED_LIMIT": 4, "SELFTRAIN.THRESHOLD": 0}
    run_cli(
        "demo",
        "--output",
        tmp_path,
        "MODEL.BACKBONE.ARCH",
        "test_resnet",
        *format_overrides(overrides),
    )
    assert list(read_json(tmp_path / "results.json")["models"]) == ["teacher", "student", "control"]


def test_evaluate_compares_with_a_baseline(teacher_directory, shapes_directory, tmp_path, capsys):
    ground_truth = shapes_directory / "val.json"
    perfect = [box | {"score": 1} for box in read_json(ground_truth)["annotations"]]
    baseline = write_json(tmp_path / "perfect.json", perfect)
    arguments = (
        "evaluate",
        "--truth",
        ground_truth,
        "--model",
        teacher_directory,
        "--output",
        tmp_path,
    )
    run_cli(*arguments, "--baseline", baseline)
    results = read_json(tmp_path / "results.json")
    assert results["comparison"]["gain"] == pytest.approx(results["AP"] - 100)
    assert results["comparison"]["interval"][1] < 0
    assert "95% interval" in capsys.readouterr().err
    run_cli(*arguments, "--baseline", teacher_directory)
    assert read_json(tmp_path / "results.json")["comparison"] == {"gain": 0, "interval": [0, 0]}
