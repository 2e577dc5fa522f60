"""Samples the GPU's utilization while a measurement runs in another process."""

import shutil
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_COMMAND = "nvidia-smi --id=0 --query-gpu=utilization.gpu --format=csv,noheader,nounits -lms 100"


@contextmanager
def sample_gpu_utilization() -> Iterator[dict[float, float]]:
    """Yield a growing dict of percentages by `time.perf_counter`. Without a GPU it stays empty."""
    samples: dict[float, float] = {}
    if not shutil.which("nvidia-smi"):
        yield samples
        return

    def read_samples() -> None:
        for line in process.stdout:
            if line.strip().isdecimal():
                samples[time.perf_counter()] = float(line)

    with subprocess.Popen(_COMMAND.split(), stdout=subprocess.PIPE, text=True) as process:
        (reader := threading.Thread(target=read_samples)).start()
        try:
            yield samples
        finally:
            process.terminate()
            reader.join()


def average_samples(samples: dict[float, float], start_time: float, end_time: float) -> float:
    values = [value for when, value in samples.items() if start_time <= when <= end_time]
    return statistics.fmean(values) if values else 0
