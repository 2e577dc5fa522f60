import shutil

import numpy as np
import pytest
import torch

import selftrain_det
from selftrain_det.checkpoint.model_file import SavedModel, load_for_training
from selftrain_det.modeling import build_detector
from selftrain_det.selftraining.store import LabelStore
from selftrain_det.utils.errors import UserError
from support import (
    NO_DOWNLOAD_OVERRIDES,
    build_tiny_config,
    generate_sample,
    load_model_weights,
    read_json,
    read_metrics,
    write_json,
)

SHORT = ["SOLVER.MAX_ITER", 6, "SELFTRAIN.MAX_ITER", 2, "SELFTRAIN.ROUNDS", 1]


@pytest.fixture(scope="module")
def first_run(shapes_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    overrides = [*NO_DOWNLOAD_OVERRIDES, *SHORT, "SELFTRAIN.THRESHOLD", 0, "TEST.EVAL_PERIOD", 2]
    paths = shapes_directory / "labeled.json", shapes_directory / "pool", directory
    selftrain_det.fit(*paths, overrides=overrides)
    return directory


def test_suggestions_are_few_and_have_the_delivered_models_boxes(first_run):
    paths = (first_run / "label_next.txt").read_text().splitlines()
    drafts = LabelStore(first_run / "label_next")
    assert sorted(paths) == [str(drafts.read().get_path(n)) for n in range(4)]
    assert drafts.manifest["teacher"] == SavedModel.read(first_run).compute_fingerprint()


def test_run_exports_the_delivered_models_labels(first_run, tmp_path):
    selftrain_det.export_labels(first_run, tmp_path / "a.json")
    store = LabelStore(first_run / "labels_delivered")
    assert store.manifest["teacher"] == SavedModel.read(first_run).compute_fingerprint()
    assert len(read_json(tmp_path / "a.json")["images"]) == 16


def test_one_threshold_serves_every_command(training_overrides, teacher_directory, tmp_path):
    overrides = {"MODEL.WEIGHTS": teacher_directory, "SOLVER.MAX_ITER": 1, "OUTPUT_DIR": tmp_path}
    overrides["DATASETS.TEST"] = validation = training_overrides["DATASETS.TEST"]
    point = selftrain_det.train(teacher_directory / "config.yaml", overrides)["operating_point"]
    threshold, images = point["threshold"], validation.with_suffix("")
    assert threshold not in (0.3, 0.5)
    assert selftrain_det.load(tmp_path).threshold == threshold
    assert f"<b>{threshold:g}</b>" in (tmp_path / "report.html").read_text()
    assert "No background image was seen" in (tmp_path / "report.html").read_text()
    selftrain_det.predict(tmp_path, images, tmp_path / "out")
    scores = selftrain_det.label(tmp_path, images, tmp_path / "store").read().scores
    selftrain_det.export_labels(tmp_path / "store", tmp_path / "a.json")
    exported = [x["score"] for x in read_json(tmp_path / "a.json")["annotations"]]
    assert sorted(exported) == sorted(scores[scores >= np.float32(threshold)])
    predicted = tmp_path / "out/predictions.json"
    assert min(x["score"] for x in read_json(predicted)["annotations"]) >= threshold
    results = selftrain_det.evaluate(validation, tmp_path / "scores", predictions=predicted)
    assert results["operating_point"]["recall"] == pytest.approx(point["recall"])


def test_every_evaluation_is_logged_and_drawn(first_run):
    steps = [x["iteration"] + 1 for x in read_metrics(first_run / "teacher") if "bbox/AP" in x]
    assert steps == [2, 4, 6]
    page = (first_run / "report.html").read_text()
    assert all(x in page for x in ("Training loss", "Validation AP", "Confusion matrix", "Missed:"))


@pytest.mark.parametrize("is_override", [False, True])
def test_second_round_keeps_the_weights_and_never_validates_on_trained_images(
    first_run, shapes_directory, tmp_path, is_override
):
    moved = shutil.copytree(shapes_directory, tmp_path / "moved")
    document = read_json(moved / "pool.json")
    document["categories"][0]["name"] = "new"
    for box in document["annotations"]:  # Smaller boxes would be planned another pyramid.
        box["bbox"][2:] = 4, 4
    labeled = [moved / "labeled.json", write_json(moved / "more.json", document)]
    overrides = {"SOLVER.MAX_ITER": 1, "SOLVER.BASE_LR": 1e-9}
    options = {"overrides": overrides | {"MODEL.WEIGHTS": str(first_run)}}
    options = options if is_override else {"overrides": overrides, "init_from": first_run}
    results = selftrain_det.fit(labeled, output=tmp_path / "run", **options)
    assert selftrain_det.fit(labeled, output=tmp_path / "run", **options) == results
    old, new = (read_json(x / "split.json") for x in (first_run, tmp_path / "run"))
    old_names, new_names = (
        {x.split("/", x.count("/") - 1)[-1] for x in y["validation"]} for y in (old, new)
    )
    assert old_names < new_names
    assert all(name.startswith("pool/") for name in new_names - old_names)
    key = "head.bbox_pred.weight"
    torch.testing.assert_close(*(load_model_weights(x)[key] for x in (first_run, tmp_path / "run")))
    assert selftrain_det.load(tmp_path / "run").classes[-1] == "new"


def test_second_round_needs_unseen_validation_images(teacher_directory, shapes_directory, tmp_path):
    with pytest.raises(UserError, match="--val"):
        selftrain_det.fit(
            shapes_directory / "labeled.json", (), tmp_path, init_from=teacher_directory
        )
    with pytest.raises(UserError, match="in the output directory"):
        selftrain_det.fit("a.json", (), teacher_directory, init_from=teacher_directory)


@pytest.mark.parametrize("architecture", ["RetinaNet", "GeneralizedRCNN"])
def test_known_classes_keep_their_layers(architecture, tmp_path):
    def build(count):
        counts = {"MODEL.RETINANET.NUM_CLASSES": count, "MODEL.ROI_HEADS.NUM_CLASSES": count}
        return build_detector(build_tiny_config(MODEL__META_ARCHITECTURE=architecture, **counts))

    old, new = build(2).eval(), build(3).eval()
    SavedModel(tmp_path, build_tiny_config(), old.state_dict(), ("a", "b"), (1, 2)).write(tmp_path)
    assert not load_for_training(new, str(tmp_path), ["b", "c", "a"])
    if architecture == "RetinaNet":
        images = old.preprocess_images([generate_sample(0)]).tensor
        first, second = (x._classify(images)[1][0].unflatten(1, (9, -1)) for x in (old, new))
        torch.testing.assert_close(second[:, :, [2, 0]], first)
        return
    features = torch.randn(5, 32)
    (logits, deltas), (new_logits, new_deltas) = (
        x.roi_heads.box_predictor(features) for x in (old, new)
    )
    torch.testing.assert_close(new_logits[:, [2, 0, 3]], logits)
    torch.testing.assert_close(new_deltas.view(5, 3, 4)[:, [2, 0]].flatten(1), deltas)
