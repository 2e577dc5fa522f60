import logging
import multiprocessing
import os
import pickle
import signal
import time
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import selftrain_det
from selftrain_det.checkpoint.model_file import SavedModel
from selftrain_det.data.labeled import load_labeled
from selftrain_det.data.loader import Workers, iterate_batches
from selftrain_det.data.mappers import SkipUnreadable, build_detection_stream
from selftrain_det.data.process_loader import _Tasks
from selftrain_det.engine import capture
from selftrain_det.engine.predictor import Predictor
from selftrain_det.utils.errors import UserError
from support import (
    assert_same_tensors,
    build_pretraining_method,
    build_tiny_config,
    inject_step_callback,
    save_image,
)

PROCESSES = Workers(2, torch.device("cpu"))


@pytest.fixture
def labeled(shapes_directory):
    return load_labeled(shapes_directory / "labeled.json")[0]


def build_streams(dataset):
    return {"human": build_detection_stream(dataset, build_tiny_config(INPUT__AUGMENT="S4"), 3)}


def collect_tensors(streams, steps, workers):
    return {
        (step, stream, name): value
        for step, batches in zip(steps, iterate_batches(streams, 7, steps, workers), strict=True)
        for stream, batch in batches.items()
        for name, value in vars(batch).items()
        if isinstance(value, torch.Tensor)
    }


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_processes_resume_with_the_batches_of_one_thread(
    start_method, labeled, classification_directory, monkeypatch
):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: start_method)
    streams = build_streams(labeled)
    streams |= build_pretraining_method("simclr", classification_directory).streams()
    expected = collect_tensors(streams, range(6), Workers())
    workers = PROCESSES if start_method == "fork" else replace(PROCESSES, count=1)
    actual = collect_tensors(streams, range(3, 6), workers)
    assert_same_tensors(actual, {key: x for key, x in expected.items() if key[0] >= 3})


def test_workers_share_the_arrays_of_a_dataset(labeled):
    large = labeled.take(np.arange(200_000) % len(labeled))
    tasks = _Tasks(replace(large, image_ids=np.arange(len(large))))
    messages = [ForkingPickler.dumps(tasks) for _ in range(2)]
    assert max(map(len, messages)) < 10_000
    first, second = (pickle.loads(message)._function for message in messages)
    first.boxes[0] = 12345
    assert (second.boxes[0] == 12345).all()
    assert second.names.equals(large.names)


def test_errors_and_warnings_are_those_of_threads(labeled, unlabeled_directory, caplog):
    files = sorted(unlabeled_directory.iterdir())
    names = type(labeled.names).from_pandas([file.name for file in files[: len(labeled)]])
    files[0].write_bytes(b"")
    (stream,) = build_streams(replace(labeled, root=unlabeled_directory, names=names)).values()
    results = []
    for workers in (Workers(2), PROCESSES):
        with pytest.raises(UserError, match=files[0].name) as error:
            collect_tensors({"a": stream}, range(12), workers)
        skipping = replace(stream, mapper=SkipUnreadable(stream.mapper, stream.size))
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            collect_tensors({"a": skipping}, range(12), workers)
        results.append((str(error.value), caplog.messages))
    assert results[0] == results[1]
    assert len(results[0][1]) == 1


def test_labeling_in_processes_matches_threads(teacher_directory, tmp_path):
    files = [save_image(tmp_path / f"{n}.png", n, (30 + 3 * n, 60)) for n in range(40)]
    files[5].write_bytes(b"")
    model, results = SavedModel.read(teacher_directory), []
    for is_static in (True, False):
        model.cfg.SOLVER.STATIC_SHAPES = is_static
        results.append(dict(Predictor(model, min_score=0).detect_files(enumerate(files), 40)))
    assert str(results[0].pop(5)) == str(results[1].pop(5))
    assert results[0].keys() == results[1].keys()
    for index, expected in results[1].items():
        assert results[0][index].size == expected.size
        assert results[0][index].boxes[0] == pytest.approx(expected.boxes[0], abs=0.01)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_killed_worker_gives_one_error_and_a_stop_signal_none(
    signal_number, training_overrides, monkeypatch, capfd
):
    def signal_worker():
        os.kill(multiprocessing.active_children()[0].pid, signal_number)
        time.sleep(0.1)

    monkeypatch.setitem(capture._BACKENDS, "cpu", None)
    inject_step_callback(monkeypatch, 1, signal_worker)
    overrides = training_overrides | {"DATASETS": {"UNLABELED": (), "TEST": ()}}
    overrides |= {"SOLVER.STATIC_SHAPES": True, "SOLVER.MAX_ITER": 8}
    if signal_number == signal.SIGKILL:
        with pytest.raises(UserError, match="A loader process was killed .* to resume"):
            selftrain_det.train("retinanet_R50", overrides)
    else:
        selftrain_det.train("retinanet_R50", overrides)
    assert "Traceback" not in capfd.readouterr().err
    assert multiprocessing.active_children() == []
