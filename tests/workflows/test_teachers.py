"""`fit --teacher`, with tiny random networks in place of the pre-trained ones."""

import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

import selftrain_det
from selftrain_det import UserError
from selftrain_det.checkpoint.model_file import load_for_training
from selftrain_det.config import loading
from selftrain_det.config.keys import flatten
from selftrain_det.modeling import build_detector
from selftrain_det.planning import schedule, teacher_search, trials
from selftrain_det.planning.candidates import parse_teacher
from selftrain_det.planning.cross_validation import Folds, OutOfFoldScorer
from selftrain_det.selftraining.stage_schedule import StageSchedule
from selftrain_det.workflows import fit
from support import (
    NO_DOWNLOAD_OVERRIDES,
    TINY_VIT_OVERRIDES,
    assert_same_detections,
    assert_same_tensors,
    compile_for_openvino,
    load_model_weights,
    read_json,
    save_tiny_hub_detector,
)

FUSED_WEIGHTS = {"hub_detector": 1.0, "frozen_vit": 0.5}


def use_tiny_recipes(patch, directory):
    """Replace the shipped recipes' networks and lengths."""
    configs = shutil.copytree(loading.get_shipped_config_directory(), directory / "configs")
    hub = {"NAME": str(save_tiny_hub_detector(directory / "hub")), "SIZE": 64}
    lengths = {"SOLVER.MAX_ITER": 40, "SOLVER.WARMUP_ITERS": 2, "SELFTRAIN.MAX_ITER": 100}
    for name, overrides in {
        "hub_detector": TINY_VIT_OVERRIDES | {"MODEL.HUB": hub},
        "fit_frozen": TINY_VIT_OVERRIDES | lengths | {"INPUT.SCALE_RANGE": [1, 1.4]},
        "fit": {"MODEL.BACKBONE": {"ARCH": "test_resnet", "INIT": "random"}} | lengths,
    }.items():
        path = configs / f"base/{name}.yaml"
        path.write_text(yaml.dump(flatten(yaml.safe_load(path.read_text())) | flatten(overrides)))
    patch.setattr(loading, "get_shipped_config_directory", lambda: configs)
    patch.setattr(fit, "plan_flips", lambda _: "horizontal")
    patch.setattr(trials, "_MAX_VIEWS_PER_IMAGE", 2)
    patch.setattr(teacher_search, "_SHORT_TRIAL", (1, 10))
    patch.setattr(teacher_search, "_LONG_TRIAL", (1, 10))


def run_fit(shapes_directory, output, **options):
    paths = shapes_directory / "labeled.json", shapes_directory / "pool", output
    return selftrain_det.fit(*paths, val=shapes_directory / "val.json", **options)


@pytest.fixture(scope="module")
def fused_run(shapes_directory, tmp_path_factory):
    """A run whose teacher has two members, and the images that the search trained and scored on."""
    directory, splits = tmp_path_factory.mktemp("fused"), []
    train, detect = Folds.train, Folds.detect

    def record_training(self, cfg, indices, title):
        model = train(self, cfg, indices, title)
        model.training_paths = {self.labeled.get_path(index) for index in indices}
        return model

    def record_scoring(self, models, title):
        for fold, model in enumerate(models):
            scored = {self.labeled.get_path(index) for index in self.get_held_out(fold)}
            splits.append((model.training_paths, scored))
        return detect(self, models, title)

    with pytest.MonkeyPatch.context() as patch:
        use_tiny_recipes(patch, directory)
        patch.setattr(Folds, "train", record_training)
        patch.setattr(Folds, "detect", record_scoring)
        patch.setattr(OutOfFoldScorer, "select_weights", lambda _: FUSED_WEIGHTS)
        patch.setattr(teacher_search, "_SHORT_MARGIN", 1e9)
        overrides = {"SELFTRAIN.THRESHOLD": 0, "SELFTRAIN.ROUNDS": 2}
        results = run_fit(shapes_directory, directory / "run", overrides=overrides)
        assert run_fit(shapes_directory, directory / "run", overrides=overrides) == results
    return directory / "run", results, splits


def test_search_scores_only_labeled_images_that_it_did_not_train_on(fused_run, shapes_directory):
    *_, splits = fused_run
    assert len(splits) == 3 + 3 + 1
    for trained, scored in splits:
        assert scored and trained.isdisjoint(scored)
        assert trained | scored == set(shapes_directory.glob("labeled/*"))


