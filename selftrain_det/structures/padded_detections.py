"""The detections of a batch of images in three tensors. Their operations can be traced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn import functional as F

from selftrain_det.structures.batches import TensorBatch, stack_padded
from selftrain_det.structures.dataset import Detections
from selftrain_det.structures.masks import paste_mask

type ImageSizes = Sequence[tuple[int, int]]
"""Heights and widths."""


def select_largest(values: Tensor, max_count: int) -> tuple[Tensor, Tensor]:
    """`topk` of N x K `values`, which may be fewer than `max_count`."""
    if torch.jit.is_tracing():
        return values.topk(torch._shape_as_tensor(values)[1].clamp(max=max_count))  # type: ignore[arg-type]
    return values.topk(min(values.shape[1], max_count))


def gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """From N x M x ... `table`, the rows with N x K `indices`."""
    row_shape = table.shape[2:]
    expanded = indices[(..., *[None] * len(row_shape))].expand(-1, -1, *row_shape)
    return table.gather(1, expanded)


@dataclass(frozen=True, eq=False)
class PaddedDetections(TensorBatch):
    boxes: Tensor
    """N x K x 4, where K is at least 1."""
    scores: Tensor
    """N x K. An entry with a score of -inf is padding."""
    classes: Tensor

    @classmethod
    def from_instances(cls, images: Sequence[Instances]) -> Self:
        if torch.jit.is_tracing():
            (image,) = images
            scores = F.pad(image.scores, (0, 1), value=-math.inf)[None]
            boxes = F.pad(image.pred_boxes.tensor, (0, 0, 0, 1))[None]
            return cls(boxes, scores, F.pad(image.pred_classes, (0, 1))[None])
        return cls(
            stack_padded([x.pred_boxes.tensor for x in images]),
            stack_padded([x.scores for x in images], -math.inf),
            stack_padded([x.pred_classes for x in images]),
        )

    @classmethod
    def from_arrays(cls, image: Detections) -> Self:
        """A batch of one image."""
        return cls(
            stack_padded([torch.tensor(image.boxes).float()]),
            stack_padded([torch.tensor(image.scores).float()], -math.inf),
            stack_padded([torch.tensor(image.labels).long()]),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Each image gets its entries of all `parts`."""
        return cls(*(torch.cat([getattr(x, name) for x in parts], 1) for name in vars(parts[0])))

    @property
    def is_valid(self) -> Tensor:
        return self.scores > -math.inf

    def select(self, mask: Tensor) -> Self:
        return replace(self, scores=self.scores.masked_fill(~mask, -math.inf))

    def gather(self, indices: Tensor) -> Self:
        return self.map_tensors(lambda column: gather_rows(column, indices))

    def keep_top(self, max_count: int = 2**30) -> Self:
        """Sort by descending score, and drop the columns that are padding in every image."""
        if torch.jit.is_tracing():
            return self.gather(select_largest(self.scores, max_count)[1])
        count = self.is_valid.sum(dim=1).max().clamp(1, max_count)
        # Stable, so that the order of equal scores does not depend on the padding.
        return self.gather(self.scores.argsort(dim=1, descending=True, stable=True)[:, :count])

    def clip(self, sizes: Tensor) -> Self:
        """Clip to N x (height, width)."""
        corners = sizes.flip(1).repeat(1, 2)[:, None].to(self.boxes.dtype)
        return replace(self, boxes=self.boxes.clamp(min=0).minimum(corners))

    def drop_small(self, min_size: float = 0) -> Self:
        is_large = self.boxes[..., 2:] - self.boxes[..., :2] > min_size
        return self.select(is_large[..., 0] & is_large[..., 1])

    def resize(self, sizes: ImageSizes, new_sizes: ImageSizes) -> Self:
        """Scale and clip to `new_sizes`, and drop the boxes that are then empty."""
        table = torch.from_numpy(np.stack([np.divide(new_sizes, sizes), new_sizes])).float()
        scales, limits = table.to(self.boxes.device, non_blocking=True)
        boxes = self.boxes * scales.flip(1).repeat(1, 2)[:, None]
        return replace(self, boxes=boxes).clip(limits).drop_small()

    def get_instances(self, index: int, size: Any) -> Instances:
        rows = self.is_valid[index].nonzero()[:, 0]
        boxes, scores, classes, *masks = (x[index][rows] for x in vars(self).values())
        fields = {"pred_mask_patches": masks[0]} if masks else {}
        return Instances(
            size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes, **fields
        )

    def copy_to_host(self, sizes: ImageSizes) -> list[Detections]:
        """One transfer for all images."""
        columns = self.boxes, self.scores[..., None], self.classes[..., None]
        tables = torch.cat([x.float() for x in columns], dim=2).cpu().numpy()
        return [
            Detections(size[::-1], rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int64))
            for size, rows in zip(sizes, (x[x[:, 4] > -math.inf] for x in tables), strict=True)
        ]


@dataclass(frozen=True, eq=False)
class MaskedDetections(PaddedDetections):
    masks: Tensor
    """N x K x S x S probabilities. Each square spans its box."""

    @classmethod
    def from_upstream(cls, images: Sequence[Instances]) -> Self:
        """From the result of a Mask R-CNN before its masks are pasted."""
        columns = vars(PaddedDetections.from_instances(images))
        masks = [image.pred_masks[:, 0].float() for image in images]
        if torch.jit.is_tracing():
            return cls(**columns, masks=F.pad(masks[0], (0, 0, 0, 0, 0, 1))[None])
        return cls(**columns, masks=stack_padded(masks))

    def copy_to_host(self, sizes: ImageSizes) -> list[Detections]:
        images = super().copy_to_host(sizes)
        patches = iter(self.masks[self.is_valid].cpu().numpy())
        for image in images:
            image.masks = [paste_mask(next(patches), box, image.size) for box in image.boxes]
        return images
