"""Training samples that combine several images."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from selftrain_det.data.transforms.annotated_image import GRAY
from selftrain_det.structures.samples import DetectionSample

MOSAIC_SIZE = 4
"""Images in a mosaic."""


def apply_mixup(first: DetectionSample, second: DetectionSample) -> DetectionSample:
    """Average two images, padding the smaller with gray, and keep the boxes of both."""
    gray = np.int16(GRAY[0])
    total = np.full((*_get_max_size([first, second]), 3), 2 * gray)
    for image in (first["image"], second["image"]):
        total[: image.shape[1], : image.shape[2]] += image.permute(1, 2, 0).numpy() - gray
    return _merge_samples([first, second], (total >> 1).astype(np.uint8))


def build_mosaic(samples: Sequence[DetectionSample]) -> DetectionSample:
    """Arrange up to four images at half their size in a 2 x 2 grid, the size of the largest."""
    cell_height, cell_width = (max(1, length // 2) for length in _get_max_size(samples))
    pixels, cells = np.full((2 * cell_height, 2 * cell_width, 3), GRAY[0], np.uint8), []
    for index, sample in enumerate(samples):
        image = sample["image"].permute(1, 2, 0).numpy()
        height, width = (max(1, length // 2) for length in image.shape[:2])
        top, left = index // 2 * cell_height, index % 2 * cell_width
        pixels[top : top + height, left : left + width] = cv2.resize(
            image, (width, height), interpolation=cv2.INTER_AREA
        )
        scales = torch.tensor([width / image.shape[1], height / image.shape[0]] * 2)
        corner, fields = torch.tensor([left, top] * 2), sample["instances"].get_fields()
        boxes = Boxes(fields["gt_boxes"].tensor * scales + corner)
        instances = Instances((height, width), **fields | {"gt_boxes": boxes})
        regions = sample["ignore_boxes"] * scales + corner
        cells.append(sample | {"instances": instances, "ignore_boxes": regions})
    return _merge_samples(cells, pixels)


def _get_max_size(samples: Sequence[DetectionSample]) -> tuple[int, int]:
    return max(x["image"].shape[1] for x in samples), max(x["image"].shape[2] for x in samples)


def _merge_samples(samples: Sequence[DetectionSample], pixels: np.ndarray) -> DetectionSample:
    instances = [Instances(pixels.shape[:2], **x["instances"].get_fields()) for x in samples]
    return samples[0] | {
        "image": torch.from_numpy(pixels).permute(2, 0, 1),
        "instances": Instances.cat(instances),
        "ignore_boxes": torch.cat([x["ignore_boxes"] for x in samples]),
    }
