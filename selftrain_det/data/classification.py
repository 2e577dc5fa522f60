"""Pre-training images: directories with zero, one or two class levels, and box crops."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from selftrain_det.data import paths
from selftrain_det.data.images import read_image
from selftrain_det.data.intensity import IntensityRange
from selftrain_det.data.labeled import load_labeled, raise_on_fatal_issues
from selftrain_det.data.metadata import read_metadata
from selftrain_det.data.pools import scan_images
from selftrain_det.utils.errors import UserError, format_truncated_list
from selftrain_det.utils.file_io import compute_hash, join_path

logger = logging.getLogger(__name__)
UNLABELED = -1


@dataclass(frozen=True, eq=False)
class ClassificationDataset:
    paths: pa.Array
    regions: np.ndarray
    """N x (left, top, right, bottom), as fractions of the image."""
    sizes: np.ndarray
    """N x (width, height) of the regions, in pixels."""
    labels: np.ndarray
    """N indices into `classes`, or UNLABELED."""
    classes: tuple[str, ...]
    """`coarse/fine` where the directories have two levels."""
    intensity_range: IntensityRange = ()

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, images: np.ndarray) -> "ClassificationDataset":
        columns = {name: getattr(self, name)[images] for name in ("regions", "sizes", "labels")}
        return replace(self, paths=self.paths.take(images), **columns)

    def get_path(self, image: int) -> Path:
        return Path(self.paths[image].as_py())

    def select_labeled(self) -> "ClassificationDataset":
        return self.take(np.flatnonzero(self.labels != UNLABELED))

    def select_unlabeled(self) -> "ClassificationDataset":
        return self.take(np.flatnonzero(self.labels == UNLABELED))

    def rename_classes(
        self, names: Sequence[str], classes: Sequence[str]
    ) -> "ClassificationDataset":
        """Rename class i to `names[i]`, and renumber the labels as indices into `classes`."""
        if unknown := sorted(set(names) - set(classes)):
            raise UserError(
                f"The test set has classes that the training set lacks: "
                f"{format_truncated_list(unknown)}. Classes are matched by directory name."
            )
        label_by_name = {name: label for label, name in enumerate(classes)}
        labels = np.array([*(label_by_name[name] for name in names), UNLABELED])[self.labels]
        return replace(self, labels=labels, classes=tuple(classes))

    def merge_fine_classes(self) -> "ClassificationDataset":
        names = [name.split("/")[0] for name in self.classes]
        return self.rename_classes(names, sorted(set(names)))

    def with_label_fraction(self, fraction: float, seed: int) -> "ClassificationDataset":
        """Hide labels, keeping the same number for each class."""
        if fraction == 1 or not self.classes:
            return self
        per_class_count = max(
            1, round(fraction * (self.labels != UNLABELED).sum() / len(self.classes))
        )
        order = np.random.default_rng(seed).permutation(len(self))
        labels = self.labels.copy()
        for label in range(len(self.classes)):
            labels[order[self.labels[order] == label][per_class_count:]] = UNLABELED
        return replace(self, labels=labels)

    def read_pixels(self, image: int, short_side: float) -> np.ndarray:
        """H x W x 3 pixels, decoded at a reduced size with a shorter side >= `short_side`."""
        region, size = self.regions[image], self.sizes[image]
        long_side = (size / (region[2:] - region[:2])).max() * short_side / size.min()
        pixels = np.asarray(read_image(self.get_path(image), long_side, self.intensity_range).image)
        left, top, right, bottom = region * (pixels.shape[1::-1] * 2)
        return pixels[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]

    def compute_fingerprint(self) -> str:
        return compute_hash(*self.classes, self.labels.tobytes(), self.sizes.tobytes())


def load_classification_dataset(
    specs: Sequence[str], unlabeled: Sequence[str] = ()
) -> ClassificationDataset:
    """Merge the datasets, matching classes by name. Images in `unlabeled` get no label."""
    parts = [_load_source(spec) for spec in specs] + [
        _load_image_directory(spec, labeled=False) for spec in unlabeled
    ]
    classes = sorted({name for part in parts for name in part.classes})
    parts = [part.rename_classes(part.classes, classes) for part in parts]
    return ClassificationDataset(
        pa.concat_arrays([part.paths for part in parts]),
        np.concatenate([part.regions for part in parts]),
        np.concatenate([part.sizes for part in parts]),
        np.concatenate([part.labels for part in parts]),
        tuple(classes),
    )


def _load_source(spec: str) -> ClassificationDataset:
    path = paths.find_path(spec)
    if path and path.is_dir() and not (path / "Annotations").is_dir():
        return _load_image_directory(spec, labeled=True)
    if path and path.suffix == ".txt" and "ImageSets" not in path.parts:
        return _load_image_directory(spec, labeled=True)
    if path is None and "/" in spec and not Path(spec.split(":")[0]).suffix:
        raise paths.build_not_found_error("the images", spec)
    return _load_box_crops(spec)


def _load_image_directory(spec: str, *, labeled: bool) -> ClassificationDataset:
    files = scan_images([spec])
    metadata = read_metadata(files)
    if metadata.errors:
        names = format_truncated_list(files.get_name(image) for image in metadata.errors)
        logger.info(f"Skipped {len(metadata.errors)} unreadable images in {spec}: {names}")
    readable = np.flatnonzero(metadata.sizes.all(axis=1))
    names = files.names.take(readable).to_pylist()
    if not names:
        raise UserError(f"No image in {spec} can be read. Replace them.")
    directories = [name.split("/")[:-1] for name in names]
    depth = min(2, *map(len, directories)) if labeled else 0
    classes, labels = np.unique(
        ["/".join(parts[:depth]) for parts in directories], return_inverse=True
    )
    return ClassificationDataset(
        pa.array([join_path(files.root, name) for name in names], pa.string()),
        np.tile([0.0, 0.0, 1.0, 1.0], (len(names), 1)),
        metadata.sizes[readable],
        labels if depth else np.full(len(names), UNLABELED),
        tuple(classes.tolist()) if depth else (),
    )


def _load_box_crops(spec: str) -> ClassificationDataset:
    data, problems = load_labeled(spec)
    raise_on_fatal_issues(problems)
    data = data.select_boxes(~data.ignored)
    image_sizes = data.sizes[data.image_indices]
    regions = (data.boxes / np.tile(image_sizes, 2)).clip(0, 1)
    return ClassificationDataset(
        pa.array([str(data.get_path(image)) for image in data.image_indices], pa.string()),
        regions,
        (regions[:, 2:] - regions[:, :2]) * image_sizes,
        data.labels,
        data.classes,
    )
