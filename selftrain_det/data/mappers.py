"""Picklable mappers from an index in a dataset to a training sample."""

import logging
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from PIL import Image

from selftrain_det.config import Config
from selftrain_det.config.schema.data import Input
from selftrain_det.data.classification import ClassificationDataset
from selftrain_det.data.images import DecodedImage, UnreadableImageError, read_image
from selftrain_det.data.loader import Stream
from selftrain_det.data.mixing import apply_mixup
from selftrain_det.data.tile_sampler import CROPS_PER_DECODE, TileSampler
from selftrain_det.data.transforms.annotated_image import AnnotatedImage
from selftrain_det.data.transforms.detection import DetectionAugmentation
from selftrain_det.data.transforms.views import VIEWS
from selftrain_det.structures.batches import collate_samples
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.structures.samples import DetectionSample, ImageSample, ViewSample

logger = logging.getLogger(__name__)
# So many unreadable images in a row mean that the directory is gone.
_MAX_SKIPS = 20
# In pixels. A thinner box has no usable regression target.
_MIN_BOX_SIZE = 0.05


def convert_to_tensor(image: np.ndarray) -> torch.Tensor:
    """View H x W x 3 as 3 x H x W."""
    return torch.from_numpy(image).permute(2, 0, 1)


def read_for_inference(path: Path, settings: Input) -> DecodedImage:
    if settings.TILE_SCALE:
        return read_image(path, None, settings.INTENSITY_RANGE)
    # Decoding at twice the final size leaves the resize its full antialiasing filter.
    return read_image(path, 2 * settings.MAX_SIZE_TEST, settings.INTENSITY_RANGE)


def build_inference_sample(decoded: DecodedImage, settings: Input) -> ImageSample:
    """Resize as Detectron2's `DefaultPredictor` does. A MIN_SIZE_TEST of 0 keeps the pixels."""
    (width, height), image = decoded.size, decoded.image
    if settings.MIN_SIZE_TEST:
        scale = min(
            settings.MIN_SIZE_TEST / min(width, height), settings.MAX_SIZE_TEST / max(width, height)
        )
        size = max(1, int(width * scale + 0.5)), max(1, int(height * scale + 0.5))
        image = image.resize(size, Image.Resampling.BILINEAR)
    return {"image": convert_pixels(np.array(image), settings), "width": width, "height": height}


def convert_pixels(rgb: np.ndarray, settings: Input) -> torch.Tensor:
    """3 x H x W in the model's channel order."""
    pixels = convert_to_tensor(rgb)
    return pixels if settings.FORMAT == "RGB" else pixels.flip(0)


def build_training_sample(
    image: AnnotatedImage, dataset: DetectionDataset, index: int, min_visibility: float, seed: int
) -> DetectionSample:
    """Combine an augmented `image` with the classes, flags and weights of image `index`.

    A box of weight 0 is background. One with less than `min_visibility` is an ignore region.
    """
    rows, boxes = dataset.get_rows(index), image.boxes.astype(np.float32)
    box_sizes = image.boxes[:, 2:] - image.boxes[:, :2]
    is_present = (image.visibility > 0) & (box_sizes > _MIN_BOX_SIZE).all(axis=1)
    if dataset.weights is not None:
        is_present &= dataset.weights[rows] > 0
    is_object = is_present & ~dataset.ignored[rows] & (image.visibility >= min_visibility)
    instances = Instances(
        image.image.shape[:2],
        gt_boxes=Boxes(torch.from_numpy(boxes[is_object])),
        gt_classes=torch.from_numpy(dataset.labels[rows][is_object].astype(np.int64)),
    )
    if dataset.weights is not None:
        instances.gt_weights = torch.from_numpy(dataset.weights[rows][is_object]).float()
    if image.masks is not None:
        instances.gt_mask_patches = torch.from_numpy(image.masks[is_object])
    return {
        "image": convert_to_tensor(image.image),
        "instances": instances,
        "ignore_boxes": torch.from_numpy(boxes[is_present & ~is_object]),
        "seed": seed,
    }


