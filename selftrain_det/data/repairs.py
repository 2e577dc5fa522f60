"""Checks that apply to labels of any format, and need no images."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from selftrain_det.data.formats.naming import fold_name
from selftrain_det.data.formats.source import ValidationIssue
from selftrain_det.structures.dataset import DetectionDataset, compute_offsets
from selftrain_det.utils.errors import UserError

# COCO's own boxes overshoot the border by rounding.
_BORDER_TOLERANCE = 0.5


def require_pixel_coordinates(data: DetectionDataset) -> None:
    """Raise UserError if all boxes are at most a pixel large, at the top left corner."""
    values = data.select_boxes(np.isfinite(data.boxes).all(axis=1)).coco_boxes
    if len(values) and (values <= 1.001).all() and (values % 1).any():
        raise UserError(
            f"The boxes of {data.source} look normalized: no coordinate or size exceeds 1. "
            "Convert them to pixels with the width and height of each image."
        )


def merge_repeated_images(
    data: DetectionDataset, issues: list[ValidationIssue]
) -> DetectionDataset:
    """Give the boxes of every entry for one image file to its first entry."""
    if pc.count_distinct(data.names).as_py() == len(data):
        return data
    first_entries = pc.index_in(data.names, data.names).to_numpy()
    sizes = data.sizes.copy()
    for image in np.flatnonzero(first_entries != np.arange(len(data))).tolist():
        first = first_entries[image]
        if not sizes[first].all():
            sizes[first] = sizes[image]
        conflict = bool(sizes[image].all() and (sizes[image] != sizes[first]).any())
        outcome = " with different sizes. Fix them." if conflict else "; its boxes are merged"
        message = f"{data.source} lists it more than once{outcome}"
        path = str(data.get_path(image))
        issues.append(ValidationIssue("image listed twice", path, message, fatal=conflict))
    # In this order, the boxes of one file are adjacent.
    grouped = data.take(np.argsort(first_entries, kind="stable"))
    kept = np.unique(first_entries)
    counts = np.bincount(first_entries[data.image_indices], minlength=len(data))[kept]
    return replace(
        grouped,
        names=data.names.take(kept),
        image_ids=data.image_ids[kept],
        sizes=sizes[kept],
        offsets=compute_offsets(counts),
    )


def drop_unusable_boxes(data: DetectionDataset, issues: list[ValidationIssue]) -> DetectionDataset:
    limits = np.where(data.sizes > 0, data.sizes, np.inf)[data.image_indices]
    low, high = data.boxes[:, :2], data.boxes[:, 2:]
    empty = ~(np.isfinite(data.boxes).all(axis=1) & (high > low).all(axis=1))
    outside = ~empty & ((high <= 0) | (low >= limits)).any(axis=1)
    usable = ~(empty | outside)
    crossing = ((low < -_BORDER_TOLERANCE) | (high > limits + _BORDER_TOLERANCE)).any(axis=1)
    _report_boxes(data, issues, "box with no area", empty, "dropped")
    _report_boxes(data, issues, "box outside the image", outside, "dropped")
    kind = "box partly outside the image"
    _report_boxes(data, issues, kind, usable & crossing, "clipped for training")
    return data.select_boxes(usable)


def drop_duplicate_boxes(data: DetectionDataset, issues: list[ValidationIssue]) -> DetectionDataset:
    """Keep the first of equal boxes: a detector can match only one of them."""
    image_indices = data.image_indices
    # Sorting one number per box is far faster than sorting rows, and leaves few candidates.
    keys = image_indices * 1e4 + (data.boxes * np.sqrt([2, 3, 5, 7])).sum(axis=1)
    _, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
    candidates = np.flatnonzero((counts[groups] > 1) & ~data.ignored)
    if not len(candidates):
        return data
    # Different masks can share a box, and then their areas differ.
    columns = (image_indices, data.labels, data.boxes, data.box_areas)
    rows = np.column_stack([column[candidates] for column in columns])
    duplicates = np.zeros(len(keys), bool)
    duplicates[np.delete(candidates, np.unique(rows, axis=0, return_index=True)[1])] = True
    _report_boxes(data, issues, "duplicate box", duplicates, "repeated; one is kept")
    return data.select_boxes(~duplicates)


def report_similar_classes(data: DetectionDataset, issues: list[ValidationIssue]) -> None:
    groups = defaultdict(list)
    for name in data.classes:
        groups[fold_name(name)].append(name)
    for names in groups.values():
        if len(names) > 1:
            message = (
                f"{' and '.join(map(ascii, names))} are separate classes that differ only in "
                "case or Unicode normalization. If they are one class, rename them"
            )
            issues.append(ValidationIssue("similar class names", data.source, message))


def _report_boxes(
    data: DetectionDataset, issues: list[ValidationIssue], kind: str, mask: np.ndarray, action: str
) -> None:
    rows = np.flatnonzero(mask)
    for row, image in zip(rows, np.searchsorted(data.offsets, rows, "right") - 1, strict=True):
        corners = ", ".join(f"{value:g}" for value in data.boxes[row])
        message = f"the {data.classes[data.labels[row]]} at ({corners}) is {action}"
        issues.append(ValidationIssue(kind, str(data.get_path(image)), message))
