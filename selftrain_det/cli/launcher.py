"""Runs a command in several processes on this machine, with one message and exit status."""

import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.queues import SimpleQueue

from selftrain_det.utils.errors import LOST_CONTACT, RESUME_HINT
from selftrain_det.utils.parallel import count_usable_cores

type Failure = tuple[str, int]
"""A message and an exit status."""
type Command = Callable[[Sequence[str]], Failure | None]

# After one rank has failed, the others may be waiting for it in a collective.
_EXIT_TIMEOUT_SECONDS = 60


def launch(command: Command, arguments: Sequence[str], process_count: int) -> Failure | None:
    """Run `command(arguments)` in each rank. SIGTERM and Ctrl-C stop all ranks at a safe point."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(process_count))
    defaults = {
        "OMP_NUM_THREADS": str(max(1, count_usable_cores() // process_count)),
        # Else every stage warns that it looks for unused parameters, which some batches do have.
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    environment |= {name: os.environ.get(name, value) for name, value in defaults.items()}
    context = multiprocessing.get_context("spawn")
    queue: SimpleQueue[Failure] = context.SimpleQueue()
    processes = [
        context.Process(target=_run_rank, args=(command, arguments, environment, rank, queue))
        for rank in range(process_count)
    ]
    received_signals: list[int] = []

    def forward_signal(number: int, _frame: object) -> None:
        received_signals.append(number)
        for process in filter(lambda process: process.is_alive(), processes):
            process.terminate()

    handlers = {x: signal.signal(x, forward_signal) for x in (signal.SIGTERM, signal.SIGINT)}
    failures = []
    try:
        for process in processes:
            process.start()
        while running := [process.sentinel for process in processes if process.is_alive()]:
            has_failed = any(process.exitcode for process in processes)
            # A rank with a long message cannot exit until the message is read.
            if not wait([*running, queue._reader], _EXIT_TIMEOUT_SECONDS if has_failed else None):  # type: ignore[attr-defined]
                break
            while not queue.empty():
                failures.append(queue.get())
    finally:
        for process in filter(lambda process: process.is_alive(), processes):
            process.kill()
        for number, handler in handlers.items():
            signal.signal(number, handler)
    while not queue.empty():
        failures.append(queue.get())
    statuses = [process.exitcode for process in processes]
    if causes := [failure for failure in failures if LOST_CONTACT not in failure[0]]:
        return causes[0]
    if received_signals and any(statuses):
        return f"Stopped. {RESUME_HINT}", 128 + received_signals[0]
    if any(status != 0 for status in statuses):
        hint = " Status -9 usually means that the machine ran out of memory." * (-9 in statuses)
        return f"Error: the ranks exited with statuses {statuses}.{hint} {RESUME_HINT}", 1
    return None


def _run_rank(
    command: Command,
    arguments: Sequence[str],
    environment: dict[str, str],
    rank: int,
    queue: SimpleQueue[Failure],
) -> None:
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    if failure := command(arguments):
        queue.put(failure)
        sys.exit(failure[1])
