"""Commands keep finished work when files change, and never overwrite another command's output."""

import shutil
import signal

import pytest
import torch

import selftrain_det
from selftrain_det import UserError
from selftrain_det.report import drawing
from selftrain_det.selftraining.store import LabelStore
from support import (
    format_overrides,
    inject_step_callback,
    read_json,
    run_cli,
    run_cli_expecting_error,
    save_image,
    start_cli_process,
    wait_until,
)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_run_continues_after_pool_files_are_deleted_and_added(
    training_overrides, unlabeled_directory, tmp_path, monkeypatch, is_interrupted
):
    store = LabelStore(tmp_path / "run/labels")

    def change_pool():
        if store.exists and (unlabeled_directory / "0003.jpg").exists():
            for index in range(4):
                (unlabeled_directory / f"000{index}.jpg").unlink()
            save_image(unlabeled_directory / "new.jpg")
            if is_interrupted:
                raise KeyboardInterrupt

    inject_step_callback(monkeypatch, 0, change_pool)
    overrides = training_overrides | {
        "DATASETS.UNLABELED": unlabeled_directory,
        "SELFTRAIN.MAX_ITER": 12,
    }
    overrides |= {"DATALOADER.NUM_WORKERS": 0}
    if is_interrupted:
        with pytest.raises(KeyboardInterrupt):
            selftrain_det.train("base/paper", overrides)
    results = selftrain_det.train("base/paper", overrides)
    assert "student" in results["models"]
    assert (unlabeled_directory / "new.jpg").exists() and len(store.read()) == 16
    assert selftrain_det.train("base/paper", overrides) == results


def test_another_pool_is_another_run(training_overrides, unlabeled_directory):
    overrides = training_overrides | {"DATASETS.UNLABELED": unlabeled_directory}
    selftrain_det.train("base/paper", overrides)
    for index, path in enumerate(sorted(unlabeled_directory.iterdir())):
        save_image(path, index)
    with pytest.raises(UserError, match="different run"):
        selftrain_det.train("base/paper", overrides)


def test_evaluate_keeps_the_output_of_predict(teacher_directory, shapes_directory, tmp_path):
    selftrain_det.predict(teacher_directory, shapes_directory / "val", tmp_path, threshold=0.05)
    content = (tmp_path / "predictions.json").read_bytes()
    for _ in range(2):
        selftrain_det.evaluate(shapes_directory / "val.json", tmp_path, model=teacher_directory)
    assert (tmp_path / "predictions.json").read_bytes() == content
    assert sorted(x.stem for x in tmp_path.glob("pred*")) == ["predictions", "predictions_2"]


def test_predict_writes_the_rest_and_resumes(
    teacher_directory, unlabeled_directory, tmp_path, monkeypatch
):
    shutil.copy(unlabeled_directory / "0000.jpg", unlabeled_directory / f"{'x' * 250}.png")
    (unlabeled_directory / "broken.jpg").write_bytes(b"not an image")
    read_image, output = drawing.read_image, tmp_path / "predicted"

    def read_all_but_one(path, *arguments, **options):
        if path.name == "0005.jpg":
            raise ValueError("simulated failure")
        return read_image(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(drawing, "read_image", read_all_but_one)
        selftrain_det.predict(teacher_directory, unlabeled_directory, output)
    assert len(read_json(output / "predictions.json")["images"]) == 17
    assert len(list(output.glob("pictures/*.jpg"))) == 16
    times = {path: path.stat().st_mtime_ns for path in output.glob("pictures/*.jpg")}
    selftrain_det.predict(teacher_directory, unlabeled_directory, output)
    assert len(list(output.glob("pictures/*.jpg"))) == 17
    assert times == {path: path.stat().st_mtime_ns for path in times}


def test_predict_keeps_edited_predictions(teacher_directory, unlabeled_directory, tmp_path):
    selftrain_det.predict(teacher_directory, unlabeled_directory, tmp_path / "predicted")
    (tmp_path / "predicted/predictions.json").write_text("{}")
    with pytest.raises(UserError, match="other predictions"):
        selftrain_det.predict(teacher_directory, unlabeled_directory, tmp_path / "predicted")
    assert read_json(tmp_path / "predicted/predictions.json") == {}


def test_drawings_inside_the_pool_are_not_pool_images(
    teacher_directory, shapes_directory, unlabeled_directory
):
    selftrain_det.predict(teacher_directory, unlabeled_directory, unlabeled_directory / "predicted")
    data = selftrain_det.check(shapes_directory / "labeled.json", unlabeled=unlabeled_directory)
    assert len(data.unlabeled) == 16 and not data.problems


def test_yolo_export_of_a_moved_pool(teacher_directory, unlabeled_directory, tmp_path):
    (project := tmp_path / "project").mkdir()
    selftrain_det.label(
        teacher_directory, unlabeled_directory.rename(project / "pool"), project / "store"
    )
    project = project.rename(tmp_path / "moved")

    def count_exported_images(name, **options):
        selftrain_det.export_labels(project / "store", tmp_path / name, format="yolo", **options)
        return sum(path.is_file() for path in (tmp_path / name).rglob("*.jpg"))

    assert count_exported_images("with_store") == 16
    (project / "pool").rename(tmp_path / "elsewhere")
    with pytest.raises(UserError, match="--images"):
        count_exported_images("missing")
    assert not (tmp_path / "missing").exists()
    assert count_exported_images("found", images=tmp_path / "elsewhere") == 16


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_out_of_memory_is_one_message(training_overrides, monkeypatch, capsys, allocate):
    inject_step_callback(monkeypatch, 1, lambda: allocate(2**50))
    arguments = "train", "--config-file", "base/paper", *format_overrides(training_overrides)
    assert "Out of memory" in run_cli_expecting_error(capsys, *arguments).splitlines()[-1]


def test_sigterm_stops_two_ranks_with_status_143(training_overrides, tmp_path):
    overrides = format_overrides(training_overrides | {"SOLVER.MAX_ITER": 100_000})
    process = start_cli_process("train", "--config-file", "base/paper", "--num-gpus", 2, *overrides)
    metrics = tmp_path / "run/teacher/metrics.json"
    wait_until(lambda: metrics.exists() and metrics.stat().st_size, process)
    process.send_signal(signal.SIGTERM)
    stderr = process.communicate()[1]
    assert process.returncode == 143
    assert "Traceback" not in stderr and stderr.count("Stopped") == 1
    assert list((tmp_path / "run/teacher").glob("*.pth"))


def test_fixed_size_model_at_another_size_is_one_message(
    classification_directory, tmp_path, capsys
):
    overrides = {"MODEL.BACKBONE.ARCH": "mixer_s32_224", "INPUT.SIZE": 32}
    overrides |= {"SOLVER.MAX_ITER": 1, "OUTPUT_DIR": tmp_path}
    overrides |= {"DATASETS.TRAIN": classification_directory, "SOLVER.IMS_PER_BATCH": 4}
    arguments = "pretrain", "--config-file", "pretrain/simclr", *format_overrides(overrides)
    assert "Set INPUT.SIZE 224" in run_cli_expecting_error(capsys, *arguments)
    run_cli(*arguments, "INPUT.SIZE", 224)
    assert (tmp_path / "backbone.safetensors").exists()
