"""A registered backbone with its input normalization and the heads of a pre-training method."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.modeling import BACKBONE_REGISTRY, build_backbone
from torch import Tensor, nn

import selftrain_det.modeling  # noqa: F401  Fills the registry.
from selftrain_det.config import Config
from selftrain_det.structures.batches import collate_views
from selftrain_det.structures.samples import ViewSample
from selftrain_det.utils.registry import get_registered


class Network(nn.Module):
    """Maps (N, 3, H, W) images to (N, width) features. Heads that a method lacks are None."""

    mean: Tensor
    std: Tensor
    classifier: Any
    projector: Any
    taps: Any

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        get_registered(BACKBONE_REGISTRY, "MODEL.BACKBONE.NAME", cfg.MODEL.BACKBONE.NAME)
        self.backbone, self.image_size = build_backbone(cfg), cfg.INPUT.SIZE
        # Tiled to a whole pixel row: arithmetic over a last axis of size 3 is not vectorized.
        for buffer, values in (("mean", cfg.MODEL.PIXEL_MEAN), ("std", cfg.MODEL.PIXEL_STD)):
            self.register_buffer(buffer, torch.tensor(values).repeat(self.image_size), False)
        self.width: int = self.run_dummy_forward().shape[1]
        self.classifier = self.projector = self.taps = None

    @torch.no_grad()
    def run_dummy_forward(self) -> Tensor:
        """Return the features of a zero image, without updating batch-norm statistics."""
        features = self.eval()(torch.zeros(1, 3, self.image_size, self.image_size))
        self.train()
        return features

    def forward(self, images: Tensor) -> Tensor:
        *_, features = self.backbone(images).values()
        return features.mean(dim=(2, 3)) if features.ndim == 4 else features

    def images(self, samples: Sequence[ViewSample], *views: int) -> Tensor:
        """Collate `views` of `samples`, view-major, as a normalized channels-last NCHW batch."""
        stacked = collate_views(samples).pixels.to(self.mean.device)
        rows = torch.cat([stacked[:, view] for view in views]).flatten(2).to(self.mean.dtype)
        return rows.sub_(self.mean).div_(self.std).unflatten(2, (-1, 3)).permute(0, 3, 1, 2)

    def collate_labels(self, samples: Sequence[ViewSample]) -> Tensor:
        return collate_views(samples).labels.to(self.mean.device)


def build_projection_head(
    input_size: int, hidden_size: int, output_size: int, *, batch_norm: bool = False
) -> nn.Sequential:
    """Build a two-layer MLP. A `hidden_size` of 0 means `input_size`."""
    hidden_size = hidden_size or input_size
    norm = [nn.BatchNorm1d(hidden_size)] if batch_norm else []
    output_layer = nn.Linear(hidden_size, output_size, bias=not batch_norm)
    hidden_layer = nn.Linear(input_size, hidden_size)
    return nn.Sequential(hidden_layer, *norm, nn.ReLU(inplace=True), output_layer)
