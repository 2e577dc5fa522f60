from typing import get_args

import pytest
import yaml
from detectron2.config import CfgNode

import selftrain_det
from selftrain_det import UserError
from selftrain_det.config import read_config, with_overrides
from selftrain_det.config.schema.data import AugmentationLevel, RandAugmentOperation
from selftrain_det.config.schema.pretraining import ViewName
from selftrain_det.data.transforms.detection import SCALE_RANGES
from selftrain_det.data.transforms.policies import RANDAUGMENT_OPERATIONS
from selftrain_det.data.transforms.views import VIEWS

PAPER_CONFIG = "selftrain_S4_randinit"


def read_schedule(*overrides):
    solver = read_config(PAPER_CONFIG, overrides).SOLVER
    return solver.BASE_LR, solver.WARMUP_ITERS, solver.MAX_ITER


def test_schedule_scales_with_batch_size_and_max_iter():
    assert read_schedule() == (0.32, 1000, 120_000)
    assert read_schedule("SOLVER.IMS_PER_BATCH", "16") == (0.02, 16_000, 1_920_000)
    assert read_schedule("SOLVER.MAX_ITER", "200") == (0.32, 20, 200)
    assert read_schedule("SOLVER.IMS_PER_BATCH", "16", "SOLVER.MAX_ITER", "200") == (0.02, 20, 200)
    assert read_schedule("SOLVER.IMS_PER_BATCH", "16", "SOLVER.BASE_LR", "1e-3")[0] == 0.001


def test_config_dump_round_trip(tmp_path):
    cfg = read_config(PAPER_CONFIG, ["SOLVER.IMS_PER_BATCH", "8", "OUTPUT_DIR", "2024"])
    (tmp_path / "config.yaml").write_text(cfg.dump())
    assert yaml.safe_load(read_config(tmp_path / "config.yaml").dump()) == yaml.safe_load(
        cfg.dump()
    )


@pytest.mark.parametrize("text", ["a/b.json", "('a/b.json',)", '["a/b.json"]', "(a/b.json,)"])
def test_tuple_override_syntaxes(text):
    assert read_config(PAPER_CONFIG, ["DATASETS.TRAIN", text]).DATASETS.TRAIN == ("a/b.json",)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["SOLVER.MAX_ITERS", "5"], "Did you mean SOLVER.MAX_ITER"),
        (["SOLVER.MAX_ITER", "many"], "an integer"),
        (["SOLVER.MAX_ITER", "0"], "at least 1"),
        (["SOLVER.IMS_PER_BATCH", "0"], "at least 1"),
        (["SOLVER.MAX_ITER"], "pairs"),
        (["INPUT.AUGMENT", "S5"], "'S1', 'S2', 'S3', 'S4'"),
        (["DATASETS.LABEL_FRACTION", "20"], "at most 1"),
        (["INPUT.MIN_SIZE_TRAIN", "(480,)"], "no effect"),
        (["PRETRAIN.MOMENTUM", "7"], "at most 1"),
        (["JOINT.SIZE", "-3"], "at least 32"),
        (["SOLVER.BASE_LR", "nan"], "a number"),
        (["INPUT.SCALE_RANGE", "(2, 1)"], "low, high"),
        (["CUDNN_BENCHMARK", "True"], "CUDNN_BENCHMARK.*no effect"),
        (["SOLVER.WARMUP_METHOD", "constant"], "no effect"),
        (["SOLVER.WEIGHT_DECAY_BIAS", "0.1"], "no effect"),
        (["SOLVER.STEPS", "(10,)"], "needs SOLVER.LR_SCHEDULER_NAME WarmupMultiStepLR"),
        (["MODEL.RESNETS.DEPTH", "101"], "no effect"),
        (["SELFTRAIN.SOFT_BAND", "True"], "needs SELFTRAIN.MATCH_COUNTS"),
        (["SELFTRAIN.ONLINE", "true"], "EMA_DECAY"),
    ],
)
def test_invalid_overrides_are_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        read_config(PAPER_CONFIG, overrides)


@pytest.mark.parametrize("call", ["os.mkdir ['{}']", 'eval [\'open("{}", "w")\']'])
def test_loading_config_executes_no_code(tmp_path, call):
    marker = tmp_path / "ran"
    (tmp_path / "a.yaml").write_text(f"SEED: !!python/object/apply:{call.format(marker)}")
    with pytest.raises(UserError, match="not valid plain YAML"):
        read_config(tmp_path / "a.yaml")
    assert not marker.exists()


def test_disabling_a_key_resets_the_inherited_keys_that_need_it():
    cfg = read_config("base/fit", {"SELFTRAIN.MATCH_COUNTS": 0})
    assert (cfg.SELFTRAIN.SOFT_BAND, cfg.SELFTRAIN.IGNORE_BAND) == (False, 0)
    assert yaml.safe_load(read_config(cfg).dump()) == yaml.safe_load(cfg.dump())


def test_internal_overrides_do_not_scale_the_schedule():
    solver = with_overrides(read_config(PAPER_CONFIG), {"SOLVER.IMS_PER_BATCH": 16}).SOLVER
    assert (solver.BASE_LR, solver.MAX_ITER) == (0.32, 120_000)


def test_api_takes_a_cfg_node_and_saves_its_new_keys(training_overrides, tmp_path):
    cfg = selftrain_det.load_config("base/paper", training_overrides | {"DATASETS.UNLABELED": ()})
    cfg.MODEL.MY_HEAD = CfgNode({"DEPTH": 3})
    cfg.freeze()
    selftrain_det.train(cfg, {"MODEL.MY_HEAD.DEPTH": "4"})
    assert selftrain_det.load_config(tmp_path / "run").MODEL.MY_HEAD.DEPTH == 4
    assert cfg.MODEL.MY_HEAD.DEPTH == 3
    assert (
        selftrain_det.train(selftrain_det.load_config(tmp_path / "run"), eval_only=True)["AP"] >= 0
    )


@pytest.mark.parametrize(
    "key, message", [("MAX_ITERS", "Did you mean"), ("MAX_ITER", "at least 1")]
)
def test_cfg_node_is_validated(key, message):
    cfg = selftrain_det.load_config(PAPER_CONFIG)
    cfg.SOLVER[key] = 0
    with pytest.raises(UserError, match=message):
        selftrain_det.train(cfg)


def test_declared_choices_match_the_transforms():
    assert get_args(AugmentationLevel) == tuple(SCALE_RANGES)
    assert get_args(RandAugmentOperation) == RANDAUGMENT_OPERATIONS
    assert get_args(ViewName) == tuple(VIEWS)
