"""Loads a labeled dataset, validates it against its images, and lists its issues."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from selftrain_det.data import repairs
from selftrain_det.data.formats.layout import DatasetLayout, detect_layout
from selftrain_det.data.formats.source import ValidationIssue
from selftrain_det.data.image_files import MISSING
from selftrain_det.data.images import apply_orientation_to_boxes
from selftrain_det.data.metadata import read_dataset_metadata
from selftrain_det.data.segmentations import encode_masks
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import join_path


def format_issues(issues: Sequence[ValidationIssue], limit: int | None = 3) -> str:
    """The issues grouped by `kind`, with the first `limit` files of each group."""
    lines = []
    for kind in dict.fromkeys(issue.kind for issue in issues):
        group = [issue for issue in issues if issue.kind == kind]
        lines.append(f"{kind}: {len(group)}")
        lines += [f"  {issue.file}: {issue.message}" for issue in group[:limit]]
    return "\n".join(lines)


def raise_on_fatal_issues(issues: Iterable[ValidationIssue]) -> None:
    if fatal := [issue for issue in issues if issue.fatal]:
        raise UserError(f"The labeled data cannot be used.\n{format_issues(fatal, limit=5)}")


def load_labeled(
    spec: str | Path | DatasetLayout,
    images: Path | None = None,
    split: str = "train",
    *,
    open_images: bool = True,
    with_masks: bool = False,
) -> tuple[DetectionDataset, list[ValidationIssue]]:
    """Read `DATA`, check it against its images, and drop the boxes that cannot be used.

    Args:
        images: The image directory, in place of the one that the format implies.
        split: The split to read if the dataset has several and `spec` names none.
        open_images: If False, images may be missing, and only their EXIF orientation is read.
    """
    issues: list[ValidationIssue] = []
    layout = spec if isinstance(spec, DatasetLayout) else detect_layout(spec, with_masks=with_masks)
    data = replace(layout.read(split, images, issues), scores=None)
    if not len(data) or not data.classes:
        missing = "classes and no boxes" if len(data) else "images"
        raise UserError(f"{data.source} lists no {missing}. Check the export.")
    repairs.require_pixel_coordinates(data)
    if open_images or data.get_path(0).is_file():  # Otherwise the names may be placeholders.
        data = repairs.merge_repeated_images(data, issues)
    declared_sizes = data.sizes
    data = _validate_against_images(data, issues) if open_images else _apply_orientations(data)
    data = repairs.drop_duplicate_boxes(repairs.drop_unusable_boxes(data, issues), issues)
    if data.masks is not None:
        is_rotated = (declared_sizes == data.sizes[:, ::-1]) & (declared_sizes != data.sizes)
        rotated = np.flatnonzero(is_rotated.all(axis=1))
        orientations = (
            read_dataset_metadata(data.take(rotated)).orientations if len(rotated) else ()
        )
        data = encode_masks(data, issues, dict(zip(rotated.tolist(), orientations, strict=True)))
    return data, issues


def _apply_orientations(data: DetectionDataset) -> DetectionDataset:
    """Move boxes to the upright frame as validation does, decoding only the rotated images."""
    if not any(data.get_path(i).is_file() for i in range(0, len(data), 1 + len(data) // 50)):
        return data
    names = data.names.to_pylist()
    candidates = np.flatnonzero(data.sizes[:, 0] != data.sizes[:, 1]).tolist()
    rotated = [image for image in candidates if _is_transposed(join_path(data.root, names[image]))]
    if not rotated:
        return data
    upright = _validate_against_images(data.take(np.array(rotated)), [])
    boxes, sizes = data.boxes.copy(), data.sizes.copy()
    boxes[np.isin(data.image_indices, rotated)], sizes[rotated] = upright.boxes, upright.sizes
    return replace(data, boxes=boxes, sizes=sizes)


def _is_transposed(path: str) -> bool:
    """Whether the file's header has an EXIF orientation that swaps width and height."""
    errors = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
    with suppress(*errors), Image.open(path, formats=("JPEG", "PNG", "TIFF", "WEBP")) as image:
        # PNG's override of getexif decodes the pixels.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return False


def _validate_against_images(
    data: DetectionDataset, issues: list[ValidationIssue]
) -> DetectionDataset:
    metadata = read_dataset_metadata(data)
    for image, error in metadata.errors.items():
        if metadata.files.file_sizes[image] == MISSING:
            kind = "missing image"
            message = (
                f"{data.source} names it, but it is not in {data.root}. "
                "Restore it, or name the images' directory with --images."
            )
        else:
            kind, message = "unreadable image", f"{error}. Replace it, or remove its labels."
        issues.append(ValidationIssue(kind, str(data.get_path(image)), message, fatal=True))
    boxes = data.boxes.copy()
    comparable = data.sizes.all(axis=1) & metadata.sizes.all(axis=1)
    for image in np.flatnonzero(comparable & (data.sizes != metadata.sizes).any(axis=1)).tolist():
        (width, height), actual = data.sizes[image], metadata.sizes[image]
        orientation = metadata.orientations[image]
        if orientation >= 5 and (height, width) == tuple(actual):
            rows = data.get_rows(image)
            boxes[rows] = apply_orientation_to_boxes(boxes[rows], (width, height), orientation)
        else:
            message = (
                f"{data.source} says {width}x{height}, but its size is {actual[0]}x{actual[1]}. "
                "Use the image that was labeled, or scale the labels."
            )
            issues.append(
                ValidationIssue("wrong image size", str(data.get_path(image)), message, fatal=True)
            )
    return replace(data, boxes=boxes, sizes=metadata.sizes.astype(np.int64))
