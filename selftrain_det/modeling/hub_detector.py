"""A detector of `transformers`, fitted to the user's classes."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from detectron2.modeling import META_ARCH_REGISTRY, Backbone
from detectron2.structures import ImageList, Instances
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou, generalized_box_iou_loss, roi_align

from selftrain_det.backbones.hub_network import HubNetwork
from selftrain_det.backbones.pyramid import get_backbone_init
from selftrain_det.backbones.transformer import (
    ALL_STAGES,
    TOKEN_STRIDE,
    VitEncoder,
    is_vision_transformer,
)
from selftrain_det.config import Config
from selftrain_det.layers.batch_norm_folding import fold_batch_norms
from selftrain_det.layers.nms import apply_nms, select_candidates
from selftrain_det.modeling.detector import Detector
from selftrain_det.modeling.query_classifier import (
    QueryClassifier,
    QueryFeatures,
    compute_query_loss,
)
from selftrain_det.structures.batches import DetectionBatch
from selftrain_det.structures.padded_detections import PaddedDetections
from selftrain_det.structures.samples import DetectionSample, Losses
from selftrain_det.utils.errors import UserError

# A query's target rises from 0 to 1 between these IoUs.
_MIN_IOU, _MAX_IOU = 0.3, 0.95
# The factor on the targets of an object's other queries. With 0, a class that the network does not
# know gets too few positives; with 1, loose duplicates outrank the network's own choice.
_DUPLICATE_FACTOR = 0.3
# Of the queries that are plainly background, one in this many is fitted, with this weight.
_BACKGROUND_STEP = 4


class _Targets(NamedTuple):
    scores: Tensor
    """Q x C."""
    weights: Tensor
    """Q loss weights: 0 in ignore regions."""
    best_queries: Tensor
    """For each box, the index of its query."""


class _Networks(Backbone):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        model, arch = cfg.MODEL, cfg.MODEL.BACKBONE.ARCH
        if not is_vision_transformer(arch):
            raise UserError(f"HubDetector needs a ViT as MODEL.BACKBONE.ARCH, which {arch} is not.")
        self.hub = HubNetwork(model.HUB, pretrained=not model.WEIGHTS)
        self.encoder = VitEncoder(arch, get_backbone_init(model), ALL_STAGES)

    @property
    def size_divisibility(self) -> int:
        return TOKEN_STRIDE

    def forward(self, images: Tensor) -> Tensor:
        """The last block's tokens."""
        return self.encoder(images)[:, self.encoder.channels // 2 :]


@META_ARCH_REGISTRY.register()
class HubDetector(Detector):
    """Boxes come from the hub network, and scores from its states and a frozen ViT's tokens."""

    supports_export = supports_soft_targets = True
    class_layer_names = ("classifier.class_",)
    activations_per_image = 300_000_000
    backbone: _Networks

    def __init__(self, cfg: Config) -> None:
        super().__init__(cfg, _Networks(cfg))
        self.settings = settings = cfg.MODEL.RETINANET
        self.score_threshold = settings.SCORE_THRESH_TEST
        hub, token_size = self.backbone.hub, self.backbone.encoder.channels // 2
        sizes = hub.state_size, token_size, hub.class_count, settings.NUM_CLASSES
        self.classifier = QueryClassifier(*sizes).requires_grad_(cfg.MODEL.HUB.FINE_TUNE)

    def optimize_for_inference(self) -> None:
        fold_batch_norms(self.backbone.hub, torch.zeros(1, 3, 1, 32), run=self.backbone.hub.run)

    @torch.no_grad()
    def initialize_from(self, samples: Iterable[DetectionSample]) -> None:
        rows: list[list[Tensor]] = []
        for sample in samples:
            images = self.preprocess_images([sample])
            features, boxes = self._extract_features(images, 0)
            scores, weights, _ = self._build_query_targets(sample, features, boxes)
            is_plain = (scores.amax(dim=1) == 0) & (features.probabilities.sum(dim=1) < 0.1)
            is_sampled = (is_plain.cumsum(dim=0) + len(rows)) % _BACKGROUND_STEP == 0
            weights = weights * torch.where(is_plain, _BACKGROUND_STEP * is_sampled, 1)
            rows.append([column[weights > 0] for column in (*features, scores, weights)])
        *columns, scores, weights = map(torch.cat, zip(*rows, strict=True))
        self.classifier.fit(QueryFeatures(*columns), scores, weights)

    def compute_losses(self, images: ImageList, batch: DetectionBatch[list[Instances]]) -> Losses:
        classification = regression = images.tensor.new_zeros(())
        for index, sample in enumerate(batch):
            features, boxes = self._extract_features(images, index)
            scores, weights, best = self._build_query_targets(sample, features, boxes.detach())
            normalizer = max(len(best), 1) * len(batch)
            loss = compute_query_loss(self.classifier(features), scores, weights)
            true_boxes = sample["instances"].gt_boxes.tensor.to(self.device)
            classification = classification + loss / normalizer
            errors = generalized_box_iou_loss(boxes[best], true_boxes, reduction="sum")
            regression = regression + 2 * errors / normalizer
        return {"loss_cls": classification, "loss_box_reg": regression}

    def detect(self, images: ImageList) -> PaddedDetections:
        outputs = [self._extract_features(images, index) for index in range(len(images))]
        boxes = torch.stack([boxes for _, boxes in outputs])
        scores = torch.stack([self.classifier(features).sigmoid() for features, _ in outputs])
        candidates = select_candidates(boxes, scores, self.score_threshold, 3 * self.max_detections)
        return apply_nms(candidates, self.settings.NMS_THRESH_TEST, self.max_detections)

    def _extract_features(self, images: ImageList, index: int) -> tuple[QueryFeatures, Tensor]:
        """The features and the Q x 4 boxes of one image's queries."""
        size = images.image_sizes[index]
        image = images.tensor[index : index + 1, :, : size[0], : size[1]]
        states, probabilities, boxes = self.backbone.hub(image * self.pixel_std + self.pixel_mean)
        lengths = torch._shape_as_tensor(image)[2:]
        boxes = boxes[0] * lengths.flip(0).repeat(2).to(boxes)
        padding = -lengths % TOKEN_STRIDE
        tokens = self.backbone(F.pad(image, (0, padding[1], 0, padding[0])))  # type: ignore[arg-type]
        regions = boxes.detach()
        centers = (regions[:, :2] + regions[:, 2:]) / 2
        radii = 0.75 * (regions[:, 2:] - regions[:, :2]) + TOKEN_STRIDE / 2
        enlarged = torch.cat([centers - radii, centers + radii], dim=1)
        inside, around = (
            roi_align(tokens, [x], 3, 1 / TOKEN_STRIDE, sampling_ratio, aligned=True).flatten(2)
            for x, sampling_ratio in ((regions, 2), (enlarged, 1))
        )
        # No product with a vector, which OpenVINO fails to compile.
        center_weighted = (inside * inside.new_tensor([1, 2, 1, 2, 4, 2, 1, 2, 1])).sum(dim=2) / 16
        ring = (around.sum(dim=2) - around[..., 4]) / 8
        return QueryFeatures(states[0], center_weighted, ring, probabilities[0]), boxes

    @torch.no_grad()
    def _build_query_targets(
        self, sample: DetectionSample, features: QueryFeatures, boxes: Tensor
    ) -> _Targets:
        target, queries = (
            sample["instances"].to(self.device),
            torch.arange(len(boxes)).to(self.device),
        )
        scores = boxes.new_zeros(len(boxes), self.settings.NUM_CLASSES)
        best_queries = queries[:0]
        if len(target):
            ious = box_iou(boxes, target.gt_boxes.tensor)
            objectness = features.probabilities.sum(dim=1, keepdim=True).clamp(max=1)
            best_queries = (ious * objectness**0.25).argmax(dim=0)
            best_ious, matches = ious.max(dim=1)
            qualities = ((best_ious - _MIN_IOU) / (_MAX_IOU - _MIN_IOU)).clamp(0, 1) ** 1.5
            qualities *= torch.where(best_queries[matches] == queries, 1, _DUPLICATE_FACTOR)
            if target.has("gt_weights"):
                qualities *= target.gt_weights[matches]
            scores[queries, target.gt_classes[matches]] = qualities
        regions = sample.get("ignore_boxes", torch.zeros(0, 4)).to(self.device)
        is_ignored = (box_iou(boxes, regions) > _MIN_IOU).any(dim=1) & (scores.amax(dim=1) == 0)
        return _Targets(scores, (~is_ignored).float(), best_queries)
