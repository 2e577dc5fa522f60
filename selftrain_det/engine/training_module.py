"""What the trainer trains."""

from copy import deepcopy
from typing import Self

import torch
from torch import Tensor, nn

from selftrain_det.structures.samples import Batches, Losses


class TrainingModule[Model: nn.Module, Sample](nn.Module):
    """Takes named batches and returns named losses, whose sum is minimized.

    Queues, averages and copies must be buffers or submodules, so that they are checkpointed.
    """

    def __init__(self, model: Model, ema_decay: float = 0.0) -> None:
        super().__init__()
        self.model, self.ema_decay = model, ema_decay
        self.average = ModelEma(model) if ema_decay else None

    @property
    def result(self) -> Model:
        """The model to save: the moving average of the weights, if there is one."""
        return self.model if self.average is None else self.average.model

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.average is not None:
            self.average.eval()
        return self

    def prepare(self, batches: Batches[Sample], step: int) -> Batches[Sample]:
        """See this rank's whole step, without gradient, before it is split into micro-batches."""
        return batches

    def forward(self, batches: Batches[Sample]) -> Losses:
        """The losses of one micro-batch, each a mean over its images."""
        raise NotImplementedError

    def after_update(self, step: int) -> None:
        """Runs after the optimizer's step."""
        if self.average is not None:
            self.average.update(self.model, self.get_ema_decay(step))

    def get_ema_decay(self, step: int) -> float:
        """Low at first, so that the average forgets the initialization."""
        return min(self.ema_decay, step / (step + 10))


class ModelEma[Model: nn.Module](nn.Module):
    """An exponential moving average of a model's weights and buffers. It takes no gradient."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = deepcopy(model).requires_grad_(False)

    @torch.no_grad()
    def update(self, model: Model, decay: float, *, buffers: bool = True) -> None:
        def list_tensors(module: nn.Module) -> list[Tensor]:
            return [*module.parameters(), *(module.buffers() if buffers else ())]

        pairs = list(zip(list_tensors(self.model), list_tensors(model), strict=True))
        floats = [pair for pair in pairs if pair[0].is_floating_point()]
        torch._foreach_lerp_([old for old, _ in floats], [new for _, new in floats], 1 - decay)
        if others := [pair for pair in pairs if not pair[0].is_floating_point()]:
            torch._foreach_copy_([old for old, _ in others], [new for _, new in others])
