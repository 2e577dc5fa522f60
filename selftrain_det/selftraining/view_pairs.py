"""A strong view of an unlabeled image for the student, and a weak one for its EMA teacher."""

from dataclasses import dataclass, replace

import numpy as np

from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.transforms.affine import build_affine_matrix, clip_boxes, transform_boxes
from selftrain_det.data.transforms.annotated_image import AnnotatedImage
from selftrain_det.data.transforms.detection import DetectionAugmentation
from selftrain_det.data.transforms.mask_patches import crop_patches, warp_patches
from selftrain_det.data.transforms.strong_view import distort_colors, erase_rectangles
from selftrain_det.structures.dataset import Detections

# A box within this fraction of its size from a cut edge is taken for a small part of an object.
_EDGE_MARGIN, _CUT_VISIBILITY = 0.1, 0.01


@dataclass(frozen=True)
class ViewPair:
    strong: AnnotatedImage
    weak: AnnotatedImage
    """The region of `strong`, undistorted and at scale 1."""
    area_fraction: float
    """The fraction of the image that the views show."""
    seed: int
    is_cut: np.ndarray
    """Whether the image continues beyond the left, top, right and bottom edge of `weak`."""

    def annotate_strong_view(self, weak: Detections) -> AnnotatedImage:
        matrix = self.strong.matrix @ np.linalg.inv(self.weak.matrix)
        boxes, visible = clip_boxes(transform_boxes(weak.boxes, matrix), self.strong.size)
        distances = np.abs(weak.boxes - (0, 0, *self.weak.size))
        margins = _EDGE_MARGIN * np.tile(weak.boxes[:, 2:] - weak.boxes[:, :2], 2)
        # The teacher cannot know how much of such an object is missing.
        visible[(self.is_cut & (distances <= margins)).any(axis=1)] *= _CUT_VISIBILITY
        masks = None
        if weak.masks is not None:
            masks = warp_patches(crop_patches(weak.masks, weak.boxes), weak.boxes, matrix, boxes)
        return replace(self.strong, boxes=boxes, visibility=visible, masks=masks)


@dataclass(frozen=True)
class ViewPairMapper:
    files: ImageFiles
    augmentation: DetectionAugmentation
    distortions: tuple[str, ...] = ()
    """SELFTRAIN.STRONG_VIEW."""

    def __call__(self, index: int, rng: np.random.Generator) -> ViewPair:
        long_edge, work_size = self.augmentation.sample_long_edge(rng), self.augmentation.work_size
        path = self.files.get_path(index)
        image = self.augmentation.read(path, np.zeros((0, 4)), max(long_edge, work_size))
        strong = self.augmentation.apply(image, long_edge, rng)
        scale = work_size / max(image.size)
        resize = build_affine_matrix(xx=scale, yy=scale)
        full_size = np.maximum(np.multiply(image.size, scale).round(), 1)
        strong_to_weak = resize @ image.matrix @ np.linalg.inv(strong.matrix)
        region = transform_boxes(np.array([[0, 0, *strong.size]]), strong_to_weak)[0].round()
        corner = region[:2].clip(0, full_size - 1)
        width, height = (region[2:].clip(corner + 1, full_size) - corner).astype(int).tolist()
        crop = build_affine_matrix(x0=-corner[0], y0=-corner[1])
        weak = image.warp(crop @ resize, (width, height))
        if "color" in self.distortions:
            strong = strong.with_image(distort_colors(strong.image, long_edge, rng))
        if "erase" in self.distortions:
            strong = strong.with_image(erase_rectangles(strong.image, rng))
        strong, weak = map(self.augmentation.order_channels, (strong, weak))
        is_cut = np.append(corner > 0, corner + (width, height) < full_size)
        area_fraction, seed = width * height / full_size.prod(), int(rng.integers(2**31))
        return ViewPair(strong, weak, area_fraction, seed, is_cut)
