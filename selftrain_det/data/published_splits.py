"""The published files that say which images of a fold keep their labels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from selftrain_det.data import paths
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils.errors import UserError, format_truncated_list
from selftrain_det.utils.parsers import parse_json

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PublishedSplit:
    path: Path
    percent: float
    fold: int

    def select_images(self, dataset: DetectionDataset) -> np.ndarray:
        """The sorted indices of the fold's labeled images."""
        document = parse_json(self.path)
        try:
            if "images" in document:
                return self._match_ids(dataset, [image["id"] for image in document["images"]])
            return self._match_positions(dataset, document[str(self.percent)][str(self.fold)])
        except (KeyError, IndexError, TypeError):
            raise UserError(
                f"{self.path} has no fold {self.fold} of {self.percent:g}% of {dataset.source}. "
                "SEED selects the fold, and DATASETS.LABEL_FRACTION the percentage."
            ) from None

    def _match_ids(self, dataset: DetectionDataset, image_ids: list[object]) -> np.ndarray:
        """STAC's, Soft Teacher's and MMDetection's files are COCO files of the labeled images."""
        indices = {image_id: index for index, image_id in enumerate(dataset.image_ids.tolist())}
        if missing := [str(image_id) for image_id in image_ids if image_id not in indices]:
            raise UserError(
                f"{self.path} lists image ids that {dataset.source} lacks: "
                f"{format_truncated_list(missing)}. It is a split of another dataset."
            )
        return np.unique([indices[image_id] for image_id in image_ids]).astype(np.int64)

    def _match_positions(self, dataset: DetectionDataset, positions: list[int]) -> np.ndarray:
        """Unbiased Teacher's file counts the images that have an object, in the order of ids."""
        candidates = np.unique(dataset.image_indices[~dataset.ignored])
        if len(positions) != (expected := int(self.percent / 100 * len(candidates))):
            raise UserError(
                f"{self.path} lists {len(positions)} images, but {self.percent:g}% of "
                f"{dataset.source} are {expected}. It is a split of another dataset."
            )
        return np.sort(candidates[np.argsort(dataset.image_ids[candidates])][positions])


def find_published_split(
    patterns: Sequence[str], fraction: float, fold: int
) -> PublishedSplit | None:
    """The first of DATASETS.SPLIT_FILES that exists."""
    if not patterns or fraction == 1:
        return None
    percent = round(100.0 * fraction, 6)
    for pattern in patterns:
        name = pattern.replace("{fold}", str(fold)).replace("{percent}", f"{percent:g}")
        if path := paths.find_path(name):
            logger.info(f"The labeled images are fold {fold} of {path}.")
            return PublishedSplit(path, percent, fold)
    logger.info(f"None of DATASETS.SPLIT_FILES exists, so SEED {fold} draws the labeled images.")
    return None
