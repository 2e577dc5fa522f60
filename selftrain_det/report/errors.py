"""The confusion matrix and the worst errors of a detector at its operating threshold."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from selftrain_det.data.drawing import get_class_color
from selftrain_det.data.images import UnreadableImageError, read_image
from selftrain_det.data.tiles import render_region
from selftrain_det.evaluation.operating_point import UNMATCHED, BoxPairs
from selftrain_det.report.pages import BoxOverlay, Figure

_MAX_CLASS_COUNT, _FIGURES_PER_TYPE, _CROP_SIZE = 20, 4, 320
# A crop shows this multiple of the box, and at least this many pixels.
_CONTEXT, _MIN_CROP_EXTENT = 2.0, 96


@dataclass(frozen=True)
class ConfusionMatrix:
    classes: list[str]
    counts: list[list[int]]
    """Each row and column ends with the background."""


def build_confusion_matrix(pairs: BoxPairs) -> ConfusionMatrix:
    """The most frequent classes, and all others as one."""
    matrix, classes = pairs.compute_confusion_matrix(), pairs.ground_truth.classes
    order = np.argsort(-matrix[:-1].sum(axis=1), kind="stable")
    groups, names = [[k] for k in order], [classes[k] for k in order]
    if len(order) > _MAX_CLASS_COUNT:
        groups[_MAX_CLASS_COUNT - 1 :] = [list(order[_MAX_CLASS_COUNT - 1 :])]
        names[_MAX_CLASS_COUNT - 1 :] = ["(others)"]
    groups.append([len(classes)])
    return ConfusionMatrix(
        names, [[int(matrix[np.ix_(a, b)].sum()) for b in groups] for a in groups]
    )


def build_error_figures(pairs: BoxPairs) -> list[Figure]:
    """The most confident wrong classes and false detections, and the largest missed objects."""
    ground_truth, detections = pairs.ground_truth, pairs.detections
    is_false, is_missed = pairs.true_rows == UNMATCHED, pairs.detected_rows == UNMATCHED
    is_confused = np.not_equal(*pairs.get_labels()) & ~is_false & ~is_missed
    missed = np.flatnonzero(is_missed)
    missed = missed[np.argsort(-ground_truth.box_areas[pairs.true_rows[missed]], kind="stable")]
    figures = []
    for indices in (np.flatnonzero(is_confused), np.flatnonzero(is_false), missed):
        for index in indices[:_FIGURES_PER_TYPE]:
            true_row, row = pairs.true_rows[index], pairs.detected_rows[index]
            source, source_row = (ground_truth, true_row) if row == UNMATCHED else (detections, row)
            with suppress(UnreadableImageError):
                image = int(source.image_indices[source_row])
                figure = _crop_error(pairs, image, source.boxes[source_row], row)
                figures.append(replace(figure, caption=_describe_error(pairs, true_row, row)))
    return figures


def _describe_error(pairs: BoxPairs, true_row: int, row: int) -> str:
    ground_truth, detections = pairs.ground_truth, pairs.detections
    if row == UNMATCHED:
        return f"Missed: {ground_truth.classes[ground_truth.labels[true_row]]}"
    detected = f"{ground_truth.classes[detections.labels[row]]} ({detections.confidences[row]:.2f})"
    if true_row == UNMATCHED:
        return f"False or misplaced: {detected}"
    return f"Wrong class: {ground_truth.classes[ground_truth.labels[true_row]]} as {detected}"


def _crop_error(pairs: BoxPairs, image: int, box: np.ndarray, row: int) -> Figure:
    """A square around `box`, with the true boxes dashed and the detection `row` in color."""
    ground_truth = pairs.ground_truth
    decoded = read_image(ground_truth.get_path(image))
    size = np.array(decoded.size)
    extent = np.minimum(max(_CONTEXT * (box[2:] - box[:2]).max(), _MIN_CROP_EXTENT), size)
    corner = ((box[:2] + box[2:] - extent) / 2).clip(0, size - extent)
    pixels = render_region(decoded, np.append(corner, corner + extent), _CROP_SIZE / extent.max())
    offset = np.tile(corner, 2)
    boxes = ground_truth.boxes[ground_truth.get_rows(image)] - offset
    is_inside = ((boxes[:, 2:] > 0) & (boxes[:, :2] < extent)).all(axis=1)
    overlays = [BoxOverlay(corners) for corners in boxes[is_inside].tolist()]
    if row != UNMATCHED:
        overlays.append(
            BoxOverlay((box - offset).tolist(), get_class_color(pairs.detections.labels[row]))
        )
    return Figure.from_image(
        ground_truth.get_name(image), Image.fromarray(pixels), extent.tolist(), overlays
    )