def test_results_list_every_model_and_both_gains(fused_run):
    run, results, _ = fused_run
    aps = {name: metrics["AP"] for name, metrics in results["models"].items()}
    labels_only = ["teacher", "control", "base", "hub_detector", "control_ensemble"]
    assert set(aps) == {*labels_only, "student", "student_ensemble"}
    assert read_json(run / "latency.json").keys() == aps.keys()
    verdict = results["verdict"]
    assert verdict["student_gain"] == pytest.approx(aps["student"] - aps["control"])
    best = max(aps["student"], aps["student_ensemble"]) - max(map(aps.get, labels_only))
    assert verdict["gain"] == pytest.approx(best)
    assert results["AP"] == max(aps.values())
    assert "candidates/hub_detector" in (run / "report.html").read_text()


@pytest.mark.parametrize("name", ["teacher", "student_ensemble"])
def test_ensemble_file_alone_gives_the_reported_metrics(
    fused_run, shapes_directory, tmp_path, name
):
    run, results, _ = fused_run
    copy = shutil.copytree(run / name, tmp_path / name)
    metrics = selftrain_det.evaluate(shapes_directory / "val.json", tmp_path / "scores", model=copy)
    assert metrics["AP50"] > 0
    for key in ("AP", "AP50", "AR100"):
        assert metrics[key] == pytest.approx(results["models"][name][key], abs=0.05)


def test_ensemble_exports_and_runs_in_detectron2(fused_run, shapes_directory, tmp_path):
    from detectron2.engine import DefaultPredictor

    onnxruntime = pytest.importorskip("onnxruntime")
    ensemble = fused_run[0] / "student_ensemble"
    image = np.asarray(Image.open(shapes_directory / "val/0000.jpg"))[:56]
    expected = selftrain_det.load(ensemble)(image)
    instances = DefaultPredictor(selftrain_det.load_config(ensemble))(image[..., ::-1])["instances"]
    np.testing.assert_allclose(instances.scores[:5], expected.scores[:5], atol=1e-3)
    selftrain_det.export(ensemble, tmp_path / "model.onnx")
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"image": image})
    for result in (tuple(outputs), compile_for_openvino(tmp_path / "model.onnx")(image)):
        assert_same_detections(result, expected, score_threshold=expected.scores[5])


def test_training_starts_from_the_student_of_a_fused_run(fused_run, training_overrides):
    run = fused_run[0]
    detector = build_detector(selftrain_det.load_config(run / "base"))
    load_for_training(detector, run, selftrain_det.load(run / "base").classes)
    assert_same_tensors(detector.state_dict(), load_model_weights(run / "student"))
    with pytest.raises(UserError, match="is an ensemble"):
        start = {"MODEL.WEIGHTS": fused_run[0] / "teacher"}
        selftrain_det.train("base/paper", training_overrides | start)


def test_interrupted_run_resumes_exactly_after_a_move(
    fused_run, shapes_directory, tmp_path, monkeypatch
):
    original, results, _ = fused_run
    run = shutil.copytree(original, tmp_path / "run")
    for name in ("student", "student_ensemble"):
        shutil.rmtree(run / name)
    (run / "results.json").unlink()
    use_tiny_recipes(monkeypatch, tmp_path)
    monkeypatch.setattr(Folds, "train", None)
    overrides = {"SELFTRAIN.THRESHOLD": 0, "SELFTRAIN.ROUNDS": 2}
    assert run_fit(shapes_directory, run, overrides=overrides) == results
    assert_same_tensors(
        load_model_weights(run / "student"), load_model_weights(original / "student")
    )
    with pytest.raises(UserError, match="different run"):
        run_fit(shapes_directory, run, budget="5m", overrides=overrides)


def test_shortened_labeling_resumes_on_the_same_images(shapes_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "MIN_TEACHER_STEPS", 0)
    monkeypatch.setattr(schedule, "_MIN_STUDENT_STEPS", 0)
    monkeypatch.setattr(schedule, "_MIN_STEPS", 20)
    monkeypatch.setattr(StageSchedule, "_compute_scale", lambda *_: 0.5)
    options = {"budget": "1s", "overrides": [*NO_DOWNLOAD_OVERRIDES, "SELFTRAIN.THRESHOLD", 0]}
    results = run_fit(shapes_directory, tmp_path, **options)
    assert read_json(tmp_path / "labels/store.json")["pool_size"] == 16 / 2
    expected = load_model_weights(tmp_path / "student")
    for name in ("student", "labels_2"):
        shutil.rmtree(tmp_path / name)
    (tmp_path / "results.json").unlink()
    monkeypatch.setattr(StageSchedule, "_compute_scale", None)
    assert run_fit(shapes_directory, tmp_path, **options) == results
    assert_same_tensors(load_model_weights(tmp_path / "student"), expected)


