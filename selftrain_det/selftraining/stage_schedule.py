"""Keeps a run within its budget, by deciding the length of each stage just before it starts."""

import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from selftrain_det.utils import comm
from selftrain_det.utils.file_io import write_json
from selftrain_det.utils.run_files import SCHEDULE_FILE

logger = logging.getLogger(__name__)
LABELING_STAGE = "labeling"
"""Its steps are images."""
_MIN_SCALE, _MAX_SCALE = 0.1, 1.5


@dataclass
class Stage:
    name: str
    planned_steps: int
    scalable_seconds: float
    """The estimate for `planned_steps`."""
    other_seconds: float
    """The estimate for the work of fixed length up to the next stage, such as scoring."""
    steps: int | None = None
    """The decision. It is recorded before the first step, and never changes."""

    @property
    def scale(self) -> float:
        return (self.steps or self.planned_steps) / self.planned_steps


def write_schedule(directory: Path, stages: Sequence[Stage], remaining_seconds: float) -> None:
    """Without `stages`, every stage has the length that the config states."""
    if stages:
        document = {"remaining_seconds": remaining_seconds, "stages": list(map(asdict, stages))}
        write_json(directory / SCHEDULE_FILE, document)
    else:
        (directory / SCHEDULE_FILE).unlink(missing_ok=True)


class StageSchedule:
    """A resumed run has the time that remained at its last decision."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        document = comm.read_json_if_exists(directory / SCHEDULE_FILE) or {}
        self._stages = [Stage(**fields) for fields in document.get("stages", ())]
        self._deadline = time.monotonic() + document.get("remaining_seconds", 0)
        self._previous: tuple[Stage, float] | None = None

    def decide_steps(self, name: str, planned_steps: int) -> int:
        """The steps of the stage that starts now."""
        stage = next((stage for stage in self._stages if stage.name == name), None)
        if stage is None:
            return planned_steps
        if stage.steps is None:
            now = time.monotonic()
            scale = comm.all_gather_objects(self._compute_scale(stage, now))[0]
            stage.planned_steps, stage.steps = planned_steps, max(1, round(scale * planned_steps))
            logger.debug(f"{name}: {stage.steps} steps, of {planned_steps} planned.")
            arguments = self._directory, self._stages, self._deadline - now
            comm.run_on_main_process(lambda: write_schedule(*arguments))
            self._previous = stage, now
        return max(1, round(stage.scale * planned_steps))

    def decide_image_count(self, available_count: int) -> int:
        """The number of images to label. A resumed run may have only those left to choose from."""
        self.decide_steps(LABELING_STAGE, available_count)
        counts = [x.steps for x in self._stages if x.name == LABELING_STAGE and x.steps]
        return min([available_count, *counts])

    def _compute_scale(self, stage: Stage, now: float) -> float:
        """The factor on the steps of all remaining stages that ends the run at the deadline."""
        if not (index := self._stages.index(stage)):
            return 1  # It was planned a moment ago.
        slowdown = 1.0
        if self._previous:
            previous, start_time = self._previous
            expected = previous.scale * previous.scalable_seconds + previous.other_seconds
            slowdown = (now - start_time) / expected
        remaining = self._stages[index:]
        available = (self._deadline - now) / slowdown - sum(x.other_seconds for x in remaining)
        scale = available / sum(x.scalable_seconds for x in remaining)
        # A student must never have more compute than its control.
        limits = [x.scale for x in self._stages[:index] if x.name == "control"]
        if stage.name == LABELING_STAGE:
            limits.append(1)  # No more images were validated.
        return min(max(scale, _MIN_SCALE), _MAX_SCALE, *limits)
