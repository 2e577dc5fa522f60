"""Compares estimate_max_batch_size with the bytes that autograd saves for the backward pass."""

import pytest
import torch

import selftrain_det
from selftrain_det.engine.memory import estimate_max_batch_size
from selftrain_det.engine.runtime import Runtime
from selftrain_det.modeling.build import build_detector
from support import generate_sample

MEMORY_BYTES = 8 * 2**30


def measure_saved_bytes(detector, image_size):
    """Return the bytes saved for one image, counting each storage once and no parameter."""
    storages = {}

    def record_storage(tensor):
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage  # The reference prevents reuse of the address.
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        detector.train()([generate_sample(0, (image_size, image_size))])
    for weight in detector.parameters():
        storages.pop(weight.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize(
    "config, arch, image_size",
    [
        ("base/fit", "resnet18", 128),
        ("retinanet_R50", "resnet50", 128),
        ("retinanet_R50", "tf_efficientnet_b0", 128),
        ("faster_rcnn_R50", "resnet50", 192),
        ("faster_rcnn_R50", "resnet18", 96),
    ],
)
def test_estimated_batch_fits_in_memory(monkeypatch, config, arch, image_size):
    overrides = {
        "MODEL": {"DEVICE": "cpu", "BACKBONE": {"ARCH": arch, "INIT": "random"}},
        "SOLVER.AMP.ENABLED": False,
    }
    cfg = selftrain_det.load_config(config, overrides)
    detector = build_detector(cfg)
    monkeypatch.setattr(Runtime, "get_memory_limit", lambda _runtime: MEMORY_BYTES)
    batch_size = estimate_max_batch_size(detector, Runtime.from_config(cfg), image_size)
    # Weights, gradients, two optimizer moments and the EMA.
    state_bytes = 5 * sum(weight.nbytes for weight in detector.parameters())
    used_bytes = state_bytes + batch_size * measure_saved_bytes(detector, image_size)
    # The lower bound catches an estimate that splits batches needlessly.
    assert 0.15 < used_bytes / MEMORY_BYTES < 1
