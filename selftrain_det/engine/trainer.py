"""The one training loop, for detection and for every pre-training method."""

import math
import time
from collections.abc import Mapping
from contextlib import closing, nullcontext
from typing import Any

import numpy as np
import torch
from detectron2.engine import TrainerBase
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from selftrain_det.config import Config
from selftrain_det.data.loader import Stream, iterate_batches
from selftrain_det.engine.capture import StepCapture
from selftrain_det.engine.runtime import Runtime, retain_freed_memory
from selftrain_det.engine.step_metrics import LOG_PERIOD, StepMetrics, store_metrics
from selftrain_det.engine.training_module import TrainingModule
from selftrain_det.solver.build import build_optimizer, compute_learning_rate
from selftrain_det.structures.samples import Batches
from selftrain_det.utils import comm
from selftrain_det.utils.errors import UserError


class Trainer[Model: nn.Module, Sample](TrainerBase):
    """Each step is a function of the state and the step number, which makes resuming exact."""

    def __init__(
        self,
        module: TrainingModule[Model, Sample],
        streams: Mapping[str, Stream[Sample]],
        cfg: Config,
        runtime: Runtime | None = None,
    ) -> None:
        super().__init__()
        retain_freed_memory()
        self.solver, self.seed, self.streams = cfg.SOLVER, cfg.SEED, streams
        self.runtime = runtime or Runtime.from_config(cfg)
        sizes = [_get_local_batch_size(stream.batch_size) for stream in streams.values()]
        micro_batch_size = self.solver.MICRO_BATCH or max(sizes)
        self.micro_batch_count = min(math.ceil(max(sizes) / micro_batch_size), min(sizes))
        self.module = self.runtime.move_to_device(module).train()
        self._parallel_module: nn.Module = self.module
        device = self.runtime.device
        self._gpus = [device] if device.type == "cuda" else []
        self.has_trainable_weights = any(x.requires_grad for x in module.parameters())
        if comm.get_world_size() > 1 and self.has_trainable_weights:
            self._parallel_module = DistributedDataParallel(
                convert_sync_batchnorm(self.module) if self._gpus else self.module,
                device_ids=self._gpus or None,
                broadcast_buffers=False,
                find_unused_parameters=True,
            )
        self._scaler = torch.GradScaler(device.type, enabled=self.runtime.dtype == torch.float16)
        self.optimizer = build_optimizer(self.module, self.solver, self._scaler.is_enabled())
        self._capture = StepCapture(self.module, device, self.solver.STATIC_SHAPES is True)
        self._pending_metrics: list[StepMetrics] = []
        self.steps_done = 0

    def run(self, end: int | None = None) -> None:
        """Train from `steps_done` up to step `end`, which by default is SOLVER.MAX_ITER."""
        steps = range(self.steps_done, end or self.solver.MAX_ITER)
        shard = comm.get_rank(), comm.get_world_size()
        self._loader = iterate_batches(self.streams, self.seed, steps, self.runtime.workers, *shard)
        with closing(self._loader), torch.random.fork_rng(self._gpus):
            self.train(steps.start, steps.stop)

    def run_step(self) -> None:
        start_time = time.perf_counter()
        batches = next(self._loader)
        data_time = time.perf_counter() - start_time
        learning_rate = compute_learning_rate(self.solver, self.iter)
        self._set_learning_rate(learning_rate)
        self._seed_step()
        with torch.no_grad(), self.runtime.select_kernels():
            batches = self.module.prepare(batches, self.iter)
        losses = self._capture.run(lambda: self._compute_gradients(batches))
        values = comm.all_reduce_mean(torch.stack([*losses.values(), self._update_weights()]))
        self.module.after_update(self.iter)
        self.steps_done = self.iter + 1
        seconds = time.perf_counter() - start_time
        metrics = StepMetrics(self.iter, list(losses), values, learning_rate, seconds, data_time)
        self._pending_metrics.append(metrics)
        is_logged = self.steps_done % LOG_PERIOD == 0 or self.steps_done == self.max_iter
        if is_logged or not self.runtime.is_static:
            self.flush_metrics()
        if self.runtime.is_static and self.steps_done % LOG_PERIOD == 0:
            step_seconds = self.storage.history("time").median(LOG_PERIOD)
            self._capture.start_if_profitable(step_seconds * (self.max_iter - self.steps_done))

    def flush_metrics(self) -> None:
        """Wait for the device, and raise if training has diverged. Call it before saving."""
        steps, self._pending_metrics = self._pending_metrics, []
        if steps:
            store_metrics(steps, self.storage, self.solver.BASE_LR)

    def after_train(self) -> None:
        self.flush_metrics()  # Divergence explains whatever else may have ended the loop.
        super().after_train()

    def _set_learning_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            value = learning_rate * group.get("lr_multiplier", 1)
            is_on_gpu = group.get("fused") and self._gpus
            group["lr"] = torch.full((), value, device=self._gpus[0]) if is_on_gpu else value

    def _seed_step(self) -> None:
        entropy = np.random.SeedSequence([self.seed, self.iter, comm.get_rank()])
        torch.manual_seed(int(entropy.generate_state(1)[0]))

    def _compute_gradients(self, batches: Batches[Sample]) -> dict[str, Tensor]:
        """Accumulate over micro-batches, and return the losses."""
        self.optimizer.zero_grad()
        count, first_stream = self.micro_batch_count, next(iter(batches))
        no_sync: Any = getattr(self._parallel_module, "no_sync", nullcontext)
        totals: dict[str, Tensor] = {}
        for index in range(count):
            micro_batch = {name: samples[index::count] for name, samples in batches.items()}
            fraction = len(micro_batch[first_stream]) / len(batches[first_stream])
            with no_sync() if index < count - 1 else nullcontext():
                with self.runtime.select_kernels():
                    losses = {
                        k: x * fraction for k, x in self._parallel_module(micro_batch).items()
                    }
                self._scaler.scale(torch.stack(list(losses.values())).sum()).backward()
            totals = {name: totals.get(name, 0) + loss.detach() for name, loss in losses.items()}
        return totals

    def _update_weights(self) -> Tensor:
        """Return the norm of the gradient."""
        self._scaler.unscale_(self.optimizer)
        clipping = self.solver.CLIP_GRADIENTS
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        if clipping.ENABLED and clipping.CLIP_TYPE == "value":
            nn.utils.clip_grad_value_(weights, clipping.CLIP_VALUE)
        elif clipping.ENABLED and (self.runtime.is_static or norm > clipping.CLIP_VALUE):
            nn.utils.clip_grads_with_norm_(weights, clipping.CLIP_VALUE, norm, foreach=True)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        # The scaler expects overflows, and skips those steps.
        return torch.zeros_like(norm) if self._scaler.is_enabled() else norm

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "method": self.module.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        self.module.load_state_dict(state["method"])
        self.optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


def _get_local_batch_size(batch_size: int) -> int:
    if batch_size % (world_size := comm.get_world_size()):
        raise UserError(
            f"A batch of {batch_size} images cannot be split over {world_size} processes. "
            f"Set SOLVER.IMS_PER_BATCH to a multiple of {world_size}."
        )
    return batch_size // world_size
