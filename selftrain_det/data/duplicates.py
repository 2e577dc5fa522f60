"""Finds duplicate images, including renamed, re-encoded and resized copies.

Three stages of increasing cost reject different images: the cached 8x8 signatures, an extrema
pyramid that takes one decode per image, and a pixel comparison of the few remaining pairs.
"""

import filecmp
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from selftrain_det.data.images import read_image
from selftrain_det.data.metadata import ImageMetadata
from selftrain_det.data.paths import get_cache_directory
from selftrain_det.utils.file_io import read_json, write_json
from selftrain_det.utils.parallel import count_usable_cores
from selftrain_det.utils.progress import map_with_progress

# Increment this when the results change; it invalidates the cached ones.
_CACHE_VERSION = 2
# Euclidean distance between signatures: 4 gray levels in each of the 64 cells.
_SIGNATURE_RADIUS = 32
_GRID_SIZE = 16
_LEVEL_SIZES = _GRID_SIZE * 2 ** np.arange(7)
_MAX_COMPARISONS = 4
_MIN_GRAY_TOLERANCE, _MAX_GRAY_TOLERANCE, _CHROMA_TOLERANCE = 4, 16, 48


def find_duplicates(images: ImageMetadata, originals: ImageMetadata) -> dict[int, int]:
    """Map the index of each duplicate in `images` to the index of its match in `originals`."""
    key = f"{images.compute_fingerprint()}-{originals.compute_fingerprint()}"
    cache_path = get_cache_directory() / f"duplicates-{_CACHE_VERSION}-{key}.json"
    with suppress(OSError, ValueError):
        return dict(read_json(cache_path))
    from scipy.spatial import KDTree

    indices = _filter_by_signature(images, images.readable, originals, originals.readable)
    targets = _filter_by_signature(originals, originals.readable, images, indices)
    tree, matcher = KDTree(originals.signatures[targets]), DuplicateMatcher(originals, targets)

    def find_original(index: int) -> int | None:
        nearby = tree.query_ball_point(images.signatures[index], _SIGNATURE_RADIUS)
        return matcher.match(images, index, targets[sorted(nearby)])

    matches = map_with_progress("Comparing similar images", find_original, indices.tolist())
    duplicates = {
        int(i): match for i, match in zip(indices, matches, strict=True) if match is not None
    }
    with suppress(OSError):
        write_json(cache_path, list(duplicates.items()))
    return duplicates


