"""Checks the GPU's training step on a CPU."""

from copy import deepcopy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import selftrain_det
from selftrain_det.data.labeled import load_labeled
from selftrain_det.engine import capture
from selftrain_det.engine.stage import build_trainer
from selftrain_det.layers.box_overlap import MAX_PAIRS_PER_CHUNK
from selftrain_det.modeling import build_detector
from selftrain_det.modeling.static_step import StaticStep
from selftrain_det.selftraining.recipe import build_offline_recipe
from selftrain_det.structures.batches import collate_samples
from selftrain_det.utils.errors import UserError
from support import (
    TINY_MASK_OVERRIDES,
    TINY_VIT_OVERRIDES,
    build_tiny_config,
    generate_sample,
    load_model_weights,
)

MODELS = {
    "retinanet": ("base/paper", {}),
    "fit": ("base/fit", {}),
    "point": ("base/fit_frozen", TINY_VIT_OVERRIDES),
    "mask_rcnn": ("mask_rcnn_R50", TINY_MASK_OVERRIDES),
}


def build_model(name, backend=None):
    torch.manual_seed(0)
    detector = build_detector(build_tiny_config(MODELS[name][0], **MODELS[name][1]))
    detector.static_step = StaticStep([(64, 96)], backend)
    return detector.to(memory_format=torch.channels_last)


def generate_batch(*box_counts, size=(64, 96)):
    samples = [generate_sample(n, size, count) for n, count in enumerate(box_counts)]
    for sample, count in zip(samples, box_counts, strict=True):
        sample["instances"].gt_mask_patches = torch.full((count, 8, 8), 255).byte().tril()
    samples[0]["instances"].gt_weights = torch.linspace(0.2, 1, box_counts[0])
    samples[1] |= {
        "image": samples[1]["image"][:, :50],
        "ignore_boxes": torch.eye(4).cumsum(1) * 30,
    }
    return samples


def compute_gradients(detector, samples):
    losses = detector(samples)
    sum(losses.values()).backward()
    return losses | {name: weight.grad for name, weight in detector.named_parameters()}


@pytest.fixture
def _run_eagerly(monkeypatch):
    monkeypatch.setitem(capture._BACKENDS, "cpu", None)


@pytest.mark.parametrize("box_counts", [(3, 1), (0, 0), (2, 150)])
@pytest.mark.parametrize("name", MODELS)
def test_losses_and_gradients_match_the_sparse_step(name, box_counts):
    static = build_model(name)
    sparse, samples = deepcopy(static), generate_batch(*box_counts)
    sparse.static_step = None
    results = [compute_gradients(detector, samples) for detector in (static, sparse)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["fit", "point", "mask_rcnn"])
def test_step_is_compiled_once_for_any_boxes_and_image_sizes(name):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled, eager = build_model(name, counter), build_model(name)
    for samples in (
        generate_batch(3, 1),
        generate_batch(0, 0),
        generate_batch(90, 7, size=(55, 40)),
    ):
        results = [compute_gradients(detector, samples) for detector in (compiled, eager)]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
        assert counter.frame_count == 1


class BlockingOperators(TorchDispatchMode):
    """Records the operators whose result, or its shape, the host would have to wait for."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        is_blocking = bool(tags & set(function.tags))
        if function.__name__.startswith(("index.", "index_put")):
            is_blocking = any(x is not None and x.dtype == torch.bool for x in args[1])
        if is_blocking:
            self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.usefixtures("_run_eagerly")
@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize("name", ["retinanet", "fit"])
def test_student_step_has_no_blocking_operator(name, is_static, shapes_directory):
    overrides = {"SOLVER.STATIC_SHAPES": is_static, "DATALOADER.NUM_WORKERS": 0}
    cfg = build_tiny_config(MODELS[name][0], SOLVER__EMA_DECAY=0.9, **overrides)
    labeled = load_labeled(shapes_directory / "labeled.json")[0]
    trainer, _ = build_trainer(cfg, labeled, build_offline_recipe(cfg, labeled))
    flushed_steps, flush = [], trainer.flush_metrics
    trainer.flush_metrics = lambda: flushed_steps.append(trainer.steps_done) or flush()
    with BlockingOperators() as recorder:
        trainer.run(3)
    assert (recorder.names == []) == is_static, recorder.names
    assert set(flushed_steps) == ({3} if is_static else {1, 2, 3})


@pytest.mark.parametrize("name", ["retinanet", "fit", "point"])
def test_losses_run_on_fake_gpu_tensors(name, monkeypatch):
    """A fake tensor has no values, and rejects an operand on another device."""
    detector, samples = build_model(name), collate_samples(generate_batch(3, 1))
    # A build without CUDA cannot index even a fake CUDA tensor, so another device stands in.
    device = "cuda" if torch.backends.cuda.is_built() else "lazy"
    monkeypatch.setitem(MAX_PAIRS_PER_CHUNK, "lazy", MAX_PAIRS_PER_CHUNK["cuda"])
    detector.backbone.eval()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad():
        for module in detector.modules():
            for tensors in (module._parameters, module._buffers):
                tensors |= {
                    k: mode.from_tensor(x).to(device) for k, x in tensors.items() if x is not None
                }
        losses = detector(samples.map_tensors(mode.from_tensor))
    assert {loss.device.type for loss in losses.values()} == {device}


def test_failed_capture_gives_one_message_and_the_eager_result(
    training_overrides, tmp_path, monkeypatch
):
    def fail_to_compile(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setitem(capture._BACKENDS, "cpu", fail_to_compile)
    overrides = training_overrides | {"DATASETS": {"UNLABELED": (), "TEST": ()}}
    overrides |= {"INPUT.SCALE_RANGE": (1, 1), "SOLVER.MAX_ITER": 3}
    for is_static in (True, False):
        settings = {"SOLVER.STATIC_SHAPES": is_static, "OUTPUT_DIR": tmp_path / str(is_static)}
        selftrain_det.train("retinanet_R50", overrides | settings)
    log = (tmp_path / "True/log.txt").read_text()
    assert log.count("could not be compiled") == log.count("no compiler") == 1
    weights = [load_model_weights(tmp_path / name) for name in ("True", "False")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)


@pytest.mark.usefixtures("_run_eagerly")
def test_divergence_is_reported_alike_and_never_saved(training_overrides, tmp_path):
    overrides = training_overrides | {"INPUT.SCALE_RANGE": (1, 1), "DATALOADER.NUM_WORKERS": 0}
    overrides |= {"SOLVER.BASE_LR": 1e30, "SOLVER.MAX_ITER": 9, "SOLVER.CHECKPOINT_PERIOD": 5}
    messages = set()
    for is_static in (True, False):
        with pytest.raises(UserError, match="diverged at step 1") as error:
            selftrain_det.train("retinanet_R50", overrides | {"SOLVER.STATIC_SHAPES": is_static})
        messages.add(str(error.value))
    assert len(messages) == 1
    assert list(tmp_path.rglob("*.pth")) == []
