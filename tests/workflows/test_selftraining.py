import shutil
from functools import partial

import pytest
import torch

import selftrain_det
from selftrain_det import UserError
from selftrain_det.engine import stage
from selftrain_det.selftraining import ema_teacher, recipe
from selftrain_det.selftraining.guard import CollapseError
from support import (
    assert_same_tensors,
    inject_step_callback,
    load_model_weights,
    read_json,
    save_image,
)

ARCHITECTURES = ["RetinaNet", "GeneralizedRCNN"]


@pytest.fixture
def recorded_streams(monkeypatch):
    """Records the dataset and batch size of every stream that a stage builds."""
    streams, build_stream = [], stage.build_detection_stream

    def record_stream(dataset, cfg, batch_size, *arguments):
        streams.append((dataset, batch_size))
        return build_stream(dataset, cfg, batch_size, *arguments)

    for module in (stage, recipe):
        monkeypatch.setattr(module, "build_detection_stream", record_stream)
    return streams


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_multiple_rounds_with_control(
    training_overrides, shapes_directory, tmp_path, recorded_streams, architecture
):
    unlabeled_directory = shutil.copytree(shapes_directory / "pool", tmp_path / "pool")
    shutil.copy(shapes_directory / "val/0003.jpg", unlabeled_directory / "renamed.jpg")
    training_overrides |= {
        "MODEL.META_ARCHITECTURE": architecture,
        "DATASETS": {"LABEL_FRACTION": 0.5, "UNLABELED": unlabeled_directory},
        "SELFTRAIN": {"ROUNDS": 2, "CONTROL": True},
    }
    results, run_directory = selftrain_det.train("base/paper", training_overrides), tmp_path / "run"
    teacher, control, pseudo, student, _, _ = recorded_streams
    assert len(teacher[0]) == 6
    assert teacher[0].names == student[0].names == control[0].names
    assert len(pseudo[0]) == 16
    assert control[1] == student[1] + pseudo[1]
    assert selftrain_det.load_config(run_directory / "control").SOLVER.MAX_ITER > 4
    assert list(results["models"]) == ["teacher", "student", "control"]
    assert results["AP"] == max(model["AP"] for model in results["models"].values())
    assert_same_tensors(
        load_model_weights(run_directory), load_model_weights(run_directory / results["delivered"])
    )
    assert results["verdict"]["sentence"] in (run_directory / "report.html").read_text()
    stores = [read_json(run_directory / name / "store.json") for name in ("labels", "labels_2")]
    assert stores[1]["teacher_path"] == str(run_directory / "student_1/model_final.pth")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_guard_restores_last_good_weights(training_overrides, tmp_path, monkeypatch, architecture):
    checks = iter([None])

    def fail_after_first_check(*_):
        if next(checks, "exhausted"):
            raise CollapseError("pseudo boxes per image fell")

    monkeypatch.setattr(ema_teacher, "WINDOW_SIZE", 4)
    monkeypatch.setattr(ema_teacher, "require_no_collapse", fail_after_first_check)
    training_overrides |= {"MODEL.META_ARCHITECTURE": architecture, "SOLVER.EMA_DECAY": 0.9}
    training_overrides |= {"SELFTRAIN": {"ONLINE": True, "START": "teacher", "GUARD": True}}
    training_overrides |= {"SOLVER.CHECKPOINT_PERIOD": 1}
    student_directory, ema_weights = tmp_path / "run/student", {}

    def record_ema_weights(step):
        if (checkpoint := student_directory / "checkpoint.pth").exists():
            ema_weights[step] = {
                key.removeprefix("average.model."): tensor
                for key, tensor in torch.load(checkpoint)["method"].items()
                if key.startswith("average.model.")
            }

    # The guard passes at the start of step 1, and fails at the start of step 3.
    for step in (1, 3):
        inject_step_callback(monkeypatch, step, partial(record_ema_weights, step))
    (note,) = selftrain_det.train("base/paper", training_overrides)["notes"]
    assert "step 3 and kept its last good model: pseudo boxes per image fell" in note
    restored_weights = load_model_weights(student_directory)
    assert_same_tensors(restored_weights, ema_weights[1])
    for other_weights in (load_model_weights(tmp_path / "run/teacher"), ema_weights[3]):
        assert any(not torch.equal(restored_weights[key], x) for key, x in other_weights.items())


def test_no_pseudo_boxes_raises_and_teacher_is_reused(training_overrides, tmp_path):
    with pytest.raises(UserError, match=r"(?s)before the student.*0\.0-0\.1.*SELFTRAIN.THRESHOLD"):
        selftrain_det.train("base/paper", training_overrides | {"SELFTRAIN.THRESHOLD": 0.99})
    assert not (tmp_path / "run/student").exists()
    modification_time = (tmp_path / "run/teacher/model_final.pth").stat().st_mtime_ns
    assert "student" in selftrain_det.train("base/paper", training_overrides)["models"]
    assert (tmp_path / "run/teacher/model_final.pth").stat().st_mtime_ns == modification_time


def test_unrelated_unlabeled_images_deliver_supervised_model(
    teacher_directory, shapes_directory, tmp_path
):
    for index in range(8):
        save_image(tmp_path / f"pool/{index}.png", index, (64, 64))
    overrides = {
        "DATASETS": {"TEST": shapes_directory / "val.json", "UNLABELED": tmp_path / "pool"},
        "SELFTRAIN": {"TEACHER": teacher_directory, "MAX_ITER": 20, "GUARD": True},
        "OUTPUT_DIR": tmp_path / "run",
    }
    results = selftrain_det.train(teacher_directory / "config.yaml", overrides)
    assert results["verdict"]["outcome"] != "helped"
    assert results["AP"] >= results["models"]["control"]["AP"] > 0
    source_directories = {"teacher": teacher_directory, "control": tmp_path / "run/control"}
    assert results["delivered"] in source_directories, results["models"]
    assert results["AP"] == results["models"][results["delivered"]]["AP"]
    expected_weights = load_model_weights(source_directories[results["delivered"]])
    assert_same_tensors(load_model_weights(tmp_path / "run"), expected_weights)


def test_output_directory_rejects_different_run(training_overrides, tmp_path):
    results = selftrain_det.train("base/paper", training_overrides)
    assert selftrain_det.train("base/paper", training_overrides) == results
    with pytest.raises(UserError, match="different run: SEED was 0 and is now 1"):
        selftrain_det.train("base/paper", training_overrides | {"SEED": 1})
    save_image(tmp_path / "pool/a.png")
    with pytest.raises(UserError, match="the pool has changed"):
        selftrain_det.train(
            "base/paper", training_overrides | {"DATASETS.UNLABELED": tmp_path / "pool"}
        )
    with pytest.raises(UserError, match="results of another job"):
        selftrain_det.train(
            "base/paper", training_overrides | {"OUTPUT_DIR": tmp_path / "run/teacher"}
        )
