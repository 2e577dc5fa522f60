"""The `pretrain` command: a backbone file, and a report on its features."""

import logging
from dataclasses import replace
from pathlib import Path

from selftrain_det.backbones.weights import apply_backbone_normalization
from selftrain_det.config import Config
from selftrain_det.data.classification import ClassificationDataset, load_classification_dataset
from selftrain_det.engine.run_directory import RunRecord, lock_run_directory, resolve_seed
from selftrain_det.engine.runtime import select_device
from selftrain_det.pretraining import METHODS
from selftrain_det.pretraining.evaluation import evaluate_network
from selftrain_det.pretraining.training import BACKBONE_FILE, train_network
from selftrain_det.report.pretraining import write_pretraining_report
from selftrain_det.utils import comm
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.file_io import read_json
from selftrain_det.utils.logger import capture_run_log
from selftrain_det.utils.run_files import RESULTS_FILE
from selftrain_det.workflows.inputs import resolve_intensity_range

logger = logging.getLogger(__name__)


def pretrain(cfg: Config) -> dict[str, float]:
    if cfg.PRETRAIN.METHOD not in METHODS:
        raise UserError(
            f"PRETRAIN.METHOD is {cfg.PRETRAIN.METHOD!r}. Choose from {', '.join(METHODS)}, "
            "or start from a config in configs/pretrain/."
        )
    if cfg.MODEL.WEIGHTS:
        raise UserError("Pre-training starts from MODEL.BACKBONE.INIT. Move MODEL.WEIGHTS there.")
    directory = Path(cfg.OUTPUT_DIR)
    with comm.join_process_group(select_device(cfg.MODEL.DEVICE)), capture_run_log() as log:
        apply_backbone_normalization(cfg := resolve_seed(cfg))
        train, test = comm.run_main_process_first(lambda: _load_datasets(cfg))
        cfg = resolve_intensity_range(cfg, RunRecord.read_started(directory), train)
        train = replace(train, intensity_range=cfg.INPUT.INTENSITY_RANGE)
        test = test and replace(test, intensity_range=cfg.INPUT.INTENSITY_RANGE)
        labeled = train.select_labeled()
        logger.info(f"{len(train)} images, {len(labeled)} labeled in {len(train.classes)} classes")
        inputs = {
            "images": train.compute_fingerprint(),
            "test_images": test.compute_fingerprint() if test else "",
        }
        with lock_run_directory(directory, RunRecord.from_config(cfg, inputs), log):
            if not comm.run_on_main_process((directory / RESULTS_FILE).exists):
                dataset = train.merge_fine_classes() if cfg.PRETRAIN.COARSE else train
                network = train_network(directory, cfg, METHODS[cfg.PRETRAIN.METHOD], dataset)
                metrics = evaluate_network(directory, cfg, network, labeled, test) if test else {}
                comm.run_on_main_process(lambda: write_pretraining_report(directory, cfg, metrics))
        results = read_json(directory / RESULTS_FILE)
        lines = [f"{name}: {value:.1f}" for name, value in results.items()]
        logger.info("\n".join([*lines, f"Backbone: {directory / BACKBONE_FILE}"]))
    return results


def _load_datasets(cfg: Config) -> tuple[ClassificationDataset, ClassificationDataset | None]:
    datasets = cfg.DATASETS
    if not datasets.TRAIN and not datasets.UNLABELED:
        raise UserError("DATASETS.TRAIN is empty. Name a directory of images or of classes.")
    train = load_classification_dataset(datasets.TRAIN, datasets.UNLABELED)
    train = train.with_label_fraction(datasets.LABEL_FRACTION, cfg.SEED)
    if not datasets.TEST:
        return train, None
    test = load_classification_dataset(datasets.TEST).select_labeled()
    if len(test) < 2:
        raise UserError(f"DATASETS.TEST {datasets.TEST} has no labels. Give class directories.")
    return train, test.rename_classes(test.classes, train.classes) if train.classes else test
