"""A run directory belongs to one job, with one set of settings and inputs."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from selftrain_det.checkpoint.migrations import add_format_version, migrate
from selftrain_det.config import Config, get_default_config, with_overrides
from selftrain_det.config.keys import flatten
from selftrain_det.config.validation import explain_no_effect
from selftrain_det.utils import comm, run_files
from selftrain_det.utils.errors import UserError, format_truncated_list
from selftrain_det.utils.file_io import (
    acquire_file_lock,
    list_visible_entries,
    read_json,
    write_json,
)
from selftrain_det.utils.logger import RunLog

_WEIGHT_PATTERNS = ("*.pth", "*.pkl", "*.safetensors", "last_checkpoint")
_OUTPUT_NAMES = {run_files.BASE_DIRECTORY, "teacher", "student", "control", "store.json"}
_OUTPUT_NAMES |= {run_files.CONFIG_FILE, run_files.METRICS_FILE}
_OUTPUT_NAMES |= {run_files.RESULTS_FILE, run_files.REPORT_FILE}
# These keys change no result, or name inputs that are compared by their content instead.
_UNRECORDED_KEYS = re.compile(
    r"OUTPUT_DIR|DATALOADER\.|DATASETS\.(TRAIN|TEST|IMAGES|UNLABELED|SPLIT_FILES)$|STUDY\."
    r"|MODEL\.DEVICE"
    r"|SOLVER\.(CHECKPOINT_|MICRO_BATCH|STATIC_SHAPES)|TEST\.EVAL_PERIOD|MODEL\.WEIGHTS|FUSION\.MODELS"
)
# The teacher does not depend on these settings and inputs.
_STUDENT_PREFIXES = ("SELFTRAIN.", "DATASETS.UNLABELED_LIMIT", "unlabeled", "validation", "teacher")
_INPUT_DESCRIPTIONS = {
    "labeled": "the labeled set",
    "validation": "the validation set",
    "unlabeled": "the pool",
    "teacher": "the given teacher",
    "initial_weights": "the file of initial weights",
    "images": "the training set",
    "test_images": "the test set",
    "request": "the budget or an override",
}


@dataclass(frozen=True)
class RunRecord:
    """The content of run.json: what makes two runs the same."""

    settings: dict[str, Any]
    inputs: dict[str, str]
    """Fingerprints, by the names in `_INPUT_DESCRIPTIONS`."""
    notes: list[str] = field(default_factory=list)
    """The planner's remarks, for the report."""
    split_method: Literal["grouped", "uniform"] = "grouped"
    """`uniform` ignores a dataset's own validation split, and holds out a plain random sample."""

    @classmethod
    def from_config(cls, cfg: Config, inputs: dict[str, str]) -> Self:
        values = json.loads(json.dumps(flatten(cfg)))
        keys = [k for k in values if affects_result(k) and not explain_no_effect(cfg, k)]
        return cls({key: values[key] for key in keys}, inputs)

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        """A key that the file lacks has its default, which must keep the behavior without it."""
        if not (path := directory / run_files.RUN_RECORD_FILE).exists():
            return None
        document = migrate("run_record", read_json(path), path)
        defaults = json.loads(json.dumps(flatten(get_default_config())))
        del document["format_version"]
        return cls(**document | {"settings": defaults | document["settings"]})

    @classmethod
    def read_started(cls, directory: Path) -> Self | None:
        """The record on every rank, if the run has saved weights and so must keep its choices."""
        stages = [directory, *directory.glob("*/")]
        return comm.run_on_main_process(
            lambda: cls.read(directory) if _contains_weights(stages) else None
        )


def affects_result(key: str) -> bool:
    return not _UNRECORDED_KEYS.match(key)


def resolve_seed(cfg: Config) -> Config:
    """Replace a SEED of -1 by the run's recorded one, or else by a random one."""

    def select_seed() -> int:
        record = RunRecord.read(Path(cfg.OUTPUT_DIR))
        return record.settings["SEED"] if record else secrets.randbelow(2**31)

    if cfg.SEED >= 0:
        return cfg
    return with_overrides(cfg, {"SEED": comm.run_on_main_process(select_seed)})


@contextmanager
def lock_run_directory(directory: Path, record: RunRecord, log: RunLog) -> Iterator[None]:
    """Lock the directory and start its log, unless it has the results of a different job."""

    def write_record() -> None:
        merged = record
        if previous := RunRecord.read(directory):
            _require_same_run(directory, previous, record)
            # `train --config-file plan.yaml` must not drop the request that `fit` recorded.
            merged = replace(record, inputs=previous.inputs | record.inputs)
        document = add_format_version("run_record", asdict(merged))
        write_json(directory / run_files.RUN_RECORD_FILE, document)
        log.write_to(directory)

    with lock_directory(directory):
        comm.run_on_main_process(write_record)
        yield


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock a directory that has no other job's results, without reading or writing a record."""

    def acquire_lock() -> None:
        _require_no_foreign_results(directory)
        stack.enter_context(acquire_file_lock(directory / ".run.lock"))

    with ExitStack() as stack:
        comm.run_on_main_process(acquire_lock)
        yield


def _require_no_foreign_results(directory: Path) -> None:
    entries = list_visible_entries(directory)
    results = [
        x for x in entries if x in _OUTPUT_NAMES or any(map(Path(x).match, _WEIGHT_PATTERNS))
    ]
    if results and run_files.RUN_RECORD_FILE not in entries:
        raise UserError(
            f"OUTPUT_DIR {directory} contains the results of another job "
            f"({format_truncated_list(results)}). Choose another output directory."
        )


def _require_same_run(directory: Path, old: RunRecord, new: RunRecord) -> None:
    changes = {
        key: f"{key} was {old.settings.get(key)} and is now {value}"
        for key, value in new.settings.items()
        if old.settings.get(key) != value
    } | {
        name: f"{_INPUT_DESCRIPTIONS[name]} has changed"
        for name, fingerprint in new.inputs.items()
        if old.inputs.get(name) != fingerprint
    }
    stages = [directory, *directory.glob("student*"), directory / "control"]
    teacher, base = directory / "teacher", directory / run_files.BASE_DIRECTORY
    is_teacher_valid = all(name.startswith(_STUDENT_PREFIXES) for name in changes)
    if not changes or not _contains_weights(
        stages if is_teacher_valid else [*stages, teacher, base]
    ):
        return
    hint = ""
    if is_teacher_valid and teacher.is_dir() and not base.exists():
        hint = f" To reuse its work, set SELFTRAIN.TEACHER {teacher}"
        hint += "." if "unlabeled" in changes else f" SELFTRAIN.LABELS {directory / 'labels'}."
    differences = format_truncated_list(changes.values())
    raise UserError(
        f"OUTPUT_DIR {directory} contains a different run: {differences}. "
        f"Choose another output directory, or repeat that run's command to resume it.{hint}"
    )


def _contains_weights(directories: Sequence[Path]) -> bool:
    return any(any(x.glob(pattern)) for x in directories for pattern in _WEIGHT_PATTERNS)
