import numpy as np
import pytest
from pycocotools import mask as reference
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import selftrain_det
from support import SHARED_DIRECTORY, read_json, requires_shared_data, write_json


def generate_results(ground_truth, seed):
    """Two shifted copies of each mask."""
    rng, results = np.random.default_rng(seed), []
    for annotation in 2 * list(ground_truth.anns.values()):
        limit = 1 + annotation["area"] ** 0.5 // 10
        mask = np.roll(
            ground_truth.annToMask(annotation), rng.integers(-limit, limit + 1, 2), (0, 1)
        )
        rle = reference.encode(np.asfortranarray(mask))
        entry = {key: annotation[key] for key in ("image_id", "category_id", "bbox")}
        segmentation = rle | {"counts": rle["counts"].decode()}
        results.append(entry | {"segmentation": segmentation, "score": round(rng.random(), 1)})
    return results


@pytest.mark.parametrize("name", ["shapes", pytest.param("coco", marks=requires_shared_data)])
def test_mask_metrics_match_pycocotools(mask_directory, tmp_path, name):
    path = mask_directory / "val.json"
    if name == "coco":
        path = SHARED_DIRECTORY / "datasets/coco/annotations/instances_val2017.json"
    ground_truth = COCO(path)
    ground_truth.dataset.setdefault("info", {})
    predictions = write_json(tmp_path / "a.json", generate_results(ground_truth, 0))
    expected = COCOeval(ground_truth, ground_truth.loadRes(str(predictions)), "segm")
    expected.evaluate()
    expected.accumulate()
    expected.summarize()
    *metrics, _ = selftrain_det.evaluate(path, tmp_path, predictions=predictions)["segm"].values()
    assert 10 < metrics[0] < 90
    assert [-1 if x is None else x / 100 for x in metrics] == pytest.approx(
        expected.stats, abs=1e-8
    )


def test_object_without_a_mask_is_ignored_and_results_need_no_boxes(mask_directory, tmp_path):
    document = read_json(mask_directory / "val.json")
    results = [
        {key: x[key] for key in ("image_id", "category_id", "segmentation")} | {"score": 0.9}
        for x in document["annotations"]
    ]
    predictions = write_json(tmp_path / "a.json", results[1:])
    for annotation in document["annotations"][:3]:
        del annotation["segmentation"]
    ground_truth = write_json(tmp_path / "truth.json", document)
    metrics = selftrain_det.evaluate(ground_truth, tmp_path, predictions=predictions)
    assert metrics["AP"] < metrics["segm"]["AP"] == pytest.approx(100)