def test_fine_tuned_student_continues_from_its_trial(shapes_directory, tmp_path, monkeypatch):
    use_tiny_recipes(monkeypatch, tmp_path)
    monkeypatch.setattr(teacher_search, "_SHORT_MARGIN", 0)
    monkeypatch.setattr(teacher_search, "_LONG_MARGIN", 0)
    monkeypatch.setattr(schedule, "MIN_TEACHER_STEPS", 0)
    options = {"teacher": tmp_path / "hub", "overrides": {"SELFTRAIN.MAX_ITER": 2}}
    results = run_fit(shapes_directory, tmp_path / "run", **options)
    cfg = selftrain_det.load_config(tmp_path / "run/plan.yaml")
    assert "candidates/fine_tuned" in cfg.MODEL.WEIGHTS and cfg.FUSION.WEIGHTS == (0, 1)
    assert results["models"]["teacher"] == results["models"]["hub_detector"]


def test_unreachable_weights_are_one_note_unless_required(shapes_directory, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError("offline")

    use_tiny_recipes(monkeypatch, tmp_path)
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", fail)
    results = run_fit(shapes_directory, tmp_path / "run", overrides={"SELFTRAIN.ROUNDS": 0})
    assert sum("hf download" in note for note in results["notes"]) == 1
    with pytest.raises(UserError, match="hf download owner/name"):
        run_fit(shapes_directory, tmp_path / "required", teacher="owner/name")


def test_run_as_teacher_of_another_architecture(teacher_directory, shapes_directory, tmp_path):
    overrides = [*NO_DOWNLOAD_OVERRIDES, "SOLVER.MAX_ITER", 2, "SELFTRAIN.MAX_ITER", 2]
    results = run_fit(shapes_directory, tmp_path, teacher=teacher_directory, overrides=overrides)
    assert list(results["models"]) == ["teacher", "student", "control"]
    store = read_json(tmp_path / "labels/store.json")
    assert store["teacher_path"] == str(teacher_directory / "model_final.pth")


@pytest.mark.parametrize(
    "teacher, overrides, names, init",
    [
        ("auto", {"SEED": 1, "MODEL.DEVICE": "cpu"}, ["hub", "frozen", "fine_tuned"], None),
        ("auto", {"MODEL.BACKBONE.INIT": "random"}, [], None),
        ("auto", {"SELFTRAIN.IGNORE_BAND": 1}, [], None),
        ("owner/name", {"MODEL.BACKBONE.INIT": "random"}, ["hub"], None),
        ("resnet50", {}, [], "imagenet"),
        ("timm/resnet50.a1_in1k", {}, [], "resnet50.a1_in1k"),
        ("vit_small_patch14_dinov2", {}, ["frozen"], "vit_small_patch14_dinov2.lvd142m"),
    ],
)
def test_teacher_names(teacher, overrides, names, init):
    request = parse_teacher(teacher, overrides, "cpu")
    assert [candidate.type for candidate in request.candidates] == names
    assert request.default.overrides.get("MODEL.BACKBONE.INIT") == init


@pytest.mark.parametrize("teacher, hint", [("resnet05", "resnet50"), ("./missing", "existing run")])
def test_unknown_teacher_is_rejected(teacher, hint):
    with pytest.raises(UserError, match=hint):
        parse_teacher(teacher, {}, "cpu")


def test_second_round_refits_the_teachers_members(fused_run, shapes_directory, tmp_path):
    labeled = [shapes_directory / "labeled.json", shapes_directory / "pool.json"]
    options = {"val": shapes_directory / "val.json", "overrides": {"SOLVER.MAX_ITER": 2}}
    results = selftrain_det.fit(labeled, output=tmp_path, init_from=fused_run[0], **options)
    assert set(results["models"]) == {"teacher", "base", "hub_detector"}
    old, new = (load_model_weights(x / "candidates/hub_detector") for x in (fused_run[0], tmp_path))
    changed = {key.partition(".")[0] for key in old if not old[key].equal(new[key])}
    assert changed == {"classifier"}
