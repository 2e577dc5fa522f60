import signal
from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from torch import nn

import selftrain_det
from selftrain_det import UserError
from selftrain_det.data.classification import UNLABELED, load_classification_dataset
from selftrain_det.data.loader import iterate_batches
from selftrain_det.engine.trainer import Trainer
from selftrain_det.engine.training_module import ModelEma
from selftrain_det.pretraining import METHODS
from selftrain_det.pretraining.supervised import Probe
from selftrain_det.utils.errors import Interrupted
from support import (
    TINY_PRETRAINING_OVERRIDES,
    assert_same_tensors,
    build_pretraining_method,
    format_overrides,
    inject_step_callback,
    load_model_weights,
    start_two_ranks,
)


@pytest.fixture
def pretraining_overrides(classification_directory, tmp_path):
    return TINY_PRETRAINING_OVERRIDES | {
        "DATASETS.TRAIN": classification_directory,
        "OUTPUT_DIR": tmp_path / "run",
    }


def load_network_weights(run_directory):
    return torch.load(run_directory / "network.pth")["model"]


def load_first_batch(method):
    return next(iterate_batches(method.streams(), 0, range(1)))


@pytest.mark.parametrize(
    "name, extra_overrides",
    [*((name, {}) for name in METHODS), ("comatch", {"PRETRAIN.MOMENTUM": 0.9})],
)
def test_every_method_resumes_exactly(
    pretraining_overrides, tmp_path, monkeypatch, name, extra_overrides
):
    pretraining_overrides |= extra_overrides
    selftrain_det.pretrain(
        f"pretrain/{name}", pretraining_overrides | {"OUTPUT_DIR": tmp_path / "uninterrupted"}
    )
    inject_step_callback(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        selftrain_det.pretrain(f"pretrain/{name}", pretraining_overrides)
    selftrain_det.pretrain(f"pretrain/{name}", pretraining_overrides)
    assert_same_tensors(
        load_network_weights(tmp_path / "run"), load_network_weights(tmp_path / "uninterrupted")
    )


DISTRIBUTED_METHODS = "simclr", "byol", "maskcon"
# One pair of processes runs all methods, since starting them takes longer than the runs.
NO_BATCH_NORM_SCRIPT = f"""
import sys, torch
import selftrain_det.pretraining
from selftrain_det.utils import comm
torch.nn.BatchNorm1d = torch.nn.Identity
with comm.join_process_group(torch.device("cpu")):
    for name in {DISTRIBUTED_METHODS}:
        selftrain_det.pretrain("pretrain/" + name, [*sys.argv[1:], "OUTPUT_DIR", name])
"""


def test_two_ranks_match_one(pretraining_overrides, tmp_path, free_port, monkeypatch):
    pretraining_overrides |= {"MODEL.BACKBONE.ARCH": "test_convnext", "SOLVER.AMP.ENABLED": False}
    pretraining_overrides |= {"SOLVER.BASE_LR": 0.005, "PRETRAIN": {"MOMENTUM": 0.5, "QUEUE": 12}}
    monkeypatch.chdir(tmp_path)
    arguments = "-c", NO_BATCH_NORM_SCRIPT, *format_overrides(pretraining_overrides)
    processes = start_two_ranks(arguments, free_port)
    monkeypatch.setattr(nn, "BatchNorm1d", nn.Identity)
    for name in DISTRIBUTED_METHODS:
        selftrain_det.pretrain(
            f"pretrain/{name}", pretraining_overrides | {"OUTPUT_DIR": f"single/{name}"}
        )
    for process in processes:
        assert process.wait() == 0, process.stderr.read()
    actual, expected = (
        {name: load_network_weights(directory / name) for name in DISTRIBUTED_METHODS}
        for directory in (tmp_path, tmp_path / "single")
    )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def test_backbone_file_loads_in_timm_and_initializes_detector(
    pretraining_overrides, classification_directory, training_overrides, tmp_path
):
    pretraining_overrides |= {
        "DATASETS.TEST": classification_directory,
        "PRETRAIN.EVALUATE": ("knn", "recall", "linear", "finetune"),
    }
    results = selftrain_det.pretrain("pretrain/cds", pretraining_overrides)
    assert {"top1", "top5", "ece", "knn", "recall@5", "linear_top1", "finetune_top1"} <= set(
        results
    )
    backbone_path = tmp_path / "run/backbone.safetensors"
    timm.create_model("test_resnet", num_classes=0).load_state_dict(load_file(backbone_path))
    init_overrides = {
        "MODEL.BACKBONE.INIT": backbone_path,
        "SOLVER.BASE_LR": 1e-12,
        "DATASETS.UNLABELED": (),
    }
    selftrain_det.train(
        "base/paper", training_overrides | init_overrides | {"OUTPUT_DIR": tmp_path / "detector"}
    )
    torch.testing.assert_close(
        load_model_weights(tmp_path / "detector")["backbone.bottom_up.body.conv1.0.weight"],
        load_file(backbone_path)["conv1.0.weight"],
    )


@pytest.mark.parametrize(
    "name, loss_name", [("cds", "loss_embeddings"), ("supervised", "loss_distill")]
)
def test_distillation_into_narrower_backbone(pretraining_overrides, tmp_path, name, loss_name):
    selftrain_det.pretrain(
        "pretrain/cds", pretraining_overrides | {"MODEL.BACKBONE.ARCH": "resnet10t"}
    )
    student_overrides = {
        "PRETRAIN.DISTILL.TEACHER": tmp_path / "run",
        "OUTPUT_DIR": tmp_path / "student",
    }
    selftrain_det.pretrain(f"pretrain/{name}", pretraining_overrides | student_overrides)
    assert loss_name in (tmp_path / "student/metrics.json").read_text()


@pytest.mark.parametrize("placement", ["downsampling", "uniform", "shallow", "deep"])
@pytest.mark.parametrize("arch", ["resnet18", "test_efficientnet", "test_convnext"])
def test_auxiliary_head_backpropagates_to_stem_and_preserves_logits(
    classification_directory, arch, placement
):
    pretrain_overrides = {"CDS": {"HEADS": 3, "PLACEMENT": placement}}
    model = build_pretraining_method(
        "cds", classification_directory, pretrain_overrides, {"MODEL.BACKBONE.ARCH": arch}
    ).model.eval()
    images = torch.randn(2, 3, 32, 32)
    features = model.taps(model, images)
    features[0].square().sum().backward()
    assert len(features) == 3
    assert next(model.backbone.parameters()).grad.any()
    assert torch.equal(features[-1], model(images))


@pytest.mark.parametrize("name", ["cds", "comatch"])
def test_label_fraction_removes_labels(classification_directory, name):
    method = build_pretraining_method(
        name, classification_directory, {}, {"DATASETS.LABEL_FRACTION": 0.25}
    )
    assert np.bincount(method.images.select_labeled().labels).tolist() == [2, 2, 2]
    assert {sample["label"] for sample in load_first_batch(method)["unlabeled"]} == {UNLABELED}


def test_byol_target_has_no_gradient_and_collapse_raises(classification_directory):
    method = build_pretraining_method("byol", classification_directory)
    method(load_first_batch(method))["loss_byol"].backward()
    assert all(weight.grad is None for weight in method.target.parameters())
    assert all(weight.grad is not None for weight in method.predictor.parameters())
    nn.init.zeros_(method.model.projector[-1].weight)
    with pytest.raises(UserError, match="collapsed"):
        for step in range(50):
            method(load_first_batch(method))
            method.after_update(step)


def test_ema_decay_1_freezes_and_decay_0_copies():
    model = nn.BatchNorm1d(2)
    ema, before = ModelEma(model), deepcopy(model.state_dict())
    model(torch.randn(4, 2))
    nn.init.normal_(model.weight)
    ema.update(model, 1.0, buffers=False)
    assert_same_tensors(ema.model.state_dict(), before)
    ema.update(model, 0.0)
    torch.testing.assert_close(ema.model.state_dict(), model.state_dict())


def test_linear_probe_freezes_encoder(classification_directory):
    method = build_pretraining_method("supervised", classification_directory)
    before = deepcopy(method.model.backbone.state_dict())
    probe = Probe(method.model, method.cfg, method.images, frozen=True)
    Trainer(probe, probe.streams(), method.cfg).run()
    assert_same_tensors(probe.model.backbone.state_dict(), before)


def test_classification_dataset_from_directories_and_box_crops(
    classification_directory, shapes_directory
):
    images = load_classification_dataset([str(classification_directory)])
    assert images.classes == ("animal/cat", "animal/dog", "plant/fern")
    assert np.bincount(images.merge_fine_classes().labels).tolist() == [16, 8]
    assert not len(load_classification_dataset([str(shapes_directory / "pool")]).select_labeled())
    crops = load_classification_dataset([str(shapes_directory / "labeled.json")])
    assert crops.classes == ("disc", "square", "triangle")
    assert crops.read_pixels(0, 64).shape[1::-1] == tuple(crops.sizes[0])
