import json
import resource
import signal

import pytest
import torch

import selftrain_det
from selftrain_det import UserError
from selftrain_det.data.labeled import load_labeled
from selftrain_det.engine.stage import build_trainer
from selftrain_det.modeling.derived_config import complete_config
from selftrain_det.selftraining.store import LabelStore
from selftrain_det.utils.errors import Interrupted
from support import (
    assert_same_tensors,
    build_tiny_config,
    format_overrides,
    inject_step_callback,
    load_model_weights,
    read_json,
    start_cli_process,
    start_two_ranks,
    wait_until,
)

NO_BATCH_NORM_OVERRIDES = {
    "MODEL.BACKBONE.ARCH": "test_convnext",
    "MODEL.FPN.NORM": "GN",
    "SOLVER.AMP.ENABLED": False,
    # No padding: LayerNorm's gradient on all-zero input is dominated by rounding error.
    "INPUT": {"AUGMENT": "S1", "SIZE": 96, "SCALE_RANGE": (1, 1.2)},
}
ONLINE_OVERRIDES = {
    "SELFTRAIN": {
        "ONLINE": True,
        "START": "teacher",
        "MATCH_COUNTS": 1,
        "IGNORE_BAND": 1,
        "SOFT_BAND": True,
        "GUARD": True,
    }
}


@pytest.mark.parametrize("architecture", ["RetinaNet", "GeneralizedRCNN"])
def test_gradient_accumulation_matches_full_batch(shapes_directory, tmp_path, architecture):
    dataset, _ = load_labeled(shapes_directory / "labeled.json")

    def run_one_step(micro_batch):
        cfg = build_tiny_config(
            **NO_BATCH_NORM_OVERRIDES,
            MODEL__META_ARCHITECTURE=architecture,
            SOLVER__IMS_PER_BATCH=5,
            SOLVER__MICRO_BATCH=micro_batch,
            SOLVER__MAX_ITER=1,
        )
        trainer, _ = build_trainer(complete_config(cfg, dataset), dataset)
        trainer.run()
        return trainer.micro_batch_count, [
            state["momentum_buffer"] for state in trainer.optimizer.state.values()
        ]

    (full_batch_step_count, expected_gradients), (micro_step_count, accumulated_gradients) = (
        run_one_step(5),
        run_one_step(2),
    )
    assert (full_batch_step_count, micro_step_count) == (1, 3)
    torch.testing.assert_close(accumulated_gradients, expected_gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "extra_overrides",
    [{}, {"MODEL.META_ARCHITECTURE": "GeneralizedRCNN"}, ONLINE_OVERRIDES],
    ids=range(3),
)
def test_resume_is_bit_exact(training_overrides, tmp_path, monkeypatch, extra_overrides):
    training_overrides |= extra_overrides | {
        "INPUT.MIXUP": 0.5,
        "SOLVER.EMA_DECAY": 0.9,
        "DATASETS.TEST": (),
    }
    selftrain_det.train(
        "base/paper", training_overrides | {"OUTPUT_DIR": tmp_path / "uninterrupted"}
    )

    inject_step_callback(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGTERM))
    for stage in ("teacher", "student"):
        with pytest.raises(Interrupted, match=f"after step 2.*{stage}"):
            selftrain_det.train("base/paper", training_overrides)
    selftrain_det.train("base/paper", training_overrides | {"DATALOADER.NUM_WORKERS": 3})
    assert_same_tensors(
        load_model_weights(tmp_path / "run"), load_model_weights(tmp_path / "uninterrupted")
    )


def test_resume_after_sigkill_and_full_disk(training_overrides, tmp_path):
    training_overrides |= {
        "SOLVER.MAX_ITER": 45,
        "SOLVER.CHECKPOINT_PERIOD": 10,
        "DATASETS.UNLABELED": (),
    }
    selftrain_det.train(
        "base/paper", training_overrides | {"OUTPUT_DIR": tmp_path / "uninterrupted"}
    )
    command, checkpoint = (
        ["train", "--config-file", "base/paper", *format_overrides(training_overrides)],
        tmp_path / "run/checkpoint.pth",
    )
    wait_until(checkpoint.exists, process := start_cli_process(*command))
    with pytest.raises(UserError, match="in use"):
        process.send_signal(signal.SIGSTOP)
        selftrain_det.train("base/paper", training_overrides)
    process.kill()
    process.communicate()
    checkpoint_bytes = checkpoint.read_bytes()
    file_size_limit = (len(checkpoint_bytes) // 2,) * 2
    limited_process = start_cli_process(
        *command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, file_size_limit)
    )
    message = limited_process.communicate()[1]
    assert limited_process.returncode == 1
    assert "space on the disk" in message
    assert "Traceback" not in message
    assert checkpoint.read_bytes() == checkpoint_bytes
    selftrain_det.train("base/paper", training_overrides)
    assert_same_tensors(
        load_model_weights(tmp_path / "run"), load_model_weights(tmp_path / "uninterrupted")
    )
    log = (tmp_path / "run/metrics.json").read_text().splitlines()
    assert [json.loads(line)["iteration"] for line in log] == [19, 39, 44]
    assert list((tmp_path / "run").glob("events.out.tfevents*"))


