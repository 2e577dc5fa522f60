"""The `predict` command: detections and drawings for new images."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.data.formats.coco import convert_to_coco
from selftrain_det.data.image_files import OUTPUT_MARKER
from selftrain_det.data.pools import scan_images
from selftrain_det.report.drawing import write_drawings
from selftrain_det.selftraining.labeling import LabelingSettings, label_images
from selftrain_det.selftraining.store import LabelStore
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import compute_hash, write_text
from selftrain_det.utils.shard import Shard

logger = logging.getLogger(__name__)


def predict(
    model: SavedModel, sources: Sequence[str | Path], output: Path, threshold: float | None
) -> None:
    """Detections go through a hidden label store, so that the same command resumes."""
    store, path, drawings = (
        LabelStore(output / ".store"),
        output / "predictions.json",
        output / "pictures",
    )

    def get_receipt(content: bytes) -> Path:
        """An empty file that marks `content` as written by this command."""
        return store.directory / f".predictions-{compute_hash(content)}"

    is_edited = path.exists() and not get_receipt(path.read_bytes()).exists()
    if is_edited or (drawings.exists() and not store.exists):
        raise UserError(f"{output} contains other predictions. Choose another output directory.")
    threshold = model.cfg.TEST.OPERATING_THRESHOLD if threshold is None else threshold
    files, settings = (
        scan_images(sources, all_frames=True),
        LabelingSettings(threshold, mixed_precision=False),
    )
    label_images(model, files, store, settings, Shard())
    dataset = store.read()
    dataset = dataset.take(np.flatnonzero(pc.is_in(dataset.names, files.names)))
    if not len(dataset):
        raise UserError("No image could be read. Replace them.")
    text = json.dumps(convert_to_coco(dataset)) + "\n"
    get_receipt(text.encode()).touch()
    write_text(path, text)
    drawings.mkdir(exist_ok=True)
    (drawings / OUTPUT_MARKER).touch()
    write_drawings(dataset, drawings, model.cfg.INPUT.INTENSITY_RANGE)
    logger.info(
        f"Wrote {len(dataset.boxes)} boxes from score {threshold:g} up to {path}, "
        f"and drawings to {drawings}."
    )
