"""The pseudo-label job: a teacher over unlabeled images, into a store."""

import logging
import time
from contextlib import closing
from dataclasses import dataclass
from typing import Self

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.images import UnreadableImageError
from selftrain_det.engine.predictor import Predictor
from selftrain_det.engine.signals import capture_stop_signals
from selftrain_det.modeling.tta import NO_TTA, Tta
from selftrain_det.selftraining.store import LabelOrigin, LabelStore
from selftrain_det.structures.dataset import Detections
from selftrain_det.utils import comm
from selftrain_det.utils.errors import Interrupted, format_truncated_list
from selftrain_det.utils.progress import track_progress
from selftrain_det.utils.shard import Shard

logger = logging.getLogger(__name__)
_DEFAULT_MIN_SCORE = 0.05
# With one batch's time, this bounds the work that a kill can lose.
_SECONDS_PER_PART = 5


@dataclass(frozen=True)
class LabelingSettings:
    min_score: float
    tta: Tta = NO_TTA
    mixed_precision: bool = True

    @classmethod
    def for_teacher(cls, threshold: float, tta: Tta = NO_TTA) -> Self:
        """Low scores are kept too, so that another threshold needs no new job."""
        return cls(min(threshold, _DEFAULT_MIN_SCORE), tta)


def label_images(
    teacher: SavedModel,
    files: ImageFiles,
    store: LabelStore,
    settings: LabelingSettings,
    shard: Shard,
) -> None:
    """Label the shard's images that the store lacks. Under torchrun, ranks split the shard."""
    shard = shard.split(comm.get_rank(), comm.get_world_size())
    with store.open_shard(describe_origin(teacher, settings), files, shard) as (indices, skipped):
        if indices:
            _write_labels(Predictor(teacher, **vars(settings)), files, indices, store, skipped)
    errors = sum(comm.all_gather_objects([f"{name} ({why})" for name, why in skipped.items()]), [])
    new_count = sum(comm.all_gather_objects(len(indices))) - len(errors)
    logger.info(f"Detected objects in {new_count} new images of {len(files)}: {store.directory}")
    if errors:
        logger.warning(
            f"Skipped {len(errors)} unreadable images: {format_truncated_list(errors, 20)}"
        )


def describe_origin(teacher: SavedModel, settings: LabelingSettings) -> LabelOrigin:
    cfg = teacher.cfg
    return {
        "teacher": teacher.compute_fingerprint(),
        "teacher_path": str(teacher.path),
        "classes": list(teacher.classes),
        "category_ids": list(teacher.category_ids),
        "threshold": cfg.TEST.OPERATING_THRESHOLD,
        "settings": {
            "min_score": settings.min_score,
            "flips": str(settings.tta),
            "size": [cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST],
            "tile_scale": cfg.INPUT.TILE_SCALE or None,
            "nms": [cfg.MODEL.RETINANET.NMS_THRESH_TEST, cfg.MODEL.ROI_HEADS.NMS_THRESH_TEST],
            "box_voting": cfg.MODEL.RETINANET.BOX_VOTING,
            "intensity_range": list(cfg.INPUT.INTENSITY_RANGE),
            "max_detections": cfg.TEST.DETECTIONS_PER_IMAGE,
            "masks": cfg.MODEL.MASK_ON or None,
        },
    }


def _write_labels(
    predictor: Predictor,
    files: ImageFiles,
    indices: list[int],
    store: LabelStore,
    skipped: dict[str, str],
) -> None:
    pending: dict[int, Detections] = {}
    last_write_time = time.monotonic()
    results = predictor.detect_files(((n, files.get_path(n)) for n in indices), len(indices))
    progress = track_progress("Labeling", len(indices))
    with capture_stop_signals() as stop_event, progress as advance, closing(results):
        for index, result in results:
            if isinstance(result, UnreadableImageError):
                skipped[files.get_name(index)] = result.reason
            else:
                pending[index] = result
            advance()
            if stop_event.is_set():
                break
            if time.monotonic() - last_write_time > _SECONDS_PER_PART:
                store.append(files, pending)
                pending, last_write_time = {}, time.monotonic()
        store.append(files, pending)
    if stop_event.is_set():
        raise Interrupted(f"Stopped; the labels so far are in {store.directory}.")
