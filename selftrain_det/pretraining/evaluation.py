"""Evaluates a pre-trained network's features: kNN, recall, linear probe and fine-tuning."""

from contextlib import closing
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from selftrain_det.config import Config, with_overrides
from selftrain_det.data.classification import ClassificationDataset
from selftrain_det.data.transforms.views import crop_center
from selftrain_det.engine.runtime import Runtime, seed_torch
from selftrain_det.evaluation import classification
from selftrain_det.pretraining.network import Network
from selftrain_det.pretraining.supervised import Probe
from selftrain_det.pretraining.training import train_method
from selftrain_det.structures.batches import collate_views
from selftrain_det.structures.samples import ViewSample
from selftrain_det.utils import comm
from selftrain_det.utils.progress import track_progress

_BATCH_SIZE = 128
_PROBE_LEARNING_RATES = {"linear": 0.01, "finetune": 0.0005}


def evaluate_network(
    directory: Path,
    cfg: Config,
    network: Network,
    train: ClassificationDataset,
    test: ClassificationDataset,
) -> dict[str, float]:
    """The metrics that PRETRAIN.EVALUATE selects, and those of the network's own classifier."""
    selected, labels = cfg.PRETRAIN.EVALUATE, torch.as_tensor(test.labels)
    features, metrics = extract_features(network, test, cfg), dict[str, float]()
    if network.classifier is not None and not cfg.PRETRAIN.COARSE:
        logits = _classify(network, features)
        metrics |= classification.compute_accuracies(logits, labels)
        metrics["ece"] = classification.compute_calibration_error(logits, labels)
    if "recall" in selected:
        metrics |= classification.compute_recalls(features, labels)
    if not len(train):
        return metrics
    if "knn" in selected:
        bank = extract_features(network, train, cfg), torch.as_tensor(train.labels)
        metrics["knn"] = classification.compute_knn_accuracy(*bank, features, labels)
    for name in (name for name in _PROBE_LEARNING_RATES if name in selected):
        probe_cfg = _derive_probe_config(cfg, _PROBE_LEARNING_RATES[name])
        with seed_torch(cfg.SEED):
            probe = Probe(deepcopy(network), probe_cfg, train, frozen=name == "linear")
        train_method(directory / name, probe, probe_cfg, name)
        probe_features = features if probe.frozen else extract_features(probe.model, test, cfg)
        accuracies = classification.compute_accuracies(
            _classify(probe.model, probe_features), labels
        )
        metrics |= {f"{name}_{key}": value for key, value in accuracies.items()}
    return metrics


def _derive_probe_config(cfg: Config, learning_rate: float) -> Config:
    steps = max(1, round(cfg.SOLVER.MAX_ITER * cfg.PRETRAIN.PROBE_LENGTH))
    solver = {
        "OPTIMIZER": "adamw",
        "BASE_LR": learning_rate,
        "IMS_PER_BATCH": max(cfg.SOLVER.IMS_PER_BATCH, 2),
        "MAX_ITER": steps,
        "WARMUP_ITERS": steps // 20,
        "LR_SCHEDULER_NAME": "WarmupCosineLR",
        "WEIGHT_DECAY": 0,
        "EMA_DECAY": 0,
    }
    view = "crop" if cfg.INPUT.SIZE > 64 else "shift"
    return with_overrides(cfg, {"SOLVER": solver, "PRETRAIN.VIEWS": [view]})


@torch.no_grad()
def extract_features(network: Network, dataset: ClassificationDataset, cfg: Config) -> Tensor:
    """N x width features of the center crops. Ranks split the images."""
    runtime = Runtime.from_config(cfg)
    runtime.move_to_device(network).eval()
    indices = torch.arange(len(dataset)).tensor_split(comm.get_world_size())[comm.get_rank()]
    load, features = partial(_load_center_crop, dataset, cfg.INPUT.SIZE), []
    batches = runtime.workers.map_batches(load, collate_views, indices.tolist(), _BATCH_SIZE)
    progress = track_progress("Extracting features", len(indices))
    with closing(batches), progress as advance, runtime.select_kernels():
        for batch in batches:
            features.append(network(network.images(batch, 0)).float().cpu())
            advance(len(batch))
    return torch.cat([x for shard in comm.all_gather_objects(features) for x in shard])


def _load_center_crop(dataset: ClassificationDataset, size: int, index: int) -> ViewSample:
    view = crop_center(dataset.read_pixels(index, 2 * size), size)
    return {"views": [view], "label": int(dataset.labels[index])}


@torch.no_grad()
def _classify(network: Network, features: Tensor) -> Tensor:
    return network.eval().classifier(features.to(network.mean.device)).cpu()
