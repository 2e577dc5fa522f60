"""Process-wide settings of other libraries, changed only while one of our calls runs."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from PIL import Image

MAX_PIXELS = 250_000_000
# iopath logs a harmless telemetry traceback, and Detectron2 a second copy of each training error.
_NOISY_LOGGERS = ("iopath.common.file_io", "detectron2.engine.train_loop")

_lock, _restore_stack, _active_count = threading.Lock(), ExitStack(), 0


@contextmanager
def apply_global_settings() -> Iterator[None]:
    """Set Pillow's pixel limit and silence known noise. Calls may nest and overlap in threads."""
    global _active_count
    with _lock:
        _active_count += 1
        if _active_count == 1:
            _change_settings(_restore_stack)
    try:
        yield
    finally:
        with _lock:
            _active_count -= 1
            if _active_count == 0:
                _restore_stack.close()


def _change_settings(stack: ExitStack) -> None:
    stack.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow raises at twice this value, from the header.
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    warnings.filterwarnings("ignore", message=".*EXIF data|torch.meshgrid: in an upcoming")
    for noisy_logger in map(logging.getLogger, _NOISY_LOGGERS):
        stack.callback(noisy_logger.setLevel, noisy_logger.level)
        noisy_logger.setLevel(logging.CRITICAL)
