"""The data check: loads a run's labeled, validation and unlabeled images as disjoint sets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from selftrain_det.data import repairs
from selftrain_det.data.declared_splits import (
    add_validation_classes,
    find_test_images,
    load_own_validation,
    load_split,
    merge_splits,
)
from selftrain_det.data.duplicates import find_duplicates
from selftrain_det.data.formats.layout import detect_layout
from selftrain_det.data.formats.naming import TRAIN, VALIDATION
from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.labeled import ValidationIssue, format_issues
from selftrain_det.data.metadata import ImageMetadata, read_dataset_metadata, read_metadata
from selftrain_det.data.near_duplicates import find_near_duplicates
from selftrain_det.data.published_splits import PublishedSplit
from selftrain_det.structures.dataset import DetectionDataset, sample_indices
from selftrain_det.utils.errors import UserError

SCORED_ON_TRAINING_IMAGES = "validation on the training images"
NEAR_DUPLICATE = "near-duplicate of a training image"


@dataclass
class ValidatedData:
    labeled: DetectionDataset
    validation: DetectionDataset | None = None
    unlabeled: ImageFiles | None = None
    """The readable images that duplicate no labeled, validation or test image."""
    problems: list[ValidationIssue] = field(default_factory=list)
    test_images: ImageFiles | None = None
    """The images of the datasets' own test splits, which are never trained on."""
    is_held_out: bool = False
    """Whether `validation` was split off from the labeled images."""

    def add_unlabeled_images(self, files: ImageFiles, limit: int = 0, seed: int = 0) -> None:
        """Keep the usable `files`, or a seeded sample of `limit` of them. The rest is not read."""
        if not 0 < limit < len(files):
            self.unlabeled = files.take(_find_usable_images(files, self))
            return
        order = np.random.default_rng(seed).permutation(len(files))
        is_usable, start, end = np.zeros(len(files), bool), 0, limit
        while start < len(files) and is_usable.sum() < limit:
            chunk = np.sort(order[start:end])
            is_usable[chunk[_find_usable_images(files.take(chunk), self)]] = True
            start, end = end, 2 * end
        self.unlabeled = files.take(np.sort(order[is_usable[order]][:limit]))

    def as_json(self) -> dict[str, Any]:
        labeled = self.labeled
        counts = labeled.count_boxes_by_class()
        return {
            "images": len(labeled),
            "boxes": int(counts.sum()),
            "classes": list(labeled.classes),
            "unlabeled": len(self.unlabeled or ()),
            "validation": len(self.validation or ()),
            "ignored_boxes": int(labeled.ignored.sum()),
            "masks": sum(map(bool, labeled.masks.read())) if labeled.masks else 0,
            "background_images": int((np.diff(labeled.offsets) == 0).sum()),
            "boxes_by_class": dict(zip(labeled.classes, counts.tolist(), strict=True)),
            "box_sides": _compute_box_size_percentiles(labeled),
            "problems": [vars(issue) for issue in self.problems],
        }

    def format_summary(self, limit: int | None = 3) -> str:
        """The result as text, with at most `limit` files for each kind of problem."""
        summary = self.as_json()
        counts = sorted(summary["boxes_by_class"].items(), key=lambda item: -item[1])
        class_counts = [f"{name} {count}" for name, count in counts]
        if limit and len(class_counts) > 10:
            class_counts[5:-5] = ["..."]
        lines = [
            "Labeled: {images} images ({background_images} with no object), {boxes} boxes, "
            "{ignored_boxes} crowd or difficult".format(**summary)
            + (f", {summary['masks']} with a mask" if summary["masks"] else ""),
            f"Classes ({len(counts)}): {', '.join(class_counts)}",
            "Box sizes in pixels: "
            + ", ".join(f"{name} {size:g}" for name, size in summary["box_sides"].items()),
            "Validation: {validation} images. Unlabeled: {unlabeled} images.".format(**summary),
            format_issues(self.problems, limit) or "No problems found.",
        ]
        return "\n".join(lines)


def _compute_box_size_percentiles(data: DetectionDataset) -> dict[str, float]:
    sizes = np.sqrt(data.box_sizes.prod(axis=1))
    levels = {"smallest": 0, "5%": 5, "median": 50, "95%": 95, "largest": 100} if len(sizes) else {}
    return {name: round(float(np.percentile(sizes, level)), 1) for name, level in levels.items()}