def test_divergence_error_names_step_and_loss(training_overrides, tmp_path):
    training_overrides |= {
        "SOLVER.BASE_LR": 1e12,
        "SOLVER.MAX_ITER": 20,
        "SOLVER.CHECKPOINT_PERIOD": 1,
    }
    with pytest.raises(UserError, match=r"at step \d+: .*loss.* is (nan|inf)"):
        selftrain_det.train("base/paper", training_overrides)
    state = torch.load(tmp_path / "run/teacher/checkpoint.pth")
    assert all(tensor.isfinite().all() for tensor in state["method"].values())


def test_two_processes_match_one(training_overrides, shapes_directory, tmp_path):
    ground_truth = read_json(shapes_directory / "val.json")
    ground_truth["images"] = ground_truth["images"][:1]
    ground_truth["annotations"] = [a for a in ground_truth["annotations"] if a["image_id"] == 1]
    (shapes_directory / "one.json").write_text(json.dumps(ground_truth))
    training_overrides |= NO_BATCH_NORM_OVERRIDES | {
        "DATASETS.TEST": shapes_directory / "one.json",
        "MODEL.RETINANET.SCORE_THRESH_TEST": 0,
    }
    distributed_process = start_cli_process(
        "train",
        "--config-file",
        "base/paper",
        "--num-gpus",
        2,
        *format_overrides(training_overrides),
    )
    single_process_results = selftrain_det.train(
        "base/paper", training_overrides | {"OUTPUT_DIR": tmp_path / "single_process"}
    )
    assert distributed_process.wait() == 0, distributed_process.stderr.read()
    for stage in ("teacher", "student"):
        weights = [load_model_weights(tmp_path / run / stage) for run in ("run", "single_process")]
        torch.testing.assert_close(*weights, atol=5e-5, rtol=1e-4)
    stores = [LabelStore(tmp_path / run / "labels").read() for run in ("run", "single_process")]
    assert stores[0].names == stores[1].names
    assert stores[0].scores == pytest.approx(stores[1].scores, abs=1e-4)
    assert read_json(tmp_path / "run/results.json")["AP50"] == pytest.approx(
        single_process_results["AP50"], abs=0.01
    )


NAN_ON_ONE_RANK_SCRIPT = """
import os, sys
from selftrain_det.cli import main
from selftrain_det.engine.supervised import Supervised
forward = Supervised.forward
factor = float("nan") if os.environ["RANK"] == "1" else 1
Supervised.forward = lambda *inputs: (x := forward(*inputs)) | {"loss_cls": x["loss_cls"] * factor}
main(sys.argv[1:])
"""


def test_nan_on_one_rank_stops_all_ranks(training_overrides, free_port):
    for process in start_two_ranks(
        [
            "-c",
            NAN_ON_ONE_RANK_SCRIPT,
            "train",
            "--config-file",
            "base/paper",
            *format_overrides(training_overrides),
        ],
        free_port,
    ):
        assert "step 0: loss_cls is nan" in process.communicate(timeout=120)[1]
        assert process.returncode == 1


def test_rank_exits_when_peer_is_killed(training_overrides, tmp_path, free_port):
    training_overrides |= {"SOLVER.MAX_ITER": 10_000, "SOLVER.CHECKPOINT_PERIOD": 2}
    first_rank, second_rank = start_two_ranks(
        [
            "-m",
            "selftrain_det",
            "train",
            "--config-file",
            "base/paper",
            *format_overrides(training_overrides),
        ],
        free_port,
    )
    wait_until((tmp_path / "run/teacher/checkpoint.pth").exists, first_rank)
    second_rank.kill()
    second_rank.communicate()
    assert "lost contact" in first_rank.communicate(timeout=60)[1]
    assert first_rank.returncode == 1
