"""Detections from a file: a COCO results list, or a COCO label file with scores."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from selftrain_det.data.formats.coco import normalize_id, parse_coco
from selftrain_det.data.formats.coco_boxes import get_result_box
from selftrain_det.data.formats.naming import fold_name
from selftrain_det.data.formats.source import ValidationIssue, build_malformed_entry_error
from selftrain_det.data.segmentations import encode_masks
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.structures.masks import MaskColumn
from selftrain_det.utils.errors import UserError, format_truncated_list
from selftrain_det.utils.parsers import parse_json

logger = logging.getLogger(__name__)


def read_detections(path: Path, images: DetectionDataset) -> DetectionDataset:
    """The file's boxes, mapped to the images and classes of `images`."""
    return parse_detections(parse_json(path), path, images)


def parse_detections(document: Any, path: Path, images: DetectionDataset) -> DetectionDataset:
    if isinstance(document, list):
        detections = _parse_results(document, path, images)
    else:
        detections = match_by_name(parse_coco(document, path, with_masks=True), images)
    issues: list[ValidationIssue] = []
    detections = encode_masks(detections, issues, {})
    if issues:
        logger.warning(
            f"{path} has {len(issues)} malformed masks. In {issues[0].file}, {issues[0].message}."
        )
    if not (np.isfinite(detections.boxes).all() and np.isfinite(detections.confidences).all()):
        raise UserError(f"{path} has a box or score that is missing or not finite. Fix it.")
    return replace(detections, source=str(path)).select_boxes(detections.box_sizes.min(axis=1) > 0)


def _parse_results(results: list[Any], path: Path, images: DetectionDataset) -> DetectionDataset:
    try:
        columns = {
            key: [entry[key] for entry in results] for key in ("image_id", "category_id", "score")
        }
        boxes = np.array(list(map(get_result_box, results)), np.float64).reshape(len(results), 4)
        scores = np.array(columns["score"], np.float64)
        image_indices = _look_up_ids(
            columns["image_id"], _index_images(images), "image", path, images
        )
        offset = _detect_category_offset(results, image_indices, path, images)
        category_ids = range(1, len(images.classes) + 1) if offset else images.category_ids
        labels = {normalize_id(key): label for label, key in enumerate(category_ids)}
        classes = _look_up_ids(columns["category_id"], labels, "category", path, images)
    except (KeyError, TypeError, ValueError) as error:
        raise build_malformed_entry_error(path, "among its detections", error) from None
    boxes[:, 2:] += boxes[:, :2]
    segmentations = [entry.get("segmentation") for entry in results]
    masks = MaskColumn.from_segmentations(segmentations) if any(segmentations) else None
    return images.replace_boxes(image_indices, boxes, classes, scores, masks)


def _detect_category_offset(
    results: list[Any], image_indices: np.ndarray, path: Path, images: DetectionDataset
) -> bool:
    """Whether `results` number a YOLO dataset's classes from 1, as Ultralytics does."""
    class_count = len(images.classes)
    is_yolo = images.category_ids == tuple(range(class_count))
    if not (results and is_yolo and isinstance(images.image_ids[0], str)):
        return False
    ids = [normalize_id(entry["category_id"]) for entry in results]
    if not set(ids) <= {str(label + 1) for label in range(class_count)}:
        return False
    keys = image_indices.astype(np.int64) * (class_count + 1) + np.array(ids, np.int64)
    true_keys = images.image_indices.astype(np.int64) * (class_count + 1) + images.labels
    plain_hits, shifted_hits = (np.isin(keys - offset, true_keys).sum() for offset in (0, 1))
    if ("file_name" in results[0] or str(class_count) in ids) and shifted_hits >= plain_hits:
        logger.warning(f"{path} numbers the classes from 1, so its category ids are shifted by -1.")
        return True
    if shifted_hits > 2 * plain_hits:
        raise UserError(
            f"The category ids of {path} seem to be offset by 1 from those of {images.source}, "
            "which start at 0. Subtract 1, or give a COCO file with images and categories."
        )
    return False


def _index_images(images: DetectionDataset) -> dict[str, int]:
    """Images by id, and for formats that have no ids, by name or by the number in their name."""
    index = _index_names(images.names.to_pylist())
    index |= {str(int(name)): image for name, image in index.items() if name.isdecimal()}
    ids = images.image_ids.tolist()
    by_id = {normalize_id(image_id): image for image, image_id in enumerate(ids)}
    # A merged dataset's prefixed id, such as 2:17, replaces a number that a name must not imitate.
    has_no_id = [isinstance(x, str) and not re.match(r"\d+:", x) for x in ids]
    named = {key: image for key, image in index.items() if has_no_id[image]}
    return named | by_id


def _index_names(names: Sequence[str]) -> dict[str, int]:
    """Images by path, and by each unambiguous base name or stem."""
    index: dict[str, int] = {}
    for image, name in enumerate(names):
        base = os.path.basename(name)
        for alias in {base, os.path.splitext(base)[0], os.path.splitext(name)[0]}:
            index[alias] = -1 if alias in index else image
    unique = {alias: image for alias, image in index.items() if image >= 0}
    return unique | {name: image for image, name in enumerate(names)}


def _look_up_ids(
    ids: list[Any], index: dict[str, int], id_type: str, path: Path, images: DetectionDataset
) -> np.ndarray:
    index_by_id = {value: index.get(normalize_id(value), -1) for value in set(ids)}
    if unknown := sorted(str(value) for value in index_by_id if index_by_id[value] < 0):
        raise UserError(
            f"{path} has {id_type} ids that {images.source} lacks: "
            f"{format_truncated_list(unknown)}. Valid ids: {format_truncated_list(index)}. Use "
            "those, or give a COCO file with images and categories, which are matched by name."
        )
    return np.array([index_by_id[value] for value in ids], np.int32)


def match_by_name(detections: DetectionDataset, images: DetectionDataset) -> DetectionDataset:
    """Map `detections` to `images`, matching files and classes by name."""
    if set(detections.classes).isdisjoint(images.classes):
        detections.require_classes_in(images.classes, images.source)
    index = _index_names(images.names.to_pylist())
    names = detections.names.to_pylist()
    image_indices = np.array([_match_name(name, index) for name in names], np.int64)
    if (image_indices < 0).any():  # The names in `images` are spelled as on disk.
        index = _index_names([fold_name(name) for name in images.names.to_pylist()])
        for image in np.flatnonzero(image_indices < 0):
            image_indices[image] = _match_name(os.path.splitext(fold_name(names[image]))[0], index)
    if (image_indices < 0).any() or len(set(image_indices.tolist())) < len(image_indices):
        unknown = [name for name, image in zip(names, image_indices, strict=True) if image < 0]
        raise UserError(
            f"The images of {detections.source} do not match those of {images.source} one to one: "
            f"{format_truncated_list(unknown or names)}. Check the file names in both."
        )
    detections = detections.remap_classes(images)
    return images.replace_boxes(
        image_indices[detections.image_indices],
        detections.boxes,
        detections.labels,
        detections.confidences,
        detections.masks,
    )


def _match_name(name: str, index: dict[str, int]) -> int:
    """Drop leading directories until the name is known."""
    parts = name.split("/")
    tails = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((index[tail] for tail in tails if tail in index), -1)
