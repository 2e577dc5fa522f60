"""Errors that the user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

RESUME_HINT = "Run the same command again to resume."
LOST_CONTACT = "lost contact with another process of this job"


class UserError(Exception):
    """Invalid input or settings. The message names the cause and the remedy."""


class Interrupted(Exception):
    """The job received a stop signal and saved its state."""


def format_truncated_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items, followed by the number of omitted items."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix


def format_suggestions(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest `choices`, or "" if none is close to `word`."""
    matches = get_close_matches(word, list(choices), n=3, cutoff=0.7)
    return f" Did you mean {' or '.join(matches)}?" if matches else ""


def require_format_version(version: object, max_version: int, source: object) -> None:
    """Raise UserError unless `version` is an integer of at most `max_version`."""
    if not isinstance(version, int) or version > max_version:
        raise UserError(
            f"{source} has format version {version}, and this release reads up to {max_version}. "
            "Upgrade selftrain_det to open it."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator, oneDNN and OpenCV raise generic types, so this reads the message."""
    phrases = (
        "out of memory",
        "can't allocate memory",
        "not enough memory",
        "insufficient memory",
        "bad_alloc",
    )
    return isinstance(error, MemoryError) or any(x in str(error).lower() for x in phrases)


class DownloadError(UserError):
    """Pre-trained weights are neither cached nor reachable."""
