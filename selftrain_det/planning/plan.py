"""Derives the whole config of `fit`, and writes it as a plan."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from selftrain_det.backbones.transformer import ALL_STAGES, is_vision_transformer
from selftrain_det.config import Config, get_default_config, with_overrides
from selftrain_det.config.keys import flatten, set_value
from selftrain_det.config.loading import reset_unused_keys
from selftrain_det.config.scaling import with_max_iter
from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.validation import ValidatedData
from selftrain_det.engine.run_directory import RunRecord, affects_result
from selftrain_det.engine.runtime import select_device
from selftrain_det.modeling.derived_config import complete_config
from selftrain_det.modeling.tta import Tta
from selftrain_det.planning.budget import Budget
from selftrain_det.planning.flips import plan_flips
from selftrain_det.planning.geometry import plan_geometry
from selftrain_det.planning.schedule import SCHEDULE_KEYS, plan_schedule
from selftrain_det.planning.teacher_search import Selection
from selftrain_det.planning.timing import measure_timings
from selftrain_det.selftraining.stage_schedule import Stage
from selftrain_det.utils import comm
from selftrain_det.utils.file_io import compute_hash
from selftrain_det.utils.progress import format_duration
from selftrain_det.utils.run_files import PLAN_FILE

logger = logging.getLogger(__name__)
# A plan always states these, so that they are not scaled when it is read back.
_SCALED_KEYS = "SOLVER.BASE_LR", "SOLVER.MAX_ITER", "SOLVER.WARMUP_ITERS", "SELFTRAIN.MAX_ITER"
# The recipe's learning rate would erase a ViT's pre-training.
_VIT_SETTINGS: dict[str, dict[str, Any]] = {
    "cpu": {"MODEL.BACKBONE.FREEZE_AT": ALL_STAGES},
    "cuda": {"SOLVER.PRETRAINED_LR_FACTOR": 0.1, "SOLVER.LAYER_DECAY": 0.8},
}


@dataclass(frozen=True)
class Plan:
    cfg: Config
    request: str
    """A fingerprint of the budget, the teacher and the overrides."""
    notes: list[str]
    budget: Budget
    stages: list[Stage] | None
    """The stages whose lengths follow the budget. None keeps a started run's schedule."""


def compute_request_fingerprint(
    budget: Budget, teacher: str, user_overrides: dict[str, Any], record: RunRecord | None
) -> str:
    relevant = {key: value for key, value in user_overrides.items() if affects_result(key)}
    prefix = str(budget.requested_seconds) + ("" if teacher == "auto" else teacher)
    request, full_request = (
        compute_hash(prefix, *sorted(map(str, x.items()))) for x in (relevant, user_overrides)
    )
    # A migrated record has the fingerprint of all overrides.
    return full_request if record and record.inputs.get("request") == full_request else request


def plan_run(
    cfg: Config,
    selection: Selection,
    user_overrides: dict[str, Any],
    request: str,
    data: ValidatedData,
    unlabeled: ImageFiles | None,
    budget: Budget,
    record: RunRecord | None,
) -> Plan:
    """Derive the keys that are not in `user_overrides`. `cfg` has those and the `selection`.

    `record` is that of the same request. Its choices are kept: timing again would give another run.
    """
    derived = _derive_settings(cfg, selection, user_overrides, data)
    if record:
        derived = {key: record.settings[key] for key in derived}
    cfg = with_overrides(cfg, derived | user_overrides)
    if "SOLVER.MAX_ITER" in user_overrides:
        return Plan(cfg, request, selection.notes, budget, [])
    if record:
        overrides = {key: record.settings[key] for key in SCHEDULE_KEYS}
        notes, stages = record.notes, None
    else:
        complete = complete_config(cfg, data.labeled)
        probe_seconds = min((budget.requested_seconds or 0) / 400, 10)
        timings = measure_timings(complete, data.labeled, unlabeled or data.labeled, probe_seconds)
        arguments = data, len(unlabeled or ()), comm.all_gather_objects(timings)[0], budget
        schedule = plan_schedule(
            complete, user_overrides, *arguments, selection.trained_steps, selection.view_seconds
        )
        seconds = budget.get_elapsed_seconds() + selection.view_seconds + schedule.seconds
        is_over = budget.requested_seconds and seconds > 1.01 * budget.seconds
        excess = ", since no shorter run is possible" if is_over else ""
        logger.info(f"All stages should take about {format_duration(seconds)}{excess}.")
        overrides, notes = schedule.overrides, selection.notes + schedule.notes
        is_flexible = budget.requested_seconds and "SELFTRAIN.MAX_ITER" not in user_overrides
        stages = schedule.stages if is_flexible else []
        schedule.stages[0].other_seconds += selection.view_seconds
    cfg = with_max_iter(cfg, overrides["SOLVER.MAX_ITER"])
    return Plan(with_overrides(cfg, user_overrides | overrides), request, notes, budget, stages)


