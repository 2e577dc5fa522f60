"""Shared test helpers."""

import functools
import json
import os
import re
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.engine import HookBase
from detectron2.structures import Boxes, Instances
from PIL import Image

from selftrain_det.cli import main
from selftrain_det.config import read_config
from selftrain_det.config.keys import flatten
from selftrain_det.data.classification import load_classification_dataset
from selftrain_det.engine.trainer import Trainer
from selftrain_det.pretraining import METHODS

REPOSITORY_ROOT = Path(__file__).parents[1]
SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"
requires_shared_data = pytest.mark.skipif(
    not SHARED_DIRECTORY.is_dir(), reason=f"{SHARED_DIRECTORY} does not exist"
)

TINY_OVERRIDES = {
    "MODEL.BACKBONE.ARCH": "test_resnet",
    "MODEL.BACKBONE.INIT": "random",
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.RETINANET.NUM_CONVS": 2,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 50,
    "INPUT.SIZE": 64,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 4,
    "SOLVER.BASE_LR": 0.001,
}


TINY_MASK_OVERRIDES = {
    "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
    "MODEL.MASK_ON": True,
    "MODEL.ROI_MASK_HEAD": {"NUM_CONV": 1, "CONV_DIM": 16, "POOLER_RESOLUTION": 7},
}

TINY_PRETRAINING_OVERRIDES = {
    "MODEL.BACKBONE.ARCH": "test_resnet",
    "INPUT.SIZE": 32,
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.MAX_ITER": 4,
    "PRETRAIN.QUEUE": 10,
    "PRETRAIN.HIDDEN": 32,
    "PRETRAIN.UNLABELED_RATIO": 1,
}

TINY_VIT_OVERRIDES = {"MODEL.BACKBONE.ARCH": "test_vit", "MODEL.BACKBONE.INIT": "random"}
NO_DOWNLOAD_OVERRIDES = ["MODEL.BACKBONE.ARCH", "test_resnet", "MODEL.BACKBONE.INIT", "random"]


def build_pretraining_method(name, directory, pretrain_overrides=None, overrides=None):
    """Build METHODS[name] on `directory`. `pretrain_overrides` holds keys under PRETRAIN."""
    all_overrides = (
        TINY_PRETRAINING_OVERRIDES | {"PRETRAIN": pretrain_overrides or {}} | (overrides or {})
    )
    cfg = read_config(f"pretrain/{name}", all_overrides)
    images = load_classification_dataset([str(directory)]).with_label_fraction(
        cfg.DATASETS.LABEL_FRACTION, 0
    )
    return METHODS[name](cfg, images)


def inject_step_callback(monkeypatch, step, callback):
    """Make every trainer call `callback` before iteration `step`."""

    class StepCallbackHook(HookBase):
        def before_step(self):
            if self.trainer.iter == step:
                callback()

    register_hooks = Trainer.register_hooks
    monkeypatch.setattr(
        Trainer,
        "register_hooks",
        lambda trainer, hooks: register_hooks(trainer, [StepCallbackHook(), *hooks]),
    )


