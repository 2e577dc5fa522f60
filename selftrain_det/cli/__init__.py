"""The command line: arguments in, one library call, and errors as plain messages."""

import atexit
import gc
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from selftrain_det.cli.parser import build_parser
from selftrain_det.utils.errors import RESUME_HINT, Interrupted, UserError

_OBJECTS_PER_COLLECTION = 50_000


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        # The process is ours. Collections that scan torch's modules take seconds at both its ends.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        atexit.register(gc.freeze)
    if failure := _run_command(sys.argv[1:] if arguments is None else arguments):
        print(failure[0], file=sys.stderr)
        raise SystemExit(failure[1])


def _run_command(arguments: Sequence[str]) -> tuple[str, int] | None:
    """Return the message and the exit status if the command fails."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may not fit the locale.
    options = vars(build_parser().parse_args(arguments))
    function, level, modules = (options.pop(name) for name in ("function", "log_level", "modules"))
    options.pop("resume", None)
    if (process_count := options.pop("num_gpus", 1)) > 1 and "WORLD_SIZE" not in os.environ:
        from selftrain_det.cli.launcher import launch

        return launch(_run_command, arguments, process_count)
    from selftrain_det.utils.logger import log_to_console

    try:
        with log_to_console(level):
            for module in modules:
                _import_plugin(module)
            function(**options)
    except (UserError, OSError, Interrupted, KeyboardInterrupt) as error:
        if level == logging.DEBUG:
            sys.excepthook(type(error), error, error.__traceback__)
        return _describe_error(error)
    return None


def _describe_error(error: BaseException) -> tuple[str, int]:
    match error:
        case Interrupted():
            return f"{error} {RESUME_HINT}", 128 + signal.SIGTERM
        case KeyboardInterrupt():
            return f"Stopped. {RESUME_HINT}", 128 + signal.SIGINT
        case OSError():
            return f"Error: {error}. Check the path, and the space on the disk. {RESUME_HINT}", 1
    return f"Error: {error}", 1


def _import_plugin(module: str) -> None:
    """Import a .py file, or a module that is installed or in the working directory."""
    importlib.import_module("selftrain_det.config")
    path = Path(module)
    directory, name = (path.parent, path.stem) if path.suffix == ".py" else (Path(), module)
    sys.path.insert(0, str(directory.absolute()))
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot import {module} (--import): {error}.") from error
