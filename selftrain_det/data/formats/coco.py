"""COCO JSON, also as Roboflow, CVAT and Label Studio export it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from selftrain_det.data.formats.coco_boxes import is_cvat_export, parse_annotation
from selftrain_det.data.formats.image_search import locate_images
from selftrain_det.data.formats.source import ENTRY_ERRORS, LabelSource, build_malformed_entry_error
from selftrain_det.data.formats.unsupported import SUPPORTED_FORMATS
from selftrain_det.data.paths import normalize_path
from selftrain_det.structures.dataset import DetectionDataset, ImageRecord
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.parsers import parse_json, pause_garbage_collection


def normalize_id(value: Any) -> str:
    """The canonical string for an id that tools write as 7, 7.0 or "7"."""
    if isinstance(value, float):
        return str(int(value) if value.is_integer() else value)
    if not isinstance(value, (int, str)):
        raise TypeError("an id must be a number or a string")
    return str(value)


def read_coco(source: LabelSource) -> DetectionDataset:
    with pause_garbage_collection():
        data = parse_coco(parse_json(source.path), source.path, with_masks=source.with_masks)
    root, names = locate_images(source, data.names.to_pylist())
    return replace(data, root=root, names=pa.array(names, pa.string()))


def list_coco_images(document: dict[str, Any], path: Path) -> tuple[Path, list[str]]:
    """The image directory and the names in it. The file needs no boxes and no categories."""
    images = parse_coco(document | {"annotations": [], "categories": []}, path)
    return locate_images(LabelSource("COCO", path), images.names.to_pylist())


def parse_coco(document: Any, path: Path, *, with_masks: bool = False) -> DetectionDataset:
    """The parsed content of the file `path`, with image names as it declares them."""
    if not isinstance(document, dict) or not all(
        isinstance(document.get(key), list) for key in ("images", "annotations", "categories")
    ):
        raise UserError(
            f'{path} is not a COCO label file, which has the lists "images", "annotations" and '
            f'"categories". Export the labels in one of the formats {SUPPORTED_FORMATS}.'
        )
    entry: Any = None
    try:
        category_ids: dict[str, int | str] = {}
        label_by_id: dict[str, int] = {}
        for entry in _select_categories(document):
            if entry["name"] is None or not (name := str(entry["name"]).strip()):
                raise ValueError("its name is empty")
            category_ids.setdefault(name, entry["id"])
            label = list(category_ids).index(name)
            if label_by_id.setdefault(normalize_id(entry["id"]), label) != label:
                raise ValueError("two categories have this id")
        records: dict[str, ImageRecord] = {}
        for entry in document["images"]:
            record = _parse_image(entry)
            if records.setdefault(normalize_id(entry["id"]), record) is not record:
                raise ValueError("two images have this id")
        from_cvat = is_cvat_export(document)
        for entry in document["annotations"]:
            image, category = normalize_id(entry["image_id"]), normalize_id(entry["category_id"])
            if image not in records or category not in label_by_id:
                missing = "image" if image not in records else "category"
                raise ValueError(f"the file lists no {missing} with this {missing}_id")
            records[image].boxes.append(parse_annotation(entry, label_by_id[category], from_cvat))
            if with_masks:
                records[image].segmentations.append(entry.get("segmentation"))
    except ENTRY_ERRORS as error:
        raise build_malformed_entry_error(path, entry, error) from None
    return DetectionDataset.from_records(
        path, path.parent, list(records.values()), list(category_ids), list(category_ids.values())
    )


def _select_categories(document: dict[str, Any]) -> list[dict[str, Any]]:
    """The categories in id order, without the unused parent category that Roboflow adds."""
    categories = document["categories"]
    parents = {category.get("supercategory") for category in categories}

    def is_unused_parent(category: dict[str, Any]) -> bool:
        if category.get("supercategory") != "none" or category["name"] not in parents:
            return False
        used_ids = {annotation.get("category_id", "") for annotation in document["annotations"]}
        return normalize_id(category["id"]) not in map(normalize_id, used_ids)

    selected = [category for category in categories if not is_unused_parent(category)]
    return sorted(selected, key=lambda c: (len(normalize_id(c["id"])), normalize_id(c["id"])))


def _parse_image(entry: dict[str, Any]) -> ImageRecord:
    width, height = (round(float(entry.get(key) or 0)) for key in ("width", "height"))
    if not (0 <= width < 2**31 and 0 <= height < 2**31):
        raise ValueError("width or height is out of range")
    name = entry.get("file_name") or entry.get("coco_url") or normalize_id(entry["id"])
    return ImageRecord(entry["id"], normalize_path(name), width, height)


def convert_to_coco_results(data: DetectionDataset) -> list[dict[str, Any]]:
    """The boxes and masks as a COCO results list, under the user's own ids."""
    columns = (data.image_ids[data.image_indices], data.labels, data.coco_boxes, data.confidences)
    results = [
        {"image_id": image, "category_id": data.category_ids[label], "bbox": box, "score": score}
        for image, label, box, score in zip(*(column.tolist() for column in columns), strict=True)
    ]
    for result, rle in zip(results, data.read_masks() or (), strict=False):
        result |= {"segmentation": rle} if rle else {}
    return results


def convert_to_coco(data: DetectionDataset) -> dict[str, Any]:
    images = zip(data.image_ids.tolist(), data.names.to_pylist(), data.sizes.tolist(), strict=True)
    annotations = convert_to_coco_results(data)
    areas = data.box_areas
    for row, annotation in enumerate(annotations):
        annotation.update(id=row + 1, area=float(areas[row]), iscrowd=int(data.ignored[row]))
        if data.scores is None:
            del annotation["score"]
    return {
        "info": {"description": "Labels" if data.scores is None else "Model-labelled boxes"},
        "images": [
            {"id": image_id, "file_name": name, "width": width, "height": height}
            for image_id, name, (width, height) in images
        ],
        "annotations": annotations,
        "categories": [
            {"id": category_id, "name": name}
            for category_id, name in zip(data.category_ids, data.classes, strict=True)
        ],
    }
