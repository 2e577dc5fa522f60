"""The unlabeled images that are most worth labeling next, and draft boxes for them."""

import math
import shutil
from pathlib import Path

import numpy as np

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.metadata import read_dataset_metadata
from selftrain_det.engine.predictor import Predictor
from selftrain_det.selftraining.labeling import LabelingSettings, describe_origin
from selftrain_det.selftraining.store import LabelStore
from selftrain_det.structures.dataset import DetectionDataset, Detections, sample_indices
from selftrain_det.utils.file_io import write_text
from selftrain_det.utils.run_files import SUGGESTIONS_DIRECTORY, SUGGESTIONS_FILE
from selftrain_det.utils.shard import Shard

_MAX_COUNT, _MAX_FRACTION = 20, 0.2
_MAX_CANDIDATE_COUNT, _UNKNOWN_WEIGHT = 10_000, 9
# Without pseudo-labels, a sample is labeled for about this long.
_SAMPLE_SECONDS, _SAMPLE_SIZES = 20, (5, 200)


def suggest_images(
    labels: DetectionDataset, threshold: float, labeled: DetectionDataset, count: int
) -> np.ndarray:
    """Indices of images, each unlike those before it.

    Every third shows classes that few images of `labeled` have. The others are those that the model
    recognizes least: the scores say nothing of a class or a scene that it has not learned.
    """
    candidates = sample_indices(len(labels), _MAX_CANDIDATE_COUNT / len(labels), 0)
    labels = labels.take(candidates)
    # As probabilities that are 1/2 at the threshold.
    scores = labels.confidences.clip(1e-3, 1 - 1e-3)
    odds = scores / (1 - scores) * (1 - threshold) / max(threshold, 1e-3)
    presence = _find_class_maxima(labels, odds / (1 + odds))
    image_counts = _find_class_maxima(labeled, np.ones(len(labeled.boxes))).sum(axis=0)
    features, novelty, selected_indices = (
        _describe_images(labels),
        np.ones(len(labels)),
        list[int](),
    )
    for number in range(min(count, len(labels))):
        gains = presence @ (1 / (1 + image_counts))
        if number % 3:
            gains += _UNKNOWN_WEIGHT * (1 - presence.max(axis=1))
        gains = (gains + 1e-6) * novelty
        gains[selected_indices] = -1
        selected_indices.append(int(gains.argmax()))
        image_counts += presence[selected_indices[-1]]
        distances = np.linalg.norm(features - features[selected_indices[-1]], axis=1)
        novelty = np.minimum(novelty, distances / 2 + 1e-6)
    return candidates[selected_indices]


def _find_class_maxima(dataset: DetectionDataset, values: np.ndarray) -> np.ndarray:
    """N x C maxima of a value for each box."""
    maxima = np.zeros((len(dataset), len(dataset.classes)), np.float32)
    np.maximum.at(maxima, (dataset.image_indices, dataset.labels), values)
    return maxima


def _describe_images(labels: DetectionDataset) -> np.ndarray:
    """For each image, two unit vectors: of its thumbnail, and of the classes in it."""
    thumbnails = read_dataset_metadata(labels).signatures.astype(float)
    classes = np.zeros((len(labels), len(labels.classes)))
    np.add.at(classes, (labels.image_indices, labels.labels), labels.confidences**2)
    parts = thumbnails - thumbnails.mean(axis=1, keepdims=True), np.sqrt(classes)
    return np.hstack([x / (np.linalg.norm(x, axis=1, keepdims=True) + 1e-9) for x in parts])


def write_suggestions(
    directory: Path,
    model: SavedModel,
    latency: float,
    labeled: DetectionDataset,
    unlabeled: ImageFiles,
    pseudo_labels: DetectionDataset | None,
) -> list[Path]:
    """Write the list of images, and a store with `model`'s boxes in them.

    The last teacher's `pseudo_labels` save labeling a sample. `latency` is in seconds.
    """
    settings = LabelingSettings.for_teacher(model.cfg.TEST.OPERATING_THRESHOLD)
    predictor, results = Predictor(model, min_score=settings.min_score), dict[str, Detections]()

    def detect_new_images(files: ImageFiles) -> ImageFiles:
        """Return the readable ones."""
        new = [
            (n, files.get_path(n)) for n in range(len(files)) if files.get_name(n) not in results
        ]
        for index, result in predictor.detect_files(new, len(new)):
            if isinstance(result, Detections):
                results[files.get_name(index)] = result
        return files.take(np.flatnonzero([name in results for name in files.names.to_pylist()]))

    if pseudo_labels is None:
        size = int(np.clip(_SAMPLE_SECONDS / latency, *_SAMPLE_SIZES))
        if not (sample := detect_new_images(unlabeled.sample(size, model.cfg.SEED))):
            return []
        detections = DetectionDataset.from_detections(
            sample.root, sample.names, [results[x] for x in sample.names.to_pylist()], model
        )
        pseudo_labels = detections.remap_classes(labeled)
    labels, threshold = pseudo_labels, model.cfg.TEST.OPERATING_THRESHOLD
    count = min(_MAX_COUNT, math.ceil(_MAX_FRACTION * len(labels)))
    names = labels.names.take(suggest_images(labels, threshold, labeled, count)).to_pylist()
    files = detect_new_images(ImageFiles.stat(labels.root, names))
    store = LabelStore(directory / SUGGESTIONS_DIRECTORY)
    if store.exists:  # An interrupted delivery left it.
        shutil.rmtree(store.directory)
    with store.open_shard(describe_origin(model, settings), files, Shard()):
        store.append(files, {n: results[files.get_name(n)] for n in range(len(files))})
    paths = list(map(files.get_path, range(len(files))))
    write_text(directory / SUGGESTIONS_FILE, "".join(f"{path}\n" for path in paths))
    return paths
