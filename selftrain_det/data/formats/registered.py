"""Datasets that are registered with Detectron2 by name."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from selftrain_det.data import paths
from selftrain_det.data.formats.coco import read_coco
from selftrain_det.data.formats.source import LabelSource
from selftrain_det.structures.dataset import Box, DetectionDataset, ImageRecord
from selftrain_det.utils.errors import UserError, format_suggestions


def read_registered(source: LabelSource) -> DetectionDataset:
    """Read the dataset whose name is `source.path`."""
    from detectron2.data import DatasetCatalog, MetadataCatalog

    name, images = str(source.path), source.images
    if name not in DatasetCatalog:
        hint = f" Detectron2 has no dataset of that name.{format_suggestions(name, DatasetCatalog)}"
        raise paths.build_not_found_error("the labels", name, hint)
    metadata = MetadataCatalog.get(name)
    if metadata.get("json_file") and metadata.get("image_root"):
        # Detectron2's own loader drops a good box whose polygon is malformed.
        labels = Path(metadata.json_file).absolute()
        if not labels.is_file():
            raise _build_missing_dataset_error(name, labels)
        return read_coco(
            replace(source, path=labels, images=images or Path(metadata.image_root).absolute())
        )
    try:
        entries = DatasetCatalog.get(name)
    except FileNotFoundError as error:
        raise _build_missing_dataset_error(name, error.filename) from None
    classes = metadata.get("thing_classes")
    if not classes:
        raise UserError(f"{name} has no class names. Set `thing_classes` in its MetadataCatalog.")
    records = [_parse_entry(entry, index, source) for index, entry in enumerate(entries)]
    ids = {new: old for old, new in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()}
    category_ids = [ids.get(label, label) for label in range(len(classes))]
    return DetectionDataset.from_records(name, images or Path.cwd(), records, classes, category_ids)


def _build_missing_dataset_error(name: str, path: object) -> UserError:
    return UserError(
        f"The dataset {name} is missing: looked for {path}. Put it there, or set "
        f"DETECTRON2_DATASETS to the directory that contains it. {paths.DEMO_HINT}"
    )


def _parse_entry(entry: dict[str, Any], index: int, source: LabelSource) -> ImageRecord:
    from detectron2.structures import BoxMode

    boxes, items = [], entry.get("annotations", [])
    for item in items:
        corners = BoxMode.convert(
            list(map(float, item["bbox"])), item["bbox_mode"], BoxMode.XYXY_ABS
        )
        left, top, right, bottom = corners
        boxes.append(Box(left, top, right, bottom, item["category_id"], bool(item.get("iscrowd"))))
    name = os.path.basename(entry["file_name"]) if source.images else str(entry["file_name"])
    size = entry.get("width", 0), entry.get("height", 0)
    segmentations = [item.get("segmentation") for item in items if source.with_masks]
    return ImageRecord(entry.get("image_id", index), name, *size, boxes, segmentations)
