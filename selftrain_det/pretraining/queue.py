"""A FIFO memory bank that is checkpointed with its pre-training method."""

import torch
from torch import Tensor, nn

from selftrain_det.utils import comm


class Queue(nn.Module):
    """Stores the last `size` entries from all ranks, in one column per value of `widths`."""

    rows: Tensor
    written: Tensor

    def __init__(self, size: int, *widths: int) -> None:
        super().__init__()
        self.widths = list(widths)
        self.register_buffer("rows", torch.zeros(size, sum(widths)))
        self.register_buffer("written", torch.zeros((), dtype=torch.long))

    @property
    def is_full(self) -> bool:
        return bool(self.written >= len(self.rows))

    def read(self) -> tuple[Tensor, ...]:
        """Return a copy of each column, (entry count, width), in storage order."""
        return self.rows[: int(self.written)].clone().split(self.widths, dim=1)

    def push(self, *columns: Tensor) -> None:
        """Append one (N, width) tensor per column. This is a collective call."""
        entries = torch.cat([column.detach().to(self.rows) for column in columns], dim=1)
        entries = comm.all_gather_rows(entries)[-len(self.rows) :]
        indices = self.written + torch.arange(len(entries), device=self.rows.device)
        self.rows[indices % len(self.rows)] = entries
        self.written += len(entries)
