import argparse
import os
import pickle

import pytest
import timm
import torch
import torchvision

from selftrain_det import UserError
from selftrain_det.backbones.encoder import TimmEncoder
from selftrain_det.backbones.stages import TimmBackbone
from selftrain_det.backbones.weights import (
    get_normalization,
    resolve_timm_name,
    write_backbone_file,
)
from selftrain_det.layers.batch_norm_folding import fold_batch_norms
from selftrain_det.modeling.build import build_detector
from support import build_tiny_config, generate_sample

ARCHITECTURES = [
    "resnet18",
    "tf_efficientnet_b0",
    "convnext_atto",
    "mobilenetv3_small_050",
    "regnetx_002",
]


@pytest.mark.parametrize("image_size", [16, 32, 64])
@pytest.mark.parametrize("arch", ["resnet18", "regnetx_002"])
def test_encoder_matches_timm_on_1x1_feature_maps(arch, image_size):
    encoder = TimmEncoder(arch).body.double()
    for weight in encoder.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    reference = timm.create_model(arch, num_classes=0).double()
    reference.load_state_dict(encoder.state_dict())
    images, results = torch.randn(4, 3, image_size, image_size).double(), []
    for model in (encoder, reference):
        features = model(images)
        results.append(
            (features, torch.autograd.grad(features.square().sum(), [*model.parameters()]))
        )
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-6)


def randomize_norm_layers(model):
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data.uniform_(0.2, 0.8)
    return model.eval()


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_features_match_timm(tmp_path, arch):
    reference = randomize_norm_layers(timm.create_model(arch))
    torch.save(reference.state_dict(), tmp_path / "a.pth")
    detector = build_detector(
        build_tiny_config(MODEL__BACKBONE__ARCH=arch, MODEL__BACKBONE__INIT=tmp_path / "a.pth")
    )
    sample = generate_sample(0)
    features = detector.eval().backbone.bottom_up(detector.preprocess_images([sample]).tensor)
    normalize = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected_features = reference.forward_intermediates(
        normalize(sample["image"][None] / 255), intermediates_only=True
    )
    for actual, expected in zip(features.values(), expected_features[-3:], strict=True):
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "resnetv2_50", "test_nfnet"])
def test_batch_norm_folding_preserves_outputs(arch):
    backbone, images = randomize_norm_layers(TimmBackbone(arch)), torch.randn(1, 3, 64, 64)
    expected = backbone(images)
    fold_batch_norms(backbone, images)
    torch.testing.assert_close(backbone(images), expected, atol=1e-3, rtol=1e-3)
    if arch in ARCHITECTURES:
        assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in backbone.modules())


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_unused_stages_are_not_built(arch):
    backbone = TimmBackbone(arch, ["stage3", "stage4"])
    backbone(torch.randn(2, 3, 64, 64))["stage4"].sum().backward()
    assert [name for name, weight in backbone.named_parameters() if weight.grad is None] == []


def test_init_resolves_to_timm_pretrained_tag():
    assert resolve_timm_name("tf_efficientnet_b7", "imagenet") == "tf_efficientnet_b7.aa_in1k"
    assert resolve_timm_name("tf_efficientnet_b7", "imagenet++") == "tf_efficientnet_b7.ns_jft_in1k"
    assert resolve_timm_name("resnet50", "imagenet") == "resnet50.a1_in1k"
    assert (
        get_normalization("tf_efficientnet_b0", "tf_efficientnet_b0.ap_in1k") == ([127.5] * 3,) * 2
    )
    with pytest.raises(UserError, match="These have: .*tf_efficientnet_b0"):
        resolve_timm_name("resnet18", "imagenet++")


@pytest.mark.parametrize("prefix", ["", "module.", "module.encoder_q.", "encoder."])
def test_prefixed_checkpoints_load(tmp_path, prefix):
    weights = torchvision.models.resnet18().state_dict()
    saved = {prefix + key: value for key, value in weights.items()} | {"queue": torch.zeros(3)}
    torch.save({"state_dict": saved, "epoch": 3}, tmp_path / "a.pth.tar")
    loaded = TimmBackbone("resnet18", init=str(tmp_path / "a.pth.tar")).body.state_dict()
    assert all(torch.equal(value, weights[key]) for key, value in loaded.items())


@pytest.mark.parametrize(
    ("modify_weights", "message"),
    [
        (
            lambda w: {f"unknown.{k}": v for k, v in w.items()},
            r"(?s)Missing: conv1.*Unexpected: unknown\.",
        ),
        (lambda w: {k: v for k, v in w.items() if "layer3.1" not in k}, "Missing: layer3.1"),
        (lambda w: w | {"conv1.weight": torch.zeros(1)}, "Shape mismatch: conv1.weight"),
        (lambda w: torchvision.models.resnet34().state_dict(), "Unexpected: layer1.2"),
    ],
)
def test_mismatched_weights_are_rejected(tmp_path, modify_weights, message):
    torch.save(modify_weights(torchvision.models.resnet18().state_dict()), tmp_path / "a.pth")
    with pytest.raises(UserError, match=message):
        TimmBackbone("resnet18", init=str(tmp_path / "a.pth"))


def test_backbone_file_records_architecture_and_normalization(tmp_path):
    write_backbone_file(path := tmp_path / "b.safetensors", {}, "resnet34", [1.0] * 3, [2.0] * 3)
    assert get_normalization("resnet34", str(path)) == ([1] * 3, [2] * 3)
    with pytest.raises(UserError, match="ARCH resnet34"):
        TimmBackbone("resnet18", init=str(path))


@pytest.mark.parametrize("name", ["a.pth", "a.pkl"])
def test_loading_weights_executes_no_code(tmp_path, name):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Payload()}, tmp_path / "a.pth")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"model": Payload()}))
    with pytest.raises(UserError, match="unsafe"):
        TimmBackbone("resnet18", init=str(tmp_path / name))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("layout", ["timm", "timm_ema", "dino"])
def test_training_checkpoints_give_their_best_weights(tmp_path, layout):
    best, other = (timm.create_model("test_resnet").state_dict() for _ in range(2))

    def add_prefix(prefix, weights):
        return {prefix + key: value for key, value in weights.items()}

    content = {
        "timm": {"state_dict": add_prefix("module._orig_mod.", best), "optimizer": {"state": {}}},
        "timm_ema": {"state_dict": other, "state_dict_ema": best},
        "dino": {
            "student": add_prefix("module.backbone.", other),
            "teacher": add_prefix("backbone.", best) | {"head.last_layer.weight_g": torch.ones(2)},
        },
    }[layout]
    path = tmp_path / "model_best.pth.tar"
    torch.save(content | {"epoch": 3, "args": argparse.Namespace(lr=0.1)}, path)
    body = TimmBackbone("test_resnet", init=str(path)).body
    assert torch.equal(body.state_dict()["layer4.0.conv1.weight"], best["layer4.0.conv1.weight"])


def test_network_of_a_fixed_size_runs_on_windows():
    backbone, images = TimmBackbone("efficientformerv2_s0").eval(), torch.randn(1, 3, 256, 448)
    with torch.no_grad():
        stage, window = backbone(images)["stage4"], backbone.body(images[..., :224, 224:])[2]
    assert stage.shape[2:] == (16, 28)
    torch.testing.assert_close(stage[..., :14, 14:], window, atol=1e-4, rtol=1e-4)


def test_network_with_irregular_strides_is_rejected():
    with torch.device("meta"), pytest.raises(UserError, match="strides 4 to 32"):
        TimmBackbone("inception_v3")
