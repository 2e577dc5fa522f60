"""Detectron2's Faster R-CNN and Mask R-CNN, with the same weights and fewer FLOPs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from detectron2.config import configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes, ImageList
from torch import Tensor
from torch.nn import functional as F

from selftrain_det.config import Config
from selftrain_det.config.keys import flatten
from selftrain_det.layers.box_overlap import compute_areas
from selftrain_det.layers.losses import compute_box_loss
from selftrain_det.layers.nms import apply_nms
from selftrain_det.layers.roi_align import apply_roi_pooler
from selftrain_det.layers.sparse_conv import compute_sparse_outputs, flatten_feature_maps
from selftrain_det.modeling.detector import Detector
from selftrain_det.modeling.mask_head import compute_mask_loss, predict_masks
from selftrain_det.modeling.matching import (
    IGNORED,
    POSITIVE,
    AnchorCache,
    SampledMatches,
    Targets,
    gather_targets,
    match_candidates,
    replace_by_unit_box,
    sample_matches,
)
from selftrain_det.structures.batches import DetectionBatch, PaddedSamples
from selftrain_det.structures.padded_detections import PaddedDetections, gather_rows, select_largest
from selftrain_det.structures.samples import DetectionSample, Losses
from selftrain_det.utils.errors import UserError

# The largest top-k that TensorRT takes.
_MAX_TRACED_CANDIDATES = 3840
_REQUIRED_SETTINGS = {
    "MODEL.PROPOSAL_GENERATOR.NAME": "RPN",
    "MODEL.RPN.HEAD_NAME": "StandardRPNHead",
    "MODEL.RPN.BOUNDARY_THRESH": -1,
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignV2",
    "MODEL.ROI_MASK_HEAD.POOLER_TYPE": "ROIAlignV2",
    "MODEL.ROI_MASK_HEAD.NAME": "MaskRCNNConvUpsampleHead",
}


@dataclass(frozen=True, eq=False)
class _SampledAnchors(SampledMatches):
    anchors: Tensor
    """N x A x 4: the anchors at `indices`."""


@META_ARCH_REGISTRY.register()
class SparseFasterRCNN(Detector, GeneralizedRCNN):
    """On a CPU, takes the proposal network's gradient only at the anchors that are sampled."""

    supports_mixed_precision = supports_soft_targets = supports_export = True
    supports_static_shapes = supports_masks = True
    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # Detectron2's attributes are untyped.

    @configurable
    def __init__(self, *, focal_gamma: float, **kwargs: Any) -> None:
        GeneralizedRCNN.__init__(self, **kwargs)
        self.focal_gamma = focal_gamma
        self.anchors = AnchorCache(self.proposal_generator.anchor_generator)
        self.max_detections = self.roi_heads.box_predictor.test_topk_per_image
        heads = self.roi_heads
        channels = self.backbone.output_shape()[heads.box_in_features[0]].channels
        region_size = channels * math.prod(heads.box_pooler.output_size)
        self.activations_per_image = 2 * heads.batch_size_per_image * region_size
        if heads.mask_on:  # Each of its layers holds about as much as the pooler's output.
            mask_size = channels * math.prod(heads.mask_pooler.output_size)
            region_count = int(heads.batch_size_per_image * heads.positive_fraction)
            self.activations_per_image += 2 * len(heads.mask_head) * region_count * mask_size

    @classmethod
    def from_config(cls, cfg: Config) -> dict[str, Any]:
        if not cls.supports_config(cfg):
            raise UserError(f"{cls.__name__} needs {_REQUIRED_SETTINGS} and one RPN convolution.")
        return super().from_config(cfg) | {"focal_gamma": cfg.MODEL.ROI_BOX_HEAD.FOCAL_LOSS_GAMMA}

    @staticmethod
    def supports_config(cfg: Config) -> bool:
        values = flatten(cfg)
        has_one_conv = len(values["MODEL.RPN.CONV_DIMS"]) == 1
        return has_one_conv and all(values[key] == x for key, x in _REQUIRED_SETTINGS.items())

    @classmethod
    def get_pyramid_levels(cls, cfg: Config) -> list[str]:
        return [*cfg.MODEL.RPN.IN_FEATURES, *cfg.MODEL.ROI_HEADS.IN_FEATURES]

    @classmethod
    def get_class_count(cls, cfg: Config) -> int:
        return cfg.MODEL.ROI_HEADS.NUM_CLASSES

    @torch.no_grad()
    def build_targets(self, samples: Sequence[DetectionSample]) -> DetectionBatch[_SampledAnchors]:
        padded, rpn = self.pad_samples(samples), self.proposal_generator
        anchors, _ = self.anchors(padded.pixels.shape[1:3], self.device)
        matches = match_candidates(anchors[None], padded, rpn.anchor_matcher)
        sampled = sample_matches(
            matches, padded.seeds, rpn.batch_size_per_image, rpn.positive_fraction
        )
        targets = _SampledAnchors(**vars(sampled), anchors=anchors[sampled.indices])
        return DetectionBatch(padded, targets)

    def compute_losses(self, images: ImageList, batch: DetectionBatch[_SampledAnchors]) -> Losses:
        first_stage = SparseFasterRCNN._train_first_stage
        losses, pyramid, outputs = self.run_static(first_stage, batch, images.tensor)
        # NMS and the pooler's levels have shapes that depend on the data.
        return losses | self._compute_roi_losses(batch.samples, pyramid, *outputs)

    def _train_first_stage(
        self, batch: DetectionBatch[_SampledAnchors], images: Tensor
    ) -> tuple[Losses, dict[str, Tensor], list[Tensor]]:
        pyramid = self.backbone(images)
        outputs = self._run_rpn_head(pyramid)
        losses = self._compute_rpn_losses(batch, pyramid, *outputs)
        return losses, pyramid, [x.detach() for x in outputs]

    def detect(self, images: ImageList) -> PaddedDetections:
        pyramid, predictor = self.backbone(images.tensor), self.roi_heads.box_predictor
        sizes = torch.stack(list(map(torch.as_tensor, images.image_sizes)))
        sizes = sizes.to(self.device, non_blocking=True)
        outputs = self._run_rpn_head(pyramid)
        proposals = self._propose_regions(pyramid, images.tensor.shape[2:], sizes, *outputs)
        regions = replace_by_unit_box(proposals.boxes, ~proposals.is_valid)
        logits, deltas = self._run_box_head(pyramid, regions)
        scores = logits.softmax(dim=2)[..., :-1]
        boxes = predictor.box2box_transform.apply_deltas(
            deltas.flatten(0, 1), regions.flatten(0, 1)
        )
        boxes = boxes.view(*scores.shape[:2], -1, 4).expand(*scores.shape, 4)
        classes = torch.arange(scores.shape[2], device=self.device).expand_as(scores)
        is_valid = (scores > predictor.test_score_thresh) & proposals.is_valid[..., None]
        candidates = PaddedDetections(*(x.flatten(1, 2) for x in (boxes, scores, classes)))
        max_count = max(_MAX_TRACED_CANDIDATES, 10 * self.max_detections)
        max_count = max_count if torch.jit.is_tracing() else scores[0].numel()
        candidates = candidates.select(is_valid.flatten(1)).keep_top(max_count).clip(sizes)
        detections = apply_nms(candidates, predictor.test_nms_thresh, predictor.test_topk_per_image)
        if self.roi_heads.mask_on:
            return predict_masks(self.roi_heads, pyramid, detections.drop_small())
        return detections

    def _run_rpn_head(self, pyramid: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """N x A logits and N x A x 4 deltas. Only a dense head has a gradient."""
        rpn, is_dense = self.proposal_generator, self.prefers_dense_layers
        with torch.set_grad_enabled(is_dense and torch.is_grad_enabled()):
            outputs = rpn.rpn_head([pyramid[name] for name in rpn.in_features])
        if not is_dense:  # Autocast must not keep weight copies that were made without gradient.
            torch.clear_autocast_cache()
        logits, deltas = map(flatten_feature_maps, outputs)
        count = outputs[0][0].shape[0]
        return logits.view(count, -1), deltas.view(count, -1, 4)

    @torch.no_grad()
    def _propose_regions(
        self,
        pyramid: dict[str, Tensor],
        padded_size: Sequence[int],
        sizes: Tensor,
        logits: Tensor,
        deltas: Tensor,
    ) -> PaddedDetections:
        rpn = self.proposal_generator
        features = [pyramid[name] for name in rpn.in_features]
        anchors, level_sizes = self.anchors.get_for_features(features, padded_size)
        max_count, levels, start = rpn.pre_nms_topk[self.training], [], 0
        for level, size in enumerate(level_sizes):
            scores, indices = select_largest(logits[:, start : start + size].float(), max_count)
            indices, start = indices + start, start + size
            selected = gather_rows(deltas, indices).flatten(0, 1)
            boxes = rpn.box2box_transform.apply_deltas(selected, anchors[indices.flatten()])
            level_ids = torch.full_like(indices, level)
            levels.append(PaddedDetections(boxes.view(*indices.shape, 4), scores, level_ids))
        candidates = PaddedDetections.concatenate(levels)
        # Boxes that are not finite are dropped, and the trainer names the loss.
        is_finite = candidates.boxes.isfinite().all(dim=2) & candidates.scores.isfinite()
        candidates = candidates.select(is_finite).clip(sizes).drop_small(rpn.min_box_size)
        return apply_nms(candidates, rpn.nms_thresh, rpn.post_nms_topk[self.training])

    def _compute_rpn_losses(
        self,
        batch: DetectionBatch[_SampledAnchors],
        pyramid: dict[str, Tensor],
        logits: Tensor,
        deltas: Tensor,
    ) -> Losses:
        rpn, count, sampled = self.proposal_generator, self.anchors.per_location, batch.targets
        offsets = torch.arange(len(batch), device=self.device)[:, None] * logits.shape[1]
        indices = (sampled.indices + offsets).flatten()
        if self.prefers_dense_layers:
            logits, deltas = logits.view(-1, 1)[indices], deltas.view(-1, 4)[indices]
        else:
            features = [pyramid[name] for name in rpn.in_features]
            hidden = compute_sparse_outputs([rpn.rpn_head.conv], features, indices // count)
            cells = torch.arange(len(indices)), indices % count
            logits, deltas = (
                F.linear(hidden, x.weight.flatten(1), x.bias).view(len(indices), count, -1)[cells]
                for x in (rpn.rpn_head.objectness_logits, rpn.rpn_head.anchor_deltas)
            )
        targets = gather_targets(batch.samples, sampled.box_indices, sampled.labels == POSITIVE)
        errors = F.binary_cross_entropy_with_logits(
            logits.float().view_as(targets.weights), targets.weights, reduction="none"
        )
        losses = {
            "loss_rpn_cls": (errors * (sampled.labels != IGNORED)).sum(),
            "loss_rpn_loc": _compute_box_loss(rpn, deltas, sampled.anchors, targets),
        }
        normalizer = rpn.batch_size_per_image * len(batch)
        return {name: loss * rpn.loss_weight[name] / normalizer for name, loss in losses.items()}

    def _compute_roi_losses(
        self, samples: PaddedSamples, pyramid: dict[str, Tensor], *rpn_outputs: Tensor
    ) -> Losses:
        heads, predictor = self.roi_heads, self.roi_heads.box_predictor
        proposals = self._propose_regions(
            pyramid, samples.pixels.shape[1:3], samples.sizes, *rpn_outputs
        )
        regions, sampled = self._sample_regions(samples, proposals)
        logits, deltas = self._run_box_head(pyramid, regions)
        targets = gather_targets(samples, sampled.box_indices, sampled.labels == POSITIVE)
        classes, log_probabilities = targets.classes[..., None], logits.log_softmax(dim=2)
        errors = -torch.stack(
            [log_probabilities[..., -1], log_probabilities.gather(2, classes)[..., 0]]
        )
        if self.focal_gamma:
            errors = errors * (1 - (-errors).exp()).clamp(min=1e-12) ** self.focal_gamma
        errors = errors[0].lerp(errors[1], targets.weights)
        if deltas.shape[2] > 4:
            deltas = deltas.gather(2, 4 * classes + torch.arange(4, device=self.device))
        losses = {
            "loss_cls": (errors * (sampled.labels != IGNORED)).sum(),
            "loss_box_reg": _compute_box_loss(predictor, deltas.flatten(0, 1), regions, targets),
        }
        normalizer = heads.batch_size_per_image * len(samples)
        losses = {k: x * predictor.loss_weight.get(k, 1) / normalizer for k, x in losses.items()}
        if heads.mask_on:
            losses["loss_mask"] = compute_mask_loss(heads, pyramid, samples, regions, sampled)
        return losses

    def _sample_regions(
        self, samples: PaddedSamples, proposals: PaddedDetections
    ) -> tuple[Tensor, SampledMatches]:
        """N x R x 4 boxes, and their matches."""
        heads, boxes = (
            self.roi_heads,
            proposals.boxes.masked_fill(~proposals.is_valid[..., None], 0),
        )
        if heads.proposal_append_gt:
            # At a fixed index, so that no draw depends on the batch's other images.
            padding = self.proposal_generator.post_nms_topk[True] - boxes.shape[1]
            true_boxes = samples.boxes[:, : max(samples.box_counts)]
            boxes = torch.cat([F.pad(boxes, (0, 0, 0, padding)), true_boxes], dim=1)
        matches = match_candidates(boxes, samples, heads.proposal_matcher)
        is_padding = compute_areas(boxes) == 0
        matches = replace(matches, labels=matches.labels.masked_fill(is_padding, IGNORED))
        limits = heads.batch_size_per_image, heads.positive_fraction
        sampled = sample_matches(matches, samples.seeds + 1, *limits)
        regions = gather_rows(boxes, sampled.indices)
        return replace_by_unit_box(regions, sampled.labels == IGNORED), sampled

    def _run_box_head(self, pyramid: dict[str, Tensor], regions: Tensor) -> tuple[Tensor, Tensor]:
        """N x R x (C + 1) logits and N x R x 4C deltas of N x R x 4 `regions`, in float32."""
        heads = self.roi_heads
        features = [pyramid[name] for name in heads.box_in_features]
        pooled = apply_roi_pooler(heads.box_pooler, features, list(map(Boxes, regions)))
        outputs = heads.box_predictor(heads.box_head(pooled))
        logits, deltas = (x.float().view(*regions.shape[:2], -1) for x in outputs)
        return logits, deltas


def _compute_box_loss(
    stage: RPN | FastRCNNOutputLayers, deltas: Tensor, candidates: Tensor, targets: Targets
) -> Tensor:
    settings = stage.box2box_transform, stage.box_reg_loss_type, stage.smooth_l1_beta
    candidates, boxes, _, weights = (x.flatten(0, 1) for x in (candidates, *targets))
    return compute_box_loss(deltas, candidates, boxes, weights, *settings)
