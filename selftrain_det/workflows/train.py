"""The `train` command: what a detection config describes, from data validation to the report."""

import logging
from dataclasses import replace
from pathlib import Path

from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.config import Config
from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.validation import SCORED_ON_TRAINING_IMAGES, ValidatedData
from selftrain_det.engine.run_directory import RunRecord, lock_run_directory, resolve_seed
from selftrain_det.engine.runtime import get_feature_cache_size, select_device
from selftrain_det.engine.stage import train_stage
from selftrain_det.evaluation.detector import build_evaluator
from selftrain_det.layers.feature_cache import cache_features
from selftrain_det.modeling.derived_config import complete_config
from selftrain_det.planning.plan import Plan, describe_plan, format_plan
from selftrain_det.report.text import format_metrics_table
from selftrain_det.selftraining.delivery import deliver_best_model
from selftrain_det.selftraining.models import RunModels
from selftrain_det.selftraining.pipeline import SelfTraining, SelfTrainingResult
from selftrain_det.selftraining.stage_schedule import write_schedule
from selftrain_det.selftraining.verdict import decide_verdict, estimate_student_noise
from selftrain_det.structures.results import EvaluationResults, TrainingResults
from selftrain_det.utils import comm
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import read_json, write_text
from selftrain_det.utils.logger import RunLog, capture_run_log
from selftrain_det.utils.run_files import MODEL_FILE, PLAN_FILE, REPORT_FILE, RESULTS_FILE
from selftrain_det.workflows import hold_out, inputs
from selftrain_det.workflows.evaluate import evaluate, load_ground_truth
from selftrain_det.workflows.unlabeled import find_unlabeled_images, select_unlabeled_images

logger = logging.getLogger(__name__)


def train(cfg: Config) -> TrainingResults:
    """Run the config's unfinished stages."""
    if cfg.PRETRAIN.METHOD:
        raise UserError("This is a pre-training config. Run it with `selftrain-det pretrain`.")
    with comm.join_process_group(select_device(cfg.MODEL.DEVICE)), capture_run_log() as log:
        cfg = resolve_seed(cfg)
        record = RunRecord.read_started(Path(cfg.OUTPUT_DIR))
        has_pool = cfg.SELFTRAIN.ROUNDS and (cfg.SELFTRAIN.LABELS or cfg.DATASETS.UNLABELED)
        data = inputs.load_labeled_data(cfg, record)
        return run_stages(cfg, data, find_unlabeled_images(cfg) if has_pool else None, record, log)


def evaluate_only(cfg: Config) -> EvaluationResults:
    """Evaluate MODEL.WEIGHTS, or else the run's own model, on DATASETS.TEST."""
    datasets = cfg.DATASETS
    if not datasets.TEST:
        raise UserError("DATASETS.TEST is empty, so there is nothing to evaluate on. Set it.")
    images = Path(datasets.IMAGES) if datasets.IMAGES else None
    dataset = load_ground_truth(datasets.TEST, images, with_masks=cfg.MODEL.MASK_ON)
    model = SavedModel.read(cfg.MODEL.WEIGHTS or cfg.OUTPUT_DIR, complete_config(cfg, dataset))
    model.copy_runtime_settings(cfg)
    return evaluate(dataset, {"model": model}, Path(cfg.OUTPUT_DIR))


