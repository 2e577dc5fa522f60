"""The unlabeled images of a run: the sample that it uses, also if files changed meanwhile."""

import logging
from pathlib import Path

from selftrain_det.config import Config
from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.pools import scan_images
from selftrain_det.data.validation import ValidatedData
from selftrain_det.engine.run_directory import RunRecord
from selftrain_det.selftraining.store import MIN_PRESENT_FRACTION, LabelStore
from selftrain_det.utils import comm

logger = logging.getLogger(__name__)


def find_unlabeled_images(cfg: Config) -> ImageFiles:
    store = cfg.SELFTRAIN.LABELS
    return LabelStore(store).list_files() if store else scan_images(cfg.DATASETS.UNLABELED)


def select_unlabeled_images(
    cfg: Config, data: ValidatedData, files: ImageFiles, record: RunRecord | None
) -> tuple[ImageFiles, str]:
    """Validate the run's images into `data`. Return those to label, and their fingerprint.

    A run whose first labels are complete keeps their images, if most are unchanged in `files`.
    """
    settings, limit = cfg.SELFTRAIN, cfg.DATASETS.UNLABELED_LIMIT
    store = LabelStore(settings.LABELS or Path(cfg.OUTPUT_DIR, "labels"))
    fingerprint = ""
    if record and comm.run_on_main_process(
        lambda: store.exists and not store.list_missing_shards()
    ):
        unchanged, stored_count = store.find_unchanged(files), store.manifest["pool_size"]
        if len(unchanged) >= MIN_PRESENT_FRACTION * stored_count:
            fingerprint = record.inputs["unlabeled"]
            # An EMA teacher's store holds only a sample, and a given store is used whole.
            if not (settings.ONLINE or settings.LABELS):
                new_count = 0 if limit else len(files) - len(unchanged)
                if new_count or len(unchanged) < stored_count:
                    logger.warning(
                        f"The pool has changed since it was labeled. This run uses the "
                        f"{len(unchanged)} of its {stored_count} images that are unchanged. "
                        "For new or modified images, choose another output directory."
                    )
                files, limit = unchanged, 0
    limit = 0 if settings.LABELS else limit
    comm.run_main_process_first(lambda: data.add_unlabeled_images(files, limit, cfg.SEED))
    if 0 < limit < len(files) and data.unlabeled:
        files = data.unlabeled
    return files, fingerprint or files.compute_fingerprint()
