import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_convert

import selftrain_det
from selftrain_det import UserError
from selftrain_det.backbones.hub_network import HubNetwork
from selftrain_det.config import read_config
from selftrain_det.modeling.query_classifier import QueryClassifier, QueryFeatures
from support import TINY_VIT_OVERRIDES, read_json, save_tiny_hub_detector


@pytest.fixture(scope="module", params=["detr", "rt_detr", "d_fine"])
def hub_directory(request, tmp_path_factory):
    return save_tiny_hub_detector(tmp_path_factory.mktemp(request.param), request.param)


def build_overrides(hub_directory, shapes_directory, output):
    return TINY_VIT_OVERRIDES | {
        "MODEL.HUB": {"NAME": hub_directory, "SIZE": 96},
        "MODEL.RETINANET.SCORE_THRESH_TEST": 0,
        "INPUT.SIZE": 64,
        "DATASETS.TRAIN": shapes_directory / "labeled.json",
        "DATASETS.TEST": shapes_directory / "val.json",
        "OUTPUT_DIR": output,
    }


def test_queries_are_those_of_the_transformers_pipeline(hub_directory):
    import transformers

    cfg = read_config("base/hub_detector", {"MODEL.HUB": {"NAME": hub_directory, "SIZE": 96}})
    image = torch.randint(256, (3, 96, 96), dtype=torch.uint8)
    queries = HubNetwork(cfg.MODEL.HUB, pretrained=True)(image[None].float())
    processor = transformers.AutoImageProcessor.from_pretrained(hub_directory)
    model = transformers.AutoModelForObjectDetection.from_pretrained(hub_directory)
    expected = model(**processor(image, do_resize=False, return_tensors="pt"))
    boxes = box_convert(expected.pred_boxes, "cxcywh", "xyxy").clamp(0, 1)
    torch.testing.assert_close(queries.boxes, boxes, atol=1e-3, rtol=0)
    assert queries.probabilities.shape == (1, 12, 5)
    assert torch.equal(queries.probabilities.argmax(dim=2), expected.logits[..., :5].argmax(dim=2))


def test_fitted_model_loads_and_exports_without_its_source(
    hub_directory, shapes_directory, tmp_path
):
    onnxruntime = pytest.importorskip("onnxruntime")
    source, run = shutil.copytree(hub_directory, tmp_path / "source"), tmp_path / "run"
    results = selftrain_det.train(
        "base/hub_detector", build_overrides(source, shapes_directory, run)
    )
    shutil.rmtree(source)
    evaluation = selftrain_det.evaluate(
        shapes_directory / "val.json", tmp_path / "scores", model=run
    )
    assert evaluation["AR100"] == pytest.approx(results["AR100"])
    selftrain_det.export(run, tmp_path / "model.onnx")
    image = np.asarray(Image.open(shapes_directory / "val/0000.jpg"))[:50]
    _, scores, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"image": image})
    assert len(scores) >= 3
    assert scores[:3] == pytest.approx(selftrain_det.load(run)(image).scores[:3], abs=3e-3)


def test_fine_tuning_changes_the_hub_network(hub_directory, shapes_directory, tmp_path):
    overrides = build_overrides(hub_directory, shapes_directory, tmp_path)
    steps = {"SOLVER.MAX_ITER": 3, "SOLVER.IMS_PER_BATCH": 2}
    selftrain_det.train("base/hub_detector_gpu", overrides | steps)
    cfg = selftrain_det.load_config(tmp_path)
    initial = HubNetwork(cfg.MODEL.HUB, pretrained=True).state_dict()
    trained = torch.load(tmp_path / "model_final.pth")["model"]
    changed = [k for k, x in initial.items() if not torch.equal(x, trained[f"backbone.hub.{k}"])]
    assert any("bbox" in key for key in changed)
    assert not any("running_mean" in key for key in changed)


def test_classifier_uses_source_classes_and_region_features():
    """Class 0 is source class 3. Class 1 is unknown to the source, and has its own tokens."""
    generator = torch.Generator().manual_seed(0)

    def generate_queries():
        labels = torch.arange(300) % 3
        states, regions, surroundings = torch.randn(3, 300, 8, generator=generator)
        regions[labels == 1, 0] += 8
        probabilities = torch.full((300, 5), 0.01)
        probabilities[labels == 0, 3] = 0.9
        return QueryFeatures(states, regions, surroundings, probabilities), torch.eye(3)[labels, :2]

    classifier = QueryClassifier(8, 8, 5, 2)
    classifier.fit(*generate_queries(), torch.ones(300))
    features, expected = generate_queries()
    assert torch.equal((classifier(features) > 0).float(), expected)


def test_remote_code_is_not_run(shapes_directory, tmp_path):
    source = save_tiny_hub_detector(tmp_path / "source")
    (source / "custom.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForObjectDetection": "custom.Model"}
    config = read_json(source / "config.json") | {"model_type": "custom", "auto_map": classes}
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="custom code"):
        overrides = build_overrides(source, shapes_directory, tmp_path / "run")
        selftrain_det.train("base/hub_detector", overrides)
    assert not (tmp_path / "marker").exists()
