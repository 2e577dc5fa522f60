import shutil
from pathlib import Path

import pytest
from PIL import Image

import selftrain_det
from selftrain_det import UserError
from selftrain_det.selftraining.store import LabelStore
from support import (
    NO_DOWNLOAD_OVERRIDES,
    read_json,
    run_cli,
    run_cli_expecting_error,
    write_json,
)


def test_fit_holds_out_validation_and_reuses_plan(shapes_directory, tmp_path, capsys):
    paths = shapes_directory / "labeled.json", shapes_directory / "pool", tmp_path
    run_cli(
        "fit",
        "--labeled",
        paths[0],
        "--unlabeled",
        paths[1],
        "--output",
        tmp_path,
        "--budget",
        "1s",
        *NO_DOWNLOAD_OVERRIDES,
    )
    stderr, results = capsys.readouterr().err, read_json(tmp_path / "results.json")
    assert "2 labeled images were held out" in stderr.split("Plan, written to")[0]
    assert "no shorter run" in stderr
    assert results["verdict"]["outcome"] == "cannot tell"
    assert list(results["models"]) == ["teacher"]
    assert any("give --budget" in note for note in results["notes"])
    split = read_json(tmp_path / "split.json")
    assert len(split["validation"]) == 2
    assert sorted(split["train"] + split["validation"]) == sorted(
        map(str, shapes_directory.glob("labeled/*"))
    )
    other_workers = [*NO_DOWNLOAD_OVERRIDES, "DATALOADER.NUM_WORKERS", "3"]
    assert selftrain_det.fit(*paths, budget="1s", overrides=other_workers) == results
    assert selftrain_det.fit(*paths, budget="1s", overrides=NO_DOWNLOAD_OVERRIDES) == results
    assert selftrain_det.train(tmp_path / "plan.yaml") == results
    plan = (tmp_path / "plan.yaml").read_text()
    with pytest.raises(UserError, match="different run"):
        selftrain_det.fit(*paths, budget="2s", overrides=NO_DOWNLOAD_OVERRIDES)
    assert (tmp_path / "plan.yaml").read_text() == plan


def test_fit_uses_images_of_given_store(teacher_directory, shapes_directory, tmp_path, monkeypatch):
    unused_directory, run_directory = shapes_directory / "pool", tmp_path / "run"
    stored_paths = [Path(shutil.copy(unused_directory / f"000{n}.jpg", tmp_path)) for n in range(3)]
    selftrain_det.label(teacher_directory, stored_paths, tmp_path / "store")
    opened_paths, open_image = set(), Image.open

    def record_path(file, *arguments, **options):
        opened_paths.add(file.name)
        return open_image(file, *arguments, **options)

    monkeypatch.setattr(Image, "open", record_path)
    overrides = [*NO_DOWNLOAD_OVERRIDES, "SELFTRAIN.LABELS", str(tmp_path / "store")]
    paths = shapes_directory / "labeled.json", unused_directory, run_directory
    results = selftrain_det.fit(*paths, budget="1s", overrides=overrides)
    assert opened_paths >= set(map(str, stored_paths))
    assert opened_paths.isdisjoint(map(str, unused_directory.iterdir()))
    # Round 1 reads the given store, and round 2 labels the same images again.
    assert "student" in results["models"]
    assert not (run_directory / "labels").exists()
    relabeled = LabelStore(run_directory / "labels_2").read()
    assert [relabeled.get_path(index) for index in range(len(relabeled))] == stored_paths
    assert selftrain_det.train(run_directory / "plan.yaml") == results


def test_student_settings_do_not_block_a_labels_only_plan(shapes_directory, tmp_path):
    paths = shapes_directory / "labeled.json", shapes_directory / "pool", tmp_path
    overrides = [*NO_DOWNLOAD_OVERRIDES, "SELFTRAIN.THRESHOLD", "0.3", "SELFTRAIN.ROUNDS", "3"]
    results = selftrain_det.fit(*paths, budget="1s", overrides=overrides)
    assert list(results["models"]) == ["teacher"]
    assert selftrain_det.fit(*paths, budget="1s", overrides=overrides) == results
    assert selftrain_det.train(tmp_path / "plan.yaml") == results


def test_repeated_data_options_add_up(shapes_directory, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(shapes_directory)
    run_cli(
        *["fit", "--labeled", "labeled.json", "--labeled", "val.json", "--output", tmp_path],
        *["--unlabeled", "pool/0000.jpg", "--unlabeled", "pool/0001.jpg", *NO_DOWNLOAD_OVERRIDES],
        *["SOLVER.MAX_ITER", 2, "SELFTRAIN.MAX_ITER", 2],
    )
    assert sum(map(len, read_json(tmp_path / "split.json").values())) == 12 + 8
    assert "Unlabeled: 2 images" in capsys.readouterr().err


def test_repeated_single_option_is_rejected(capsys):
    with pytest.raises(SystemExit):
        run_cli("check", "a", "--images", "b", "--images", "c")
    assert "--images takes one value" in capsys.readouterr().err


def test_validation_set_without_boxes_fails_before_training(shapes_directory, tmp_path, capsys):
    document = read_json(shapes_directory / "val.json") | {"annotations": []}
    message = run_cli_expecting_error(
        capsys,
        *["fit", "--labeled", shapes_directory / "labeled.json", "--output", tmp_path / "run"],
        *["--val", write_json(tmp_path / "val.json", document), "--images", shapes_directory],
        *["--unlabeled", shapes_directory / "pool", *NO_DOWNLOAD_OVERRIDES],
    )
    assert "val.json" in message and "box" in message
    assert not (tmp_path / "run").exists()


def test_unlabeled_limit_applies_after_exclusions(shapes_directory, training_overrides, tmp_path):
    datasets = {"DATASETS.UNLABELED": shapes_directory / "labeled", "DATASETS.LABEL_FRACTION": 0.5}
    selftrain_det.train(
        "base/paper", training_overrides | datasets | {"DATASETS.UNLABELED_LIMIT": 6}
    )
    assert len(LabelStore(tmp_path / "run/labels").read()) == 6
