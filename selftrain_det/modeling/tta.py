"""Test-time augmentation (TTA): detection in flipped, shifted and zoomed views."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize

from selftrain_det.config import Config
from selftrain_det.config.schema.data import FlipMode
from selftrain_det.modeling.box_fusion import fuse_detections
from selftrain_det.modeling.detector import Detector
from selftrain_det.structures.batches import get_output_size
from selftrain_det.structures.padded_detections import MaskedDetections, PaddedDetections
from selftrain_det.structures.samples import ImageSample


class TtaTransform(NamedTuple):
    """One view. The fields are applied in this order."""

    flip_x: bool = False
    flip_y: bool = False
    transpose: bool = False
    zoom: float = 1.0
    shift: tuple[int, int] = (0, 0)

    def get_zoomed_size(self, size: Sequence[int]) -> tuple[int, int]:
        return max(1, round(size[0] * self.zoom)), max(1, round(size[1] * self.zoom))

    def get_size(self, size: Sequence[int]) -> tuple[int, int]:
        """The view's height and width, from the image's."""
        height, width = self.get_zoomed_size(size[::-1] if self.transpose else size)
        return height + self.shift[1], width + self.shift[0]


_T = TtaTransform
_FLIPPED_VIEWS = {
    "none": [_T()],
    "horizontal": [_T(), _T(True)],
    "vertical": [_T(), _T(False, True)],
    "any": [_T(), _T(True, True), _T(True, False, True), _T(False, False, True)],
}
# A shift moves objects against the strides, which changes a model's errors nearly as much as a
# flip does, and suits any data.
_SHIFTED_VIEWS = {
    "none": [_T(shift=shift) for shift in ((4, 4), (10, 6), (6, 10))],
    "horizontal": [_T(shift=(4, 4)), _T(True, shift=(10, 6))],
    "vertical": [_T(shift=(4, 4)), _T(False, True, shift=(6, 10))],
}
_ZOOMS = 0.8, 1.25, 0.9, 1.11


@dataclass(frozen=True)
class Tta:
    flips: FlipMode = "none"
    shift: bool = False
    """Complete the flipped views to four. With flips "any" it must be False."""
    zoom: bool = False
    """Add four zoomed views."""

    @classmethod
    def from_config(cls, cfg: Config) -> Self:
        """The teacher's TTA."""
        flips = cfg.INPUT.RANDOM_FLIP if cfg.SELFTRAIN.FLIP else "none"
        return cls(flips, cfg.SELFTRAIN.SHIFT and flips in _SHIFTED_VIEWS, cfg.SELFTRAIN.ZOOM)

    @property
    def transforms(self) -> list[TtaTransform]:
        views = _FLIPPED_VIEWS[self.flips] + (_SHIFTED_VIEWS[self.flips] if self.shift else [])
        zooms = _ZOOMS if self.zoom else ()
        return views + [view._replace(zoom=zoom) for view, zoom in zip(cycle(views), zooms)]

    @property
    def cost(self) -> float:
        """The pixels of all views, relative to those of the image."""
        return sum(view.zoom**2 for view in self.transforms)

    def __str__(self) -> str:
        """The value of `settings.flips` in a label store."""
        return self.flips + "+shift" * self.shift + "+zoom" * self.zoom

    def predict(self, detector: Detector, samples: Sequence[ImageSample]) -> PaddedDetections:
        """Each sample's fused detections, in its output size."""
        if self == NO_TTA:
            return detector.predict(samples)
        return fuse_detections([_predict_in_view(detector, samples, x) for x in self.transforms])


NO_TTA = Tta()


def _predict_in_view(
    detector: Detector, samples: Sequence[ImageSample], view: TtaTransform
) -> PaddedDetections:
    detections = detector.predict([{"image": _render_view(x["image"], view)} for x in samples])
    x0, y0, x1, y1 = (
        x - n for x, n in zip(detections.boxes.unbind(2), view.shift * 2, strict=True)
    )
    corners = (y0, x0, y1, x1) if view.transpose else (x0, y0, x1, y1)
    zoomed_sizes = [view.get_zoomed_size(sample["image"].shape[1:]) for sample in samples]
    sizes = list(map(get_output_size, samples))
    detections = replace(detections, boxes=torch.stack(corners, dim=2)).resize(zoomed_sizes, sizes)
    x0, y0, x1, y1 = detections.boxes.unbind(2)
    heights, widths = torch.tensor(sizes).to(x0.device, non_blocking=True).split(1, dim=1)
    x0, x1 = (widths - x1, widths - x0) if view.flip_x else (x0, x1)
    y0, y1 = (heights - y1, heights - y0) if view.flip_y else (y0, y1)
    if isinstance(detections, MaskedDetections):
        masks = detections.masks.mT if view.transpose else detections.masks
        detections = replace(detections, masks=masks.flip([3] * view.flip_x + [2] * view.flip_y))
    return replace(detections, boxes=torch.stack([x0, y0, x1, y1], dim=2))


def _render_view(image: Tensor, view: TtaTransform) -> Tensor:
    if axes := [axis for axis, is_flipped in ((2, view.flip_x), (1, view.flip_y)) if is_flipped]:
        image = image.flip(axes)
    if view.zoom != 1:
        # Bicubic, since a model predicts larger boxes on blurrier images.
        size = list(view.get_zoomed_size(image.shape[1:]))
        image = resize(image, size, InterpolationMode.BICUBIC)
    image, (left, top) = image.mT if view.transpose else image, view.shift
    return F.pad(image, (left, 0, top, 0), "replicate") if left or top else image
