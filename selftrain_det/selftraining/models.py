"""The models of a run, each with its validation result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from selftrain_det.checkpoint.ensemble_file import combine_models
from selftrain_det.checkpoint.model_file import SavedModel, find_model_file
from selftrain_det.config import Config
from selftrain_det.config.loading import read_model_config
from selftrain_det.evaluation.coco import CocoEvaluation
from selftrain_det.evaluation.detector import evaluate_model, fuse_datasets
from selftrain_det.structures.dataset import DetectionDataset
from selftrain_det.utils import comm
from selftrain_det.utils.file_io import write_text
from selftrain_det.utils.run_files import CONFIG_FILE, MODEL_FILE


def get_student_weight(base_weight: float, other_weights: Sequence[float]) -> float:
    """In an ensemble with the teacher's members, even if the base model has no weight there."""
    return max(base_weight, max(other_weights) / 4)


@dataclass
class RunModels:
    cfg: Config
    validation: DetectionDataset | None
    models: dict[str, SavedModel] = field(default_factory=dict)
    evaluations: dict[str, CocoEvaluation] = field(default_factory=dict)
    """Empty without validation data."""

    def add(self, name: str, model: SavedModel) -> SavedModel:
        """Evaluate at once, so that later stages are planned on the time that really remains."""
        self.models[name] = model
        if self.validation is not None:
            self._add_evaluation(name, evaluate_model(model, self.validation, f"Evaluating {name}"))
        return model

    def add_ensemble(
        self, name: str, members: Sequence[str], weights: Sequence[float]
    ) -> SavedModel:
        """Write the ensemble of the models named `members`. They are not run again to score it."""
        directory = Path(self.cfg.OUTPUT_DIR, name)
        model = combine_models([self.models[member] for member in members], weights)
        comm.run_on_main_process(lambda: model.write(directory))
        self.models[name] = saved = SavedModel.read(directory / MODEL_FILE)
        saved.copy_runtime_settings(self.cfg)
        if self.validation is not None:
            sources = [self.evaluations[member].detections for member in members]
            detections = fuse_datasets(sources, weights, model.cfg.TEST.DETECTIONS_PER_IMAGE)
            self._add_evaluation(name, CocoEvaluation(self.validation, detections))
        return saved

    def _add_evaluation(self, name: str, evaluation: CocoEvaluation) -> None:
        """Set the model's operating threshold, also on disk unless it belongs to another run."""
        self.evaluations[name], model = evaluation, self.models[name]
        threshold = evaluation.operating_point["threshold"]
        model.cfg.TEST.OPERATING_THRESHOLD = threshold
        if self.was_trained_here(model):
            comm.run_on_main_process(lambda: _store_threshold(model.path.parent, threshold))

    def was_trained_here(self, model: SavedModel) -> bool:
        """Whether this run has trained it."""
        is_inside = model.path.is_relative_to(Path(self.cfg.OUTPUT_DIR).expanduser().absolute())
        teacher = self.cfg.SELFTRAIN.TEACHER
        return is_inside and not (teacher and model.path == find_model_file(teacher))


def _store_threshold(directory: Path, threshold: float) -> None:
    cfg = read_model_config(directory / CONFIG_FILE)
    cfg.TEST.OPERATING_THRESHOLD = threshold
    write_text(directory / CONFIG_FILE, cfg.dump())
