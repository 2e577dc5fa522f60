"""Handlers of the package logger. Each is attached for the duration of one call."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import override

from rich.console import Console
from rich.logging import RichHandler

LOG_FILE = "log.txt"
package_logger = logging.getLogger("selftrain_det")
# Users' file and class names must never be parsed as markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def is_rank_zero() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _ConsoleHandler(RichHandler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        # RichHandler's table would wrap long paths. Printing through the console keeps bars intact.
        if is_rank_zero():
            self.console.print(self.format(record))


class _FileHandler(logging.FileHandler):
    @override
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a full disk: the next write of a checkpoint or a result reports it."""


@contextmanager
def _attach_handler(handler: logging.Handler) -> Iterator[None]:
    previous_level = package_logger.level
    package_logger.setLevel(previous_level or logging.INFO)
    package_logger.addHandler(handler)
    try:
        yield
    finally:
        package_logger.removeHandler(handler)
        package_logger.setLevel(previous_level)


@contextmanager
def log_to_console(level: int = logging.NOTSET) -> Iterator[None]:
    """Print records from `level` up on stderr, unless the package logger has its own handler."""
    if package_logger.handlers:
        yield
        return
    previous_level, previous_propagate = package_logger.level, package_logger.propagate
    package_logger.propagate = False  # A handler on the root logger would print each record again.
    if level == logging.DEBUG:
        package_logger.setLevel(level)
    try:
        with _attach_handler(_ConsoleHandler(level, console)):
            yield
    finally:
        package_logger.setLevel(previous_level)
        package_logger.propagate = previous_propagate


def is_console_verbose() -> bool:
    """Whether INFO records reach the console, and so whether progress bars are shown."""
    levels = [h.level for h in package_logger.handlers if isinstance(h, _ConsoleHandler)]
    return package_logger.isEnabledFor(logging.INFO) and any(x <= logging.INFO for x in levels)


class RunLog(MemoryHandler):
    """Buffers records until the run directory is locked, and then appends them to its log.txt."""

    def __init__(self) -> None:
        super().__init__(capacity=1)

    def write_to(self, directory: Path) -> None:
        handler = _FileHandler(directory / LOG_FILE, encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.setTarget(handler)
        self.flush()


@contextmanager
def capture_run_log() -> Iterator[RunLog]:
    """Record the package's messages, and the traceback of an error that ends the block."""
    log = RunLog()
    try:
        with _attach_handler(log):
            yield log
    except BaseException:
        fields = {"levelno": logging.ERROR, "levelname": "ERROR", "exc_info": sys.exc_info()}
        log.handle(logging.makeLogRecord(fields | {"msg": "The run stopped."}))
        raise
    finally:
        if log.target:
            with suppress(OSError):
                log.target.close()
