"""The `study` command: a grid over initialization, augmentation, labels, seed and method."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from selftrain_det.backbones.weights import is_weights_file
from selftrain_det.config import Config, read_config, with_overrides
from selftrain_det.config.loading import read_own_settings, reset_unused_keys
from selftrain_det.config.scaling import with_max_iter
from selftrain_det.data.transforms.detection import SCALE_RANGES
from selftrain_det.engine.runtime import select_device
from selftrain_det.report.study import write_study
from selftrain_det.selftraining.recipe import count_student_steps, get_pseudo_batch_size
from selftrain_det.utils import comm
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import compute_hash, read_json
from selftrain_det.utils.run_files import REPORT_FILE, RESULTS_FILE
from selftrain_det.utils.shard import Shard
from selftrain_det.workflows.train import train

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    cell: int
    """The runs of one cell share a teacher and a label store, so they stay on one machine."""
    axes: dict[str, Any]
    cfg: Config

    @property
    def directory(self) -> Path:
        return Path(self.cfg.OUTPUT_DIR)

    @property
    def is_finished(self) -> bool:
        return (self.directory / RESULTS_FILE).exists()

    @property
    def labels_pool(self) -> bool:
        return bool(self.cfg.DATASETS.UNLABELED) and not self.cfg.SELFTRAIN.LABELS

    def count_training_images(self) -> int:
        cfg, batch = self.cfg, self.cfg.SOLVER.IMS_PER_BATCH
        batch += round(batch * cfg.JOINT.RATIO) if cfg.JOINT.DATA else 0
        if not cfg.DATASETS.UNLABELED:
            return cfg.SOLVER.MAX_ITER * batch
        steps = count_student_steps(cfg) * cfg.SELFTRAIN.ROUNDS
        return steps * (batch + get_pseudo_batch_size(cfg))

    def get_row(self) -> dict[str, Any] | None:
        """The student's metrics, even where its teacher was the better model."""
        models = read_json(self.directory / RESULTS_FILE)["models"] if self.is_finished else {}
        if not (metrics := models.get("student") or models.get("supervised")):
            return None
        return self.axes | {key: metrics[key] for key in ("AP", "AP50", "AP75")}


def study(cfg: Config, shard: Shard, *, dry_run: bool = False) -> list[dict[str, Any]]:
    runs, directory = list(_plan_runs(cfg)), Path(cfg.OUTPUT_DIR)
    local_runs = [run for run in runs if run.cell % shard.count == shard.index]
    if dry_run:
        print(_format_listing(local_runs))
        return []
    failures = []
    with comm.join_process_group(select_device(cfg.MODEL.DEVICE)):
        for number, run in enumerate(local_runs, start=1):
            logger.info(f"Run {number} of {len(local_runs)}: {run.directory}")
            try:
                train(run.cfg)
            except UserError as error:
                # One run that diverges, or whose teacher is too weak, must not end the study.
                if number == 1:
                    raise
                logger.warning(f"This run failed: {error}")
                failures.append(f"{run.directory}: {error}")
            comm.run_on_main_process(lambda: write_study(directory, _collect_rows(runs), len(runs)))
    logger.info(f"Tables and plots: {directory / REPORT_FILE}")
    if failures:
        raise UserError(f"{len(failures)} of {len(local_runs)} runs failed, first {failures[0]}")
    return _collect_rows(runs)


def _collect_rows(runs: list[Run]) -> list[dict[str, Any]]:
    return [row for run in runs if (row := run.get_row())]


def _plan_runs(cfg: Config) -> Iterator[Run]:
    grid = cfg.STUDY
    _require_inputs(cfg)
    cells = product(
        grid.INITS or [cfg.MODEL.BACKBONE.INIT],
        grid.AUGMENTS or [cfg.INPUT.AUGMENT],
        grid.LABEL_FRACTIONS or [cfg.DATASETS.LABEL_FRACTION],
        grid.SEEDS or [cfg.SEED],
    )
    lengths = dict(zip(SCALE_RANGES, grid.LENGTHS, strict=True))
    for cell, (init, level, fraction, seed) in enumerate(cells):
        cell_overrides = {
            "MODEL.BACKBONE.INIT": init,
            "INPUT.AUGMENT": level,
            "DATASETS.LABEL_FRACTION": fraction,
            "SEED": seed,
        }
        steps = max(1, round(cfg.SOLVER.MAX_ITER * lengths[level]))
        base = reset_unused_keys(with_overrides(with_max_iter(cfg, steps), cell_overrides))
        name = f"{_format_init_name(init)}_{level}_{fraction:g}_seed{seed}"
        directory = Path(cfg.OUTPUT_DIR, name)
        axes = {"init": init, "augment": level, "label_fraction": fraction, "seed": seed}
        for method, settings in _get_method_overrides(cfg, directory).items():
            run_cfg = read_config(base, settings | {"OUTPUT_DIR": directory / method})
            yield Run(cell, axes | {"method": method}, run_cfg)


def _get_method_overrides(cfg: Config, cell: Path) -> dict[str, dict[str, Any]]:
    """The overrides of each selected method, and of the teacher that one of them needs."""
    selected = set(cfg.STUDY.METHODS)
    no_unlabeled, no_joint = {"DATASETS.UNLABELED": ()}, {"JOINT.DATA": ()}
    with_teacher: dict[str, Any] = {"SELFTRAIN.TEACHER": cell / "supervised"}
    shares_store = "selftrain" in selected and not (cfg.SELFTRAIN.ONLINE or cfg.STUDY.RECIPES)
    methods = {
        "supervised": no_unlabeled | no_joint,
        "selftrain": with_teacher | no_joint,
        "joint": no_unlabeled,
        "joint+selftrain": with_teacher
        | {"SELFTRAIN.LABELS": cell / "selftrain/labels" if shares_store else ""},
    }
    if any("selftrain" in method for method in selected):
        selected.add("supervised")
    methods = {method: settings for method, settings in methods.items() if method in selected}
    if cfg.STUDY.RECIPES and (common := methods.pop("selftrain", None)):
        for name in cfg.STUDY.RECIPES:
            if (method := Path(name).stem) in methods:
                raise UserError(f"STUDY.RECIPES gives two methods the name {method}. Rename one.")
            methods[method] = read_own_settings(name) | common
    return methods


def _require_inputs(cfg: Config) -> None:
    methods = " ".join(cfg.STUDY.METHODS)
    for is_required, key, value in (
        (True, "STUDY.METHODS", methods),
        (True, "DATASETS.TEST", cfg.DATASETS.TEST),
        ("selftrain" in methods, "DATASETS.UNLABELED", cfg.DATASETS.UNLABELED),
        ("joint" in methods, "JOINT.DATA", cfg.JOINT.DATA),
    ):
        if is_required and not value:
            raise UserError(f"This study needs {key}, which is empty. Set it.")


def _format_init_name(init: str) -> str:
    if is_weights_file(init):
        init = f"{Path(init).parent.name}-{compute_hash(init)[:6]}"
    return re.sub(r"[^\w.+-]", "-", init)


def _format_listing(runs: list[Run]) -> str:
    lines = [
        f"{run.directory}  {run.count_training_images():,} training images"
        + (" and a pass over the pool" if run.labels_pool else "")
        + (" (finished)" if run.is_finished else "")
        for run in runs
    ]
    remaining = [run for run in runs if not run.is_finished]
    cost = sum(run.count_training_images() for run in remaining)
    lines.append(f"{len(remaining)} of {len(runs)} runs to do: {cost:,} training images")
    return "\n".join(lines)
