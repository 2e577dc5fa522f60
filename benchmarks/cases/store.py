"""Loading labels of 1.28 million images and 10 million boxes, compared with Detectron2 on JSON."""

import json

import numpy as np

from cases import measure_loading

IMAGE_COUNT, BOX_COUNT, IMAGES_PER_PART = 1_280_000, 10_000_000, 20_000


def prepare_inputs(_data_directory, temporary_directory):
    import pyarrow as pa

    from selftrain_det.data.image_files import ImageFiles
    from selftrain_det.selftraining import store_parts
    from selftrain_det.selftraining.store import LabelStore, Shard
    from selftrain_det.structures.dataset import compute_offsets

    rng, ones = np.random.default_rng(0), np.ones(IMAGE_COUNT, np.int64)
    names = pa.array([f"n{i // 1280:08}/n{i // 1280:08}_{i:07}.JPEG" for i in range(IMAGE_COUNT)])
    counts = np.bincount(rng.integers(IMAGE_COUNT, size=BOX_COUNT), minlength=IMAGE_COUNT)
    offsets = compute_offsets(counts).astype(np.int32)
    boxes = rng.integers(1, 200, (BOX_COUNT, 4)).astype(np.float32) + rng.random(
        (BOX_COUNT, 4), np.float32
    )
    boxes[:, 2:] += boxes[:, :2]
    labels = rng.integers(80, size=BOX_COUNT, dtype=np.int32)
    build_list_array = pa.ListArray.from_arrays
    columns = {"name": names, "width": 500 * ones, "height": 400 * ones}
    columns |= {"file_size": ones, "modified": ones, "crc32": ones}
    columns["boxes"], columns["labels"] = (
        build_list_array(4 * offsets, boxes.ravel()),
        build_list_array(offsets, labels),
    )
    columns["scores"] = build_list_array(offsets, 0.5 + rng.random(BOX_COUNT, np.float32) / 2)
    table, store = (
        pa.table(columns, schema=store_parts.SCHEMA),
        LabelStore(temporary_directory / "store"),
    )
    metadata = {"classes": [f"class {n}" for n in range(80)], "category_ids": list(range(80))}
    metadata["settings"] = {}
    with store.open_shard(metadata, ImageFiles(temporary_directory, names, ones, ones), Shard()):
        for start in rng.permutation(np.arange(0, IMAGE_COUNT, IMAGES_PER_PART)):
            store_parts.write_part(store.directory, table.slice(start, IMAGES_PER_PART))
    images = [
        {"id": i, "file_name": str(x), "width": 500, "height": 400} for i, x in enumerate(names)
    ]
    categories = [{"id": n, "name": name} for n, name in enumerate(metadata["classes"])]
    rows = zip(
        np.repeat(np.arange(IMAGE_COUNT), counts).tolist(), labels.tolist(), boxes, strict=True
    )
    with (temporary_directory / "labels.json").open("w") as file:
        file.write(
            json.dumps({"images": images, "categories": categories})[:-1] + ',"annotations":['
        )
        for annotation_id, (image, label, box) in enumerate(rows):
            entry = f'"id":{annotation_id},"image_id":{image},"category_id":{label}'
            corners = "{:.1f},{:.1f},{:.1f},{:.1f}".format(*box.tolist())
            file.write(f'{"," if annotation_id else ""}{{{entry},"bbox":[{corners}]}}')
        file.write("]}")


def run_ours(_data_directory, temporary_directory):
    from selftrain_det.config import get_default_config
    from selftrain_det.selftraining.filters import apply_filters, build_filters
    from selftrain_det.selftraining.store import LabelStore

    store = LabelStore(temporary_directory / "store")
    filters = build_filters(get_default_config(), labeled=None)
    return measure_loading(lambda: apply_filters(filters, store.read(0.5)))


def run_peer(_data_directory, temporary_directory):
    from detectron2.data.datasets import load_coco_json

    return measure_loading(
        lambda: load_coco_json(str(temporary_directory / "labels.json"), "", "benchmark")
    )
