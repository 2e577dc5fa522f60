"""The `label` command."""

from collections.abc import Sequence
from pathlib import Path

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.config.values import convert_value
from selftrain_det.data.pools import scan_images
from selftrain_det.engine.runtime import select_device
from selftrain_det.modeling.tta import Tta
from selftrain_det.selftraining.labeling import LabelingSettings, label_images
from selftrain_det.selftraining.store import LabelStore
from selftrain_det.utils import comm
from selftrain_det.utils.shard import Shard


def label(
    teacher: SavedModel,
    sources: Sequence[str | Path],
    output: Path,
    threshold: float | None,
    flips: str,
    shard: Shard,
) -> LabelStore:
    threshold = teacher.cfg.SELFTRAIN.THRESHOLD if threshold is None else threshold
    tta, store = Tta(convert_value("INPUT.RANDOM_FLIP", flips, "none")), LabelStore(output)
    settings = LabelingSettings.for_teacher(threshold, tta)
    with comm.join_process_group(select_device(teacher.cfg.MODEL.DEVICE)):
        label_images(teacher, scan_images(sources), store, settings, shard)
    return store
