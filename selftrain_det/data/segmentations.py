"""Encodes the polygons and run lengths of a label file as masks of the upright images."""

from dataclasses import replace
from typing import Any

import numpy as np
from hotcoco import mask as coco_mask

from selftrain_det.data.formats.source import ENTRY_ERRORS, ValidationIssue
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.structures.masks import MaskColumn, decode_mask, encode_region


def encode_masks(
    data: DetectionDataset, issues: list[ValidationIssue], orientations: dict[int, int]
) -> DetectionDataset:
    """A malformed mask is listed in `issues`, and its box has none.

    `orientations` has the EXIF orientation of each image whose labels are in its stored frame.
    """
    if data.masks is None:
        return data
    counts: list[str | None] = [None] * len(data.boxes)
    entries = zip(data.image_indices.tolist(), data.masks.read(), strict=True)
    for row, (image, segmentation) in enumerate(entries):
        width, height = data.sizes[image].tolist()
        try:
            if segmentation and image in orientations:
                counts[row] = _encode_upright(segmentation, height, width, orientations[image])
            elif segmentation:
                counts[row] = encode_segmentation(segmentation, width, height)
        except ENTRY_ERRORS as error:
            corners = ", ".join(f"{value:g}" for value in data.boxes[row])
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            message = f"the {data.classes[data.labels[row]]} at ({corners}) keeps its box: {cause}"
            issues.append(ValidationIssue("malformed mask", str(data.get_path(image)), message))
    return replace(data, masks=MaskColumn.from_counts(counts) if any(counts) else None)


def encode_segmentation(segmentation: Any, width: int, height: int) -> str:
    """The `counts` of a COCO segmentation. Raises one of `ENTRY_ERRORS` if it is malformed."""
    if not (width and height):
        raise ValueError("the image's size is unknown")
    if isinstance(segmentation, dict):
        return _encode_run_lengths(segmentation, width, height)
    if not isinstance(segmentation, list):
        raise ValueError("it is neither a list of polygons nor RLE")
    parts = segmentation if isinstance(segmentation[0], list) else [segmentation]
    polygons = [np.array(part, float).ravel() for part in parts]
    if any(len(polygon) % 2 for polygon in polygons):
        raise ValueError("a polygon has an odd number of coordinates")
    if not all((np.abs(polygon) <= 4 * max(width, height)).all() for polygon in polygons):
        raise ValueError("a polygon has a coordinate that is not finite, or far outside the image")
    if not (rings := [polygon.tolist() for polygon in polygons if len(polygon) >= 6]):
        raise ValueError("no polygon has three points")
    rle = coco_mask.merge(coco_mask.fr_py_objects(rings, height, width))
    if not coco_mask.area(rle) and max(map(max, rings)) <= 1:
        raise ValueError("its coordinates look normalized")
    return rle["counts"].decode()


def _encode_run_lengths(rle: dict[str, Any], width: int, height: int) -> str:
    if list(rle["size"]) != [height, width]:
        raise ValueError(f"its size is {rle['size']!s:.40}, but the image's is {[height, width]}")
    counts = rle["counts"]
    counts = counts.decode() if isinstance(counts, bytes) else counts
    lengths = _parse_counts(counts) if isinstance(counts, str) else np.array(counts, np.int64)
    if lengths.sum() != width * height or (lengths < 0).any():
        raise ValueError(f"its run lengths do not add up to the image's {width * height} pixels")
    uncompressed = {"size": [height, width], "counts": lengths.tolist()}
    return coco_mask.fr_py_objects(uncompressed, height, width)["counts"].decode()


def _parse_counts(text: str) -> np.ndarray:
    """The run lengths of a compressed string. The COCO libraries accept a truncated one."""
    codes = np.frombuffer(text.encode("ascii"), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 0x20 == 0) + 1
    starts = np.append(0, ends[:-1])
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, ends - starts))
    lengths = np.add.reduceat((codes & 0x1F) << shifts, starts)
    lengths -= (codes[ends - 1] & 0x10) << (shifts[ends - 1] + 1)
    lengths[1::2], lengths[2::2] = lengths[1::2].cumsum(), lengths[2::2].cumsum()
    return lengths


def _encode_upright(segmentation: Any, width: int, height: int, orientation: int) -> str:
    """`width` and `height` are those of the stored frame, which `orientation` transposes."""
    counts = encode_segmentation(segmentation, width, height)
    stored = decode_mask({"size": [height, width], "counts": counts}) > 0
    upright = stored[:: -1 if orientation in (6, 7) else 1, :: -1 if orientation >= 7 else 1].T
    return encode_region(upright, 0, 0, (height, width))["counts"]
