"""The `augment` command: a contact sheet of the augmentation levels."""

import logging
from collections.abc import Sequence
from pathlib import Path

from selftrain_det.config import Config, with_overrides
from selftrain_det.data.labeled import load_labeled, raise_on_fatal_issues
from selftrain_det.data.transforms.detection import SCALE_RANGES, DetectionAugmentation
from selftrain_det.report.contact_sheet import write_contact_sheet

logger = logging.getLogger(__name__)


def draw_contact_sheet(
    cfg: Config, spec: str | Path, output: Path, levels: Sequence[str], count: int
) -> None:
    augmentations = {
        level: DetectionAugmentation.from_config(with_overrides(cfg, {"INPUT.AUGMENT": level}))
        for level in levels or SCALE_RANGES
    }
    images = Path(cfg.DATASETS.IMAGES) if cfg.DATASETS.IMAGES else None
    dataset, issues = load_labeled(spec, images, with_masks=cfg.MODEL.MASK_ON)
    raise_on_fatal_issues(issues)
    path = output if output.suffix == ".html" else output / "contact_sheet.html"
    write_contact_sheet(path, dataset, augmentations, max(count, 1), max(cfg.SEED, 0))
    logger.info(f"Contact sheet: {path}")
