"""Evaluating 5,000 images of 100 detections, with label loading, compared with COCOEvaluator."""

import json
import time
from collections import defaultdict

import numpy as np

from cases import read_coco_labels

IMAGE_COUNT, DETECTIONS_PER_IMAGE = 5000, 100


def prepare_inputs(data_directory, temporary_directory):
    """Repeat COCO's validation images, and generate detections by jittering their boxes."""
    source, rng, boxes_by_image = (
        read_coco_labels(data_directory, "val"),
        np.random.default_rng(0),
        defaultdict(list),
    )
    for box in source["annotations"]:
        boxes_by_image[box["image_id"]].append(box)
    label_by_category_id = {category["id"]: n for n, category in enumerate(source["categories"])}
    images, annotations, rows = [], [], []
    for image_id in range(IMAGE_COUNT):
        image = source["images"][image_id % len(source["images"])]
        image_boxes = boxes_by_image[image["id"]]
        images.append(image | {"id": image_id})
        for box in image_boxes:
            annotations.append(box | {"image_id": image_id, "id": len(annotations) + 1})
        for box in rng.choice(image_boxes or source["annotations"][:9], DETECTIONS_PER_IMAGE):
            left, top, width, height = box["bbox"] + rng.normal(0, 0.1, 4) * (box["bbox"][2:] * 2)
            label = (
                label_by_category_id[box["category_id"]] if rng.random() < 0.5 else rng.integers(80)
            )
            rows.append((left, top, left + abs(width), top + abs(height), rng.random(), label))
    (temporary_directory / "ground_truth.json").write_text(
        json.dumps(source | {"images": images, "annotations": annotations})
    )
    np.save(temporary_directory / "detections.npy", np.array(rows, np.float32))


def run_ours(_data_directory, temporary_directory):
    from selftrain_det.data.labeled import load_labeled
    from selftrain_det.evaluation.coco import CocoEvaluation

    rows = np.load(temporary_directory / "detections.npy").astype(float)
    start_time = time.perf_counter()
    ground_truth, _ = load_labeled(temporary_directory / "ground_truth.json", open_images=False)
    image_indices = np.arange(len(rows)) // DETECTIONS_PER_IMAGE
    detections = ground_truth.replace_boxes(
        image_indices, rows[:, :4], rows[:, 5].astype(np.int32), rows[:, 4]
    )
    print(CocoEvaluation(ground_truth, detections).as_json())
    return {"seconds": time.perf_counter() - start_time, "items": IMAGE_COUNT}


def run_peer(_data_directory, temporary_directory):
    import torch
    from detectron2.data.datasets import load_coco_json, register_coco_instances
    from detectron2.evaluation import COCOEvaluator
    from detectron2.structures import Boxes, Instances

    register_coco_instances("benchmark", {}, str(temporary_directory / "ground_truth.json"), "")
    load_coco_json(str(temporary_directory / "ground_truth.json"), "", "benchmark")
    rows = torch.from_numpy(np.load(temporary_directory / "detections.npy"))
    start_time = time.perf_counter()
    evaluator = COCOEvaluator("benchmark", ("bbox",))
    evaluator.reset()
    for image_id, image_rows in enumerate(rows.split(DETECTIONS_PER_IMAGE)):
        fields = {
            "pred_boxes": Boxes(image_rows[:, :4]),
            "scores": image_rows[:, 4],
            "pred_classes": image_rows[:, 5].long(),
        }
        evaluator.process([{"image_id": image_id}], [{"instances": Instances((1, 1), **fields)}])
    print(evaluator.evaluate())
    return {"seconds": time.perf_counter() - start_time}
