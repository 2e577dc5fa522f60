"""Files that release 0.4.0 wrote open and resume with the results that they had in 0.4.0."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import selftrain_det
from release_settings import (
    FIT_ARGUMENTS,
    ONLINE_OVERRIDES,
    PRETRAINING_OVERRIDES,
    ROOT_PLACEHOLDER,
)
from selftrain_det import UserError
from selftrain_det.backbones.stages import TimmBackbone
from selftrain_det.selftraining import ema_teacher, view_pairs


@pytest.fixture(autouse=True)
def _extract_archive(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "release_0_4_0/files.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.rglob("*"):
        if path.suffix in (".json", ".yaml"):
            path.write_text(path.read_text().replace(ROOT_PLACEHOLDER, str(tmp_path)))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def expected():
    return json.loads(Path("expected.json").read_text())


def assert_matches_finished_run(run, file_name="student/model_final.pth"):
    """The tolerance allows for the rounding of another CPU or torch version."""
    actual, expected = (torch.load(f"{x}/{file_name}")["model"] for x in (run, f"{run}_finished"))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_model_gives_the_same_detections(expected):
    detections = selftrain_det.load("teacher")("val/0000.jpg")
    assert detections.labels.tolist() == expected["labels"]
    np.testing.assert_allclose(detections.boxes, expected["boxes"], atol=0.01)
    np.testing.assert_allclose(detections.scores, expected["scores"], atol=1e-4)
    results = selftrain_det.evaluate("val.json", "scores", model="teacher")
    assert results["AP50"] == pytest.approx(expected["AP50"], abs=0.01)


def test_label_store_opens_and_needs_no_relabeling(expected):
    parts = sorted(Path("store").glob("part-*"))
    store = selftrain_det.label("teacher", "pool", "store")
    assert store.read().scores.tolist() == expected["stored_scores"]
    assert sorted(Path("store").glob("part-*")) == parts


def test_interrupted_online_student_resumes(capsys, monkeypatch):
    # Without the three rules that this release lacked, a whole checkpoint gives its final weights.
    monkeypatch.delattr(ema_teacher.OnlineStudent, "compute_pseudo_losses")
    monkeypatch.setattr(ema_teacher, "raise_pseudo_normalizer", lambda batches: batches)
    monkeypatch.setattr(view_pairs, "_CUT_VISIBILITY", 1)
    selftrain_det.train("demo", ONLINE_OVERRIDES)
    assert "resuming at step 2" in capsys.readouterr().err
    assert_matches_finished_run("online")


def test_interrupted_pretraining_resumes(capsys):
    selftrain_det.pretrain("pretrain/byol", PRETRAINING_OVERRIDES)
    assert "resuming at step 2" in capsys.readouterr().err
    assert_matches_finished_run("byol", "network.pth")


def test_backbone_file_loads():
    path = "byol_finished/backbone.safetensors"
    weights = TimmBackbone("micro_resnet", init=path).body.state_dict()
    torch.testing.assert_close(weights, load_file(path), atol=0, rtol=0)


@pytest.mark.parametrize("command", ["fit", "train"])
def test_interrupted_fit_resumes_with_its_plan(command, capsys):
    if command == "fit":
        selftrain_det.fit(output="fit", **FIT_ARGUMENTS)
    else:
        selftrain_det.train("fit/plan.yaml")
    assert "resuming at step 2" in capsys.readouterr().err
    assert_matches_finished_run("fit", "student_1/model_final.pth")


def test_finished_fit_keeps_its_results():
    results = json.loads(Path("fit_finished/results.json").read_text())
    assert selftrain_det.fit(output="fit_finished", **FIT_ARGUMENTS) == results


@pytest.mark.parametrize(
    "change",
    [
        {"DATASETS.TRAIN": "pool.json"},
        {"DATASETS.TEST": "pool.json"},
        {"DATASETS.UNLABELED": ["val", "labeled"]},
        {"SEED": 1},
    ],
)
def test_changed_inputs_are_rejected(change):
    with pytest.raises(UserError, match="a different run"):
        selftrain_det.train("demo", ONLINE_OVERRIDES | change)


def test_changed_budget_is_rejected():
    with pytest.raises(UserError, match="a different run"):
        selftrain_det.fit(output="fit", **FIT_ARGUMENTS | {"budget": "2s"})
