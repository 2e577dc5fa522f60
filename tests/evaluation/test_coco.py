import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from selftrain_det import UserError, evaluate
from selftrain_det.data.formats.results import read_detections
from selftrain_det.data.labeled import load_labeled
from selftrain_det.evaluation.coco import CocoEvaluation
from selftrain_det.selftraining.verdict import decide_verdict
from support import SHARED_DIRECTORY, read_json, requires_shared_data, write_json

METRIC_NAMES = [
    "AP",
    "AP50",
    "AP75",
    "APs",
    "APm",
    "APl",
    "AR1",
    "AR10",
    "AR100",
    "ARs",
    "ARm",
    "ARl",
]


def generate_ground_truth(seed, image_count=30, boxes_per_image=6):
    rng = np.random.default_rng(seed)
    image_ids = (rng.permutation(image_count) * 3 + 1).tolist()
    annotations = [
        {
            "id": index + 1,
            "image_id": image_ids[index // boxes_per_image],
            "category_id": int(rng.choice([0, 7, 90])),
            "bbox": (box := [*rng.uniform(0, 800, 2), *rng.uniform(5, 160, 2)]),
            "area": box[2] * box[3] * 0.7,
            "iscrowd": int(rng.random() < 0.1),
        }
        for index in range(image_count * boxes_per_image)
    ]
    return {
        "info": {},
        "images": [
            {"id": i, "file_name": f"{i}.jpg", "width": 1000, "height": 1000} for i in image_ids
        ],
        "categories": [{"id": i, "name": f"<script>{i}"} for i in (90, 0, 7, 11)],
        "annotations": annotations,
    }


def generate_detections(ground_truth, noise, seed=0, copies=2):
    rng = np.random.default_rng(seed)
    return [
        {
            "image_id": annotation["image_id"],
            "category_id": annotation["category_id"],
            "bbox": (
                annotation["bbox"] + rng.uniform(-noise, noise, 4) * (annotation["bbox"][2:] * 2)
            ).tolist(),
            "score": round(rng.random(), 1),
        }
        for annotation in ground_truth["annotations"] * copies
    ]


def evaluate_detections(directory, ground_truth, results):
    files = (
        write_json(directory / "ground_truth.json", ground_truth),
        write_json(directory / "detections.json", results),
    )
    return evaluate(files[0], directory / "out", predictions=files[1])


def assert_equal_to_pycocotools(directory, ground_truth):
    metrics = evaluate_detections(directory, ground_truth, generate_detections(ground_truth, 0.15))
    labels = COCO(directory / "ground_truth.json")
    reference = COCOeval(labels, labels.loadRes(str(directory / "detections.json")), "bbox")
    for step in (reference.evaluate, reference.accumulate, reference.summarize):
        step()
    assert [metrics[key] for key in METRIC_NAMES] == pytest.approx(100 * reference.stats, abs=1e-6)
    assert np.mean([ap for ap in metrics["per_class"].values() if ap is not None]) == pytest.approx(
        metrics["AP"]
    )


@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_pycocotools(tmp_path, seed):
    assert_equal_to_pycocotools(tmp_path, generate_ground_truth(seed))
    report = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;90" in report
    assert "<script" not in report


@requires_shared_data
def test_metrics_match_pycocotools_on_coco(tmp_path):
    ground_truth = read_json(SHARED_DIRECTORY / "datasets/coco/annotations/instances_val2017.json")
    assert_equal_to_pycocotools(tmp_path, ground_truth | {"info": {}})


@pytest.mark.parametrize("convert_id", [lambda i: f"img {i}", lambda i: i + 2**70, lambda i: i - 1])
def test_ground_truth_scores_100_for_any_image_ids(tmp_path, convert_id):
    ground_truth = generate_ground_truth(0)
    del ground_truth["info"]
    for image in ground_truth["images"]:
        image["id"] = convert_id(image["id"])
    ground_truth["annotations"] = [
        {
            "id": 0,
            "image_id": convert_id(annotation["image_id"]),
            "category_id": annotation["category_id"],
            "bbox": annotation["bbox"],
        }
        for annotation in ground_truth["annotations"]
    ]
    assert evaluate_detections(
        tmp_path, ground_truth, generate_detections(ground_truth, 0, copies=1)
    )["AP"] == pytest.approx(100)


def test_coco_predictions_are_matched_by_name(tmp_path):
    ground_truth, predictions = generate_ground_truth(0), generate_ground_truth(0)
    for entry in predictions["categories"] + predictions["images"]:
        entry["id"] = 500 - entry["id"]
    for annotation in predictions["annotations"]:
        annotation.update(
            image_id=500 - annotation["image_id"],
            category_id=500 - annotation["category_id"],
            score=0.5,
        )
    assert evaluate_detections(tmp_path, ground_truth, predictions)["AP"] == pytest.approx(100)


def test_max_detections_scales_with_box_count(tmp_path):
    ground_truth = generate_ground_truth(0, image_count=1, boxes_per_image=150)
    for annotation in ground_truth["annotations"]:
        annotation.update(category_id=7, iscrowd=0)
    results = evaluate_detections(
        tmp_path, ground_truth, generate_detections(ground_truth, 0, copies=1)
    )
    assert (results["AP"], results["max_detections"]) == (pytest.approx(100), 300)
    assert "limit of 300" in (tmp_path / "out/report.html").read_text()


def test_no_detections_score_0(tmp_path):
    assert evaluate_detections(tmp_path, generate_ground_truth(0), [])["AP"] == 0


def test_unknown_category_ids_are_rejected(tmp_path):
    detections = generate_detections(ground_truth := generate_ground_truth(0), 0)
    with pytest.raises(UserError, match="category ids .* lacks: 5"):
        evaluate_detections(tmp_path, ground_truth, [detections[0] | {"category_id": 5}])


@pytest.mark.parametrize("boxes_per_image", [6, 120])
def test_model_comparison_verdicts(tmp_path, boxes_per_image):
    document = generate_ground_truth(0, image_count=12, boxes_per_image=boxes_per_image)
    ground_truth, _ = load_labeled(
        write_json(tmp_path / "ground_truth.json", document), open_images=False
    )

    def evaluate_noisy_detections(noise, seed):
        detections_path = write_json(
            tmp_path / "detections.json", generate_detections(document, noise, seed, copies=1)
        )
        return CocoEvaluation(ground_truth, read_detections(detections_path, ground_truth))

    accurate, inaccurate = evaluate_noisy_detections(0.05, 0), evaluate_noisy_detections(0.15, 0)
    verdict = decide_verdict({"student": accurate, "control": inaccurate}, 1)
    assert verdict["outcome"] == "helped"
    assert verdict["interval"][0] < verdict["gain"] < verdict["interval"][1]
    assert decide_verdict({"student": inaccurate, "control": accurate}, 1)["outcome"] == "hurt"
    noisy_verdict = decide_verdict({"student": accurate, "control": inaccurate}, verdict["gain"])
    assert noisy_verdict["outcome"] == "cannot tell"
    # The better labels-only model is the baseline, even if it is the teacher.
    equal = evaluate_noisy_detections(0.05, 1)
    verdict = decide_verdict({"student": accurate, "control": inaccurate, "teacher": equal}, 1)
    assert (verdict["outcome"], verdict["baseline"]) == ("cannot tell", "teacher")
