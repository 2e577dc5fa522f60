"""What the pipeline relies on, for every registered `Detector` and for adapted plain models."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet, build_model
from detectron2.utils.events import EventStorage
from torch import nn

import selftrain_det
from selftrain_det import UserError
from selftrain_det.checkpoint.model_file import SavedModel, load_for_training
from selftrain_det.modeling import Detector, build_detector
from selftrain_det.modeling.adapter import DetectorAdapter
from support import (
    TINY_VIT_OVERRIDES,
    assert_same_detections,
    assert_same_tensors,
    build_tiny_config,
    generate_sample,
    import_documented_plugin,
    read_metrics,
)

import_documented_plugin()


@META_ARCH_REGISTRY.register()
class PlainRetinaNet(RetinaNet):
    pass


NATIVE_NAMES = [name for name, cls in META_ARCH_REGISTRY if issubclass(cls, Detector)]
# These have no trainable timm backbone, and have their own tests.
NATIVE_NAMES = [name for name in NATIVE_NAMES if name not in ("Ensemble", "HubDetector")]
OVERRIDES = {name: {"MODEL.META_ARCHITECTURE": name} for name in [*NATIVE_NAMES, "PlainRetinaNet"]}
for name in ("SparseRetinaNet", "SparseFasterRCNN", "PointDetector"):
    OVERRIDES[f"{name}-vit"] = OVERRIDES[name] | TINY_VIT_OVERRIDES
OVERRIDES["cascade"] = {
    "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
    "MODEL.ROI_HEADS.NAME": "CascadeROIHeads",
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
}


@pytest.fixture(params=OVERRIDES)
def overrides(request):
    with EventStorage():
        yield OVERRIDES[request.param]


def build_config(overrides, class_count=3):
    counts = {f"MODEL.{head}.NUM_CLASSES": class_count for head in ("RETINANET", "ROI_HEADS")}
    return build_tiny_config(**overrides, **counts, TEST__DETECTIONS_PER_IMAGE=30)


@torch.no_grad()
def detect(detector, sample):
    return detector.eval()([sample])[0]["instances"]


def test_registry_has_the_built_in_and_documented_detectors():
    assert {"SparseRetinaNet", "SparseFasterRCNN", "CenterDetector"} <= set(NATIVE_NAMES)


@pytest.mark.parametrize("box_count", [0, 3])
def test_losses_are_finite_and_box_losses_are_declared(overrides, box_count):
    detector = build_detector(build_config(overrides))
    samples = [generate_sample(seed, (96, 128), box_count) for seed in range(4)]
    with torch.autocast("cpu", torch.bfloat16, enabled=detector.supports_mixed_precision):
        losses = detector(detector.build_targets(samples)[::2])
    assert all(x.shape == () and x.isfinite() and x.dtype == torch.float32 for x in losses.values())
    box_losses = [loss for name, loss in losses.items() if name.startswith(detector.box_loss_names)]
    assert 0 < len(box_losses) < len(losses)
    assert (sum(box_losses) > 0) == (box_count > 0)
    sum(losses.values()).backward()
    assert next(detector.backbone.bottom_up.parameters()).grad.abs().sum() > 0


def test_soft_target_support_is_declared(overrides):
    detector = build_detector(build_config(overrides))

    def compute_loss(weight):
        samples = [generate_sample(seed, (96, 128)) for seed in range(2)]
        for sample in samples:
            sample["instances"].gt_weights = torch.full((3,), weight)
        torch.manual_seed(0)
        return sum(deepcopy(detector)(samples).values()).item()

    assert (compute_loss(1.0) != compute_loss(0.25)) == detector.supports_soft_targets


def test_detections_follow_output_size_threshold_and_limit(overrides):
    cfg, sample = build_config(overrides), generate_sample(0, (128, 160))
    detector = build_detector(cfg, score_threshold=0)
    detections = detect(detector, sample)
    assert 20 < len(detections) <= 30
    doubled = detect(detector, sample | {"height": 256, "width": 320})
    torch.testing.assert_close(doubled.pred_boxes.tensor, 2 * detections.pred_boxes.tensor)
    threshold = detections.scores.unique()[-5:-3].mean().item()
    strict_detector = build_detector(cfg, score_threshold=threshold)
    strict_detector.load_state_dict(detector.state_dict())
    expected = detections[detections.scores > threshold]
    assert_same_detections(detect(strict_detector, sample), expected, score_threshold=threshold)


def test_weights_load_into_detectron2s_model_and_as_a_submodule(overrides):
    cfg = build_config(overrides | {"MODEL.DEVICE": "cpu"})
    first, second = (nn.Sequential(build_detector(cfg)) for _ in range(2))
    build_model(cfg).load_state_dict(first[0].state_dict())
    second.load_state_dict(first.state_dict())
    assert_same_tensors(second.state_dict(), first.state_dict())


def test_only_class_layers_are_reinitialized(overrides, tmp_path):
    cfg = build_config(overrides)
    weights = build_detector(cfg).state_dict()
    SavedModel(tmp_path, cfg, weights, ("a", "b", "c"), (1, 2, 3)).write(tmp_path)
    load_for_training(detector := build_detector(build_config(overrides, 5)), tmp_path, "vwxyz")
    changed = [key for key, x in detector.state_dict().items() if not torch.equal(x, weights[key])]
    assert 0 < len(changed) <= 6
    assert all(any(name in key for name in detector.class_layer_names) for key in changed)


def test_export_matches_or_is_rejected(overrides, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    sizes = {"INPUT.MIN_SIZE_TEST": 96, "INPUT.MAX_SIZE_TEST": 96}
    detector = build_detector(cfg := build_config(overrides | sizes))
    SavedModel(tmp_path, cfg, detector.state_dict(), ("a", "b", "c"), (1, 2, 3)).write(tmp_path)
    if not detector.supports_export:
        with pytest.raises(UserError, match="does not support export"):
            selftrain_det.export(tmp_path, tmp_path / "model.onnx")
        return
    selftrain_det.export(tmp_path, tmp_path / "model.onnx")
    image = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    _, scores, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"image": image})
    assert scores == pytest.approx(selftrain_det.load(tmp_path)(image).scores, abs=1e-4)


def test_plain_model_is_told_what_it_lacks(training_overrides, capsys):
    assert isinstance(build_detector(build_config(OVERRIDES["cascade"])), DetectorAdapter)
    selftrain_det.train("base/paper", training_overrides | OVERRIDES["cascade"])
    messages = capsys.readouterr().err
    assert "does not support mixed precision" in messages
    assert "does not support ignore regions" in messages


def test_error_in_a_custom_constructor_is_not_blamed_on_the_config():
    @META_ARCH_REGISTRY.register()
    class BrokenModel(nn.Module):
        def __init__(self, cfg):
            raise KeyError("typo")

    with pytest.raises(KeyError, match="typo"):
        build_detector(build_tiny_config(MODEL__META_ARCHITECTURE="BrokenModel"))


@pytest.mark.parametrize("online", [False, True])
def test_documented_plugin_trains_labels_and_scores(
    shapes_directory, tmp_path, monkeypatch, online
):
    filter_class, box_counts = import_documented_plugin().MaxAspectRatio, []
    apply_filter = filter_class.__call__

    def record_counts(self, labels, statistics):
        selected = apply_filter(self, labels, statistics)
        box_counts.append((len(labels.boxes), len(selected.boxes)))
        return selected

    monkeypatch.setattr(filter_class, "__call__", record_counts)
    paths = {"TRAIN": "labeled.json", "TEST": "val.json", "UNLABELED": "pool"}
    settings = {
        "MODEL": {"META_ARCHITECTURE": "CenterDetector", "BACKBONE.ARCH": "test_resnet"},
        "MODEL.CENTER.SIZE_WEIGHT": 0.5,
        "DATASETS": {key: shapes_directory / name for key, name in paths.items()},
        "INPUT.WORK_SIZE": 64,
        "SOLVER.MAX_ITER": 100,
        "SELFTRAIN": {"FILTERS": "MaxAspectRatio", "ROUNDS": 1, "MAX_ITER": 4, "CONTROL": False},
        "SELFTRAIN.ONLINE": online,
        "OUTPUT_DIR": tmp_path,
    }
    results = selftrain_det.train("demo", settings)
    assert results["models"]["student"]["AP50"] > 10
    assert read_metrics(tmp_path / "student")[0]["pseudo/loss_size"] > 0
    assert len(box_counts) == (6 if online else 1)
    assert any(0 < after < before for before, after in box_counts)
    assert selftrain_det.load(tmp_path).detector.size_weight == 0.5
    evaluation = selftrain_det.evaluate(shapes_directory / "val.json", tmp_path, model=tmp_path)
    assert evaluation["AP"] == pytest.approx(results["AP"])