def start_two_ranks(script, port):
    """Start ranks 0 and 1 with torchrun's environment variables, but no supervising process."""
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
    }
    return [
        subprocess.Popen(
            [sys.executable, *script],
            env=environment | {"RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]


def build_tiny_config(name="base/paper", **overrides):
    """Read config `name` with TINY_OVERRIDES. The keyword `A__B=1` sets the key A.B."""
    return read_config(
        name, TINY_OVERRIDES | {k.replace("__", "."): v for k, v in overrides.items()}
    )


def format_overrides(overrides):
    return [str(token) for pair in flatten(overrides).items() for token in pair]


def run_cli(*arguments):
    main([str(argument) for argument in arguments])


def run_cli_expecting_error(capsys, *arguments):
    """Assert that the command exits with status 1 and no traceback, and return its stderr."""
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*arguments)
    assert exit_info.value.code == 1
    message = capsys.readouterr().err
    assert "Traceback" not in message
    return message


def start_cli_process(*arguments, launcher=(), **options):
    command = [sys.executable, *launcher, "-m", "selftrain_det", *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def read_json(path):
    return json.loads(Path(path).read_text())


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def generate_image(seed, size=(64, 48)):
    """Generate a smooth random image. Images of different seeds are not near-duplicates."""
    coarse_pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse_pixels).resize(size, Image.Resampling.BICUBIC)


def save_image(path, seed=0, size=(64, 48), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    generate_image(seed, size).save(path, **options)
    return path


def generate_sample(seed, size=(64, 96), box_count=3, class_count=3):
    generator = torch.Generator().manual_seed(seed)
    top_left = torch.rand(box_count, 2, generator=generator) * torch.tensor(size[::-1]) / 2
    box_sizes = 12 + torch.rand(box_count, 2, generator=generator) * 20
    instances = Instances(
        size,
        gt_boxes=Boxes(torch.cat([top_left, top_left + box_sizes], dim=1)),
        gt_classes=torch.randint(class_count, (box_count,), generator=generator),
    )
    image = torch.randint(256, (3, *size), dtype=torch.uint8, generator=generator)
    return {"image": image, "instances": instances, "seed": seed}


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    assert [key for key in first if not torch.equal(first[key], second[key])] == []


def load_model_weights(run_directory):
    return torch.load(Path(run_directory) / "model_final.pth")["model"]


def read_metrics(run_directory):
    """Return the records of the run's metrics.json, which has one JSON object per line."""
    return list(map(json.loads, (Path(run_directory) / "metrics.json").read_text().splitlines()))


def assert_same_with_gradients(actual, expected, inputs):
    """Compare the outputs, and the gradients of a random projection with respect to `inputs`."""
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    weights = torch.randn_like(expected)
    gradients = [
        torch.autograd.grad((output * weights).sum(), inputs) for output in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def assert_same_detections(
    actual, expected, box_tolerance=0.01, score_tolerance=1e-4, score_threshold=None
):
    """Match detections one to one by class, coordinates (in pixels) and score.

    `actual` and `expected` are `Instances`, `Detections` or (boxes, scores, labels) tuples. Order
    is ignored, because rounding can swap detections whose scores are nearly equal. A detection may
    be unmatched only if its score is within `score_tolerance` of a given `score_threshold`.
    """
    boxes, scores, labels = _get_detection_columns(actual)
    assert len(boxes) == len(scores) == len(labels) > 0
    max_unmatched_score = -np.inf if score_threshold is None else score_threshold + score_tolerance
    unmatched = np.ones(len(scores), bool)
    for box, score, label in zip(*_get_detection_columns(expected), strict=True):
        is_candidate = unmatched & (labels == label) & (np.abs(scores - score) <= score_tolerance)
        distances = np.where(is_candidate, np.abs(boxes - box).max(axis=1), np.inf)
        if distances.min() <= box_tolerance:
            unmatched[distances.argmin()] = False
        else:
            assert score <= max_unmatched_score, f"missing detection: {box=}, {score=}, {label=}"
    assert (scores[unmatched] <= max_unmatched_score).all(), f"extra boxes: {boxes[unmatched]}"


def _get_detection_columns(detections):
    if isinstance(detections, Instances):
        columns = detections.pred_boxes.tensor, detections.scores, detections.pred_classes
        return [column.cpu().numpy() for column in columns]
    if isinstance(detections, tuple):
        return detections
    return detections.boxes, detections.scores, detections.labels


@functools.cache
def import_documented_plugin():
    """Import the module `my_plugin` that docs/architecture.md shows."""
    page = (REPOSITORY_ROOT / "docs/architecture.md").read_text()
    module = sys.modules["my_plugin"] = types.ModuleType("my_plugin")
    exec(re.search(r"(?s)# my_plugin.py\n(.*?)```", page)[1], vars(module))
    return module


def save_tiny_hub_detector(directory, model_type="detr"):
    """Write a `transformers` detector with random weights, as `save_pretrained` lays it out."""
    import transformers

    stages = {"out_features": ["stage2", "stage3", "stage4"]}
    sizes = {"d_model": 32, "num_queries": 12, "num_labels": 5, "encoder_layers": 1}
    sizes |= {"decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    resnet = {"embedding_size": 8, "hidden_sizes": [16] * 4, "depths": [1] * 4} | stages
    if model_type == "detr":
        backbone, processor = transformers.ResNetConfig(**resnet), transformers.DetrImageProcessor()
        sizes |= {"init_std": 0.3}
    else:
        backbone = transformers.RTDetrResNetConfig(**resnet)
        processor = transformers.RTDetrImageProcessor(size={"height": 96, "width": 96})
        sizes |= {"encoder_in_channels": [16] * 3, "decoder_in_channels": [32] * 3}
        sizes |= {"encoder_hidden_dim": 32}
    config = transformers.AutoConfig.for_model(model_type, backbone_config=backbone, **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def compile_for_openvino(path):
    sys.modules["openvino_telemetry"] = None  # It would send usage statistics.
    import openvino

    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda image: model(image).to_tuple()
