"""An image with its boxes and masks, and the affine warp that transforms them all."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from selftrain_det.data.transforms.affine import (
    build_affine_matrix,
    clip_boxes,
    convert_to_pixel_centers,
    transform_boxes,
)
from selftrain_det.data.transforms.mask_patches import crop_patches, warp_patches
from selftrain_det.structures.masks import Rle

GRAY = (128, 128, 128)


@dataclass(frozen=True, eq=False)
class AnnotatedImage:
    image: np.ndarray
    """(H, W, 3) RGB. Operations never modify it in place."""
    boxes: np.ndarray
    """(N, 4). Rows are never removed, so they stay aligned with the labels."""
    visibility: np.ndarray
    """(N,) fraction of each box that is still inside the image."""
    scale: float = 1.0
    """Pixels of `image` per pixel of the file; magnitudes are in pixels of the file."""
    matrix: np.ndarray = field(default_factory=build_affine_matrix)
    """The 3x3 transform from the file's coordinates to those of `image`."""
    masks: np.ndarray | None = None
    """(N, S, S) patches that span the boxes."""

    @classmethod
    def from_array(
        cls, image: np.ndarray, boxes: np.ndarray, size: tuple[int, int] | None = None
    ) -> "AnnotatedImage":
        """`size` is the (width, height) that `boxes` refer to, if `image` was downscaled."""
        height, width = image.shape[:2]
        scale_x, scale_y = (width / size[0], height / size[1]) if size else (1, 1)
        boxes, fractions = clip_boxes(boxes * (scale_x, scale_y, scale_x, scale_y), (width, height))
        matrix = build_affine_matrix(xx=scale_x, yy=scale_y)
        return cls(image, boxes, np.sign(fractions), scale_x, matrix)

    @property
    def size(self) -> tuple[int, int]:
        return self.image.shape[1], self.image.shape[0]

    def with_image(self, image: np.ndarray) -> "AnnotatedImage":
        return replace(self, image=image)

    def with_masks(self, masks: Sequence[Rle | None] | None) -> "AnnotatedImage":
        """`masks` are in the file's pixels, and the image must be no more than resized."""
        if masks is None:
            return self
        boxes = transform_boxes(self.boxes, np.linalg.inv(self.matrix))
        return replace(self, masks=crop_patches(masks, boxes))

    def warp(
        self, matrix: np.ndarray, size: tuple[int, int] | None = None, antialias: bool = False
    ) -> "AnnotatedImage":
        """Transform pixels and boxes; with `size`, resample bilinearly to that (width, height)."""
        source, origin = self.image, (0, 0)
        if size and antialias:
            source, origin = self._prefilter(matrix, size)
        image = cv2.warpAffine(
            source,
            convert_to_pixel_centers(matrix @ build_affine_matrix(x0=origin[0], y0=origin[1])),
            size or self.size,
            flags=cv2.INTER_LINEAR if size else cv2.INTER_NEAREST,
            borderMode=cv2.BORDER_REPLICATE if size else cv2.BORDER_CONSTANT,
            borderValue=GRAY,
        )
        boxes, fractions = clip_boxes(transform_boxes(self.boxes, matrix), size or self.size)
        visibility = self.visibility * fractions
        masks = None if self.masks is None else warp_patches(self.masks, self.boxes, matrix, boxes)
        return AnnotatedImage(image, boxes, visibility, self.scale, matrix @ self.matrix, masks)

    def _prefilter(
        self, matrix: np.ndarray, size: tuple[int, int]
    ) -> tuple[np.ndarray, tuple[int, int]]:
        """Return the source region of the warp, blurred to match inference, and its origin.

        Inference downscales by r with a filter of variance r²/6; a warp's variance is always 1/6.
        """
        extra_variance = (1 / abs(np.linalg.det(matrix)) - 1) / 6
        if extra_variance < 0.005:
            return self.image, (0, 0)
        source_region = transform_boxes(np.array([[0, 0, *size]]), np.linalg.inv(matrix))[0]
        left, top, right, bottom = (source_region + (-3, -3, 3, 3)).clip(min=0).astype(int).tolist()
        kernel = np.array([extra_variance / 2, 1 - extra_variance, extra_variance / 2], np.float32)
        crop = self.image[top:bottom, left:right]
        blurred = cv2.sepFilter2D(crop, -1, kernel, kernel, borderType=cv2.BORDER_REPLICATE)
        return blurred, (left, top)
