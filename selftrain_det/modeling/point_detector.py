"""A small anchor-free detector, for frozen features and few labels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from detectron2.modeling import META_ARCH_REGISTRY, Backbone
from detectron2.structures import ImageList
from torch import Tensor, nn
from torch.nn import functional as F

from selftrain_det.backbones.pyramid import build_stages
from selftrain_det.backbones.transformer import TOKEN_STRIDE, build_convolution
from selftrain_det.config import Config
from selftrain_det.layers.losses import compute_giou_loss
from selftrain_det.layers.nms import apply_nms, select_candidates
from selftrain_det.modeling.box_fusion import apply_box_voting
from selftrain_det.modeling.detector import Detector, compute_normalizer
from selftrain_det.modeling.point_assignment import (
    POINT_STRIDE,
    WEIGHT_PER_BOX,
    assign_points,
    find_ignored_points,
)
from selftrain_det.structures.batches import DetectionBatch, TensorBatch
from selftrain_det.structures.padded_detections import PaddedDetections
from selftrain_det.structures.samples import DetectionSample, Losses

_COARSE_CHANNELS, _FINE_CHANNELS = 96, 48
_PRIOR_LOGIT, _BOX_LOSS_WEIGHT = -4.0, 2.0
# Adam moves each of several hundred weights by the learning rate, which adds up in one logit.
_TOKEN_LOGIT_SCALE = 0.3
_INITIAL_DISTANCE, _MAX_LOG_DISTANCE = 32, 4


class _Neck(Backbone):
    """Returns features with a stride of 8."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.bottom_up = build_stages(cfg.MODEL, ["stage3", "stage4"])
        fine, self.token_channels = (x.channels for x in self.bottom_up.output_shape().values())
        self.lateral = build_convolution(self.token_channels, _COARSE_CHANNELS, 1)
        self.lateral.activation = None
        self.context = nn.ModuleList(
            build_convolution(_COARSE_CHANNELS, _COARSE_CHANNELS, 3, dilation=n) for n in (1, 2)
        )
        self.from_coarse = build_convolution(_COARSE_CHANNELS, _FINE_CHANNELS, 1)
        is_same_width = fine == _FINE_CHANNELS
        self.from_fine = nn.Identity() if is_same_width else nn.Conv2d(fine, _FINE_CHANNELS, 1)
        self.tower = nn.Sequential(
            *(build_convolution(_FINE_CHANNELS, _FINE_CHANNELS, 3) for _ in range(2))
        )

    @property
    def size_divisibility(self) -> int:
        return TOKEN_STRIDE

    def forward(self, images: Tensor) -> Tensor:
        return self.combine_stages(*self.bottom_up(images).values())

    def combine_stages(self, fine: Tensor, tokens: Tensor) -> Tensor:
        coarse = self.lateral(tokens)
        for layer in self.context:
            coarse = coarse + layer(coarse)
        return self.tower(self.from_fine(fine) + _upsample(self.from_coarse(coarse)))


class _Predictions(NamedTuple):
    """For N images with P points each."""

    qualities: Tensor
    """N x P x 1 logits of the IoU between the point's box and an object of any class."""
    classes: Tensor
    """N x P x C log-probabilities, given that there is an object."""
    boxes: Tensor
    """N x P x 4."""


