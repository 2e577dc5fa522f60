"""Instance masks through each command, on one small self-training run."""

import json

import numpy as np
import pytest
from PIL import Image

import selftrain_det
from selftrain_det.data.labeled import load_labeled
from selftrain_det.selftraining.store import LabelStore
from selftrain_det.structures.masks import decode_mask, paste_mask
from support import TINY_MASK_OVERRIDES, TINY_OVERRIDES, read_json, read_metrics


@pytest.fixture(scope="module")
def run_directory(mask_directory, shapes_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mask_run")
    overrides = {
        "MODEL.ANCHOR_GENERATOR": {"SIZES": [[16, 28]], "ASPECT_RATIOS": [[1.0]]},
        "MODEL.RPN": {"IN_FEATURES": ["p3"], "POST_NMS_TOPK_TRAIN": 50},
        "MODEL.ROI_HEADS": {"IN_FEATURES": ["p3"], "POSITIVE_FRACTION": 0.5},
        "INPUT": {"AUGMENT": "S1", "RANDOM_FLIP": "none"},
        "DATASETS.TRAIN": mask_directory / "labeled.json",
        "DATASETS.TEST": mask_directory / "val.json",
        "DATASETS.UNLABELED": shapes_directory / "pool",
        "SOLVER": {"OPTIMIZER": "adamw", "BASE_LR": 0.005, "MAX_ITER": 100, "IMS_PER_BATCH": 4},
        "SELFTRAIN": {"START": "teacher", "MAX_ITER": 4, "THRESHOLD": 0.2, "SHIFT": True},
        "TEST.DETECTIONS_PER_IMAGE": 10,
        "OUTPUT_DIR": directory,
    }
    selftrain_det.train("mask_rcnn_R50", TINY_OVERRIDES | TINY_MASK_OVERRIDES | overrides)
    return directory


def test_run_learns_and_reports_masks(run_directory, mask_directory, tmp_path):
    results = read_json(run_directory / "results.json")
    assert all(x["segm"]["AP50"] > 0.5 * x["AP50"] > 5 for x in results["models"].values())
    assert read_metrics(run_directory / "student")[-1]["pseudo/loss_mask"] > 0
    report = (run_directory / "report.html").read_text()
    assert all(text in report for text in ("student, masks", "<polygon"))
    ground_truth = mask_directory / "val.json"
    assert (
        selftrain_det.evaluate(ground_truth, tmp_path, model=run_directory)["segm"]
        == results["segm"]
    )
    from_file = selftrain_det.evaluate(
        ground_truth, tmp_path, predictions=tmp_path / "predictions.json"
    )
    assert from_file["segm"] == results["segm"]


def test_predict_writes_the_masks_of_the_api(run_directory, shapes_directory, tmp_path):
    selftrain_det.predict(run_directory, shapes_directory / "val", tmp_path, threshold=0.1)
    annotations = read_json(tmp_path / "predictions.json")["annotations"]
    prediction = selftrain_det.load(run_directory)(shapes_directory / "val/0000.jpg").filter(0.1)
    masks = [decode_mask(x["segmentation"]) for x in annotations if x["image_id"] == 1]
    assert np.any(masks)
    assert (prediction.decode_masks() != masks).sum() <= 2
    selftrain_det.import_labels(
        tmp_path / "predictions.json", shapes_directory / "val", tmp_path / "a"
    )
    assert LabelStore(tmp_path / "a").read().read_masks() == [
        x["segmentation"] for x in annotations
    ]
    boxes_only = selftrain_det.load(run_directory, overrides={"MODEL.MASK_ON": False})
    assert boxes_only(shapes_directory / "val/0000.jpg").masks is None


@pytest.mark.parametrize("label_format", ["coco", "yolo", "label-studio"])
def test_review_exports_keep_masks(run_directory, tmp_path, label_format):
    store, output = run_directory / "labels", tmp_path / "a"
    selftrain_det.export_labels(store, output, format=label_format, threshold=0.3)
    expected = LabelStore(store).read(0.3)
    if label_format == "label-studio":
        results = [
            x for task in read_json(output / "tasks.json") for x in task["predictions"][0]["result"]
        ]
        assert [x["type"] for x in results] == ["polygonlabels"] * len(expected.boxes)
        assert "PolygonLabels" in (output / "label_config.xml").read_text()
        text = (output / "tasks.json").read_text().replace('"predictions"', '"annotations"')
        (output := output / "tasks.json").write_text(text)
    actual, _ = load_labeled(output, with_masks=True)
    first, second = (np.array(list(map(decode_mask, x.read_masks()))) for x in (actual, expected))
    assert (first != second).sum() <= (0 if label_format == "coco" else 0.1 * second.sum())


def test_onnx_gives_the_same_masks(run_directory, shapes_directory, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    selftrain_det.export(run_directory, tmp_path / "a.onnx")
    session, detector = (
        onnxruntime.InferenceSession(tmp_path / "a.onnx"),
        selftrain_det.load(run_directory),
    )
    for size in [(64, 64), (40, 64)]:
        image = np.asarray(Image.open(shapes_directory / "val/0000.jpg").resize(size))
        boxes, patches = session.run(["boxes", "masks"], {"image": image})
        masks = [decode_mask(paste_mask(*pair, size)) for pair in zip(patches, boxes, strict=True)]
        assert np.any(masks)
        assert (detector(image).decode_masks() != masks).sum() <= 2
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"])[0] == "disc"


def test_labels_without_masks_train_boxes_alone(training_overrides):
    results = selftrain_det.train("mask_rcnn_R50", training_overrides | {"DATASETS.UNLABELED": ()})
    assert "segm" not in results
    assert selftrain_det.load_config(training_overrides["OUTPUT_DIR"]).MODEL.MASK_ON is False


def test_no_detections_give_a_mask_ap_of_zero(run_directory, mask_directory, tmp_path):
    overrides = {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 1}
    ground_truth = mask_directory / "val.json"
    results = selftrain_det.evaluate(
        ground_truth, tmp_path, model=run_directory, overrides=overrides
    )
    assert results["segm"]["AP"] == 0


def test_contact_sheet_draws_masks(mask_directory, tmp_path):
    selftrain_det.augment(mask_directory / "val.json", tmp_path, count=1, config="mask_rcnn_R50")
    assert "<polygon" in (tmp_path / "contact_sheet.html").read_text()
