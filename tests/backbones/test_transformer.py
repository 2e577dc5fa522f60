import numpy as np
import pytest
import timm
import torch

import selftrain_det
from selftrain_det.backbones.transformer import VitEncoder
from selftrain_det.engine.stage import build_trainer
from selftrain_det.layers.feature_cache import cache_features
from selftrain_det.modeling import build_detector
from selftrain_det.modeling.derived_config import complete_config
from selftrain_det.solver.build import build_optimizer
from support import (
    TINY_PRETRAINING_OVERRIDES,
    TINY_VIT_OVERRIDES,
    assert_same_tensors,
    build_tiny_config,
)


def count_encoded_images(encoder):
    counts = []
    encoder.body.patch_embed.register_forward_hook(
        lambda _, inputs, __: counts.append(len(inputs[0]))
    )
    return counts


def test_last_tokens_are_timms(tmp_path):
    reference = timm.create_model("test_vit", num_classes=0).eval()
    torch.save(reference.state_dict(), tmp_path / "vit.pth")
    images = torch.randn(2, 3, 160, 160)
    tokens = VitEncoder("test_vit", str(tmp_path / "vit.pth"), 0).eval()(images)
    expected = reference.forward_features(images)[:, 1:]
    torch.testing.assert_close(tokens[:, expected.shape[2] :].flatten(2).mT, expected)


@pytest.mark.parametrize(
    "arch",
    ["vit_small_patch14_reg4_dinov2", "deit_tiny_distilled_patch16_224", "eva02_tiny_patch14_224"],
)
def test_any_patch_size_gives_a_stride_of_16(arch):
    encoder = VitEncoder(arch, "random", 5)
    assert encoder(torch.randn(1, 3, 48, 80)).shape == (1, encoder.channels, 3, 5)


def test_padding_does_not_change_an_images_tokens():
    encoder, images = VitEncoder("test_vit", "random", 5), torch.randn(2, 3, 64, 96)
    batched = encoder(images, [(48, 96), (64, 32)])
    torch.testing.assert_close(batched[1:, :, :, :2], encoder(images[1:, :, :, :32]))


@pytest.mark.parametrize("freeze_at, frozen_blocks", [(0, 0), (1, 0), (3, 3), (5, 6)])
def test_frozen_stages_are_quarters_of_the_blocks(freeze_at, frozen_blocks):
    body = VitEncoder("test_vit", "random", freeze_at).body
    is_frozen = [not block.attn.qkv.weight.requires_grad for block in body.blocks]
    assert is_frozen == [index < frozen_blocks for index in range(6)]
    assert body.pos_embed.requires_grad == (freeze_at == 0)


def test_layer_decay_scales_only_the_vit():
    rates = {"SOLVER.LAYER_DECAY": 0.5, "SOLVER.PRETRAINED_LR_FACTOR": 0.1}
    detector = build_detector(cfg := build_tiny_config(**TINY_VIT_OVERRIDES, **rates))
    groups = build_optimizer(detector, cfg.SOLVER).param_groups
    multipliers = {x: group["lr_multiplier"] for group in groups for x in group["params"]}
    assert len(multipliers) == sum(weight.requires_grad for weight in detector.parameters())
    body = detector.backbone.bottom_up.encoder.body
    weights = [body.pos_embed, body.blocks[4].attn.qkv.weight, body.norm.weight]
    assert [multipliers[x] for x in weights] == pytest.approx([0.1 / 64, 0.05, 0.1])
    assert multipliers[detector.head.cls_score.weight] == 1


def test_cache_distinguishes_weights_and_images():
    first, second = (VitEncoder("test_vit", "random", 5) for _ in range(2))
    images, counts = torch.randn(2, 3, 32, 32), count_encoded_images(second)
    with cache_features(2**20):
        expected = first(images)
        assert not torch.equal(second(images), expected)
        second.load_state_dict(first.state_dict())
        assert torch.equal(second(images.flip(0)), expected.flip(0))
    assert counts == [1, 1]


@pytest.mark.parametrize("architecture", ["RetinaNet", "GeneralizedRCNN", "PointDetector"])
def test_cached_views_are_encoded_once_and_change_no_result(shapes_directory, architecture):
    labeled = selftrain_det.check(shapes_directory / "labeled.json").labeled.take(np.arange(2))
    overrides = {"MODEL.META_ARCHITECTURE": architecture, "MODEL.BACKBONE.FREEZE_AT": 5}
    overrides |= {"INPUT.VIEWS_PER_IMAGE": 1, "INPUT.SCALE_RANGE": (1, 1.2), "SOLVER.MAX_ITER": 5}
    cfg = complete_config(build_tiny_config(**TINY_VIT_OVERRIDES, **overrides), labeled)

    def train(cache_bytes):
        trainer, detector = build_trainer(cfg, labeled)
        counts = count_encoded_images(detector.backbone.bottom_up.encoder)
        with cache_features(cache_bytes):
            trainer.run()
        return detector.state_dict(), sum(counts)

    (cached, cached_count), (uncached, uncached_count) = train(2**24), train(0)
    assert (cached_count, uncached_count) == (2, 10)
    assert_same_tensors(cached, uncached)


def test_pretrained_vit_starts_a_detector(classification_directory, training_overrides, tmp_path):
    paths = {"DATASETS.TRAIN": classification_directory, "OUTPUT_DIR": tmp_path / "pretrained"}
    overrides = {k: v for k, v in TINY_PRETRAINING_OVERRIDES.items() if "PRETRAIN" not in k}
    selftrain_det.pretrain("pretrain/simclr", overrides | TINY_VIT_OVERRIDES | paths)
    path = tmp_path / "pretrained/backbone.safetensors"
    start = {"MODEL.BACKBONE": {"ARCH": "test_vit", "INIT": path, "FREEZE_AT": 5}}
    selftrain_det.train("base/paper", training_overrides | start)
    body = selftrain_det.load(tmp_path / "run").detector.backbone.bottom_up.encoder.body
    assert_same_tensors(body.state_dict(), VitEncoder("test_vit", str(path), 0).body.state_dict())
