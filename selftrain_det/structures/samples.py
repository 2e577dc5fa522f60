"""What mappers produce and models consume."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NotRequired, TypedDict

if TYPE_CHECKING:
    import numpy as np
    from detectron2.structures import Instances
    from torch import Tensor

type Batches[Sample] = dict[str, Sequence[Sample]]
"""One step's samples, by stream name."""
type Losses = dict[str, Tensor]


class ImageSample(TypedDict):
    """Detectron2's input format for inference."""

    image: Tensor
    """uint8, 3 x H x W."""
    height: NotRequired[int]
    """With `width`, the size that detections are scaled to; by default that of `image`."""
    width: NotRequired[int]


class DetectionSample(ImageSample):
    instances: Instances
    """`gt_boxes`, `gt_classes` and, for soft pseudo-labels, `gt_weights` in (0, 1]. With masks,
    `gt_mask_patches`: uint8 squares that span the boxes, and are 0 for a box with no mask."""
    ignore_boxes: NotRequired[Tensor]
    """K x 4 regions that are neither object nor background."""
    seed: NotRequired[int]
    """Seeds the model's sampling, so that it does not depend on the position in the batch."""


class ViewSample(TypedDict):
    views: list[np.ndarray]
    """uint8, H x W x 3 each."""
    label: int
