"""COCO's box and mask metrics, on a scale of 0 to 100."""

from functools import cached_property
from typing import Any, Literal, cast

import hotcoco
import numpy as np

from selftrain_det.evaluation.operating_point import measure_operating_point, select_threshold
from selftrain_det.structures.dataset import DetectionDataset, list_corners
from selftrain_det.structures.results import EvaluationResults, Metrics, OperatingPoint

_ALL, _SMALL, _MEDIUM, _LARGE = range(4)
_IOU_50, _IOU_75 = 0, 5


class CocoEvaluation:
    """COCO metrics of `detections`, which must have the images and classes of `ground_truth`."""

    def __init__(
        self,
        ground_truth: DetectionDataset,
        detections: DetectionDataset,
        threshold: float | None = None,
        iou_type: Literal["bbox", "segm"] = "bbox",
    ) -> None:
        """`threshold` is the model's operating threshold. By default it is the best one here."""
        self.ground_truth, self.detections, self._threshold = ground_truth, detections, threshold
        self.detection_limit = ground_truth.compute_detection_limit()
        # Users' ids may be strings, 0 or huge. Their order is kept, since it breaks tied scores.
        ids = ground_truth.image_ids.tolist()
        id_order = sorted(range(len(ids)), key=lambda i: (isinstance(ids[i], str), ids[i]))
        self.numeric_ids = numeric_ids = np.argsort(id_order) + 1
        true_masks = masks = None
        is_ignored = ground_truth.ignored
        if iou_type == "segm":
            true_masks, masks = _list_segmentations(ground_truth), _list_segmentations(detections)
            # An object that was labeled with a box alone is neither missed nor a false detection.
            is_ignored = is_ignored | [isinstance(x, list) for x in true_masks]
        sizes = zip(numeric_ids.tolist(), ground_truth.sizes.clip(min=1).tolist(), strict=True)
        coco = hotcoco.COCO.from_arrays(
            images=[{"id": i, "width": width, "height": height} for i, (width, height) in sizes],
            categories=[{"id": k + 1, "name": str(k)} for k in range(len(ground_truth.classes))],
            image_ids=numeric_ids[ground_truth.image_indices],
            category_ids=ground_truth.labels + 1,
            boxes=ground_truth.coco_boxes,
            area=ground_truth.box_areas,
            iscrowd=is_ignored,
            segmentation=true_masks,
        )
        columns = detections.coco_boxes, detections.confidences, detections.labels + 1
        rows = np.column_stack([numeric_ids[detections.image_indices], *columns])
        self.evaluation = hotcoco.COCOeval(coco, coco.load_res(rows, segmentation=masks), iou_type)
        self.evaluation.params.max_dets = [1, 10, self.detection_limit]
        self.evaluation.evaluate()
        self.evaluation.accumulate()
        tables = self.evaluation.eval or {}
        # (IoU, recall, class, area, limit), and the same without recall; -1 where undefined.
        self._precision = np.asarray(tables["precision"])
        self._recall = np.asarray(tables["recall"])

    @cached_property
    def metrics(self) -> Metrics:
        """The 12 COCO metrics; None for an area range without ground-truth boxes."""
        precision, recall = self._precision[..., -1], self._recall
        sizes = {"s": _SMALL, "m": _MEDIUM, "l": _LARGE}
        return {
            "AP": _average_defined(precision[..., _ALL]) or 0.0,
            "AP50": _average_defined(precision[_IOU_50, ..., _ALL]) or 0.0,
            "AP75": _average_defined(precision[_IOU_75, ..., _ALL]) or 0.0,
            **{f"AP{name}": _average_defined(precision[..., size]) for name, size in sizes.items()},
            "AR1": _average_defined(recall[..., _ALL, 0]),
            "AR10": _average_defined(recall[..., _ALL, 1]),
            "AR100": _average_defined(recall[..., _ALL, 2]),
            **{f"AR{name}": _average_defined(recall[..., size, 2]) for name, size in sizes.items()},
        }

    @property
    def ap(self) -> float:
        return self.metrics["AP"] or 0.0

    @cached_property
    def mask_evaluation(self) -> "CocoEvaluation | None":
        if self.ground_truth.masks is None or self.detections.masks is None:
            return None
        return CocoEvaluation(self.ground_truth, self.detections, iou_type="segm")

    @cached_property
    def operating_point(self) -> OperatingPoint:
        datasets, threshold = (self.ground_truth, self.detections), self._threshold
        if threshold is None:
            threshold = select_threshold(*datasets)
        return measure_operating_point(*datasets, threshold)

    @cached_property
    def per_class(self) -> dict[str, float | None]:
        precision, classes = self._precision[..., _ALL, -1], self.ground_truth.classes
        return {name: _average_defined(precision[..., k]) for k, name in enumerate(classes)}

    def get_precision_curve(self, *, strict: bool = False, label: int | None = None) -> list[float]:
        """Return precision at recall 0 to 100%, at IoU 0.75 if `strict`, else 0.5.

        The curve is that of class `label`, or the mean over classes if `label` is None.
        """
        table = self._precision[_IOU_75 if strict else _IOU_50, :, :, _ALL, -1]
        return [
            _average_defined(row) or 0.0 for row in (table if label is None else table[:, [label]])
        ]

    def compute_error_impacts(self) -> dict[str, float]:
        """Return the AP50 gain from fixing each of TIDE's error types."""
        delta_ap = self.evaluation.tide_errors()["delta_ap"]
        error_types = "Cls", "Loc", "Both", "Dupe", "Bkg", "Miss"
        return {error_type: 100 * delta_ap[error_type] for error_type in error_types}

    def as_json(self) -> EvaluationResults:
        details: dict[str, object] = {
            "per_class": self.per_class,
            "max_detections": self.detection_limit,
        }
        if masks := self.mask_evaluation:
            details["segm"] = {**masks.metrics, "per_class": masks.per_class}
        return cast(
            EvaluationResults, {**self.metrics, **details, "operating_point": self.operating_point}
        )


def _list_segmentations(dataset: DetectionDataset) -> list[Any]:
    """Each box's RLE, or for a box that has no mask, its rectangle as a list of one polygon."""
    rectangles = list_corners(dataset.boxes).reshape(-1, 8)
    masks = dataset.read_masks() or ()
    return [rle or [rectangles[row].tolist()] for row, rle in enumerate(masks)]


def _average_defined(values: np.ndarray) -> float | None:
    defined = values[values >= 0]
    return 100 * float(defined.mean()) if defined.size else None
