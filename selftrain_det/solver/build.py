"""Optimizers, and the learning rate as a function of the step."""

import math
from typing import Any

import torch
from timm.optim import Lars, param_groups_weight_decay
from torch import nn

from selftrain_det.config.schema.training import Solver


def build_optimizer(
    model: nn.Module, solver: Solver, skips_steps: bool = False
) -> torch.optim.Optimizer:
    """Biases and normalization layers are not decayed, and LARS does not scale them.

    Set `skips_steps` with a `GradScaler`: if fused SGD skips its first step, the next one reads
    uninitialized momentum.
    """
    # Checkpoints hold the decayed group first.
    groups = param_groups_weight_decay(model, solver.WEIGHT_DECAY)[::-1]
    groups = _split_by_lr_multiplier(groups or [{"params": []}], _get_lr_multipliers(model, solver))
    if solver.OPTIMIZER == "adamw":
        return torch.optim.AdamW(groups, solver.BASE_LR, betas=(solver.MOMENTUM, 0.99), fused=True)
    if solver.OPTIMIZER == "lars":
        return Lars(groups, solver.BASE_LR, momentum=solver.MOMENTUM)
    return torch.optim.SGD(
        groups,
        solver.BASE_LR,
        momentum=solver.MOMENTUM,
        nesterov=solver.NESTEROV,
        fused=not skips_steps,
    )


def _get_lr_multipliers(model: nn.Module, solver: Solver) -> dict[nn.Parameter, float]:
    """A submodule with `list_pretrained_layers` lists its weights from the input to the output."""
    return {
        weight: solver.PRETRAINED_LR_FACTOR * solver.LAYER_DECAY**depth
        for module in model.modules()
        for depth, layer in enumerate(getattr(module, "list_pretrained_layers", list)()[::-1])
        for weight in layer
    }


def _split_by_lr_multiplier(
    groups: list[dict[str, Any]], multipliers: dict[nn.Parameter, float]
) -> list[dict[str, Any]]:
    result = []
    for group in groups:
        weights: dict[float, list[nn.Parameter]] = {1.0: []}
        for weight in group["params"]:
            weights.setdefault(multipliers.get(weight, 1.0), []).append(weight)
        result += [group | {"params": x, "lr_multiplier": key} for key, x in weights.items()]
    return result


def compute_learning_rate(solver: Solver, step: int) -> float:
    warmup = solver.WARMUP_ITERS
    if step < warmup:
        lr_multiplier = solver.WARMUP_FACTOR + (1 - solver.WARMUP_FACTOR) * step / warmup
    elif solver.LR_SCHEDULER_NAME == "WarmupMultiStepLR":
        lr_multiplier = solver.GAMMA ** sum(step >= milestone for milestone in solver.STEPS)
    elif solver.LR_SCHEDULER_NAME == "FixMatchCosineLR":
        lr_multiplier = math.cos(7 * math.pi * step / (16 * solver.MAX_ITER))
    else:
        lr_multiplier = (1 + math.cos(math.pi * (step - warmup) / (solver.MAX_ITER - warmup))) / 2
    return solver.BASE_LR * lr_multiplier
