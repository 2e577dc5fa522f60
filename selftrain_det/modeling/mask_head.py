"""Trains and runs Detectron2's mask heads on masks that are given as patches over their boxes."""

from dataclasses import dataclass, replace

import torch
from detectron2.modeling.roi_heads import StandardROIHeads
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from selftrain_det.layers.roi_align import apply_roi_pooler
from selftrain_det.modeling.matching import POSITIVE, SampledMatches, replace_by_unit_box
from selftrain_det.structures.batches import PaddedSamples
from selftrain_det.structures.padded_detections import MaskedDetections, PaddedDetections


@dataclass(frozen=True, eq=False)
class MaskPatches:
    """Has the part of the interface of Detectron2's `BitMasks` that a mask loss uses."""

    patches: Tensor
    boxes: Tensor

    def __len__(self) -> int:
        return len(self.boxes)

    def crop_and_resize(self, regions: Tensor, size: int) -> Tensor:
        """R x size x size flags: each mask at the cell centers of its region."""
        steps = (torch.arange(size, device=regions.device) + 0.5) / size
        points = regions[:, :2, None].lerp(regions[:, 2:, None], steps)
        low, high = self.boxes[:, :2, None], self.boxes[:, 2:, None]
        xs, ys = (2 * (points - low) / (high - low) - 1).unbind(1)
        grid = torch.stack(torch.broadcast_tensors(xs[:, None], ys[:, :, None]), dim=3)
        return F.grid_sample(self.patches[:, None].float(), grid, align_corners=False)[:, 0] > 127


def compute_mask_loss(
    heads: StandardROIHeads,
    pyramid: dict[str, Tensor],
    samples: PaddedSamples,
    regions: Tensor,
    sampled: SampledMatches,
) -> Tensor:
    """The mean over each image's positive regions that have a mask, and then over the images."""
    has_mask = samples.masks.flatten(2).amax(dim=2).gather(1, sampled.box_indices) > 0
    is_selected = has_mask & (sampled.labels == POSITIVE)
    images, columns = is_selected.nonzero(as_tuple=True)
    if not len(images):
        return sum(weight.sum() for weight in heads.mask_head.parameters()) * 0  # type: ignore[return-value]
    rows, counts = (images, sampled.box_indices[images, columns]), is_selected.sum(dim=1)
    boxes = regions[images, columns]
    logits = _compute_logits(heads, pyramid, boxes.split(counts.tolist()), samples.classes[rows])
    masks = MaskPatches(samples.masks[rows], samples.boxes[rows])
    targets = masks.crop_and_resize(boxes, logits.shape[1]).float()
    errors = F.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(dim=(1, 2))
    return (errors * samples.weights[rows] / counts[images]).sum() / len(samples)


def predict_masks(
    heads: StandardROIHeads, pyramid: dict[str, Tensor], detections: PaddedDetections
) -> MaskedDetections:
    boxes, classes = replace_by_unit_box(detections.boxes, ~detections.is_valid), detections.classes
    if torch.jit.is_tracing():
        masks = _compute_logits(heads, pyramid, (boxes[0],), classes[0]).sigmoid()[None]
    else:
        # The first column keeps the batch from being empty.
        is_needed = detections.is_valid | (torch.arange(boxes.shape[1], device=boxes.device) == 0)
        regions = boxes[is_needed].split(is_needed.sum(dim=1).tolist())
        logits = _compute_logits(heads, pyramid, regions, classes[is_needed])
        masks = logits.new_zeros(*classes.shape, *logits.shape[1:])
        masks[is_needed] = logits.sigmoid()
    return MaskedDetections(**vars(replace(detections, boxes=boxes)), masks=masks)


def _compute_logits(
    heads: StandardROIHeads,
    pyramid: dict[str, Tensor],
    regions: tuple[Tensor, ...],
    classes: Tensor,
) -> Tensor:
    """R x S x S float32 logits of each region's class."""
    features = [pyramid[name] for name in heads.mask_in_features]
    pooled = apply_roi_pooler(heads.mask_pooler, features, list(map(Boxes, regions)))
    *layers, predictor = heads.mask_head
    hidden = nn.Sequential(*layers)(pooled).permute(0, 2, 3, 1)
    # Only one class's filter is applied to each region.
    classes = classes.clamp(max=predictor.out_channels - 1)
    logits = hidden.flatten(1, 2) @ predictor.weight.flatten(1)[classes][..., None]
    return logits.view(hidden.shape[:3]).float() + predictor.bias[classes][:, None, None]


def adapt_mask_targets(
    head: nn.Module, arguments: tuple[Tensor, list[Instances]]
) -> tuple[Tensor, list[Instances]]:
    """A forward pre-hook that gives a plain mask head `gt_masks`, and no region that has none."""
    if not head.training:
        return arguments
    (features, images), selections, results = arguments, [], []
    for instances in images:
        is_selected = torch.zeros(len(instances), dtype=torch.bool, device=features.device)
        if instances.has("gt_mask_patches"):
            is_selected = instances.gt_mask_patches.flatten(1).any(dim=1).bool()
        selections.append(is_selected)
        results.append(selected := instances[is_selected])
        if len(selected):
            selected.gt_masks = MaskPatches(selected.gt_mask_patches, selected.gt_boxes.tensor)
    return features[torch.cat(selections)], results
