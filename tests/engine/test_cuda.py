"""Compares CUDA with the CPU, which other tests compare with independent references."""

import signal
from copy import deepcopy

import pytest
import torch
from detectron2.engine import CallbackHook

import selftrain_det
from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.data.labeled import load_labeled
from selftrain_det.engine import runtime
from selftrain_det.engine.predictor import Predictor
from selftrain_det.engine.stage import build_trainer
from selftrain_det.modeling.build import build_detector
from selftrain_det.modeling.tta import Tta
from selftrain_det.selftraining.recipe import build_offline_recipe
from selftrain_det.utils.errors import Interrupted
from support import build_tiny_config, generate_sample, inject_step_callback, load_model_weights

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available"),
]


@pytest.fixture(autouse=True)
def _disable_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("architecture", ["RetinaNet", "GeneralizedRCNN"])
def test_losses_and_gradients_match_cpu(architecture):
    cpu_detector = build_detector(
        build_tiny_config(MODEL__META_ARCHITECTURE=architecture, MODEL__RPN__NMS_THRESH=1)
    )
    gpu_detector, results = deepcopy(cpu_detector).cuda(), []
    for detector in (gpu_detector, cpu_detector):
        losses = detector([generate_sample(0), generate_sample(1, (96, 96), box_count=0)])
        sum(losses.values()).backward()
        results.append(losses | {key: w.grad for key, w in detector.named_parameters()})
    torch.testing.assert_close(*results, atol=5e-3, rtol=2e-2, check_device=False)


def test_detections_match_cpu(teacher_directory, shapes_directory):
    image = shapes_directory / "val/0000.jpg"
    gpu_detections, cpu_detections = (
        selftrain_det.load(teacher_directory, {"MODEL.DEVICE": device})(image)
        for device in ("cuda", "cpu")
    )
    assert len(cpu_detections.scores) > 0
    assert gpu_detections.scores == pytest.approx(cpu_detections.scores, abs=1e-4)
    assert gpu_detections.boxes == pytest.approx(cpu_detections.boxes, abs=1e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("architecture", ["RetinaNet", "GeneralizedRCNN"])
def test_online_student_resumes_in_mixed_precision(
    training_overrides, tmp_path, monkeypatch, dtype, architecture
):
    monkeypatch.setattr(runtime, "_select_autocast_dtype", lambda _device: dtype)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    training_overrides |= {
        "MODEL.META_ARCHITECTURE": architecture,
        "SOLVER.EMA_DECAY": 0.9,
        "DATASETS.TEST": (),
    }
    training_overrides |= {
        "SELFTRAIN": {"ONLINE": True, "START": "teacher"},
        "DATALOADER.NUM_WORKERS": 2,
    }
    selftrain_det.train(
        "base/paper", training_overrides | {"OUTPUT_DIR": tmp_path / "uninterrupted"}
    )
    inject_step_callback(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGTERM))
    for stage in ("teacher", "student"):
        with pytest.raises(Interrupted, match=f"after step 2.*{stage}"):
            selftrain_det.train("base/paper", training_overrides)
    selftrain_det.train("base/paper", training_overrides)
    weights = [load_model_weights(tmp_path / run) for run in ("run", "uninterrupted")]
    # Some CUDA kernels sum in nondeterministic order.
    torch.testing.assert_close(*weights, atol=1e-2, rtol=1e-2)


def test_compiled_step_matches_the_eager_one(training_overrides, tmp_path):
    overrides = training_overrides | {"DATASETS": {"UNLABELED": (), "TEST": ()}}
    overrides |= {"SOLVER.AMP.ENABLED": False, "INPUT.SCALE_RANGE": (1, 1)}
    for setting in (True, False):
        settings = {"SOLVER.STATIC_SHAPES": setting, "OUTPUT_DIR": tmp_path / str(setting)}
        selftrain_det.train("retinanet_R50", overrides | settings)
    assert "could not be compiled" not in (tmp_path / "True/log.txt").read_text()
    weights = [load_model_weights(tmp_path / name) for name in ("True", "False")]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=1e-2)


def test_step_never_waits_for_the_gpu(shapes_directory):
    cfg = build_tiny_config("base/fit", SOLVER__MAX_ITER=8)
    labeled = load_labeled(shapes_directory / "labeled.json")[0]
    trainer, _ = build_trainer(cfg, labeled, build_offline_recipe(cfg, labeled))

    def set_debug_mode(trainer):
        torch.cuda.set_sync_debug_mode("error" if 2 <= trainer.iter < 6 else "default")

    trainer.register_hooks([CallbackHook(before_step=set_debug_mode)])
    try:
        trainer.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(trainer.storage.history("total_loss").values()) == 8


def test_labeling_with_tta_matches_cpu(voting_model_directory, shapes_directory):
    files, results = sorted(shapes_directory.glob("*/*.jpg")), []
    for device in ("cuda", "cpu"):
        model = SavedModel.read(voting_model_directory)
        model.cfg.MODEL.DEVICE = device
        predictor = Predictor(model, tta=Tta("horizontal", shift=True))
        results.append(dict(predictor.detect_files(enumerate(files), len(files))))
    for index, expected in results[1].items():
        assert results[0][index].scores[:1] == pytest.approx(expected.scores[:1], abs=1e-3)
        assert results[0][index].boxes[:1] == pytest.approx(expected.boxes[:1], abs=0.5)