def _filter_by_signature(
    images: ImageMetadata, indices: np.ndarray, others: ImageMetadata, other_indices: np.ndarray
) -> np.ndarray:
    """Return those `indices` whose signature is close to that of one of `other_indices`."""
    from scipy.spatial import KDTree

    tree, kept = KDTree(others.signatures[other_indices]), []
    for chunk in np.array_split(indices, 1 + len(indices) // 50_000):
        distances, _ = tree.query(
            images.signatures[chunk],
            distance_upper_bound=_SIGNATURE_RADIUS,
            workers=count_usable_cores(),
        )
        kept.append(chunk[np.isfinite(distances)])
    return np.concatenate(kept)


class DuplicateMatcher:
    """Compares images with the `originals` that have the sorted `indices`. Decodes those once."""

    def __init__(self, originals: ImageMetadata, indices: np.ndarray) -> None:
        self.originals, self.indices = originals, indices
        level_count = _select_levels(originals.sizes[indices]).max(initial=0) + 1
        self.pyramids = np.zeros((len(indices), level_count, 2 * _GRID_SIZE**2), np.uint8)
        pyramids = map_with_progress(
            "Reading similar images", lambda i: _build_pyramid(originals, i), indices.tolist()
        )
        for row, pyramid in enumerate(pyramids):
            self.pyramids[row, : len(pyramid)] = pyramid

    def match(self, images: ImageMetadata, index: int, candidates: np.ndarray) -> int | None:
        """Return the original among `candidates` that image `index` duplicates, if any.

        If `images` is `originals`, `index` must be one of `indices`.
        """
        if images is self.originals:
            pyramid = self.pyramids[self.indices.searchsorted(index)]
        else:
            pyramid = _build_pyramid(images, index)
        sizes = np.minimum(images.sizes[index], self.originals.sizes[candidates])
        levels = _select_levels(self.originals.sizes[candidates])
        levels = np.minimum(levels, _select_levels(images.sizes[index]))
        first, second = (
            pyramid[levels],
            self.pyramids[self.indices.searchsorted(candidates), levels],
        )
        high, low = np.maximum(first, second), np.minimum(first, second)
        differences, contrasts = high - low, high.max(axis=1) - low.min(axis=1)
        # Extrema differ by no more than the pixels do; the margin allows for other resampling.
        is_possible = differences.max(axis=1) <= 1.5 * _compute_tolerance(contrasts) + 2
        rows = np.flatnonzero(is_possible | (sizes.min(axis=1) < 4 * _GRID_SIZE))
        path = images.files.get_path(index)
        for row in rows[
            np.argsort(differences[rows].sum(axis=1), kind="stable")[:_MAX_COMPARISONS]
        ]:
            if _is_same_image(path, self.originals.files.get_path(candidates[row]), sizes[row]):
                return int(candidates[row])
        return None


def _compute_block_size(sizes: np.ndarray) -> np.ndarray:
    """Compression noise averages out over a block of 4 to 8 pixels; a small object does not."""
    return np.clip(sizes.max(axis=-1) / 256, 4, 8)


def _compute_tolerance(contrast: np.ndarray | np.integer) -> np.ndarray:
    """Return the gray-level tolerance. It is lower for images that only have faint content."""
    return np.clip(np.asarray(contrast) / 3, _MIN_GRAY_TOLERANCE, _MAX_GRAY_TOLERANCE)


def _select_levels(sizes: np.ndarray) -> np.ndarray:
    """Return the finest pyramid level that is coarser than the blocks of images of `sizes`."""
    max_sizes = sizes.min(axis=-1) / np.maximum(_compute_block_size(sizes), 5)
    return _LEVEL_SIZES[1:].searchsorted(max_sizes, "right")


def read_resized(path: Path, mode: str, size: tuple[int, int], long_side: float) -> Image.Image:
    """Decode at `long_side` or more, convert to the Pillow `mode`, and resize to `size`."""
    image, (width, height), orientation = read_image(path, long_side)
    # A reduced JPEG is padded to whole pixels, which would shift its content when resized.
    factor = 2 ** round(np.log2(max(width, height) / max(image.size)))
    box = (0, 0, width / factor, height / factor) if orientation == 1 else None
    return image.convert(mode).resize(size, Image.Resampling.BILINEAR, box)


def _build_pyramid(images: ImageMetadata, index: int) -> np.ndarray:
    """Return (levels, 512): the minimum and maximum gray level in each grid cell, coarsest first.

    Unlike a mean, an extremum shows an object that covers a tiny fraction of its cell.
    """
    size, levels = images.sizes[index], []
    level_sizes = _LEVEL_SIZES[: _select_levels(size) + 1].tolist()
    base_size = 3 * level_sizes[-1]
    long_side = 2 * level_sizes[-1] * size.max() / size.min()
    image = read_resized(images.files.get_path(index), "L", (base_size, base_size), long_side)
    for level_size in level_sizes:
        pixels = np.asarray(image.resize((level_size, level_size), Image.Resampling.BILINEAR))
        cells = pixels.reshape(_GRID_SIZE, level_size // _GRID_SIZE, _GRID_SIZE, -1)
        levels.append([cells.min(axis=1).min(axis=2), cells.max(axis=1).max(axis=2)])
    return np.reshape(levels, (len(levels), -1))


def _is_same_image(first: Path, second: Path, size: np.ndarray) -> bool:
    """Compare two files block by block, at their smaller (width, height) `size`."""
    if first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False):
        return True
    width, height = np.maximum(size // _compute_block_size(size), 1).astype(int).tolist()
    arguments = "YCbCr", (width, height), 4 * max(width, height)
    pixels = np.array([read_resized(path, *arguments) for path in (first, second)], np.int16)
    gray_error, *chroma_errors = np.abs(pixels[0] - pixels[1]).max(axis=(0, 1))
    # A copy that was converted to grayscale is still a copy.
    is_grayscale = (np.abs(pixels[..., 1:] - 128) <= 1).all(axis=(1, 2, 3)).any()
    has_same_colors = is_grayscale or max(chroma_errors) <= _CHROMA_TOLERANCE
    return bool(has_same_colors and gray_error <= _compute_tolerance(np.ptp(pixels[..., 0])))
