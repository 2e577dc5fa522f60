"""Turns SIGTERM and Ctrl-C into a request to stop at the next safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextmanager
def capture_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that the signals set. A second Ctrl-C stops at once."""
    stop_event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop_event
        return

    def request_stop(signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT and stop_event.is_set():
            raise KeyboardInterrupt
        stop_event.set()

    previous_handlers = [signal.signal(number, request_stop) for number in _SIGNALS]
    try:
        yield stop_event
    finally:
        for number, handler in zip(_SIGNALS, previous_handlers, strict=True):
            signal.signal(number, handler)
