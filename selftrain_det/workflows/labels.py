"""The `labels` commands: show, export and import a label store."""

import logging
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

import numpy as np  # Before pyarrow, so that conda's C++ library loads ahead of the system's.
import pyarrow as pa

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.data.formats import read_labels
from selftrain_det.data.formats.coco import convert_to_coco, parse_coco
from selftrain_det.data.formats.results import match_by_name, parse_detections
from selftrain_det.data.formats.review import REVIEW_FORMATS, write_review_dataset
from selftrain_det.data.image_files import MISSING, ImageFiles
from selftrain_det.data.metadata import read_metadata
from selftrain_det.data.pools import scan_images
from selftrain_det.report.detection import build_example_figures, build_score_chart
from selftrain_det.report.pages import write_page
from selftrain_det.selftraining.labeling import LabelingSettings, label_images
from selftrain_det.selftraining.scores import format_score_distribution
from selftrain_det.selftraining.store import MIN_PRESENT_FRACTION, LabelOrigin, LabelStore
from selftrain_det.selftraining.summary import summarize_round
from selftrain_det.structures.dataset import DetectionDataset, ImageRecord
from selftrain_det.utils.errors import UserError, format_truncated_list
from selftrain_det.utils.file_io import compute_hash, list_visible_entries, write_json
from selftrain_det.utils.parsers import parse_json
from selftrain_det.utils.run_files import DELIVERED_LABELS_DIRECTORY, MODEL_FILE, REPORT_FILE
from selftrain_det.utils.shard import Shard

logger = logging.getLogger(__name__)
_IMAGES_PER_PART = 10_000


def show_labels(directory: Path, threshold: float | None, page: Path | None) -> str:
    """Write a page with example images, and return the summary."""
    store = open_store(directory)
    threshold = store.threshold if threshold is None else threshold
    directory, page = store.directory, page or store.directory / REPORT_FILE
    manifest, stored = store.manifest, store.read(partial=True)
    facts = [
        f"{directory}: {len(stored)} of {manifest['pool_size']} images in {store.root}, "
        f"with {len(stored.boxes)} model-labelled boxes",
        f"Teacher: {manifest['teacher_path']}",
        "Settings: " + ", ".join(f"{key} {value}" for key, value in manifest["settings"].items()),
    ]
    if missing := format_truncated_list(store.list_missing_shards()):
        facts.append(f"Incomplete: shard {missing} is missing or unfinished.")
    if skipped := store.get_skipped():
        facts.append(
            f"Skipped {len(skipped)} unreadable images: {format_truncated_list(skipped, 20)}"
        )
    if not len(stored):
        return "\n".join(facts)
    selected = stored.select_boxes(stored.confidences >= threshold)
    summary = summarize_round("Store", stored, selected, threshold)
    counts = dict(zip(stored.classes, summary.box_counts.tolist(), strict=True))
    write_page(
        page,
        "store.html",
        summary_lines=facts,
        threshold=threshold,
        counts=counts,
        score_chart=build_score_chart({"All classes": summary.histogram}),
        figures=build_example_figures(summary.examples),
    )
    by_class = ", ".join(f"{name} {count}" for name, count in counts.items() if count) or "none"
    lines = [format_score_distribution(stored), f"From {threshold:g}: {by_class}", f"Page: {page}"]
    return "\n".join(facts + lines)


def open_store(directory: Path) -> LabelStore:
    """A store, or for a run, its delivered model's labels. Those are made when first needed."""
    store = LabelStore(directory)
    if store.exists or not (directory / MODEL_FILE).is_file():
        if (directory.parent / MODEL_FILE).is_file() and re.fullmatch(
            r"labels(_\d+)?", directory.name
        ):
            logger.info(f"These are a teacher's labels. For the best, give {directory.parent}.")
        return store
    if not (teacher_store := LabelStore(directory / "labels")).exists:
        raise UserError(
            f"{directory} has labeled no pool. Make a store with `selftrain-det label`."
        )
    model, store = SavedModel.read(directory), LabelStore(directory / DELIVERED_LABELS_DIRECTORY)
    settings = LabelingSettings.for_teacher(model.cfg.TEST.OPERATING_THRESHOLD)
    label_images(model, teacher_store.list_files(), store, settings, Shard())
    return store


