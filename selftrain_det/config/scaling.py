"""Adapts the schedule to another batch size or length."""

import math
from collections.abc import Container

from selftrain_det.config.keys import set_value
from selftrain_det.config.schema import Config


def scale_schedule(cfg: Config, previous: Config, fixed_keys: Container[str] = ()) -> None:
    """Change `cfg` in place to follow its batch size and length, except for `fixed_keys`.

    Relative to `previous`, the learning rate per image and the number of images are preserved.
    """
    solver = cfg.SOLVER

    def update(key: str, value: object) -> None:
        if key not in fixed_keys:
            set_value(cfg, key, value)

    if (batch_ratio := solver.IMS_PER_BATCH / previous.SOLVER.IMS_PER_BATCH) != 1:
        lr_multiplier = math.sqrt(batch_ratio) if solver.OPTIMIZER == "adamw" else batch_ratio
        update("SOLVER.BASE_LR", solver.BASE_LR * lr_multiplier)
        update("SOLVER.MAX_ITER", math.ceil(solver.MAX_ITER / batch_ratio))
        update("SOLVER.WARMUP_ITERS", math.ceil(solver.WARMUP_ITERS / batch_ratio))
    if (length_ratio := solver.MAX_ITER / previous.SOLVER.MAX_ITER) != 1:
        update("SOLVER.WARMUP_ITERS", min(solver.WARMUP_ITERS, solver.MAX_ITER // 10))
        update("SOLVER.STEPS", tuple(round(step * length_ratio) for step in solver.STEPS))
        update("SELFTRAIN.MAX_ITER", math.ceil(cfg.SELFTRAIN.MAX_ITER * length_ratio))


def with_max_iter(cfg: Config, max_iter: int) -> Config:
    """A copy with `max_iter` steps, whose warm-up, drops and student's steps are scaled along."""
    scaled = cfg.clone()
    scaled.SOLVER.MAX_ITER = max_iter
    scale_schedule(scaled, cfg)
    return scaled
