"""One training stage: a detector is trained in a directory, and leaves a model file there."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from selftrain_det.checkpoint.model_file import SavedModel, load_for_training
from selftrain_det.config import Config, with_overrides
from selftrain_det.data.loader import Stream
from selftrain_det.data.mappers import WholeImageMapper, build_detection_stream
from selftrain_det.engine.capture import build_static_step
from selftrain_det.engine.hooks import EvaluationHook, run_training
from selftrain_det.engine.joint import CLASSIFICATION_STREAM, add_classification
from selftrain_det.engine.memory import estimate_max_batch_size
from selftrain_det.engine.runtime import Runtime, seed_torch
from selftrain_det.engine.supervised import LABELED_STREAM, Supervised
from selftrain_det.engine.trainer import Trainer
from selftrain_det.engine.training_module import TrainingModule
from selftrain_det.modeling import Detector, build_detector
from selftrain_det.structures.dataset import DetectionDataset, sample_indices
from selftrain_det.structures.results import Metrics
from selftrain_det.utils import comm
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import write_text
from selftrain_det.utils.run_files import CHECKPOINT_FILE, MODEL_FILE

logger = logging.getLogger(__name__)
EARLY_STOP_FILE = "stopped.txt"
_MAX_INITIAL_IMAGES = 1000


class EarlyStop(Exception):
    """Ends a stage, whose result is then `detector`."""

    def __init__(self, reason: str, detector: Detector) -> None:
        super().__init__(reason)
        self.detector = detector


@dataclass(frozen=True)
class Recipe:
    """What a stage trains. The default is supervised training."""

    build_module: Callable[[Detector, float], Supervised] = Supervised
    """Takes the detector and SOLVER.EMA_DECAY."""
    extra_streams: Mapping[str, Stream[Any]] = field(default_factory=dict)


SUPERVISED = Recipe()


def _build_initial_detector(cfg: Config, labeled: DetectionDataset) -> Detector:
    """The detector before its first step, on the config's device."""
    detector = build_detector(cfg)
    is_loaded = bool(cfg.MODEL.WEIGHTS) and load_for_training(
        detector, cfg.MODEL.WEIGHTS, labeled.classes
    )
    runtime = Runtime.from_config(cfg, detector.supports_mixed_precision)
    detector = runtime.move_to_device(detector)
    # A detector that takes no step has no other way to learn from these labels.
    if not (is_loaded and any(weight.requires_grad for weight in detector.parameters())):
        indices = sample_indices(len(labeled), _MAX_INITIAL_IMAGES / len(labeled), cfg.SEED)
        with runtime.select_kernels():
            detector.initialize_from(map(WholeImageMapper(labeled, cfg.INPUT), indices.tolist()))
    return detector


def build_trainer(
    cfg: Config,
    labeled: DetectionDataset,
    recipe: Recipe = SUPERVISED,
) -> tuple[Trainer, Detector]:
    """The trainer, and the detector in it that is the stage's result."""
    labeled_stream = build_detection_stream(labeled, cfg, cfg.SOLVER.IMS_PER_BATCH)
    streams: dict[str, Stream[Any]] = {LABELED_STREAM: labeled_stream, **recipe.extra_streams}
    with seed_torch(cfg.SEED):
        detector = _build_initial_detector(cfg, labeled)
        runtime = Runtime.from_config(cfg, detector.supports_mixed_precision)
        if not cfg.SOLVER.MICRO_BATCH:
            limits = comm.all_gather_objects(
                estimate_max_batch_size(detector, runtime, cfg.INPUT.SIZE)
            )
            cfg = with_overrides(cfg, {"SOLVER.MICRO_BATCH": max(1, min(limits) // len(streams))})
        detection = recipe.build_module(detector, cfg.SOLVER.EMA_DECAY)
        if runtime.is_static and detector.supports_static_shapes:
            detector.static_step = build_static_step(
                cfg, labeled, detector.backbone.size_divisibility
            )
        module: TrainingModule[Any, Any] = detection
        if cfg.JOINT.DATA:
            module, streams[CLASSIFICATION_STREAM] = add_classification(detection, cfg)
    return Trainer(module, streams, cfg, runtime), detection.result


def train_stage(
    directory: Path,
    title: str,
    cfg: Config,
    labeled: DetectionDataset,
    recipe: Recipe = SUPERVISED,
    evaluate: Callable[[SavedModel], Metrics] | None = None,
) -> SavedModel:
    """Train, resume, or open the finished model. `evaluate` runs every TEST.EVAL_PERIOD steps."""

    def save_model(detector: Detector, stop_reason: str) -> None:
        if stop_reason:
            write_text(directory / EARLY_STOP_FILE, stop_reason)
        replace(SavedModel.from_detector(detector, cfg, labeled), cfg=cfg).write(directory)
        (directory / CHECKPOINT_FILE).unlink(missing_ok=True)

    if not comm.run_on_main_process((directory / MODEL_FILE).exists):
        trainer, detector = build_trainer(cfg, labeled, recipe)
        if trainer.has_trainable_weights:
            _log_settings(title, cfg, trainer, detector)
        elif recipe is not SUPERVISED:
            raise UserError(
                f"{cfg.MODEL.META_ARCHITECTURE} has no weights that a student could train. Set "
                "MODEL.HUB.FINE_TUNE True, or use it as SELFTRAIN.TEACHER of another architecture."
            )
        hooks, reason = [], ""
        if evaluate and (period := cfg.TEST.EVAL_PERIOD):
            live_model = SavedModel.from_detector(detector, cfg, labeled)
            hooks.append(EvaluationHook(title, period, lambda: evaluate(live_model)))
        try:
            if trainer.has_trainable_weights:
                run_training(directory, trainer, title, hooks)
        except EarlyStop as stop:
            detector = stop.detector
            reason = f"{title} stopped at step {trainer.iter} and kept its last good model: {stop}."
        comm.run_on_main_process(lambda: save_model(detector, reason))
    model = SavedModel.read(directory / MODEL_FILE)
    model.copy_runtime_settings(cfg)
    return model


def _log_settings(title: str, cfg: Config, trainer: Trainer, detector: Detector) -> None:
    solver, count = cfg.SOLVER, trainer.micro_batch_count
    batch_sizes = "+".join(str(stream.batch_size) for stream in trainer.streams.values())
    logger.info(
        f"{title}: {solver.MAX_ITER} steps, batch size {batch_sizes}, "
        + (f"{count} micro-batches, " if count > 1 else "")
        + f"learning rate {solver.BASE_LR:.3g}, {solver.WARMUP_ITERS} warm-up steps, "
        f"on {trainer.runtime}"
    )
    limitations = {
        "mixed precision (it runs in float32)": solver.AMP.ENABLED
        and not detector.supports_mixed_precision,
        "ignore regions (they are background) or soft pseudo-labels (their weight is 1)": (
            not detector.supports_soft_targets
        ),
    }
    for feature in filter(limitations.get, limitations):
        logger.warning(f"{cfg.MODEL.META_ARCHITECTURE} does not support {feature}.")
