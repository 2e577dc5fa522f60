"""The rows of a YOLO label file: boxes, polygons or poses, as fractions of the upright image."""

import re
from collections.abc import Mapping
from pathlib import Path

from selftrain_det.data.formats.detection import detect_format
from selftrain_det.data.formats.geometry import Corners, convert_center_box
from selftrain_det.data.formats.unsupported import REMEDY_BY_FORMAT, build_unsupported_error
from selftrain_det.structures.dataset import Box
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.parsers import MAX_SMALL_FILE_BYTES, parse_lines

# With fewer, a polygon that touches the border can look like keypoints with visibility 0 or 1.
_MIN_UNAMBIGUOUS_KEYPOINTS = 5


def read_rows(
    file: Path,
    size: tuple[int, int],
    label_by_id: Mapping[int, int],
    keypoint_count: int,
    with_masks: bool,
) -> tuple[list[Box], list[list[list[float]] | None]]:
    """The file's boxes and COCO segmentations, in the pixels of an image of `size` (width, height).

    Args:
        keypoint_count: From `kpt_shape`; 0 if the dataset declares none.
    """
    boxes, segmentations, (width, height) = [], [], size
    for line_number, line in enumerate(parse_lines(file, MAX_SMALL_FILE_BYTES), start=1):
        if not line or line.startswith("#"):
            continue
        try:
            class_id, *values = map(float, _split_row(line))
            if class_id not in label_by_id:
                raise ValueError(f"the dataset names no class {class_id:g}")
            (left, top, right, bottom), polygon = _parse_shape(values, keypoint_count)
        except ValueError as error:
            if (description := detect_format(file)) in REMEDY_BY_FORMAT:
                raise build_unsupported_error(file, description) from None
            raise UserError(
                f"{file}, line {line_number}: {error}. A line is `class x y width height` in "
                "UTF-8, with the box's center and size as fractions of the image."
            ) from None
        scaled = left * width, top * height, right * width, bottom * height
        boxes.append(Box(*scaled, label_by_id[int(class_id)]))
        points = [x * size[n % 2] for n, x in enumerate(polygon)] if with_masks else None
        segmentations.append([points] if points else None)
    return boxes, segmentations


def _split_row(line: str) -> list[str]:
    cells = line.split()
    if "," not in line:
        return cells
    if len(cells) < 5 or any(cell.endswith(",") for cell in cells):
        return re.split(r"[,\s]+", line.strip(","))
    return [cell.replace(",", ".") for cell in cells]


def _parse_shape(values: list[float], keypoint_count: int) -> tuple[Corners, list[float]]:
    """The box, and the polygon if the row is one."""
    count = len(values)
    if count > 5 and keypoint_count:
        # Predictions append a score.
        if not {count - 4, count - 5} & {2 * keypoint_count, 3 * keypoint_count}:
            raise ValueError(f"its {count + 1} values do not match kpt_shape")
        values = values[:4]
    elif count > 5 and _has_visibility_flags(values):
        values = values[:4]
    if count < 4:
        raise ValueError(f"it has {count + 1} values")
    if any(value > 2 for value in values):
        raise ValueError("the coordinates look like pixels")
    if len(values) <= 5:  # A fifth value is a score.
        return convert_center_box(*values[:4]), []
    end = count - count % 2  # A polygon, followed by a score if the count is odd.
    xs, ys = values[0:end:2], values[1:end:2]
    return (min(xs), min(ys), max(xs), max(ys)), values[:end]


def _has_visibility_flags(values: list[float]) -> bool:
    """Whether a box is followed by (x, y, visibility) triples."""
    flags = values[6::3]
    if (len(values) - 4) % 3 or not set(flags) <= {0, 1, 2}:
        return False
    if 2 in flags or not any(values[4:]) or len(flags) >= _MIN_UNAMBIGUOUS_KEYPOINTS:
        return True
    if len(values) % 2:
        raise ValueError("it is a pose or a polygon with a score; for poses, declare kpt_shape")
    return False
