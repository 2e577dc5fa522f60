"""Loads the training, validation and test splits that a run's datasets declare."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from selftrain_det.data import repairs
from selftrain_det.data.duplicates import find_duplicates
from selftrain_det.data.formats.layout import DatasetLayout
from selftrain_det.data.formats.naming import TEST, VALIDATION, parse_split
from selftrain_det.data.formats.source import MissingSplitError, ValidationIssue
from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.labeled import load_labeled
from selftrain_det.data.metadata import read_dataset_metadata
from selftrain_det.structures.dataset import DetectionDataset, merge_datasets
from selftrain_det.utils.errors import UserError, format_truncated_list


def load_split(
    layout: DatasetLayout, split: str, images: Path | None, issues: list[ValidationIssue]
) -> DetectionDataset:
    data, new_issues = load_labeled(layout, images, split)
    issues += new_issues
    return data


def merge_splits(
    parts: Sequence[DetectionDataset], issues: list[ValidationIssue]
) -> DetectionDataset:
    """Concatenate datasets. An image that is in several gets the union of its boxes."""
    if len(parts) == 1:
        return parts[0]
    merged = repairs.merge_repeated_images(merge_datasets(parts), issues)
    return repairs.drop_duplicate_boxes(merged, issues)


def load_own_validation(
    layouts: Sequence[DatasetLayout],
    training_parts: Sequence[DetectionDataset],
    images: Path | None,
    issues: list[ValidationIssue],
) -> list[DetectionDataset]:
    """The validation splits that exist and do not repeat their dataset's training split."""
    parts = []
    used_for_training = _get_names_selecting(layouts, VALIDATION)
    for layout, training in zip(layouts, training_parts, strict=True):
        if VALIDATION not in layout.splits or layout.name in used_for_training:
            continue
        try:
            data, new_issues = load_labeled(
                replace(layout, selected_split=VALIDATION, issues=[]), images
            )
        except MissingSplitError as error:
            issues.append(ValidationIssue("validation split not found", layout.name, str(error)))
            continue
        if not _contains_all_images(data, training):
            parts.append(data)
            issues += new_issues
    return parts


def add_validation_classes(
    labeled: DetectionDataset, validation: DetectionDataset, issues: list[ValidationIssue]
) -> DetectionDataset:
    """Append the classes of a dataset that occur only in its validation split."""
    counts = dict(zip(validation.classes, validation.count_boxes_by_class(), strict=True))
    if not (names := [name for name in counts if counts[name] and name not in labeled.classes]):
        return labeled
    message = f"the training split has no box of {format_truncated_list(names)}"
    issues.append(ValidationIssue("class only in validation", validation.source, message))
    first_id = 1 + max((int(i) for i in labeled.category_ids if str(i).isdecimal()), default=0)
    category_ids = (*labeled.category_ids, *range(first_id, first_id + len(names)))
    return replace(labeled, classes=(*labeled.classes, *names), category_ids=category_ids)


def find_test_images(
    training_layouts: Sequence[DatasetLayout],
    validation_layouts: Sequence[DatasetLayout],
    images: Path | None,
    issues: list[ValidationIssue],
) -> ImageFiles | None:
    """The images of the test splits, except a split that was given as `--labeled DATA:test`."""
    used_for_training = _get_names_selecting(training_layouts, TEST)
    layouts = {layout.name: layout for layout in (*training_layouts, *validation_layouts)}
    paths: list[str] = []
    for name, layout in layouts.items():
        try:
            paths += [] if name in used_for_training else layout.list_test_images(images)
        except MissingSplitError:
            continue  # Many datasets declare a test split that was never downloaded.
        except UserError as error:
            issues.append(ValidationIssue("unreadable test split", name, str(error)))
    if not paths:
        return None
    return ImageFiles.from_paths(Path(os.path.commonpath(map(os.path.dirname, paths))), paths)


def _contains_all_images(data: DetectionDataset, other: DetectionDataset) -> bool:
    if data.root == other.root and data.names.equals(other.names):
        return True
    duplicates = find_duplicates(read_dataset_metadata(other), read_dataset_metadata(data))
    return len(duplicates) == len(other)


def _get_names_selecting(layouts: Sequence[DatasetLayout], split: str) -> set[str]:
    return {layout.name for layout in layouts if parse_split(layout.selected_split) == split}