def _derive_settings(
    cfg: Config, selection: Selection, user_overrides: dict[str, Any], data: ValidatedData
) -> dict[str, Any]:
    """The settings that follow from the data, unless the teacher search has selected them."""
    derived: dict[str, Any] = {}
    backbone, device_type = cfg.MODEL.BACKBONE, select_device(cfg.MODEL.DEVICE).type
    if "INPUT.SIZE" not in selection.overrides:
        derived |= plan_geometry(data.labeled, cfg, device_type, comm.get_world_size())
        is_pretrained = backbone.NAME.startswith("build_timm") and backbone.INIT != "random"
        if is_pretrained and is_vision_transformer(backbone.ARCH):
            derived |= _VIT_SETTINGS[device_type]
    # With any other initialization, the weights that test the flips may be unavailable.
    if (
        backbone.INIT == "imagenet"
        and "INPUT.RANDOM_FLIP" not in selection.overrides | user_overrides
    ):
        derived["INPUT.RANDOM_FLIP"] = comm.run_on_main_process(lambda: plan_flips(data.labeled))
    return derived


def describe_plan(cfg: Config) -> str:
    model, inputs, solver = cfg.MODEL, cfg.INPUT, cfg.SOLVER
    anchors = model.ANCHOR_GENERATOR.SIZES
    has_anchors = anchors != get_default_config().MODEL.ANCHOR_GENERATOR.SIZES
    lines = [
        f"Plan, written to {Path(cfg.OUTPUT_DIR) / PLAN_FILE}:",
        f"Model: {model.META_ARCHITECTURE} on {model.BACKBONE.ARCH} from {model.BACKBONE.INIT}"
        + (f", with anchors of {anchors[0][0]:g} to {anchors[-1][-1]:g} px" if has_anchors else ""),
        f"Images: working size {inputs.WORK_SIZE} px, crops of {inputs.SIZE} px, "
        f"flips: {inputs.RANDOM_FLIP}"
        + (f", in tiles at scale {inputs.TILE_SCALE:g}" if inputs.TILE_SCALE else ""),
        f"Teacher: {solver.MAX_ITER} steps, batch size {solver.IMS_PER_BATCH}, "
        f"learning rate {solver.BASE_LR:.3g}",
    ]
    if cfg.SELFTRAIN.ROUNDS:
        view_count = len(Tta.from_config(cfg).transforms)
        lines.append(
            f"Student: {cfg.SELFTRAIN.MAX_ITER} steps, on labels from {view_count} view(s)"
        )
    return "\n  ".join(lines)


def format_plan(cfg: Config) -> str:
    """A config with no `_BASE_`, so that it means the same in a release with another recipe."""
    defaults, plan = flatten(get_default_config()), CfgNode()
    for key, value in flatten(reset_unused_keys(cfg)).items():
        if value != defaults[key] or key in _SCALED_KEYS:
            set_value(plan, key, value)
    return plan.dump(default_flow_style=None, sort_keys=False, allow_unicode=True)
