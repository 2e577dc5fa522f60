import subprocess
import sys

import pytest

from support import format_overrides, run_cli

GLOBAL_STATE_SCRIPT = """
import logging, random, sys, warnings
import cv2, numpy as np, timm, torch, torchvision
from PIL import Image
import selftrain_det.utils.torch_compat as compat
compat.import_detectron2()
# Importing these adds warning filters or draws a random number, whoever imports them.
import detectron2.engine, pyarrow.parquet, rich.style, scipy.sparse, scipy.special

def get_state():
    names = "", "selftrain_det", "iopath.common.file_io", "detectron2.engine.train_loop"
    loggers = [(x.level, x.propagate, list(x.handlers)) for x in map(logging.getLogger, names)]
    seeds = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    threads = cv2.getNumThreads(), torch.get_num_threads()
    return loggers, seeds, threads, Image.MAX_IMAGE_PIXELS, list(warnings.filters)

before = get_state()
import selftrain_det.workflows.fit, selftrain_det.workflows.pretrain
selftrain_det.load(sys.argv[1])(sys.argv[2])
selftrain_det.load_config(sys.argv[1])
assert get_state() == before
from selftrain_det.engine.runtime import retain_freed_memory
assert retain_freed_memory.cache_info().currsize == 0
"""


def run_training(overrides, *flags):
    run_cli("train", "--config-file", "base/paper", *flags, *format_overrides(overrides))


def test_import_and_load_change_no_global_state(teacher_directory, shapes_directory):
    arguments = teacher_directory, shapes_directory / "val/0000.jpg"
    command = [sys.executable, "-c", GLOBAL_STATE_SCRIPT, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


def test_quiet_run_prints_nothing_and_logs_everything(training_overrides, tmp_path, capsys):
    run_training(training_overrides, "--quiet")
    assert capsys.readouterr() == ("", "")
    log = (tmp_path / "run/log.txt").read_text()
    assert log.index("Labeled: 12 images") < log.index("Student: 4 steps") < log.index("Delivered")
    run_training(training_overrides)
    assert "already finished" in capsys.readouterr().err
    assert (tmp_path / "run/log.txt").read_text().startswith(log)


@pytest.mark.parametrize("flags", [[], ["--debug"]])
def test_traceback_is_in_the_log_and_printed_only_with_debug(
    training_overrides, tmp_path, capsys, flags
):
    with pytest.raises(SystemExit):
        run_training(training_overrides | {"SELFTRAIN.THRESHOLD": 0.99}, *flags)
    assert ("Traceback" in capsys.readouterr().err) == bool(flags)
    assert "UserError: Stopping before the student" in (tmp_path / "run/log.txt").read_text()
