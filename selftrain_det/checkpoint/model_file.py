"""Trained detectors on disk: ours, and upstream Detectron2's."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from detectron2.data import MetadataCatalog
from torch import Tensor

from selftrain_det.checkpoint.migrations import Document, add_format_version, migrate
from selftrain_det.config import Config
from selftrain_det.config.loading import read_model_config
from selftrain_det.modeling.build import build_detector, get_detector_class, supports_masks
from selftrain_det.modeling.detector import Detector
from selftrain_det.structures.dataset import ClassMetadata, DetectionDataset
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import compute_hash, write_text
from selftrain_det.utils.run_files import BASE_DIRECTORY, CONFIG_FILE, MODEL_FILE
from selftrain_det.utils.tensor_io import read_tensor_file, require_matching_keys, write_tensor_file

logger = logging.getLogger(__name__)
_MASK_HEAD = "mask_head."
# Old Detectron2 releases saved these constants. Keypoints are not used.
_SKIPPED_KEYS = ("pixel_mean", "pixel_std", "cell_anchors", "keypoint_head.")


@dataclass(eq=False)
class SavedModel:
    path: Path
    cfg: Config
    weights: dict[str, Tensor]
    classes: tuple[str, ...]
    category_ids: tuple[int | str, ...]

    @classmethod
    def read(cls, run: str | Path, fallback_config: Config | None = None) -> Self:
        """Open a run directory or a model file. `fallback_config` is used if it has no config."""
        path = find_model_file(run)
        content, weights = _read_weights(path)
        cfg = _read_config_beside(path, fallback_config)
        cfg.MODEL.WEIGHTS, cfg.MODEL.DEVICE = str(path), "auto"
        cfg.MODEL.MASK_ON, cfg.MODEL.KEYPOINT_ON = cfg.MODEL.MASK_ON and supports_masks(cfg), False
        if "classes" not in content:
            return cls(path, cfg, weights, *_get_upstream_classes(cfg))
        return cls(path, cfg, weights, tuple(content["classes"]), tuple(content["category_ids"]))

    @classmethod
    def from_detector(cls, detector: Detector, cfg: Config, dataset: ClassMetadata) -> Self:
        """A view of a detector that is still in training."""
        cfg = cfg.clone()
        cfg.MODEL.WEIGHTS = MODEL_FILE  # Any value keeps `build` from downloading a backbone.
        return cls(Path(), cfg, detector.state_dict(), dataset.classes, dataset.category_ids)

    def build(self, score_threshold: float | None = None) -> Detector:
        """The detector in evaluation mode, on the CPU."""
        with torch.random.fork_rng(devices=[]):
            detector = build_detector(self.cfg, score_threshold)
        weights = self._select_used_weights()
        require_matching_keys(detector, weights, f"{self.path} does not match its config")
        detector.load_state_dict(weights, strict=False)
        return detector.eval()

    def write(self, directory: Path) -> None:
        """The model file is written last: its presence marks `directory` as finished."""
        write_text(directory / CONFIG_FILE, self.cfg.dump())
        content = {
            "model": {key: value.cpu().contiguous() for key, value in self.weights.items()},
            "classes": list(self.classes),
            "category_ids": list(self.category_ids),
        }
        write_tensor_file(directory / MODEL_FILE, add_format_version("model", content))

    def compute_fingerprint(self) -> str:
        arrays = (x.contiguous().float().numpy() for x in self._select_used_weights().values())
        return compute_hash(*self.classes, *(array.tobytes() for array in arrays))

    def _select_used_weights(self) -> dict[str, Tensor]:
        """MODEL.MASK_ON False turns a Mask R-CNN into a Faster R-CNN."""
        has_masks = self.cfg.MODEL.MASK_ON
        return {key: x for key, x in self.weights.items() if has_masks or _MASK_HEAD not in key}

    def copy_runtime_settings(self, cfg: Config) -> None:
        """Use the device, precision and loader of `cfg`."""
        self.cfg.MODEL.DEVICE = cfg.MODEL.DEVICE
        self.cfg.SOLVER.AMP = deepcopy(cfg.SOLVER.AMP)
        self.cfg.SOLVER.STATIC_SHAPES = cfg.SOLVER.STATIC_SHAPES
        self.cfg.DATALOADER.NUM_WORKERS = cfg.DATALOADER.NUM_WORKERS

    def require_classes_of(self, dataset: DetectionDataset) -> None:
        """Raise unless it has the dataset's classes. Unnamed classes take them in id order."""
        if self.classes == tuple(map(str, range(len(dataset.classes)))):
            self.classes, self.category_ids = dataset.classes, dataset.category_ids
        dataset.require_classes_in(self.classes, f"the model {self.path}")


def find_model_file(run: str | Path) -> Path:
    if "://" in str(run):
        raise UserError(
            f"The weights {run} are a URL. Download the config's trained model (model_final_*.pkl) "
            "from Detectron2's model zoo, and set MODEL.WEIGHTS to that file."
        )
    path = Path(run).expanduser().absolute()
    if path.is_dir():
        path = next(iter(sorted(path.glob("model_final*.p[tk][hl]"))), path / MODEL_FILE)
    if not path.is_file():
        raise UserError(
            f"There is no model at {path}. Give the directory of a finished run, or a model file."
        )
    return path


