import json
import pickle
from pathlib import Path

import detectron2
import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model

import selftrain_det
from selftrain_det import UserError
from selftrain_det.config import read_config
from selftrain_det.config.keys import flatten
from selftrain_det.data.labeled import load_labeled
from selftrain_det.data.mappers import build_detection_stream
from selftrain_det.selftraining.store import LabelStore
from support import TINY_MASK_OVERRIDES, load_model_weights, read_metrics

ZOO = Path(detectron2.__file__).parent / "model_zoo/configs"
MASK_RCNN = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x.yaml"
SMALL_MODEL = """
MODEL:
  PIXEL_STD: [57.0, 57.0, 57.0]
  RESNETS: {WIDTH_PER_GROUP: 8, STEM_OUT_CHANNELS: 8, RES2_OUT_CHANNELS: 16}
  FPN: {OUT_CHANNELS: 16}
  RPN: {POST_NMS_TOPK_TEST: 20, POST_NMS_TOPK_TRAIN: 20}
  ROI_HEADS: {BATCH_SIZE_PER_IMAGE: 16, SCORE_THRESH_TEST: 0.0}
  ROI_BOX_HEAD: {FC_DIM: 16}
  ROI_MASK_HEAD: {CONV_DIM: 16}
INPUT: {MIN_SIZE_TRAIN: [48], MIN_SIZE_TEST: 64}
TEST: {DETECTIONS_PER_IMAGE: 5}
"""


def save_zoo_model(directory, name):
    """A narrow model with random weights, in the zoo's file format. Returns its path."""
    (config := directory / "zoo.yaml").write_text(f"_BASE_: {ZOO / name}{SMALL_MODEL}")
    cfg = get_cfg()
    cfg.merge_from_file(str(config))
    cfg.MODEL.DEVICE = "cpu"
    torch.manual_seed(0)
    weights = {key: value.numpy() for key, value in build_model(cfg).state_dict().items()}
    for key in (key for key in weights if key.endswith("conv3.norm.weight")):
        weights[key] *= 0.1  # With frozen statistics, random residual blocks would overflow.
    (path := directory / "zoo.pkl").write_bytes(pickle.dumps({"model": weights}, protocol=2))
    return path


@pytest.mark.parametrize(
    "name",
    [
        MASK_RCNN,
        "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
        "COCO-Detection/faster_rcnn_R_101_DC5_3x.yaml",
        "COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml",
        "Cityscapes/mask_rcnn_R_50_FPN.yaml",
        "LVISv1-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
        "Misc/scratch_mask_rcnn_R_50_FPN_3x_gn.yaml",
        "PascalVOC-Detection/faster_rcnn_R_50_C4.yaml",
    ],
)
def test_zoo_config_keeps_upstream_values(name):
    upstream = get_cfg()
    upstream.merge_from_file(str(ZOO / name))
    prefixes = "MODEL.R", "MODEL.ANCHOR", "MODEL.PIXEL", "MODEL.FPN", "INPUT.FORMAT", "SOLVER.STEPS"
    expected = {
        key: value
        for key, value in flatten(upstream).items()
        if key.startswith(prefixes) and not key.startswith(("MODEL.ROI_MASK", "MODEL.ROI_KEY"))
    }
    for source in (name, upstream):
        actual = {key: x for key, x in flatten(read_config(source)).items() if key in expected}
        assert json.loads(json.dumps(actual)) == json.loads(json.dumps(expected))


def test_training_sizes_and_channel_order_are_translated(shapes_directory):
    cfg = read_config(MASK_RCNN)
    assert (cfg.INPUT.SIZE, cfg.INPUT.SCALE_RANGE) == (1067, (0.8, 1))
    cfg = read_config(MASK_RCNN, ["INPUT.MIN_SIZE_TRAIN", "(48,)", "INPUT.RANDOM_FLIP", "none"])
    dataset, _ = load_labeled(shapes_directory / "val.json")
    sample = build_detection_stream(dataset, cfg, 1).mapper(0, np.random.default_rng(0))
    expected = detectron2.data.detection_utils.read_image(str(dataset.get_path(0)), "BGR")
    assert np.array_equal(sample["image"].permute(1, 2, 0), expected)


@pytest.mark.parametrize(
    "name",
    [
        MASK_RCNN,
        "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
        "COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x.yaml",
        "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml",
    ],
)
def test_zoo_model_fine_tunes_on_new_classes(mask_directory, tmp_path, name):
    path, directory = save_zoo_model(tmp_path, name), tmp_path / "run"
    overrides = {
        "DATASETS": {"TRAIN": mask_directory / "labeled.json", "TEST": mask_directory / "val.json"},
        "SOLVER": {"IMS_PER_BATCH": 2, "MAX_ITER": 2, "BASE_LR": 1e-3},
        "MODEL.WEIGHTS": path,
        "OUTPUT_DIR": directory,
    }
    results = selftrain_det.train(tmp_path / "zoo.yaml", overrides)
    assert ("segm" in results) == ("loss_mask" in read_metrics(directory)[-1]) == ("mask" in name)
    initial, trained = pickle.loads(path.read_bytes())["model"], load_model_weights(directory)
    key = next(key for key in trained if key.endswith("res3.0.conv1.weight"))
    assert 0 < np.abs(initial[key] - trained[key].numpy()).max() < 0.01


def test_zoo_model_teaches_masks_that_the_labels_lack(
    training_overrides, shapes_directory, tmp_path
):
    path = save_zoo_model(tmp_path, MASK_RCNN)
    labels = (shapes_directory / "labeled.json").read_text()
    for old, new in zip(("disc", "square", "triangle"), ("person", "bicycle", "car"), strict=True):
        labels = labels.replace(old, new)
    (tmp_path / "labels.json").write_text(labels)
    content = pickle.loads(path.read_bytes())
    content["model"]["roi_heads.box_predictor.cls_score.bias"][:3] = 20
    path.write_bytes(pickle.dumps(content))
    datasets = {"TRAIN": tmp_path / "labels.json", "IMAGES": shapes_directory, "TEST": ()}
    overrides = {"DATASETS": datasets, "SELFTRAIN.TEACHER": path, "SOLVER.MAX_ITER": 1}
    selftrain_det.train("mask_rcnn_R50", training_overrides | TINY_MASK_OVERRIDES | overrides)
    assert all(LabelStore(tmp_path / "run/labels").read().read_masks())
    assert read_metrics(tmp_path / "run/student")[-1]["pseudo/loss_mask"] > 0


def test_unusable_zoo_configs_name_the_cause(shapes_directory, tmp_path):
    with pytest.raises(UserError, match="does not train a detector"):
        read_config("COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml")
    datasets = {"TRAIN": shapes_directory / "labeled.json", "TEST": ()}
    with pytest.raises(UserError, match="Download the config's trained model"):
        selftrain_det.train(MASK_RCNN, {"DATASETS": datasets, "OUTPUT_DIR": tmp_path})
