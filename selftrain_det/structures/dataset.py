"""The columnar dataset type that every label format is read into."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa

from selftrain_det.structures.masks import MaskColumn, Rle
from selftrain_det.utils.errors import UserError, format_truncated_list
from selftrain_det.utils.file_io import compute_hash, join_path

COCO_DETECTION_LIMIT = 100
_BOX_COLUMNS = (
    "boxes", "labels", "ignored", "areas", "scores", "weights", "ranking_scores", "masks",
)  # fmt: skip


class Box(NamedTuple):
    """A box as parsed from a label file. `area` and `score` are NaN if undeclared."""

    left: float
    top: float
    right: float
    bottom: float
    label: int
    ignored: bool = False
    area: float = np.nan
    score: float = np.nan


@dataclass
class ImageRecord:
    """An image as parsed from a label file. `width` and `height` are 0 if undeclared."""

    image_id: int | str
    name: str
    width: int = 0
    height: int = 0
    boxes: list[Box] = field(default_factory=list)
    segmentations: list[Any] = field(default_factory=list)
    """If masks are read, each box's COCO segmentation or None."""


@dataclass
class Detections:
    """The detections of one image, in the pixels of its upright frame."""

    size: tuple[int, int]
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    masks: list[Rle | None] | None = field(default=None, kw_only=True, repr=False)
    """Each box's mask, if the model predicts masks. It keeps its own size in `resize`."""

    def resize(self, size: tuple[int, int]) -> Self:
        scales = np.tile(np.divide(size, self.size), 2).astype(self.boxes.dtype)
        return replace(self, size=size, boxes=self.boxes * scales)

    def select(self, keep: np.ndarray) -> Self:
        boxes, scores, labels = self.boxes[keep], self.scores[keep], self.labels[keep]
        masks = self.masks and list(compress(self.masks, keep))
        return replace(self, boxes=boxes, scores=scores, labels=labels, masks=masks)

    def list_mask_counts(self) -> list[str | None]:
        return [rle["counts"] if rle else None for rle in self.masks or [None] * len(self.scores)]


class ClassMetadata(Protocol):
    @property
    def classes(self) -> tuple[str, ...]: ...

    @property
    def category_ids(self) -> tuple[int | str, ...]: ...


