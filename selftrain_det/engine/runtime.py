"""The one place that selects device, precision and memory format."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import nn

from selftrain_det.config import Config
from selftrain_det.data.loader import Workers
from selftrain_det.layers.cpu_kernels import CpuKernels
from selftrain_det.utils.errors import UserError
from selftrain_det.utils.parallel import count_usable_cores


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype
    """Of convolutions and matrix products. Boxes, scores and losses stay in float32."""
    workers: Workers
    is_static: bool = False
    """The GPU's path: steps have fixed shapes, and the host does not wait for the device."""

    @classmethod
    def from_config(cls, cfg: Config, allow_mixed_precision: bool = True) -> Self:
        device, worker_count = select_device(cfg.MODEL.DEVICE), cfg.DATALOADER.NUM_WORKERS
        is_gpu, setting = device.type == "cuda", cfg.SOLVER.STATIC_SHAPES
        if worker_count < 0:
            core_count = count_usable_cores()
            worker_count = min(max(core_count - 1, 1), 16) if is_gpu else 1 + core_count // 8
        is_static = is_gpu if setting == "auto" else setting
        is_mixed = cfg.SOLVER.AMP.ENABLED and allow_mixed_precision
        dtype = _select_autocast_dtype(device) if is_mixed else torch.float32
        return cls(device, dtype, Workers(worker_count, device if is_static else None), is_static)

    def move_to_device[Module: nn.Module](self, model: Module) -> Module:
        return model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @contextmanager
    def select_kernels(self, cpu_kernels: CpuKernels | None = None) -> Iterator[None]:
        """Run the block in this precision. On a CPU, `cpu_kernels` replace those of float32."""
        is_mixed = self.dtype != torch.float32
        if cpu_kernels is None and not (is_mixed or self.is_static):
            cpu_kernels = CpuKernels()
        with (
            torch.autocast(self.device.type, self.dtype if is_mixed else None, enabled=is_mixed),
            cpu_kernels if cpu_kernels and self.device.type == "cpu" else nullcontext(),
        ):
            yield

    def get_memory_limit(self) -> int:
        """Bytes that this process may plan on: the same in every run on this machine."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return min(_get_host_memory() // 2, 12 * 2**30)

    def __str__(self) -> str:
        precision = str(self.dtype).removeprefix("torch.")
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)} in {precision}"
        return f"{torch.get_num_threads()} CPU thread(s) in {precision}"


def _get_host_memory() -> int:
    """The installed bytes for each of this machine's ranks."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return installed // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def get_feature_cache_size() -> int:
    return min(_get_host_memory() // 4, 16 * 2**30)


def select_device(name: str) -> torch.device:
    """Resolve a value of MODEL.DEVICE. Under torchrun, each local rank gets its own GPU."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device_type, _, index_text = name.partition(":")
    if device_type not in ("auto", "cuda") or not (index_text or "0").isdecimal():
        raise UserError(f"MODEL.DEVICE is {name!r}. Choose from auto, cpu and cuda.")
    index = int(index_text or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(
            f"GPU {index} is requested, but torch sees {torch.cuda.device_count()} GPUs. "
            "Start fewer processes, or set MODEL.DEVICE cpu."
        )
    return torch.device("cuda", index)


def _select_autocast_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    # Emulated bf16 is ten times slower than float32.
    native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if native else torch.float32


@contextmanager
def seed_torch(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator for the block, and then restore the caller's state."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(max(seed, 0))
        yield


@cache
def retain_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, only to fault it in again.

    This cannot be undone, so only training and batched inference call it.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(m_mmap_max, 0)
        mallopt(m_trim_threshold, 2**31 - 1)
