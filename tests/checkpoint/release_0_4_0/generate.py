"""Write files.tar.xz: a model, a backbone file, a label store and interrupted runs of 0.4.0.

Run it with commit 101f08b first on the path:

    mkdir ../release && git archive 101f08b | tar -x -C ../release
    PYTHONPATH=../release:tests python tests/checkpoint/release_0_4_0/generate.py

It uses the internal names of that commit. Absolute paths in text files become ROOT_PLACEHOLDER.
"""

import contextlib
import json
import shutil
import signal
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from detectron2.engine import CallbackHook

import selftrain_det
from release_settings import (
    FIT_ARGUMENTS,
    ONLINE_OVERRIDES,
    PRETRAINING_OVERRIDES,
    ROOT_PLACEHOLDER,
    TEACHER_OVERRIDES,
)
from selftrain_det.data.formats.coco import to_coco
from selftrain_det.data.synthetic import generate_shapes
from selftrain_det.engine.trainer import Trainer
from selftrain_det.errors import Interrupted

ARCHIVE_PATH = Path(__file__).absolute().with_name("files.tar.xz")
# No test reads these.
UNUSED_FILES = ["**/.*", "**/events.*", "**/report.html", "online_finished/model_final.pth"]
UNUSED_FILES += [f"fit_finished/{stage}/*" for stage in ("teacher", "student", "control")]


@contextlib.contextmanager
def interrupt_training(stream_name):
    """Send SIGTERM in step 1 of the first checkpointed stage that has the stream `stream_name`."""
    register_hooks = Trainer.register_hooks

    def send_signal(trainer):
        if trainer.iter == 1 and stream_name in trainer.streams:
            signal.raise_signal(signal.SIGTERM)

    def register_with_signal(trainer, hooks):
        register_hooks(trainer, [CallbackHook(before_step=send_signal), *hooks])

    patch = mock.patch.object(Trainer, "register_hooks", register_with_signal)
    with patch, contextlib.suppress(Interrupted):
        yield


def write_files(root):
    for seed, (split, count) in enumerate({"labeled": 6, "val": 5, "pool": 6}.items()):
        dataset = generate_shapes(root, split, count, seed, side=64)
        (root / f"{split}.json").write_text(json.dumps(to_coco(dataset)))
    results = selftrain_det.train("demo", TEACHER_OVERRIDES)
    detections = selftrain_det.load("teacher")("val/0000.jpg")
    expected = {name: getattr(detections, name).tolist() for name in ("boxes", "scores", "labels")}
    expected["AP50"] = results["AP50"]
    expected["stored_scores"] = (
        selftrain_det.label("teacher", "pool", "store").read().scores.tolist()
    )
    (root / "expected.json").write_text(json.dumps(expected))

    with interrupt_training("pseudo"):
        selftrain_det.train("demo", ONLINE_OVERRIDES)
    selftrain_det.train("demo", ONLINE_OVERRIDES | {"OUTPUT_DIR": "online_finished"})
    with interrupt_training("unlabeled"):
        selftrain_det.pretrain("pretrain/byol", PRETRAINING_OVERRIDES)
    selftrain_det.pretrain("pretrain/byol", PRETRAINING_OVERRIDES | {"OUTPUT_DIR": "byol_finished"})
    with interrupt_training("pseudo"):
        selftrain_det.fit(output="fit", **FIT_ARGUMENTS)
    shutil.copytree("fit", "fit_finished")
    selftrain_det.fit(output="fit_finished", **FIT_ARGUMENTS)


def main():
    assert selftrain_det.__version__ == "0.4.0"
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_files(Path(directory))
        with tarfile.open(ARCHIVE_PATH, "w:xz") as archive:
            for path in sorted(filter(Path.is_file, Path().rglob("*"))):
                if path.suffix in (".json", ".yaml", ".txt"):
                    path.write_text(path.read_text().replace(directory, ROOT_PLACEHOLDER))
                if not any(map(path.full_match, UNUSED_FILES)):
                    assert directory.encode() not in path.read_bytes(), path
                    archive.add(path)


if __name__ == "__main__":
    main()