@dataclass(frozen=True, eq=False)
class DetectionDataset:
    """N images with M boxes: ground truth, or with `scores`, a model's detections."""

    source: str
    """The dataset's name in messages."""
    root: Path
    names: pa.Array
    """N paths, relative to `root` unless they are absolute."""
    image_ids: np.ndarray
    """The N ids that the user's file gave."""
    sizes: np.ndarray
    """N x (width, height) of the upright images."""
    offsets: np.ndarray
    """N + 1 indices: the boxes of image i are rows offsets[i]:offsets[i + 1]."""
    boxes: np.ndarray
    """M x (left, top, right, bottom) in pixels."""
    labels: np.ndarray
    """M indices into `classes`."""
    ignored: np.ndarray
    """M flags for crowd, difficult and uncertain boxes: neither object nor background."""
    classes: tuple[str, ...]
    category_ids: tuple[int | str, ...]
    """The id that the user's file gave each class."""
    areas: np.ndarray | None = None
    scores: np.ndarray | None = None
    weights: np.ndarray | None = None
    """M weights of pseudo boxes, from 1 (object) to 0 (background)."""
    ranking_scores: np.ndarray | None = None
    """Scores that a pseudo-label filter has adjusted; later filters rank boxes by them."""
    masks: MaskColumn | None = None

    @classmethod
    def from_records(
        cls,
        source: object,
        root: Path,
        records: Sequence[ImageRecord],
        classes: Sequence[str],
        category_ids: Sequence[int | str],
    ) -> "DetectionDataset":
        rows = np.array([box for record in records for box in record.boxes], np.float64)
        rows, masks = rows.reshape(-1, len(Box._fields)), None
        if any(any(record.segmentations) for record in records):
            padded = (record.segmentations or [None] * len(record.boxes) for record in records)
            masks = MaskColumn.from_segmentations([x for entries in padded for x in entries])
        return cls(
            source=str(source),
            root=root,
            names=pa.array([record.name for record in records], pa.string()),
            image_ids=np.array([record.image_id for record in records], object),
            sizes=np.array([(r.width, r.height) for r in records], np.int64).reshape(-1, 2),
            offsets=compute_offsets([len(record.boxes) for record in records]),
            boxes=rows[:, :4].copy(),
            labels=rows[:, 4].astype(np.int32),
            ignored=rows[:, 5].astype(bool),
            areas=rows[:, 6].copy(),
            scores=None if np.isnan(rows[:, 7]).all() else rows[:, 7].copy(),
            classes=tuple(classes),
            category_ids=tuple(category_ids),
            masks=masks,
        )

    @classmethod
    def from_detections(
        cls, root: Path, names: pa.Array, results: Sequence[Detections], model: ClassMetadata
    ) -> "DetectionDataset":
        offsets, masks = compute_offsets([len(result.scores) for result in results]), None
        if any(result.masks is not None for result in results):
            masks = MaskColumn.from_counts([x for r in results for x in r.list_mask_counts()])
        return cls(
            source=str(root),
            root=root,
            names=names,
            image_ids=np.arange(1, len(names) + 1),
            sizes=np.array([result.size for result in results]),
            offsets=offsets,
            boxes=np.concatenate([result.boxes for result in results], dtype=np.float64),
            labels=np.concatenate([result.labels for result in results]),
            scores=np.concatenate([result.scores for result in results], dtype=np.float64),
            ignored=np.zeros(offsets[-1], bool),
            classes=model.classes,
            category_ids=model.category_ids,
            masks=masks,
        )

    def __len__(self) -> int:
        return len(self.names)

    def get_name(self, image: int) -> str:
        return self.names[image].as_py()

    def get_path(self, image: int) -> Path:
        return Path(join_path(self.root, self.get_name(image)))

    def get_rows(self, image: int) -> slice:
        return slice(self.offsets[image], self.offsets[image + 1])

    def get_detections(self, image: int) -> Detections:
        rows, (width, height) = self.get_rows(image), self.sizes[image]
        columns = self.boxes[rows], self.confidences[rows], self.labels[rows]
        return Detections((width, height), *columns, masks=self.read_masks(image))

    def read_masks(self, image: int | None = None) -> list[Rle | None] | None:
        """The mask of each box of one image, or of all. None if the dataset has no masks."""
        if self.masks is None:
            return None
        masks = self.masks if image is None else self.masks[self.get_rows(image)]
        images = self.image_indices if image is None else np.full(len(masks.rows), image)
        entries = zip(self.sizes[images, ::-1].tolist(), masks.read(), strict=True)
        return [{"size": size, "counts": counts} if counts else None for size, counts in entries]

    @property
    def image_indices(self) -> np.ndarray:
        """For each box, the index of its image."""
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.offsets))

    @property
    def box_sizes(self) -> np.ndarray:
        return self.boxes[:, 2:] - self.boxes[:, :2]

    @property
    def box_areas(self) -> np.ndarray:
        """The declared areas (mask areas in COCO), or else width x height."""
        computed = self.box_sizes.prod(axis=1)
        return (
            computed if self.areas is None else np.where(np.isnan(self.areas), computed, self.areas)
        )

    @property
    def coco_boxes(self) -> np.ndarray:
        return np.hstack([self.boxes[:, :2], self.box_sizes], dtype=np.float64)

    @property
    def confidences(self) -> np.ndarray:
        """The scores; 1 for ground truth."""
        return np.broadcast_to(1.0, len(self.boxes)) if self.scores is None else self.scores

    def count_boxes_by_class(self) -> np.ndarray:
        return np.bincount(self.labels[~self.ignored], minlength=len(self.classes))

    def compute_detection_limit(self) -> int:
        """Maximum detections per image: COCO's 100, unless an image has more objects."""
        max_count = int(np.bincount(self.image_indices[~self.ignored], minlength=1).max())
        return COCO_DETECTION_LIMIT if max_count <= COCO_DETECTION_LIMIT else 2 * max_count

    def compute_fingerprint(self) -> str:
        columns = (self.sizes, self.offsets, self.boxes, self.labels, self.ignored)
        masks = [] if self.masks is None else [" ".join(x or "" for x in self.masks.read())]
        return compute_hash(*self.classes, *(column.tobytes() for column in columns), *masks)

    def select_boxes(self, keep: np.ndarray) -> "DetectionDataset":
        if keep.all():
            return self
        counts = np.bincount(self.image_indices[keep], minlength=len(self))
        return replace(self, offsets=compute_offsets(counts), **self._select_box_columns(keep))

    def take(self, images: np.ndarray) -> "DetectionDataset":
        """The images with these indices, in this order."""
        counts = np.diff(self.offsets)[images]
        offsets = compute_offsets(counts)
        rows = np.repeat(self.offsets[images] - offsets[:-1], counts) + np.arange(offsets[-1])
        return replace(
            self,
            names=self.names.take(images),
            image_ids=self.image_ids[images],
            sizes=self.sizes[images],
            offsets=offsets,
            **self._select_box_columns(rows),
        )

    def replace_boxes(
        self,
        images: np.ndarray,
        boxes: np.ndarray,
        labels: np.ndarray,
        scores: np.ndarray,
        masks: MaskColumn | None = None,
    ) -> "DetectionDataset":
        """The same images and classes with other boxes; `images` holds each box's image index."""
        order = np.argsort(images, kind="stable")
        return replace(
            self,
            offsets=compute_offsets(np.bincount(images, minlength=len(self))),
            boxes=boxes[order],
            labels=labels[order],
            scores=scores[order],
            ignored=np.zeros(len(order), bool),
            areas=None,
            masks=masks and masks[order],
        )

    def remap_classes(self, other: ClassMetadata) -> "DetectionDataset":
        """Renumber the boxes by class name, dropping those of classes that `other` lacks."""
        if self.classes == other.classes:
            return replace(self, category_ids=other.category_ids)
        label_by_name = {name: index for index, name in enumerate(other.classes)}
        labels = np.array([label_by_name.get(name, -1) for name in self.classes], np.int32)[
            self.labels
        ]
        renumbered = replace(
            self, labels=labels, classes=other.classes, category_ids=other.category_ids
        )
        return renumbered.select_boxes(labels >= 0)

    def require_classes_in(self, classes: Sequence[str], reference_name: object) -> None:
        """Raise UserError if a box has a class that is not in `classes`."""
        present = (self.classes[label] for label in np.flatnonzero(self.count_boxes_by_class()))
        if unknown := [name for name in present if name not in classes]:
            raise UserError(
                f"{self.source} has boxes of classes that {reference_name} lacks: "
                f"{format_truncated_list(unknown)}. That has {len(classes)} classes: "
                f"{format_truncated_list(classes)}. Classes are matched by name, so fix the "
                "names, or train on data that contains these classes."
            )

    def _select_box_columns(self, rows: np.ndarray) -> dict[str, Any]:
        columns = {name: getattr(self, name) for name in _BOX_COLUMNS}
        return {name: column[rows] for name, column in columns.items() if column is not None}


