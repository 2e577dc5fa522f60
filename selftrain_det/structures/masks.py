"""Instance masks in COCO's run-length encoding (RLE), and a column of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, TypedDict

import numpy as np
import pyarrow as pa
from hotcoco import mask as coco_mask


class Rle(TypedDict):
    size: list[int]
    """The image's height and width."""
    counts: str


class MaskSource(Protocol):
    def take(self, indices: np.ndarray, /) -> Any:
        """An array whose `tolist` gives the entries with these indices."""


@dataclass(frozen=True, eq=False)
class MaskColumn:
    """For each box, the `counts` of its mask or None. Selecting rows reads and copies no mask."""

    source: MaskSource
    rows: np.ndarray

    @classmethod
    def from_counts(cls, counts: Sequence[str | None]) -> Self:
        return cls(pa.array(counts, pa.large_string()), np.arange(len(counts)))

    @classmethod
    def from_segmentations(cls, segmentations: Sequence[Any]) -> Self:
        """Holds a label file's values as they are, until `data.segmentations` encodes them."""
        return cls(np.fromiter(segmentations, object), np.arange(len(segmentations)))

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return replace(self, rows=self.rows[rows])

    def read(self) -> list[Any]:
        return self.source.take(self.rows).tolist()


def decode_mask(rle: Rle) -> np.ndarray:
    """H x W values of 0 and 1."""
    return coco_mask.decode(dict(rle))


def compute_mask_box(rle: Rle) -> tuple[int, int, int, int]:
    left, top, width, height = map(int, coco_mask.to_bbox(dict(rle)))
    return left, top, left + width, top + height


def encode_region(region: np.ndarray, left: int, top: int, size: tuple[int, int]) -> Rle:
    """The mask of an image of (width, height) that is empty outside `region`."""
    width, height = map(int, size)
    columns, rows = np.diff(region.T, prepend=False, append=False).nonzero()
    # A run that ends at the bottom of a column may continue at the top of the next.
    changes, repeats = np.unique((columns + left) * height + rows + top, return_counts=True)
    changes = changes[(repeats == 1) & (changes < width * height)]
    counts = np.diff(changes, prepend=0, append=width * height).tolist()
    rle = coco_mask.fr_py_objects({"size": [height, width], "counts": counts}, height, width)
    return {"size": [height, width], "counts": rle["counts"].decode()}


def paste_mask(probabilities: np.ndarray, box: np.ndarray, size: tuple[int, int]) -> Rle:
    """Stretch a square of probabilities over `box`, as Detectron2 does, and threshold it at 0.5."""
    cells, axes = np.arange(len(probabilities), dtype=np.float32), []
    starts = np.floor(box[:2]).clip(0, size).astype(int)
    for start, low, high, length in zip(starts, box[:2], box[2:], size, strict=True):
        centers = np.arange(start, min(np.ceil(high), length), dtype=np.float32) + 0.5
        positions = (centers - low) * (len(cells) / (high - low)) - 0.5
        axes.append((1 - np.abs(positions[:, None] - cells)).clip(min=0))
    return encode_region(
        (axes[0] @ probabilities.T @ axes[1].T).T >= 0.5, starts[0], starts[1], size
    )