def validate_data(
    labeled: Sequence[str | Path],
    validation: Sequence[str | Path] = (),
    *,
    images: Path | None = None,
    label_fraction: float = 1.0,
    seed: int = 0,
    split: PublishedSplit | None = None,
    use_own_validation: bool = True,
    with_masks: bool = False,
) -> ValidatedData:
    """Load the datasets and list their issues. The caller raises on the fatal ones.

    Args:
        split: Selects the labeled images, in place of `label_fraction` and `seed`.
        use_own_validation: If `validation` is empty, use the validation splits of `labeled`.
    """
    issues: list[ValidationIssue] = []
    layouts = [detect_layout(spec, with_masks=with_masks) for spec in labeled]
    validation_layouts = [detect_layout(spec, with_masks=with_masks) for spec in validation]
    parts = [load_split(layout, TRAIN, images, issues) for layout in layouts]
    data = ValidatedData(merge_splits(parts, issues), problems=issues)
    repairs.report_similar_classes(data.labeled, issues)
    if split:
        data.labeled = data.labeled.take(split.select_images(data.labeled))
    if validation:
        parts = [load_split(layout, VALIDATION, images, issues) for layout in validation_layouts]
        data.validation = merge_splits(parts, issues)
        data.validation.require_classes_in(data.labeled.classes, data.labeled.source)
    elif use_own_validation and (parts := load_own_validation(layouts, parts, images, issues)):
        data.validation = merge_splits(parts, issues)
        data.labeled = add_validation_classes(data.labeled, data.validation, issues)
    if data.validation is not None:
        _exclude_from_training(data, read_dataset_metadata(data.validation), "validation")
        if not data.validation.count_boxes_by_class().any():
            message = "it has no usable box, so AP is undefined. Give labeled validation data."
            source = data.validation.source
            issues.append(ValidationIssue("no validation boxes", source, message, fatal=True))
    data.test_images = find_test_images(layouts, validation_layouts, images, issues)
    if data.test_images:
        _exclude_from_training(data, read_metadata(data.test_images), "test")
    if label_fraction < 1 and not split:
        subset = sample_indices(len(data.labeled), label_fraction, seed)
        data.labeled = data.labeled.take(subset)
    if not data.labeled.count_boxes_by_class().any():
        message = "no usable box is left to train on. Check the export, or use more labels."
        issues.append(ValidationIssue("no boxes", data.labeled.source, message, fatal=True))
    has_other_cause = any(x.fatal or x.kind == SCORED_ON_TRAINING_IMAGES for x in issues)
    if data.validation is not None and not has_other_cause:
        for image, other in find_near_duplicates(data.validation, data.labeled).items():
            message = f"it resembles {data.labeled.get_path(other)}, which inflates validation AP"
            path = str(data.validation.get_path(image))
            issues.append(ValidationIssue(NEAR_DUPLICATE, path, message))
    return data


def _exclude_from_training(data: ValidatedData, held_out: ImageMetadata, role: str) -> None:
    """Remove the duplicates of `held_out` from `data.labeled`, unless none would remain."""
    labeled, issues = data.labeled, data.problems
    duplicates = find_duplicates(read_dataset_metadata(labeled), held_out)
    if len(duplicates) == len(labeled):
        kind = SCORED_ON_TRAINING_IMAGES if role == "validation" else "test on the training images"
        message = f"every training image is a {role} image, so AP does not measure generalization"
        issues.append(ValidationIssue(kind, labeled.source, message))
        return
    for image, original in duplicates.items():
        message = f"a duplicate of {held_out.files.get_path(original)}; excluded from training"
        path = str(labeled.get_path(image))
        issues.append(ValidationIssue(f"overlap with {role}", path, message))
    data.labeled = labeled.take(np.setdiff1d(np.arange(len(labeled)), list(duplicates)))


def _find_usable_images(unlabeled_images: ImageFiles, data: ValidatedData) -> np.ndarray:
    metadata = read_metadata(unlabeled_images)
    excluded = {
        image: ("unreadable pool image", f"{error}; skipped")
        for image, error in metadata.errors.items()
    }
    originals = {"test": read_metadata(data.test_images)} if data.test_images else {}
    originals["labeled"] = read_dataset_metadata(data.labeled)
    if data.validation is not None:
        originals["validation"] = read_dataset_metadata(data.validation)
    for role, others in originals.items():
        for image, original in find_duplicates(metadata, others).items():
            message = f"a duplicate of {others.files.get_path(original)}; excluded from training"
            excluded[image] = (f"pool overlap with {role} images", message)
    for image, (kind, message) in sorted(excluded.items()):
        data.problems.append(ValidationIssue(kind, str(unlabeled_images.get_path(image)), message))
    return np.setdiff1d(np.arange(len(unlabeled_images)), list(excluded))


def require_unlabeled_images(data: ValidatedData) -> ImageFiles:
    if not data.unlabeled:
        raise UserError(
            "No unlabeled image is left to learn from: each is unreadable, or a duplicate of a "
            "labeled, validation or test image. Give a pool of other images."
        )
    return data.unlabeled