def list_corners(boxes: np.ndarray) -> np.ndarray:
    """N x 4 x (x, y): each box as a polygon, clockwise from its top left corner."""
    return boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)


def compute_offsets(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def merge_datasets(parts: Sequence[DetectionDataset]) -> DetectionDataset:
    """Concatenate labeled datasets, matching classes by name. Ids that collide get a prefix."""
    if len(parts) == 1:
        return parts[0]
    ids: dict[str, int | str] = {}
    for part in parts:
        for name, category_id in zip(part.classes, part.category_ids, strict=True):
            ids.setdefault(name, category_id)
    distinct = len(set(map(str, ids.values()))) == len(ids)
    category_ids = tuple(ids.values() if distinct else range(1, len(ids) + 1))
    union = replace(parts[0], classes=tuple(ids), category_ids=category_ids)
    parts = [part.remap_classes(union) for part in parts]
    columns: dict[str, Any] = dict.fromkeys(_BOX_COLUMNS)
    for name in ("sizes", "boxes", "labels", "ignored"):
        columns[name] = np.concatenate([getattr(part, name) for part in parts])
    columns["areas"] = np.concatenate([part.box_areas for part in parts])
    if any(part.masks for part in parts):
        counts = (part.masks.read() if part.masks else [None] * len(part.boxes) for part in parts)
        columns["masks"] = MaskColumn.from_counts([x for entries in counts for x in entries])
    image_ids = [image_id for part in parts for image_id in part.image_ids.tolist()]
    if len(set(map(str, image_ids))) < len(image_ids):
        image_ids = [f"{n}:{x}" for n, part in enumerate(parts, 1) for x in part.image_ids]
    paths = [str(part.get_path(image)) for part in parts for image in range(len(part))]
    return replace(
        union,
        source=" + ".join(part.source for part in parts),
        names=pa.array(paths, pa.string()),
        image_ids=np.array(image_ids, object),
        offsets=compute_offsets(np.concatenate([np.diff(part.offsets) for part in parts])),
        **columns,
    )


def sample_indices(count: int, fraction: float, seed: int) -> np.ndarray:
    """Sorted indices of a `fraction` of `count` items. Samples of one seed are nested."""
    order = np.random.default_rng(seed).permutation(count)
    return np.sort(order[: max(1, round(fraction * count))])
