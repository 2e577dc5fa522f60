"""Progress bars on a terminal, and a periodic log record for files and pipes."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Protocol

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from selftrain_det.utils.logger import console, is_console_verbose, is_rank_zero
from selftrain_det.utils.parallel import count_usable_cores, map_with_prefetch

logger = logging.getLogger(__name__)
_LOG_PERIOD_SECONDS = 30


class ProgressCallback(Protocol):
    def __call__(self, count: int = 1, status: str = "") -> None: ...


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def track_progress(title: str, total: int | None, initial: int = 0) -> Iterator[ProgressCallback]:
    """Yield a callback that advances a counter from `initial` to `total` (None if unknown)."""
    show_bar = console.is_terminal and is_rank_zero() and is_console_verbose()
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        transient=True,
    )
    task = bar.add_task(title, total=total, completed=initial, status="")
    start_time = last_log_time = time.monotonic()
    completed = initial

    def advance(count: int = 1, status: str = "") -> None:
        nonlocal completed, last_log_time
        completed += count
        if show_bar:
            bar.update(task, completed=completed, status=status)
        elif (now := time.monotonic()) - last_log_time > _LOG_PERIOD_SECONDS:
            last_log_time = now
            item_seconds = (now - start_time) / max(completed - initial, 1)
            eta = (
                f"/{total}, ETA {format_duration(item_seconds * (total - completed))}"
                if total
                else ""
            )
            logger.info(f"{title}: {completed}{eta} {status}".rstrip())

    with bar if show_bar else nullcontext():
        yield advance
    if (elapsed := time.monotonic() - start_time) > 2:
        logger.info(f"{title}: {completed - initial} done in {format_duration(elapsed)}")


def map_with_progress[Item, Result](
    title: str, function: Callable[[Item], Result], items: Sequence[Item], max_workers: int = 64
) -> Iterator[Result]:
    """Apply `function` to `items` on all cores, in order, with a progress bar."""
    worker_count = min(count_usable_cores(), max_workers)
    with track_progress(title, len(items)) as advance:
        for result in map_with_prefetch(function, items, worker_count, 64):
            yield result
            advance()
