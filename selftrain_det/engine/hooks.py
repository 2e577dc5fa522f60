"""The periodic work of a training run, and the function that runs one in a directory."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Event

import torch
from detectron2.engine import HookBase, PeriodicWriter
from detectron2.utils.events import JSONWriter, TensorboardXWriter

from selftrain_det.checkpoint.migrations import add_format_version, migrate
from selftrain_det.engine.signals import capture_stop_signals
from selftrain_det.engine.step_metrics import LOG_PERIOD
from selftrain_det.engine.trainer import Trainer
from selftrain_det.structures.results import Metrics
from selftrain_det.utils import comm
from selftrain_det.utils.errors import Interrupted
from selftrain_det.utils.file_io import remove_partial_files, write_text
from selftrain_det.utils.progress import ProgressCallback, track_progress
from selftrain_det.utils.run_files import CHECKPOINT_FILE, METRICS_FILE, read_metrics_log
from selftrain_det.utils.tensor_io import read_tensor_file, write_tensor_file

logger = logging.getLogger(__name__)


def run_training(
    directory: Path, trainer: Trainer, title: str, hooks: Sequence[HookBase] = ()
) -> None:
    """Train to the end with checkpoints, metrics and progress, resuming from any checkpoint."""
    if (checkpoint := directory / CHECKPOINT_FILE).exists():
        trainer.load_state_dict(migrate("checkpoint", read_tensor_file(checkpoint), checkpoint))
        logger.info(f"{title}: resuming at step {trainer.steps_done}")
    progress = track_progress(title, trainer.solver.MAX_ITER, trainer.steps_done)
    with capture_stop_signals() as stop_event, progress as advance:
        writers = [_build_writer(directory, trainer.steps_done)] if comm.is_main_process() else []
        trainer.register_hooks(
            [*hooks, ProgressHook(advance), *writers, CheckpointHook(checkpoint, stop_event)]
        )
        trainer.run()


def _build_writer(directory: Path, steps_done: int) -> HookBase:
    directory.mkdir(parents=True, exist_ok=True)
    remove_partial_files(directory)
    if (path := directory / METRICS_FILE).exists():
        # The steps after the checkpoint are about to be repeated.
        kept = (x for x in read_metrics_log(directory) if x["iteration"] < steps_done)
        write_text(path, "".join(json.dumps(record) + "\n" for record in kept))
    tensorboard = TensorboardXWriter(str(directory), purge_step=steps_done)
    return WriterHook([JSONWriter(str(path)), tensorboard], LOG_PERIOD)


class WriterHook(PeriodicWriter):
    """Also writes after each evaluation, since a writer sees only the latest value."""

    def after_step(self) -> None:
        if self.trainer.storage.latest().get("bbox/AP", (0, -1))[1] == self.trainer.iter:
            for writer in self._writers:
                writer.write()
        else:
            super().after_step()


class ProgressHook(HookBase):
    def __init__(self, advance: ProgressCallback) -> None:
        self._advance = advance

    def after_step(self) -> None:
        losses = self.trainer.storage.histories().get("total_loss")
        self._advance(status=f"loss {losses.median(LOG_PERIOD):.3f}" if losses else "")


class EvaluationHook(HookBase):
    """Logs the validation AP every `period` steps."""

    def __init__(self, title: str, period: int, evaluate: Callable[[], Metrics]) -> None:
        self._title, self._period, self._evaluate = title, period, evaluate

    def after_step(self) -> None:
        if (step := self.trainer.steps_done) % self._period == 0:
            self.trainer.flush_metrics()
            metrics = self._evaluate()
            for name in ("AP", "AP50", "AP75"):
                self.trainer.storage.put_scalar(f"bbox/{name}", metrics[name], smoothing_hint=False)
            logger.info(f"{self._title}: AP {metrics['AP']:.1f} after step {step}")


class CheckpointHook(HookBase):
    """Saves by step count, by time, and when any rank receives a stop signal."""

    def __init__(self, path: Path, stop_event: Event) -> None:
        self._path, self._stop_event = path, stop_event
        self._last_save_time = time.monotonic()

    def after_step(self) -> None:
        solver, step = self.trainer.solver, self.trainer.steps_done
        is_overdue = time.monotonic() - self._last_save_time > solver.CHECKPOINT_SECONDS
        flags = torch.tensor([int(self._stop_event.is_set()), is_overdue])
        must_stop, is_overdue = comm.all_reduce_sum(flags).tolist()
        is_due = is_overdue or step % solver.CHECKPOINT_PERIOD == 0
        if must_stop or (is_due and step < solver.MAX_ITER):
            self.trainer.flush_metrics()
            state = add_format_version("checkpoint", self.trainer.state_dict())
            comm.run_on_main_process(lambda: write_tensor_file(self._path, state))
            logger.debug(f"Saved {self._path} after step {step}.")
            self._last_save_time = time.monotonic()
        if must_stop:
            raise Interrupted(f"Stopped after step {step}, and saved {self._path}.")
