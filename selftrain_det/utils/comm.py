"""Collective operations under torchrun. Every function also works without a process group."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm as detectron2_comm
from torch import Tensor

from selftrain_det.utils.errors import LOST_CONTACT, RESUME_HINT, UserError
from selftrain_det.utils.file_io import read_json

get_rank: Callable[[], int] = detectron2_comm.get_rank
get_world_size: Callable[[], int] = detectron2_comm.get_world_size
is_main_process: Callable[[], bool] = detectron2_comm.is_main_process

# Ranks wait for each other during labeling. A crashed rank closes its sockets immediately.
_PROCESS_GROUP_TIMEOUT = timedelta(hours=24)


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """For the duration of the context, select `device` and join the ranks that torchrun started."""
    is_needed = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized()
    gpu_index = device.index if device.type == "cuda" else -1
    with torch.cuda.device(gpu_index), _run_process_group(device) if is_needed else nullcontext():
        yield


@contextmanager
def _run_process_group(device: torch.device) -> Iterator[None]:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=_PROCESS_GROUP_TIMEOUT)
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    detectron2_comm._LOCAL_PROCESS_GROUP, _ = dist.new_subgroups(local_world_size)
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise UserError(f"Rank {get_rank()} {LOST_CONTACT}. {RESUME_HINT}") from error
    dist.destroy_process_group()


def _all_reduce(tensor: Tensor, operation: dist.ReduceOp.RedOpType) -> Tensor:
    """Reduce `tensor` over all ranks with `operation`; the result has no gradient."""
    tensor = tensor.detach()
    if get_world_size() > 1:
        tensor = tensor.clone()
        dist.all_reduce(tensor, operation)
    return tensor


def all_reduce_sum(tensor: Tensor) -> Tensor:
    return _all_reduce(tensor, dist.ReduceOp.SUM)


def all_reduce_mean(tensor: Tensor) -> Tensor:
    return all_reduce_sum(tensor) / get_world_size()


def all_reduce_max_integers(values: Sequence[int]) -> list[int]:
    """On the host, so that it does not wait for a device."""
    if get_world_size() == 1:
        return list(values)
    return _all_reduce(torch.tensor(values), dist.ReduceOp.MAX).tolist()


def all_gather_rows(tensor: Tensor) -> Tensor:
    """Concatenate `tensor` from all ranks, for a loss that every rank computes in full.

    DDP averages gradients and each rank backpropagates only through its local rows, so their
    gradient is multiplied by the world size.
    """
    if (world_size := get_world_size()) == 1:
        return tensor
    gathered = [torch.empty_like(tensor) for _ in range(world_size)]
    dist.all_gather(gathered, tensor.detach().contiguous())
    if tensor.requires_grad:
        gathered[get_rank()] = gathered[get_rank()] + world_size * (tensor - tensor.detach())
    return torch.cat(gathered)


def all_gather_objects[Result](value: Result) -> list[Result]:
    """Return `value` from every rank, in rank order."""
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value)
    return values


def run_on_main_process[Result](action: Callable[[], Result]) -> Result:
    """Run `action` on rank 0, and return its result or raise its error on every rank."""
    result: Any = None
    if is_main_process():
        try:
            result = action()
        except (UserError, OSError) as error:
            if get_world_size() == 1:
                raise
            result = UserError(str(error))
    if isinstance(result := all_gather_objects(result)[0], UserError):
        raise result
    return result


def read_json_if_exists(path: Path) -> Any:
    """The content as rank 0 sees it, or None."""
    return run_on_main_process(lambda: read_json(path) if path.exists() else None)


def run_main_process_first[Result](action: Callable[[], Result]) -> Result:
    """Run `action` on rank 0 and then on the other ranks, which can reuse its caches."""
    results: list[Result] = []
    run_on_main_process(lambda: results.append(action()))
    return results[0] if results else action()
