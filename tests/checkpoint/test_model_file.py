import logging
import pickle
from pathlib import Path

import detectron2
import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model

import selftrain_det
from selftrain_det import UserError
from selftrain_det.checkpoint.model_file import SavedModel, load_for_training
from selftrain_det.data.images import read_image
from selftrain_det.modeling.build import build_detector
from support import assert_same_detections, build_tiny_config, generate_image


def assert_default_predictor_agrees(run_directory, cfg, image):
    upstream = DefaultPredictor(cfg)(image[:, :, ::-1])["instances"]
    detections = selftrain_det.load(run_directory)(image)
    assert_same_detections(detections, upstream)


def test_default_predictor_runs_saved_model(teacher_directory, shapes_directory):
    image = np.asarray(read_image(shapes_directory / "labeled/0000.jpg").image.resize((150, 110)))
    assert_default_predictor_agrees(
        teacher_directory, selftrain_det.load_config(teacher_directory), image
    )


@pytest.mark.parametrize("suffix", [".pth", ".pkl"])
def test_upstream_model_loads_as_teacher(tmp_path, suffix):
    cfg = get_cfg()
    model_zoo_directory = Path(detectron2.__file__).parent / "model_zoo/configs"
    name = "retinanet_R_50_FPN_1x.yaml" if suffix == ".pth" else "faster_rcnn_R_50_FPN_1x.yaml"
    cfg.merge_from_file(str(model_zoo_directory / "COCO-Detection" / name))
    cfg.merge_from_list(
        ["MODEL.DEVICE", "cpu", "INPUT.MIN_SIZE_TEST", 64, "MODEL.PIXEL_STD", [57.0] * 3]
        + ["MODEL.RESNETS.DEPTH", 18, "MODEL.RESNETS.RES2_OUT_CHANNELS", 64]
        + ["MODEL.FPN.OUT_CHANNELS", 16, "MODEL.RPN.POST_NMS_TOPK_TEST", 20]
        + ["MODEL.RETINANET.SCORE_THRESH_TEST", 0.0, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.0]
        + ["MODEL.WEIGHTS", str(path := tmp_path / f"model_final{suffix}")]
    )
    torch.manual_seed(0)
    weights = build_model(cfg).state_dict()
    if suffix == ".pth":
        # At initialization all scores are 0.01 within rounding error, which would decide the NMS.
        weights["head.cls_score.weight"] *= 10_000
    if suffix == ".pkl":
        arrays = {key: value.numpy() for key, value in weights.items()}
        path.write_bytes(pickle.dumps({"model": arrays, "__author__": "a test"}, protocol=2))
    else:
        torch.save({"model": weights}, path)
    (tmp_path / "config.yaml").write_text(cfg.dump() + "KEY_OF_A_LATER_RELEASE: 1\n")
    assert_default_predictor_agrees(tmp_path, cfg, np.asarray(generate_image(0, (90, 70))))
    saved_model = SavedModel.read(path)
    assert (saved_model.classes[-1], saved_model.category_ids[-1]) == ("toothbrush", 90)
    if suffix == ".pth":
        torch.save({"model": weights, "best": np.float64(3)}, path)
        (tmp_path / "config.yaml").write_text(
            f"_BASE_: {model_zoo_directory / 'COCO-Detection' / name}"
        )
        assert (
            SavedModel.read(path).cfg.MODEL.ANCHOR_GENERATOR.SIZES
            == cfg.MODEL.ANCHOR_GENERATOR.SIZES
        )


def test_class_mismatch_reinitializes_for_training_and_raises_for_evaluation(
    teacher_directory, shapes_directory, tmp_path, caplog
):
    saved_model = SavedModel.read(teacher_directory)
    cfg = saved_model.cfg.clone()
    cfg.MODEL.RETINANET.NUM_CLASSES = 2
    with caplog.at_level(logging.INFO, "selftrain_det"):
        load_for_training(detector := build_detector(cfg), str(teacher_directory), ["cat", "dog"])
    assert "reinitialized" in caplog.text
    assert torch.equal(detector.head.bbox_pred.weight, saved_model.weights["head.bbox_pred.weight"])
    (tmp_path / "a.json").write_text(
        (shapes_directory / "val.json").read_text().replace("disc", "cat")
    )
    with pytest.raises(UserError, match="lacks: cat"):
        selftrain_det.evaluate(
            tmp_path / "a.json", tmp_path, model=teacher_directory, images=shapes_directory
        )
    with pytest.raises(UserError, match="Missing"):
        load_for_training(
            build_detector(build_tiny_config()), str(teacher_directory), saved_model.classes
        )


def test_newer_format_version_is_rejected(teacher_directory, tmp_path):
    (tmp_path / "config.yaml").write_text((teacher_directory / "config.yaml").read_text())
    torch.save(
        torch.load(teacher_directory / "model_final.pth") | {"format_version": 2},
        tmp_path / "model_final.pth",
    )
    with pytest.raises(UserError, match="format version 2"):
        SavedModel.read(tmp_path)
