"""Samples that are collated into a few padded tensors, so that one copy moves a whole batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, overload

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from selftrain_det.structures.samples import DetectionSample, ImageSample, ViewSample


@dataclass(frozen=True, eq=False)
class TensorBatch:
    """Each field is a tensor or a list, with a row for each image."""

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        tensors = {name: function(x) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **tensors)

    def to(self, device: torch.device) -> Self:
        return self.map_tensors(lambda x: x.to(device, non_blocking=device.type == "cuda"))

    def drop_lists(self) -> Self:
        lists: dict[str, Any] = {name: [] for name, x in vars(self).items() if isinstance(x, list)}
        return replace(self, **lists)

    def select_images(self, images: slice) -> Self:
        return replace(self, **{name: rows[images] for name, rows in vars(self).items()})


class _SampleSequence[Sample](TensorBatch, Sequence[Sample]):
    """An index gives a sample, whose tensors are views. A slice gives a batch."""

    pixels: Tensor

    def __len__(self) -> int:
        return self.pixels.shape[0]

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Sample | Self:
        return self.select_images(index) if isinstance(index, slice) else self._get_sample(index)

    def _get_sample(self, index: int) -> Sample:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class PaddedImages[Sample: ImageSample](_SampleSequence[Sample]):
    pixels: Tensor
    """N x H x W x 3, padded at the bottom and right."""
    sizes: Tensor
    """N x (height, width) without the padding."""
    image_sizes: list[tuple[int, int]]
    """The same on the host."""
    output_sizes: list[tuple[int, int]]

    def pad_pixels(self, height: int, width: int) -> Self:
        padding = 0, 0, 0, width - self.pixels.shape[2], 0, height - self.pixels.shape[1]
        return replace(self, pixels=F.pad(self.pixels, padding)) if any(padding) else self

    def _get_sample(self, index: int) -> Any:
        (height, width), output_size = self.image_sizes[index], self.output_sizes[index]
        image = self.pixels[index, :height, :width].permute(2, 0, 1)
        return {"image": image, "height": output_size[0], "width": output_size[1]}


@dataclass(frozen=True, eq=False)
class PaddedSamples(PaddedImages[DetectionSample]):
    boxes: Tensor
    """N x M x 4, with at least one row. Padding rows are 0, and so overlap nothing."""
    classes: Tensor
    weights: Tensor
    """N x M: 1, except for soft pseudo-labels and padding."""
    masks: Tensor
    """N x M x S x S patches that span the boxes. Without masks, S is 1 and they are 0."""
    ignore_boxes: Tensor
    seeds: Tensor
    box_counts: list[int]
    ignore_counts: list[int]

    def pad_boxes(self, get_capacity: Callable[[int], int]) -> Self:
        def pad_rows(x: Tensor) -> Tensor:
            return F.pad(x, (0, 0) * (x.ndim - 2) + (0, get_capacity(x.shape[1]) - x.shape[1]))

        names = "boxes", "classes", "weights", "masks", "ignore_boxes"
        columns: dict[str, Any] = {name: pad_rows(getattr(self, name)) for name in names}
        return replace(self, **columns)

    def _get_sample(self, index: int) -> Any:
        rows = index, slice(self.box_counts[index])
        fields = {"gt_classes": self.classes[rows], "gt_weights": self.weights[rows]}
        if self.masks.shape[2] > 1:
            fields["gt_mask_patches"] = self.masks[rows]
        instances = Instances(self.image_sizes[index], gt_boxes=Boxes(self.boxes[rows]), **fields)
        regions = self.ignore_boxes[index, : self.ignore_counts[index]]
        return super()._get_sample(index) | {"instances": instances, "ignore_boxes": regions}


@dataclass(frozen=True, eq=False)
class StackedViews(_SampleSequence[ViewSample]):
    pixels: Tensor
    """N x views x H x W x 3."""
    labels: Tensor

    def _get_sample(self, index: int) -> ViewSample:
        return {"views": list(self.pixels[index].cpu().numpy()), "label": int(self.labels[index])}


def get_output_size(sample: ImageSample) -> tuple[int, int]:
    """The height and width that the sample's detections are scaled to."""
    _, height, width = sample["image"].shape
    return sample.get("height", height), sample.get("width", width)


def collate_images(samples: Sequence[ImageSample]) -> PaddedImages[Any]:
    if isinstance(samples, PaddedImages):
        return samples
    images = [sample["image"].permute(1, 2, 0) for sample in samples]
    sizes = [(image.shape[0], image.shape[1]) for image in images]
    pixels = images[0].new_zeros(len(images), *map(max, zip(*sizes, strict=True)), 3)
    for padded, image, (height, width) in zip(pixels, images, sizes, strict=True):
        padded[:height, :width] = image
    return PaddedImages(pixels, torch.tensor(sizes), sizes, list(map(get_output_size, samples)))


def collate_samples(samples: Sequence[DetectionSample]) -> PaddedSamples:
    if isinstance(samples, PaddedSamples):
        return samples
    targets = [sample["instances"] for sample in samples]
    regions = [sample.get("ignore_boxes", torch.zeros(0, 4)) for sample in samples]
    seeds = [x["seed"] if "seed" in x else int(torch.randint(2**31, ())) for x in samples]
    return PaddedSamples(
        **vars(collate_images(samples)),
        boxes=stack_padded([x.gt_boxes.tensor for x in targets]),
        classes=stack_padded([x.gt_classes for x in targets]),
        weights=stack_padded(
            [x.get_fields().get("gt_weights", torch.ones(len(x))) for x in targets]
        ),
        masks=stack_padded(
            [
                x.get_fields().get("gt_mask_patches", torch.zeros(len(x), 1, 1, dtype=torch.uint8))
                for x in targets
            ]
        ),
        ignore_boxes=stack_padded(regions),
        seeds=torch.tensor(seeds),
        box_counts=list(map(len, targets)),
        ignore_counts=list(map(len, regions)),
    )


def collate_views(samples: Sequence[ViewSample]) -> StackedViews:
    if isinstance(samples, StackedViews):
        return samples
    pixels = torch.from_numpy(np.array([sample["views"] for sample in samples]))
    return StackedViews(pixels, torch.tensor([sample["label"] for sample in samples]))


def stack_padded(rows: Sequence[Tensor], value: float = 0) -> Tensor:
    """Stack tensors of different lengths, padded with `value` to a length of at least 1."""
    filler = rows[0].new_zeros(1, *rows[0].shape[1:])
    return pad_sequence([*rows, filler], batch_first=True, padding_value=value)[:-1]


@dataclass(frozen=True, eq=False)
class DetectionBatch[Targets](Sequence[DetectionSample]):
    """Samples with their training targets. A slice is a micro-batch with the same constants."""

    samples: PaddedSamples
    targets: Targets
    """A list or a `TensorBatch`."""
    normalizer: Tensor | float = 1.0
    """The loss's denominator for each image, shared by all ranks."""

    @property
    def padded_size(self) -> tuple[int, int]:
        """Height and width, shared by all ranks."""
        return self.samples.pixels.shape[1], self.samples.pixels.shape[2]

    def __len__(self) -> int:
        return len(self.samples)

    @overload
    def __getitem__(self, index: int) -> DetectionSample: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> DetectionSample | Self:
        if not isinstance(index, slice):
            return self.samples[index]
        rows: Any = self.targets
        targets = rows.select_images(index) if isinstance(rows, TensorBatch) else rows[index]
        return replace(self, samples=self.samples[index], targets=targets)  # type: ignore[arg-type]
