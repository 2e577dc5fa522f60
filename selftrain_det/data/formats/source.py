"""The input of every reader, and the issues that it reports."""

from dataclasses import dataclass, field
from pathlib import Path

from selftrain_det.utils.errors import UserError

ENTRY_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
"""What parsing a malformed entry can raise."""


@dataclass(frozen=True)
class ValidationIssue:
    kind: str
    file: str
    message: str
    fatal: bool = False


class MissingSplitError(UserError):
    """A split is not declared, or none of its images or labels is on disk."""


@dataclass(frozen=True)
class LabelSource:
    """Labels that one reader call turns into one dataset."""

    format: str
    path: Path
    """The label file, or the dataset's directory."""
    files: tuple[Path, ...] = ()
    """In formats with a label file per image, the files under `path` that belong to the split."""
    split: str = ""
    """In formats that declare several splits in `path`, the one to read."""
    images: Path | None = None
    """The image directory that the user gave."""
    images_only: bool = False
    """Only the image paths are needed, so label files may be absent."""
    with_masks: bool = False
    issues: list[ValidationIssue] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.path}:{self.split}" if self.split else str(self.path)

    def report_issue(self, kind: str, message: str) -> None:
        self.issues.append(ValidationIssue(kind, self.name, message))


def build_malformed_entry_error(path: Path, entry: object, error: Exception) -> UserError:
    cause = f"it has no {error}" if isinstance(error, KeyError) else error
    if isinstance(entry, dict):
        entry = {key: value for key, value in entry.items() if key != "segmentation"}
    return UserError(f"{path} has a malformed entry, {entry!s:.200}: {cause}. Fix or remove it.")
