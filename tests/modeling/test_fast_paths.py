"""Compares the detectors' fast paths with upstream Detectron2."""

import pytest
import torch
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.utils.events import EventStorage

from selftrain_det.modeling.build import build_detector
from selftrain_det.utils.errors import UserError
from support import (
    assert_same_detections,
    build_tiny_config,
    generate_sample,
)

ARCHITECTURES = ["RetinaNet", "GeneralizedRCNN"]


def build_detector_pair(architecture, **overrides):
    cfg = build_tiny_config(
        MODEL__META_ARCHITECTURE=architecture,
        MODEL__RETINANET__NUM_CLASSES=3,
        MODEL__ROI_HEADS__NUM_CLASSES=3,
        **overrides,
    )
    detector, upstream = build_detector(cfg), META_ARCH_REGISTRY.get(architecture)(cfg)
    upstream.load_state_dict(detector.state_dict())
    assert type(detector) is not type(upstream)
    return detector, upstream


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_detections_match_upstream(architecture):
    detector, upstream = build_detector_pair(
        architecture, MODEL__RETINANET__SCORE_THRESH_TEST=0.0102, TEST__DETECTIONS_PER_IMAGE=20
    )
    samples = [generate_sample(0, (128, 150)) | {"height": 256, "width": 300}, generate_sample(1)]
    with torch.no_grad():
        for actual, expected in zip(
            detector.eval()(samples), upstream.eval()(samples), strict=True
        ):
            assert_same_detections(actual["instances"], expected["instances"], 1e-3, 1e-6)
            torch.testing.assert_close(actual["instances"].scores, expected["instances"].scores)


def test_retinanet_losses_match_upstream():
    detector, upstream = build_detector_pair("RetinaNet", MODEL__RETINANET__BOX_LOSS_WEIGHT=1)
    samples = [
        generate_sample(0, (256, 256), box_count=1),
        generate_sample(1, (256, 256), box_count=0),
    ]
    upstream._ema_update = lambda _name, positives, _initial_value: positives + 1
    assert_same_losses(detector, upstream, samples)


def test_faster_rcnn_losses_match_upstream():
    # The sample sizes exceed the candidate counts, so random sampling drops no candidate.
    sample_size = 10_000
    detector, upstream = build_detector_pair(
        "GeneralizedRCNN",
        MODEL__RPN__BATCH_SIZE_PER_IMAGE=sample_size,
        MODEL__RPN__POST_NMS_TOPK_TRAIN=29,
        MODEL__ROI_HEADS__BATCH_SIZE_PER_IMAGE=32,
        MODEL__ROI_HEADS__POSITIVE_FRACTION=1,
    )
    assert_same_losses(detector, upstream, [generate_sample(0), generate_sample(1)])


def test_softmax_focal_loss_scales_cross_entropy():
    losses = []
    for gamma in (0, 1.5):
        torch.manual_seed(0)
        detector, _ = build_detector_pair(
            "GeneralizedRCNN", MODEL__ROI_BOX_HEAD__FOCAL_LOSS_GAMMA=gamma
        )
        for weight in detector.roi_heads.box_predictor.cls_score.parameters():
            weight.data.zero_()
        losses.append(detector([generate_sample(0)])["loss_cls"].item())
    # Each of the three classes and the background has a probability of 1/4.
    assert losses[1] / losses[0] == pytest.approx(0.75**1.5)


def test_focal_loss_is_rejected_for_upstream_heads():
    cfg = build_tiny_config(
        MODEL__META_ARCHITECTURE="GeneralizedRCNN", MODEL__ROI_BOX_HEAD__FOCAL_LOSS_GAMMA=1.5
    )
    cfg.MODEL.RPN.CONV_DIMS = [-1, -1]
    with pytest.raises(UserError, match="FOCAL_LOSS_GAMMA is 1.5"):
        build_detector(cfg)


def assert_same_losses(detector, upstream, samples):
    with EventStorage():
        actual, expected = detector(samples), upstream(samples)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    for losses in (actual, expected):
        sum(losses.values()).backward()
    gradients = [
        {name: w.grad for name, w in model.named_parameters()} for model in (detector, upstream)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("box_count", [0, 3])
def test_every_parameter_gets_a_gradient_in_mixed_precision(architecture, box_count):
    detector, _ = build_detector_pair(architecture)
    with torch.autocast("cpu", torch.bfloat16):
        losses = detector([generate_sample(0, box_count=box_count)])
    assert {loss.dtype for loss in losses.values()} == {torch.float32}
    sum(losses.values()).backward()
    assert all(weight.grad.isfinite().all() for weight in detector.parameters())


@pytest.mark.parametrize("norm", ["GN", "BN"])
def test_heads_support_normalization_layers(norm):
    detector = build_detector(build_tiny_config(MODEL__RETINANET__NORM=norm))
    assert len(detector.head.bbox_subnet) == 6
    assert sum(detector([generate_sample(0), generate_sample(1)]).values()).isfinite()