@META_ARCH_REGISTRY.register()
class PointDetector(Detector):
    """Predicts a box, its quality and its class at every eighth pixel.

    To get the most from few labels, all classes share the box and the quality, and every point
    inside an object learns its class and its box.
    """

    supports_mixed_precision = supports_soft_targets = supports_export = True
    supports_static_shapes = True
    class_layer_names = ("cls_score.",)
    backbone: _Neck

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg, _Neck(cfg))
        self.settings = settings = cfg.MODEL.RETINANET
        self.score_threshold = settings.SCORE_THRESH_TEST
        self.cls_score = nn.Conv2d(_FINE_CHANNELS, settings.NUM_CLASSES, 1, bias=False)
        self.token_cls_score = nn.Conv2d(self.backbone.token_channels, settings.NUM_CLASSES, 1)
        self.quality = nn.Conv2d(_FINE_CHANNELS, 1, 1)
        self.bbox_pred = nn.Conv2d(_FINE_CHANNELS, 4, 1)
        for layer in (self.cls_score, self.token_cls_score, self.bbox_pred):
            nn.init.normal_(layer.weight, std=0.01)

    def build_targets(self, samples: Sequence[DetectionSample]) -> DetectionBatch[TensorBatch]:
        """The targets depend on the predictions, so only the normalizer is known."""
        padded = self.pad_samples(samples)
        normalizer = WEIGHT_PER_BOX * compute_normalizer(padded.weights)
        return DetectionBatch(padded, TensorBatch(), normalizer)

    def compute_losses(self, images: ImageList, batch: DetectionBatch[TensorBatch]) -> Losses:
        return self.run_static(PointDetector._compute_losses, batch, *self._run_stages(images))

    def _compute_losses(self, batch: DetectionBatch[TensorBatch], *stages: Tensor) -> Losses:
        (qualities, classes, boxes), points = self._run_head(*stages)
        scores = qualities.sigmoid() * classes.exp()
        best, inside = assign_points(points, batch.samples, scores, boxes)
        is_scored = (best.weights > 0) | ~find_ignored_points(points, batch.samples)
        # No focusing: it ranks boxes by quality worse.
        errors = F.binary_cross_entropy_with_logits(
            qualities[..., 0], best.weights, reduction="none"
        )
        target_class_terms = classes.gather(2, inside.classes[..., None])[..., 0]
        first, second = (compute_giou_loss(boxes, x.boxes, x.weights) for x in (best, inside))
        losses = {
            "loss_quality": (errors * is_scored).sum(),
            "loss_cls": -(target_class_terms * inside.weights).sum(),
            "loss_box_reg": _BOX_LOSS_WEIGHT * (first + second),
        }
        return {name: loss / (batch.normalizer * len(batch)) for name, loss in losses.items()}

    def detect(self, images: ImageList) -> PaddedDetections:
        (qualities, classes, boxes), _ = self._run_head(*self._run_stages(images))
        limits = self.score_threshold, self.settings.TOPK_CANDIDATES_TEST
        candidates = select_candidates(boxes, qualities.sigmoid() * classes.exp(), *limits)
        detections = apply_nms(candidates, self.settings.NMS_THRESH_TEST, self.max_detections)
        return apply_box_voting(detections, candidates, self.max_detections)

    def _run_stages(self, images: ImageList) -> list[Tensor]:
        return list(self.backbone.bottom_up(images.tensor, images.image_sizes).values())

    def _run_head(self, fine: Tensor, tokens: Tensor) -> tuple[_Predictions, Tensor]:
        """Also returns the P x 2 points."""
        features = self.backbone.combine_stages(fine, tokens)
        token_logits = _upsample(_TOKEN_LOGIT_SCALE * self.token_cls_score(tokens))
        logits = (self.cls_score(features) + token_logits).float().log_softmax(dim=1)
        qualities = self.quality(features).float() + _PRIOR_LOGIT
        rows, columns = (torch.arange(n, device=self.device) for n in features.shape[2:])
        grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], dim=2)
        points = (grid.reshape(-1, 2) + 0.5) * POINT_STRIDE
        log_distances = self.bbox_pred(features).float().flatten(2).transpose(1, 2)
        distances = log_distances.clamp(max=_MAX_LOG_DISTANCE).exp() * _INITIAL_DISTANCE
        boxes = torch.cat([points - distances[..., :2], points + distances[..., 2:]], dim=2)
        qualities, logits = (x.flatten(2).transpose(1, 2) for x in (qualities, logits))
        return _Predictions(qualities, logits, boxes), points


def _upsample(features: Tensor) -> Tensor:
    return F.interpolate(features, scale_factor=2.0, mode="bilinear")
