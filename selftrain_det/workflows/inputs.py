"""The data that a config names: loading, validation and fingerprints."""

import logging
from collections import Counter
from pathlib import Path

import numpy as np

from selftrain_det.backbones.weights import is_weights_file
from selftrain_det.checkpoint.model_file import SavedModel, find_model_file
from selftrain_det.config import Config, with_overrides
from selftrain_det.data.image_files import ImageFiles
from selftrain_det.data.intensity_sampling import ImageSource, derive_intensity_range
from selftrain_det.data.labeled import ValidationIssue, raise_on_fatal_issues
from selftrain_det.data.published_splits import find_published_split
from selftrain_det.data.splits import split_dataset
from selftrain_det.data.validation import (
    NEAR_DUPLICATE,
    SCORED_ON_TRAINING_IMAGES,
    ValidatedData,
    validate_data,
)
from selftrain_det.engine.run_directory import RunRecord
from selftrain_det.selftraining.store import LabelStore
from selftrain_det.structures.dataset import DetectionDataset, sample_indices
from selftrain_det.utils import comm
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import compute_file_hash, compute_hash
from selftrain_det.workflows import hold_out

logger = logging.getLogger(__name__)
_SEEN_BEFORE = "validation on the earlier run's training images"


def load_labeled_data(
    cfg: Config, record: RunRecord | None, earlier_run: Path | None = None
) -> ValidatedData:
    """`record` is that of the started run in OUTPUT_DIR, which must keep its split.

    No image that `earlier_run` has trained on is held out.
    """
    datasets, is_uniform = cfg.DATASETS, record is not None and record.split_method == "uniform"
    if not datasets.TRAIN:
        raise UserError("DATASETS.TRAIN is empty. Name the labeled data, such as labels.json.")

    def load_data() -> ValidatedData:
        data = validate_data(
            datasets.TRAIN,
            datasets.TEST,
            images=Path(datasets.IMAGES) if datasets.IMAGES else None,
            label_fraction=datasets.LABEL_FRACTION,
            seed=cfg.SEED,
            split=find_published_split(datasets.SPLIT_FILES, datasets.LABEL_FRACTION, cfg.SEED),
            use_own_validation=not is_uniform,
            with_masks=cfg.MODEL.MASK_ON,
        )
        raise_on_fatal_issues(data.problems)
        if datasets.HOLD_OUT and data.validation is None:
            labeled, data.is_held_out = data.labeled, True
            if earlier_run:
                history = hold_out.read_history(earlier_run, labeled)
                held_out = hold_out.hold_out_unseen(labeled, history, datasets.HOLD_OUT, cfg.SEED)
            elif is_uniform:
                held_out = sample_indices(len(labeled), datasets.HOLD_OUT, cfg.SEED + 1)
            else:
                _, held_out = split_dataset(labeled, datasets.HOLD_OUT, cfg.SEED)
            data.labeled = labeled.take(np.setdiff1d(np.arange(len(labeled)), held_out))
            data.validation = labeled.take(held_out)
        elif earlier_run and data.validation is not None:
            _report_seen_images(data, data.validation, earlier_run)
        return data

    return comm.run_main_process_first(load_data)


def _report_seen_images(data: ValidatedData, validation: DetectionDataset, run: Path) -> None:
    trained = set((hold_out.read_history(run, validation) or {}).get("train", ()))
    if count := sum(key in trained for key in hold_out.compute_image_keys(validation)):
        message = f"{run} has trained on {count} of the validation images, which inflates their AP."
        data.problems.append(ValidationIssue(_SEEN_BEFORE, validation.source, message))


def resolve_intensity_range(cfg: Config, record: RunRecord | None, *sources: ImageSource) -> Config:
    """Fill in an empty INPUT.INTENSITY_RANGE from the started run's record, or from the images."""
    if cfg.INPUT.INTENSITY_RANGE:
        return cfg
    key = "INPUT.INTENSITY_RANGE"
    if record:
        return with_overrides(cfg, {key: record.settings[key]})
    if limits := comm.run_on_main_process(lambda: derive_intensity_range(*sources)):
        logger.info(f"Deep images are scaled to 8 bits with {key} {limits}.")
    return with_overrides(cfg, {key: limits})


def resolve_mask_head(cfg: Config, labeled: DetectionDataset) -> Config:
    """Turn MODEL.MASK_ON off if nothing has masks: an untrained head's would pass for results."""
    if not cfg.MODEL.MASK_ON or labeled.masks is not None:
        return cfg
    store, teacher = cfg.SELFTRAIN.LABELS, cfg.SELFTRAIN.TEACHER
    if (
        LabelStore(store).has_masks
        if store
        else teacher and SavedModel.read(teacher).cfg.MODEL.MASK_ON
    ):
        return cfg
    logger.warning(f"{labeled.source} has no masks, so only boxes are trained.")
    return with_overrides(cfg, {"MODEL.MASK_ON": False})


def get_validation_notes(data: ValidatedData) -> list[str]:
    counts, total = Counter(issue.kind for issue in data.problems), len(data.validation or ())
    if data.is_held_out:
        return [f"No validation set was given, so {total} labeled images were held out as one."]
    if counts[SCORED_ON_TRAINING_IMAGES]:
        return ["The validation images are the training images, so AP does not measure new ones."]
    if counts[_SEEN_BEFORE]:
        return [issue.message for issue in data.problems if issue.kind == _SEEN_BEFORE]
    if count := counts[NEAR_DUPLICATE]:
        return [
            f"{count} of {total} validation images are near-duplicates of training images, so AP "
            "on new images will be lower. `selftrain-det check` lists them."
        ]
    return []


def compute_input_fingerprints(cfg: Config, data: ValidatedData) -> dict[str, str]:
    """The `inputs` of the run's record, except for the unlabeled images."""
    model, settings = cfg.MODEL, cfg.SELFTRAIN
    weight_files = [find_model_file(model.WEIGHTS)] if model.WEIGHTS else []
    weight_files += [Path(model.BACKBONE.INIT)] if is_weights_file(model.BACKBONE.INIT) else []
    weight_files += map(find_model_file, cfg.FUSION.MODELS)
    teachers = [_hash_file(find_model_file(settings.TEACHER))] if settings.TEACHER else []
    teachers += [LabelStore(settings.LABELS).manifest["teacher"]] if settings.LABELS else []
    return {
        "labeled": compute_dataset_fingerprint(data.labeled),
        "validation": compute_dataset_fingerprint(data.validation) if data.validation else "",
        "teacher": compute_hash(*teachers),
        "initial_weights": compute_hash(*map(_hash_file, weight_files)),
    }


def compute_dataset_fingerprint(dataset: DetectionDataset) -> str:
    file_sizes = ImageFiles.from_dataset(dataset).file_sizes
    return compute_hash(dataset.compute_fingerprint(), file_sizes.tobytes())


def _hash_file(path: Path) -> str:
    return compute_file_hash(path) if path.is_file() else ""
