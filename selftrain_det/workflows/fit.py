"""The `fit` command: self-training with a teacher and settings that follow from the data."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from selftrain_det.config import Config, Overrides, read_config, with_overrides
from selftrain_det.config.loading import parse_overrides
from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.validation import ValidatedData
from selftrain_det.engine.run_directory import RunRecord, lock_directory, resolve_seed
from selftrain_det.engine.runtime import get_feature_cache_size, select_device
from selftrain_det.layers.feature_cache import cache_features
from selftrain_det.planning.budget import Budget
from selftrain_det.planning.candidates import FINE_TUNED_RECIPES, TeacherRequest, parse_teacher
from selftrain_det.planning.continuation import EarlierRun
from selftrain_det.planning.flips import plan_flips
from selftrain_det.planning.geometry import plan_tile_scale
from selftrain_det.planning.plan import compute_request_fingerprint, plan_run
from selftrain_det.planning.teacher_search import Selection, TeacherSearch
from selftrain_det.planning.trials import TrialRunner
from selftrain_det.structures.results import TrainingResults
from selftrain_det.utils import comm
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import compute_hash, write_json
from selftrain_det.utils.logger import capture_run_log
from selftrain_det.utils.run_files import CANDIDATES_DIRECTORY, CONFIG_FILE, PLAN_FILE
from selftrain_det.workflows import inputs
from selftrain_det.workflows.train import run_stages
from selftrain_det.workflows.unlabeled import find_unlabeled_images

# The overrides that every candidate takes, whatever its architecture.
_SHARED_KEYS = (
    "SEED",
    "MODEL.DEVICE",
    "DATALOADER.NUM_WORKERS",
    "SOLVER.AMP.ENABLED",
    "SOLVER.AMP.INT8",
    "SOLVER.STATIC_SHAPES",
    "INPUT.RANDOM_FLIP",
)


def fit(
    paths: dict[str, object],
    overrides: Overrides,
    teacher: str,
    init_from: str,
    budget_text: str | float | None,
    start_time: float,
) -> TrainingResults:
    """`paths` holds the config keys of the data and of the output directory."""
    budget, user_overrides = Budget.parse(budget_text, start_time), parse_overrides(overrides)
    device = select_device(read_config(FINE_TUNED_RECIPES["cpu"], user_overrides).MODEL.DEVICE)
    request = parse_teacher(teacher, user_overrides, device.type)
    earlier = _read_earlier_run(init_from, teacher, user_overrides, paths["OUTPUT_DIR"])
    selection = Selection(request.default.recipe, dict(request.default.overrides))
    selection = earlier.select_recipe(device.type) if earlier else selection
    with (
        comm.join_process_group(device),
        capture_run_log() as log,
        cache_features(get_feature_cache_size()),
    ):
        cfg = read_config(selection.recipe, selection.overrides | paths | user_overrides)
        cfg = resolve_seed(cfg)
        user_overrides |= {"SEED": cfg.SEED}
        directory, earlier_run = Path(cfg.OUTPUT_DIR), earlier.directory if earlier else None
        started = RunRecord.read_started(directory)
        data = inputs.load_labeled_data(cfg, started, earlier_run)
        has_pool = cfg.DATASETS.UNLABELED or cfg.SELFTRAIN.LABELS
        unlabeled = find_unlabeled_images(cfg) if has_pool else None
        record = comm.run_on_main_process(lambda: RunRecord.read(directory))
        start = earlier.model.compute_fingerprint() if earlier and init_from else teacher
        fingerprint = compute_request_fingerprint(budget, start, user_overrides, record)
        labeled = inputs.compute_dataset_fingerprint(data.labeled)
        expected = {"request": fingerprint, "labeled": labeled}
        if record and not record.inputs.items() >= expected.items():
            record = None
        candidates, key = (
            directory.absolute() / CANDIDATES_DIRECTORY,
            compute_hash(fingerprint, labeled),
        )
        runner = TrialRunner(candidates, key, data, user_overrides, device.type, budget)
        runner.shared_overrides |= {k: x for k, x in user_overrides.items() if k in _SHARED_KEYS}
        if earlier:
            complete = partial(earlier.complete_selection, selection, runner)
            selection = _select_once(runner, started, complete) or selection
        elif tile_scale := _plan_tiles(cfg, request, user_overrides, data, record):
            selection.overrides["INPUT.TILE_SCALE"] = tile_scale
        elif request.candidates:
            search = partial(_search_teacher, cfg, request, runner, unlabeled)
            selection = _select_once(runner, started, search) or selection
        if unlabeled is None:
            selection.overrides["SELFTRAIN.ROUNDS"] = 0
        cfg = read_config(selection.recipe, paths | user_overrides)
        cfg = with_overrides(cfg, selection.overrides | user_overrides)
        plan = plan_run(
            cfg, selection, user_overrides, fingerprint, data, unlabeled, budget, record
        )
        return run_stages(plan.cfg, data, unlabeled, started, log, plan, earlier_run)


def _read_earlier_run(
    init_from: str, teacher: str, user_overrides: dict[str, Any], output: object
) -> EarlierRun | None:
    """MODEL.WEIGHTS means the same as `init_from`, if it names a run."""
    weights = str(user_overrides.get("MODEL.WEIGHTS", ""))
    if not init_from:
        directory = Path(str(output))
        # A run that has started with a plan of its own keeps it.
        if (directory / PLAN_FILE).exists() and not (directory / CANDIDATES_DIRECTORY).exists():
            return None
        is_run = teacher == "auto" and Path(weights).expanduser().joinpath(CONFIG_FILE).is_file()
        return EarlierRun.read(weights) if weights and is_run else None
    if weights or teacher != "auto":
        raise UserError("--init-from names the models, so give no --teacher and no MODEL.WEIGHTS.")
    if Path(init_from).resolve().is_relative_to(Path(str(output)).resolve()):
        raise UserError(f"--init-from {init_from} is in the output directory. Choose a new one.")
    return EarlierRun.read(init_from)


def _plan_tiles(
    cfg: Config,
    request: TeacherRequest,
    user_overrides: dict[str, Any],
    data: ValidatedData,
    record: RunRecord | None,
) -> float:
    """A value of INPUT.TILE_SCALE. A frozen network is too slow for tiles, so none is searched."""
    if request.required or cfg.SELFTRAIN.ONLINE:
        if cfg.INPUT.TILE_SCALE:
            raise UserError("INPUT.TILE_SCALE needs a fine-tuned teacher. Give no --teacher.")
        return 0
    if cfg.MODEL.MASK_ON:
        return 0
    if record:
        return record.settings["INPUT.TILE_SCALE"]
    is_stated = {"INPUT.TILE_SCALE", "INPUT.WORK_SIZE"} & user_overrides.keys()
    return cfg.INPUT.TILE_SCALE if is_stated else plan_tile_scale(data.labeled)


def _select_once(
    runner: TrialRunner, started: RunRecord | None, select: Callable[[], Selection]
) -> Selection | None:
    """Call `select`, or read its stored result. A started run never selects again."""
    path, budget = runner.directory / "selection.json", runner.budget
    stored = comm.read_json_if_exists(path)
    if stored and (started or stored["request"] == runner.request):
        budget.count_elapsed(stored["seconds"])
        return Selection(**stored["selection"]).relocate(runner.directory)
    if started:
        return None
    with lock_directory(runner.directory.parent):
        selection = select()
        seconds = budget.get_elapsed_seconds()
        stored = {"request": runner.request, "seconds": seconds, "selection": asdict(selection)}
        comm.run_on_main_process(lambda: write_json(path, stored))
    return selection


def _search_teacher(
    cfg: Config, request: TeacherRequest, runner: TrialRunner, unlabeled: ImageFiles | None
) -> Selection:
    shared, labeled = runner.shared_overrides, runner.data.labeled
    cfg = inputs.resolve_intensity_range(cfg, None, labeled, *([unlabeled] if unlabeled else []))
    shared["INPUT.INTENSITY_RANGE"] = cfg.INPUT.INTENSITY_RANGE
    if "INPUT.RANDOM_FLIP" not in shared:
        shared["INPUT.RANDOM_FLIP"] = comm.run_on_main_process(lambda: plan_flips(labeled))
    selection = TeacherSearch(request, runner).run()
    selection.overrides = shared | selection.overrides
    return selection