def find_trainable_model(run: str | Path) -> Path:
    """A run's delivered model, unless its plan trains another architecture."""
    path = find_model_file(run)
    if Path(run).expanduser().is_dir() and (path.parent / BASE_DIRECTORY / MODEL_FILE).exists():
        student = path.parent / "student" / MODEL_FILE
        return student if student.exists() else path.parent / BASE_DIRECTORY / MODEL_FILE
    return path


def load_for_training(detector: Detector, run: str, classes: Sequence[str]) -> bool:
    """Load a model's weights. In the class layers, only the classes that it has are loaded.

    Returns whether it has exactly these `classes`.
    """
    path = find_trainable_model(run)
    (content, weights), model_state = _read_weights(path), detector.state_dict()
    if any(key.startswith("members.") for key in weights):
        raise UserError(
            f"MODEL.WEIGHTS {path} is an ensemble, which cannot be trained. Give one of its run's "
            "single models, such as the directory student."
        )
    # A mask head that only one side has is dropped, or keeps its initialization.
    if len({any(_MASK_HEAD in key for key in state) for state in (weights, model_state)}) > 1:
        weights = {key: x for key, x in weights.items() if _MASK_HEAD not in key}
        weights |= {key: x for key, x in model_state.items() if _MASK_HEAD in key}
    shared_keys = weights.keys() & model_state.keys()
    class_keys = [key for key in shared_keys if any(x in key for x in detector.class_layer_names)]
    is_resized = any(weights[key].shape != model_state[key].shape for key in class_keys)
    old_classes = list(content.get("classes") or _find_upstream_class_names(path))
    if reinitialize := is_resized or (old_classes or list(classes)) != list(classes):
        for key in (key for key in class_keys if weights[key] is not model_state[key]):
            weights[key] = _copy_classes(key, weights[key], model_state[key], old_classes, classes)
    require_matching_keys(detector, weights, f"{path} does not match the detector of this config")
    if reinitialize:
        count = len(set(classes) - set(old_classes))
        logger.info(
            f"{path} has other classes than the data: its class layers are reinitialized for "
            f"{count} of {len(classes)} classes."
        )
    detector.load_state_dict(weights, strict=False)
    return not reinitialize


def _copy_classes(
    key: str, old: Tensor, new: Tensor, old_classes: list[str], classes: Sequence[str]
) -> Tensor:
    """`new`, with the rows of the classes that `old` has too."""
    rows = [index for index, name in enumerate(classes) if name in old_classes]
    old_rows, new = [old_classes.index(classes[index]) for index in rows], new.clone()
    if not rows or not old.ndim or old.shape[1:] != new.shape[1:]:
        return new
    if len(old) - len(old_classes) == len(new) - len(classes) == 1:  # The background is last.
        new[[*rows, -1]] = old[[*old_rows, -1]]
    elif len(old) * len(classes) == len(new) * len(old_classes) and not len(new) % len(classes):
        # Each class has four box deltas, while each anchor has a score for each class.
        axis = 0 if "bbox_pred" in key else 1
        old, view = (
            x.unflatten(0, (n, -1) if axis == 0 else (-1, n)).movedim(axis, 0)
            for x, n in ((old, len(old_classes)), (new, len(classes)))
        )
        view[rows] = old[old_rows]
    return new


def _find_config_beside(path: Path) -> Path | None:
    return next(
        filter(Path.is_file, (path.with_suffix(".yaml"), path.with_name(CONFIG_FILE))), None
    )


def _find_upstream_class_names(path: Path) -> tuple[str, ...]:
    """Empty unless a config beside the model names a dataset that Detectron2 knows."""
    config_path = _find_config_beside(path)
    names = _get_upstream_classes(read_model_config(config_path))[0] if config_path else ()
    return () if all(map(str.isdecimal, names)) else names


def _read_config_beside(path: Path, fallback: Config | None) -> Config:
    if config_path := _find_config_beside(path):
        return read_model_config(config_path)
    if fallback is None:
        raise UserError(f"{path} has no {CONFIG_FILE} beside it. Put the model's config there.")
    return fallback.clone()


def _read_weights(path: Path) -> tuple[Document, dict[str, Tensor]]:
    """The file's content, and the detector's state dict in it."""
    content = migrate("model", read_tensor_file(path), path)
    weights = content.get("model", content)
    if "steps_done" in content or not isinstance(weights, dict):
        raise UserError(f"{path} contains no finished detector. Give the run's {MODEL_FILE}.")
    return content, {
        str(key).removeprefix("module."): torch.as_tensor(value)
        for key, value in weights.items()
        if isinstance(value, Tensor | np.ndarray) and not any(x in key for x in _SKIPPED_KEYS)
    }


def _get_upstream_classes(cfg: Config) -> tuple[tuple[str, ...], tuple[int, ...]]:
    indices = tuple(range(get_detector_class(cfg).get_class_count(cfg)))
    for name in cfg.DATASETS.TRAIN:
        metadata = MetadataCatalog.get(name)
        if len(classes := metadata.get("thing_classes", ())) == len(indices):
            return tuple(classes), tuple(metadata.get("thing_dataset_id_to_contiguous_id", indices))
    return tuple(map(str, indices)), indices