def run_stages(
    cfg: Config,
    data: ValidatedData,
    candidates: ImageFiles | None,
    previous: RunRecord | None,
    log: RunLog,
    plan: Plan | None = None,
    earlier_run: Path | None = None,
) -> TrainingResults:
    """`candidates` is the unlabeled set before sampling; `previous`, a started run's record."""
    directory, unlabeled, fingerprints = Path(cfg.OUTPUT_DIR), None, {"unlabeled": ""}
    if candidates is not None:
        files, fingerprint = select_unlabeled_images(cfg, data, candidates, previous)
        # Without a student, the images only serve as suggestions, and may change.
        if cfg.SELFTRAIN.ROUNDS:
            unlabeled, fingerprints["unlabeled"] = files, fingerprint
    logger.info("\n".join([data.format_summary(), *inputs.get_validation_notes(data)]))
    cfg = inputs.resolve_mask_head(cfg, data.labeled)
    sources = [source for source in (data.labeled, data.unlabeled) if source is not None]
    cfg = inputs.resolve_intensity_range(cfg, previous, *sources)
    plan_text = format_plan(cfg) if plan else ""
    cfg = complete_config(cfg, *filter(None, (data.labeled, data.validation)))
    record = RunRecord.from_config(cfg, inputs.compute_input_fingerprints(cfg, data) | fingerprints)
    if previous:
        record = replace(record, notes=previous.notes, split_method=previous.split_method)
    if plan:
        record = replace(record, inputs=record.inputs | {"request": plan.request}, notes=plan.notes)
    with lock_run_directory(directory, record, log):
        if plan:
            logger.info("\n".join([describe_plan(cfg), *plan.notes]))
            comm.run_on_main_process(lambda: write_text(directory / PLAN_FILE, plan_text))
        if plan and (stages := plan.stages) is not None:
            remaining_seconds = plan.budget.seconds - plan.budget.get_elapsed_seconds()
            comm.run_on_main_process(lambda: write_schedule(directory, stages, remaining_seconds))
        comm.run_on_main_process(lambda: _record_images(directory, data, earlier_run))
        outputs = [directory / MODEL_FILE, directory / RESULTS_FILE]
        if comm.run_on_main_process(lambda: all(map(Path.exists, outputs))):
            logger.info(f"{directory} is already finished.")
        else:
            _train_and_deliver(directory, cfg, data, unlabeled, record.notes)
    results: TrainingResults = read_json(directory / RESULTS_FILE)
    lines = [format_metrics_table(results["models"])] if "AP" in results else []
    lines += results["notes"]
    if (verdict := results["verdict"]) and candidates is not None:
        if (gain := verdict.get("student_gain")) is not None:
            lines.append(f"The student alone is {gain:+.1f} AP from its control.")
        lines.append(verdict["sentence"])
    if point := results.get("operating_point"):
        lines.append(
            f"From the score {point['threshold']:g}, precision is {point['precision'] or 0:.0f}% "
            f"and recall {point['recall']:.0f}%."
        )
    lines.append(f"Delivered the {results['delivered']} model: {directory / MODEL_FILE}")
    logger.info("\n".join([*lines, f"Report: {directory / REPORT_FILE}"]))
    return results


def _record_images(directory: Path, data: ValidatedData, earlier_run: Path | None) -> None:
    earlier = hold_out.read_history(earlier_run, data.labeled) if earlier_run else None
    hold_out.write_history(directory, data.labeled, data.validation, earlier)
    if data.is_held_out and data.validation:
        hold_out.write_split(directory, data.labeled, data.validation)


def _train_and_deliver(
    directory: Path,
    cfg: Config,
    data: ValidatedData,
    unlabeled: ImageFiles | None,
    notes: list[str],
) -> None:
    with cache_features(get_feature_cache_size()):
        if unlabeled is None and cfg.SELFTRAIN.ROUNDS and not cfg.FUSION.MODELS:
            evaluator, models = build_evaluator(data.validation), RunModels(cfg, data.validation)
            model = train_stage(directory, "Training", cfg, data.labeled, evaluate=evaluator)
            models.add("supervised", model)
            result = SelfTrainingResult(models)
        else:
            result = SelfTraining(cfg, data, unlabeled).run()
    result.notes += notes + inputs.get_validation_notes(data)
    is_independent = all(issue.kind != SCORED_ON_TRAINING_IMAGES for issue in data.problems)
    noise, evaluations = estimate_student_noise(cfg, len(data.labeled)), result.models.evaluations
    verdict = comm.run_on_main_process(lambda: decide_verdict(evaluations, noise, is_independent))
    comm.run_on_main_process(lambda: deliver_best_model(directory, result, verdict, data))
