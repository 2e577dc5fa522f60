"""Template rendering, and the figures and charts that templates draw as SVG."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from selftrain_det.data.drawing import get_class_color
from selftrain_det.data.images import UnreadableImageError, read_image
from selftrain_det.data.polygons import trace_polygon
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.structures.masks import Rle
from selftrain_det.utils.file_io import write_text

_MAX_FIGURE_SIZE = 640
_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("selftrain_det.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, template: str, **context: object) -> None:
    write_text(path, _templates.get_template(template).render(context))


@dataclass
class BoxOverlay:
    """A box on a figure. It is drawn dashed if it has no color."""

    box: Sequence[float]
    color: str = ""
    caption: str = ""
    polygon: str = ""
    """The SVG points of its mask."""


@dataclass
class Figure:
    title: str
    source: str
    size: Sequence[int]
    """The (width, height) that the overlay coordinates refer to."""
    overlays: list[BoxOverlay]
    caption: str = ""

    @classmethod
    def from_image(
        cls, title: str, image: Image.Image, size: Sequence[int], overlays: list[BoxOverlay]
    ) -> "Figure":
        image.thumbnail((_MAX_FIGURE_SIZE, _MAX_FIGURE_SIZE))
        image.save(encoded := io.BytesIO(), "JPEG", quality=75)
        source = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
        return cls(title, source, size, overlays)


def build_overlays(
    dataset: DetectionDataset, image_index: int, *, min_score: float = 0, dashed: bool = False
) -> list[BoxOverlay]:
    """Return the boxes of one image. Ignored boxes, or all boxes if `dashed`, are dashed."""
    overlays, masks = [], dataset.read_masks(image_index) or ()
    for row, rle in zip_longest(range(*dataset.offsets[image_index : image_index + 2]), masks):
        label, box = dataset.labels[row], dataset.boxes[row].tolist()
        score = 1.0 if dataset.scores is None else dataset.scores[row]
        if dashed or dataset.ignored[row]:
            overlays.append(BoxOverlay(box))
        elif score >= min_score:
            caption = dataset.classes[label] + ("" if dataset.scores is None else f" {score:.2f}")
            overlays.append(BoxOverlay(box, get_class_color(label), caption, format_polygon(rle)))
    return overlays


def format_polygon(rle: Rle | None) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in trace_polygon(rle))


def build_figures(
    dataset: DetectionDataset, overlays: Mapping[int, list[BoxOverlay]]
) -> list[Figure]:
    """Return a figure for each image index in `overlays`, skipping unreadable files."""
    figures = []
    for image_index, image_overlays in overlays.items():
        try:
            decoded = read_image(dataset.get_path(image_index), _MAX_FIGURE_SIZE)
        except UnreadableImageError:
            continue
        name = dataset.get_name(image_index)
        figures.append(Figure.from_image(name, decoded.image, decoded.size, image_overlays))
    return figures


@dataclass
class Series:
    name: str
    xs: Sequence[float]
    ys: Sequence[float]
    error_bars: Sequence[float] = ()
    """Half the length of each point's error bar. With these, the points are drawn as dots."""
    color: int | None = None
    dashed: bool = False
    has_dots: bool = False


@dataclass
class Chart:
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    x_ticks: Mapping[float, str]
    y_max: float = 0

    @property
    def y_ticks(self) -> list[float]:
        """Round tick values from 0 to just above the maximum."""
        maxima = (max(line.ys) + max(line.error_bars, default=0) for line in self.series)
        return list_round_ticks(self.y_max or max(maxima, default=0) or 1)


def list_round_ticks(limit: float) -> list[float]:
    magnitude = 10 ** math.floor(math.log10(limit / 5))
    step = next(magnitude * m for m in (1, 2, 5, 10) if magnitude * m * 5 >= limit)
    return np.arange(0, limit + 0.999 * step, step).tolist()
