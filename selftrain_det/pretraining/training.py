"""Trains a pre-training method in a run directory, and saves its network and backbone."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch

from selftrain_det.backbones.weights import write_backbone_file
from selftrain_det.config import Config
from selftrain_det.data.classification import ClassificationDataset
from selftrain_det.data.loader import iterate_batches
from selftrain_det.engine.hooks import run_training
from selftrain_det.engine.runtime import seed_torch
from selftrain_det.engine.trainer import Trainer
from selftrain_det.pretraining.base import Pretraining
from selftrain_det.pretraining.network import Network
from selftrain_det.pretraining.network_file import NETWORK_FILE, load_network, write_network
from selftrain_det.utils import comm
from selftrain_det.utils.file_io import write_text
from selftrain_det.utils.run_files import CHECKPOINT_FILE, CONFIG_FILE

BACKBONE_FILE = "backbone.safetensors"


def train_network(
    directory: Path,
    cfg: Config,
    method_class: Callable[[Config, ClassificationDataset], Pretraining],
    dataset: ClassificationDataset,
) -> Network:
    """Train, resume, or load the finished network."""

    def save_network() -> None:
        write_text(directory / CONFIG_FILE, cfg.dump())
        model, backbone = cfg.MODEL, getattr(network.backbone, "body", network.backbone)
        metadata = model.BACKBONE.ARCH, model.PIXEL_MEAN, model.PIXEL_STD
        write_backbone_file(directory / BACKBONE_FILE, backbone.state_dict(), *metadata)
        write_network(directory, network, dataset.classes)
        (directory / CHECKPOINT_FILE).unlink(missing_ok=True)

    with seed_torch(cfg.SEED):
        method = method_class(cfg, dataset)
        network = method.result
        if not comm.run_on_main_process((directory / NETWORK_FILE).exists):
            train_method(directory, method, cfg, cfg.PRETRAIN.METHOD)
            comm.run_on_main_process(save_network)
    return load_network(directory, network, dataset.classes)


def train_method(directory: Path, method: Pretraining, cfg: Config, title: str) -> None:
    trainer = Trainer(method, method.streams(), cfg)
    if not comm.run_on_main_process((directory / CHECKPOINT_FILE).exists):
        loader_settings = trainer.runtime.workers, comm.get_rank(), comm.get_world_size()
        batches = iterate_batches(trainer.streams, cfg.SEED + 1, range(2**31), *loader_settings)
        with closing(batches), torch.no_grad(), trainer.runtime.select_kernels():
            method.initialize_state(batches)
    run_training(directory, trainer, title)
