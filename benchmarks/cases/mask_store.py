"""Opening a store with a million masks of 100,000 images, compared with Detectron2 on JSON."""

import json

import numpy as np

from cases import measure_loading, read_coco_labels

IMAGE_COUNT, BOXES_PER_IMAGE, IMAGES_PER_PART = 100_000, 10, 20_000
WIDTH = HEIGHT = 640


def prepare_inputs(data_directory, temporary_directory):
    import pyarrow as pa

    from selftrain_det.data.image_files import ImageFiles
    from selftrain_det.data.segmentations import encode_segmentation
    from selftrain_det.selftraining.store import LabelStore, Shard
    from selftrain_det.structures.dataset import Detections

    objects = [x for x in read_coco_labels(data_directory)["annotations"] if not x["iscrowd"]]
    counts = [encode_segmentation(x["segmentation"], WIDTH, HEIGHT) for x in objects]
    masks = np.array([{"size": [HEIGHT, WIDTH], "counts": x} for x in counts])
    boxes, rng = np.array([x["bbox"] for x in objects]), np.random.default_rng(0)
    boxes[:, 2:] += boxes[:, :2]
    draws = rng.integers(len(objects), size=(IMAGE_COUNT, BOXES_PER_IMAGE))
    names, ones = [f"{i:07}.jpg" for i in range(IMAGE_COUNT)], np.ones(IMAGE_COUNT, np.int64)
    files = ImageFiles(temporary_directory, pa.array(names), ones, ones)
    store = LabelStore(temporary_directory / "store")
    origin = {"classes": ["a"], "category_ids": [0], "settings": {"masks": True}}
    scores, labels = np.full(BOXES_PER_IMAGE, 0.9), np.zeros(BOXES_PER_IMAGE)
    with store.open_shard(origin, files, Shard()):
        for part in rng.permutation(IMAGE_COUNT).reshape(-1, IMAGES_PER_PART):
            rows = {
                i: Detections(
                    (WIDTH, HEIGHT), boxes[draws[i]], scores, labels, masks=list(masks[draws[i]])
                )
                for i in part
            }
            store.append(files, rows)
    images = [
        {"id": i, "file_name": x, "width": WIDTH, "height": HEIGHT} for i, x in enumerate(names)
    ]
    annotations = [
        {"id": n, "image_id": n // BOXES_PER_IMAGE, "category_id": 0}
        | {"bbox": objects[row]["bbox"], "segmentation": masks[row]}
        for n, row in enumerate(draws.ravel())
    ]
    document = {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 0, "name": "a"}],
    }
    (temporary_directory / "labels.json").write_text(json.dumps(document))


def run_ours(_data_directory, temporary_directory):
    from selftrain_det.selftraining.store import LabelStore

    def load_with_some_masks():
        labels = LabelStore(temporary_directory / "store").read(0.5)
        assert all(all(labels.read_masks(index)) for index in range(0, IMAGE_COUNT, 1000))
        return labels

    return measure_loading(load_with_some_masks)


def run_peer(_data_directory, temporary_directory):
    from detectron2.data.datasets import load_coco_json

    path = str(temporary_directory / "labels.json")
    return measure_loading(lambda: load_coco_json(path, "", "benchmark"))