@dataclass(frozen=True)
class DetectionMapper:
    dataset: DetectionDataset
    augmentation: DetectionAugmentation
    min_visibility: float
    mixup_probability: float
    tile_scale: float = 0

    def __call__(self, index: int, rng: np.random.Generator) -> DetectionSample:
        sample = self._load_sample(index, rng)
        if rng.random() < self.mixup_probability:
            # Another crop of a large image is as different as another image, and needs no decoding.
            other = index if self.tile_scale else int(rng.integers(len(self.dataset)))
            return apply_mixup(sample, self._load_sample(other, rng))
        return sample

    def _load_sample(self, index: int, rng: np.random.Generator) -> DetectionSample:
        path, boxes = self.dataset.get_path(index), self.dataset.boxes[self.dataset.get_rows(index)]
        if self.tile_scale:
            sampler = TileSampler(self.augmentation, self.tile_scale)
            image = sampler.load(path, self.dataset.sizes[index], boxes, rng)
        else:
            image = self.augmentation.load(path, boxes, rng, self.dataset.read_masks(index))
        image, seed = self.augmentation.order_channels(image), int(rng.integers(2**31))
        return build_training_sample(image, self.dataset, index, self.min_visibility, seed)


@dataclass(frozen=True)
class RepeatedViewMapper:
    """Draws one of a fixed set of views, which depends on the image's name and not on its index."""

    mapper: DetectionMapper
    view_count: int
    seed: int

    def __call__(self, index: int, rng: np.random.Generator) -> DetectionSample:
        view = int(rng.integers(self.view_count))
        name = self.mapper.dataset.get_name(index).encode(errors="surrogateescape")
        return self.mapper(index, np.random.default_rng([self.seed, zlib.crc32(name), view]))


@dataclass(frozen=True)
class WholeImageMapper:
    """Gives a training sample with exactly the pixels of inference."""

    dataset: DetectionDataset
    settings: Input

    def __call__(self, index: int, _rng: object = None) -> DetectionSample:
        decoded = read_for_inference(self.dataset.get_path(index), self.settings)
        pixels = build_inference_sample(decoded, self.settings)["image"].permute(1, 2, 0).numpy()
        boxes = self.dataset.boxes[self.dataset.get_rows(index)]
        image = AnnotatedImage.from_array(pixels, boxes, decoded.size)
        image = image.with_masks(self.dataset.read_masks(index))
        return build_training_sample(image, self.dataset, index, 0, index)


def build_detection_stream(
    dataset: DetectionDataset, cfg: Config, batch_size: int, augment: bool = True
) -> Stream[DetectionSample]:
    """Without `augment`, images are only flipped and cropped."""
    augmentation, mixup = DetectionAugmentation.from_config(cfg), cfg.INPUT.MIXUP
    if not augment:
        augmentation, mixup = augmentation.without_distortions(), 0
    mapper = DetectionMapper(
        dataset, augmentation, cfg.INPUT.MIN_VISIBILITY, mixup, cfg.INPUT.TILE_SCALE
    )
    if view_count := cfg.INPUT.VIEWS_PER_IMAGE:
        repeated = RepeatedViewMapper(mapper, view_count, cfg.SEED)
        return Stream(len(dataset), batch_size, repeated, collate_samples)
    run_length = CROPS_PER_DECODE if cfg.INPUT.TILE_SCALE else 1
    return Stream(len(dataset), batch_size, mapper, collate_samples, run_length)


@dataclass(frozen=True)
class SkipUnreadable[Sample]:
    """Wraps a mapper of unlabeled images: one that was deleted meanwhile gives way to another."""

    mapper: Callable[[int, np.random.Generator], Sample]
    size: int
    reported: set[str] = field(default_factory=set)

    def __call__(self, index: int, rng: np.random.Generator) -> Sample:
        for _ in range(_MAX_SKIPS):
            try:
                return self.mapper(index, rng)
            except UnreadableImageError as error:
                if (message := f"Skipping {error.path}: {error.reason}.") not in self.reported:
                    self.reported.add(message)
                    logger.warning(message)
                index = int(rng.integers(self.size))
        return self.mapper(index, rng)


@dataclass(frozen=True)
class ViewMapper:
    dataset: ClassificationDataset
    view_names: Sequence[str]
    image_size: int

    def __call__(self, index: int, rng: np.random.Generator) -> ViewSample:
        # At twice the size, all but the smallest crops still have `image_size` pixels.
        image = self.dataset.read_pixels(index, 2 * self.image_size)
        views = [VIEWS[name](image, self.image_size, rng) for name in self.view_names]
        return {"views": views, "label": int(self.dataset.labels[index])}
