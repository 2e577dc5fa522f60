"""Benchmark cases. Each module defines `prepare_inputs`, `run_ours` and `run_peer`.

Both run functions return a dict with the key `seconds`; that of `run_ours` also has `items`.
With `end_time`, a value of `time.perf_counter`, the GPU's utilization is reported.
"""

import json
import resource
import time
from collections.abc import Callable, Sized
from pathlib import Path

from selftrain_det.utils.parallel import count_usable_cores


def is_gpu_available() -> bool:
    import torch

    return torch.cuda.is_available()


def get_step_counts(steps: int) -> tuple[int, int]:
    """Return the warm-up and timed step counts. GPU steps are short, so both are larger there."""
    return (40, 20 * steps) if is_gpu_available() else (2, steps)


def count_peer_workers() -> int:
    return min(count_usable_cores(), 16)


def read_coco_labels(data_directory: Path, split: str = "train") -> dict:
    return json.loads((data_directory / f"coco/annotations/instances_{split}2017.json").read_text())


def list_imagenet_files(data_directory: Path) -> list[Path]:
    return sorted((data_directory / "imagenet/train").rglob("*.JPEG"))


def measure_loading(load: Callable[[], Sized]) -> dict[str, float]:
    """Time `load`. `megabytes` is the increase in the process's peak resident memory."""
    initial_peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start_time = time.perf_counter()
    image_count = len(load())
    seconds = time.perf_counter() - start_time
    added_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak_memory
    return {"seconds": seconds, "items": image_count, "megabytes": added_memory / 1024}


def time_training_command(arguments: list, steps: int, batch_size: int) -> dict[str, float]:
    """Run a training command, and time its steps after the warm-up, with all their hooks."""
    from detectron2.engine import CallbackHook

    from selftrain_det.cli import main
    from selftrain_det.engine.trainer import Trainer

    end_times, data_times, (warmup_steps, steps) = [], [], get_step_counts(steps)

    def record_times(trainer: Trainer) -> None:
        end_times.append(time.perf_counter())
        if trainer.steps_done == trainer.max_iter:
            data_times.extend(value for value, _ in trainer.storage.history("data_time").values())

    register_hooks = Trainer.register_hooks
    Trainer.register_hooks = lambda trainer, hooks: register_hooks(
        trainer, [*hooks, CallbackHook(after_step=record_times)]
    )
    main([*map(str, arguments), "SOLVER.MAX_ITER", str(warmup_steps + steps)])
    seconds = end_times[-1] - end_times[warmup_steps - 1]
    return {
        "seconds": seconds,
        "end_time": end_times[-1],
        "items": batch_size * steps,
        "data_wait_fraction": sum(data_times[warmup_steps:]) / seconds,
    }
