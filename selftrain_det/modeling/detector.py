"""What the pipeline needs of a detection model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from detectron2.modeling import Backbone, build_backbone
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from selftrain_det.config import Config
from selftrain_det.layers.batch_norm_folding import fold_batch_norms
from selftrain_det.layers.feature_cache import FrozenNetwork
from selftrain_det.modeling.static_step import StaticStep
from selftrain_det.structures.batches import (
    DetectionBatch,
    PaddedImages,
    PaddedSamples,
    collate_images,
    collate_samples,
    get_output_size,
)
from selftrain_det.structures.padded_detections import PaddedDetections
from selftrain_det.structures.samples import DetectionSample, ImageSample, Losses
from selftrain_det.utils import comm


class Detector(nn.Module):
    """A Detectron2 meta-architecture that states its capabilities.

    A subclass implements `compute_losses` and `detect`, and is added to `META_ARCH_REGISTRY`.
    """

    supports_mixed_precision = False
    """Under autocast, its boxes, scores and losses stay in float32."""
    supports_soft_targets = False
    """Its losses use `ignore_boxes` and `gt_weights`."""
    supports_static_shapes = False
    """`compute_losses` passes its work through `run_static`."""
    supports_export = False
    """`trace` is valid for every image size."""
    supports_masks = False
    """With MODEL.MASK_ON, it trains on the samples' masks and `detect` gives `MaskedDetections`."""
    box_loss_names: tuple[str, ...] = ("loss_box_reg", "loss_rpn_loc")
    """Prefixes of the losses that SELFTRAIN.BOX_LOSS_WEIGHT scales."""
    class_layer_names: tuple[str, ...] = (
        "cls_score.",
        "box_predictor.bbox_pred.",
        "mask_head.predictor.",
    )
    """Substrings of the state-dict keys that are reinitialized for other classes."""
    activations_per_image = 0
    """Values that training stores for an image of any size, such as a RoI head's."""
    score_threshold = 0.0
    """`forward` drops detections below it. `build_detector` sets it."""
    max_detections = 100
    """`forward` keeps at most this many detections for each image. `build_detector` sets it."""
    static_step: StaticStep | None = None
    """The trainer sets it, for SOLVER.STATIC_SHAPES."""

    backbone: Backbone
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, cfg: Config, backbone: Backbone | None = None) -> None:
        """Build the pixel normalization and, unless one is given, the config's backbone."""
        nn.Module.__init__(self)
        self.backbone = build_backbone(cfg) if backbone is None else backbone
        for name, values in (
            ("pixel_mean", cfg.MODEL.PIXEL_MEAN),
            ("pixel_std", cfg.MODEL.PIXEL_STD),
        ):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)

    @classmethod
    def get_pyramid_levels(cls, cfg: Config) -> list[str]:
        """The levels from "p2" to "p7" that it reads from the backbone."""
        return list(cfg.MODEL.RETINANET.IN_FEATURES)

    @classmethod
    def get_class_count(cls, cfg: Config) -> int:
        return cfg.MODEL.RETINANET.NUM_CLASSES

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    def prefers_dense_layers(self) -> bool:
        """Whether a head runs everywhere, and not only at the locations that are needed."""
        is_static = self.static_step is not None
        return is_static or self.device.type != "cpu" or torch.jit.is_tracing()

    @property
    def has_frozen_features(self) -> bool:
        """Whether most of its FLOPs are spent in a network whose outputs can be cached."""
        return any(isinstance(getattr(x, "frozen", None), FrozenNetwork) for x in self.modules())

    def initialize_from(self, samples: Iterable[DetectionSample]) -> None:
        """Fit whatever needs no training loop, before one starts. `samples` are loaded lazily."""

    def optimize_for_inference(self) -> None:
        """Called once, in evaluation mode. The weights are never saved afterward."""
        fold_batch_norms(self.backbone, torch.zeros(1, 3, 64, 64))

    def predict_with(
        self,
        predict: Callable[["Detector", Sequence[ImageSample]], PaddedDetections],
        samples: Sequence[ImageSample],
    ) -> PaddedDetections:
        """Apply test-time augmentation, which an ensemble passes on to its members."""
        return predict(self, samples)

    def build_targets(self, samples: Sequence[DetectionSample]) -> DetectionBatch[Any]:
        """See a rank's whole batch, without gradient, before it is split into micro-batches."""
        padded = self.pad_samples(samples)
        return DetectionBatch(padded, [sample["instances"] for sample in padded])

    def pad_samples(self, samples: Sequence[DetectionSample]) -> PaddedSamples:
        """On the detector's device, in the same size on every rank."""
        padded, divisibility = (
            collate_samples(samples).to(self.device),
            self.backbone.size_divisibility,
        )
        height, width = comm.all_reduce_max_integers(padded.pixels.shape[1:3])
        if self.static_step:
            height, width = self.static_step.select_image_size(height, width)
            padded = padded.pad_boxes(self.static_step.get_box_capacity)
        # Keep P6 two cells wide: on a map of one, oneDNN's bf16 gradient of a strided kernel is
        # wrong, and batch norm has nothing to average.
        size = compute_padded_size((height, max(width, 3 * divisibility)), divisibility)
        return padded.pad_pixels(*size)

    def compute_losses(self, images: ImageList, batch: DetectionBatch[Any]) -> Losses:
        """Named scalar losses, each a mean over the images."""
        raise NotImplementedError

    def detect(self, images: ImageList) -> list[Instances] | PaddedDetections:
        """For each image, `pred_boxes` in its pixels, `scores` and `pred_classes`."""
        raise NotImplementedError

    def trace(self, image: Tensor) -> PaddedDetections:
        """`detect` for one float image of 3 x H x W, in operators that ONNX export can trace."""
        normalized = (image - self.pixel_mean) / self.pixel_std
        return pad_detections(
            self.detect(ImageList.from_tensors([normalized], self.backbone.size_divisibility))
        )

    def forward(self, samples: Sequence[Any]) -> Any:
        """Detectron2's convention: losses in training, else {"instances": ...} for each sample."""
        if not self.training:
            detections, sizes = self.predict(samples), map(get_output_size, samples)
            return [{"instances": detections.get_instances(*x)} for x in enumerate(sizes)]
        batch = samples if isinstance(samples, DetectionBatch) else self.build_targets(samples)
        return self.compute_losses(self.normalize_images(batch.samples), batch)

    def run_static[Result](
        self, method: Callable[..., Result], batch: DetectionBatch[Any], *tensors: Tensor
    ) -> Result:
        """Call `method(self, batch, *tensors)`, which has fixed shapes and so may be compiled."""
        if self.static_step is None:
            return method(self, batch, *tensors)
        # The compiler would specialize on the sizes and counts.
        batch = replace(batch, samples=batch.samples.drop_lists())
        return self.static_step.run(method, self, batch, *tensors)

    def predict(self, samples: Sequence[ImageSample]) -> PaddedDetections:
        """The detections within the limits, in each sample's output size."""
        images = collate_images(samples)
        detections = pad_detections(self.detect(self.preprocess_images(images)))
        return self.limit_detections(detections).resize(images.image_sizes, images.output_sizes)

    def limit_detections(self, detections: PaddedDetections) -> PaddedDetections:
        if self.score_threshold:
            detections = detections.select(detections.scores >= self.score_threshold)
        return detections.keep_top(self.max_detections)

    def preprocess_images(self, samples: Sequence[ImageSample]) -> ImageList:
        """Normalize into a channels-last N x 3 x H x W batch, padded at the bottom and right."""
        images = collate_images(samples).to(self.device)
        size = compute_padded_size(images.pixels.shape[1:3], self.backbone.size_divisibility)
        return self.normalize_images(images.pad_pixels(*size))

    def normalize_images(self, images: PaddedImages[Any]) -> ImageList:
        _, height, width, _ = images.pixels.shape
        # Whole rows at a time: operations over a last axis of 3 are not vectorized.
        mean, std = (x.flatten().repeat(width) for x in (self.pixel_mean, self.pixel_std))
        rows = (images.pixels.flatten(2) - mean).div_(std)
        limits = images.sizes[:, :, None, None]
        rows.masked_fill_(torch.arange(height, device=self.device)[:, None] >= limits[:, 0], 0)
        rows.masked_fill_(torch.arange(3 * width, device=self.device) >= 3 * limits[:, 1], 0)
        return ImageList(rows.unflatten(2, (-1, 3)).permute(0, 3, 1, 2), images.image_sizes)


def pad_detections(detections: list[Instances] | PaddedDetections) -> PaddedDetections:
    if isinstance(detections, list):
        return PaddedDetections.from_instances(detections)
    return detections


def compute_normalizer(weights: Tensor) -> Tensor:
    """The sum of N x K `weights` over all ranks, plus 1, for each image."""
    return (comm.all_reduce_sum(weights.sum()) + 1) / (len(weights) * comm.get_world_size())


def compute_padded_size(size: Sequence[int], divisibility: int) -> tuple[int, int]:
    multiple = max(divisibility, 1)
    return -(-size[0] // multiple) * multiple, -(-size[1] // multiple) * multiple