def export_labels(
    directory: Path, label_format: str, output: Path, threshold: float | None, images: Path | None
) -> None:
    if label_format not in REVIEW_FORMATS:
        raise UserError(f"The format is {label_format!r}. Choose from {', '.join(REVIEW_FORMATS)}.")
    if output.is_file() or list_visible_entries(output):
        raise UserError(f"{output} already exists, and may hold reviewed labels. Choose another.")
    if (is_file := output.suffix.lower() == ".json") and label_format != "coco":
        raise UserError(f"A {label_format} export has images, so {output} must be a directory.")
    store = open_store(directory)
    threshold = store.threshold if threshold is None else threshold
    labels = replace(store.read(threshold), root=images.absolute() if images else store.root)
    labels = _rebase_to_common_root(labels if is_file else _select_present(labels))
    if threshold < store.min_score:
        logger.info(f"The store has no scores below {store.min_score:g}.")
    if is_file:
        write_json(output, convert_to_coco(labels), indent=None)
    else:
        intensity_range = tuple(store.manifest["settings"].get("intensity_range", ()))
        write_review_dataset(labels, label_format, output, intensity_range)
    logger.info(
        f"Wrote {len(labels.boxes)} boxes from score {threshold:g} up, for {len(labels)} images of "
        f"{labels.root}, to {output}."
    )
    if label_format == "label-studio":
        logger.info(
            "Start Label Studio with LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true and "
            f"LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={shlex.quote(str(output.absolute()))}. Create "
            "a project with label_config.xml, add images/ as its local storage, and import "
            "tasks.json."
        )


def _select_present(labels: DetectionDataset) -> DetectionDataset:
    """Drop deleted images."""
    is_missing = ImageFiles.from_dataset(labels).file_sizes == MISSING
    if is_missing.any():
        names = format_truncated_list(labels.names.filter(is_missing).to_pylist())
        message = f"{is_missing.sum()} of {len(labels)} images are not in {labels.root}: {names}."
        if (~is_missing).mean() < MIN_PRESENT_FRACTION:
            raise UserError(f"{message} If they were moved, give their directory with --images.")
        logger.warning(f"{message} They are not exported.")
    return labels.take(np.flatnonzero(~is_missing))


def _rebase_to_common_root(dataset: DetectionDataset) -> DetectionDataset:
    """Move the root up until no name contains `..`."""
    names = dataset.names.to_pylist()
    if not (depth := int(np.max([name.split("/").count("..") for name in names], initial=0))):
        return dataset
    root = Path(os.path.normpath(dataset.root / ("../" * depth)))
    names = [os.path.relpath(dataset.root / name, root) for name in names]
    return replace(dataset, root=root, names=pa.array(names))


def import_labels(
    path: Path,
    sources: Sequence[str | Path],
    output: Path,
    classes: str | Path | None,
    index: str | Path | None,
) -> None:
    """Store another model's detections. `index` lists the images that a results list's ids name."""
    files, store = scan_images(sources), LabelStore(output)
    document, class_source = parse_json(path), classes or index
    if isinstance(document, list) and not class_source:
        raise UserError(
            f"{path} is a results list, which does not name its classes. Give --classes with "
            "your labeled data, or --index with the COCO file that the model was run on."
        )
    categories = read_labels(class_source) if class_source else parse_coco(document, path)
    metadata = read_metadata(files)
    records = [
        ImageRecord(name, name, *size)
        for name, size in zip(files.names.to_pylist(), metadata.sizes.tolist(), strict=True)
    ]
    images = DetectionDataset.from_records(
        files.root, files.root, records, categories.classes, categories.category_ids
    )
    detections = parse_detections(document, path, read_labels(index) if index else images)
    detections = match_by_name(detections, images) if index else detections
    scores = detections.confidences
    if ((scores < 0) | (scores > 1)).any():
        raise UserError(f"{path} has scores outside 0 to 1. Rescale them to that range.")
    origin: LabelOrigin = {
        "teacher": compute_hash(detections.compute_fingerprint(), scores.tobytes()),
        "teacher_path": str(path.absolute()),
        "classes": list(categories.classes),
        "category_ids": list(categories.category_ids),
        "settings": {"min_score": 0.0, "masks": bool(detections.masks) or None},
    }
    with store.open_shard(origin, files, Shard()) as (indices, skipped):
        skipped.update({files.get_name(i): error for i, error in metadata.errors.items()})
        readable = [i for i in indices if i not in metadata.errors]
        for chunk in batched(readable, _IMAGES_PER_PART):
            store.append(files, {i: detections.get_detections(i) for i in chunk})
    image_count = len(files) - len(skipped)
    logger.info(f"Imported {len(scores)} boxes for {image_count} images into {store.directory}.")
