"""Which flips preserve the distribution of the data.

Cells and circuit boards have no orientation, so flips and turns give eight times the labels. People
have one, and an arrow changes its class in a mirror. A flip is unsafe if it moves the ImageNet
features of objects from different images in the same direction.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from selftrain_det.backbones.stages import TimmBackbone
from selftrain_det.config.schema.data import FlipMode
from selftrain_det.config.schema.model import IMAGENET_MEAN, IMAGENET_STD
from selftrain_det.data.images import read_image
from selftrain_det.data.transforms.views import resize
from selftrain_det.engine.runtime import seed_torch
from selftrain_det.structures.dataset import DetectionDataset, sample_indices
from selftrain_det.utils.errors import DownloadError

_IMAGE_COUNT, _OBJECTS_PER_IMAGE, _MIN_OBJECT_COUNT, _CROP_SIZE = 30, 12, 40, 64
# Limits of the mean cosine between feature shifts. For a vertical flip and a transposition, ten
# images of DeepPCB or BCCD give up to 0.022 and 0.043, and those of COCO typically 0.05 to 0.1.
_MAX_OVERALL_COSINES, _MAX_CLASS_COSINE = (0.03, 0.05), 0.3


@torch.no_grad()
def plan_flips(labeled: DetectionDataset) -> FlipMode:
    """A value of INPUT.RANDOM_FLIP."""
    crops, image_indices, labels = _crop_objects(labeled.select_boxes(~labeled.ignored))
    if len(image_indices.unique()) < 3:
        return "horizontal"
    try:
        with seed_torch(0):
            backbone = TimmBackbone("resnet18", ["stage4"], "imagenet").eval()
    except DownloadError:  # Another candidate may be cached. If none is, training reports it.
        return "horizontal"

    def extract_features(images: Tensor) -> list[Tensor]:
        """Unit features of the images, and of their mirror images."""
        return [F.normalize(backbone(x)["stage4"].mean((2, 3))) for x in (images, images.flip(3))]

    original, mirrored = extract_features(crops)
    if _compute_mean_cosines(original - mirrored, image_indices, labels)[1] > _MAX_CLASS_COSINE:
        return "none"
    for turned, max_cosine in zip((crops.flip(2), crops.mT), _MAX_OVERALL_COSINES, strict=True):
        shifts = original + mirrored - torch.add(*extract_features(turned))
        overall, within_class = _compute_mean_cosines(shifts, image_indices, labels)
        if overall > max_cosine or within_class > _MAX_CLASS_COSINE:
            return "horizontal"
    return "any" if len(crops) >= _MIN_OBJECT_COUNT else "horizontal"


def _compute_mean_cosines(shifts: Tensor, image_indices: Tensor, labels: Tensor) -> list[float]:
    """The mean cosine across images: over all objects, and in the class where it is highest."""
    cosines = F.normalize(shifts) @ F.normalize(shifts).T
    is_pair = image_indices[:, None] != image_indices
    by_class = [cosines[is_pair & torch.outer(labels == k, labels == k)] for k in labels.unique()]
    class_means = [pairs.mean().item() for pairs in by_class if len(pairs) >= 40]
    return [cosines[is_pair].mean().item(), max(class_means, default=0)]


def _crop_objects(dataset: DetectionDataset) -> tuple[Tensor, Tensor, Tensor]:
    """K x 3 x 64 x 64 crops around a sample of the boxes, their image indices and their classes."""
    dataset = dataset.take(np.flatnonzero(np.diff(dataset.offsets)))
    dataset = dataset.take(sample_indices(len(dataset), _IMAGE_COUNT / len(dataset), 0))
    crops, rows, sizes = [], [], dataset.box_sizes
    for index in range(len(dataset)):
        pixels = np.asarray(read_image(dataset.get_path(index)).image)
        for row in range(dataset.offsets[index], dataset.offsets[index + 1])[:_OBJECTS_PER_IMAGE]:
            center = dataset.boxes[row].reshape(2, 2).clip(0, dataset.sizes[index]).mean(axis=0)
            radius = 0.65 * sizes[row].max() + 1
            (left, top), (right, bottom) = np.maximum([center - radius, center + radius], 0).astype(
                int
            )
            crops.append(resize(pixels[top:bottom, left:right], _CROP_SIZE, _CROP_SIZE))
            rows.append(row)
    batch = (
        torch.tensor((np.stack(crops) - IMAGENET_MEAN) / IMAGENET_STD).float().permute(0, 3, 1, 2)
    )
    return batch, torch.tensor(dataset.image_indices[rows]), torch.tensor(dataset.labels[rows])
