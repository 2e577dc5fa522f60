"""The metrics of training steps, which stay on the device until they are logged."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from detectron2.utils.events import EventStorage
from torch import Tensor

from selftrain_det.utils.errors import UserError

LOG_PERIOD = 20


class StepMetrics(NamedTuple):
    step: int
    loss_names: list[str]
    values: Tensor
    """The losses, and then the norm of the gradient."""
    learning_rate: float
    seconds: float
    data_seconds: float


def store_metrics(steps: Sequence[StepMetrics], storage: EventStorage, base_lr: float) -> None:
    """Read all `steps` in one transfer. Raise for the first with a value that is not finite."""
    start_time = time.perf_counter()
    values = iter(torch.cat([metrics.values for metrics in steps]).tolist())
    wait_seconds = (time.perf_counter() - start_time) / len(steps)
    for metrics in steps:
        losses = {name: next(values) for name in metrics.loss_names}
        for checked in (losses, {"the gradient of the loss": next(values)}):
            if errors := [f"{name} is {x}" for name, x in checked.items() if not math.isfinite(x)]:
                raise UserError(
                    f"Training diverged at step {metrics.step}: {', '.join(errors)} (not finite). "
                    f"The last checkpoint is intact. Lower SOLVER.BASE_LR (now {base_lr:g}), or "
                    "raise SOLVER.WARMUP_ITERS."
                )
        storage.put_scalars(**losses, total_loss=sum(losses.values()))
        storage.put_scalars(time=metrics.seconds + wait_seconds, data_time=metrics.data_seconds)
        storage.put_scalar("lr", metrics.learning_rate, smoothing_hint=False)
