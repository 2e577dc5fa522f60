"""Batched detection in image files."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from torch import nn

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.data.images import DecodedImage, UnreadableImageError
from selftrain_det.data.inference_loader import load_files
from selftrain_det.data.mappers import build_inference_sample, convert_pixels, read_for_inference
from selftrain_det.data.memory_images import ImageInput, convert_input
from selftrain_det.data.tiles import TILE_OVERLAP, list_tiles, render_region
from selftrain_det.engine.prediction import Prediction
from selftrain_det.engine.runtime import Runtime, retain_freed_memory
from selftrain_det.layers.cpu_kernels import CpuKernels
from selftrain_det.layers.int8_conv import is_int8_supported
from selftrain_det.modeling.detector import Detector, compute_padded_size
from selftrain_det.modeling.tile_merging import merge_tiles
from selftrain_det.modeling.tta import NO_TTA, Tta
from selftrain_det.structures.batches import get_output_size
from selftrain_det.structures.dataset import DetectionDataset, Detections
from selftrain_det.structures.samples import ImageSample
from selftrain_det.utils import comm
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.global_settings import apply_global_settings
from selftrain_det.utils.progress import track_progress

# A CPU is fastest while the activations stay in its cache; a GPU needs large batches.
_PIXELS_PER_BATCH = {"cpu": 700_000, "cuda": 8_000_000}
# The pixels, in batches, that may wait for other images of their padded size.
_MAX_PENDING_BATCHES = 16


class Predictor:
    """A saved model, prepared for inference."""

    def __init__(
        self,
        model: SavedModel,
        *,
        mixed_precision: bool = False,
        min_score: float | None = None,
        tta: Tta = NO_TTA,
    ) -> None:
        self.cfg, self.classes, self.tta = model.cfg, model.classes, tta
        if self.cfg.MODEL.MASK_ON and self.cfg.INPUT.TILE_SCALE:
            raise UserError("INPUT.TILE_SCALE does not support masks. Set MODEL.MASK_ON False.")
        detector = model.build(min_score)
        mixed_precision &= detector.supports_mixed_precision
        self.runtime = Runtime.from_config(self.cfg, mixed_precision)
        detector.optimize_for_inference()
        self.detector = self.runtime.move_to_device(detector).requires_grad_(False)
        for layer in detector.modules():
            # Autocast would convert these weights again for every batch.
            if isinstance(layer, nn.Conv2d | nn.Linear) and getattr(layer, "norm", None) is None:
                layer.to(self.runtime.dtype)
        precision = self.cfg.SOLVER.AMP
        is_int8 = mixed_precision and precision.ENABLED and precision.INT8 and _suits_int8(detector)
        self._cpu_kernels = CpuKernels(use_int8=True) if is_int8 else None

    @property
    def threshold(self) -> float:
        """The score from which a box counts."""
        return self.cfg.TEST.OPERATING_THRESHOLD

    @overload
    def __call__(self, image: ImageInput) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, image: Sequence[ImageInput]) -> list[Prediction]: ...
    @apply_global_settings()
    def __call__(self, image: Any) -> Prediction | list[Prediction]:
        """Detect in a file, a PIL image, an RGB array or tensor, or in each of a list or batch."""
        if isinstance(image, list | tuple) or getattr(image, "ndim", 0) == 4:
            return list(map(self, image))
        limits = self.cfg.INPUT.INTENSITY_RANGE
        if isinstance(source := convert_input(image, limits), Path):
            result = self._detect_decoded(read_for_inference(source, self.cfg.INPUT))
        else:
            result = self._detect_decoded(source)
        return Prediction(
            **vars(result),
            classes=self.classes,
            threshold=self.threshold,
            source=source if isinstance(source, Path) else source.image,
            intensity_range=limits,
        )

    def _detect_decoded(self, decoded: DecodedImage) -> Detections:
        tile_size, scale = self.cfg.INPUT.MAX_SIZE_TEST, self.cfg.INPUT.TILE_SCALE
        if not scale:
            return self.detect([self.build_sample(decoded)])[0]
        tiles = list_tiles(decoded.size, tile_size, scale)
        results = self.detect_tiles(decoded, tiles)
        if len(tiles) == 1:
            return results[0].resize(decoded.size)
        region = np.array([[0, 0, *decoded.size]])
        (whole,) = self.detect_tiles(decoded, region, tile_size / max(decoded.size))
        overlap = TILE_OVERLAP * tile_size / scale
        return merge_tiles(tiles, results, whole.resize(decoded.size), overlap)

    def detect_tiles(
        self, decoded: DecodedImage, tiles: np.ndarray, scale: float = 0
    ) -> list[Detections]:
        """The detections in each of T x 4 regions, in its pixels at `scale` or the model's."""
        settings, results = self.cfg.INPUT, []
        step = max(1, _PIXELS_PER_BATCH[self.runtime.device.type] // settings.MAX_SIZE_TEST**2)
        for batch in batched(tiles, step):
            images = (render_region(decoded, tile, scale or settings.TILE_SCALE) for tile in batch)
            results += self.detect([{"image": convert_pixels(x, settings)} for x in images])
        return results

    def build_sample(self, decoded: DecodedImage) -> ImageSample:
        return build_inference_sample(decoded, self.cfg.INPUT)

    @torch.no_grad()
    def detect(self, samples: Sequence[ImageSample]) -> list[Detections]:
        with self.runtime.select_kernels(self._cpu_kernels):
            detections = self.detector.predict_with(self.tta.predict, samples)
        return detections.copy_to_host(list(map(get_output_size, samples)))

    def detect_files(
        self, files: Iterable[tuple[int, Path]], count: int
    ) -> Generator[tuple[int, Detections | UnreadableImageError], None, None]:
        """Yield the result for each of `count` pairs of an index and a path, in any order.

        A batch holds images of one padded size, so no result depends on its batch's other images.
        """
        retain_freed_memory()
        if self.cfg.INPUT.TILE_SCALE:
            yield from self._detect_large_files(files)
            return
        max_pixels = _PIXELS_PER_BATCH[self.runtime.device.type]
        divisibility, views = self.detector.backbone.size_divisibility, self.tta.transforms
        pending: dict[tuple[tuple[int, int], ...], dict[int, ImageSample]] = defaultdict(dict)

        def count_pixels(sizes: tuple[tuple[int, int], ...], extra_count: int = 0) -> int:
            return (len(pending[sizes]) + extra_count) * sizes[0][0] * sizes[0][1]

        def run_batch(sizes: tuple[tuple[int, int], ...]) -> Iterable[tuple[int, Detections]]:
            batch = pending.pop(sizes)
            return zip(batch, self.detect(list(batch.values())), strict=True)

        with closing(load_files(files, count, self.cfg.INPUT, self.runtime.workers)) as samples:
            for index, sample in samples:
                if isinstance(sample, UnreadableImageError):
                    yield index, sample
                    continue
                shape = sample["image"].shape[1:]
                sizes = tuple(compute_padded_size(x.get_size(shape), divisibility) for x in views)
                pending[sizes][index] = sample
                if count_pixels(sizes, 1) > max_pixels:
                    yield from run_batch(sizes)
                elif sum(map(count_pixels, pending)) > _MAX_PENDING_BATCHES * max_pixels:
                    yield from run_batch(next(iter(pending)))
        while pending:
            yield from run_batch(next(iter(pending)))

    def _detect_large_files(
        self, files: Iterable[tuple[int, Path]]
    ) -> Iterator[tuple[int, Detections | UnreadableImageError]]:
        """One at a time, since each takes much memory."""
        for index, path in files:
            try:
                yield index, self._detect_decoded(read_for_inference(path, self.cfg.INPUT))
            except UnreadableImageError as error:
                yield index, error


def _suits_int8(detector: Detector) -> bool:
    # Depthwise convolutions give each channel its own range, which one scale would not resolve.
    is_grouped = any(isinstance(x, nn.Conv2d) and x.groups > 1 for x in detector.modules())
    # Cached frozen features are shared with training, so they must be computed alike.
    return is_int8_supported() and not is_grouped and not detector.has_frozen_features


def detect_dataset(model: SavedModel, dataset: DetectionDataset, title: str) -> DetectionDataset:
    """The model's detections in a dataset's images and classes. Ranks split the images."""
    local_indices = range(comm.get_rank(), len(dataset), comm.get_world_size())
    files = ((index, dataset.get_path(index)) for index in local_indices)
    results: dict[int, Detections] = {}
    with track_progress(title, len(local_indices)) as advance:
        for index, result in Predictor(model).detect_files(files, len(local_indices)):
            if isinstance(result, UnreadableImageError):
                raise result
            results[index] = result
            advance()
    results = {index: x for shard in comm.all_gather_objects(results) for index, x in shard.items()}
    ordered = [results[index] for index in range(len(dataset))]
    detections = DetectionDataset.from_detections(dataset.root, dataset.names, ordered, model)
    return replace(detections, image_ids=dataset.image_ids).remap_classes(dataset)
