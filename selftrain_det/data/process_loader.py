"""An ordered parallel map in worker processes, whose results arrive on the device."""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from logging.handlers import BufferingHandler
from typing import Any, Self

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

import selftrain_det.config  # noqa: F401  A new process needs it before Detectron2.
from selftrain_det.structures.batches import TensorBatch
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.global_settings import apply_global_settings
from selftrain_det.utils.logger import package_logger

_ALIGNMENT = 64
_worker_log = BufferingHandler(capacity=1000)
_worker_settings = ExitStack()


@dataclass(frozen=True)
class _Message:
    """What a worker sends for one task."""

    result: Any
    error: Exception | None
    records: list[tuple[str, int, str]]
    """The logger's name, the level and the text."""

    def map_tensors(self, function: Callable[[Tensor], Any]) -> Self:
        result = tree_map_only(TensorBatch, lambda x: x.map_tensors(function), self.result)
        return replace(self, result=result)

    def pin_memory(self) -> Self:
        return self.map_tensors(Tensor.pin_memory)


class _Tasks(Dataset[_Message]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, task: Any) -> _Message:
        result, error = None, None
        try:
            result = self._function(task)
        except (UserError, OSError, MemoryError) as caught:  # torch would add its traceback.
            error = caught
        records = [(x.name, x.levelno, x.getMessage()) for x in _worker_log.buffer]
        _worker_log.flush()
        return _Message(result, error, records)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without `fork`, all workers map one shared copy of the function's arrays."""
        return _restore_tasks, self._shared_state

    @cached_property
    def _shared_state(self) -> tuple[bytes, Tensor, list[slice]]:
        buffers: list[pickle.PickleBuffer] = []
        data = pickle.dumps(self._function, protocol=5, buffer_callback=buffers.append)
        spans, end = [], 0
        for buffer in buffers:
            spans.append(slice(end, end + buffer.raw().nbytes))
            end = -(-spans[-1].stop // _ALIGNMENT) * _ALIGNMENT
        memory = torch.empty(end + 1, dtype=torch.uint8).share_memory_()
        for buffer, span in zip(buffers, spans, strict=True):
            memory.numpy()[span] = np.frombuffer(buffer.raw(), np.uint8)
        return data, memory, spans


def _restore_tasks(data: bytes, memory: Tensor, spans: list[slice]) -> _Tasks:
    return _Tasks(pickle.loads(data, buffers=[memory.numpy()[span] for span in spans]))


def _initialize_worker(_index: int) -> None:
    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(0)

    # A stop signal reaches the whole job, and the main process must still finish its step.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    cv2.setNumThreads(0)
    package_logger.handlers, package_logger.propagate = [_worker_log], False
    _worker_settings.enter_context(apply_global_settings())


def _keep_message(message: _Message) -> _Message:
    return message


def map_in_processes[Task, Result](
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    worker_count: int,
    device: torch.device,
) -> Generator[Result, None, None]:
    """Like `map`. Each `TensorBatch` in a result's dicts, lists and tuples is moved to `device`."""
    loader = DataLoader(
        _Tasks(function),
        batch_size=None,
        sampler=tasks,
        num_workers=worker_count,
        collate_fn=_keep_message,  # type: ignore[arg-type]
        pin_memory=device.type == "cuda",
        worker_init_fn=_initialize_worker,
        # Other methods run the user's script again, and take seconds to import torch.
        multiprocessing_context=multiprocessing.get_start_method(allow_none=True) or "fork",
        generator=torch.Generator(),
        prefetch_factor=1 if worker_count > 2 else 2,
    )
    copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    # A forked worker must not collect this process's garbage, such as CUDA tensors and open files.
    gc.freeze()
    try:
        messages, logged = iter(loader), set()
    finally:
        gc.unfreeze()
    try:
        for message in messages:
            for name, level, text in (x for x in message.records if x not in logged):
                logged.add((name, level, text))
                logging.getLogger(name).log(level, text)
            if message.error:
                raise message.error
            yield (_copy_to_gpu(message, copy_stream) if copy_stream else message).result
    finally:
        messages._shutdown_workers()  # type: ignore[attr-defined]


def _copy_to_gpu(message: _Message, copy_stream: torch.cuda.Stream) -> _Message:
    """On a second stream, so that the copy overlaps the kernels that are still queued."""
    compute_stream = torch.cuda.current_stream(copy_stream.device)
    with torch.cuda.stream(copy_stream):
        message = message.map_tensors(lambda x: x.to(copy_stream.device, non_blocking=True))
    compute_stream.wait_stream(copy_stream)
    message.map_tensors(lambda x: x.record_stream(compute_stream))
    return message
