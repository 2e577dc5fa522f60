"""Detectron2's RetinaNet, with the same weights and fewer FLOPs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from detectron2.config import configurable
from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead
from detectron2.structures import ImageList
from torch import Tensor, nn

from selftrain_det.config import Config
from selftrain_det.layers.box_overlap import compute_paired_iou
from selftrain_det.layers.losses import compute_box_loss, compute_focal_loss
from selftrain_det.layers.nms import apply_nms, select_top_logits
from selftrain_det.layers.sparse_conv import (
    compute_dense_outputs,
    compute_sparse_outputs,
    flatten_feature_maps,
)
from selftrain_det.modeling.box_fusion import apply_box_voting
from selftrain_det.modeling.detector import Detector, compute_normalizer
from selftrain_det.modeling.matching import (
    POSITIVE,
    AnchorCache,
    Matches,
    gather_targets,
    match_candidates,
)
from selftrain_det.structures.batches import DetectionBatch
from selftrain_det.structures.padded_detections import PaddedDetections
from selftrain_det.structures.samples import DetectionSample, Losses


@dataclass(frozen=True, eq=False)
class _AnchorMatches(Matches):
    anchors: Tensor
    """N x A x 4, a view of one image's."""


@META_ARCH_REGISTRY.register()
class SparseRetinaNet(Detector, RetinaNet):
    """On a CPU, runs the box tower only at positive anchors, or in inference at high scores."""

    supports_mixed_precision = supports_soft_targets = supports_export = True
    supports_static_shapes = True
    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # Detectron2's attributes are untyped.

    @configurable
    def __init__(
        self, *, box_loss_weight: float, quality_targets: bool, box_voting: bool, **kwargs: Any
    ) -> None:
        RetinaNet.__init__(self, **kwargs)
        self.box_loss_weight, self.quality_targets = box_loss_weight, quality_targets
        self.box_voting, self.max_detections = box_voting, self.max_detections_per_image
        self.anchors = AnchorCache(self.anchor_generator)

    @classmethod
    def from_config(cls, cfg: Config) -> dict[str, Any]:
        settings = cfg.MODEL.RETINANET
        use_group_norm = settings.NORM == "GN"
        if use_group_norm:  # The upstream head tests its norm on 1 channel, too few for 32 groups.
            cfg = cfg.clone()
            cfg.defrost()
            cfg.MODEL.RETINANET.NORM = ""
        arguments = super().from_config(cfg)
        if use_group_norm:
            shapes = [arguments["backbone"].output_shape()[name] for name in settings.IN_FEATURES]
            arguments["head"] = RetinaNetHead(
                cfg, shapes, norm=lambda channels: nn.GroupNorm(math.gcd(32, channels), channels)
            )
        if cfg.MODEL.FPN.NORM:
            # Upstream's standard deviation of 0.01 is too small for normalized features.
            for layer in (*arguments["head"].cls_subnet, *arguments["head"].bbox_subnet):
                if isinstance(layer, nn.Conv2d):
                    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        return arguments | {
            "box_loss_weight": settings.BOX_LOSS_WEIGHT,
            "quality_targets": settings.QUALITY_TARGETS,
            "box_voting": settings.BOX_VOTING,
        }

    @torch.no_grad()
    def build_targets(self, samples: Sequence[DetectionSample]) -> DetectionBatch[_AnchorMatches]:
        """Match the whole batch, so that every micro-batch divides by the same positive count."""
        padded = self.pad_samples(samples)
        anchors = self.anchors(padded.pixels.shape[1:3], self.device)[0][None]
        matches = match_candidates(anchors, padded, self.anchor_matcher)
        weights = padded.weights.gather(1, matches.box_indices) * (matches.labels == POSITIVE)
        targets = _AnchorMatches(**vars(matches), anchors=anchors.expand(len(padded), -1, -1))
        return DetectionBatch(padded, targets, compute_normalizer(weights))

    def compute_losses(self, images: ImageList, batch: DetectionBatch[_AnchorMatches]) -> Losses:
        return self.run_static(SparseRetinaNet._compute_losses, batch, images.tensor)

    def _compute_losses(self, batch: DetectionBatch[_AnchorMatches], images: Tensor) -> Losses:
        features, levels = self._classify(images)
        logits, matches = flatten_feature_maps(levels).view(-1, self.num_classes), batch.targets
        targets = gather_targets(batch.samples, matches.box_indices, matches.labels == POSITIVE)
        labels, boxes, classes, weights = (x.flatten(0, 1) for x in (matches.labels, *targets))
        rows = self._select_rows(labels == POSITIVE)
        deltas, anchors = self._regress(features, rows), matches.anchors.flatten(0, 1)[rows]
        transform, qualities = self.box2box_transform, weights
        if self.quality_targets:
            ious = compute_paired_iou(transform.apply_deltas(deltas.detach(), anchors), boxes[rows])
            qualities = weights * torch.zeros_like(weights).scatter(0, rows, ious)
        focal = self.focal_loss_alpha, self.focal_loss_gamma
        classification = compute_focal_loss(logits, labels, classes, qualities, *focal)
        settings = transform, self.box_reg_loss_type, self.smooth_l1_beta
        regression = compute_box_loss(deltas, anchors, boxes[rows], weights[rows], *settings)
        normalizer = batch.normalizer * len(batch)
        return {
            "loss_cls": classification / normalizer,
            "loss_box_reg": self.box_loss_weight * regression / normalizer,
        }

    def detect(self, images: ImageList) -> PaddedDetections:
        features, levels = self._classify(images.tensor)
        count = len(images)
        anchors, _ = self.anchors.get_for_features(features, images.tensor.shape[2:])
        levels = [flatten_feature_maps([x]).view(count, -1, self.num_classes) for x in levels]
        tops = [select_top_logits(level, self.test_topk_candidates) for level in levels]
        starts = accumulate((level.shape[1] for level in levels[:-1]), initial=0)
        indices = torch.cat([top[0] + start for top, start in zip(tops, starts, strict=True)], 1)
        classes, logits = (torch.cat([top[n] for top in tops], dim=1) for n in (1, 2))
        is_valid = logits.sigmoid() > self.test_score_thresh
        offsets = torch.arange(count, device=self.device)[:, None] * anchors.shape[0]
        rows, boxes = self._select_rows(is_valid.flatten()), anchors[indices.flatten()]
        deltas = self._regress(features, (indices + offsets).flatten()[rows])
        decoded = self.box2box_transform.apply_deltas(deltas, boxes[rows])
        boxes = decoded if self.prefers_dense_layers else boxes.index_copy(0, rows, decoded)
        candidates = PaddedDetections(boxes.view(count, -1, 4), logits.sigmoid(), classes)
        return self.apply_nms(candidates.select(is_valid))

    def apply_nms(self, candidates: PaddedDetections) -> PaddedDetections:
        max_count = self.max_detections_per_image
        detections = apply_nms(candidates, self.test_nms_thresh, max_count)
        if self.box_voting:
            return apply_box_voting(detections, candidates, max_count)
        return detections

    def _classify(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The pyramid's levels, and their maps of logits."""
        pyramid = self.backbone(images)
        features = [pyramid[name] for name in self.head_in_features]
        return features, [self.head.cls_score(self.head.cls_subnet(level)) for level in features]

    def _select_rows(self, is_needed: Tensor) -> Tensor:
        if self.prefers_dense_layers:
            return torch.arange(is_needed.shape[0], device=self.device)
        return is_needed.nonzero()[:, 0]

    def _regress(self, features: list[Tensor], indices: Tensor) -> Tensor:
        """The K x 4 box deltas of K anchors, indexed over the whole batch."""
        count, tower = self.anchors.per_location, [*self.head.bbox_subnet, self.head.bbox_pred]
        if self.prefers_dense_layers:
            deltas = compute_dense_outputs(tower, features).view(-1, 4)
            return deltas.index_select(0, indices).float()
        locations, inverse = (indices // count).unique(return_inverse=True)
        deltas = compute_sparse_outputs(tower, features, locations).reshape(-1, 4)
        return deltas.index_select(0, inverse * count + indices % count).float()
