"""The time budget of `fit`."""

import math
import re
import time
from dataclasses import dataclass
from typing import Self

from selftrain_det.utils import comm
from selftrain_det.utils.errors import UserError

# Without a budget, the length follows the number of labeled images up to this time.
_MAX_DEFAULT_SECONDS = 40 * 60
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_UNITS = "s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?"
_TERM = rf"\s*(\d+\.?\d*)\s*({_UNITS})(?![a-z])\s*"


@dataclass
class Budget:
    requested_seconds: float | None
    start_time: float
    """On the monotonic clock."""

    @classmethod
    def parse(cls, budget: str | float | None, start_time: float) -> Self:
        return cls(None if budget is None else parse_budget(budget), start_time)

    @property
    def seconds(self) -> float:
        return self.requested_seconds or _MAX_DEFAULT_SECONDS

    def count_elapsed(self, seconds: float) -> None:
        """In resuming: the finished work had taken `seconds` since the start."""
        self.start_time = min(self.start_time, time.monotonic() - seconds)

    def get_elapsed_seconds(self) -> float:
        """The same on every rank, since decisions depend on it."""
        return comm.all_gather_objects(time.monotonic() - self.start_time)[0]


def parse_budget(budget: str | float) -> float:
    """Seconds, from a number of them or from text such as 90s, 30m, 30 min or 1h30m."""
    if isinstance(budget, str):
        terms = re.findall(_TERM, budget.lower()) if re.fullmatch(f"(?i)({_TERM})+", budget) else []
        seconds = sum(float(number) * _UNIT_SECONDS[unit[0]] for number, unit in terms)
    else:
        seconds = budget
    if not 0 < seconds < math.inf:
        raise UserError(f"The budget is {budget!r}. Write a time with its unit: 90s, 30m or 2h.")
    return float(seconds)
