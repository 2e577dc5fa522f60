"""What the names of a dataset's files and directories mean."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import unquote

TRAIN, VALIDATION, TEST = "train", "val", "test"
IMAGE_DIRECTORIES = ("jpegimages", "images", "image", "imgs", "img")
LABEL_DIRECTORIES = ("annotations", "annotation", "labels", "label", "ann", "xml", "xmls", "json")

_SPLIT_BY_WORD = (
    dict.fromkeys(("train", "training"), TRAIN)
    | dict.fromkeys(("val", "valid", "validate", "validation"), VALIDATION)
    | dict.fromkeys(("test", "testing"), TEST)
)
_GENERIC_WORDS = {*IMAGE_DIRECTORIES, *LABEL_DIRECTORIES, "set", "data", "dataset", "obj", "dev"}
_WORD = re.compile(r"[^\W\d_]+")


def fold_name(name: str) -> str:
    """A key that ignores letter case, Unicode normalization and percent-encoding."""
    return unicodedata.normalize("NFC", unquote(name)).casefold()


@lru_cache(maxsize=4096)
def parse_split(name: str) -> str:
    """The split that a directory or key such as `valid` or `train2017` names, or ""."""
    words = [word for word in _WORD.findall(name.lower()) if word not in _GENERIC_WORDS]
    return _SPLIT_BY_WORD.get(words[0], "") if len(words) == 1 else ""


def parse_path_split(directories: Iterable[str]) -> str:
    """The split of the first of these path components that names one, or ""."""
    return next(filter(None, map(parse_split, directories)), "")


def parse_file_split(stem: str) -> str:
    """The split that a label file's stem such as `instances_val2017` mentions, or ""."""
    splits = {_SPLIT_BY_WORD.get(word) for word in _WORD.findall(stem.lower())} - {None}
    return str(splits.pop()) if len(splits) == 1 else ""
