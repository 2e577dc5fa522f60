"""Working size, crop size, pyramid levels, anchors and batch size, from the sizes of the boxes."""

import math
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from selftrain_det.config import Config
from selftrain_det.data.tiles import TILE_OVERLAP
from selftrain_det.modeling.derived_config import get_pyramid_overrides
from selftrain_det.structures.dataset import DetectionDataset

# Pixels that small objects are scaled to, unless that makes medium ones larger than the second.
_SMALL_OBJECT_SIZE, _MEDIUM_OBJECT_SIZE = 21, 42
# Small objects that stay below this size get a finer pyramid level instead.
_FINE_LEVEL_OBJECT_SIZE = 18
_MAX_ANCHOR_STRIDES = 8
# Maximum crop size, maximum working size, labeled pixels in a step, and minimum batch size.
_DEVICE_LIMITS = {"cpu": (256, 1280, 75_000, 3), "cuda": (640, 2048, 1_000_000, 4)}
# A ViT needs enough tokens also for large objects, and its attention is quadratic in their number.
_VIT_WORK_SIZES, _MIN_VIT_CROP = {"cpu": (448, 640), "cuda": (512, 1024)}, 256
_TILE_SIZE = 1024
# Images are tiled if they are this long, and a quarter of the objects would otherwise be under this
# many pixels at the CPU's largest working size.
_MIN_TILED_LENGTH, _MIN_UNTILED_OBJECT_SIZE = 1920, 16


def _compute_quantile(dataset: DetectionDataset, values: np.ndarray, quantile: float) -> float:
    """Of a value for each box. Classes have equal weight, as they do in AP."""
    weights = 1 / dataset.count_boxes_by_class()[dataset.labels]
    return float(np.quantile(values, quantile, weights=weights, method="inverted_cdf"))


def plan_tile_scale(labeled: DetectionDataset) -> float:
    """A value of INPUT.TILE_SCALE: 0, unless resizing whole images would erase their objects."""
    dataset = labeled.select_boxes(~labeled.ignored)
    sizes = np.sqrt(dataset.box_sizes.prod(axis=1))
    lengths = dataset.sizes.max(axis=1)[dataset.image_indices]
    untiled_size = _compute_quantile(dataset, sizes / lengths, 0.25) * _DEVICE_LIMITS["cpu"][1]
    if np.median(lengths) < _MIN_TILED_LENGTH or untiled_size >= _MIN_UNTILED_OBJECT_SIZE:
        return 0
    return min(math.ceil(32 * _SMALL_OBJECT_SIZE / _compute_quantile(dataset, sizes, 0.05)) / 32, 1)


def plan_geometry(
    labeled: DetectionDataset,
    cfg: Config,
    device_type: str,
    world_size: int,
    *,
    is_frozen: bool = False,
) -> dict[str, Any]:
    """Return config overrides. If `cfg` states a working size, the rest follows from it.

    `is_frozen` plans for a detector on a frozen ViT, which has no pyramid and no anchors.
    """
    max_crop_size, max_work_size, step_pixels, min_batch_size = _DEVICE_LIMITS[device_type]
    dataset = labeled.select_boxes(~labeled.ignored)
    # Widths and heights, relative to their image's longer edge.
    extents = dataset.box_sizes / dataset.sizes.max(axis=1)[dataset.image_indices, None]
    stated_size, compute_quantile = cfg.INPUT.WORK_SIZE, partial(_compute_quantile, dataset)
    if cfg.INPUT.TILE_SCALE:
        # Relative to a tile, except for the large objects that the whole image shows.
        stated_size = stated_size or _TILE_SIZE
        in_tiles = dataset.box_sizes * cfg.INPUT.TILE_SCALE / stated_size
        is_small = in_tiles.max(axis=1, keepdims=True) < TILE_OVERLAP
        extents = np.where(is_small, in_tiles, np.minimum(in_tiles, extents))
    small, large = (compute_quantile(np.sqrt(extents.prod(axis=1)), q) for q in (0.05, 0.97))
    # A crop must hold a large object with a margin.
    long_extent = compute_quantile(extents.max(axis=1), 0.9)
    crop_fraction = min(1, 1.3 * long_extent)
    upscaled_size = 2 * float(np.median(dataset.sizes.max(axis=1)))
    if is_frozen:
        size = min(
            np.clip(_SMALL_OBJECT_SIZE / small, *_VIT_WORK_SIZES[device_type]), upscaled_size
        )
        work_size = stated_size or max(32 * round(size / 32), 64)
        # Smaller crops give more views for the same time, and the ViT sees across a whole one.
        size = max(0.7 * crop_fraction * work_size, _MIN_VIT_CROP)
        crop_size = min(32 * round(size / 32), work_size)
        batch_size = max(round(4 * (_MIN_VIT_CROP / max(crop_size, _MIN_VIT_CROP)) ** 2), 2)
        # Batch norm needs two images in each stream, on each rank.
        return {
            "INPUT.WORK_SIZE": work_size,
            "INPUT.SIZE": crop_size,
            "SOLVER.IMS_PER_BATCH": batch_size * world_size,
            "SELFTRAIN.PSEUDO_RATIO": 2 / batch_size,
        }
    target_size = min(_SMALL_OBJECT_SIZE / small, _MEDIUM_OBJECT_SIZE / math.sqrt(small * large))
    size = min(max(target_size, 224), max_crop_size / crop_fraction, upscaled_size, max_work_size)
    work_size = stated_size or max(32 * round(size / 32), 64)
    # With a wider margin, an object is mostly seen whole and in context, as in inference.
    size = max(crop_fraction * work_size, min(1.85 * long_extent * work_size, max_crop_size))
    crop_size = min(max(32 * round(size / 32), 96), work_size)

    aspect = min(compute_quantile(extents.max(axis=1) / extents.min(axis=1), 0.8), 4)
    ratios = [1.0] if aspect < 1.8 else [round(1 / aspect, 2), 1.0, round(aspect, 2)]
    small, large = small * work_size, large * work_size
    min_level = 2 if small < 7 and large < 64 else 3 if small < 48 else 4
    max_level = int(np.clip(math.ceil(math.log2(large / _MAX_ANCHOR_STRIDES)), min_level + 1, 7))
    # Stride 4 has four times the locations, which is cheap only if each has few scores.
    has_few_scores = 3 * len(ratios) * len(dataset.classes) <= cfg.MODEL.FPN.OUT_CHANNELS
    if has_few_scores and small < _FINE_LEVEL_OBJECT_SIZE:
        min_level = 2
    levels = range(min_level, max_level + 1)
    min_anchor = max(0.85 * small, 2**min_level)
    anchors = np.geomspace(min_anchor, max(large, 3 * min_anchor), 3 * len(levels)).round(1)
    batch_size = int(np.clip(round(step_pixels / crop_size**2), min_batch_size, 32))
    return {
        "INPUT.WORK_SIZE": work_size,
        "INPUT.SIZE": crop_size,
        **get_pyramid_overrides(levels),
        "MODEL.ANCHOR_GENERATOR.SIZES": anchors.reshape(-1, 3).tolist(),
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [ratios],
        # Both the labeled and the pseudo-labeled batch must divide among the ranks.
        "SOLVER.IMS_PER_BATCH": next(
            n
            for n in count(batch_size)
            if n % world_size == max(1, round(n * cfg.SELFTRAIN.PSEUDO_RATIO)) % world_size == 0
        ),
    }
